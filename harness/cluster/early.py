"""Probe this host and start its Ray, or ask a head, while the command still imports and reads."""

from __future__ import annotations

import contextlib
import contextvars
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Generic, TypeVar

from agents.host import HostSettings, describe_host, last_description
from agents.locks import host_lock
from harness import trace
from harness.cluster.nodes import PrivateRay
from harness.cluster.preflight import Head, reach_head
from inventory.devices import Host

T = TypeVar("T")


class _Errand(Generic[T]):
    """A call on a thread of its own, which does not keep a command that fails from ending."""

    def __init__(self, name: str, function: Callable[[], T]) -> None:
        self._name, self._began = name, time.monotonic()
        self._done: Future[tuple[T, float]] = Future()
        threading.Thread(target=self._call, args=[function], daemon=True).start()

    def result(self) -> T:
        value, ended = self._done.result()
        trace.add(trace.COMMAND, "probe", self._name, self._began, ended)
        return value

    def _call(self, function: Callable[[], T]) -> None:
        try:
            self._done.set_result((function(), time.monotonic()))
        except Exception as error:
            self._done.set_exception(error)


@dataclass
class _Begun:
    """What was begun early. Each part goes to the first that asks for it."""

    private: PrivateRay | None = None
    probe: tuple[HostSettings, _Errand[Host | None]] | None = None
    head: tuple[str, _Errand[Head]] | None = None


_begun: contextvars.ContextVar[_Begun] = contextvars.ContextVar("begun")


@contextlib.contextmanager
def starting_early(address: str | None, runtimes: dict[str, str]) -> Iterator[None]:
    """Begin what a run in this block will need. A private Ray rests on the host's last probe."""
    begun = _Begun()
    if address:
        begun.head = address, _Errand("reach the head", lambda: reach_head(address))
    else:
        settings = HostSettings(runtimes=runtimes)
        begun.probe = settings, _Errand("probe this host", lambda: _probe_if_free(settings))
        # If the host is taken, or its cache cannot be read, the run will wait or say so.
        with contextlib.suppress(OSError), host_lock(wait=False):
            if host := last_description(settings):
                begun.private = PrivateRay(host, settings)
    token = _begun.set(begun)
    try:
        yield
    finally:
        _begun.reset(token)
        if begun.private:
            begun.private.close()


def this_host(settings: HostSettings, briefly: bool) -> Host:
    """Return what the early probe found, or describe the host now."""
    begun = _begun.get(_Begun())
    probe, begun.probe = begun.probe, None
    early = probe[1].result() if probe and probe[0] == settings else None
    return early or describe_host(settings, briefly)


def early_ray(host: Host, settings: HostSettings) -> PrivateRay | None:
    """Hand over the Ray that was started early, unless the host's devices have changed since."""
    begun = _begun.get(_Begun())
    private, begun.private = begun.private, None
    if private and not private.serves(host, settings):
        private.close()
        return None
    return private


@trace.span(trace.RAY, "ray", "reach the head")
def head_at(address: str) -> Head:
    """Return the head's early answer, or ask it now."""
    begun = _begun.get(_Begun())
    asked, begun.head = begun.head, None
    return asked[1].result() if asked and asked[0] == address else reach_head(address)


def _probe_if_free(settings: HostSettings) -> Host | None:
    """Leave any wait to the run, which keeps the deadline."""
    try:
        with host_lock(wait=False):
            return describe_host(settings)
    except BlockingIOError:
        return None
