"""What the fake cannot vouch for, on a real GPU with a real TensorRT."""

import statistics
import sys
import time
from dataclasses import replace

import pytest

from agents.host import HostSettings, describe_host
from agents.steps import run_step
from agents.worker.timing.cuda import Cuda
from tests.support import models
from tests.support.commands import trtfleet, write_campaign
from tests.support.jobs import for_worker
from tests.support.workers import all_steps, only, worst_error

pytestmark = pytest.mark.hardware


@pytest.fixture(scope="module")
def job_for():
    here = describe_host(HostSettings())
    return lambda path, **settings: for_worker(
        path, here, devices="device=*/gpu0", backends="tensorrt", **settings
    )


def test_streams_overlap_and_their_rate_fits_their_latencies(job_for, tmp_path):
    timing = {"streams": 2, "min_iterations": 200}
    job = job_for(models.wide(tmp_path / "m.onnx"), batch_sizes=65536, timing=timing)
    case = only(all_steps(job)[2])
    assert (case["cuda_graph"], len(case["samples_ms"])) == (True, 400)
    # Little's law: two inferences are under way at all times.
    under_way = case["queries_per_s"] * statistics.fmean(case["samples_ms"]) / 1000
    assert under_way == pytest.approx(2, rel=0.1)


def test_copies_sensors_and_a_cold_l2(job_for, convnet):
    timing = {"seconds": 0.3, "cold_l2": True}
    case = only(all_steps(job_for(convnet, batch_sizes=4096, timing=timing))[2])
    assert (case.get("copies_trouble"), case["telemetry_trouble"]) == (None, None)
    assert 1 < 4096 * 360 / case["h2d_ms"] / 1e6 < 1000  # Gigabytes a second.
    assert 0 < case["enqueue_ms"] < case["end_to_end_ms"] > case["h2d_ms"] + case["d2h_ms"]
    assert min(case["gpu_clock_mhz"], case["temperature_c"], case["power_w"]) > 0
    assert (case["other_processes"], case["disturbed"]) == (0, None)


def test_energy_and_paced_requests(job_for, tmp_path):
    paced = {"sources": 3, "fps": 30, "arrivals": "synchronised", "seconds": 1}
    settings = {"batch_sizes": [1, 4], "paced": paced, "timing": {"energy_s": 2}}
    job = job_for(models.wide(tmp_path / "m.onnx"), **settings)
    job = replace(job, engine=all_steps(job)[0].facts["engine"])
    single, batched = run_step("paced", job, sys.executable, 60).paced.values()
    assert [(served["kept_up"], served["mean_batch"]) for served in (single, batched)] == [
        (True, 1),
        (True, 3),
    ]
    metered = only(run_step("energy", replace(job, cases=job.cases[1:]), sys.executable, 60))
    assert metered["load_power_w"] > metered["idle_power_w"] > 0


def test_a_capacity_lies_between_single_requests_and_full_batches(tmp_path):
    timing = {"preset": "quick", "seconds": 0.1, "max_repeats": 0}
    model = {"path": models.wide(tmp_path / "m.onnx"), "batch_sizes": 4, "timing": timing}
    settings = {"capacity": "20ms", "backends": "tensorrt", "precisions": "fp16"}
    campaign = write_campaign(tmp_path, models=[model], **settings)
    [row] = trtfleet("run", campaign, "--format", "json", cwd=tmp_path).rows
    assert (row["status"], row["batch"] > 1) == ("ok", True), row["reason"]
    most = row["samples_per_s"] * row["capacity_streams"]
    assert 1000 / row["end_to_end_ms"] < row["capacity_per_s"] < 1.05 * most


@pytest.fixture
def hungry(tmp_path):
    """At a batch of 4096, it needs 64 MiB between its layers."""
    text = """(float[batch, 64] x) => (float[batch, 64] y) {
        wide = MatMul(x, w1) shares = Softmax(wide) y = MatMul(shares, w2)
    }"""
    weights = {"w1": models.weights(64, 4096), "w2": models.weights(4096, 64)}
    return models.write(tmp_path / "m.onnx", text, **weights)


@pytest.mark.parametrize(
    "builder",
    [
        {"workspace_mb": 512},
        {"optimization_level": 0},
        {"optimization_level": 5},
        {"max_aux_streams": 0},
        {"sparsity": True},
        {"tiling_level": 1},
    ],
    ids=str,
)
def test_builder_settings_give_the_same_outputs(job_for, hungry, builder):
    assert worst_error(all_steps(job_for(hungry, batch_sizes=4096, builder=builder))[1]) < 1e-4


def test_too_small_a_workspace_fails_the_build(job_for, hungry):
    job = job_for(hungry, batch_sizes=4096, builder={"workspace_mb": 1})
    assert "workspace" in run_step("build", job, sys.executable, 120).error


@pytest.mark.parametrize(("sleeps", "least", "most"), [(False, 0.8, 2), (True, 0, 0.2)])
def test_a_wait_that_sleeps_leaves_the_core_idle(sleeps, least, most):
    cuda = Cuda(sleeps)
    cuda.hold(0.5)
    start = time.thread_time()
    cuda.wait()
    assert least <= (time.thread_time() - start) / 0.5 < most


def test_a_model_over_2_gb_runs_whole(tmp_path):
    # In a row, the errors of TensorRT-RTX's fp32 products add up, to beyond the tolerance.
    path, size = models.large(tmp_path, 2.2, chained=False)
    flags = ("--dim", "batch=2", "--precision", "fp32", "--backend", "tensorrt", "--passes", "2")
    [row] = trtfleet("run", path, *flags, "--format", "json", cwd=tmp_path).rows
    assert (row["status"], row["accuracy"], row["kind"]) == ("ok", "passed", "gpu"), row["reason"]
    assert row["engine_bytes"] >= size > 2**31
