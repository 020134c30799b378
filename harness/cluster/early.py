"""Start a run's Ray, or ask its head, while the command still imports, reads and probes."""

from __future__ import annotations

import contextlib
import contextvars
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass

from agents.host import HostSettings, last_description
from agents.locks import host_lock
from harness import trace
from harness.cluster.nodes import PrivateRay
from harness.cluster.preflight import Head, reach_head
from inventory.devices import Host


@dataclass
class _Begun:
    """What was begun early. Each part goes to the first that asks for it."""

    private: PrivateRay | None = None
    head: tuple[str, Future[Head]] | None = None


_begun: contextvars.ContextVar[_Begun] = contextvars.ContextVar("begun")


@contextlib.contextmanager
def starting_early(address: str | None, runtimes: dict[str, str]) -> Iterator[None]:
    """Begin what a run in this block will need. A private Ray rests on the host's last probe."""
    begun = _Begun()
    if address:
        begun.head = address, _ask_in_background(address)
    else:
        settings = HostSettings(runtimes=runtimes)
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


def _ask_in_background(address: str) -> Future[Head]:
    answer: Future[Head] = Future()

    def ask() -> None:
        try:
            answer.set_result(reach_head(address))
        except Exception as error:
            answer.set_exception(error)

    threading.Thread(target=ask, daemon=True).start()
    return answer
