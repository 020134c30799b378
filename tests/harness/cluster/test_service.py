"""Which process a status file stands for, and what a head's supervisor starts."""

import contextlib
import json
import subprocess
import sys
from types import SimpleNamespace

import pytest

from agents.locks import locked
from harness.cluster import control, supervisor
from harness.cluster.service import Service, ServiceSettings
from harness.errors import ClusterError
from tests.support.commands import alive, wait_until


@pytest.fixture(autouse=True)
def state(tmp_path, monkeypatch):
    monkeypatch.setenv("TRTFLEET_STATE", str(tmp_path))
    return tmp_path


@contextlib.contextmanager
def recorded(folder, name, holds_lock):
    """A process that the folder's status names, while the folder's lock is held."""
    folder.mkdir(parents=True)
    with locked(folder / "lock") as lock:
        process = subprocess.Popen(["sleep", "600"], pass_fds=[lock] if holds_lock else [])
        status = {"name": name, "address": "lab:6379", "pid": process.pid, "state": "running"}
        (folder / "status.json").write_text(json.dumps(status))
        try:
            yield process
        finally:
            process.kill()
            process.wait()


@pytest.mark.parametrize("within", [".", "machines/other-0123456789ab"])
def test_another_machines_process_id_means_nothing_here(state, within, capsys):
    with (
        recorded(state / within / "agent-a", "a", holds_lock=False) as first,
        recorded(state / within / "head", None, holds_lock=False) as second,
    ):
        control.stop(control.running_agents() + control.running_heads(None))
        assert capsys.readouterr().out == "Nothing of that kind was running here.\n"
        assert control.local_head_address() is None
        assert alive(first.pid) and alive(second.pid)
        for name in ("a", None):  # Nor does it keep this machine's own from starting.
            Service(name).prepare()


@pytest.mark.parametrize("within", [".", "machines/former-name-0123456789ab"])
@pytest.mark.parametrize("name", ["lab-1", None])
def test_a_service_of_an_older_release_or_a_former_host_name_is_stopped(state, within, name):
    with recorded(state / within / Service(name).folder.name, name, holds_lock=True) as process:
        with pytest.raises(ClusterError, match="is running already"):
            Service(name).prepare()
        control.stop(control.running_agents(name) if name else control.running_heads(None))
        wait_until(lambda: not alive(process.pid), 5)  # It lets go of its lock as it exits.


def test_a_folder_that_is_held_from_out_of_sight_is_left_as_it_is():
    service = Service("a")
    with recorded(service.folder, "a", holds_lock=False):
        with pytest.raises(ClusterError, match="TRTFLEET_STATE"):
            service.prepare()
        assert (service.folder / "status.json").exists()


def test_a_node_is_started_again_when_its_interface_is_made_anew(monkeypatch):
    node = SimpleNamespace(running=True, ready=True, processes=lambda: [SimpleNamespace(pid=1)])
    indices = {"vpn0": 7}
    monkeypatch.setattr(supervisor.listening, "confine", lambda *_: "vpn0")
    monkeypatch.setattr(supervisor, "interface_index", indices.get)
    up = supervisor._Up(node, "192.0.2.1")
    assert up.serving
    indices["vpn0"] = 8
    assert not up.serving


def test_detached_runs_are_resumed_each_time_that_the_head_is_up(state, monkeypatch):
    node = SimpleNamespace(running=True, ready=True, close=lambda: None)
    monkeypatch.setattr(supervisor, "_start_head", lambda _: node)
    python = state / "python"
    python.write_text(f'#!/bin/sh\necho "$@" >> {state}/calls\n')
    python.chmod(0o755)
    monkeypatch.setattr(sys, "executable", str(python))
    (state / "calls").touch()
    for count in (1, 2):
        with supervisor._head(ServiceSettings("127.0.0.1:1")):
            expected = "-P -m harness.detached\n" * count
            wait_until(lambda expected=expected: (state / "calls").read_text() == expected)
