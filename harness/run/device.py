"""Run jobs on one device through Ray, and try them again where that can help."""

from __future__ import annotations

import asyncio
import time
from collections import Counter
from collections.abc import Sequence

from agents import tasks
from agents.cache import Cache
from agents.calls import Reply
from agents.sequence import RETRIES, Group, Step, attempt, give_up
from agents.worker.contract import Fault, Outcome, StepError, StepName
from harness import trace
from harness.cluster.agent import Agent, HostGone
from harness.run.job_run import JobRun
from inventory.devices import Device

_RETRY_PAUSE_S = 1.0
_MOST_FAILURES = 3
_CALL_S = 0.02  # A call that takes longer to start has waited for something.


class DeviceRunner:
    """Gives a device to one step at a time, and takes it out of the run if it keeps failing."""

    def __init__(self, device: Device, agent: Agent, cache: Cache) -> None:
        self.device, self.agent, self._cache = device, agent, cache
        self.jobs = 0
        self._step: str | None = None
        self.out_of_service: Outcome | None = None
        # First come, first served: the device's jobs take turns, so that drift hits all alike.
        self._turn = asyncio.Lock()
        self._failures: set[object] = set()

    @property
    def activity(self) -> str:
        """Say what the device is doing, or what it waits for."""
        wait = self.agent.wait_of(self.device if self._step else None)
        return str(wait or self._step or "waiting")

    async def measure(self, runs: Sequence[JobRun]) -> None:
        """Run jobs that are timed together, until each case has its passes or its verdict."""
        group, tried = [(run.worker_job(), run.found) for run in runs], Counter[Fault]()
        while failure := await self._attempt(runs, group):
            fault = failure.fault or Fault.MODEL
            tried[fault] += 1
            if self.out_of_service or tried[fault] > RETRIES.get(fault, 0):
                give_up(group, failure)
                break
            # A damaged file can be the cause of any of these, so all are hashed again.
            self.agent.doubt_files()
            runs[0].found.log.append(f"=== trying again after: {failure.error}\n")
            await asyncio.sleep(_RETRY_PAUSE_S)
        self._count_failure(runs[0].job.model.spec.name, failure)

    async def _attempt(self, runs: Sequence[JobRun], group: Group) -> Outcome | None:
        steps = attempt(group)
        try:
            step = next(steps)
            while True:
                step = steps.send(await self._run_step(runs, step))
        except StopIteration as ended:
            return ended.value

    async def _run_step(self, runs: Sequence[JobRun], step: Step) -> Outcome:
        job, files, place = runs[0].job, runs[0].files, runs[0].place
        assert files and place
        spec, building = job.model.spec, step.name == StepName.BUILD
        bundles = [bundle for run in runs if run.files for bundle in run.files.bundles()]
        try:
            if not self.out_of_service:  # Files travel while another job has the device.
                await self.agent.deliver(self._cache, bundles, spec.timeouts.rejoin_s)
            async with self._turn:
                if self.out_of_service:
                    return self.out_of_service
                self._step = f"{spec.name} {job.precision} {job.profiles[0].name}: {step.label}"
                sent, reply = time.monotonic(), None
                try:
                    reply = await self.agent.call(
                        tasks.run_step,
                        step.name,
                        step.job,
                        place.runtime.python,
                        spec.timeouts.build_s if building else spec.timeouts.step_s,
                        rejoin_s=spec.timeouts.rejoin_s,
                        device=self.device,
                        memory_bytes=_build_memory(files.graph_bytes) if building else 0,
                    )
                    return reply.value
                finally:
                    self._trace(step, self._step, sent, reply)
                    self._step = None
        except StepError as error:
            outcome = Outcome(error=error.reason, fault=error.fault)
            if isinstance(error, HostGone):
                self.out_of_service = outcome
            return outcome

    def _trace(self, step: Step, label: str, sent: float, reply: Reply | None) -> None:
        """Record the step, and apart from it the time that it was queued or locked out."""
        track, now = self.device.id, time.monotonic()
        began = max(sent, now - reply.began) if reply else sent
        if began - sent > _CALL_S:
            trace.add(track, "wait", "wait for Ray", sent, began)
        trace.add(track, step.name, label, began, now)
        for what, since, until in reply.waits if reply else ():
            trace.add(track, "wait", f"wait for {what}", now - since, now - until)

    def _count_failure(self, model: str, failure: Outcome | None) -> None:
        """Count failures in a row. One model that crashes in many jobs counts once."""
        if failure is None:
            self._failures.clear()
            return
        if failure.fault in (Fault.CRASH, Fault.TIMEOUT):
            self._failures.add(model)
        elif failure.fault in RETRIES:
            self._failures.add(object())
        if len(self._failures) >= _MOST_FAILURES and not self.out_of_service:
            reason = (
                f"{self.device.id} was taken out of the run after {_MOST_FAILURES} failures in a "
                f"row; the last: {failure.error}"
            )
            self.out_of_service = Outcome(error=reason, fault=Fault.DEVICE)


def _build_memory(model_bytes: int) -> int:
    """Estimate a build's memory: a builder holds the graph, the network and the engine at once."""
    return 2 * 2**30 + 4 * model_bytes
