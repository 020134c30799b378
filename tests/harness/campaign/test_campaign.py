import pytest

from harness.campaign.flags import load_campaign

TEXT = """\
precisions: FP32, fp16
timing: {passes: 4, seconds: 2}
exclude: {where: batch>8, reason: no}
models:
  - &first
    path: a.onnx
    shapes: [{x: 1X3}, {x: [2, 3]}, "x:4\N{MULTIPLICATION SIGN}3"]
  - <<: *first
    name: 2024
    precisions: [int8]
    timing: {seconds: 1e-1}
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_model_inherits_what_it_does_not_set(tmp_path, encoding):
    (tmp_path / "night.yaml").write_text(TEXT, encoding=encoding, newline="\r\n")
    campaign = load_campaign(tmp_path / "night.yaml")
    first, second = campaign.models
    assert (campaign.name, first.name, second.name) == ("night", "a", "2024")
    assert (first.precisions, second.precisions) == (["fp32", "fp16"], ["int8"])
    assert (second.timing.passes, second.timing.seconds, first.timing.seconds) == (4, 0.1, 2)
    assert second.shapes == [{"x": (1, 3)}, {"x": (2, 3)}, {"x": (4, 3)}]
    assert second.exclude[0].reason == "no"


def test_flags_overrule_every_model(tmp_path):
    (tmp_path / "c.yaml").write_text(TEXT)
    for model in load_campaign(
        tmp_path / "c.yaml", {"--precision": ["bf16"], "--passes": "9"}
    ).models:
        assert (model.precisions, model.timing.passes) == (["bf16"], 9)
    assert model.timing.seconds == 0.1
