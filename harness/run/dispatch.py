"""Keep every device busy until every job has its rows."""

from __future__ import annotations

import asyncio
import contextlib
import math
import textwrap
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
from harness.cluster.watch import Watch
from harness.errors import RunEnded
from harness.plan.jobs import PlannedJob, teams
from harness.run.evidence import Evidence, Record
from harness.run.measure import measure, shapes_to_try_alone
from harness.run.prepare import JobFiles
from harness.run.progress import DeviceProgress, Progress
from harness.run.station import Station

_TICK_S = 0.5
_WARM_UP_S = 40

Group = tuple[str, ...]


class Dispatcher:
    def __init__(
        self,
        work: Mapping[PlannedJob, JobFiles],
        agents: Mapping[str, Agent],
        cache: Cache,
        record: Record,
        progress: Progress,
    ) -> None:
        self._record, self._progress = record, progress
        devices = {place.device.id: place.device for job in work for place in job.places}
        self._stations = {
            i: Station(device, agents[device.host], cache) for i, device in devices.items()
        }
        # A team goes by its first job, whose device runs the steps of all.
        self._mates = {
            leader: [Evidence(j, work[j], j.places[0]) for j in rest]
            for leader, *rest in teams(work)
        }
        self._costs = {
            job: _cost(job, work[job]) * (1 + len(mates)) for job, mates in self._mates.items()
        }
        # A queue for each set of devices that share work, longest job first.
        self._queues: dict[Group, deque[Evidence]] = {}
        for job in sorted(self._costs, key=self._costs.__getitem__, reverse=True):
            self._queues.setdefault(_group(job), deque()).append(Evidence(job, work[job]))
        self._active: dict[int, Evidence] = {}
        self._finished: list[Evidence] = []
        self._done = Counter[str]()
        self._cost_left = dict.fromkeys(self._queues, 0.0)
        for job, cost in self._costs.items():
            self._cost_left[_group(job)] += cost
        self._cost_total = dict(self._cost_left)

    async def run(self, watch: Watch, deadline: float | None) -> None:
        """Raises RunEnded at the deadline, or when the head is gone."""
        apart = {device_resource(each.device): each.agent for each in self._stations.values()}
        sharing = Counter(apart.values())
        # One more than there are devices, for the files.
        warming = [a.warm_up(n + 1) for a, n in sharing.items() if n > 1]
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*warming), _WARM_UP_S)
        self._progress.announce("Measuring")
        started, serving = time.monotonic(), set[asyncio.Task[None]]()
        # Rows are written in batches and off this thread, so that no device waits for the disk.
        writer = ThreadPoolExecutor(1)
        try:
            while serving or any(self._queues.values()):
                serving = serving or self._start_serving()
                finished, serving = await asyncio.wait(
                    serving, timeout=_TICK_S, return_when=asyncio.FIRST_EXCEPTION
                )
                for task in finished:
                    task.result()
                if self._finished:
                    batch, self._finished = self._finished, []
                    await asyncio.shield(asyncio.wrap_future(writer.submit(self._record, batch)))
                self._report(time.monotonic() - started)
                if watch.head_is_silent:
                    raise RunEnded("the head stopped answering")
                if serving and deadline is not None and time.monotonic() > deadline:
                    raise RunEnded("the deadline passed")
        finally:
            for task in serving:
                task.cancel()
            await asyncio.gather(*serving, return_exceptions=True)
            writer.shutdown()
            self._record(self._finished)

    def _start_serving(self) -> set[asyncio.Task[None]]:
        # Device by device within each round, so that like devices split a short queue evenly.
        rounds = [station for _ in range(JOBS_IN_TURN) for station in self._stations.values()]
        return {asyncio.create_task(self._serve(station)) for station in rounds}

    async def _serve(self, station: Station) -> None:
        queues = {g: queue for g, queue in self._queues.items() if station.device.id in g}
        while True:
            groups = [g for g, queue in queues.items() if queue and self._may_take(station, g)]
            if not groups:
                return
            group = max(groups, key=lambda g: self._costs.get(queues[g][0].job, math.inf))
            # The last shared jobs are left for whichever like device runs out of work first.
            if station.jobs and len(group) > 1 and len(queues[group]) < len(group) * station.jobs:
                return
            evidence = queues[group].popleft()
            job = evidence.job
            evidence.place = next(p for p in job.places if p.device.id == station.device.id)
            self._active[id(evidence)] = evidence
            station.jobs += 1
            mates = self._mates.get(job, [])
            await measure([evidence, *mates], station)
            self._finished += mates
            station.jobs -= 1
            self._finish(evidence, station, group)
            del self._active[id(evidence)]

    def _may_take(self, station: Station, group: Group) -> bool:
        """A broken device leaves shared work to the others, and fails it only if none is left."""
        return not station.out_of_service or all(self._stations[i].out_of_service for i in group)

    def _finish(self, evidence: Evidence, station: Station, group: Group) -> None:
        job = evidence.job
        lost = all(v.fault in (Fault.LOST, Fault.DEVICE) for v in evidence.found.verdicts.values())
        if evidence.found.verdicts and lost and not self._may_take(station, group):
            self._queues[group].appendleft(
                Evidence(job, evidence.files, found=Findings(notes=evidence.found.notes))
            )
            return
        alone = shapes_to_try_alone(evidence)
        for retry in alone:
            reason = evidence.found.verdicts[retry.measurements[0].series].reason
            brief = textwrap.shorten(reason, 300, placeholder=" ...")
            note = f"tried alone, because the auto range failed: {brief}"
            self._queues[group].appendleft(
                Evidence(retry, evidence.files, found=Findings(notes=[note]))
            )
        retried = {retry.measurements[0].series for retry in alone}
        kept = tuple(each for each in job.measurements if each.series not in retried)
        evidence.job = replace(job, measurements=kept)
        if kept:
            self._finished.append(evidence)
        self._done[station.device.id] += len(kept)
        self._cost_left[group] -= self._costs.get(job, 0)

    def _report(self, elapsed: float) -> None:
        waiting = Counter[str]()
        for group, queue in self._queues.items():
            count = sum(len(each.job.measurements) for each in queue)
            waiting.update(dict.fromkeys(group, math.ceil(count / len(group))))
        for evidence in self._active.values():
            assert evidence.place
            waiting[evidence.place.device.id] += len(evidence.job.measurements)
        devices = [
            DeviceProgress(
                i, self._done[i], self._done[i] + waiting[i], _activity(station, waiting[i])
            )
            for i, station in self._stations.items()
        ]
        # Each queue's own pace so far, applied to what it has left.
        paces = [
            elapsed * left / (self._cost_total[group] - left)
            if left < self._cost_total[group]
            else None
            for group, left in self._cost_left.items()
        ]
        known = [pace for pace in paces if pace is not None]
        self._progress.update(devices, max(known) if known else None)


def _group(job: PlannedJob) -> Group:
    return tuple(place.device.id for place in job.places)


def _activity(station: Station, waiting: int) -> str:
    return "out of the run" if station.out_of_service else station.activity if waiting else "done"


def _cost(job: PlannedJob, files: JobFiles) -> float:
    """A guess in seconds. Only its order, and its ratio to other guesses, matter."""
    spec, megabytes, shapes = job.model.spec, files.graph_bytes / 1e6, len(job.measurements)
    budget, pace, start = spec.timing.budget(), spec.paced.pace(), 1 + megabytes / 200
    building = (1 + megabytes / 20) * len(job.profiles) * (job.places[0].backend == "tensorrt")
    timing = ((budget.passes or 4) + 1) * (start + shapes * budget.most_s / 2)
    beside = job.metered * budget.energy_s + (budget.min_passes * pace.duration_s if pace else 0)
    return job.builds * (building + timing) + shapes * beside
