import contextlib
import fcntl
import getpass
import os
import signal
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from agents import locks, remote_cache
from agents.cache import Cache
from agents.holders import is_suspended
from agents.locks import Caller, acting_as, device_is_taken, device_lock, holders, host_lock, locked
from agents.steps import run_step
from harness.cluster.waits import keeping
from harness.errors import RunEnded
from tests.support import models
from tests.support.commands import wait_until
from tests.support.jobs import for_worker

HOLD = """
from agents.locks import host_lock
from harness.cluster.waits import name_run
name_run("r1")
with host_lock(alone=True):
    print(flush=True)
    input()
"""


@pytest.fixture(autouse=True)
def folders(monkeypatch, tmp_path):
    monkeypatch.setattr(locks, "_REPORT_EVERY_S", 0.01)
    for name in ("cache", "locks"):
        monkeypatch.setenv(f"TRTFLEET_{name.upper()}", str(tmp_path / name))
    yield
    Cache().unpin()


@pytest.fixture
def nfs(monkeypatch):
    """Lock as the NFS client does: the whole file's range, owned by the open file."""

    def flock(descriptor, mode):
        command = fcntl.F_OFD_SETLK if mode & fcntl.LOCK_NB else fcntl.F_OFD_SETLKW
        kind = fcntl.F_WRLCK if mode & fcntl.LOCK_EX else fcntl.F_RDLCK
        fcntl.fcntl(descriptor, command, struct.pack("hhqqi", kind, 0, 0, 0, 0))

    monkeypatch.setattr(fcntl, "flock", flock)


@contextlib.contextmanager
def holding(*command):
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def as_user(uid):
    os.seteuid(uid)
    try:
        yield
    finally:
        os.seteuid(0)


def test_a_wait_names_a_suspended_holder_and_ends_at_the_deadline(tmp_path):
    (tmp_path / "hold.py").write_text(HOLD)
    with holding(sys.executable, tmp_path / "hold.py", "run", "--notify", "secret") as holder:
        holder.send_signal(signal.SIGSTOP)
        wait_until(lambda: is_suspended(holder.pid))
        with keeping(deadline=0), pytest.raises(RunEnded) as ended, host_lock():
            pass
    assert ended.match(
        rf"^the deadline passed while waiting for the host, held by {getpass.getuser()} "
        rf"\(pid {holder.pid} on .*, `hold.py run`, run r1, since [-\d]+ [:\d]+, suspended"
    )
    with host_lock(alone=True):  # The wait that was given up keeps nothing.
        assert len(holders(tmp_path / "locks" / "trtfleet-host.lock")) == 1
    assert [path.name for path in (tmp_path / "locks").iterdir()] == ["trtfleet-host.lock"]


def test_a_holder_that_left_no_note_is_named_by_the_kernel(tmp_path):
    script = "import fcntl, sys; f = open(sys.argv[1], 'w'); fcntl.flock(f, 2); input('\\n')"
    with holding(sys.executable, "-c", script, tmp_path / "lock") as holder:
        assert [held.owner.pid for held in holders(tmp_path / "lock")] == [holder.pid]


@pytest.mark.parametrize("described", [False, True])
def test_a_run_says_who_holds_the_host_and_keeps_its_deadline(cli, tmp_path, described):
    if described:  # Then it plans, and waits before it starts Ray.
        cli("devices")
    (tmp_path / "hold.py").write_text(HOLD)
    model = models.dense(tmp_path / "m.onnx")
    with holding(sys.executable, tmp_path / "hold.py") as holder:
        result = cli("run", model, "--devices", "kind=cpu", "--deadline", "0.01s")
        assert cli("devices").status == 0
    assert result.status == 1
    assert (
        f"Warning: waiting for the host, held by {getpass.getuser()} (pid {holder.pid}"
        in result.err
    )
    assert "the deadline passed while waiting for the host" in result.err


def test_waits_in_the_cache_keep_the_deadline_too():
    cache = Cache()

    def ask_again(_):
        return cache.memoized("recipe", dict)

    with keeping(deadline=0):
        with pytest.raises(RunEnded, match="a file of the cache that is being made, held by"):
            cache.memoized("recipe", ask_again)
        with pytest.raises(RunEnded, match="files in use, held by"), cache.pins.frozen(wait=True):
            cache.pin(["digest"])


def test_a_step_runs_and_the_cache_is_pruned_on_nfs(nfs, tmp_path):
    cache, job = Cache(), for_worker(models.dense(tmp_path / "m.onnx"))
    assert run_step("build", job, sys.executable, 60).error is None
    with cache.staging() as folder, device_lock("cpu"):
        for path in (folder.parent, *folder.parent.iterdir()):
            os.utime(path, (0, 0))
        assert remote_cache.prune(0)["freed_bytes"] == 0
        assert folder.exists() and device_is_taken("cpu")
    cache.unpin()
    assert remote_cache.prune(0)["kept_bytes"] == 0


@pytest.mark.skipif(os.geteuid() != 0, reason="acting as two users needs root")
def test_users_share_the_lock_files_on_nfs(nfs, monkeypatch):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, contextlib.ExitStack() as stack:
        Path(folder).chmod(0o1777)
        monkeypatch.setenv("TRTFLEET_LOCKS", folder)
        stack.callback(os.umask, os.umask(0o077))
        with as_user(60001):
            # Its owner mends a file that was left read-only.
            Path(folder, "trtfleet-host.lock").touch(0o444)
            with host_lock(alone=True), device_lock("gpu"):
                pass
        with as_user(60002), device_lock("gpu"), host_lock(alone=True):
            os.seteuid(0)
            with as_user(60001):
                assert device_is_taken("gpu")
                assert holders(Path(folder, "trtfleet-host.lock"))[0].since
                with pytest.raises(BlockingIOError), host_lock(wait=False):
                    pass


def test_a_file_system_without_locks_is_named(monkeypatch, tmp_path):
    def refuse(*_):
        raise OSError(37, "No locks available")

    with monkeypatch.context() as patch:
        patch.setattr(fcntl, "flock", refuse)
        with pytest.raises(OSError, match=f"has locks: '{tmp_path}/x'"), locked(tmp_path / "x"):
            pass


def test_untimed_steps_share_a_device_and_keep_a_timed_one_out():
    class Impatient(Caller):
        def waiting(self, wait):
            raise TimeoutError(str(wait))

    sharing = Impatient()
    sharing.shares_device = True
    with acting_as(sharing), device_lock("shared-gpu"), device_lock("shared-gpu"):
        assert device_is_taken("shared-gpu")
        with acting_as(Impatient()), pytest.raises(TimeoutError), device_lock("shared-gpu"):
            pass
