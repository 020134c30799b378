"""Streams, formats, the profiler and prebuilt engines, on a real GPU with a real TensorRT."""

import statistics
import sys
from dataclasses import replace

import pytest

from agents.cache import Cache
from agents.host import HostSettings, describe_host
from agents.steps import run_step
from tests import models
from tests.jobs import for_worker
from tests.workers import all_steps, worst_error

pytestmark = pytest.mark.hardware


@pytest.fixture(scope="module")
def job_for():
    here = describe_host(HostSettings())
    return lambda path, **settings: for_worker(
        path, here, devices="device=*/gpu0", backends="tensorrt", **settings
    )


@pytest.fixture
def convnet(tmp_path):
    return models.small_convnet(tmp_path / "m.onnx")


def only(outcome):
    assert (outcome.error, outcome.case_errors) == (None, {}), outcome.log
    [case] = outcome.cases.values()
    return case


def test_streams_overlap_and_their_rate_fits_their_latencies(job_for, tmp_path):
    timing = {"streams": 2, "min_iterations": 200}
    job = job_for(models.wide(tmp_path / "m.onnx"), batch_sizes=65536, timing=timing)
    case = only(all_steps(job)[2])
    assert (case["cuda_graph"], len(case["samples_ms"])) == (True, 400)
    # Little's law: two inferences are under way at all times.
    under_way = case["queries_per_s"] * statistics.fmean(case["samples_ms"]) / 1000
    assert under_way == pytest.approx(2, rel=0.1)


def test_layers_are_profiled(job_for, convnet):
    job = job_for(convnet, batch_sizes=2, timing={"idle_s": 0.01})
    built, _, timed = all_steps(job)
    assert 0 < statistics.median(only(timed)["samples_ms"]) < 10
    job = replace(job, engine=built.facts["engine"])
    layers = only(run_step("layers", job, sys.executable, 60))["layers"]
    assert all(len(layer["samples_ms"]) == 100 and layer["ran_on"] == "gpu" for layer in layers)
    assert any("conv" in (layer["inspected"] or "") for layer in layers)


@pytest.mark.parametrize("layout", ["hwc", "chw32"])
def test_other_layouts_give_the_same_outputs(job_for, convnet, layout):
    builder = dict.fromkeys(("input_formats", "output_formats"), f"fp32:{layout}")
    assert worst_error(all_steps(job_for(convnet, batch_sizes=2, builder=builder))[1]) < 1e-4


def test_a_prebuilt_engine_runs_alone(job_for, convnet):
    built = run_step("build", job_for(convnet, batch_sizes=[1, 2, 4]), sys.executable, 120)
    path = convnet.with_suffix(".engine")
    path.write_bytes((Cache().bundles / built.facts["engine"] / "engine.plan").read_bytes())
    case = only(all_steps(job_for(path))[1])
    assert (case["shapes"], case["ranges"]["x"]["max"]) == ({"x": [2, 3, 6, 5]}, [4, 3, 6, 5])
