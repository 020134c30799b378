"""One job on one device, through Ray: its steps, tried again where that can help."""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from agents.sequence import Member, attempt, give_up
from agents.worker.contract import Fault, Outcome
from harness.plan.jobs import PlannedJob
from harness.plan.profiles import AUTO, per_shape
from harness.run.evidence import Evidence
from harness.run.station import RETRIES, Station

_RETRY_PAUSE_S = 1.0


async def measure(team: Sequence[Evidence], station: Station) -> None:
    """Fill the evidence in, until each measurement has its passes or its verdict."""
    members = [Member(each.worker_job(), each.found) for each in team]
    tried = Counter[Fault]()
    while failure := await _attempt(team, members, station):
        fault = failure.fault or Fault.MODEL
        tried[fault] += 1
        if station.out_of_service or tried[fault] > RETRIES.get(fault, 0):
            give_up(members, failure)
            break
        # A damaged file can be the cause of any of these, so all are hashed again.
        station.agent.doubt_files()
        team[0].found.log.append(f"=== trying again after: {failure.error}\n")
        await asyncio.sleep(_RETRY_PAUSE_S)
    station.record(team[0].job.model.spec.name, failure)


async def _attempt(
    team: Sequence[Evidence], members: Sequence[Member], station: Station
) -> Outcome | None:
    job, files, place = team[0].job, team[0].files, team[0].place
    assert files and place
    spec, steps = job.model.spec, attempt(members)
    bundles = [bundle for each in team if each.files for bundle in each.files.bundles()]
    try:
        step = next(steps)
        while True:
            outcome = await station.step(
                step.name,
                step.job,
                place.runtime.python,
                bundles,
                spec.timeouts,
                f"{spec.name} {job.precision} {job.profiles[0].name}: {step.label}",
                files.graph_bytes,
            )
            step = steps.send(outcome)
    except StopIteration as ended:
        return ended.value


def shapes_to_try_alone(evidence: Evidence) -> list[PlannedJob]:
    """An `auto` range can break a model's own shape constraints where single shapes do not."""
    job, profile = evidence.job, evidence.job.profiles[0]
    ranged = any(bounds.min != bounds.max for bounds in profile.ranges.values())
    automatic = profile.name == AUTO and not job.model.spec.profiles
    if not (ranged and automatic and job.places[0].backend == "tensorrt"):
        return []
    faults = {series: verdict.fault for series, verdict in evidence.found.verdicts.items()}
    failed = [each for each in job.measurements if faults.get(each.series) == Fault.SHAPE]
    exact = per_shape(job.model.facts, [measurement.shapes for measurement in failed])
    return [
        replace(job, profiles=(each.profile,), measurements=(replace(old, profile=each.profile),))
        for old, each in zip(failed, exact, strict=True)
    ]
