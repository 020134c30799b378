"""The hosts that ran one export are one run, which `show` and `check` take whole."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from harness.campaign.flags import load_campaign
from harness.run.any_host import export_any_host
from tests.support import models
from tests.support.commands import fake_gpu, with_gpus, write_campaign
from tests.support.nights import write
from tests.support.rows import row

GPU, DAY = fake_gpu(uuid="GPU-aaaaaaaa-0000-0000-0000-000000000000"), 86400


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    folder = tmp_path_factory.mktemp("joint")
    model = {"path": models.dense(folder / "m.onnx"), "batch_sizes": 2}
    campaign = write_campaign(folder, models=[model], precisions="fp32", devices="kind=gpu")
    export_any_host(load_campaign([campaign], {}), folder / "jobs", print)
    command = [sys.executable, folder / "jobs/run.py", "--name", "node"]
    subprocess.run(command, env={**os.environ, **with_gpus(GPU)}, check=True)
    return folder / "jobs"


@pytest.fixture
def returned(measured):
    def call(name, *hosts):
        """Make a folder that has come back. A host is its GPU's letter, its start and latency."""
        shutil.copytree(measured, name, ignore=shutil.ignore_patterns("hosts"), dirs_exist_ok=True)
        [original] = measured.glob("hosts/*")
        for letter, start, ms in hosts:
            home = Path(shutil.copytree(original, f"{name}/hosts/{letter}{start}"))
            plan = json.loads((home / "plan.json").read_text().replace("a" * 8, letter * 8))
            plan |= {"run_id": f"{start}-{letter}", "started_at": start}
            (home / "plan.json").write_text(json.dumps(plan))
            [file] = home.glob("results/*")
            result = json.loads(file.read_text())
            [passes] = result["findings"][0]["passes"].values()
            for timed in passes:
                timed |= {"samples_ms": [ms] * 20, "median_ms": ms}
            file.write_text(json.dumps(result))
        return name

    return call


def shown(cli, *arguments):
    rows = cli("show", "--format", "json", *arguments).rows
    return [(row["run_id"], row["device"], round(row["median_ms"], 3)) for row in rows]


def test_a_regression_on_the_first_host_fails_the_gate(cli, returned):
    for night in range(1, 5):
        cli("merge", returned(f"n{night}", ("a", night * DAY, 1), ("b", night * DAY + 9, 2)))
        assert cli("check").status == (night == 1)
    cli("merge", returned("last", ("b", 7 * DAY, 4), ("a", 7 * DAY + 9, 1)))
    run = f"{7 * DAY}-b"
    assert shown(cli) == [(run, "node@bbbbbbbb/gpu0", 4), (run, "node/gpu0", 1)]
    result = cli("check", "--format", "json")
    verdicts = [(row["verdict"], round(row["baseline"], 3)) for row in result.rows]
    assert (result.status, verdicts) == (3, [("regression", 2), ("steady", 1)])
    cli("check", "--accept", "latest")
    assert cli("check").status == 0


def test_a_host_that_comes_back_later_joins_and_no_row_moves(cli, returned):
    cli("merge", returned("one", ("b", 20, 2)))
    cli("merge", returned("two", ("a", 10, 1)))
    rows = [("20-b", "node/gpu0", 2), ("20-b", "node@aaaaaaaa/gpu0", 1)]
    assert shown(cli) == rows
    assert cli("merge", "two", "one").err.count(": 0 new") == 2
    assert shown(cli, "--all") == rows


def test_the_same_devices_again_or_the_next_night_are_another_run(cli, returned):
    cli("merge", returned("jobs", ("a", 10, 1), ("b", 2 * DAY, 2), ("a", 3 * DAY, 3)))
    assert shown(cli) == [(f"{3 * DAY}-a", "node/gpu0", 3)]
    cli("merge", returned("jobs", ("c", 4 * DAY, 4)))
    runs = [run for run, *_ in shown(cli, "--all")]
    assert runs == ["10-a", "10-a", f"{3 * DAY}-a", f"{4 * DAY}-c"]


@pytest.mark.parametrize(("back", "absent"), [("a", "node@bbbbbbbb/gpu0"), ("b", "node/gpu0")])
def test_of_two_namesakes_the_one_that_stayed_away_is_absent(cli, returned, back, absent):
    cli("merge", returned("both", ("a", DAY, 1), ("b", DAY + 9, 1)))
    cli("merge", returned("one", (back, 2 * DAY, 1)))
    result = cli("check", "--format", "json")
    assert [row["device"] for row in result.rows if row["verdict"] == "absent"] == [absent]
    assert (result.status, len(result.rows)) == (1, 2)


def test_check_judges_a_merged_run_that_is_not_the_latest(cli, returned):
    for night in (1, 2, 3, 4, 9):
        cli("merge", returned(f"n{night}", ("a", night * DAY, 1)))
    assert cli("check").status == 0
    cli("merge", returned("late", ("a", 7 * DAY, 2)))
    assert [cli("check", *flags).status for flags in ([], ["--run", f"{9 * DAY}-a"])] == [3, 0]
    cli("merge", "late")
    assert f"{7 * DAY}-a" in cli("check", "--format", "json").out
    cli("merge", returned("next", ("a", 10 * DAY, 1), ("a", 11 * DAY, 1)))
    assert cli("check").status == 0
    cli("merge", returned("slow", ("a", 12 * DAY, 3)))
    cli("merge", returned("good", ("a", 5 * DAY, 1)))
    assert cli("check").status == 3  # Nor does a merged run hide the latest.


def test_show_opens_what_was_just_merged_until_there_is_a_newer_run(cli, returned):
    for name, night, ms in (("first", 9, 1), ("late", 7, 2), ("later", 5, 3), ("next", 10, 4)):
        assert "Warning" not in cli("merge", returned(name, ("a", night * DAY, ms))).err
        assert shown(cli) == [(f"{night * DAY}-a", "node/gpu0", ms)]
    write(row(run=-99999, imported_from="old.log"), path="logs")
    cli("merge", "logs")
    assert [run for run, *_ in shown(cli)] == ["run-99999"]
    write(row())
    assert [run for run, *_ in shown(cli)] == ["run1"]


def test_commands_that_read_one_run_take_the_one_just_merged_and_name_it(cli):
    examples = Path(__file__).parents[3] / "examples"
    late = shutil.copytree(examples / "h100-changes", "late")
    for file in Path(late).glob("*/*.parquet"):
        if "11a1dd" not in file.name:
            file.unlink()
    for source in (examples / "h100-tensorrt", "late"):
        assert cli("merge", source).status == 0
    assert cli("layers").out.startswith("bert on head/gpu0")
    for command in (["show"], ["layers"], ["cache", "export", "--out", "e", "--where", "batch=3"]):
        assert "11a1dd" in cli(*command).err
