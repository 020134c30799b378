"""From a job's sequence of steps to its rows: real workers on the fake GPU, or scripted ones."""

import contextlib
import itertools
import json
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import pytest

from agents.sequence import Findings, attempt
from agents.worker.contract import Fault, Outcome, TimingPass
from agents.worker.timing.telemetry import disturbance
from harness import api
from harness.run.folder import read_host
from results.columns import combine_passes
from tests.support import models
from tests.support.commands import BRIEF, fake_gpu
from tests.support.jobs import CPU, gpu, host, planned, prepared


def scripted(timed, **other_steps):
    """`timed` gets a case's batch, its count of passes and the engine's number."""
    counts, engines = {}, {}

    def worker(step):
        job = step.job
        if step.name in other_steps:
            return other_steps[step.name](job)
        if step.name == "build":
            return Outcome({"engine": str(engines.setdefault(job.recipe.build, len(engines)))})
        if step.name == "check":
            return Outcome(checks={case.id: {"outputs": {}} for case in job.cases})
        outcome = Outcome()
        for case in job.cases:
            count = next(counts.setdefault(case.id, itertools.count()))
            found = {"cuda_graph": True, "spent_s": 1, **timed(case.batch, count, int(job.engine))}
            if job.checking:
                outcome.checks[case.id] = found.pop("check")
            outcome.passes[case.id] = {"samples_ms": [found["median_ms"]] * 5, **found}
        return outcome

    return worker


UNCHECKED = {"accuracy": {"waive": "scripted"}}


@pytest.fixture(autouse=True)
def adaptive_unless_told(monkeypatch):
    monkeypatch.setitem(BRIEF, "passes", None)


def test_only_the_shapes_that_lack_their_width_are_timed_again(measured):
    noise = {1: 0.001, 2: 0.008, 4: 0.1}
    worker = scripted(lambda batch, count, _: {"median_ms": 1 + noise[batch] * (count % 2)})
    rows = measured(worker, batch_sizes=[1, 2, 4], **UNCHECKED)
    assert [(row["passes"], row["stopped_by"], row["conditions"]) for row in rows] == [
        (3, "interval", None),
        (4, "interval", None),
        (10, "time limit", "noisy"),
    ]
    assert [len(step.job.cases) for step in measured.steps[2:]] == [3, 3, 3, 2, *[1] * 6]
    assert "the time limit of 10 s came before the asked ±1%" in rows[2]["notes"]


def test_the_third_pass_has_the_copies_and_the_first_three_the_tail(measured, monkeypatch):
    monkeypatch.setitem(BRIEF, "seconds", None)
    worker = scripted(lambda batch, count, _: {"median_ms": 1 + 0.008 * (count % 2)})
    measured(worker, batch_sizes=1, **UNCHECKED)
    jobs = [step.job for step in measured.steps[2:]]
    assert [job.budget.transfers for job in jobs] == [False, False, True, False]
    assert [sum(job.tail_samples.values()) for job in jobs] == [100, 100, 100, 0]


@pytest.mark.parametrize(("disturbed", "median", "conditions"), [(2, 1, None), (9, 2, "shared")])
def test_a_disturbed_pass_is_measured_again_then_flagged(measured, disturbed, median, conditions):
    def timed(batch, count, _):
        return {"median_ms": 2, "disturbed": "shared"} if count < disturbed else {"median_ms": 1}

    [row] = measured(scripted(timed), batch_sizes=1, **UNCHECKED)
    assert (row["median_ms"], row["passes"], row["repeated_passes"]) == (median, 3, 2)
    assert row["conditions"] == conditions


def test_what_counts_as_a_disturbance():
    assert disturbance({"other_processes": 1}) == disturbance({"other_cores": 1.2}) == "shared"
    assert disturbance({"throttle_reasons": ["power cap", "temperature"]}) == "throttled"
    assert disturbance({"throttle_reasons": ["power cap"], "other_processes": 0}) is None
    assert disturbance({}, [0.6] * 80 + [2.6] * 20) == "stalled"
    assert disturbance({}, [0.6] * 99 + [30]) is None


def test_rebuilds_tell_the_two_spreads_apart(measured, cli):
    def timed(batch, count, engine):
        return {"median_ms": 1.05**engine * 1.002 ** (count // 3)}

    [row] = measured(scripted(timed), batch_sizes=1, rebuilds=3, **UNCHECKED)
    engines = [step.job.engine for step in measured.steps if step.name == "time"]
    assert engines == ["0", "1", "2"] * 3
    assert (row["builds"], row["passes"], row["median_ms"]) == (3, 9, pytest.approx(1.05 * 1.002))
    spreads = (row["build_spread_pct"], row["pass_spread_pct"])
    assert spreads == pytest.approx((4.878, 0.1998), abs=1e-3)
    # t with two degrees of freedom, over three builds 4.879% apart.
    assert row["median_high_ms"] / row["median_ms"] == pytest.approx(1.1288, abs=1e-4)
    assert "raise --rebuilds" in row["notes"]
    assert "4.88%" in cli("show").out


def test_one_wrong_build_makes_the_row_inaccurate(measured):
    def check(job):
        errors = {"shape": [1], "reference_shape": [1], "nonfinite": int(job.engine)}
        return Outcome(checks={case.id: {"outputs": {"y": errors}} for case in job.cases})

    worker = scripted(lambda *_: {"median_ms": 1}, check=check)
    assert measured(worker, batch_sizes=1, rebuilds=2)[0]["status"] == "inaccurate"


def test_a_cached_engine_is_checked_in_its_first_pass_with_the_same_result(
    measured, monkeypatch, tmp_path
):
    monkeypatch.setenv("TRTFLEET_CACHE", str(tmp_path / "cache"))
    settings = {"batch_sizes": [1, 2], "precisions": "fp16", "timing": {"passes": 2}}
    fresh = measured(**settings)
    assert [step.name for step in measured.steps] == ["build", "check", "time", "time"]
    cached = measured(**settings)
    steps = [(step.name, step.job.checking) for step in measured.steps]
    assert steps == [("build", False), ("time", True), ("time", False)]
    for before, now in zip(fresh, cached, strict=True):
        for column in ("status", "accuracy", "output_errors", "precision_share", "passes"):
            assert now[column] == before[column]
        assert min(now["rel_error"], now["load_s"], now["first_inference_ms"]) > 0
    strict = measured(**settings, accuracy={"max_rel_error": 1e-9})
    assert [row["status"] for row in strict] == ["inaccurate"] * 2


def test_a_check_stands_when_its_pass_is_measured_again(measured):
    def timed(batch, count, _):
        errors = {"shape": [1], "reference_shape": [1], "nonfinite": 1}
        first = {"disturbed": "shared", "check": {"outputs": {"y": errors}}}
        return {"median_ms": 1, **({} if count else first)}

    worker = scripted(timed, build=lambda _: Outcome({"engine": "0", "engine_cached": True}))
    [row] = measured(worker, batch_sizes=1)
    assert (row["status"], row["passes"], row["repeated_passes"]) == ("inaccurate", 3, 1)


@pytest.mark.parametrize(
    ("found", "conditions"),
    [
        ({"enqueue_ms": 0.7, "h2d_ms": 0.5, "d2h_ms": 0.4}, None),
        ({"enqueue_ms": 0.9}, "enqueue-bound"),
        ({"starved": True}, "enqueue-bound"),
        ({"h2d_ms": 0.7, "d2h_ms": 0.4}, "transfer-bound"),
        ({"throttle_reasons": ["power cap"]}, "throttled"),
        ({"overcurrent_events": 1, "settled": False}, "throttled,noisy"),
    ],
)
def test_a_row_explains_itself(measured, found, conditions):
    worker = scripted(lambda *_: {"median_ms": 1, "copies_mean_ms": 1, **found})
    [row] = measured(worker, batch_sizes=1, **UNCHECKED)
    assert row["conditions"] == conditions
    said = [note.partition(":")[0] for note in row["notes"].split("; ")]
    assert set(filter(None, (conditions or "").split(","))) <= set(said)


@pytest.mark.parametrize(
    ("reason", "timing", "warned"),
    [
        ("power cap", {}, False),
        ("power cap", {"preset": "quick"}, True),
        ("power cap", {"max_iterations": 50}, True),
        ("power cap", {"seconds": 0.5}, True),
        ("power cap", {"seconds": 3}, False),
        ("power cap", {"preset": "thorough"}, False),
        ("temperature", {}, False),
    ],
)
def test_short_passes_at_the_power_cap_are_not_to_be_trusted(
    measured, monkeypatch, reason, timing, warned
):
    monkeypatch.setitem(BRIEF, "seconds", None)
    worker = scripted(lambda *_: {"median_ms": 1, "throttle_reasons": [reason]})
    [row] = measured(worker, batch_sizes=1, timing=timing, **UNCHECKED)
    assert ("can be 2% off" in row["notes"]) == warned


@pytest.mark.parametrize("rebuilds", [1, 2])
def test_an_interval_below_the_floor_is_explained_and_not_blamed_on_noise(measured, rebuilds):
    worker = scripted(lambda *_: {"median_ms": 1})
    timing = {"interval_pct": 0.1}
    [row] = measured(worker, batch_sizes=1, timing=timing, rebuilds=rebuilds, **UNCHECKED)
    assert (row["median_high_ms"], row["conditions"]) == (pytest.approx(1.0025), None)
    assert "no interval is narrower than ±0.25%" in row["notes"]


@pytest.mark.parametrize(("disturbed", "energy"), [(None, (600, 400)), ("shared", (None, None))])
def test_energy_with_and_without_idle_power(measured, disturbed, energy):
    found = {"load_power_w": 300, "idle_power_w": 100, "queries_per_s": 500, "disturbed": disturbed}
    worker = scripted(
        lambda *_: {"median_ms": 2},
        energy=lambda job: Outcome(energy={job.cases[0].id: found}),
        paced=lambda job: Outcome(error="it crashed", fault=Fault.CRASH),
    )
    [row] = measured(
        worker, batch_sizes=1, energy=True, paced={"sources": 1, "fps": 1}, **UNCHECKED
    )
    assert (row.get("energy_mj"), row.get("net_energy_mj")) == energy
    assert (row["status"], row.get("paced_sources")) == ("ok", None)
    assert "not paced: it crashed" in row["notes"]
    assert ("no energy: another program" in row["notes"]) == bool(disturbed)


def test_what_troubled_only_the_energy_or_paced_passes_is_told(measured):
    def answering(step, **found):
        return lambda job: Outcome(**{step: {job.cases[0].id: {"disturbed": None, **found}}})

    load = {"sources": 1, "fps": 1, "arrivals": "poisson"}
    power = {"load_power_w": 700, "idle_power_w": 100, "queries_per_s": 500}
    worker = scripted(
        lambda *_: {"median_ms": 2},
        energy=answering("energy", **power, throttle_reasons=["power cap"]),
        paced=answering(
            "paced", **load, kept_up=False, no_graph_reason="no room", lacks_batches=[2]
        ),
    )
    [row] = measured(worker, batch_sizes=4, energy=True, paced=load, **UNCHECKED)
    assert (row["conditions"], row["energy_mj"]) == ("throttled", 1400)
    assert "paced without a CUDA graph: no room; paced without batches of 2" in row["notes"]


def test_a_group_stays_in_step_when_one_job_is_built_again(tmp_path):
    [job] = planned(models.dense(tmp_path / "m.onnx"), host(gpu()), batch_sizes=1)
    job = prepared(job).worker_job()
    group = [
        (replace(job, device=name, cases=(replace(job.cases[0], id=name),)), Findings())
        for name in "ab"
    ]

    def run(engine_of_b, *disturbances):
        steps, outcome, pending = attempt(group), None, list(disturbances)
        with contextlib.suppress(StopIteration):
            while step := steps.send(outcome):
                timed = {"median_ms": 1, "cuda_graph": True, "spent_s": 1}
                timed["disturbed"] = step.name == "time" and pending and pending.pop()
                cases = {m.cases[0].id: timed for m in (step.job, *step.job.companions)}
                engine = engine_of_b if step.job.device == "b" else ""
                outcome = Outcome(
                    {"engine": engine}, {case: {"outputs": {}} for case in cases}, cases
                )

    run("first", "shared", "shared")
    run("second", "shared")
    (_, first), (_, second) = group
    assert first.passes["a"] == second.passes["b"]
    assert [first.repeats, second.repeats] == [{"a": 1}, {"b": 1}]


def test_everything_at_once_with_real_workers(measured, cli):
    timing = {"passes": 2, "energy_s": 1, "cold_l2": True}
    paced = {"sources": 3, "fps": 10, "arrivals": "Synchronized", "seconds": 1}
    settings = {"rebuilds": 2, "energy": True, "paced": paced, "timing": timing}
    rows = measured(card=fake_gpu(lacks=["energy"]), batch_sizes=[1, 4], **settings)
    assert [step.job.recipe.build[16:] for step in measured.steps[:4:2]] == ["", "-1"]
    for row in rows:
        # The fake's kernel takes 1 ms and 1 µs an element, and its copies 1 ms a megabyte.
        compute, h2d = 1 + 0.09 * row["batch"], 360e-6 * row["batch"]
        assert (row["median_ms"], row["h2d_ms"]) == pytest.approx((compute, h2d))
        assert row["host_median_ms"] == pytest.approx(compute + h2d + row["d2h_ms"])
        assert (
            min(row["d2h_ms"], row["end_to_end_ms"], row["first_inference_ms"], row["load_s"]) > 0
        )
        assert (row["status"], row["engine_cached"], row["passes"]) == ("ok", False, 4)
        assert (row["gpu_clock_mhz"], row["other_processes"]) == (1980, 0)
        assert row["load_power_w"] == 300
        assert (row["paced_kept_up"], row["paced_arrivals"]) == (True, "synchronised")
        assert json.loads(row["timing"])["cold_l2"]
    assert rows[0]["paced_mean_batch"] == 1
    assert rows[1]["paced_mean_batch"] >= 3
    shown = cli("show", "--details").out
    assert all(title in shown for title in ("From arrival", "Energy for", "copy in", "GPU MHz"))
    assert max(map(len, shown.splitlines())) <= 80


def test_all_that_a_pass_reports_is_a_declared_field_or_a_column(measured):
    measured(batch_sizes=1, timing={"passes": 2, "streams": 2})
    [[timed, _]] = measured.found.passes.values()
    assert not set(timed) - {*TimingPass.__annotations__, *combine_passes([])}


def test_a_column_is_combined_from_the_passes_that_report_it(measured):
    columns = ("temperature_c", "power_w", "overcurrent_events")

    def timed(batch, count, _):
        return {"median_ms": 1, **dict.fromkeys(columns, (30, 40, None)[count])}

    [row] = measured(scripted(timed), batch_sizes=1, **UNCHECKED)
    assert [row[column] for column in columns] == [40, 35, 70]


def test_a_second_process_and_no_pinned_memory_cost_no_latency(measured, monkeypatch):
    monkeypatch.setenv("FAKE_NO_PINNED", "1")
    timing = {"passes": 2, "max_repeats": 1}
    [row] = measured(card=fake_gpu(others=1), batch_sizes=1, timing=timing)
    assert (row["conditions"], row["other_processes"], row["repeated_passes"]) == ("shared", 1, 1)
    assert (row["median_ms"], row["h2d_ms"]) == (pytest.approx(1.09), None)
    assert "copies were not timed: out of GPU memory" in row["notes"]


def test_a_cpu_is_paced_and_says_what_it_cannot_do(measured):
    paced, timing = {"sources": 2, "fps": 10, "seconds": 1}, {"passes": 2, "telemetry": False}
    settings = {"energy": True, "rebuilds": 2, "paced": paced, "timing": timing}
    for row in measured(device=CPU, batch_sizes=[1, 2], **settings):
        assert (row["builds"], row["h2d_ms"], row["paced_samples_per_s"]) == (1, None, 20)
        assert row["paced_median_ms"] > row["min_ms"]
        assert "not rebuilt" in row["notes"]
        assert "no energy, as a CPU has no sensor" in row["notes"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--sources 4", "--sources: a paced load needs both"),
        ("--sources 4 --fps 30 --streams 2", "--streams: paced requests are served on one stream"),
        ("--sources 100000 --fps 1000", "over 5,000,000 requests"),
        ("--cold-l2 --streams 2", "--cold-l2: `cold_l2` would flush"),
        ("--preset thorogh", "thorough"),
        ("--interval 0%", "--interval: 'interval_pct'"),
        ("--rebuilds 0", "--rebuilds: 'rebuilds'"),
    ],
)
def test_settings_that_do_not_fit_are_refused(cli, tmp_path, flags, message):
    result = cli("run", models.small_convnet(tmp_path / "m.onnx"), *flags.split())
    assert (result.status, message in result.err) == (2, True), result.err


def test_procure_measures_what_confirms_its_estimate(cli, without_ray, monkeypatch, tmp_path):
    fleet = SimpleNamespace(hosts=[read_host(tmp_path / "probe" / "host.json")])
    monkeypatch.setattr("harness.cluster.fleet.open_fleet", lambda _: nullcontext(fleet))
    assert cli("run", models.dense("m.onnx"), "--dim", "batch=1", "--passes", 2).status == 0
    load = ["procure", "--sources", 4, "--fps", 30, "--price", "H100=1000"]
    assert cli(*load, "--format", "json").rows[0]["basis"] == "estimate"
    [answer] = cli(*load, "--measure", "--passes", 2, "--format", "json").rows
    assert (answer["basis"], answer["units"], answer["watts_from"]) == ("measured", 1, "paced load")
    assert api.procure(sources=8, fps=30, measure=True, passes=2)["basis"].tolist() == ["measured"]
