"""Keep every device busy until every job has its rows."""

from __future__ import annotations

import asyncio
import bisect
import contextlib
import contextvars
import math
import time
from collections import Counter, deque
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from agents.cache import Cache
from agents.sequence import JOBS_IN_TURN, Findings
from agents.worker.contract import Fault
from harness.cluster.agent import Agent
from harness.cluster.settings import device_resource
from harness.cluster.watch import ClusterWatch
from harness.errors import HeadLost, RunEnded
from harness.planning.jobs import PlannedJob, timed_together
from harness.run.device import FOR_MODELS, DeviceRunner
from harness.run.files import JobFiles
from harness.run.job_run import JobRun, Record, to_try_alone
from harness.run.preparation import Preparation
from harness.run.progress import DeviceProgress, Progress
from harness.run.room import steps_at_once
from harness.run.time_left import QueueClock
from inventory.backends import backend_of

_TICK_S = 0.5
_ARRIVAL_S = 0.05
_WARM_UP_S = 40

# The ids of devices that are alike, so that any one of them may take a job.
Peers = tuple[str, ...]


class Dispatcher:
    """Queues the jobs, hands them to their devices, and passes finished ones to `record`.

    The jobs of `work` have their files. Those that are `coming` are queued as they get theirs.
    """

    def __init__(
        self,
        work: Mapping[PlannedJob, JobFiles],
        agents: Mapping[str, Agent],
        cache: Cache,
        record: Record,
        progress: Progress,
        coming: Preparation | None = None,
    ) -> None:
        self._record, self._progress, self._coming = record, progress, coming
        self._awaited = coming.awaited if coming else {}
        sizes = {job: files.graph_bytes for job, files in work.items()} | self._awaited
        devices = {place.device.id: place.device for job in sizes for place in job.places}
        on_host = Counter(device.host for device in devices.values())
        jobs_of = Counter(place.device.id for job in sizes for place in job.places)
        self._runners: dict[str, DeviceRunner] = {}
        for i, device in devices.items():
            agent, count = agents[device.host], on_host[device.host]
            alone = device.shares_module or not agent.node.ours
            width = 1 if alone else min(jobs_of[i], steps_at_once(agent.cores, count))
            self._runners[i] = DeviceRunner(device, agent, cache, width)
        # Of jobs that are timed together only the first is queued. Its device runs all their steps.
        self._companions: dict[PlannedJob, list[JobRun]] = {}
        self._costs = {
            first: _cost(first, sizes[first]) * (1 + len(rest))
            for first, *rest in timed_together(sizes)
        }
        # A queue for each set of devices that share work, longest job first.
        self._queues: dict[Peers, deque[JobRun]] = {_peers(job): deque() for job in self._costs}
        self._enqueue(work)
        # The tasks that serve the devices, and with None, the one that takes in the coming jobs.
        self._serving: dict[asyncio.Task[None], DeviceRunner | None] = {}
        self._active: dict[int, JobRun] = {}
        self._finished: list[JobRun] = []
        self._done = Counter[str]()
        self._lost_a_job = False
        self._clocks = {
            peers: QueueClock({j: cost for j, cost in self._costs.items() if _peers(j) == peers})
            for peers in self._queues
        }

    async def run(self, watch: ClusterWatch, deadline: float | None) -> None:
        """Run every job. Raise RunEnded at the deadline, or when the head is gone."""
        sharing = Counter[Agent]()
        # Elsewhere, the workers for steps that share a device can start when they are needed.
        timing_a_cpu = {r.agent for r in self._runners.values() if r.device.kind == "cpu"}
        for runner in {device_resource(r.device): r for r in self._runners.values()}.values():
            sharing[runner.agent] += runner.width if runner.agent in timing_a_cpu else 1
        # One more than there are steps at once, for the files.
        warming = [a.warm_up(n + 1) for a, n in sharing.items() if n > 1]
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*warming), _WARM_UP_S)
        self._progress.announce("Measuring")
        counted, serving = time.monotonic(), self._serving
        # Rows are written in batches and off this thread, so that no device waits for the disk.
        writer = ThreadPoolExecutor(1)
        try:
            if self._coming:
                serving[asyncio.create_task(self._take_in(self._coming))] = None
            while serving or any(self._queues.values()):
                if not serving:
                    self._start_serving()
                finished, _ = await asyncio.wait(
                    serving, timeout=_TICK_S, return_when=asyncio.FIRST_EXCEPTION
                )
                for task in finished:
                    del serving[task]
                    task.result()
                if self._finished:
                    batch, self._finished = self._finished, []
                    writing = writer.submit(contextvars.copy_context().run, self._record, batch)
                    await asyncio.shield(asyncio.wrap_future(writing))
                before, counted = counted, time.monotonic()
                self._report(counted - before)
                if watch.head_is_silent:
                    raise HeadLost
                if serving and deadline is not None and time.monotonic() > deadline:
                    raise RunEnded("the deadline passed")
            # Jobs can run out of retries before the head is missed.
            while self._lost_a_job and not watch.answered_since(counted):
                if watch.head_is_silent:
                    raise HeadLost
                await asyncio.sleep(_TICK_S)
        finally:
            for task in serving:
                task.cancel()
            await asyncio.gather(*serving, return_exceptions=True)
            writer.shutdown()
            self._record(self._finished)

    def _enqueue(self, work: Mapping[PlannedJob, JobFiles]) -> None:
        def order(run: JobRun) -> float:
            return -self._costs.get(run.job, math.inf)

        for first, *rest in timed_together(work):
            self._companions[first] = [JobRun(job, work[job], job.places[0]) for job in rest]
            bisect.insort(self._queues[_peers(first)], JobRun(first, work[first]), key=order)

    async def _take_in(self, coming: Preparation) -> None:
        """Queue each job as it gets its files. At the end, start what was held."""
        beside = [runner for runner in self._runners.values() if coming.is_beside(runner.device)]
        for runner in beside:
            runner.quiet.clear()
        self._start_serving()
        while coming.awaited or not coming.ended:
            await asyncio.sleep(_ARRIVAL_S)
            ready, failed = coming.take()
            self._finished += failed
            for run in (run for run in failed if run.job in self._costs):
                self._clocks[_peers(run.job)].finish(run.job, measured=False)
            if ready:
                self._enqueue(ready)
                self._start_serving()
        for runner in beside:
            runner.quiet.set()
        self._start_serving()

    def _start_serving(self) -> None:
        """Bring each device that may work up to its number of jobs in turn."""
        busy = Counter(runner for task, runner in self._serving.items() if not task.done())
        free = [runner for runner in self._runners.values() if not self._is_held(runner)]
        # Device by device within each round, so that like devices split a short queue evenly.
        for turn in range(JOBS_IN_TURN):
            for runner in (runner for runner in free if busy[runner] <= turn):
                self._serving[asyncio.create_task(self._serve(runner))] = runner

    def _is_held(self, runner: DeviceRunner) -> bool:
        return bool(self._coming and self._coming.holds_back(runner.device))

    async def _serve(self, runner: DeviceRunner) -> None:
        queues = {ids: queue for ids, queue in self._queues.items() if runner.device.id in ids}
        while True:
            open_to_it = [
                ids for ids, queue in queues.items() if queue and self._may_take(runner, ids)
            ]
            if not open_to_it:
                return
            peers = max(open_to_it, key=lambda ids: self._costs.get(queues[ids][0].job, math.inf))
            # The last shared jobs are left for whichever like device runs out of work first.
            if runner.jobs and len(peers) > 1 and len(queues[peers]) < len(peers) * runner.jobs:
                return
            run = queues[peers].popleft()
            job = run.job
            run.place = next(p for p in job.places if p.device.id == runner.device.id)
            self._active[id(run)] = run
            runner.jobs += 1
            companions = self._companions.get(job, [])
            await runner.measure([run, *companions])
            self._finished += companions
            runner.jobs -= 1
            self._finish(run, runner, peers)
            del self._active[id(run)]

    def _may_take(self, runner: DeviceRunner, peers: Peers) -> bool:
        """A broken device leaves shared work to the others, and fails it only if none is left."""
        return not runner.out_of_service or all(self._runners[i].out_of_service for i in peers)

    def _finish(self, run: JobRun, runner: DeviceRunner, peers: Peers) -> None:
        """Pass a job on to be recorded, or queue again what another device or profile may mend."""
        job = run.job
        lost = all(v.fault in (Fault.LOST, Fault.DEVICE) for v in run.found.verdicts.values())
        if run.found.verdicts and lost and not self._may_take(runner, peers):
            self._queues[peers].appendleft(
                JobRun(job, run.files, found=Findings(notes=run.found.notes))
            )
            return
        alone = to_try_alone(run)
        self._queues[peers].extendleft(alone)
        retried = {retry.job.measurements[0].series for retry in alone}
        kept = tuple(m for m in job.measurements if m.series not in retried)
        run.job = replace(job, measurements=kept)
        if kept:
            self._finished.append(run)
        self._done[runner.device.id] += len(kept)
        self._clocks[peers].finish(job, measured=not run.found.verdicts)
        self._lost_a_job |= any(v.fault == Fault.LOST for v in run.found.verdicts.values())

    def _report(self, elapsed: float) -> None:
        """Tell the progress. `elapsed` is the time since the last report."""
        waiting = Counter[str]()
        unprepared = Counter[Peers]()
        for job in filter(self._costs.__contains__, self._awaited):
            unprepared[_peers(job)] += len(job.measurements)
        for peers, queue in self._queues.items():
            count = unprepared[peers] + sum(len(run.job.measurements) for run in queue)
            waiting.update(dict.fromkeys(peers, math.ceil(count / len(peers))))
        for run in self._active.values():
            assert run.place
            waiting[run.place.device.id] += len(run.job.measurements)
            # A device's jobs take turns.
            share = elapsed / self._runners[run.place.device.id].jobs
            self._clocks[_peers(run.job)].spend(run.job, share)
        left: dict[str, float | None] = dict.fromkeys(self._runners, 0.0)
        for peers, clock in self._clocks.items():
            seconds = clock.seconds_left()
            for i in filter(waiting.get, peers):
                sharing, own = sum(map(bool, map(waiting.get, peers))), left[i]
                left[i] = None if own is None or seconds is None else own + seconds / sharing
        devices = [
            DeviceProgress(
                i,
                self._done[i],
                self._done[i] + waiting[i],
                self._activity(runner, waiting[i]),
                left[i],
            )
            for i, runner in self._runners.items()
        ]
        # While one device's time is unknown, so is the run's.
        known = [seconds for seconds in left.values() if seconds is not None]
        self._progress.update(devices, max(known) if len(known) == len(left) else None)

    def _activity(self, runner: DeviceRunner, waiting: int) -> str:
        if runner.out_of_service:
            return "out of the run"
        if waiting and self._awaited and not runner.jobs:
            return FOR_MODELS
        return runner.activity if waiting else "done"


def _peers(job: PlannedJob) -> Peers:
    return tuple(place.device.id for place in job.places)


def _cost(job: PlannedJob, model_bytes: int) -> float:
    """Guess a job's seconds. Only the order of the guesses, and their ratios, matter."""
    spec, megabytes, shapes = job.model.spec, model_bytes / 1e6, len(job.measurements)
    budget, pace, start = spec.timing.budget(), spec.paced.pace(), 1 + megabytes / 200
    builds_engines = backend_of(job.places[0].backend).builds_engines
    building = (1 + megabytes / 20) * len(job.profiles) if builds_engines else 0
    timing = ((budget.passes or 4) + 1) * (start + shapes * budget.most_s / 2)
    extra = job.metered * budget.energy_s + (budget.min_passes * pace.duration_s if pace else 0)
    return job.builds * (building + timing) + shapes * extra
