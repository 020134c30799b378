"""What a host does with a run that came over SSH: start it detached, report on it, hand it back."""

from __future__ import annotations

import contextlib
import shutil
import tempfile
import time
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from agents.cache import Cache
from agents.locks import locked
from harness.cluster.credentials import state_folder
from harness.cluster.waits import keeping
from harness.detached import commands, supervisor
from harness.detached.record import RunState, find_record, states
from harness.detached.submit import start_run
from harness.remote.gateway import own_fleet
from harness.remote.parcel import Parcel, unpack
from harness.remote.server import report
from harness.remote.stores import run_files
from results.check.findings import CheckResult
from results.check.options import CheckOptions
from results.store import Store

# A store of this age that has no run is left from a killed submission, or from before a resume.
_ABANDONED_S = 24 * 3600


def start(parcel: Parcel, seconds_left: float | None, name: str) -> str:
    """Start the run in a store of its own, report its first lines, and return its id."""
    _stores().mkdir(0o700, parents=True, exist_ok=True)
    _remove_unused(store for store in _stores().iterdir() if _is_abandoned(store))
    folder = Path(tempfile.mkdtemp(dir=_stores()))
    try:
        with keeping(None if seconds_left is None else time.monotonic() + seconds_left):
            request, snapshot = unpack(parcel, folder / "store", seconds_left)
        return start_run(replace(request, hosts=own_fleet(request.hosts, name)), snapshot, report)
    finally:
        _remove_unused([folder])
        Cache().unpin()  # The run has links of its own to what was sent.


def find(given: str) -> tuple[str, RunState]:
    record = find_record(given)
    return record.run_id, record.read()


def follow(run_id: str, seen: int) -> None:
    """Report each line of the log after the first `seen`, and the progress, until the run ends."""
    record, lines, shown = find_record(run_id), 0, dict[str, Any]()

    def show(line: str) -> None:
        nonlocal lines
        if (lines := lines + 1) > seen:
            report(line)

    def poll() -> None:
        nonlocal shown
        if (progress := record.read_progress()) != shown:
            report(shown := progress)

    supervisor.await_end(record, show, poll)


def cancel(run_id: str) -> None:
    if not (record := find_record(run_id)).read().phase.ended:
        supervisor.cancel(record)


def rows(run_id: str) -> dict[str, bytes]:
    """Return the run's files as they are now. After its end, the user's history is removed."""
    state = find_record(run_id).read()
    path = Path(state.store)
    if path.parent.parent != _stores():
        return run_files(Store.open(path), run_id)
    with locked(path.with_name("lock")):
        files = run_files(store := Store.open(path), run_id)
        if state.phase.ended and any(run["run_id"] != run_id for run in store.runs()):
            Store.create(path.with_name("alone")).add_run(store, run_id)
            path.rename(path.with_name("history"))
            path.with_name("alone").rename(path)
            shutil.rmtree(path.with_name("history"))
    return files


def verdict(run_id: str, gate: CheckOptions) -> CheckResult | None:
    record = find_record(run_id)
    state = record.read()
    return commands.check_result(record, state, Store.open(Path(state.store)), gate)


def forget(run_id: str) -> None:
    """Remove a foreground run, whose rows are now in the user's store."""
    record = find_record(run_id)
    store = Path(record.read().store)
    shutil.rmtree(record.folder, ignore_errors=True)
    if store.parent.parent == _stores():
        shutil.rmtree(store.parent, ignore_errors=True)


def _stores() -> Path:
    return state_folder() / "stores"


def _is_abandoned(folder: Path) -> bool:
    with contextlib.suppress(FileNotFoundError):
        return time.time() - folder.stat().st_mtime > _ABANDONED_S
    return False


def _remove_unused(folders: Iterable[Path]) -> None:
    for folder in set(folders) - {Path(state.store).parent for state in states().values()}:
        shutil.rmtree(folder, ignore_errors=True)
