"""Run jobs on one device through Ray, and try them again where that can help."""

from __future__ import annotations

import asyncio
import time
from collections import Counter
from collections.abc import Sequence

from agents import tasks
from agents.cache import Cache
from agents.calls import Reply
from agents.sequence import JOBS_IN_TURN, RETRIES, Group, attempt, give_up
from agents.steps import times_the_host
from agents.worker.contract import Fault, Outcome, Step, StepError, StepName
from harness import trace
from harness.cluster.agent import Agent, HostGone
from harness.run.job_run import JobRun
from harness.run.room import working_memory
from harness.run.turns import Turns
from inventory.backends import builds_by_timing
from inventory.devices import Device

FOR_MODELS = "waiting for models to be prepared"
_RETRY_PAUSE_S = 1.0
_MOST_FAILURES = 3
_CALL_S = 0.02  # A call that takes longer to start has waited for something.


class DeviceRunner:
    """Runs a device's steps in turn, and takes it out of the run if it keeps failing.

    Up to `width` steps that time nothing run side by side.
    """

    def __init__(self, device: Device, agent: Agent, cache: Cache, width: int = 1) -> None:
        self.device, self.agent, self._cache = device, agent, cache
        self.jobs = 0
        self._steps: list[str] = []
        self.out_of_service: Outcome | None = None
        self.width, self._turns = width, Turns(width)
        self._failures: set[object] = set()
        self.quiet = asyncio.Event()  # It is clear while models are prepared on the device's host.
        self.quiet.set()

    @property
    def activity(self) -> str:
        """Say what the device is doing, or what it waits for."""
        wait = self.agent.wait_of(self.device if self._steps else None)
        more = f", and {len(self._steps) - 1} more" if len(self._steps) > 1 else ""
        idle = "waiting" if self.quiet.is_set() else FOR_MODELS
        return str(wait or (self._steps[0] + more if self._steps else idle))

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
        bundles = [bundle for run in runs if run.files for bundle in run.files.bundles()]
        shared = self.width > 1 and _can_share(step)
        try:
            if not self.out_of_service:  # Files travel while another job has the device.
                rejoin_s = runs[0].job.model.spec.timeouts.rejoin_s
                await self.agent.deliver(self._cache, bundles, rejoin_s)
            if not self.quiet.is_set() and times_the_host(step.name, step.job):
                with trace.span(self.device.id, "wait", "wait for models to be prepared"):
                    await self.quiet.wait()
            outcome = await self._in_turn(runs[0], step, shared)
            if shared and self.device.kind != "cpu" and _may_be_crowded(outcome):
                runs[0].found.log.append(f"=== {step.label} failed on a shared GPU; now alone\n")
                outcome = await self._in_turn(runs[0], step, shared=False)
        except StepError as error:
            outcome = Outcome(error=error.reason, fault=error.fault)
            if isinstance(error, HostGone):
                self.out_of_service = outcome
        return outcome

    async def _in_turn(self, run: JobRun, step: Step, shared: bool) -> Outcome:
        job, files, place = run.job, run.files, run.place
        assert files and place
        spec, building = job.model.spec, step.name == StepName.BUILD
        label = f"{spec.name} {job.precision} {job.profiles[0].name}: {step.label}"
        async with self._turns.take(shared):
            if self.out_of_service:
                return self.out_of_service
            self._steps.append(label)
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
                    memory_bytes=working_memory(files.graph_bytes) if building or shared else 0,
                    share=1 / JOBS_IN_TURN if shared else 1,
                )
                return reply.value
            finally:
                self._trace(step, label, sent, reply)
                self._steps.remove(label)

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


def _can_share(step: Step) -> bool:
    """Tell whether the step times nothing, and gains from running beside others.

    On a GPU a check is mostly the CPU's work, as TensorRT-RTX compiles its kernels then.
    """
    recipe = step.job.recipe
    if step.name == StepName.BUILD:
        return not builds_by_timing(recipe.backend, recipe.backend_version)
    return step.name == StepName.CHECK and step.job.target.kind == "gpu"


def _may_be_crowded(outcome: Outcome) -> bool:
    """Tell whether others on the GPU may be the cause: lack of its memory shows in many ways."""
    unrelated = (None, Fault.UNSUPPORTED, Fault.TIMEOUT, Fault.FILES, Fault.DISK, Fault.LOST)
    return bool(outcome.case_errors) or outcome.fault not in unrelated
