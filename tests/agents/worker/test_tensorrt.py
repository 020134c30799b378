"""What differs between versions, formats and prebuilt engines, against the strict fake."""

import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from agents.cache import Cache
from agents.steps import run_step
from agents.worker.backends.trt import library
from agents.worker.contract import Fault
from tests.support import models
from tests.support.jobs import for_worker
from tests.support.workers import all_steps, settings_of, worst_error


def build(job):
    return run_step("build", job, sys.executable, 60)


def later(step, job, built):
    return run_step(step, replace(job, engine=built.facts["engine"]), sys.executable, 60)


@pytest.mark.parametrize("version", ["8.5.2", "8.6.1", "9.3.0", "10.3.0", "11.0.0"])
def test_each_version_builds_loads_runs_on_two_streams_and_profiles(faked, convnet, version):
    job = for_worker(convnet, faked(version), batch_sizes=2, timing={"streams": 2})
    built, checked, timed = all_steps(job)
    assert worst_error(checked) < 1e-5
    [case] = timed.passes.values()
    assert case["samples_ms"] == pytest.approx([1.18] * 10)
    assert case["queries_per_s"] == pytest.approx(2 * 1000 / 1.18)
    [layers] = later("layers", job, built).layers.values()
    assert [(x["name"], x["precision"], x["ran_on"]) for x in layers] == [
        (name, "fp32", "gpu") for name in ("conv", "relu", "pool", "mix")
    ]
    assert layers[0]["samples_ms"] == pytest.approx([1.18 / 4] * 100)


@pytest.mark.parametrize(
    ("precision", "formats", "least", "most"),
    [
        ("int8", ("int8:dla_hwc4", "int8:chw32"), 1e-3, 0.03),
        ("fp16", ("fp16:hwc8", "fp16:chw16"), 1e-5, 0.002),
        ("fp32", ("fp32:hwc", "fp32:chw32"), 0, 1e-5),
    ],
)
def test_inputs_and_outputs_are_laid_out_as_the_engine_wants(
    faked, convnet, precision, formats, least, most
):
    builder = dict(zip(("input_formats", "output_formats"), formats, strict=True))
    job = for_worker(convnet, faked("10.3.0"), precisions=precision, batch_sizes=2, builder=builder)
    built = build(job)
    assert least <= worst_error(later("check", job, built)) < most


@pytest.mark.parametrize(
    ("version", "settings", "cause"),
    [
        ("8.5.2", {"optimization_level": 5}, "needs TensorRT 8.6"),
        ("8.5.2", {"max_aux_streams": 0}, "needs TensorRT 8.6"),
        ("8.6.1", {"tiling_level": 1}, "has no TilingOptimizationLevel"),
        ("11.0.0", {"input_formats": "fp16:chw"}, "the file's own types hold"),
        ("11.0.0", {"layer_precisions": {"*": "fp32"}}, "keep_fp32"),
        ("10.3.0", {"output_formats": "int8:chw"}, "needs a scale"),
    ],
)
def test_a_setting_that_cannot_be_had_is_never_dropped(faked, convnet, version, settings, cause):
    outcome = build(for_worker(convnet, faked(version), precisions="fp16", builder=settings))
    assert (outcome.fault, cause in outcome.error) == (Fault.UNSUPPORTED, True)


def test_flags_and_layer_precisions_as_trtexec_gives_them(faked, convnet):
    builder = {
        "precision_flags": "int8",
        "tf32": False,
        "layer_precisions": {"conv": "fp32", "*": "int8", "*l*": "fp16"},
        "precision_constraints": "prefer",
    }
    built = settings_of(
        build(for_worker(convnet, faked("10.3.0"), precisions="int8", builder=builder))
    )
    assert built["flags"] == ["INT8", "PREFER_PRECISION_CONSTRAINTS"]
    assert built["pinned"] == {"conv": "FLOAT", "relu": "HALF", "pool": "HALF", "mix": "INT8"}


def test_a_wildcard_passes_over_layers_with_no_output(faked, tmp_path):
    text = """(float[4] x) => (float[4] y) <int64 twice = {2}, bool yes = {1}> {
        [first] r = Relu(x)
        y = Loop(twice, yes, r) <body = b (int64 i, bool c, float[4] a) => (bool d, float[4] e) {
            d = Identity(c) e = Neg(a)
        }>
    }"""
    path, builder = models.write(tmp_path / "m.onnx", text), {"layer_precisions": {"*": "fp32"}}
    built = build(for_worker(path, faked("10.3.0"), precisions="fp16", builder=builder))
    assert settings_of(built)["pinned"] == {"first": "FLOAT"}


def write_plugin(folder, source):
    command = ["cc", "-shared", "-fPIC", "-xc", "-o", folder / "libp.so", "-"]
    subprocess.run(command, input=source, text=True, check=True)


@pytest.mark.parametrize("version", ["8.6.1", "11.0.0"])
def test_a_plugin_layer_is_built_loaded_and_timed(faked, tmp_path, version):
    write_plugin(tmp_path, "void Twist(void) {}")
    text = "(float[1, 4] x) => (float[1, 4] y) { [odd] y = vendor.Twist(x) }"
    job = for_worker(models.write(tmp_path / "m.onnx", text), faked(version), plugins="libp.so")
    built, _, timed = all_steps(job)
    assert [len(case["samples_ms"]) for case in timed.passes.values()] == [5]
    without = replace(job, engine=built.facts["engine"], recipe=replace(job.recipe, plugins=()))
    assert "Cannot find plugin" in run_step("time", without, sys.executable, 60).error


@pytest.mark.parametrize(("refusal", "fails"), [(1, False), (2, True)])
def test_a_plugin_library_may_have_registered_itself(faked, convnet, refusal, fails):
    write_plugin(convnet.parent, f"int getCreators(void) {{ return {refusal}; }}")
    outcome = build(for_worker(convnet, faked(), plugins="libp.so"))
    assert ("engine" not in outcome.facts) == fails
    assert ("could not register a plugin library" in str(outcome.error)) == fails


@pytest.mark.parametrize(
    ("seed", "said"),
    [(b'timings{"Conv": "mine"}', "given"), (b"?", "none"), (b"of another device", "none")],
)
def test_a_timing_cache_seeds_the_build_or_the_row_says_so(faked, convnet, seed, said):
    convnet.with_name("t.cache").write_bytes(seed)
    facts = build(for_worker(convnet, faked("10.3.0"), builder={"timing_cache": "t.cache"})).facts
    written = (Cache().bundles / facts["engine"] / "timing.cache").read_bytes()
    assert (facts["timing_cache"], b"mine" in written) == (said, said == "given")
    assert ("remark" in facts) == (said == "none")


@pytest.mark.parametrize("version", ["8.5.2", "11.0.0"])
def test_a_tensorrt_that_cannot_start_is_the_devices_fault(faked, monkeypatch, convnet, version):
    job = for_worker(convnet, faked(version))
    monkeypatch.setenv("FAKE_DRIVER_TOO_OLD", "1")
    outcome = build(job)
    assert outcome.fault == Fault.DEVICE
    assert outcome.error == "TensorRT could not start: CUDA initialization failure with error: 35"


def test_tensorrt_8_names_the_operator_that_it_lacks(faked, tmp_path):
    path = models.write(tmp_path / "m.onnx", "(float[1] x) => (float[1] y) { y = vendor.Twist(x) }")
    assert 'node 0 (Twist -> "y")' in build(for_worker(path, faked("8.6.1"))).error


@pytest.fixture
def engine(faked, convnet):
    profiles = {
        "few": {"x": {"min": "1x3x6x5", "opt": "2x3x6x5", "max": "4x3x6x5"}},
        "many": {"x": "8x3x6x5"},
    }
    built = build(for_worker(convnet, faked(), profiles=profiles, engines="multi-profile"))
    path = convnet.with_suffix(".engine")
    path.write_bytes((Cache().bundles / built.facts["engine"] / "engine.plan").read_bytes())
    return path


def checked_alone(path, host, **settings):
    job = for_worker(path, host, **settings)
    return later("check", job, build(job))


def test_a_prebuilt_engine_tells_its_own_shapes(faked, engine):
    [case] = checked_alone(engine, faked()).checks.values()
    assert (case["shapes"], case["batch"], case["profiles"]) == ({"x": [2, 3, 6, 5]}, 2, 2)
    np.zeros((8, 3, 6, 5), "f4").tofile(engine.with_name("x.bin"))
    shapes = ["x:8x3x6x5", "x:4x3x6x5", "x:5x3x6x5", "y:1"]
    checked = checked_alone(engine, faked(), shapes=shapes, inputs={"x": {"file": "x.bin"}})
    assert [case["batch"] for case in checked.checks.values()] == [8]
    assert list(checked.case_errors.values()) == [
        "the file for 'x' has 2880 bytes, and 4x3x6x5 of float32 takes 1440",
        "no profile of the engine holds these shapes. It takes 'x' 1x3x6x5 to 4x3x6x5; "
        "or 'x' 8x3x6x5 to 8x3x6x5",
        "the engine has no input 'y'. It has: x",
    ]


def test_a_prebuilt_engine_is_checked_against_its_onnx_file(faked, engine, convnet):
    checked = checked_alone(convnet, faked(), engine=engine, batch_sizes=[1, 8])
    assert (len(checked.checks), worst_error(checked) < 1e-5) == (2, True)


def test_a_prebuilt_engine_runs_under_the_tf32_setting_of_its_build(faked, convnet):
    built = build(for_worker(convnet, faked(), precisions="tf32"))
    plan = Cache().bundles / built.facts["engine"] / "engine.plan"
    assert len(checked_alone(plan, faked(), precisions="fp32").checks) == 1


def test_an_engine_from_elsewhere_is_refused_with_the_cause(faked, engine):
    refused = [checked_alone(engine, faked("10.3.0")), checked_alone(engine, faked(card="L4"))]
    engine.write_text("words")
    refused.append(checked_alone(engine, faked()))
    assert [(outcome.fault, outcome.error[:30]) for outcome in refused] == [
        (Fault.UNSUPPORTED, "the engine is from another ver"),
        (Fault.UNSUPPORTED, "the engine is from another GPU"),
        (Fault.MODEL, "this is no engine, or one of a"),
    ]


def test_onnx_runtime_profiles_its_nodes_on_a_cpu(tmp_path):
    job = for_worker(models.wide(tmp_path / "m.onnx"), batch_sizes=4)
    [layers] = later("layers", job, build(job)).layers.values()
    assert any("MatMul" in layer["operator"] or "Gemm" in layer["operator"] for layer in layers)
    assert all(len(x["samples_ms"]) == 100 and min(x["samples_ms"]) > 0 for x in layers)


def test_with_no_flag_the_builder_may_still_choose_types(faked, convnet):
    builder = {"precision_flags": [], "input_formats": "fp16:chw", "output_formats": "hwc"}
    job = for_worker(convnet, faked("10.3.0"), precisions="as-is", builder=builder)
    built = build(job)
    assert (settings_of(built)["flags"], settings_of(built)["strongly_typed"]) == (["TF32"], False)
    assert worst_error(later("check", job, built)) < 0.002


@pytest.mark.parametrize(("module", "flags"), [("tensorrt", True), ("tensorrt_rtx", False)])
def test_the_flags_that_rtx_still_lists_set_no_precision(monkeypatch, module, flags):
    listing = SimpleNamespace(
        __name__=module,
        __version__="1.4",
        BuilderFlag=SimpleNamespace(FP16=0, INT8=1),
        NetworkDefinitionCreationFlag=SimpleNamespace(STRONGLY_TYPED=1),
    )
    monkeypatch.setattr(library, "_import", lambda: listing)
    assert library.probe()["features"] == ["strongly_typed"] + ["flag_FP16", "flag_INT8"] * flags


def test_a_pass_starts_with_the_lead_in(faked, convnet):
    job = for_worker(convnet, faked(), batch_sizes=2)
    budget = replace(job.budget, warmup_s=None, lead_in_s=1.5)
    [case] = all_steps(replace(job, budget=budget))[2].passes.values()
    assert case["spent_s"] > 1.5


@pytest.mark.parametrize(("throttle", "longer"), [(0x04, True), (0, False)])
def test_a_pass_at_the_power_cap_samples_for_a_second(faked, convnet, throttle, longer):
    job = for_worker(convnet, faked(throttle=throttle), batch_sizes=2)
    budget = replace(job.budget, seconds=None, min_seconds=0, max_seconds=0)
    [case] = all_steps(replace(job, budget=budget))[2].passes.values()
    assert case["throttle_reasons"] == ["power cap"] * longer
    assert (len(case["samples_ms"]) > budget.min_iterations) == longer
    assert case["spent_s"] > 1 or not longer
