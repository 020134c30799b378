"""Estimate a load's p99: make its requests, give them to the `server`, and read the answers."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from results.procure.paced import ROUNDING
from results.procure.server import Work, serve, serve_frames, utilization
from results.rows import grouped

_REQUESTS = 30_000
_TRIAL_REQUESTS, _CLEAR_MISS = 3_000, 1.5  # A short trial settles a load that misses by far.
_FOR_A_P99 = 300
_LONGEST = 8  # A rare model lengthens the simulation by at most this factor.
_FRAMES = 8  # Steady sources get new phases after so many frames.
_IDLE = 1e-4  # A server that is busy for less than this share makes no request wait.
_LEAD_IN = 1 / _FRAMES


@dataclass(frozen=True)
class Latency:
    """The time that the request at the 99th percentile spent in the queue, and in its batch."""

    wait_ms: float
    service_ms: float

    @property
    def total_ms(self) -> float:
        return self.wait_ms + self.service_ms


def is_pipeline(work: Work) -> bool:
    return len(work) > 1 and work[0][0].frame_p99_ms is not None


def meets_limits(work: Work) -> bool:
    """Tell whether every simulated p99 is within its limit."""
    return not any(demand.limit_ms for demand, _ in work) or all(
        share <= slack
        for requests, slack in ((_TRIAL_REQUESTS, _CLEAR_MISS), (_REQUESTS, ROUNDING))
        for share in _shares_of_limits(work, requests)
    )


def _shares_of_limits(work: Work, requests: int) -> Iterator[float]:
    for (demand, _), latency in zip(work, _latencies(work, requests), strict=True):
        if limit := demand.p99_ms if is_pipeline(work) else demand.limit_ms:
            yield latency.total_ms / limit
    if is_pipeline(work):
        yield frame_p99_ms(work, requests) / (work[0][0].frame_p99_ms or math.inf)


def latencies(work: Work) -> tuple[Latency, ...]:
    """Return each model's p99. The same work always gives the same answer."""
    return _latencies(work, _REQUESTS)


@lru_cache(maxsize=4096)
def _latencies(work: Work, requests: int) -> tuple[Latency, ...]:
    if utilization(work) >= 1:
        return tuple(Latency(math.inf, speed.tail_ms) for _, speed in work)
    if is_pipeline(work):
        return _pipeline(work, requests)[1]
    if len(by_device := grouped(work, lambda pair: pair[1].device)) > 1:
        found = {
            pair: latency
            for own in by_device
            for pair, latency in zip(own, _latencies(tuple(own), requests), strict=True)
        }
        return tuple(found[pair] for pair in work)
    if _busy_at_most(work) < _IDLE and sum(bool(demand.sources) for demand, _ in work) < 2:
        return tuple(Latency(0, speed.sizes[0].tail_ms) for _, speed in work)
    arrivals, counted = _requests(work, requests)
    return _p99s(work, arrivals, serve(arrivals, [speed for _, speed in work]), counted)


def frame_p99_ms(work: Work, requests: int | None = None) -> float:
    """Return a pipeline's p99, from a frame's arrival to its last result."""
    return _pipeline(work, requests or _REQUESTS)[0] if utilization(work) < 1 else math.inf


@lru_cache(maxsize=4096)
def _pipeline(work: Work, requests: int) -> tuple[float, tuple[Latency, ...]]:
    (first, speed), speeds = work[0], [speed for _, speed in work]
    ratios = [demand.rate / first.rate for demand, _ in work]
    # Frames that are further apart than this would only cost the clock its precision.
    paced = replace(first, rate=first.rate * max(1, _IDLE / _busy_at_most(work)))
    whole = replace(speed, tail_ms=sum(own.tail_ms for own in speeds))
    # Random frames queue in long spells, so their p99 takes more of them than that of steady ones.
    fewer = max(min(sum(ratios), _LONGEST) if first.sources else 1, sum(ratios) / _LONGEST)
    [frames], [counted] = _requests(((paced, whole),), round(requests / fewer))
    # Steady sources send in turn, and each starts its count of every n-th frame elsewhere.
    number, source = np.divmod(np.arange(len(frames)), first.sources or 1)
    offsets = np.random.default_rng(0).random(source.max() + 1)[source]
    counts = [
        np.diff(np.floor(ratio * np.array([number, number + 1]) + offsets), axis=0)[0].astype(int)
        for ratio in ratios
    ]
    ended, stages = serve_frames(frames, [own.tolist() for own in counts], speeds)
    arrivals, answers = [stage.arrivals for stage in stages], [stage.answers for stage in stages]
    of_stages = _p99s(work, arrivals, answers, [counted[stage.frames] for stage in stages])
    took_ms = np.quantile((ended - frames)[counted], 0.99, method="higher")
    return round(float(took_ms), 5), of_stages


def _busy_at_most(work: Work) -> float:
    return sum(demand.rate for demand, _ in work) * sum(s.tail_ms for _, s in work) / 1000


def _p99s(
    work: Work,
    arrivals: Sequence[np.ndarray],
    answers: Sequence[np.ndarray],
    counted: Sequence[np.ndarray],
) -> tuple[Latency, ...]:
    waits = [
        (ends - service - times)[kept]
        for (ends, service), times, kept in zip(answers, arrivals, counted, strict=True)
    ]
    found = []
    for (_, speed), own, (_, service), kept in zip(work, waits, answers, counted, strict=True):
        candidates = [_p99(own, service[kept])] if len(own) else []
        if len(own) < _FOR_A_P99:  # Too rare to tell by itself, it waits as the others do.
            everyone, slowest = np.concatenate(waits), service.max(initial=speed.sizes[0].tail_ms)
            candidates.append(_p99(everyone, np.full(len(everyone), slowest)))
        found.append(max(candidates, key=lambda one: one.total_ms))
    return tuple(found)


def _p99(waits: np.ndarray, services: np.ndarray) -> Latency:
    rank = int(0.99 * len(waits))
    request = np.argpartition(waits + services, rank)[rank]
    return Latency(max(0.0, round(float(waits[request]), 6)), float(services[request]))


def _requests(work: Work, requests: int) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Return each model's arrivals in ms, and which of them come after a lead-in.

    Steady sources keep their phases, so they get many episodes, each with other phases.
    """
    rates = [demand.rate / 1000 for demand, _ in work]
    whole_ms = requests / sum(rates)
    whole_ms *= min(_LONGEST, max(1, requests / _REQUESTS * _FOR_A_P99 / (min(rates) * whole_ms)))
    # So many sources that their frames cannot repeat in the time are as good as random.
    periods = [
        period if 0 < (period := (demand.sources or 0) / rate) * _FRAMES <= whole_ms else 0
        for (demand, _), rate in zip(work, rates, strict=True)
    ]
    settled_ms = _FRAMES * max(*periods, 4 * sum(speed.tail_ms for _, speed in work))
    span_ms = settled_ms if all(periods) else max(settled_ms, whole_ms / 20)
    span_ms = min(span_ms, whole_ms) if any(periods) else whole_ms
    episodes = round(whole_ms / span_ms)
    arrivals, counted = [], []
    for model, ((demand, _), rate, period) in enumerate(zip(work, rates, periods, strict=True)):
        if period:  # One seed for all models, since a source sends them the same frame.
            phases = np.random.default_rng(0).random((episodes, demand.sources or 1, 1))
            times = phases * max(periods) % period + period * np.arange(math.ceil(span_ms / period))
        else:
            count = math.ceil(rate * span_ms)
            times = np.random.default_rng(1 + model).random((episodes, count)) * span_ms
        times = np.sort(times.reshape(episodes, -1))
        late = times >= min(_LEAD_IN * span_ms, times.max())
        # The gap lets the queue drain between episodes.
        arrivals.append((times + 4 * span_ms * np.arange(episodes)[:, None]).ravel())
        counted.append(late.ravel())
    return arrivals, counted
