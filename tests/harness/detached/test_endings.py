"""However a detached run ends, its webhook is told once, and `wait` gives no outdated verdict."""

import json
import logging
import pickle
import socket
import subprocess
import sys
import time
from dataclasses import asdict
from pathlib import Path

import pytest

from agents.holders import Wait
from agents.host import code_version
from harness.detached import attempt, supervisor
from harness.detached.record import Phase, Record, RunState, runs_folder, this_machine, write_json
from harness.detached.views import reached_by
from harness.errors import ClusterError
from harness.run import notify
from inventory.probe import machine
from results.check.options import CheckOptions
from results.check.runs import check_run
from results.store import Store
from tests.support.nights import nights, write

URL = "http://127.0.0.1:1/sesame"


@pytest.fixture
def told(monkeypatch):
    messages = []
    monkeypatch.setattr(notify.Webhook, "post", lambda _, message: messages.append(message))
    return messages


@pytest.fixture
def record(tmp_path, monkeypatch):
    monkeypatch.setenv("TRTFLEET_STATE", str(tmp_path / "state"))
    write(*nights([1.0] * 8 + [1.5]), path=tmp_path / "store")
    record = Record(runs_folder() / Store.open(tmp_path / "store").find_run(None))
    record.inputs.mkdir(parents=True)
    record.log.touch()
    record.webhook.write_text(URL)
    about = ("nightly", str(tmp_path / "store"), time.time(), this_machine(), code_version())
    record.write(RunState(*about, phase=Phase.RUNNING, planned=True))
    return record


def test_crashes_end_a_run_even_if_each_attempt_repeats_some_work(record, told, monkeypatch):
    attempts = []

    def crash(record, why_close=""):
        attempts.append(why_close)
        assert len(attempts) < 10
        write_json(record.progress, {"devices": [{"done": 1, "total": 2}]})
        return -11

    monkeypatch.setattr(supervisor, "_attempt", crash)
    supervisor.supervise(record)
    assert attempts == ["", "", "", "the run's process ended with status -11"]
    assert record.read().phase == Phase.FAILED and not record.webhook.exists()
    assert [(m["campaign"], m["run_id"]) for m in told] == [("nightly", record.run_id)]


def test_an_exception_in_the_supervisor_is_told(record, told, monkeypatch):
    monkeypatch.setattr(supervisor, "_attempt", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        supervisor.supervise(record)
    assert ["could not be ended" in message["error"] for message in told] == [True]


def test_an_upgrade_that_ends_the_run_is_told(record, told, monkeypatch):
    record.update(version="0.0.1")
    monkeypatch.setattr(supervisor, "_attempt", lambda record, why="": attempt.attempt(record, why))
    supervisor.supervise(record)
    assert ["trtfleet was 0.0.1" in message["error"] for message in told] == [True]


def test_a_run_that_has_told_its_outcome_tells_nothing_more(record, told):
    supervisor.tell(record, {"text": "passed"})
    supervisor.end(record, Phase.FAILED, 1, "the disk is full")
    assert told == [{"text": "passed"}]


def test_a_campaign_that_cannot_be_read_is_told(cli, told):
    Path("nightly.yaml").write_text("models: [")
    assert cli("run", "nightly.yaml", "--notify", URL, "--detach").status == 2
    assert [message["text"][:15] for message in told] == ["nightly failed:"]


@pytest.mark.parametrize("kept", [True, False])
def test_a_run_is_revived_by_its_own_installation(record, tmp_path, monkeypatch, kept):
    python, started = tmp_path / "python", []
    if kept:
        python.touch(0o755)
    record.launch.write_text(json.dumps({"python": str(python), "cwd": "/", "env": {}}))

    def start(command, **_):
        started.append(command[0])
        return subprocess.CompletedProcess(command, 0)

    monkeypatch.setattr(subprocess, "Popen", start)
    assert supervisor.revive(record)
    assert started == [str(python) if kept else sys.executable]


def test_wait_judges_anew_once_resume_has_added_rows(cli, record):
    store = Store.open(Path(record.read().store))
    green = check_run(store, CheckOptions(run=store.runs()[-2]["run_id"]))
    record.check.write_bytes(pickle.dumps(green))
    last = store.table(["finished_at"], record.run_id)["finished_at"][0].as_py().timestamp()
    record.update(phase=Phase.FINISHED, gate=asdict(CheckOptions()), ended_at=last + 1)
    assert cli("wait", record.run_id).status == 0
    record.update(ended_at=last - 1)
    assert cli("wait", record.run_id).status == 3


def test_a_damaged_record_hides_no_other_and_hints_keep_the_address(cli, record):
    (runs_folder() / "damaged").mkdir()
    (runs_folder() / "damaged" / "state.json").touch()
    token = reached_by.set("ssh://lab")
    result = cli("status")
    reached_by.reset(token)
    assert f"`trtfleet wait {record.run_id} --address ssh://lab`" in result.out
    assert "is damaged" in result.err


def test_status_shows_what_the_run_itself_waits_for(record):
    entry = logging.makeLogRecord({"msg": "%s", "args": (Wait("the host", ()),)})
    assert attempt.RecordedProgress(record).note_wait(entry)
    assert record.read_progress()["step"].startswith("waiting for the host")


def test_a_bad_path_fails_as_in_the_foreground(record):
    record.update(phase=Phase.STARTING, planned=False)
    attempt._fail(record, FileNotFoundError(2, "No such file or directory", "/absent"))
    state = record.read()
    assert (state.exit_status, state.note) == (2, "/absent: No such file or directory")


@pytest.mark.parametrize("line", ["run m.onnx --address", "devices --address", "run m --deadline"])
def test_an_unset_variable_is_not_taken_for_a_flag_left_out(cli, line):
    result = cli(*line.split(), "")
    assert (result.status, f"{line.split()[-1]} is empty" in result.err) == (2, True)


def test_a_clone_that_shares_the_home_folder_leaves_the_run_alone(record, monkeypatch):
    monkeypatch.setattr(machine, "_module_serial", lambda _: "1421")
    record.update(machine=this_machine())
    with monkeypatch.context() as renamed:
        renamed.setattr(socket, "gethostname", lambda: "renamed")
        assert record.is_local
    monkeypatch.setattr(machine, "_module_serial", lambda _: "1422")
    with pytest.raises(ClusterError, match="only where it began"):
        supervisor.await_end(record, print)


def test_a_clone_that_only_the_variable_tells_apart_leaves_the_run_alone(record, monkeypatch):
    monkeypatch.setattr(machine, "_module_serial", lambda _: "1421")
    monkeypatch.delenv(machine.VARIABLE, raising=False)
    record.update(machine=this_machine())
    monkeypatch.setenv(machine.VARIABLE, "b")
    assert record.is_local
    monkeypatch.setattr(socket, "gethostname", lambda: "clone")
    assert not record.is_local
