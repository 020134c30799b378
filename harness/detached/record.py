"""A detached run's folder under trtfleet's state folder, through which its processes talk."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import socket
from dataclasses import asdict, dataclass, field, fields, replace
from enum import StrEnum
from pathlib import Path
from typing import Any

from harness.cluster.credentials import state_folder
from harness.errors import ClusterError
from inventory.probe.machine import hardware_id, lasting_id
from results.errors import InputError, NothingToDo
from results.store.marks import is_locked

log = logging.getLogger("trtfleet")


class Phase(StrEnum):
    """Where a run stands."""

    STARTING = "starting"  # The command that submits it has yet to print its id.
    RUNNING = "running"
    WAITING = "waiting"  # For its head or its devices.
    INTERRUPTED = "interrupted"  # It has not ended, and has no process.
    FINISHED = "finished"
    CANCELLED = "cancelled"
    FAILED = "failed"  # An error ended it, which `note` tells.

    @property
    def ended(self) -> bool:
        return self in (Phase.FINISHED, Phase.CANCELLED, Phase.FAILED)


@dataclass(frozen=True)
class RunState:
    """What is known of a detached run. Times are seconds since the epoch."""

    campaign: str
    store: str
    submitted_at: float
    machine: str  # Its name, and then its id.
    version: str
    address: str | None = None
    deadline: float | None = None
    gate: dict[str, Any] | None = None  # The options of `--check`.
    phase: Phase = Phase.STARTING
    note: str | None = None
    bad_input: bool = False
    planned: bool = False
    hosts: list[str] = field(default_factory=list)
    rejoin_s: float = 0
    ended_at: float | None = None
    exit_status: int | None = None

    def error(self) -> Exception:
        """Return what `run` would have raised in the foreground."""
        return InputError(str(self.note)) if self.bad_input else ClusterError(self.note)


class Record:
    """One run's folder. Its supervisor holds the lock on `lock` for as long as it lives."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.run_id = folder, folder.name
        self.log, self.lock, self.cancel = (folder / name for name in ("log", "lock", "cancel"))
        self.progress, self.check = folder / "progress.json", folder / "check.pickle"
        # What only a run that may go on needs. It is deleted at the end.
        self.inputs = folder / "inputs"
        self.request, self.launch = self.inputs / "request.pickle", self.inputs / "launch.json"
        self.webhook = self.inputs / "webhook"  # It has the URL until that has been told.
        self._state = folder / "state.json"

    @property
    def exists(self) -> bool:
        return self._state.exists()

    @property
    def is_local(self) -> bool:
        """Whether this machine started the run. Machines may share a home folder."""
        machine = self.read().machine
        # The variable may have been set since, or to tell this machine from one with the same id.
        before = f"{socket.gethostname()} {hardware_id()}"
        return machine.rpartition(" ")[2] == lasting_id() or machine == before

    def read(self) -> RunState:
        stored = json.loads(self._state.read_text())
        known = {f.name: stored[f.name] for f in fields(RunState) if f.name in stored}
        return replace(RunState(**known), phase=Phase(stored["phase"]))

    def observe(self) -> RunState:
        """Read the state, with a run that has lost its process as `interrupted`."""
        alive = is_locked(self.lock)  # First: a run may end between the two.
        state = self.read()
        return state if alive or state.phase.ended else replace(state, phase=Phase.INTERRUPTED)

    def write(self, state: RunState) -> None:
        write_json(self._state, asdict(state), durable=True)

    def update(self, **changes: Any) -> None:
        self.write(replace(self.read(), **changes))

    def read_progress(self) -> dict[str, Any]:
        with contextlib.suppress(FileNotFoundError, ValueError):
            return dict(json.loads(self.progress.read_text()))
        return {}


def write_json(path: Path, value: object, durable: bool = False) -> None:
    partial = path.with_suffix(".partial")
    with partial.open("w") as file:
        json.dump(value, file, default=str)
        if durable:
            file.flush()
            os.fsync(file.fileno())
    partial.replace(path)


def this_machine() -> str:
    return f"{socket.gethostname()} {lasting_id()}"


def runs_folder() -> Path:
    return state_folder() / "runs"


def records() -> list[Record]:
    """Return this user's detached runs, oldest first."""
    return sorted(found := states(), key=lambda record: found[record].submitted_at)


def states() -> dict[Record, RunState]:
    """Observe each run. One that is being removed, or is damaged, hides none of the others."""
    found = {}
    for path in runs_folder().glob("[!.]*/state.json"):
        record = Record(path.parent)
        try:
            found[record] = record.observe()
        except FileNotFoundError:
            pass
        except (ValueError, KeyError, TypeError):
            log.warning("%s is damaged, so its run is left out. Delete %s", path, path.parent)
    return found


def find_record(given: str | None) -> Record:
    """Return the run whose id is `given` or alone contains it, or by default the latest."""
    known = records()
    if given is None:
        if not known:
            raise NothingToDo("no run was detached here. `trtfleet run --detach` starts one")
        return known[-1]
    matching = [record for record in known if given and given in record.run_id]
    if len(matching) != 1:
        problem = "several detached runs match" if matching else "no detached run matches"
        listed = ", ".join(record.run_id for record in (matching or known)[-8:]) or "none"
        raise InputError(
            f"{problem} '{given}' on {socket.gethostname()}. The latest: {listed}. "
            "If another machine runs it, name that one with --address ssh://HOST"
        )
    return matching[0]
