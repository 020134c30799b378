from types import SimpleNamespace

import numpy as np
import pytest

from agents.cache import Bundle
from agents.worker import tensors
from agents.worker.contract import Case
from agents.worker.steps import against_reference
from agents.worker.tensors import output_errors
from harness.run.accuracy import judge, tolerances_of
from harness.run.files import CaseFiles
from tests.support import models
from tests.support.jobs import planned

WANT = np.array([[3.0, 4.0], [0.0, -1e-9]])
NMS = """(float[1, 9, 4] boxes, float[1, 1, 9] scores) => (int64[n, 3] y) <int64 most = {5}> {
    y = NonMaxSuppression(boxes, scores, most)
}"""
SCATTERED_BACK = """(float[n] x) => (float[n] y) {
    at = NonZero(x) index = Transpose(at)
    picked = GatherND(x, index) y = ScatterND(x, index, picked)
}"""


@pytest.fixture
def verdict(tmp_path):
    def judged(got, text=None, precision="fp16", dims=None, **accuracy):
        path = (
            models.write(tmp_path / "m.onnx", text) if text else models.dense(tmp_path / "m.onnx")
        )
        [job] = planned(path, precisions=precision, accuracy=accuracy, dims=dims or {})
        return judge(
            tolerances_of(job, CaseFiles(Bundle({}), "generated")), {"y": output_errors(got, WANT)}
        )

    return judged


def test_the_errors():
    errors = output_errors(np.array([[4.0, 3.0], [0.0, -1e-9]]), WANT)
    assert (errors["max_abs_error"], errors["top1_agreement"], errors["nonfinite"]) == (1, 0.5, 0)
    assert (errors["cosine"], errors["rel_error"]) == pytest.approx((24 / 25, 2**0.5 / 5))
    assert (
        output_errors(np.array([-np.inf, np.nan, 1]), np.array([-np.inf, 0, 1]))["nonfinite"] == 1
    )
    assert output_errors(np.zeros(2), np.ones(2))["cosine"] == 0
    assert output_errors(np.array([1, 2]), np.array([1, 3]))["agreement"] == 0.5


@pytest.mark.parametrize(
    ("scale", "precision", "settings", "accuracy"),
    [
        (1.01, "fp32", {}, "failed"),
        (1.01, "fp16", {}, "passed"),
        (1.1, "fp16", {}, "failed"),
        (1.1, "int8", {}, "passed"),
        (np.nan, "int8", {}, "failed"),
        (1.1, "fp16", {"max_rel_error": 0.2}, "passed"),
        (
            1.1,
            "fp16",
            {"max_rel_error": 0.2, "precisions": {"fp16": {"max_abs_error": 0.1}}},
            "failed",
        ),
        (1.1, "fp16", {"max_rel_error": 0, "outputs": {"y": {"max_rel_error": 0.2}}}, "passed"),
        (9, "fp16", {"outputs": {"*": {"ignore": True}}}, "not comparable"),
        (9, "fp16", {"waive": "speed study"}, "waived"),
    ],
)
def test_limits(verdict, scale, precision, settings, accuracy):
    judged = verdict(WANT * scale, precision=precision, **settings)
    assert (judged.columns["accuracy"], bool(judged.failure)) == (accuracy, accuracy == "failed")


def test_another_shape_is_wrong_unless_the_data_decides_it(verdict):
    assert "is 1x2, but the reference is 2x2" in verdict(WANT[:1]).failure
    assert verdict(WANT[:1], NMS).columns["accuracy"] == "not comparable"
    assert verdict(WANT[:1] * np.nan, NMS).columns["accuracy"] == "failed"


def test_a_selection_that_is_scattered_back_is_compared(verdict):
    assert verdict(WANT * 2, SCATTERED_BACK, dims={"n": 4}).columns["accuracy"] == "failed"


@pytest.mark.parametrize(
    ("value", "settings", "accuracy", "failure"),
    [
        (np.nan, {}, "failed", "'y' has 1 NaN values"),
        (-np.inf, {}, "not comparable", None),
        (np.nan, {"outputs": {"y": {"ignore": True}}}, "not comparable", None),
    ],
)
def test_nan_is_found_without_a_reference(tmp_path, value, settings, accuracy, failure):
    [job] = planned(models.dense(tmp_path / "m.onnx"), batch_sizes=1, accuracy=settings)
    files = CaseFiles(Bundle({}), "generated", no_reference="it has a plugin")
    measured = against_reference({"y": np.array([1, value])}, Case("", {}, ""), None)
    found = judge(tolerances_of(job, files), measured)
    assert (found.columns["accuracy"], found.failure) == (accuracy, failure)


@pytest.mark.parametrize("spoiled", [2.5, np.nan])
def test_every_request_of_a_repeated_batch_is_checked(tmp_path, spoiled):
    want = np.ones((2, 1, 3), np.float32)
    tensors.save(tmp_path / "want.npz", {"y": want})
    workspace = SimpleNamespace(file=lambda *_: tmp_path / "want.npz")
    case, batch = Case("", {}, "", "want", repeated=True), want.repeat(5, axis=1)
    assert against_reference({"y": batch}, case, workspace)["y"]["rel_error"] == 0
    batch[1, 3, 0] = spoiled
    errors = against_reference({"y": batch}, case, workspace)["y"]
    assert errors["nonfinite"] or errors["rel_error"] > 0.5
