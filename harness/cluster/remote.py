"""Join an existing cluster, and ask each of its hosts what it has."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from agents.version import code_version
from harness.cluster.connection import connected, driver_environment
from harness.cluster.network import is_own
from harness.cluster.preflight import REINSTALL, reach_head
from harness.cluster.settings import TOKEN_SHARE, version_named_in
from harness.errors import ClusterError
from inventory.devices import Host

if TYPE_CHECKING:
    from harness.cluster.watch import Node, Watch

log = logging.getLogger("trtfleet")


@contextlib.contextmanager
def joined(address: str) -> Iterator[Watch]:
    head = reach_head(address)
    own = [ip for ip, _ in head.nodes if is_own(ip)]
    if not own:
        raise ClusterError(
            f"Ray can submit work only from a machine of the cluster, and this is none of "
            f"{address}'s. Run the command on the head, or join first with "
            f"`trtfleet agent start --address {address}`"
        )
    with driver_environment(head.environment), connected(head.address, own[0]) as watch:
        yield watch


def describe_hosts(watch: Watch, known: Sequence[str] = ()) -> list[tuple[Host, Node]]:
    """Each host but the `known` nodes'. One that leaves or fails meanwhile is left out."""
    from agents import tasks

    described = on_nodes(watch, agent_nodes(watch, known), tasks.describe)
    return sorted(((host, node) for node, host in described.items()), key=lambda pair: pair[0].name)


def agent_nodes(watch: Watch, known: Sequence[str] = ()) -> list[Node]:
    from agents import tasks

    # A node that trtfleet started without an agent's name is a head, and offers nothing.
    nodes = {
        node.resource: node
        for node in watch.nodes
        if (node.ours or not version_named_in(node.resources)) and node.resource not in known
    }
    versions = on_nodes(watch, [n for n in nodes.values() if not n.ours], tasks.version)
    for node in nodes.values():
        theirs = version_named_in(node.resources) or versions.get(node)
        if theirs != code_version():
            raise ClusterError(
                f"{node.name} has trtfleet {theirs or 'missing'}, and this machine has "
                f"{code_version()}. {REINSTALL.replace('here', 'there')}, and restart its agent"
            )
    return list(nodes.values())


def on_nodes(watch: Watch, nodes: Sequence[Node], task: Any, *arguments: Any) -> dict[Node, Any]:
    import ray

    waiting = {
        task.options(resources={n.resource: TOKEN_SHARE}).remote(*arguments): n for n in nodes
    }
    answers = {}
    while waiting:
        ready, _ = ray.wait(list(waiting), num_returns=len(waiting), timeout=1)
        for reference in ready:
            node = waiting.pop(reference)
            try:
                answers[node] = ray.get(reference)
            except ray.exceptions.RayError as error:
                cause = getattr(error, "cause", None) or type(error).__name__
                log.warning("%s did not answer: %s", node.name, cause)
        for reference, node in list(waiting.items()):
            if watch.missing_since(node.resource) is not None:
                log.warning("%s left the cluster before it answered", waiting.pop(reference).name)
        if watch.head_is_silent:
            raise ClusterError("the head stopped answering. Check it with `trtfleet head status`")
    return answers
