import json
from pathlib import Path

import pytest

from harness import trace
from harness.run.request import trace_file
from harness.ssh.gateway import gateway
from results.errors import InputError
from tests.support import models


def stages(path):
    """Return each stage's track, thread, name, start and length."""
    events = json.loads(path.read_text())["traceEvents"]
    tracks = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
    timed = (event for event in events if event["ph"] == "X")
    return [(tracks[e["pid"]], e["tid"], e["name"], e["ts"], e["dur"]) for e in timed]


def test_stages_that_overlap_get_threads_of_their_own(tmp_path):
    with trace.tracing(tmp_path / "new" / "t.json"):
        trace.add("gpu0", "time", "pass", 13, 14)
        trace.add("gpu0", "build", "a", 10, 12)
        trace.add("gpu0", "build", "b", 11, 13)
        trace.add("gpu1", "build", "c", 11.5, 12)
    assert stages(tmp_path / "new" / "t.json") == [
        ("gpu0", 1, "a", 0, 2e6),
        ("gpu0", 2, "b", 1e6, 2e6),
        ("gpu1", 3, "c", 1.5e6, 0.5e6),
        ("gpu0", 1, "pass", 3e6, 1e6),
    ]


@pytest.fixture
def interrupted(monkeypatch):
    def run_campaign(*_):
        with trace.span("gpu0", "build"):
            raise KeyboardInterrupt

    monkeypatch.setattr("harness.run.campaign.run_campaign", run_campaign)


def test_an_interrupted_command_writes_its_trace(cli, tmp_path, interrupted):
    assert cli("run", models.dense(tmp_path / "m.onnx"), "--trace", "t.json").status == 130
    assert [stage[0] for stage in stages(tmp_path / "t.json")] == ["command", "gpu0"]


def test_the_python_function_takes_a_trace(tmp_path, interrupted):
    import harness

    with pytest.raises(KeyboardInterrupt):
        harness.run_campaign(models.dense(tmp_path / "m.onnx"), tmp_path, trace=f"{tmp_path}/t")
    assert [stage[2] for stage in stages(tmp_path / "t")] == ["build"]


@pytest.mark.parametrize(("path", "told"), [(".", "is a folder"), ("m.onnx/t", "cannot write")])
def test_a_trace_that_cannot_be_written_is_refused_before_the_run(cli, tmp_path, path, told):
    result = cli("run", models.dense(tmp_path / "m.onnx"), "--trace", path)
    assert (result.status, told in " ".join(result.err.split())) == (2, True)


def test_a_tilde_that_names_no_user_is_a_folders_name():
    assert trace_file("~nouser/t.json") == Path("~nouser/t.json").absolute()


def test_a_run_over_ssh_refuses_a_trace_that_the_host_would_keep():
    token = gateway.set(object())
    try:
        with pytest.raises(InputError, match="Run the command on the host"):
            trace_file("t.json")
    finally:
        gateway.reset(token)
