"""Let a submitter see why a call to an agent is not done, without running anything more there.

While a step runs or a call waits, it keeps a notice in the key-value store of Ray's head.
"""

from __future__ import annotations

import contextlib
import json
import time
import uuid
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

import ray
from ray.experimental.internal_kv import internal_kv_get_gcs_client as head

from agents.holders import Holder, Owner, Wait
from agents.locks import Caller, acting_as

_NAMESPACE = b"trtfleet"
_TIMEOUT_S = 2
_HEAD_ERRORS = (ray.exceptions.RayError, OSError)


@dataclass(frozen=True)
class Ticket:
    """Names one call to a node. `device` is the resource of the device that a step takes."""

    owner: Owner
    node: str
    device: str | None = None
    leases: bool = False
    shares_device: bool = False
    id: str = field(default_factory=lambda: uuid.uuid4().hex)

    @property
    def key(self) -> bytes:
        return f"{self.node}|{self.id}".encode()


@dataclass(frozen=True)
class Notice:
    """A call that has started, and what it waits for, if anything."""

    holder: Holder
    device: str | None
    wait: Wait | None


@dataclass(frozen=True)
class Reply:
    """A step's result. Times are in seconds before the reply, as two hosts' clocks differ."""

    value: Any
    began: float
    waits: list[tuple[str, float, float]]  # What it waited for, from when, and until when.


class _Posting(Caller):
    """Acts for the submitter on an agent, and posts its waits."""

    def __init__(self, ticket: Ticket) -> None:
        super().__init__(ticket.owner)
        self._ticket, self._since, self.leases = ticket, time.time(), ticket.leases
        self.shares_device = ticket.shares_device
        self._wait: Wait | None = None
        self._posted = False
        self._began = time.monotonic()
        self._waits: list[tuple[str, float, float]] = []

    def waited(self, what: str, began: float) -> None:
        self._waits.append((what, began, time.monotonic()))

    def reply(self, value: Any) -> Reply:
        now = time.monotonic()
        waits = [(what, now - began, now - ended) for what, began, ended in self._waits]
        return Reply(value, now - self._began, waits)

    def waiting(self, wait: Wait | None) -> None:
        if wait != self._wait:
            self._wait = wait
            self.post()

    def post(self) -> None:
        content = {
            "owner": asdict(self.owner),
            "since": self._since,
            "device": self._ticket.device,
            "job": ray.get_runtime_context().get_job_id(),
            "wait": self._wait and asdict(self._wait),
        }
        self._posted = True
        with contextlib.suppress(*_HEAD_ERRORS):
            value = json.dumps(content).encode()
            head().internal_kv_put(self._ticket.key, value, True, _NAMESPACE, _TIMEOUT_S)

    def withdraw(self) -> None:
        if self._posted:
            _delete(self._ticket.key)


@contextlib.contextmanager
def attending(ticket: Ticket) -> Iterator[_Posting]:
    """Do a block on an agent, on behalf of the ticket's owner."""
    caller = _Posting(ticket)
    if ticket.device:
        caller.post()
    try:
        with acting_as(caller):
            yield caller
    finally:
        caller.withdraw()


def notices(ticket: Ticket) -> tuple[Notice | None, list[Notice]] | None:
    """Return the call's own notice, or else those of its node. None if the head does not answer."""
    try:
        if own := _read(ticket.key):
            return _notice(own), []
        others = []
        prefix = f"{ticket.node}|".encode()
        for key in head().internal_kv_keys(prefix, _NAMESPACE, _TIMEOUT_S) if ticket.device else ():
            if key != ticket.key and (raw := _read(key)):
                if _has_ended(raw["job"]):  # Its call was killed.
                    _delete(key)
                else:
                    others.append(_notice(raw))
    except _HEAD_ERRORS:
        return None
    return None, others


def _read(key: bytes) -> dict[str, Any] | None:
    value = head().internal_kv_get(key, _NAMESPACE, _TIMEOUT_S)
    return json.loads(value) if value else None


def _delete(key: bytes) -> None:
    with contextlib.suppress(*_HEAD_ERRORS):
        head().internal_kv_del(key, False, _NAMESPACE, _TIMEOUT_S)


def _notice(raw: dict[str, Any]) -> Notice:
    holder = Holder(Owner(**raw["owner"]), raw["since"])
    return Notice(holder, raw["device"], raw["wait"] and Wait.from_json(raw["wait"]))


def _has_ended(job: str) -> bool:
    jobs = head().get_all_job_info(
        job_or_submission_id=job,
        skip_submission_job_info_field=True,
        skip_is_running_tasks_field=True,
        timeout=_TIMEOUT_S,
    )
    return all(info.is_dead for info in jobs.values())
