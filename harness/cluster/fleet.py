"""Find the hosts that a command can use: this one alone, or those of an existing cluster."""

from __future__ import annotations

import contextlib
import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from agents.host import HostSettings
from agents.locks import host_lock
from harness import trace
from harness.cluster.connection import connected, describe_hosts, driver_environment, joined
from harness.cluster.early import early_ray, this_host
from harness.cluster.network import is_own
from harness.cluster.nodes import PrivateRay
from harness.cluster.settings import LOOPBACK
from harness.cluster.waits import seconds_left
from harness.ssh.gateway import gateway
from inventory.devices import Host
from inventory.fleet import ExpectedHost, reconcile
from results.errors import InputError, NothingToDo

if TYPE_CHECKING:
    from harness.cluster.watch import ClusterWatch, RayNode

log = logging.getLogger("trtfleet")

_ASK_AGAIN_S = 3


@dataclass(frozen=True)
class Where:
    """Which hosts to use. `runtimes` adds Python environments to this host, with no `address`.

    With `briefly`, a busy host's description may be out of date, so no plan may rest on it.
    """

    address: str | None = None
    runtimes: dict[str, str] = field(default_factory=dict)
    expected: tuple[ExpectedHost, ...] = ()
    wait_s: float = 0
    briefly: bool = False


class Fleet:
    """The hosts of one command, and its connection to their Ray."""

    def __init__(self, where: Where, stack: contextlib.ExitStack) -> None:
        if where.address and where.runtimes:
            raise InputError("with --address, give --runtime to `trtfleet agent start` instead")
        self._stack, self._settings = stack, HostSettings(runtimes=where.runtimes)
        self._private: PrivateRay | None = None
        self._used = False
        self._watch = stack.enter_context(joined(where.address)) if where.address else None
        self._present: dict[str, Host] = {}
        self._nodes: dict[str, RayNode] = {}
        absent = self._look(where)
        deadline = time.monotonic() + min(where.wait_s, seconds_left())
        if absent and where.wait_s:
            log.warning("Waiting up to %g s for %s", where.wait_s, ", ".join(absent))
        while absent and (left := deadline - time.monotonic()) > 0:
            time.sleep(min(_ASK_AGAIN_S, left))
            absent = self._look(where)
        if not self.hosts:
            raise NothingToDo(
                f"no agent has joined {where.address}. On each machine with devices, run "
                f"`trtfleet agent start --address {where.address}`"
            )
        for host in self.hosts:
            for problem in host.problems:
                log.warning("%s: %s", host.name, problem)

    @trace.span(trace.COMMAND, "probe", "probe the hosts")
    def _look(self, where: Where) -> list[str]:
        """Update `hosts`, and return what is still awaited."""
        if self._watch is None:
            self._present = {self._settings.name: this_host(self._settings, where.briefly)}
        else:
            hosts = reconcile(where.expected, list(self._present.values()))
            whole = (h.name for h in hosts if not any(device.absent for device in h.devices))
            known = [self._nodes[name].resource for name in whole]
            for host, node in describe_hosts(self._watch, known, where.briefly):
                # A node's name changes when a namesake joins.
                for name in [n for n, old in self._nodes.items() if old.resource == node.resource]:
                    if name != host.name:
                        del self._present[name], self._nodes[name]
                self._present[host.name], self._nodes[host.name] = host, node
        self.hosts = reconcile(where.expected, list(self._present.values()))
        absent = [device.id for host in self.hosts for device in host.devices if device.absent]
        return absent if self.hosts else ["a first agent"]

    @property
    def is_private(self) -> bool:
        """Whether the one host is this machine, with the submitter's own cache."""
        return self._private is not None

    def own_hosts(self) -> set[str]:
        """Return the names of the hosts that are this machine."""
        if self._watch is None or self._private:
            return set(self._present)
        return {name for name, node in self._nodes.items() if is_own(node.address)}

    def start(self) -> None:
        """Begin to start the private Ray, if one is needed, and return at once."""
        if self._watch is None and self._private is None:
            host = self._present[self._settings.name]
            with host_lock():  # Ray's start would disturb a step that has the host to itself.
                self._private = early_ray(host, self._settings) or PrivateRay(host, self._settings)
            self._stack.callback(self._private.close)
            self._stack.enter_context(driver_environment(self._private.environment))

    def connect(self) -> tuple[ClusterWatch, dict[str, RayNode]]:
        """Wait for Ray. Return each host's node, by the host's name."""
        if self._watch is None:
            self.start()
            assert self._private
            with trace.span(trace.COMMAND, "ray", "import Ray"):
                import ray  # noqa: F401  It takes a second, which Ray needs to start anyway.

            self._watch = self._stack.enter_context(connected(self._private.address(), LOOPBACK))
            self._nodes = {node.name: node for node in self._watch.nodes}
        self._used = True
        return self._watch, self._nodes

    def release(self) -> None:
        """Let the agents' caches remove what this command has used. Leases lapse if this fails."""
        if not self._used or self._private or not self._watch or self._watch.head_is_silent:
            return  # A private Ray has the submitter's own cache.
        from harness.cluster.agent import release_files

        release_files(self._watch)


@contextlib.contextmanager
def open_fleet(where: Where) -> Iterator[Fleet]:
    if ssh := gateway.get():
        yield ssh.open_fleet(where)
        return
    with contextlib.ExitStack() as stack:
        fleet = Fleet(where, stack)
        stack.callback(fleet.release)
        yield fleet
