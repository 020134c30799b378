"""A capacity search, from its plan to its row: on the fake GPU, or with a scripted worker."""

import json
import sys
from dataclasses import replace

import pytest

from agents.steps import run_step
from agents.worker.contract import Fault, Outcome
from harness.campaign.flags import load_campaign
from results.errors import InputError
from tests.support import models
from tests.support.jobs import CPU, gpu, host, plan_rows

BRIEF = {"passes": 2, "warmup_s": 0, "seconds": 0.002, "telemetry": False}
UNCHECKED = {"accuracy": {"waive": "scripted"}}
SEQUENCES = "(float[batch, sequence, 2] x) => (float[batch, sequence, 2] y) { y = Relu(x) }"


def scripted(fixed_ms=0.2, each_ms=0.01, fits=10**6, serves=10**6, shared=0, high=9):
    """An engine is 10% slower for each doubling between a batch and the one it is tuned for."""
    sharing = iter(["shared"] * shared)

    def worker(step):
        job, largest = step.job, step.job.cases[-1]
        [bounds] = job.recipe.profiles[0].ranges.values()
        if step.name == "build":
            if bounds.max[0] > fits:
                return Outcome(error="out of GPU memory", fault=Fault.MEMORY)
            return Outcome({"engine": str(bounds), "build_s": 40, "engine_cached": False})
        assert all(job.recipe.profiles[0].holds(case.shapes) for case in job.cases)
        if step.name == "check":
            return Outcome(checks={largest.id: {"outputs": {}}})
        if step.name == "capacity":
            if largest.batch > serves:
                return Outcome(error="out of GPU memory", fault=Fault.MEMORY)
            rates = {"capacity_per_s": 9, "capacity_low_per_s": 9, "capacity_high_per_s": high}
            report = {**rates, "spent_s": 30, "disturbed": next(sharing, None)}
            report["capacity_batches"] = ",".join(str(case.batch) for case in job.cases)
            return Outcome(capacity={largest.id: report})
        passes = {}
        for case in job.cases:
            untuned = abs(case.batch.bit_length() - bounds.opt[0].bit_length())
            ms = (fixed_ms + each_ms * case.batch) * 1.1**untuned
            passes[case.id] = {"median_ms": ms, "samples_ms": [ms] * 5, "cuda_graph": True}
            passes[case.id]["spent_s"] = 1
            if step.name == "survey" and ms > job.capacity.limit_ms:
                break
        return Outcome(passes=passes)

    return worker


def built(steps):
    ranges = (s.job.recipe.profiles[0].ranges["x"] for s in steps if s.name == "build")
    return list(dict.fromkeys((r.min[0], r.opt[0], r.max[0]) for r in ranges))


def test_a_row_has_the_rate_and_the_configuration(measured, monkeypatch):
    [row] = measured(capacity="3ms", batch_sizes=2, timing=BRIEF, tensorrt="8.6.0")
    assert (row["status"], row["accuracy"], row["profile"]) == ("ok", "passed", "capacity 3ms")
    assert row["capacity_batches"].split(",")[-1] == str(row["batch"]) != "1"
    assert row["shapes"].startswith(f"x:{row['batch']}x")
    assert row["request_shapes"] == row["min_shapes"] != row["max_shapes"]
    assert row["capacity_low_per_s"] <= row["capacity_per_s"] <= row["capacity_high_per_s"]
    assert (row["engine_cached"], "batch" in json.loads(row["dims"])) == (False, False)

    # The batch sizes share a context, unless a change of shape spoils its graphs.
    apart = "each batch size gets a context of its own"
    assert apart not in "".join(measured.found.log)
    monkeypatch.setenv("FAKE_STALE_GRAPHS", "1")
    step = next(step for step in measured.steps if step.name == "capacity")
    brief = replace(step.job, capacity=replace(step.job.capacity, limit_ms=0.001))
    stale = run_step(step.name, brief, sys.executable, 120)
    assert (stale.error, apart in stale.log) == (None, True)


def test_a_cpu_that_is_too_slow_has_no_capacity_and_says_so(measured):
    [row] = measured(device=CPU, capacity="1us", timing=BRIEF | {"seconds": 0.0001})
    assert (row["status"], row["batch"], row["capacity_per_s"]) == ("ok", 1, 0)
    assert "even a light load missed a p99 of 0.001 ms" in row["notes"]


@pytest.mark.parametrize(
    ("limit", "engines", "batch"),
    [
        ("1ms", [(1, 16, 32)], 30),  # The first engine is tuned for it already.
        ("10ms", [(1, 16, 32), (1, 192, 240)], 240),
        ("0.3ms", [(1, 16, 32), (1, 1, 1)], 1),
        ("0.1ms", [(1, 16, 32)], 1),  # No profile could make up that much.
    ],
)
def test_it_builds_only_engines_that_could_win(measured, limit, engines, batch):
    [row] = measured(scripted(), capacity=limit, **UNCHECKED)
    assert (built(measured.steps), row["batch"]) == (engines, batch)
    assert row["capacity_search_s"] == 30 + len(engines)


def test_a_model_that_mixes_its_requests_is_inaccurate_and_says_why(measured, tmp_path):
    def worker(step):
        if step.name == "build" or step.job.checking:
            return run_step(step.name, step.job, sys.executable, 120)
        return scripted()(step)

    text = "(float[batch, 4] x) => (float[batch, 4] y) { y = Softmax<axis = 0>(x) }"
    path = models.write(tmp_path / "m.onnx", text)
    [row] = measured(worker, path=path, capacity="1ms", batch_sizes=2, timing=BRIEF)
    assert (row["status"], "needs --batch-sizes 1" in row["notes"]) == ("inaccurate", True)


def test_a_batch_that_keeps_up_on_an_untuned_engine_gets_its_own(measured):
    measured(scripted(0.25, 0.0665), capacity="6ms", **UNCHECKED)
    assert built(measured.steps)[:2] == [(1, 16, 32), (1, 32, 40)]


def test_given_batch_sizes_are_a_ceiling(measured):
    [row] = measured(scripted(), capacity="100ms", batch_sizes=[1, 6], **UNCHECKED)
    assert (built(measured.steps)[-1][2], row["batch"]) == (6, 6)


def test_a_dla_gets_engines_of_one_shape(measured, monkeypatch):
    monkeypatch.setattr("harness.planning.jobs._verdict", lambda *_: None)
    dla = gpu("dla0", "Jetson AGX Orin", "8.7", family="jetson")
    settings = {"devices": "kind=dla", "precisions": "fp16", "tensorrt": "8.6.0", **UNCHECKED}
    [row] = measured(scripted(5, 1), device=dla, capacity="40ms", **settings)
    assert all(low == high for low, _, high in built(measured.steps))
    assert 1 < len(built(measured.steps)) <= 3
    assert (row["min_shapes"], row["batch"] > 1) == (row["shapes"], True)


@pytest.mark.parametrize(
    ("room", "most"), [({"fits": 5}, 5), ({"fits": 100}, 100), ({"serves": 50}, 50)]
)
def test_the_batch_shrinks_to_fit_the_memory(measured, room, most):
    [row] = measured(scripted(**room), capacity="10ms", **UNCHECKED)
    assert row["status"] == "ok"
    assert most / 2 < row["batch"] <= most


@pytest.mark.parametrize(("shared", "conditions"), [(2, None), (3, "shared")])
def test_a_search_beside_another_program_is_repeated_and_then_marked(measured, shared, conditions):
    [row] = measured(scripted(shared=shared), capacity="1ms", **UNCHECKED)
    assert [step.label for step in measured.steps if step.name == "capacity"] == [
        f"search rates{again}, batches up to 30" for again in ("", " again", " again")
    ]
    assert row["conditions"] == conditions


def test_a_rate_far_below_one_that_passed_is_noisy(measured):
    [row] = measured(scripted(high=20), capacity="1ms", **UNCHECKED)
    assert (row["capacity_per_s"], row["conditions"]) == (9, "noisy")


def test_the_plan_has_a_row_for_each_kind_of_request(tmp_path):
    path = models.write(tmp_path / "m.onnx", SEQUENCES)
    sizes = {"dims": {"batch": [1, 8], "sequence": [4, 6]}, "engines": "multi-profile"}
    rows = plan_rows(path, host(gpu()), capacity="0.02 s", **sizes)
    assert [(row["capacity_limit_ms"], row["batch"], row["dims"]) for row in rows] == [
        (20, 1, '{"sequence": 4}'),
        (20, 1, '{"sequence": 6}'),
    ]
    others = plan_rows(path, host(gpu()), capacity="10ms", **sizes) + plan_rows(path, **sizes)
    assert not {row["series_id"] for row in rows} & {row["series_id"] for row in others}


def test_a_campaign_with_profiles_is_searched_once_they_are_set_aside(tmp_path):
    ranges = {"x": {"min": "1x64", "opt": "4x64", "max": "8x64"}}
    given = {
        "models": [{"path": str(models.dense(tmp_path / "m.onnx")), "profiles": {"p": ranges}}]
    }
    with pytest.raises(InputError, match="add --profiles auto"):
        load_campaign(given, {"--capacity": "5ms"})
    [spec] = load_campaign(given, {"--capacity": "5ms", "--profiles": "auto"}).models
    assert (spec.capacity, spec.profiles) == ("5ms", {})


def test_a_model_with_a_fixed_batch_keeps_it(measured, tmp_path):
    path = models.dense(tmp_path / "fixed.onnx", batch=3)
    [row] = measured(path=path, capacity="1us", timing=BRIEF)
    assert (row["status"], row["batch"], row["capacity_batches"]) == ("ok", 3, "3")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("20", "with its unit, as in 20ms"),
        ("1,500ms", "Write 1500 or 1.500"),
        ("0ms", "above 0"),
        ("60s", "10s at most"),
        ("20ms --streams 2", "--streams: a capacity search chooses its own"),
        ("20ms --sources 2 --fps 3", "does not go with `paced`"),
        ("20ms --opt-shapes x:8x3x6x5", "chooses its own profiles"),
        ("20ms --profiles per-shape", "chooses its own profiles"),
    ],
)
def test_a_bad_limit_or_a_conflict_is_refused(cli, tmp_path, flags, message):
    result = cli("run", models.small_convnet(tmp_path / "m.onnx"), "--capacity", *flags.split())
    assert (result.status, message in " ".join(result.err.split())) == (2, True), result.err
