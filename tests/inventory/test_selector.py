import pytest

from inventory.selector import SelectorError, parse_selector

RECORD = {
    "kind": "gpu",
    "memory_gb": 40.0,
    "device_model": "NVIDIA A100",
    "shapes": "ids:1x8,mask:1x8",
    "backend_version": "10.16.0",
    "rack": "07",
    "power_mode": None,
}


@pytest.mark.parametrize(
    ("text", "matches"),
    [
        ("kind=gpu, memory_gb>=24, device_model=*a100*", True),
        ("memory_gb>40", False),
        ("memory_gb=40", True),
        ("kind=cpu|GPU", True),
        ("kind!=cpu|gpu", False),
        ("device_model=A100", False),
        ("shapes=ids:1x8,mask:1x8,kind=gpu", True),
        ("backend_version>10.3", True),
        ("backend_version<=10", True),
        ("rack<8", True),
        ("power_mode=", True),
        ("power_mode=*", False),
        ("power_mode>0", False),
        ("kind!='gpu'", False),
        ("device_model=\u201cNVIDIA A100\u201d, ", True),
        ("device_model=[N]*", False),
        ("device_model=" + "*?" * 500 + "z", False),
    ],
)
def test_matching(text, matches):
    assert parse_selector(text).matches(RECORD) is matches


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("kind!=cpu,dla", r"write kind!=cpu\|dla"),
        ("kind!=cpu;rack=a", "join terms with commas"),
        ("kind=gpu and memory_gb>8", "join terms with commas"),
        ("kind=gpu|kind=dla", "join terms with commas"),
    ],
)
def test_other_ways_to_join_are_not_read_as_a_value(text, said):
    with pytest.raises(SelectorError, match=said):
        parse_selector(text)


@pytest.mark.parametrize("text", ["", "gpu", "memory_gb>=lots", "memory_gb=>24"])
def test_what_is_no_selector(text):
    with pytest.raises(SelectorError):
        parse_selector(text)
