"""Send files and tasks to one host of a cluster."""

from __future__ import annotations

import asyncio
import contextlib
import time
import uuid
from collections.abc import Iterator, Sequence
from typing import Any

import ray

from agents import tasks
from agents.cache import Bundle, Cache
from agents.calls import Ticket, notices
from agents.claims import OtherGpus
from agents.holders import Wait
from agents.locks import Caller, current_caller
from agents.remote_cache import Chunk
from agents.worker.contract import Fault, StepError
from harness import trace
from harness.cluster.connection import gpus_to_claim
from harness.cluster.settings import CHUNK_BYTES, TOKEN_SHARE, device_resource
from harness.cluster.waits import SLOW_S, on_host
from harness.cluster.watch import ClusterWatch, RayNode
from inventory.devices import Device

_RELEASE_S = 10

# The resources of the nodes that this process has called since it last released its files.
_called: set[str] = set()


class _StillQueued(Exception):
    """Ray has not found as many free GPUs as a step asked for."""


class Agent:
    """The submitter's handle on one host. With `same_cache`, the host reads the submitter's."""

    def __init__(self, node: RayNode, watch: ClusterWatch, cores: int, same_cache: bool) -> None:
        self.node, self._watch, self.cores = node, watch, cores
        self._has_everything = same_cache
        self._delivered: set[str] = set()
        self._link = asyncio.Lock()
        self._placed: dict[object, Any] = {}
        # The dispatcher keeps the deadline, so this caller only warns.
        self._caller = Caller(current_caller().owner)
        self._gpus = gpus_to_claim(node)
        # By ticket: the id of the call's device, if it has one, and what the call waits for.
        self._waits: dict[str, tuple[str | None, Wait]] = {}

    def wait_of(self, device: Device | None) -> Wait | None:
        """Return what keeps the device's step from running, or with None, the host's files."""
        key = device.id if device else None
        return next((wait for taken, wait in self._waits.values() if taken == key), None)

    async def call(
        self,
        task: Any,
        *arguments: Any,
        rejoin_s: float,
        device: Device | None = None,
        memory_bytes: int = 0,
        share: float = 1,
    ) -> Any:
        """Run a task on this host, with its `share` of any `device`. Faults raise StepError.

        Someone else's Ray chooses which GPUs a task gets, so it is asked for one more each time,
        until the device is among them.
        """
        gpus = 0
        if self._gpus and device and device.kind != "cpu":
            gpus = 1 if device.uuid else self._gpus
        while True:
            try:
                return await self._call(
                    task, arguments, rejoin_s, device, memory_bytes, gpus, share
                )
            except OtherGpus:
                gpus += 1
            except _StillQueued:  # The device may be free by now, although so many are not.
                gpus = 1

    async def _call(
        self,
        task: Any,
        arguments: Sequence[Any],
        rejoin_s: float,
        device: Device | None,
        memory_bytes: int,
        gpus: int,
        share: float,
    ) -> Any:
        resources = {self.node.resource: TOKEN_SHARE}
        # A node that trtfleet did not start offers no devices; there, file locks do the queueing.
        if device and device_resource(device) in self.node.resources:
            resources[device_resource(device)] = share
        self._require_present(resources, rejoin_s)
        # More than the host has means all of it: Ray would wait for a larger host.
        memory = min(memory_bytes, self.node.memory_bytes) or None
        placement = task, *resources.items(), memory, gpus
        if placement not in self._placed:  # Ray checks options at a sixth of a call's cost.
            options = {"resources": resources, "memory": memory, "num_gpus": gpus}
            self._placed[placement] = task.options(**options)
        taken = device_resource(device) if device else None
        ticket = Ticket(self._caller.owner, self.node.resource, taken, True, share < 1)
        wanted = device.uuid if device and 0 < gpus < self._gpus else None
        _called.add(self.node.resource)
        reference = self._placed[placement].remote(*arguments, ticket=ticket, gpu=wanted)
        result = asyncio.wrap_future(reference.future())
        following = asyncio.create_task(self._follow(ticket, device, bool(memory), gpus))
        try:
            while not (await asyncio.wait([result], timeout=1))[0]:
                self._require_present(resources, rejoin_s)
                if following.done():
                    following.result()
            return result.result()
        except ray.exceptions.RayTaskError as error:
            if isinstance(error.cause, OtherGpus):
                raise OtherGpus from None
            fault = Fault.DISK if isinstance(error.cause, OSError) else Fault.DEVICE
            raise StepError(f"{self.node.name} failed: {error.cause}", fault) from None
        except ray.exceptions.RayError as error:
            reason = f"the agent on {self.node.name} was lost ({type(error).__name__})"
            raise StepError(reason, Fault.LOST) from None
        finally:
            following.add_done_callback(_ignore)
            following.cancel()
            self._waits.pop(ticket.id, None)
            if not result.done():
                # Whatever the task still returns is not awaited, so it cannot become a row.
                result.add_done_callback(_ignore)
                ray.cancel(reference, force=True)

    async def _follow(self, ticket: Ticket, device: Device | None, builds: bool, gpus: int) -> None:
        """Keep `wait_of` up to date while a call is out."""
        key, sent, started = device.id if device else None, time.monotonic(), False
        while True:
            await asyncio.sleep(2)
            if not (found := await asyncio.to_thread(notices, ticket)):
                continue
            own, others = found
            started = started or bool(own)
            wait, slow = None, time.monotonic() - sent > SLOW_S
            if own and own.wait:
                wait = on_host(own.wait, self.node.name)
            elif device and not started:
                steps = [notice for notice in others if notice.device]
                same = tuple(n.holder for n in steps if n.device == ticket.device)
                # The command's own steps on the device are those that share it with this one.
                if any(holder.owner.id != ticket.owner.id for holder in same):
                    wait = Wait(device.id, same)
                elif gpus and not steps:
                    wait = Wait(f"{device.id}, until the Ray cluster's other jobs free enough GPUs")
                elif slow:
                    what = "GPUs" if gpus else "memory for a build" if builds else "a Ray worker"
                    holders = tuple(n.holder for n in steps if gpus or builds)
                    wait = Wait(f"{what} on {self.node.name}", holders)
            self._waits.pop(ticket.id, None)
            if wait:
                self._waits[ticket.id] = key, wait
                if wait.holders or own or slow:
                    self._caller.waiting(wait)
            if gpus > 1 and slow and not started and device and device.uuid:
                raise _StillQueued

    def _require_present(self, resources: dict[str, float], rejoin_s: float) -> None:
        since = min(filter(None, map(self._watch.missing_since, resources)), default=None)
        if since is not None and time.monotonic() - since > rejoin_s:
            raise HostGone(
                f"{self.node.name} left the cluster, and was not back within {rejoin_s:g} s",
                Fault.LOST,
            )

    async def warm_up(self, workers: int) -> None:
        """Start Ray's workers now: each takes a second of CPU, which would disturb early passes."""
        meeting = f"meeting-{uuid.uuid4().hex}"
        calls = (self.call(tasks.gather, meeting, workers, rejoin_s=0) for _ in range(workers))
        with trace.span(trace.RAY, "ray", f"start the workers of {self.node.name}"):
            await asyncio.gather(*calls, return_exceptions=True)  # Jobs will meet any fault again.

    async def deliver(self, cache: Cache, bundles: Sequence[Bundle], rejoin_s: float) -> None:
        """Make sure that the host holds these bundles, intact. Each travels at most once."""
        if self._has_everything or self._delivered.issuperset(bundle.digest for bundle in bundles):
            return
        async with self._link:
            unsure = {b.digest: b for b in bundles if b.digest not in self._delivered}
            if not unsure:
                return
            track = f"{self.node.name}: files"
            with trace.span(track, "transfer", "verify the cached files"):
                missing = await self.call(tasks.missing, list(unsure.values()), rejoin_s=rejoin_s)
            for digest in missing:
                with trace.span(track, "transfer", f"send {', '.join(unsure[digest].files)[:80]}"):
                    await self._send(cache, unsure[digest], rejoin_s)
            self._delivered.update(unsure)

    def doubt_files(self) -> None:
        self._has_everything = False
        self._delivered.clear()

    async def _send(self, cache: Cache, bundle: Bundle, rejoin_s: float) -> None:
        transfer = uuid.uuid4().hex
        last = None
        for chunk in _chunks(cache, bundle):
            if last:
                await self.call(tasks.write_chunk, transfer, *last, rejoin_s=rejoin_s)
            last = chunk
        arrived = await self.call(tasks.finish_transfer, transfer, last, rejoin_s=rejoin_s)
        if arrived != bundle.digest:
            raise StepError(f"a file was damaged on its way to {self.node.name}", Fault.FILES)


def release_files(watch: ClusterWatch) -> None:
    """End this command's leases on the agents that it has called, and that are still there."""
    owner, present = current_caller().owner, {node.resource for node in watch.nodes}
    calls = [
        tasks.release.options(resources={node: TOKEN_SHARE}).remote(ticket=Ticket(owner, node))
        for node in _called & present
    ]
    _called.clear()
    with contextlib.suppress(ray.exceptions.RayError):
        ray.get(calls, timeout=_RELEASE_S)


def _ignore(late: asyncio.Future[Any]) -> None:
    if not late.cancelled():
        late.exception()


def _chunks(cache: Cache, bundle: Bundle) -> Iterator[Chunk]:
    for name in bundle.files:
        try:
            file = (cache.path(bundle) / name).open("rb")
        except FileNotFoundError:
            raise StepError(f"{name} has gone from the submitter's cache", Fault.FILES) from None
        with file:
            offset = 0
            while (content := file.read(CHUNK_BYTES)) or not offset:
                yield name, offset, content
                offset += CHUNK_BYTES


class HostGone(StepError):
    """The host left and did not come back in time, so trying again is of no use."""
