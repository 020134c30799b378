"""See a detached run to its end: start an attempt, and another each time that the head is back.

Attempts are processes of their own, since a Ray driver cannot outlive its head. The supervisor
ends a run only for its deadline, a cancellation or repeated failure. A signal that ends the
supervisor, as at a shutdown, leaves the run to be revived.
"""

from __future__ import annotations

import contextlib
import json
import math
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from harness.campaign.options import NOTIFY_VARIABLE
from harness.cluster.network import is_own
from harness.cluster.preflight import HeadUnreachable, reach_head
from harness.detached.follow import follow_log
from harness.detached.record import Phase, Record, RunState
from harness.errors import ClusterError
from harness.run.notify import Webhook, error_message
from results.output import print_warnings, say
from results.store.marks import RunMarks, is_locked, try_to_lock

# The exit status of an attempt that has lost its head.
HEAD_LOST = os.EX_TEMPFAIL
CANCELLED = "the run was cancelled"
_POLL_S, _ASK_AGAIN_S, _STOP_S = 0.2, 3, 30
_MOST_FAILURES = 3
_SECRET = re.compile(r"(?i)secret|token|passw|credential|key|webhook")
# GitHub's and Jenkins's runners end the processes that carry these when a job ends.
_JOB_MARKS = ("RUNNER_TRACKING_ID", "JENKINS_NODE_COOKIE", "JENKINS_SERVER_COOKIE")
_WITHHELD = (*_JOB_MARKS, NOTIFY_VARIABLE)


def environment_to_keep() -> dict[str, str]:
    """Return the variables that a revived run gets. Other programs' secrets stay off the disk."""
    return {
        name: value
        for name, value in os.environ.items()
        if name != NOTIFY_VARIABLE
        and (name.startswith(("RAY_", "TRTFLEET_")) or not _SECRET.search(name))
    }


def revive(record: Record, first: bool = False) -> bool:
    """Start the run's supervisor, unless it has one or has ended. Return whether it was started."""
    if record.observe().phase != Phase.INTERRUPTED:
        return False
    with record.lock.open("a") as lock, record.log.open("a") as log:
        if not try_to_lock(lock.fileno()) or record.read().phase.ended:
            return False
        launch = json.loads(record.launch.read_text())
        variables = os.environ if first else launch["env"]
        if not first:
            print(_stamped("The run was interrupted, and goes on"), file=log, flush=True)
        # The run's own installation: the head that revives it may be another version.
        python = shutil.which(launch["python"]) or sys.executable
        subprocess.Popen(
            [python, "-P", "-m", "harness.detached.supervisor", record.folder],
            cwd=launch["cwd"] if Path(launch["cwd"]).is_dir() else record.folder,
            env={name: value for name, value in variables.items() if name not in _WITHHELD},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=[lock.fileno()],
            start_new_session=True,
        ).returncode = 0  # It is meant to outlive us, so Python need not warn of it.
    return True


def await_end(
    record: Record, show: Callable[[str], None], poll: Callable[[], None] = lambda: None
) -> None:
    """Show the run's log until it has ended and its processes are gone. Revive it if need be."""
    revivals = 0

    def has_ended() -> bool:
        nonlocal revivals
        poll()
        state = record.observe()
        if state.phase == Phase.INTERRUPTED:
            if not record.is_local:
                raise ClusterError(
                    f"run {record.run_id} was interrupted, and can go on only where it began: "
                    f"{state.machine.replace(' ', '@')}. Run this command there"
                )
            if revivals >= _MOST_FAILURES:
                raise ClusterError(f"the run's process keeps ending. See {record.log}")
            revivals += revive(record)
        return state.phase.ended and not is_locked(record.lock)

    follow_log(record, has_ended, show)


def cancel(record: Record) -> None:
    """Have the run end, and wait until it has. A file asks for that: a pid may be another's."""
    record.cancel.touch()
    await_end(record, lambda _: None)


def supervise(record: Record) -> None:
    failures, least_left = 0, math.inf
    try:
        while not record.read().phase.ended:
            starting = record.read().phase == Phase.STARTING
            if not starting:
                _await_cluster(record)
            why = _why_stop(record)
            if why and (record.cancel.exists() or not starting):
                _attempt(record, why)
                break
            status = _attempt(record)
            state = record.read()
            if state.phase.ended or record.cancel.exists():
                continue
            # Failed jobs and rechecks are done again by each attempt, and so are no headway.
            devices = record.read_progress().get("devices", ())
            left = sum(device["total"] - device["done"] for device in devices)
            if any(device["done"] for device in devices) and left < least_left:
                failures, least_left = 0, left
            failures += not (status == HEAD_LOST and state.address)
            cause = state.note if status in (1, HEAD_LOST) else None
            cause = cause or f"the run's process ended with status {status}"
            if state.phase == Phase.STARTING:
                end(record, Phase.FAILED, 1, cause)
            elif failures >= _MOST_FAILURES:
                _attempt(record, cause)
                break
            else:
                say(_stamped(f"Trying again, since {cause}"))
    finally:
        if not record.read().phase.ended:
            end(record, Phase.FAILED, 1, f"the run could not be ended in order; see {record.log}")


def end(record: Record, phase: Phase, exit_status: int, note: str | None = None) -> None:
    """Mark the run as ended, in its store and in its record. `note` is the error that ended it."""
    state = record.read()
    with contextlib.suppress(OSError):
        RunMarks(Path(state.store)).release(record.run_id)
    try:
        if note and state.phase != Phase.STARTING:  # Until then, the submitter tells of it.
            tell(record, error_message(state.campaign, note, record.run_id))
    finally:
        ended_at, bad_input = time.time(), phase == Phase.FAILED and exit_status == 2
        record.update(
            phase=phase, exit_status=exit_status, note=note, ended_at=ended_at, bad_input=bad_input
        )
        shutil.rmtree(record.inputs, ignore_errors=True)


def tell(record: Record, message: dict[str, Any]) -> None:
    """Post to the run's webhook, unless one of its processes has done so."""
    if record.webhook.exists():
        Webhook(record.webhook.read_text()).post(message)
        record.webhook.unlink(missing_ok=True)


def _why_stop(record: Record) -> str | None:
    if record.cancel.exists():
        return CANCELLED
    deadline = record.read().deadline
    return "the deadline passed" if deadline and time.time() > deadline else None


def _attempt(record: Record, why_close: str = "") -> int:
    """Run an attempt, or with `why_close` only give the open measurements their closing rows."""
    record.progress.unlink(missing_ok=True)
    record.update(note=None)
    arguments = [str(record.folder), str(os.getpid()), why_close]
    child = subprocess.Popen([sys.executable, "-P", "-m", "harness.detached.attempt", *arguments])
    while child.poll() is None and (why_close or not record.cancel.exists()):
        time.sleep(_POLL_S)
    child.send_signal(signal.SIGINT)
    with contextlib.suppress(subprocess.TimeoutExpired):
        child.wait(_STOP_S)
    child.kill()
    return child.wait()


def _await_cluster(record: Record) -> None:
    """Wait for the head for as long as it takes, and then for the run's hosts for a while."""
    state, back_since, told = record.read(), None, None
    while state.address and not _why_stop(record):
        try:
            absent = _absent(state, state.address)
            back_since = back_since or time.monotonic()
            if not absent or time.monotonic() - back_since > state.rejoin_s:
                return
            note = f"waiting up to {state.rejoin_s:g} s for {', '.join(absent)} to rejoin"
        except HeadUnreachable:
            back_since, note = None, f"waiting for the head at {state.address}"
        except ClusterError:
            return  # The attempt meets it too, and reports it.
        if note != told:
            record.update(phase=Phase.WAITING, note=note)
            say(_stamped(f"The run is {(told := note)}"))
        time.sleep(_ASK_AGAIN_S)


def _absent(state: RunState, address: str) -> list[str]:
    nodes = reach_head(address).nodes
    absent = sorted(set(state.hosts) - {name for _, name in nodes})
    return absent if any(is_own(ip) for ip, _ in nodes) else absent or ["this machine"]


def _stamped(message: str) -> str:
    return f"{time.strftime('%Y-%m-%d %H:%M:%S')} {message}"


if __name__ == "__main__":
    # Whoever started this may have ignored these, as `nohup` and a shell's `&` do.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    print_warnings()
    supervise(Record(Path(sys.argv[1])))
