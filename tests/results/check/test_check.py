"""`check` against the history, an accepted run and a pinned one."""

import csv
import io
import json
import shlex
from datetime import timedelta
from pathlib import Path
from xml.etree import ElementTree

import pytest
import typer.main
import yaml

from harness.cli.main import app
from results.check.options import CheckOptions
from results.check.views import ci_files_guard
from tests.support.models import dense
from tests.support.nights import judged, measured, nights, write

EXAMPLES = Path(__file__).parents[3] / "examples" / "nightly"


def test_a_quiet_history_passes(cli):
    write(*nights([1] * 6))
    result = cli("check")
    assert result.status == 0 and "run6 against its history: 1 steady" in result.out


def test_a_first_night_has_nothing_to_compare(cli):
    write(measured(1))
    result = cli("check", "--junit", "j.xml")
    assert result.status == 1 and "nothing to compare" in result.out
    assert ElementTree.parse("j.xml").find("testsuite").get("errors") == "1"


def test_a_step_is_dated_and_explained_by_its_own_night():
    old = {"driver_version": "550", "backend_version": "10.3", "power_mode": "MAXN"}
    old |= {"engine_hash": "a", "gpu_clock_mhz": 1980.0, "layers_total_ms": 1.0}
    new = old | {"backend_version": "10.8", "engine_hash": "b", "gpu_clock_mhz": 1975.0}
    rows = [*nights([1] * 6, **old), *nights([1.2] * 2, 7, **new)]
    store = write(*rows, measured(1.2, 9, **new | {"driver_version": "580"}))
    for row, times in (
        (rows[5], {"conv": 0.5, "pool": 0.5}),
        (rows[6], {"conv": 0.7, "pool": 0.5}),
    ):
        key = {k: row[k] for k in ("run_id", "measurement_id", "attempt", "finished_at")}
        layers = [
            key | {"position": len(times) - i, "name": n, "mean_ms": ms}
            for i, (n, ms) in enumerate(times.items())
        ]
        store.append("layers", row["run_id"], layers)
    status, [found] = judged()
    assert (status, found["onset"], found["since"], found["last_good"]) == (
        3,
        "step",
        "run7",
        "run6",
    )
    assert found["ratio"] == pytest.approx(1.2, rel=0.01)
    assert found["changed"] == "TensorRT 10.3 to 10.8; the engine; the layers: conv +0.2 ms"
    assert judged(threshold="25%")[0] == judged(run="run6")[0] == 0


@pytest.mark.parametrize(
    ("tonight", "check"),
    [
        ({"status": "failed", "fault": "crash"}, "status"),
        ({"status": "skipped"}, "status"),
        ({"status": "inaccurate"}, "accuracy"),
        ({"backend": "onnxruntime"}, "backend"),
        ({"memory_mb": 800.0}, "memory"),
        ({"rel_error": 0.02}, "accuracy"),
    ],
)
def test_other_regressions_last_until_accepted(cli, tonight, check):
    usual = {"memory_mb": 400.0, "rel_error": 0.001}
    write(*nights([1] * 4, **usual), *nights([1] * 2, 5, **usual | tonight))
    status, [found, *_] = judged()
    assert (status, found["check"], found["since"]) == (3, check, "run5")
    assert cli("check", "--accept", "run6").status == cli("check").status == 0


def test_small_amounts_of_memory_and_error_do_not_count():
    write(
        *nights([1] * 4, memory_mb=5.0, rel_error=0.0),
        measured(1, 5, memory_mb=20.0, rel_error=1e-6),
    )
    assert [found["verdict"] for found in judged()[1]] == ["steady"]


def test_a_campaign_that_only_builds_is_gated_too(cli):
    write(*(measured(None, run, status="skipped", engine_bytes=9) for run in (1, 2)))
    assert cli("check").status == 0
    write(measured(None, 3, status="failed", fault="model"))
    assert cli("check").status == 3


def test_what_never_worked_is_no_regression():
    write(*nights([1] * 2), *nights([1] * 2, model="broken", status="failed"))
    status, found = judged()
    assert (status, [finding["verdict"] for finding in found]) == (0, ["steady", "unjudged"])


def test_a_lost_device_is_no_regression():
    write(*nights([1] * 3), measured(None, 4, status="failed", fault="lost"))
    status, [found] = judged()
    assert (status, found["verdict"]) == (1, "absent")


def test_a_device_that_left_the_plan_is_missed_until_that_is_accepted(cli):
    write(*nights([1] * 5), *nights([1] * 3, device="b/gpu0"))
    status, [found, _] = judged()
    assert (status, found["verdict"], found["device"]) == (1, "absent", "b/gpu0")
    assert cli("check", "--where", "device=a/*").status == 0
    assert cli("check", "--where", "device=b/*").status == 1
    cli("check", "--accept", "latest")
    write(measured(1, 6))
    assert cli("check").status == 0


def test_a_series_that_left_the_plan_fails_until_that_is_accepted(cli):
    write(*nights([1] * 5), *nights([1] * 3, model="old"), measured(1, 0, "other", campaign="d"))
    write(*nights([1] * 3, model="broken", status="failed"))
    write(measured(None, 4, "built", status="skipped", engine_bytes=9))
    result = cli("check", "--format", "json")
    verdicts = [row["verdict"] for row in result.rows]
    assert (result.status, verdicts) == (1, ["absent", "absent", "steady"])
    assert result.err.splitlines()[:3] == [
        "2 series of earlier runs are no longer planned:",
        "  old fp32 auto x:1x4 on a/gpu0 tensorrt, last good in run run3",
        "  built fp32 auto x:1x4 on a/gpu0 tensorrt, last good in run run4",
    ]
    assert "2 series of earlier runs" in cli("check", "--baseline", "run1").out
    assert "1 series of earlier runs is" in cli("check", "--where", "model=old").out
    assert "earlier runs" not in cli("check", "--where", "model=m").out
    assert "baseline of 1 series" in cli("check", "--accept", "latest").err
    write(measured(1, 6))
    assert "no longer" not in cli("check").out
    write(measured(1, 7), measured(2, 7, "old"))
    assert cli("check").status == 3


def test_an_absent_series_is_not_remarked_on_as_well(cli):
    write(*nights([1] * 5), *nights([1] * 3, device="b/gpu0"), *nights([1] * 4, model="lost"))
    write(measured(None, 5, "lost", status="failed", fault="lost"))
    out = cli("check").out
    assert "2 absent" in out and "no longer" not in out


def test_many_dropped_series_are_counted_and_a_few_named(cli):
    write(*nights([1] * 2), *(measured(1, 1, f"<{n}>") for n in range(13)))
    out = cli("check", "--format", "markdown").out
    assert "13 series of earlier runs" in out and "- and 3 more\n" in out
    assert out.count("- &lt;") == 10


def test_unjudged_series_pass_and_are_counted_by_reason(cli):
    write(*nights([1] * 3), *(measured(1, 3, f"new{n}") for n in range(60)))
    write(*(measured(None, 3, n, status="failed", reason=f"no {n}") for n in "ab"))
    told = [
        "62 of 63 series were not judged, which fails no check, even with --strict:",
        "60 series: no earlier night to compare with",
        "2 series: failed, and not ok before",
    ]
    result = cli("check", "--strict", "--junit", "j.xml", "--summary", "s.md")
    suite = ElementTree.parse("j.xml").find("testsuite")
    assert (result.status, suite.get("tests"), suite.get("skipped")) == (0, "63", "62")
    assert suite.findtext("system-out") == "\n  ".join(told)
    assert "\n  ".join(told) in result.out
    assert "\n  ".join(told) in cli("check", "--format", "csv").err
    assert all(line in Path("s.md").read_text() for line in told)
    nothing = cli("check", "--where", "model=new1")
    assert nothing.status == 1 and "1 of 1 series was not judged:" in nothing.out


def test_noise_does_not_make_a_large_rise_steady():
    write(*nights([1, 1.5, 0.7, 1.2, 0.8, 1.4, 0.9, 1.5]))
    status, [found] = judged()
    assert (status, found["verdict"]) == (1, "unclear")


@pytest.mark.parametrize(("model_hash", "verdict"), [("old", "unclear"), ("new", "regression")])
def test_a_new_model_explains_a_gross_slowdown_on_a_noisy_host(model_hash, verdict):
    write(*nights([1.1, 0.85, 1.1, 0.85], kind="cpu", model_hash="old"))
    write(measured(2, 5, kind="cpu", model_hash=model_hash), measured(1, 5, "other"))
    write(*nights([1] * 4, model="other"))
    assert judged()[1][0]["verdict"] == verdict


def test_unclear_fails_only_when_strict(cli):
    write(*(row for n in range(100) for row in nights([1] * 8, 1, 0.01, n, model=str(n))))
    write(*(measured(1.05 if model == 7 else 1, 9, str(model)) for model in range(100)))
    status, [found, *_] = judged()
    assert (status, found["verdict"], found["model"]) == (0, "unclear", "7")
    assert cli("check", "--strict").status == 1


def test_accepting_moves_the_baseline_both_ways_and_survives_a_merge(cli):
    write(*nights([1] * 4 + [1.3] * 3), path="first")
    assert cli("check", "--accept", "run5", "--store", "first").status == 0
    cli("merge", "first")
    assert cli("check").status == 0
    assert cli("check", "--run", "run4").status == 0
    cli("check", "--accept", "run4")
    assert cli("check").status == 3


def test_part_of_a_run_can_be_accepted(cli):
    tags = {"tags": json.dumps({"team": "x"})}
    write(*nights([1, 1, 1.5], **tags), *nights([1, 1, 1.5], model="other"))
    cli("check", "--accept", "latest", "--where", "team=x")
    found = judged()[1]
    assert [(f["model"], f["verdict"]) for f in found] == [
        ("other", "regression"),
        ("m", "accepted"),
    ]


def test_a_pinned_baseline_outlasts_the_window(cli, monkeypatch):
    monkeypatch.setattr("results.check.rules.HISTORY_NIGHTS", 4)
    write(*nights([1] * 2, driver_version="550"), *nights([1.3] * 6, 3, driver_version="580"))
    assert cli("check", "--baseline", "run3").status == 0
    assert cli("check").status == cli("check", "--baseline", "run1").status == 3
    status, [found] = judged(baseline="driver_version=550")
    assert (status, found["nights"], found["changed"]) == (3, 2, "the driver 550 to 580")
    assert cli("check", "--baseline", "run1", "--candidate", "run2").status == 0
    assert cli("check", "--baseline", "driver_version=1").status == 1


def test_another_campaigns_settings_are_not_history():
    write(*nights([1] * 3, campaign="graphs", settings_hash="a"))
    write(*nights([2] * 2, 4, settings_hash="b"))
    status, [found] = judged()
    assert (status, found["nights"]) == (0, 1)
    assert judged(where="campaign=graphs")[1][0]["run_id"] == "run3"


def test_names_stay_text(cli):
    names = ["<script>", "=1+1", "a|b", "[red]", "x\x1b[2J\x00" + "y" * 100]
    write(*(row for name in names for row in nights([1, 1, 1, 2], model=name)))
    Path("summary.md").write_text("earlier\n")
    shown = cli("check", "--junit", "out/j.xml", "--summary", "summary.md").out
    assert all(name in shown for name in names[:4]) and "\x1b" not in shown
    assert max(map(len, shown.splitlines())) <= 80
    cases = ElementTree.parse("out/j.xml").findall("*/testcase[failure]")
    assert len(cases) == 5 and {case.get("classname") for case in cases} > set(names[:4])
    summary = cli("check", "--format", "markdown").out
    assert Path("summary.md").read_text() == f"earlier\n{summary}"
    assert all(text in summary for text in ("&lt;script>", r"a\|b", r"\[red\]"))
    assert "'=1+1" in [
        r["model"] for r in csv.DictReader(io.StringIO(cli("check", "--format", "csv").out))
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("check --threshold 0.05", "as in 5%"),
        ("check --threshold -5%", "as in 5%"),
        ("check --baseline runtim=a", "Did you mean 'runtime'"),
        ("check --accept nope", "no run matches 'nope'"),
        ("check --accept run1 --strict", "judges nothing"),
        ("check --junit .", "is a folder"),
        ("check --store nowhere", "no store"),
        ("run m.onnx --strict", "need --check"),
        ("run m.onnx --check --threshold five", "as in 5%"),
        ("run m.onnx --check --baseline nope", "no run matches"),
    ],
)
def test_bad_input(cli, arguments, message):
    dense("m.onnx")
    write(measured(1))
    result = cli(*arguments.split())
    assert result.status == 2 and message in result.err


def test_the_examples_use_flags_that_exist():
    steps = yaml.safe_load((EXAMPLES / "github-actions.yml").read_text())["jobs"]["gate"]["steps"]
    lines = [step["run"] for step in steps if "run" in step]
    unit = (EXAMPLES / "trtfleet-nightly.service").read_text().replace("\\\n", "")
    lines.append(unit.partition("ExecStart=")[2])
    for _, name, *words in map(shlex.split, lines):
        context = typer.main.get_command(app).commands[name].make_context(name, words)
        assert context.params.get("check") or context.params["accept"]


def test_imported_rows_are_judged_with_a_caveat():
    log = {"imported_from": "a.log", "shapes": None, "precision": None, "median_high_ms": None}
    write(*nights([1, 1, 1.5], **log), measured(None, 3, "no median", **log))
    status, found = judged()
    assert (status, found[1]["verdict"]) == (3, "unjudged") and "imported" in found[0]["reason"]


def test_a_slowdown_on_a_shared_device_is_unclear_even_with_a_new_version():
    tonight = measured(3, 7, conditions="noisy,shared", backend_version="2", memory_mb=900.0)
    write(*nights([1] * 6, backend_version="1", memory_mb=100.0), tonight)
    status, found = judged()
    assert status == 1 and {f["check"] for f in found} == {"latency", "memory"}
    assert all(f["verdict"] == "unclear" and "another program" in f["reason"] for f in found)


def test_shared_nights_do_not_teach_the_baseline():
    write(*nights([2] * 6, conditions="shared"), *nights([1] * 2, 7), measured(1.5, 9))
    status, [found] = judged()
    assert (status, found["nights"], found["baseline"]) == (3, 2, pytest.approx(1, rel=0.01))
    status, [found] = judged(run="run7")
    assert (status, found["verdict"]) == (1, "unjudged") and "was shared" in found["reason"]


def test_throttling_and_a_cold_cache_are_among_what_changed():
    hot = {"conditions": "throttled", "throttle_reasons": "power cap,thermal"}
    write(*nights([1] * 6, timing="{}"), measured(1.5, 7, timing='{"cold_l2": true}', **hot))
    status, [found] = judged()
    expected = "throttling began (power cap, thermal); the timing settings (cold_l2)"
    assert (status, found["changed"]) == (1, expected)


@pytest.mark.parametrize(
    ("kind", "slow", "changed", "verdict"),
    [
        ("cpu", 1, {}, "unclear"),
        ("cpu", 1, {"model_hash": "new"}, "regression"),
        ("cpu", 1, {"threads": 1}, "regression"),
        ("cpu", 2, {}, "regression"),
        ("gpu", 1, {}, "regression"),
    ],
)
def test_a_cpu_needs_a_cause_or_a_second_slow_night(kind, slow, changed, verdict):
    same = {"kind": kind, "model_hash": "old", "threads": 2}
    write(*nights([1] * 12, **same), *nights([1.6] * slow, 13, **same | changed))
    assert judged()[1][0]["verdict"] == verdict


@pytest.mark.parametrize(
    ("again", "conditions", "level"), [(3, None, 1.5), (2, None, 1), (3, "shared", 1)]
)
def test_a_night_is_remembered_as_it_was_judged(again, conditions, level):
    store = write(first := measured(1), measured(1.5, 2))
    for minutes, ms in enumerate([1.4, 1.5, 1.7][:again], 1):
        finished = first["finished_at"] + timedelta(minutes=minutes)
        recheck = first | {"median_ms": ms, "finished_at": finished, "conditions": conditions}
        store.append("rechecks", "run1", [recheck])
    assert judged()[1][0]["baseline"] == pytest.approx(level)


def test_accepting_says_which_devices_keep_their_baseline(cli):
    lost = {"status": "failed", "fault": "lost", "reason": "absent: it is away"}
    write(measured(1), measured(None, device="b/gpu0", **lost))
    cli("check", "--junit", "j.xml")
    assert ElementTree.parse("j.xml").find(".//error").get("message") == "absent: it is away"
    assert "1 series of b/gpu0" in cli("check", "--accept", "latest").err
    assert "--where" in cli("check", "--accept", "latest", "--where", "device=c/gpu0").err


@pytest.mark.parametrize("command", ["check --store missing", "run missing.yaml --check"])
def test_a_night_that_ends_early_replaces_the_last_ones_junit(cli, command):
    write(*nights([1] * 3))
    assert cli("check", "--junit", "j.xml").status == 0
    assert cli(*command.split(), "--junit", "j.xml", "--summary", "s.md").status
    [case] = ElementTree.parse("j.xml").iter("testcase")
    assert "missing" in case.find("error").get("message")
    assert "did not finish" in Path("s.md").read_text()


def test_a_night_that_is_killed_leaves_no_pass_behind():
    Path("j.xml").write_text("<testsuites/>")
    with ci_files_guard(CheckOptions(junit=Path("j.xml"))):
        assert ElementTree.parse("j.xml").find("testsuite").get("errors") == "1"
