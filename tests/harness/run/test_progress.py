"""What a log and a terminal say while one step goes on for long."""

from types import SimpleNamespace

from harness.run import progress
from harness.run.progress import DeviceProgress, ProgressLines


def test_a_long_step_is_named_and_then_timed_each_minute(monkeypatch, capsys):
    drawn = []
    displays = ProgressLines(), progress._ProgressTable(drawn.append)
    for second, step in enumerate(["check"] * 9 + ["build"] * 40 + ["search"] * 130):
        monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda now=second: now))
        devices = [DeviceProgress("a/gpu0", 0, 1, step), DeviceProgress("a/gpu1", 1, 1, "done")]
        for display in displays:
            display.update(devices, None)
    steps = ["build", "search", "search (1 min so far)", "search (2 min so far)"]
    assert capsys.readouterr().err.splitlines() == [f"a/gpu0: {step}" for step in steps]
    assert [next(table.columns[-1].cells).plain for table in drawn] == ["check", *steps]
