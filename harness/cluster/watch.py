"""Track who is in the cluster, since Ray would hold a task for a missing host forever."""

from __future__ import annotations

import contextlib
import threading
import time
from dataclasses import dataclass
from typing import Any

from ray._private.worker import global_worker
from ray.exceptions import AuthenticationError

from harness.cluster.joining import has_joined
from harness.cluster.settings import agent_resource, host_named_in, host_resource

_INTERVAL_S = 1.0
_HEAD_SILENCE_S = 20.0


@dataclass(frozen=True)
class RayNode:
    """A live Ray node. `resource` places a task on it, also after it has left and rejoined."""

    name: str
    resource: str
    resources: frozenset[str]
    memory_bytes: int
    ours: bool
    address: str = ""


def all_nodes() -> list[dict[str, Any]]:
    """Answer as `ray.nodes` does, which ends the whole process in C++ if the head has restarted."""
    return [
        {
            "Alive": node.state == node.ALIVE,
            "Resources": dict(node.resources_total),
            "NodeManagerAddress": node.node_manager_address,
            "NodeManagerHostname": node.node_manager_hostname,
        }
        for node in global_worker.gcs_client.get_all_node_info(timeout=_HEAD_SILENCE_S).values()
    ]


def _live_nodes() -> list[RayNode]:
    nodes = []
    for node in all_nodes():
        if node["Alive"] and has_joined(node["Resources"]):
            resources, address = node["Resources"], node["NodeManagerAddress"]
            name = host_named_in(resources)
            resource = agent_resource(resources) or (
                host_resource(name) if name else f"node:{address}"
            )
            label, memory = name or node["NodeManagerHostname"], int(resources.get("memory", 0))
            nodes.append(
                RayNode(label, resource, frozenset(resources), memory, bool(name), address)
            )
    return nodes


class ClusterWatch:
    """The cluster's members. It asks from a thread, because the question blocks without a head."""

    def __init__(self) -> None:
        self._seen: dict[str, float] = {}
        self._replaced = False
        self._ask()
        self._started = self._answered
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._poll, daemon=True)
        self._thread.start()

    def missing_since(self, resource: str) -> float | None:
        answered, seen = self._answered, self._seen.get(resource, self._started)
        return seen if seen < answered else None

    def answered_since(self, moment: float) -> bool:
        return self._answered > moment

    @property
    def head_is_silent(self) -> bool:
        return self._replaced or time.monotonic() - self._answered > _HEAD_SILENCE_S

    def close(self) -> bool:
        """Return whether the head was still answering."""
        self._stop.set()
        self._thread.join(0 if self.head_is_silent else 3)
        return not self._thread.is_alive() and not self.head_is_silent

    def _ask(self) -> None:
        self.nodes, now = _live_nodes(), time.monotonic()
        self._seen.update({resource: now for node in self.nodes for resource in node.resources})
        self._answered = now

    def _poll(self) -> None:
        while not self._stop.wait(_INTERVAL_S):
            with contextlib.suppress(Exception):  # No answer is what `head_is_silent` reports.
                try:
                    self._ask()
                except AuthenticationError:  # A new head refuses the drivers of the last one.
                    self._replaced = True
