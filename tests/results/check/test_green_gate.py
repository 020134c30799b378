"""A check that passes means that nothing got worse, and the luck of a build fails none."""

from datetime import timedelta
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import harness
from results.check.history import kernels_of, read_history
from results.check.runs import accept_run
from results.statistics import Allowance
from tests.results.check.test_lineage import night
from tests.support.nights import NEW, OLD, SIDES, judged, measured, nights, write


@pytest.fixture
def short_window(monkeypatch):
    for name, count in (("HISTORY", 6), ("FIRST", 3)):
        monkeypatch.setattr(f"results.check.rules.{name}_NIGHTS", count)


def renamed(slowdown):
    write(*nights([1] * 4), *nights([1] * 3, model="v12"), measured(slowdown, 4, "v13"))


def test_a_model_under_a_new_name_fails_until_that_is_accepted(cli):
    renamed(3)
    result = cli("check", "--format", "markdown", "--junit", "j.xml")
    assert result.status == 1 and result.out.startswith("### trtfleet check: incomplete")
    assert "--rename OLD=NEW" in result.out
    assert ElementTree.parse("j.xml").find("testsuite").get("errors") == "1"
    cli("check", "--accept", "latest", "--where", "model=m")
    assert judged()[0] == 1
    cli("check", "--accept", "latest", "--where", "model=v12")
    assert judged()[0] == 0


@pytest.mark.parametrize(("slowdown", "status"), [(1, 0), (3, 3)])
def test_a_history_is_carried_to_a_new_name_for_good(cli, slowdown, status):
    renamed(slowdown)
    assert cli("check", "--rename", "v12=v13").status == status
    write(measured(1, 5), measured(slowdown, 5, "v14"))
    assert cli("check", "--rename", "v13=v14").status == status
    assert judged()[0] == judged(baseline="run2")[0] == status
    assert cli("check", "--rename", "v13=v13").status == 1
    misspelt = cli("check", "--rename", "v12=v15")
    assert misspelt.status == 2 and "m, v12, v13, v14" in misspelt.err


@pytest.mark.parametrize("rename", ["v12=v13", ["v12=v13"], {"v12": "v13"}])
def test_python_carries_a_history_too(rename):
    renamed(3)
    assert harness.check(rename=rename).outcome == "regression"


def test_a_dropped_series_is_missed_beyond_the_window(short_window):
    write(*nights([1] * 10), measured(1, 1, "old"))
    status, [found, _] = judged()
    assert (status, found["verdict"], found["model"]) == (1, "absent", "old")


def test_a_large_slowdown_on_a_shared_device_fails_in_junit_too(cli):
    write(*nights([1] * 4, model_hash="a"), measured(3, 5, model_hash="b", conditions="shared"))
    assert cli("check", "--junit", "j.xml").status == 1
    assert ElementTree.parse("j.xml").find("testsuite").get("failures") == "1"


def test_a_quarter_slower_from_the_second_night_of_many_series_never_passes():
    levels = {n: [1] + [1.25 if n == 7 else 1] * 3 for n in range(200)}
    write(*(row for n in levels for row in nights(levels[n], 1, 0.01, n, model=str(n))))
    for run in ("run2", "run3", "run4"):
        status, [found, *_] = judged(run=run)
        assert status and found["model"] == "7"


@pytest.mark.parametrize(("slowdown", "status"), [(1.6, 1), (10, 3)])
def test_a_far_slower_cpu_fails(slowdown, status):
    write(*nights([1] * 8 + [slowdown], kind="cpu"))
    assert judged()[0] == status


@pytest.mark.parametrize("unknown", [{}, {"precision": None}])
def test_a_large_slowdown_against_a_log_fails(unknown):
    log = {"imported_from": "a.log", "median_high_ms": None, "runtime": "trtexec"}
    for model, ms, columns in (("m", 3, unknown), ("fine", 1, {})):
        write(measured(1, 1, model, **log | columns), measured(ms, 2, model, **columns))
    status, [found, _] = judged(baseline="run1")
    assert (status, found["verdict"], found["ratio"]) == (1, "unclear", pytest.approx(3))


USUAL = {"p99_ms": 1.1, "h2d_ms": 0.1, "d2h_ms": 0.1, "accuracy": "passed"}
USUAL |= {"paced_kept_up": True, "paced_p99_ms": 2.0, "paced_samples_per_s": 90.0}


@pytest.mark.parametrize(
    ("worse", "check", "said"),
    [
        ({"accuracy": "not comparable"}, "accuracy", "is now not comparable"),
        ({"p99_ms": 11.0}, "p99", "11.00 ms against 1.100"),
        ({"h2d_ms": 1.0}, "copies", "ms to copy in"),
        ({"d2h_ms": 1.0}, "copies", "ms to copy out"),
        ({"paced_kept_up": False, "paced_p99_ms": None}, "paced load", "no longer does"),
        ({"paced_p99_ms": 20.0}, "paced load", "+900.0%"),
        ({"paced_samples_per_s": 45.0}, "paced load", "-50.0%"),
    ],
)
def test_more_than_the_median_is_judged(cli, worse, check, said):
    write(*nights([1] * 3, **USUAL), *nights([1] * 2, 4, **USUAL | worse))
    status, [found, _] = judged()
    assert (status, found["check"], found["since"]) == (3, check, "run4")
    assert said in cli("check").out
    write(measured(1, 6, **OLD | USUAL), measured(1, 6, **NEW | USUAL | worse))
    assert judged(**SIDES)[1][0]["check"] == check


def test_a_slower_median_is_not_told_again_as_a_slower_p99():
    write(*nights([1] * 3, p99_ms=1.1), measured(5, 4, p99_ms=5.5))
    assert [found["check"] for found in judged()[1]] == ["latency"]


@pytest.mark.parametrize("pods", [False, True])
def test_an_unmended_regression_outlasts_the_window_until_it_is_accepted(short_window, pods):
    levels = enumerate([1] * 5 + [1.3] * 12 + [1.6] * 9, 1)
    rows = [night(ms, run, f"pod-{run * pods}") for run, ms in levels]
    store = write(*rows)
    status, [found] = judged(run="run16")
    assert (status, found["baseline"]) == (3, pytest.approx(1)) and found["unseen"]
    accept_run(store.path, "run15")
    assert judged(run="run17")[0] == 0
    status, [found] = judged()
    assert (status, found["baseline"]) == (3, pytest.approx(1.3))


def test_a_slow_drift_is_found_through_retraining_before_it_reaches_five_percent():
    luck = np.random.default_rng(0).normal(0, 0.01, 6)
    rows = nights([1.0003**run * np.exp(luck[run // 25]) for run in range(150)], noise=0.005)
    write(*(row | {"engine_hash": str(run // 25)} for run, row in enumerate(rows)))
    assert judged()[0] == 3


@pytest.mark.parametrize("later", [1, 12])
def test_a_lucky_build_does_not_make_the_next_model_a_regression(later):
    write(*nights([0.98] * 12, 1, 0.001, engine_hash="lucky"))
    store = write(*(rows := nights([1.003] * later, 13, 0.001, engine_hash="usual")))
    assert judged()[0] == 0
    for number in range(9):
        finished = rows[-1]["finished_at"] + timedelta(minutes=number)
        rebuilt = rows[-1] | {"engine_hash": str(number), "finished_at": finished}
        store.append("rechecks", rebuilt["run_id"], [rebuilt])
    assert judged(strict=True)[0] == 0


def test_an_engine_is_held_to_its_own_nights_without_allowance():
    write(*nights([1] * 6, engine_hash="a"), *nights([0.99] * 6 + [1.025], 7, engine_hash="b"))
    assert judged()[0] == 3


@pytest.mark.parametrize(
    ("engine", "ms", "verdict"),
    [("b", 1.022, "unclear"), ("a", 1.022, "regression"), ("b", 0.975, "steady")],
)
def test_a_pair_allows_for_the_spread_between_builds(engine, ms, verdict):
    write(measured(1, **OLD), measured(ms, **NEW | {"engine_hash": engine}))
    assert judged(baseline="runtime=trt10")[1][0]["verdict"] == verdict


@pytest.mark.parametrize(("model_hash", "verdict"), [("b", "unclear"), ("a", "regression")])
def test_another_campaigns_model_is_history_only_if_it_is_the_same(model_hash, verdict):
    write(*nights([1] * 3, campaign="d", model_hash="a"), measured(3, 4, model_hash=model_hash))
    assert judged()[1][0]["verdict"] == verdict
    assert judged(baseline="run3")[0] == 3


def two_models(campaign, runs, ms, file, stock="stock", **columns):
    for run in runs:
        changed = measured(ms, run, campaign=campaign, model_hash=file, **columns)
        write(changed, measured(1, run, "fine", campaign=campaign, model_hash=stock))


@pytest.mark.parametrize(
    ("ms", "status", "verdict"), [(3, 1, "unclear"), (1.1, 1, "unclear"), (1, 0, "unjudged")]
)
def test_a_campaigns_new_name_hides_no_slowdown(ms, status, verdict):
    two_models("old", range(1, 9), 1, "a")
    two_models("new", [9], ms, "b")
    found, records = judged()
    assert (found, {r["model"]: r["verdict"] for r in records}["m"]) == (status, verdict)
    for run, campaign in ((10, "new"), (11, "newer")):
        two_models(campaign, [run], ms, "b")
        assert judged()[0] == status
    accept_run(Path("trtfleet-store"), "latest")
    two_models("newer", [12], ms, "b")
    assert judged()[0] == 0


def test_a_campaigns_new_name_hides_no_failure():
    two_models("old", [1, 2], 1, "a")
    two_models("new", [3], None, "b", status="failed", reason="no build")
    status, [found, _] = judged()
    assert (status, found["verdict"], found["check"]) == (1, "unclear", "status")


@pytest.mark.parametrize(("stock", "goes_on"), [("stock", True), ("other", False)])
def test_a_campaign_with_a_slower_namesake_passes_from_its_second_night(stock, goes_on):
    two_models("ours", [1, 2, 3, *[5] * goes_on], 1, "a")
    two_models("theirs", [4, 6], 3, "b", stock)
    assert [judged(run=run)[0] for run in ("run4", "run6")] == [1, 0]


@pytest.mark.parametrize("accepted", [False, True])
def test_a_campaigns_new_name_mends_no_regression(accepted):
    two_models("old", [1, 2, 3], 1, "a")
    two_models("old", [4], 1.3, "b")
    if accepted:
        accept_run(Path("trtfleet-store"), "latest")
    two_models("new", [5, 6], 1.3, "b")
    assert [judged(run=run)[0] for run in ("run5", "run6")] == [int(not accepted)] * 2


def test_an_accepted_namesake_hides_no_slowdown_after_a_new_name():
    two_models("old", [1, 2, 3], 1, "a")
    two_models("theirs", [4], 9, "z", "other")
    accept_run(Path("trtfleet-store"), "latest")
    two_models("new", [5], 3, "b")
    status, [found, _] = judged()
    assert (status, found["ratio"]) == (1, pytest.approx(3))


def test_a_namesake_that_never_runs_fails_only_its_first_night():
    two_models("ours", [1, 3], 1, "a")
    two_models("theirs", [2, 4], None, "b", status="skipped", reason="no such precision")
    assert [judged(run=run)[0] for run in ("run2", "run4")] == [1, 0]


@pytest.mark.parametrize(("file", "status"), [("b", 0), ("a", 3)])
def test_another_campaigns_acceptance_counts_only_for_the_same_model(file, status):
    two_models("theirs", [1], 1, file)
    two_models("ours", [2, 3], 1, "a")
    two_models("ours", [4], 2, "a")
    for run in ("run4", "run1"):
        accept_run(Path("trtfleet-store"), run)
    assert judged()[0] == status


@pytest.mark.parametrize("accepted", [False, True])
def test_only_its_own_campaigns_acceptance_lets_a_series_go(accepted):
    two_models("ours", [1], 1, "a")
    write(*(measured(1, run, "fine", campaign="ours", model_hash="stock") for run in (2, 4)))
    two_models("theirs", [3], 1, "b")
    for run in ["run2"] * accepted + ["run3"]:
        accept_run(Path("trtfleet-store"), run)
    assert judged()[0] == int(not accepted)


def test_a_first_check_prints_a_few_lines(cli):
    write(*(measured(1, model=str(number)) for number in range(40)))
    assert len(cli("check").out.splitlines()) <= 5


def test_one_fast_night_of_a_new_engine_is_no_baseline():
    write(*nights([1] * 8, engine_hash="a"), *nights([0.9] + [1] * 5, 9, engine_hash="b"))
    assert judged(strict=True)[0] == 0


def test_engines_of_one_timing_cache_count_as_one_build():
    cache = np.array([[None, "reused", "new", "reused", "none", "reused"]], object)
    assert kernels_of(np.array([[1, 2, 3, 4, 5]]), cache).tolist() == [[1, 6, 3, 3, 5, 3]]

    def variance(timing_cache):
        rows = [measured(1, engine_hash=str(n), timing_cache=timing_cache) for n in range(8)]
        alike = measured(1, builds=9, build_spread_pct=0.01, timing_cache=timing_cache)
        own = Allowance([alike]).between_builds(rows[0]).variance
        return Allowance().between(rows[:4], rows[4:])[0].variance, own

    assert variance("reused") == pytest.approx((2e-4, 1e-4))
    assert variance("none") == pytest.approx((0.5e-4, 1.21e-8))


@pytest.mark.parametrize(("first", "baseline"), [(0.968, 1), (0.94, 0.94)])
def test_the_luck_of_a_first_build_is_allowed_for_once_among_all_series(first, baseline):
    rows = nights([first] * 10 + [1] * 25, noise=0.001)
    files = (dict.fromkeys(("engine_hash", "model_hash"), str(max(n, 9) // 2)) for n in range(35))
    others = (measured(1, run, str(n), engine_hash="a") for n in range(150) for run in (34, 35))
    write(*(row | file for row, file in zip(rows, files, strict=True)), *others)
    [found] = (found for found in judged()[1] if found["model"] == "m")
    assert found["baseline"] == pytest.approx(baseline, abs=0.005)


@pytest.mark.parametrize("where", ["unread night", "unread recheck", "nowhere"])
def test_timings_that_began_out_of_sight_are_another_build(short_window, where):
    rows = [
        row | {"engine_hash": str(run), "timing_cache": "reused" if run else "new"}
        for run, row in enumerate(nights([1] * 30))
    ]
    if where == "unread night":
        rows[8]["timing_cache"] = "new"
    store = write(*rows)
    if where == "unread recheck":
        rebuilt = rows[8] | {"engine_hash": "rebuilt", "timing_cache": "none"}
        store.append("rechecks", rebuilt["run_id"], [rebuilt])
    earlier = [row["run_id"] for row in rows[:-1]]
    latest = store.table(None, "run30").to_pylist()
    [kernels] = read_history(store, latest, earlier, earlier[:3]).kernels
    assert len(set(kernels[:3])) == len(set(kernels[3:])) == 1
    assert (kernels[0] == kernels[-1]) == (where == "nowhere")
