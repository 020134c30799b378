"""What `run --detach` and its commands do before any cluster is needed."""

import os
import subprocess
from pathlib import Path

import pytest

from agents.locks import host_lock
from harness.detached.supervisor import environment_to_keep
from harness.run.snapshot import Snapshot
from tests.support import models
from tests.support.clusters import free_port
from tests.support.commands import COMMAND, environment


@pytest.fixture(autouse=True)
def state(tmp_path, monkeypatch):
    monkeypatch.setenv("TRTFLEET_STATE", str(tmp_path / "state"))
    return tmp_path / "state"


@pytest.mark.parametrize(
    ("flags", "status", "told"),
    [
        (["--dim", "nothing=1"], 2, "nothing"),
        (["--resume"], 2, "there is no store"),
        (["--devices", "knd=gpu"], 2, "Did you mean 'kind'"),
        (["--address", "127.0.0.1:{port}", "--wait-for-devices", "1h"], 1, "cannot reach a head"),
    ],
)
def test_bad_input_is_refused_before_an_id_is_printed(cli, state, flags, status, told):
    flags = [flag.format(port=free_port()) for flag in flags]
    result = cli("run", models.dense("m.onnx"), "--detach", *flags)
    assert (result.status, result.out) == (status, "")
    assert told in result.err and "Traceback" not in result.err
    assert not list(state.glob("runs/*")) and not Path("trtfleet-store").exists()


@pytest.mark.parametrize(
    ("line", "status", "told"),
    [
        ("status", 1, "no run was detached here"),
        ("runs", 1, "no run was detached here"),
        ("wait abc", 2, "no detached run matches 'abc'"),
        ("cancel abc --address 127.0.0.1:1", 2, "name that machine as ssh://HOST"),
    ],
)
def test_a_run_that_is_not_here(cli, line, status, told):
    result = cli(*line.split())
    assert (result.status, told in result.err) == (status, True)


def test_a_run_that_waits_for_devices_lets_go_of_the_terminal_and_can_be_cancelled(cli, state):
    Path("fleet.yaml").write_text("hosts: [{name: away}]")
    flags = ["--fleet", "fleet.yaml", "--wait-for-devices", "1h", "--check", "--junit", "j.xml"]
    run_id = cli("run", models.dense("m.onnx"), "--detach", *flags).out.strip()
    [line] = cli("status", "--format", "json").rows
    assert (line["run_id"], line["state"], "away" in line["step"]) == (run_id, "waiting", True)
    assert "has no rows yet" in cli("check").err
    assert "is cancelled" in cli("cancel", run_id).err
    waited = cli("wait", run_id)
    assert (waited.status, "nothing was measured" in waited.err) == (1, True)
    assert "the run was cancelled" in Path("j.xml").read_text()
    assert not list(state.glob("runs/*/inputs")) and not list(Path().glob("*/.detached-*"))


def test_other_programs_secrets_are_not_written_down(monkeypatch):
    given = ("AWS_SECRET_ACCESS_KEY", "GITHUB_TOKEN", "CUDA_VISIBLE_DEVICES", "RAY_AUTH_TOKEN_PATH")
    for name in given:
        monkeypatch.setenv(name, "0")
    assert environment_to_keep().keys() & given == set(given[2:])


def test_with_no_standard_error_its_messages_stay_out_of_the_answer():
    closed = subprocess.run(
        [*COMMAND, "status"],
        env=environment(),
        stdout=subprocess.PIPE,
        preexec_fn=lambda: os.close(2),
    )
    assert (closed.returncode, closed.stdout) == (1, b"")


def test_no_model_is_copied_while_a_step_has_the_host_to_itself(cli, state, monkeypatch):
    monkeypatch.setattr(Snapshot, "copied_to", lambda *_: pytest.fail("it was copied"))
    with host_lock(alone=True):
        result = cli("run", models.dense("m.onnx"), "--detach", "--deadline", "1s")
    assert (result.status, result.out) == (1, "")
    assert "the deadline passed while waiting for the host" in result.err
    assert not list(state.glob("runs/*"))
