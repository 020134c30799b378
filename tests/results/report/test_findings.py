"""The findings and the opening table, against what `check` and `compare` say of the same store."""

import re
from pathlib import Path

import pytest

from harness.cli.main import invoke
from results.report import page as pages
from results.store.merged import note_merged
from tests.support.nights import write
from tests.support.purchases import paced
from tests.support.reports import Page, timed
from tests.support.trtexec_logs import STAMP, log

EXAMPLES = Path(__file__).parents[3] / "examples"


def report(*arguments):
    assert invoke(["report", *map(str, arguments)]) == 0
    return Page()


def steady(runs=range(1, 5), **columns):
    return [timed(1, 1, run, **columns) for run in runs]


@pytest.mark.parametrize("older", [[], steady(model="old", campaign="old")])
def test_a_run_in_which_nothing_was_judged_is_no_pass(cli, older):
    write(*older, timed(1, run=5))
    assert cli("check").status == 1
    told = report().text("findings")
    assert "Not checked for regressions. Nothing in the latest run of c has" in told
    assert "No regression" not in told.partition("Not checked")[0]
    assert ("No regression in old." in told) == bool(older)


def test_absent_devices_lead_the_findings(cli):
    devices = [{"device": f"h{n}/gpu0", "device_model": f"Card {n}"} for n in range(8)]
    write(*(row for own in devices for row in steady(**own)), timed(1, run=5, **devices[0]))
    assert cli("check").status == 1
    page = report()
    assert page.text("findings").startswith("Findings 7 of 8 series absent in c.")
    assert "exits 1." in page.text("findings") and page.text("devices").count("absent") == 7


def test_a_regression_has_its_size_and_device_and_its_model_comes_first(cli):
    others = [row for name in "abcde" for row in steady(range(1, 6), model=name)]
    write(*others, *steady(model="z"), timed(1.5, run=5, model="z"))
    assert cli("check").status == 3
    page = report()
    assert page.text("findings").startswith("Findings 1 regression in c.")
    assert "z, fp32 at 1x4 with TensorRT on Card (a/gpu0): latency +50.0%" in page.text("findings")
    for section in ("devices", "matrix"):
        assert "regression: latency +50.0%" in page.text(section)
    assert page.data["rows"][0]["model"] == "z"
    assert "Findings No regression in c." in report("--where", "model=a").text("findings")


def test_a_regression_stays_when_another_campaign_has_replaced_its_row(cli):
    write(*steady(), timed(1.5, run=5), timed(1.5, run=6, campaign="other"))
    page = report()
    assert "1 regression in c." in page.text("findings") and "+50.0%" in page.text("history")


@pytest.mark.parametrize("more", [[], steady(range(1, 6), model="n")])
def test_a_renamed_campaigns_accepted_regression_is_no_news(cli, more):
    same = {"model_hash": "a"}
    write(*steady(**same), timed(1.5, run=5, **same), *more)
    write(*(timed(1.5, run=run, campaign="new", **same) for run in (6, 7)))
    cli("check", "--accept", "run6")
    told = report().text("findings")
    assert "No regression in new." in told and ("1 regression in c." in told) == bool(more)


def test_a_slowdown_between_runtimes_is_stated_though_the_mean_is_faster(cli):
    told = report("--store", EXAMPLES / "h100-changes").text("findings")
    new, old = "TensorRT-RTX 1.5.0.114 in new", "TensorRT-RTX 1.4.0.76 in old"
    assert f"{new} is 14% slower than {old} on bert-upgrade. That is int8 at 64x128" in told


def test_the_model_being_bought_for_comes_first_and_always_fits(cli, monkeypatch):
    monkeypatch.setattr(pages, "MOST_ROWS", 5)
    write(timed(1, model="wanted"), *(timed(1, run=2, model=name) for name in "abcdef"))
    page = report("--model", "wanted", "--rate", 10)
    assert page.data["rows"][0]["model"] == "wanted"
    assert page.text("findings").index("wanted: 1.00 ms") < page.text("findings").index("a: 1.00")


def test_the_opening_table_has_the_ratios_of_compare(cli):
    other = {"device": "b/gpu0", "device_model": "Other"}
    pair = [timed(1, model="a"), timed(1.002, model="a", device="a/gpu1")]
    write(*pair, timed(2, model="a", **other), timed(7, model="b", **other))
    [slower] = [cell for cell in cli("compare", "--format", "json").rows if cell["ratio"]]
    table = report().text("devices")
    assert "Card (mean of 2 units) TensorRT (baseline) Other (b/gpu0)" in table
    assert f"{slower['ratio']:.2f}\N{MULTIPLICATION SIGN}: slower b fp32 , 1x4 , auto 7.00" in table


def test_other_work_and_a_killed_run_replace_no_row(cli):
    lost = {"status": "failed", "fault": "lost", "reason": "the run was killed"}
    write(
        timed(2),
        timed(1, precision="fp16"),
        timed(3, run=2, precision="fp16", timing='{"streams": 4}', campaign="streams"),
        timed(None, run=3, **lost),
    )
    page = report()
    assert [(row["shape"], row["ms"]) for row in page.data["rows"]] == [
        ("1x4", 2),
        ("1x4", 1),
        ("1x4 streams=4", 3),
    ]
    assert "fp16 takes 0.500 times as long as fp32: faster" in page.text("findings")
    assert "slower" not in page.text("findings") + page.text("matrix")
    assert "fp32 , 1x4 , auto 2.00 ±0.25% absent" in page.text("devices")


def test_an_import_has_the_date_of_its_log_and_can_be_named(cli):
    write(timed(1, model="net"))
    Path("dated.log").write_text(log())
    Path("undated.log").write_text(log(median=3.0).replace(STAMP, "[01/01/1970-00:00:09]"))
    assert cli("import", "dated.log", "undated.log").status == 0
    assert "import LOG --model NAME" in report().text("devices")
    assert cli("import", "dated.log", "undated.log", "--model", "net").status == 0
    page = report()
    assert [row["model"] for row in page.data["rows"]] == ["net"] * 3
    days = re.findall('class="day"[^>]*>([^<]*)', page.source)
    assert sorted(days) == ["2030-01-02", "2031-02-03", "unknown"]
    assert "imported 2031-02-03" in page.text("devices")


def test_a_series_that_is_no_longer_planned_is_told(cli):
    write(*steady(), *steady(model="v12"), timed(3, run=5, model="v13"))
    assert "No longer planned, which fails “trtfleet check”: 2 series." in report().text("findings")
    write(timed(1, run=6), timed(3, run=6, model="v13"))
    assert cli("check").status == 1
    assert report().text("findings").startswith("Findings 1 of 3 series absent in c.")


def test_a_newer_file_of_the_same_name_replaces_no_result(cli):
    failed = {"precision": "fp16", "model_hash": "aaaa", "status": "failed"}
    write(
        *(timed(1, model_hash="aaaa"), timed(None, **failed)),
        *(
            timed(2, run=2, model_hash="bbbb"),
            timed(3, run=2, **failed | {"model_hash": "bbbb", "status": "ok"}),
        ),
    )
    assert cli("report").status == 0
    page = Page()
    shown = [(row["shape"], row["ms"], row["mark"]) for row in page.data["rows"]]
    assert shown == [
        ("1x4 file aaaa", 1, "unranked"),
        ("1x4 file bbbb", 2, None),
        ("1x4 file bbbb", 3, None),
    ]
    assert "file aaaa" in page.text("devices") and "file bbbb" in page.text("devices")


def test_older_files_give_way_before_any_model_does(cli, monkeypatch):
    monkeypatch.setattr(pages, "MOST_ROWS", 3)
    write(*(timed(run, run=run, model=m, model_hash=f"{m}{run}") for run in (1, 2) for m in "ab"))
    assert "2 more cases did not fit" in cli("report").err
    assert [(row["model"], row["ms"]) for row in Page().data["rows"]] == [("a", 2), ("b", 2)]


def test_a_later_shared_row_replaces_no_clean_one_but_its_finding_is_shown(cli):
    clean = steady(**paced(8, 3.0, paced_samples_per_s=240.0))
    behind = paced(8, 9.0, kept_up=False, paced_samples_per_s=100.0)
    other = timed(2, run=5, device="b/gpu0", device_model="Other")
    write(*clean, timed(3, run=5, conditions="shared", **behind), other)
    page = report()
    assert sorted(row["ms"] for row in page.data["rows"]) == [1, 2]
    assert "takes 2.00 times as long as a/gpu0 Card: slower" in page.text("findings")
    assert "1 of 1 measurement kept up" in page.text("findings")
    assert "unclear" in page.text("devices")


def test_a_shared_row_replaces_a_failure_and_a_shared_one(cli):
    shared = [timed(ms, run=ms, conditions="shared") for ms in (6, 7)]
    write(*steady(), timed(None, run=5, status="failed"), *shared)
    assert [row["ms"] for row in report().data["rows"]] == [7]


def test_the_findings_agree_with_check_after_late_merges(cli):
    store = write(*steady([1, 2, 3, 4, 9]))
    for run, ms in ((7, 2), (5, 1)):
        write(timed(ms, run=run))
        note_merged(store, [f"run{run}"])
        assert cli("check").status == 3
    assert report().text("findings").startswith("Findings 1 regression in c. Run run7 ")


def test_each_finding_names_a_command_that_exits_as_it_says(cli):
    old = {"model": "old", "campaign": "old"}
    write(*steady(**old), timed(2, run=5, **old), *steady([6, 7, 8]))
    told = re.findall(r"“trtfleet (.*?)” exits (\d)", report().text("findings"))
    assert told == [("check --run run5", "3"), ("check", "0")]
    assert all(cli(*command.split()).status == int(status) for command, status in told)
