"""File locks, which keep a device alone even across separate Ray clusters and users.

They work on NFS. A wait for one is reported to the `Caller`, which may end it by raising.
"""

from __future__ import annotations

import contextlib
import contextvars
import fcntl
import json
import logging
import os
import threading
import time
import uuid
from collections.abc import Iterator
from concurrent import futures
from dataclasses import asdict, replace
from pathlib import Path

from agents.holders import Holder, Owner, Wait, is_suspended, known_to_kernel, pid_space

log = logging.getLogger("trtfleet")

_REPORT_EVERY_S = 1.0
_PROCESS = uuid.uuid4().hex


class Caller:
    """Stands for the command that takes locks, and warns once of each holder that it waits for."""

    # Whether the cache keeps what is used until the owner releases it, not until this process ends.
    leases = False
    # Whether its step times nothing, and may run on a device beside others of that kind.
    shares_device = False

    def __init__(self, owner: Owner | None = None) -> None:
        self.owner = owner or replace(Owner.of(os.getpid()), id=f"{_PROCESS}-{os.getpid()}")
        self._told: set[object] = set()

    def waiting(self, wait: Wait | None) -> None:
        """Hear of a wait about once a second, and of its end as None."""
        if wait is None:
            return
        others = frozenset(
            (held.owner, held.suspended) for held in wait.holders if held.owner.id != self.owner.id
        )
        if (others or not wait.holders) and (wait.what, others) not in self._told:
            self._told.add((wait.what, others))
            log.warning("%s", wait)

    def waited(self, what: str, began: float) -> None:
        """Hear of a wait that is over, however short. `began` is a reading of `time.monotonic`."""


_caller: contextvars.ContextVar[Caller] = contextvars.ContextVar("caller")


def current_caller() -> Caller:
    caller = _caller.get(None)
    if caller is None:
        _caller.set(caller := Caller())
    return caller


@contextlib.contextmanager
def acting_as(caller: Caller) -> Iterator[None]:
    token = _caller.set(caller)
    try:
        yield
    finally:
        _caller.reset(token)


@contextlib.contextmanager
def locked(
    path: Path,
    shared: bool = False,
    wait: bool = True,
    what: str | None = None,
    everyone: bool = False,
) -> Iterator[int]:
    """Yield the descriptor: a child that inherits it holds the lock for as long as it lives.

    Without `wait`, raise BlockingIOError if the lock is taken. `what` names what the lock guards,
    and has its holders leave notes for those who wait. With `everyone`, all users may take it.
    """
    with contextlib.ExitStack() as stack:
        descriptor = _open(path, shared, everyone)
        stack.callback(os.close, descriptor)
        mode = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
        try:
            fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
        except BlockingIOError:
            if not wait:
                raise
            _wait_for(descriptor, mode, path, what or f"the lock {path}")
        except OSError as error:
            reason = f"cannot be locked ({error.strerror}). Use a file system that has locks"
            raise OSError(error.errno, reason, str(path)) from None
        if what:
            with contextlib.suppress(OSError):  # On a full disk, the kernel still knows the pid.
                stack.enter_context(_note(path))
        yield descriptor


def is_held(path: Path) -> bool:
    """Tell whether anyone holds the lock alone. Two who ask do not see each other."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    except FileNotFoundError:
        return False
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    finally:
        os.close(descriptor)
    return False


def holders(path: Path) -> tuple[Holder, ...]:
    """List who holds the lock. A note counts while it is locked itself, on whichever machine."""
    found, pids = [], set()
    for note in sorted(path.parent.glob(f"{path.name}.*.holder")):
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            if not is_held(note):
                if note.stat().st_size:  # An empty one is about to be locked.
                    note.unlink()
                continue
            raw = json.loads(note.read_text())
            here = raw["pid_space"] == pid_space()
            suspended = here and is_suspended(raw["pid"])
            found.append(Holder(Owner(**raw["owner"]), float(raw["since"]), suspended))
            pids.add(raw["pid"] if here else None)
    return (*found, *(held for held in known_to_kernel(path) if held.owner.pid not in pids))


def host_lock(alone: bool = False, wait: bool = True) -> contextlib.AbstractContextManager[int]:
    """Take the lock that all work on this host shares, and that a timed CPU holds alone."""
    return locked(_path("host"), not alone, wait, "the host", everyone=True)


def device_lock(identity: str) -> contextlib.AbstractContextManager[int]:
    """Take a device alone, or beside other untimed steps if the caller says that it may share."""
    shared = current_caller().shares_device
    return locked(_path(identity), shared, what=f"the device {identity}", everyone=True)


def host_is_taken() -> bool:
    """Tell whether a step has this host to itself."""
    return is_held(_path("host"))


def device_is_taken(identity: str) -> bool:
    return is_held(_path(identity)) or bool(holders(_path(identity)))


def _path(name: str) -> Path:
    # Not TMPDIR, which differs between the users and jobs that have to see each other.
    folder = Path(os.environ.get("TRTFLEET_LOCKS") or "/tmp")
    folder.mkdir(parents=True, exist_ok=True)
    return folder / f"trtfleet-{name.replace('/', '-')}.lock"


def _open(path: Path, shared: bool, everyone: bool) -> int:
    # On NFS an exclusive lock needs a descriptor that can write, and a shared one that can read.
    flags = os.O_NOFOLLOW | (os.O_RDONLY if shared else os.O_RDWR)
    try:
        # Linux refuses O_CREAT on another user's file in a sticky folder.
        return os.open(path, flags)
    except FileNotFoundError:
        with contextlib.suppress(FileExistsError):
            descriptor = os.open(path, flags | os.O_CREAT | os.O_EXCL, 0o666)
            if everyone:
                with contextlib.suppress(PermissionError):
                    os.fchmod(descriptor, 0o666)
            return descriptor
        return _open(path, shared, everyone)
    except PermissionError:
        # The file is read-only. Its owner can mend that, and a local disk locks it as it is.
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW)
        with contextlib.suppress(PermissionError):
            os.fchmod(descriptor, 0o666 if everyone else 0o644)
            descriptor, read_only = os.open(path, flags), descriptor
            os.close(read_only)
        return descriptor


def _wait_for(descriptor: int, mode: int, path: Path, what: str) -> None:
    """Block on a thread. Polling would miss the moment between another run's two steps."""
    taken: futures.Future[None] = futures.Future()
    twin, caller = os.dup(descriptor), current_caller()

    def take() -> None:
        try:
            try:
                fcntl.flock(twin, mode)
            finally:
                os.close(twin)  # If the caller has given up, this frees the lock again.
            taken.set_result(None)
        except OSError as error:
            taken.set_exception(OSError(error.errno, error.strerror, str(path)))

    began, unseen = time.monotonic(), f"{what}, whose holder cannot be seen here"
    threading.Thread(target=take, daemon=True).start()
    try:
        while not futures.wait([taken], _REPORT_EVERY_S).done:
            held = holders(path)
            caller.waiting(Wait(what if held else unseen, held))
    finally:
        caller.waited(what, began)
    caller.waiting(None)
    taken.result()


@contextlib.contextmanager
def _note(path: Path) -> Iterator[None]:
    note = path.with_name(f"{path.name}.{uuid.uuid4().hex[:12]}.holder")
    process = {"pid": os.getpid(), "pid_space": pid_space()}
    content = {"owner": asdict(current_caller().owner), "since": time.time(), **process}
    try:
        with locked(note):
            note.chmod(0o644)
            note.write_text(json.dumps(content))  # Closing it is what shows it to other machines.
            yield
    finally:
        with contextlib.suppress(OSError):
            note.unlink()
