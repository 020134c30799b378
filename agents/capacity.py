"""Choose the engine and the batch sizes with which a device serves the most within a p99 limit."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, Generator, Mapping, Tuple, Union, cast

import numpy as np

from agents.worker.contract import (
    Case,
    Choice,
    EngineFacts,
    Fault,
    Job,
    Outcome,
    Profile,
    Range,
    Shapes,
    Step,
    StepName,
)
from inventory.backends import backend_of

MOST_BUILDS = 3
_FIRST_BATCH = 32
_SIZES = 8  # A server's batch sizes, evenly spaced up to its limit.
_BURSTS = 1.25  # The limit lies above the best steady batch, to clear a burst.
_NEARLY = 0.96  # A smaller batch that serves this share of the best is preferred.
_NEAR = 1.5  # An engine that is tuned within this factor of a batch is not built again for it.
_BEST_GAIN = 2.5  # What a profile of its own may gain over a range, at the range's far end.
_OF_ITS_SIZE = (Fault.MEMORY, Fault.SHAPE, Fault.MODEL)

# The milliseconds of a batch's copy in, compute and copy out, by its size.
Curve = Mapping[int, Tuple[float, float, float]]


@dataclass(frozen=True)
class _Candidate:
    """An engine that was built and timed."""

    low: int
    opt: int
    high: int
    facts: EngineFacts
    curve: Curve


Search = Generator[Step, Outcome, Union[Choice, Outcome]]


def search(job: Job, log: list[str]) -> Search:
    """Choose an engine, and find its capacity. If a step fails, return its outcome instead."""
    choice = yield from _choose(job, log)
    if isinstance(choice, Outcome):
        return choice
    surveys_s, repeats = choice["served"]["spent_s"], job.budget.max_repeats
    while True:
        server = replace(serving(job, choice), engine=choice["facts"]["engine"])
        again = " again" if repeats < job.budget.max_repeats else ""
        label = f"search rates{again}, batches up to {server.cases[-1].batch or 1}"
        outcome = yield Step(StepName.CAPACITY, label, server)
        log.append(f"=== capacity\n{outcome.log}{outcome.error or ''}\n")
        if outcome.fault == Fault.MEMORY and len(choice["batches"]) > 1:
            choice["batches"] = _spaced(choice["profile"][0], choice["batches"][-1] // 2)
            continue
        if outcome.error:
            return outcome
        [choice["served"]] = outcome.capacity.values()
        choice["served"]["spent_s"] += surveys_s
        if not (choice["served"]["disturbed"] and repeats):
            break
        repeats -= 1
    if job.capacity and job.capacity.batch_axes:
        choice["batches"] = list(map(int, choice["served"]["capacity_batches"].split(",")))
        server = serving(job, choice)
        [profile], case = server.recipe.profiles, server.cases[-1]
        ranges = {name: vars(bounds) for name, bounds in profile.ranges.items()}
        choice["case"] = {"shapes": case.shapes, "ranges": ranges, "profiles": 1}
        choice["case"]["batch"] = case.batch
    return choice


def full_batch(job: Job, choice: Choice) -> Job:
    """Return the job that checks and times one full batch on the chosen engine."""
    server = serving(job, choice)
    return replace(server, cases=server.cases[-1:], reference_recipe=None)


def serving(job: Job, choice: Choice) -> Job:
    """Return the job with the chosen range, and a case for each of the server's batch sizes."""
    low, opt, high = choice["profile"]
    return _resized(job, (low, opt, high), choice["batches"])


def _spaced(least: int, limit: int) -> list[int]:
    spaced = (math.ceil(limit * step / _SIZES) for step in range(1, _SIZES + 1))
    return sorted({size for size in (1, *spaced) if size >= least})


def _choose(job: Job, log: list[str]) -> Search:
    """Build and time engines, each tuned for the batch that the last one suggests."""
    assert job.capacity
    limit_ms, most = job.capacity.limit_ms, job.capacity.most_batch
    tunes = backend_of(job.recipe.backend).builds_engines and bool(job.capacity.batch_axes)
    static = job.target.kind == "dla"
    high = min(most, 1 if static else _FIRST_BATCH) if tunes else most
    opt, spent_s = max(1, high // 2), 0.0
    tried: list[_Candidate] = []
    while len(tried) < MOST_BUILDS:
        low = high if static else 1
        sizes = sorted({low, high, *(2**n for n in range(high.bit_length()) if 2**n > low)})
        trial = _resized(job, (low, opt, high), sizes)
        label = f" for batches up to {high}" if tunes else ""
        outcome = built = yield Step(StepName.BUILD, f"build{label}", trial)
        if not built.error:
            trial = replace(trial, engine=built.facts["engine"])
            largest = trial.cases[-1].batch or 1
            outcome = yield Step(StepName.SURVEY, f"time batches up to {largest}", trial)
            spent_s += max((timed["spent_s"] for timed in outcome.passes.values()), default=0)
        curve = _curve(trial, sizes, outcome)
        log.append(f"=== build and survey{label}\n{built.log}{_listed(curve)}")
        if not curve:
            reason = outcome.error or next(iter(outcome.case_errors.values()), "")
            failure = replace(outcome, error=reason, fault=outcome.fault or Fault.SHAPE)
            log.append(f"{outcome.log}{reason}\n")
            reached = max((candidate.high for candidate in tried), default=0)
            if not tunes or failure.fault not in _OF_ITS_SIZE or (high == 1 and not tried):
                return failure
            most = high = high // 2 if tried else high // 8 or 1
            opt = high if static else max(1, high // 2)
            if high <= reached:
                break
            continue
        tried.append(_Candidate(low, opt, high, built.facts, curve))
        if outcome.case_errors:
            most = max(curve)
        known = {size: ms for c in tried for size, ms in c.curve.items()} if static else curve
        opt = _to_tune_for(known, limit_ms, most)
        high = opt if static else _limit(known, limit_ms, opt, most)
        hopeless = min(map(sum, known.values())) > _BEST_GAIN * limit_ms
        if not tunes or hopeless or any(_is_as_good(c, opt, limit_ms) for c in tried):
            break
    return _choice(job, tried, spent_s)


def _choice(job: Job, tried: list[_Candidate], spent_s: float) -> Choice:
    assert job.capacity
    limit_ms = job.capacity.limit_ms

    def best_of(candidate: _Candidate) -> tuple[float, int]:
        curve, most = candidate.curve, max(candidate.curve)
        batch = max(candidate.low, _best_batch(curve, limit_ms, most))
        limit = max(candidate.low, _limit(curve, limit_ms, batch, most))
        return _promise(curve, limit_ms, batch), limit

    best = max(tried, key=lambda candidate: best_of(candidate)[0])
    return {
        "profile": [best.low, best.opt, best.high],
        "batches": _spaced(best.low, best_of(best)[1]),
        "facts": best.facts,
        "served": {"spent_s": spent_s},
    }


def _resized(job: Job, profile: tuple[int, int, int], sizes: list[int]) -> Job:
    """Return the job with that range of batches, and its request repeated to each size."""
    assert job.capacity
    [request], [planned], axes = job.cases, job.recipe.profiles, job.capacity.batch_axes
    if not axes:
        return job

    def shapes(batch: int) -> Shapes:
        return {
            name: tuple(batch if axis == axes.get(name) else n for axis, n in enumerate(shape))
            for name, shape in request.shapes.items()
        }

    def case(batch: int) -> Case:
        name = request.id if batch == sizes[-1] else f"{request.id}-{batch}"
        return replace(request, id=name, shapes=shapes(batch), batch=batch, repeated=True)

    ranges = {name: Range(*(shapes(batch)[name] for batch in profile)) for name in planned.ranges}
    recipe = replace(job.recipe, profiles=(Profile(planned.name, ranges),))
    return replace(job, recipe=recipe, cases=tuple(map(case, sizes)))


def _curve(trial: Job, sizes: list[int], surveyed: Outcome) -> Curve:
    reports = (cast("dict[str, Any]", surveyed.passes.get(case.id)) for case in trial.cases)
    return {
        size: (timed.get("h2d_ms", 0), timed["median_ms"], timed.get("d2h_ms", 0))
        for size, timed in zip(sizes, reports)
        if timed
    }


def _listed(curve: Curve) -> str:
    line = "batch {}: {:.4g} ms in, {:.4g} ms of compute, {:.4g} ms out\n"
    return "".join(line.format(size, *stages) for size, stages in curve.items())


def _stages_ms(curve: Curve, batch: int) -> list[float]:
    """Interpolate the curve. Beyond its end, go on along its last stretch."""
    sizes = sorted(curve)
    if batch <= sizes[-1]:
        return [float(np.interp(batch, sizes, ms)) for ms in zip(*map(curve.__getitem__, sizes))]
    last = sizes[-1]
    before = max((size for size in sizes if 2 * size <= last), default=0)
    # One size alone tells no slope, so half of its time is taken to be fixed.
    earlier = curve[before] if before else [ms / 2 for ms in curve[last]]
    return [
        ms + (batch - last) * min(ms / last, max(0, ms - earlier_ms) / (last - before))
        for ms, earlier_ms in zip(curve[last], earlier)
    ]


def _promise(curve: Curve, limit_ms: float, batch: int) -> float:
    """Guess the rate of such batches, only to rank them. A request may wait for a whole cycle."""
    stages = _stages_ms(curve, batch)
    cycle, spare = max(stages), limit_ms - sum(stages)
    return batch / cycle * min(1, spare / cycle) if spare > 0 else spare


def _best_batch(curve: Curve, limit_ms: float, most: int) -> int:
    """Return the smallest batch that promises nearly the most. It is a round number.

    So the noise of a survey seldom asks for another engine than the last run's.
    """
    round_sizes = {base * 2**power for base in (1, 3) for power in range(most.bit_length())}
    sizes = sorted({most, *(size for size in round_sizes if size < most)})
    promises = [_promise(curve, limit_ms, size) for size in sizes]
    enough = min(max(promises), _NEARLY * max(promises))
    return next(size for size, promise in zip(sizes, promises) if promise >= enough)


def _to_tune_for(curve: Curve, limit_ms: float, most: int) -> int:
    """Return the best batch, or a larger one that was timed and kept up with it.

    An engine is fastest near the batch that it is tuned for, so such a batch has more to gain.
    """
    best = _best_batch(curve, limit_ms, most)
    enough = _NEARLY * _promise(curve, limit_ms, best)
    return max([best, *(size for size in curve if _promise(curve, limit_ms, size) > enough > 0)])


def _limit(curve: Curve, limit_ms: float, batch: int, most: int) -> int:
    larger = range(min(most, math.ceil(_BURSTS * batch)), batch, -1)
    return next((size for size in larger if sum(_stages_ms(curve, size)) < limit_ms), batch)


def _is_as_good(candidate: _Candidate, batch: int, limit_ms: float) -> bool:
    """Tell whether an engine for that batch could not win, as this one is tuned near it."""
    held = min(max(batch, candidate.low), candidate.high)
    own, hoped = (_promise(candidate.curve, limit_ms, size) for size in (held, batch))
    near = candidate.opt / _NEAR <= batch <= candidate.opt * _NEAR
    return near and own >= min(hoped, _NEARLY * hoped)
