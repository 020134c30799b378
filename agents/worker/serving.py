"""The steps that put a server on the device: under a paced load, and to find its capacity."""

from __future__ import annotations

import math
import time
from dataclasses import replace
from typing import Any, Sequence, cast

import numpy as np

from agents.worker.bench import DeviceBench
from agents.worker.contract import (
    CapacityPass,
    Case,
    Disturbance,
    Job,
    Outcome,
    Workspace,
)
from agents.worker.settings import PRESETS
from agents.worker.slots import SlotLoader
from agents.worker.steps import (
    bind,
    failing_alone,
    open_backend,
    open_cuda,
    require_planned_state,
)
from agents.worker.timing.copies import time_copies
from agents.worker.timing.highest_rate import highest_rate, p99_ms
from agents.worker.timing.lane import Lane
from agents.worker.timing.loop import time_lanes
from agents.worker.timing.paced import serve_paced
from agents.worker.timing.server import BatchTimes, Server
from agents.worker.timing.stopping import pass_median
from agents.worker.timing.telemetry import disturbance, watched

_HOST_BOUND = 0.8  # The share of its time that the host may spend on sending batches.
_NO_GAIN = 1.02  # From twice the batch.


def paced_pass(job: Job, workspace: Workspace) -> Outcome:
    """Serve paced requests up to each case's batch size. Smaller cases serve partial batches."""
    assert job.pace
    loader, outcome = SlotLoader(job, workspace), Outcome()
    for family in _families(job.cases):
        slots = [loader.open() for _ in range(loader.slots_for(1))]
        times: dict[int, BatchTimes] = {}
        for case in family:
            with failing_alone(case, outcome):
                batch, *_ = [loader.add(slot, case) for slot in slots]
                times[batch] = slots[0].times(batch)
                within = {size: stages for size, stages in times.items() if size <= batch}
                with watched(job) as readings:
                    served = serve_paced(Server(slots, within), job.pace, pause=loader.pause)
                outcome.paced[case.id] = {
                    **served,
                    **readings,
                    "no_graph_reason": slots[0].no_graph_reason,
                    "lacks_batches": [c.batch or 1 for c in family if c.id in outcome.case_errors],
                    "disturbed": disturbance(readings),
                }
        for slot in slots:
            slot.clear()
    require_planned_state(job)
    return outcome


def _families(cases: Sequence[Case]) -> list[list[Case]]:
    families: dict[str, list[Case]] = {}
    for case in sorted(cases, key=lambda case: case.batch or 1):
        families.setdefault(case.family or case.id, []).append(case)
    return list(families.values())


def survey(job: Job, workspace: Workspace) -> Outcome:
    """Time rising batch sizes briefly, until one fails, misses the limit or gains nothing."""
    assert job.capacity
    start, cuda, outcome = time.monotonic(), open_cuda(job), Outcome()
    engine = open_backend(job).load(job, workspace, cuda, False)
    budget, rates = replace(job.budget, **PRESETS["quick"], seconds=None), [0.0, 0.0]
    for case in job.cases:
        with failing_alone(case, outcome):
            bind(engine, case, workspace)
            lane = Lane(engine, cuda, budget)
            [timed] = time_lanes([lane], budget, rested_s=0 if outcome.passes else math.inf)
            median_ms = pass_median(timed["samples_ms"])
            outcome.passes[case.id] = {"median_ms": median_ms, **time_copies(lane)}
            outcome.passes[case.id]["spent_s"] = time.monotonic() - start
        if cuda:
            cuda.free_buffers()
        if case.id not in outcome.passes or median_ms > job.capacity.limit_ms:
            break
        rates.append((case.batch or 1) / median_ms)
        if rates[-1] < _NO_GAIN * rates[-3]:
            break
    engine.keep_kernels()
    return outcome


def capacity_pass(job: Job, workspace: Workspace) -> Outcome:
    """Find the capacity of the job's engine. The last case, which is the largest, reports it."""
    assert job.capacity
    start, bench = time.monotonic(), DeviceBench(job, workspace)
    warming_s = (job.budget.warmup_s or 0) + (job.budget.seconds or 0)
    found = highest_rate(
        bench, job.capacity.limit_ms, warming_s, job.capacity.rise_s(job.budget, job.target)
    )
    readings = [window.readings for window in found.held]
    watts = [power for reading in readings if (power := reading.get("power_w"))]
    columns: dict[str, Any] = {
        "capacity_per_s": found.rate,
        "capacity_low_per_s": found.low,
        "capacity_high_per_s": found.high,
        "capacity_streams": found.streams,
        "capacity_batches": ",".join(map(str, sorted(bench.times))),
        "capacity_power_w": sum(watts) / len(watts) if watts else None,
        "capacity_memory_mb": bench.memory_mb(found.streams),
        "capacity_settled": found.settled,
    }
    if found.held:
        columns["capacity_p99_ms"] = p99_ms(found.held)
        columns["capacity_mean_batch"] = float(np.mean([w.mean_batch for w in found.held]))
    host_bound = job.target.kind != "cpu" and bench.sending_share > _HOST_BOUND
    # Where a request by itself has time to spare, only the host can have made a light load late.
    stalls = not found.rate and sum(bench.times[min(bench.times)]) < job.capacity.limit_s / 2
    report: CapacityPass = {
        **cast(CapacityPass, columns),
        "spent_s": time.monotonic() - start,
        "starved": host_bound and bool(found.held),
        "no_graph_reason": bench.no_graph_reason,
        "throttle_reasons": sorted({r for w in readings for r in w.get("throttle_reasons") or ()}),
        "overcurrent_events": sum(w.get("overcurrent_events") or 0 for w in readings),
        "disturbed": Disturbance.SHARED if stalls else bench.shared,
    }
    require_planned_state(job)
    return Outcome(capacity={job.cases[-1].id: report})
