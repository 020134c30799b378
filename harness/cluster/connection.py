"""Join a Ray cluster as its driver, and ask its hosts what they have."""

from __future__ import annotations

import atexit
import contextlib
import logging
import os
import signal
import sys
import threading
import time
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from agents.holders import Wait
from agents.host import code_version
from agents.locks import current_caller
from harness import trace
from harness.cluster.early import head_at
from harness.cluster.listening import confine_self
from harness.cluster.network import is_own
from harness.cluster.preflight import REINSTALL
from harness.cluster.settings import QUIET, TOKEN_SHARE, version_named_in
from harness.cluster.waits import SLOW_S, on_host
from harness.errors import ClusterError
from inventory import NAMESAKE
from inventory.devices import Host

if TYPE_CHECKING:
    from harness.cluster.watch import ClusterWatch, RayNode
log = logging.getLogger("trtfleet")


@contextlib.contextmanager
def driver_environment(extra: Mapping[str, str]) -> Iterator[None]:
    """Ray reads some settings as it is imported, so import it within this."""
    # By default Ray ends the whole process once its head has been away for a minute.
    wanted = {**QUIET, **extra, "RAY_gcs_rpc_server_reconnect_timeout_s": str(7 * 86400)}
    before = {name: os.environ.get(name) for name in wanted}
    os.environ.update(wanted)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


@contextlib.contextmanager
def connected(address: str, node_address: str) -> Iterator[ClusterWatch]:
    with _news_as_warnings(), _as_driver(address, node_address) as watch:
        yield watch


@contextlib.contextmanager
def _as_driver(address: str, node_address: str) -> Iterator[ClusterWatch]:
    import ray
    from ray._raylet import AuthenticationTokenLoader, Config

    from harness.cluster.watch import ClusterWatch

    if ray.is_initialized():
        raise ClusterError("this process is a Ray driver already. Call ray.shutdown() first")
    on_terminate, on_exception = signal.getsignal(signal.SIGTERM), sys.excepthook
    # Else Ray puts the working folder and the script's on its workers' path, before our packages.
    job, began = ray.job_config.JobConfig(), time.monotonic()
    job._runtime_env_has_working_dir = lambda: True
    try:
        # Ray keeps the mode and the token of the last cluster that this process joined.
        Config.initialize("")
        AuthenticationTokenLoader.instance().reset_cache()
        ray.init(
            address,
            job_config=job,
            log_to_driver=False,
            logging_level=logging.ERROR,
            _node_ip_address=node_address,
        )
    except Exception as error:  # Ray raises anything from ConnectionError to AssertionError.
        raise ClusterError(f"cannot join Ray at {address}: {error}") from None
    finally:
        sys.excepthook = on_exception
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_terminate)
    confine_self(node_address)
    watch = ClusterWatch()
    trace.add(trace.RAY, "ray", "join Ray", began)
    try:
        yield watch
    finally:
        if watch.close():
            with trace.span(trace.RAY, "ray", "leave Ray"):
                ray.shutdown()
        else:
            atexit.unregister(ray.shutdown)  # With no head, it would wait for one.


@contextlib.contextmanager
def _news_as_warnings() -> Iterator[None]:
    """Ray tells of a lost node on standard output, where it would spoil our JSON."""
    from ray._private import worker

    def warn(data: Any, ignore_prefix: bool) -> None:
        for line in data["lines"]:
            log.warning("Ray: %s", " ".join(line.split()))

    printing, worker.print_to_stdstream = worker.print_to_stdstream, warn
    try:
        yield
    finally:
        worker.print_to_stdstream = printing


@contextlib.contextmanager
def joined(address: str) -> Iterator[ClusterWatch]:
    head = head_at(address)
    own = [ip for ip, _ in head.nodes if is_own(ip)]
    if not own:
        raise ClusterError(
            f"Ray can submit work only from a machine of the cluster, and this is none of "
            f"{address}'s. Run the command on the head, or join first with "
            f"`trtfleet agent start --address {address}`"
        )
    with driver_environment(head.environment), connected(head.address, own[0]) as watch:
        yield watch


def describe_hosts(
    watch: ClusterWatch, known: Sequence[str] = (), briefly: bool = False
) -> list[tuple[Host, RayNode]]:
    """Describe each host that is not `known`. One that leaves or fails meanwhile is left out."""
    from agents import tasks

    described = on_nodes(watch, agent_nodes(watch, known), tasks.describe, briefly)
    named = ((_called_as(node, host), node) for node, host in described.items())
    return sorted(named, key=lambda pair: pair[0].name)


def _called_as(node: RayNode, host: Host) -> Host:
    if node.ours or NAMESAKE not in node.name:
        return host
    devices = tuple(replace(device, host=node.name) for device in host.devices)
    return replace(host, name=node.name, devices=devices)


def _named_apart(nodes: Collection[RayNode]) -> list[RayNode]:
    """Add its address to the name of a node of someone else's Ray, if another has that name."""
    counts = Counter(node.name.lower() for node in nodes)
    return [
        replace(node, name=f"{node.name}{NAMESAKE}{node.resource.removeprefix('node:')}")
        if counts[node.name.lower()] > 1 and not node.ours
        else node
        for node in nodes
    ]


def agent_nodes(watch: ClusterWatch, known: Sequence[str] = ()) -> list[RayNode]:
    from agents import tasks

    # A node that trtfleet started without an agent's name is a head, and offers nothing.
    offering = {n.resource: n for n in watch.nodes if n.ours or not version_named_in(n.resources)}
    nodes = [node for node in _named_apart(offering.values()) if node.resource not in known]
    versions = on_nodes(watch, [node for node in nodes if not node.ours], tasks.version)
    for node in nodes:
        theirs = version_named_in(node.resources) or versions.get(node)
        if theirs != code_version():
            raise ClusterError(
                f"{node.name} has trtfleet {theirs or 'missing'}, and this machine has "
                f"{code_version()}. {REINSTALL.replace('here', 'there')}, and restart its agent"
            )
    return nodes


def gpus_to_claim(node: RayNode) -> int:
    """Count the GPUs that Ray hands out on a node of someone else's cluster."""
    from harness.cluster.watch import all_nodes

    if node.ours or "GPU" not in node.resources:
        return 0
    alike = (n["Resources"] for n in all_nodes() if n["Alive"] and node.resource in n["Resources"])
    return max((int(resources.get("GPU", 0)) for resources in alike), default=0)


def on_nodes(
    watch: ClusterWatch, nodes: Sequence[RayNode], task: Any, *arguments: Any, gpus: int = 0
) -> dict[RayNode, Any]:
    """Run a task on each node, with that many of Ray's GPUs, and return the answers."""
    import ray

    from agents import tasks
    from agents.calls import Ticket, notices

    caller = current_caller()
    tickets = {n: Ticket(caller.owner, n.resource, "GPU" if gpus else None) for n in nodes}
    waiting = {
        task.options(resources={n.resource: TOKEN_SHARE}, num_gpus=gpus).remote(
            *arguments, **({} if task is tasks.version else {"ticket": tickets[n]})
        ): n
        for n in nodes
    }
    started = time.monotonic()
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
        for node in waiting.values():
            if not (found := notices(tickets[node])):
                break
            notice = found[0]
            if notice and notice.wait:
                caller.waiting(on_host(notice.wait, node.name))
            elif time.monotonic() - started > SLOW_S:
                queued = gpus and not notice
                caller.waiting(Wait(f"Ray's GPUs on {node.name}" if queued else node.name))
    return answers
