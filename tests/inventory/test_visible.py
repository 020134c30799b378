import pytest

from agents import claims
from agents.host import HostSettings, describe_host
from inventory.probe.nvml import find_gpus
from tests.support.driver import seen_by_cuda


@pytest.mark.parametrize("value", ["all", "cuda:0", '"0"', "gpu0", "0 1"])
def test_a_misspelt_list_of_gpus_is_not_taken_to_hide_them(monkeypatch, value):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", value)
    devices, [problem] = find_gpus(None)
    assert (devices, f"={value} names no GPU" in problem) == ([], True)


@pytest.fixture(scope="module")
def first_gpu():
    [uuid] = seen_by_cuda("0")
    return uuid


@pytest.mark.hardware
@pytest.mark.parametrize(
    ("value", "mistaken"),
    [
        *((value, False) for value in ("0", "{uuid}", "{uuid:.12}", "0,99", "", "-1", "-1,0")),
        *((value, True) for value in ("all", "cuda:0", "1", "99,0")),
    ],
)
def test_the_gpus_offered_are_those_that_cuda_sees(monkeypatch, first_gpu, value, mistaken):
    value = value.format(uuid=first_gpu)
    seen = seen_by_cuda(value)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", value)
    gpus = [device for device in describe_host(HostSettings()).devices if device.kind == "gpu"]
    assert [gpu.uuid for gpu in gpus if not gpu.absent] == seen
    # A mistake leaves an absent GPU, or a run would time the CPU in its place.
    assert any(gpu.absent for gpu in gpus) == (mistaken and not seen)


@pytest.mark.hardware
def test_a_step_starts_only_on_a_gpu_that_ray_granted(monkeypatch, first_gpu):
    """A run asks this only where Ray has several GPUs."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    claims.require_granted(first_gpu)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    with pytest.raises(claims.OtherGpus):
        claims.require_granted(first_gpu)
