"""What every TensorRT has to do. The same tests run against the fake and, as hardware, real ones.

Where a real one fails a test that the fake passes, correct the fake too.
"""

import statistics
import uuid
from dataclasses import replace

import numpy as np
import pytest

from agents.cache import Cache
from agents.worker import tensors
from agents.worker.contract import Fault
from harness.models import builtin
from harness.models.convert import Conversion, convert
from tests.support import models
from tests.support.workers import only, worst_error

# Large enough that int8 is faster, so that TensorRT's calibration takes it.
WIDE = {"batch_sizes": 64, "precisions": "int8"}


@pytest.fixture
def wide(tmp_path):
    return builtin.write_convnet(tmp_path / "wide.onnx", 64)


def left_by(built, name):
    return Cache().bundles / built.facts["engine"] / name


def test_an_engine_is_timed_on_two_streams_profiled_and_run_again_from_its_file(trt, convnet):
    job = trt.job(convnet, batch_sizes=[1, 2, 4], timing={"streams": 2})
    built, checked, timed = trt.all_steps(job)
    assert worst_error(checked) < 1e-4
    for case in timed.passes.values():
        assert case["cuda_graph"]
        assert len(case["samples_ms"]) == 10
        assert 0 < statistics.median(case["samples_ms"]) < 100
    layers = only(trt.step("layers", replace(job, cases=job.cases[:1]), built))
    assert all(len(layer["samples_ms"]) == 100 and layer["ran_on"] == "gpu" for layer in layers)
    assert {x["precision"] for x in layers if "conv" in (x["inspected"] or "")} == {"fp32"}

    saved = convnet.with_suffix(".engine")
    saved.write_bytes(left_by(built, "engine.plan").read_bytes())
    case = only(trt.checked(trt.job(saved)))
    assert (case["shapes"], case["ranges"]["x"]["max"]) == ({"x": [2, 3, 6, 5]}, [4, 3, 6, 5])


def test_a_file_that_is_no_engine_is_refused(trt, tmp_path):
    (tmp_path / "m.engine").write_text("words " * 100)
    assert "this is no engine" in trt.checked(trt.job(tmp_path / "m.engine")).error


@pytest.mark.parametrize("layout", ["chw", "hwc", "chw32"])
def test_each_profile_of_one_engine_has_its_shapes_and_layout(trt, convnet, layout):
    builder = dict.fromkeys(("input_formats", "output_formats"), f"fp32:{layout}")
    settings = {"batch_sizes": [1, 5], "profiles": "per-shape", "engines": "multi-profile"}
    job = trt.job(convnet, builder=builder, **settings)
    built, checked, timed = trt.all_steps(job)
    assert (len(timed.passes), worst_error(checked) < 1e-4) == (2, True)
    # The model has two convolutions, and the inspector lists them for each profile.
    assert all(0 < case["matrix_types"]["fp32"] <= 2 for case in checked.checks.values())
    wrong = [replace(job.cases[0], profile_index=2), replace(job.cases[1], profile_index=0)]
    refused = trt.step("check", replace(job, cases=tuple(wrong)), built)
    assert (refused.error, len(refused.case_errors)) == (None, 2)


def test_a_shape_that_a_node_refuses_fails_alone(trt, tmp_path):
    text = """(float[1, 2, side, side] x) => (float[1, 2, side, side] y) {
        half = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(x)
        whole = Resize<mode = "nearest">(half, , twice)
        [skip] y = Add(whole, x)
    }"""
    path = models.write(tmp_path / "m.onnx", text, twice=np.array([1, 1, 2, 2], "f4"))
    profiles = {"p": {"x": {"min": "1x2x8x8", "opt": "1x2x12x12", "max": "1x2x16x16"}}}
    job = trt.job(path, profiles=profiles, dims={"side": [8, 9, 12, 16]})
    built = trt.step("build", job)
    for outcome in (trt.step("check", job, built), trt.step("time", job, built)):
        assert (outcome.error, len(outcome.checks or outcome.passes)) == (None, 3)
        assert list(outcome.case_errors) == [job.cases[1].id]
        assert "skip" in outcome.case_errors[job.cases[1].id]


def test_a_range_that_a_node_refuses_is_the_shapes_fault(trt, tmp_path):
    built = trt.step("build", trt.job(models.kind(tmp_path, "baked_batch"), batch_sizes=[1, 4]))
    assert (built.fault, "squash" in built.error) == (Fault.SHAPE, True)


@pytest.mark.parametrize("kind", ["shape_tensor", "scalars", "indices", "types", "punctuation"])
def test_awkward_inputs_give_the_references_outputs(trt, tmp_path, kind):
    job = trt.job(models.kind(tmp_path, kind), **models.KINDS[kind][2])
    assert worst_error(trt.all_steps(job)[1]) < 1e-4


def test_an_output_that_the_data_sizes_is_sized_anew_at_each_shape(trt, tmp_path):
    job = trt.job(models.kind(tmp_path, "nonzero"), batch_sizes=[1, 9, 3])
    if trt.rtx:
        assert "NonZero" in trt.step("build", job).error
        return
    _, checked, timed = trt.all_steps(job)
    assert [case["outputs"]["found"]["agreement"] for case in checked.checks.values()] == [1] * 3
    assert all("depends on the data" in case["no_graph_reason"] for case in timed.passes.values())


def test_an_unknown_operator_is_named(trt, tmp_path):
    text = "(float[1, 4] x) => (float[1, 4] y) { [odd] y = vendor.Twist(x) }"
    error = trt.step("build", trt.job(models.write(tmp_path / "m.onnx", text))).error
    assert "Twist" in error and "plugin" in error


def test_a_plugin_that_tensorrt_ships_runs_in_the_default_domain(trt, tmp_path):
    path = builtin.write_detector(tmp_path / "m.onnx")
    job = trt.job(path, precisions="fp16", route="graph", batch_sizes=1)
    if trt.rtx:
        assert "Use full TensorRT" in trt.step("build", job).error
    else:
        _, checked, timed = trt.all_steps(job)
        assert {errors["nonfinite"] for errors in only(checked)["outputs"].values()} == {0}
        assert len(only(timed)["samples_ms"]) == 5


def test_a_calibration_and_its_timings_serve_a_second_build(trt, wide):
    trt.needs_flags()
    job = trt.job(wide, tuned=True, **WIDE)
    built = trt.step("build", job)
    settings = {
        "calibration": {"cache": left_by(built, "calibration.cache")},
        "builder": {"timing_cache": left_by(built, "timing.cache")},
    }
    again = trt.job(wide, tuned=True, **WIDE, **settings)
    rebuilt = trt.step("build", again)
    assert "remark" not in rebuilt.facts
    for checked in (trt.step("check", job, built), trt.step("check", again, rebuilt)):
        assert only(checked)["matrix_types"]["int8"] >= 2
        assert worst_error(checked) < 0.2


def test_the_hosts_timings_are_merged_with_a_rechecks_and_reused(trt, convnet):
    job = trt.job(convnet, batch_sizes=2)
    trt.step("build", job)
    recheck = trt.step("build", replace(job, recipe=replace(job.recipe, build=uuid.uuid4().hex)))
    again = trt.step("build", job)
    assert not again.facts["engine_cached"]
    said = recheck.facts["timing_cache"], again.facts["timing_cache"]
    assert said == ("none", "none" if trt.rtx else "reused")


def test_a_timing_cache_that_is_not_taken_is_remarked_on(trt, convnet):
    convnet.with_name("seed").write_bytes(b"no timings")
    built = trt.step("build", trt.job(convnet, batch_sizes=2, builder={"timing_cache": "seed"}))
    assert "without the given timing cache" in built.facts["remark"]


def test_a_node_with_no_name_is_kept_in_fp32_too(trt, tmp_path):
    trt.needs_flags()
    job = trt.job(models.wide(tmp_path / "m.onnx"), precisions="fp16", keep_fp32="op:MatMul")
    built = trt.step("build", job)
    assert list(built.facts["built_with"]["pinned"].values()) == ["fp32"]


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_a_transformers_products_are_counted_by_their_types(trt, tmp_path, precision):
    path = models.transformer(tmp_path / "m.onnx")
    # With the flag alone, the builder keeps so small a model in fp32 whenever that times faster.
    pinned = {"layer_precisions": {"*": "fp16"}} if trt.has_flags and precision == "fp16" else {}
    job = trt.job(path, tuned=True, precisions=precision, batch_sizes=[8, 16], builder=pinned)
    checked = trt.checked(job)
    assert (len(checked.checks), worst_error(checked) < 0.2) == (2, True), checked
    for case in checked.checks.values():
        assert "unknown" not in case["matrix_types"]
        assert case["matrix_types"][precision] >= 2


def test_a_transformer_that_calibration_left_unquantized_is_no_int8_row(trt, tmp_path):
    trt.needs_flags()
    header = "TRT-{}{}{:02}-EntropyCalibration2\n".format(*map(int, trt.version.split(".")[:3]))
    (tmp_path / "given.cache").write_text(f"{header}x: 3c010a14\ny: 3d010a14\n")
    path, calibration = models.transformer(tmp_path / "m.onnx"), {"cache": "given.cache"}
    checked = trt.checked(trt.job(path, precisions="int8", calibration=calibration))
    [reason] = checked.case_skips.values()
    assert reason.startswith("TensorRT ran 0 of") and "route: graph" in reason


def test_a_users_quantized_file_runs_in_int8(trt, tmp_path):
    for name in ("samples", "quantized"):
        (tmp_path / name).mkdir()
    tensors.save(tmp_path / "samples/0.npz", {"x": models.weights(8, 1024) * 8})
    folders = tmp_path / "samples", tmp_path / "quantized"
    path = convert(models.wide(tmp_path / "m.onnx"), Conversion("int8", for_flags=True), *folders)
    job = trt.job(path, **WIDE)
    assert job.recipe.builder.precision_flags == (("INT8", "FP16") if trt.has_flags else ())
    assert only(trt.checked(job))["matrix_types"] == {"int8": 1}
