"""One attempt at a detached run: the process that drives Ray, as `run` does in the foreground."""

from __future__ import annotations

import contextlib
import logging
import os
import pickle
import signal
import sys
import time
import traceback
from collections.abc import Collection, Sequence
from dataclasses import asdict, replace
from pathlib import Path

from agents.holders import Wait
from agents.host import code_version
from agents.worker.lifetime import die_with
from harness.cluster.fleet import open_fleet
from harness.cluster.preflight import HeadUnreachable
from harness.detached.record import Phase, Record, write_json
from harness.detached.supervisor import CANCELLED, HEAD_LOST, end, tell
from harness.errors import ClusterError, HeadLost, RunEnded
from harness.planning.jobs import plan_jobs
from harness.run.campaign import Detached
from harness.run.os_errors import BAD_PATH, cause_of
from harness.run.outcome import outcome_message
from harness.run.progress import DeviceProgress, ProgressLines
from harness.run.recorder import close_run, reopen
from harness.run.request import Ending, RunRequest, carry_out, end_run
from inventory.selector import SelectorError
from results.check.options import CheckOptions
from results.check.views import ci_files_guard
from results.errors import InputError, NothingToDo
from results.output import print_warnings
from results.store import Store

_REFRESH_S = 5


class RecordedProgress(ProgressLines):
    """Writes a run's events to its log, and what `status` shows to its record."""

    def __init__(self, record: Record) -> None:
        super().__init__()
        self._record, self._written_at = record, 0.0
        self._steps: list[tuple[str, int]] = []
        self._measuring = False

    def note_wait(self, entry: logging.LogRecord) -> bool:
        """As a filter of the log, show a wait as the run's step. Devices show their own."""
        if not self._measuring and any(isinstance(part, Wait) for part in entry.args or ()):
            self._write({"step": entry.getMessage(), "since": time.time()})
        return True

    def planned(self, hosts: Collection[str], rejoin_s: float) -> None:
        # A host that missed one attempt is still waited for before the next.
        hosts = sorted({*hosts, *self._record.read().hosts})
        self._record.update(
            phase=Phase.RUNNING, note=None, planned=True, hosts=hosts, rejoin_s=rejoin_s
        )

    def announce(self, activity: str) -> None:
        super().announce(activity)
        self._measuring = False
        self._write({"step": activity, "since": time.time()})

    def update(self, devices: Sequence[DeviceProgress], seconds_left: float | None) -> None:
        super().update(devices, seconds_left)
        self._measuring = True
        now, steps = time.time(), [(device.activity, device.done) for device in devices]
        if steps != self._steps or now - self._written_at > _REFRESH_S:
            self._steps = steps
            listed = [asdict(d) | {"since": now - self._clock.seconds(d)} for d in devices]
            self._write({"devices": listed, "seconds_left": seconds_left})

    def _write(self, progress: object) -> None:
        self._written_at = time.time()
        with contextlib.suppress(OSError):  # The run can do without it.
            write_json(self._record.progress, progress)


def attempt(record: Record, why_close: str) -> int:
    """Take the run as far as it goes, and return this process's exit status."""
    try:
        request, detached = _load(record)
        if why_close:
            ending = _close(record, request, why_close)
        else:
            request = _check_before_waiting(record, request, detached)
            progress = RecordedProgress(record)
            logging.getLogger("trtfleet").addFilter(progress.note_wait)
            ending = carry_out(request, progress, detached)
    except (RunEnded, ClusterError, NothingToDo, InputError, SelectorError, OSError) as error:
        state, head_lost = record.read(), isinstance(error, HeadLost | HeadUnreachable)
        may_pass = isinstance(error, HeadLost | ClusterError) or (
            state.planned and isinstance(error, NothingToDo | InputError)
        )
        if why_close or state.phase == Phase.STARTING or not may_pass:
            _fail(record, error)
            return 0
        if state.planned:
            reopen(Store.open(Path(state.store)), record.run_id)
        record.update(note=cause_of(error))
        return HEAD_LOST if head_lost else 1
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # It is too late to cancel.
    if ending.check:
        record.check.write_bytes(pickle.dumps(ending.check))
    tell(record, outcome_message(ending.rows, ending.check, ending.exit_status))
    end(record, Phase.CANCELLED if ending.cancelled else Phase.FINISHED, ending.exit_status)
    return 0


def _load(record: Record) -> tuple[RunRequest, Detached]:
    state = record.read()
    if state.version != code_version():
        raise ClusterError(f"trtfleet was {state.version} when the run began, and is now another")
    request, detached = pickle.loads(record.request.read_bytes())
    deadline = state.deadline and time.monotonic() + state.deadline - time.time()
    # The supervisor has waited for the hosts of a run that has its plan.
    hosts = replace(request.hosts, wait_s=0) if state.planned else request.hosts
    return replace(request, deadline=deadline, hosts=hosts), replace(detached, again=state.planned)


def _check_before_waiting(record: Record, request: RunRequest, detached: Detached) -> RunRequest:
    """Let the submitter go if the run has to wait for devices, once it plans without them."""
    at_once = replace(request.hosts, wait_s=0)
    if not request.hosts.wait_s or record.read().phase != Phase.STARTING:
        return request
    absent = ["a first agent"]
    with contextlib.suppress(NothingToDo), open_fleet(at_once) as fleet:
        absent = [device.id for host in fleet.hosts for device in host.devices if device.absent]
        plan_jobs(request.campaign, detached.snapshot.models, fleet.hosts)
    if not absent:
        return replace(request, hosts=at_once)
    Store.create(request.store).marks.detach(record.run_id)
    record.update(phase=Phase.WAITING, note=f"waiting for {', '.join(absent)}")
    return request


def _close(record: Record, request: RunRequest, why: str) -> Ending:
    if not record.read().planned:
        raise NothingToDo(f"nothing was measured: {why}")
    _close_rows(request.store, record.run_id, why)
    return end_run(request, record.run_id, cancelled=why == CANCELLED)


def _close_rows(path: Path, run_id: str, why: str) -> None:
    store = Store.open(path)
    with store.running(run_id):
        close_run(store, run_id, why)


def _fail(record: Record, error: Exception) -> None:
    state = record.read()
    starting = state.phase == Phase.STARTING
    if state.planned:
        with contextlib.suppress(OSError, InputError):
            _close_rows(Path(state.store), record.run_id, cause_of(error))
    if state.gate and not starting:  # Until then, the submitter's own guard writes them.
        junit, summary = (state.gate[key] and Path(state.gate[key]) for key in ("junit", "summary"))
        files = CheckOptions(junit=junit, summary=summary)
        with contextlib.suppress(Exception), ci_files_guard(files):
            raise error
    bad_input = isinstance(error, InputError | SelectorError)
    bad_path = starting and isinstance(error, BAD_PATH)
    phase = Phase.CANCELLED if record.cancel.exists() else Phase.FAILED
    end(record, phase, 2 if bad_input or bad_path else 1, cause_of(error))


def main(folder: str, supervisor: str, why_close: str) -> None:
    die_with(int(supervisor))
    signal.signal(signal.SIGINT, signal.default_int_handler)
    print_warnings()
    status = 1
    try:
        status = attempt(Record(Path(folder)), why_close)
    except KeyboardInterrupt:
        pass
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(status)  # Without a head, Ray's threads would crash an orderly exit.


if __name__ == "__main__":
    main(*sys.argv[1:])
