"""What a log and a terminal say while one step goes on for long."""

from dataclasses import asdict
from types import SimpleNamespace

import pytest

from harness.remote.runs import _Run
from harness.run import progress
from harness.run.progress import DeviceProgress, ProgressLines


@pytest.fixture
def clock(monkeypatch):
    now = SimpleNamespace(second=0, monotonic=lambda: now.second)
    monkeypatch.setattr(progress, "time", now)
    return now


def test_a_long_step_is_named_and_then_timed_each_minute(clock, capsys):
    drawn = []
    displays = ProgressLines(), progress._ProgressTable(drawn.append)
    for step in ["check"] * 9 + ["build"] * 40 + ["search"] * 140:
        clock.second += 1
        devices = [DeviceProgress("a/gpu0", 0, 1, step), DeviceProgress("a/gpu1", 1, 1, "done")]
        for display in displays:
            display.update(devices, None)
    steps = ["build", "search", "search (1 min so far)", "search (2 min so far)"]
    assert capsys.readouterr().err.splitlines() == [f"a/gpu0: {step}" for step in steps]
    cells = [[cell.plain for cell in table.columns[-1].cells] for table in drawn]
    assert cells == [[step, "done"] for step in ("check", *steps)]


def test_a_fleet_that_waits_gets_a_line_a_minute(clock, capsys):
    lines = ProgressLines()
    waiting = [DeviceProgress(f"h{n}/gpu0", 0, 1, f"waiting for h{n}/gpu0") for n in range(31)]
    for second in range(600):
        clock.second = second
        lines.update([*waiting, DeviceProgress("a/gpu0", 0, 1, f"pass {second // 300}")], None)
    out, err = capsys.readouterr()
    assert (out, len(err.splitlines())) == ("", 10)
    assert err.endswith("a/gpu0: pass 1 (4 min so far); long steps on other devices: 31\n")


def test_a_remote_runs_long_step_is_told_once_and_its_table_comes_back(clock, capsys):
    drawn = []
    runs = [_Run(None, shown) for shown in (ProgressLines(), progress._ProgressTable(drawn.append))]
    standing = {"devices": [asdict(DeviceProgress("a/gpu0", 0, 1, "build"))], "seconds_left": None}
    for event in (standing, "a/gpu0: build", standing):
        clock.second += 10
        for run in runs:
            run._show(event)
    assert capsys.readouterr().err == "a/gpu0: build\n"
    assert drawn[-1].row_count == 1
