"""Simulate the server of `agents/worker/timing/server.py`, to estimate a load's p99.

`Device` is the only model of the server. The rest makes its requests and reads its answers.
"""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from heapq import heapreplace
from typing import NamedTuple

import numpy as np

from results.procure.load import Demand
from results.procure.paced import ROUNDING

_REQUESTS = 30_000
_TRIAL_REQUESTS, _CLEAR_MISS = 3_000, 1.5  # A short trial settles a load that misses by far.
_FOR_A_P99 = 300
_LONGEST = 8  # A rare model lengthens the simulation by at most this factor.
_FRAMES = 8  # Steady sources get new phases after so many frames.
_IDLE = 1e-4  # A server that is busy for less than this share makes no request wait.
_LEAD_IN = 1 / _FRAMES


class Steps(NamedTuple):
    """The mean times of one batch."""

    copy_in_ms: float
    compute_ms: float
    copy_out_ms: float
    busy_ms: float  # What it takes of the device's time, which is less if streams overlap.

    def rate(self, batch: int, streams: int) -> float:
        """Return the samples a second in such batches. Each stream waits for its own copies."""
        trip_ms = self.copy_in_ms + self.compute_ms + self.copy_out_ms
        slowest_ms = max(self.copy_in_ms, self.busy_ms, self.copy_out_ms, trip_ms / max(streams, 2))
        return 1000 * batch / slowest_ms


@dataclass(frozen=True)
class Speed:
    """How fast one device runs one model. Where the batch is unknown, a sample is an inference."""

    batch: int
    rate: float  # Samples a second in full batches, with nothing else to do.
    tail_ms: float  # The time of a slow batch, with its copies.
    smaller: tuple[Speed, ...] = ()  # The engine's smaller measured batches, in rising order.
    lanes: int = 1  # The batches that compute at once: its streams, or a whole module's devices.
    steps: Steps | None = None  # Without them, a batch only computes, for as long as `rate` says.

    @property
    def sizes(self) -> tuple[Speed, ...]:
        return *self.smaller, self

    def slower_by(self, factor: float) -> Speed:
        return replace(
            self,
            rate=self.rate / factor,
            tail_ms=self.tail_ms * factor,
            smaller=tuple(size.slower_by(factor) for size in self.smaller),
            steps=self.steps and Steps(*(ms * factor for ms in self.steps)),
        )

    def at_most(self, rate: float) -> Speed:
        """Return it with its full batches held to that rate."""
        if rate >= self.rate:
            return self
        steps = self.steps and self.steps._replace(busy_ms=1000 * self.batch / rate)
        return replace(self, rate=rate, steps=steps)


@dataclass(frozen=True)
class Latency:
    """The time that the request at the 99th percentile spent in the queue, and in its batch."""

    wait_ms: float
    service_ms: float

    @property
    def total_ms(self) -> float:
        return self.wait_ms + self.service_ms


# For each model, the load that reaches one server and the speed at which it is served.
Work = tuple[tuple[Demand, Speed], ...]


class Device:
    """One device, which serves its models in turn: the one with the oldest request first.

    It takes what is waiting, up to the limit, and pads it to the next measured size. Copies in,
    computes and copies out each run one after another. With several lanes, a free lane takes a
    batch at once. With one, two batches can be under way, and the second is sent when it is full,
    or else just in time to follow the first.
    """

    def __init__(self, arrivals: Sequence[Sequence[float]], speeds: Sequence[Speed]) -> None:
        pairs = zip(arrivals, speeds, strict=True)
        self.queues = [[*times, *[math.inf] * speed.batch] for times, speed in pairs]
        self.oldest = [queue[0] for queue in self.queues]
        self.served = [0] * len(speeds)
        self._lanes = min(speed.lanes for speed in speeds)
        self._sizes = [[size.batch for size in speed.sizes] for speed in speeds]
        self._costs = [[self._cost(size) for size in speed.sizes] for speed in speeds]
        self._free = [0.0] * max(self._lanes, 2)
        self._sent = self._copied_in = self._computed = self._copied_out = 0.0

    def _cost(self, size: Speed) -> tuple[float, ...]:
        """Return a batch's steps, by how much a slow batch is longer, and that batch's time."""
        copy_in, compute, copy_out, busy = size.steps or (
            0,
            math.inf,
            0,
            1e3 * size.batch / size.rate,
        )
        compute = min(compute, self._lanes * busy)
        slow_by = size.tail_ms - copy_in - compute - copy_out
        return copy_in, compute, copy_out, busy, slow_by, size.tail_ms

    def next_batch(self) -> tuple[float, int]:
        """Return when the next batch is sent, which is never if none is due, and its model."""
        arrived = min(self.oldest)
        model, now = self.oldest.index(arrived), max(arrived, self._free[0], self._sent)
        if self._lanes > 1 or now >= self._computed:
            return now, model
        queue, first, sizes = self.queues[model], self.served[model], self._sizes[model]
        due = queue[first + sizes[-1] - 1]
        for size, cost in zip(sizes, self._costs[model], strict=True):
            due = min(due, max(arrived, self._computed - cost[0]))
            if (arrived := queue[first + size]) >= due:
                break
        return max(now, due), model

    def send(self, now: float, model: int) -> tuple[int, float, float]:
        """Run a batch. Return its count, when a slow one answers, and how long it takes alone."""
        queue, first, sizes = self.queues[model], self.served[model], self._sizes[model]
        self.served[model] = last = bisect_right(queue, now, first, first + sizes[-1])
        self.oldest[model], self._sent = queue[last], now
        cost = self._costs[model][bisect_left(sizes, last - first)]
        copy_in, compute, copy_out, busy, slow_by, tail_ms = cost
        # Conditional expressions, as `max` would double the time of a simulation.
        self._copied_in = ready = (now if now > self._copied_in else self._copied_in) + copy_in
        self._computed = end = (ready if ready > self._computed else self._computed) + busy
        end = end if end > ready + compute else ready + compute
        if copy_out:
            self._copied_out = end = max(end, self._copied_out) + copy_out
        heapreplace(self._free, end)
        return last - first, end + slow_by, tail_ms


def serve(arrivals: Sequence[np.ndarray], speeds: Sequence[Speed]) -> list[np.ndarray]:
    """Return, for each model, when every request is answered and its batch's own time, in ms."""
    device = Device([times.tolist() for times in arrivals], speeds)
    batches: list[list[float]] = [[] for _ in speeds]
    while (batch := device.next_batch())[0] < math.inf:
        batches[batch[1]] += device.send(*batch)
    tables = (np.reshape(own, (-1, 3)) for own in batches)
    return [np.repeat(table[:, 1:], table[:, 0].astype(int), axis=0).T for table in tables]


def utilization(work: Work) -> float:
    """Return the load as a share of what the server does in full batches."""
    return sum(demand.rate / speed.rate for demand, speed in work)


def meets_limits(work: Work) -> bool:
    """Tell whether every model's simulated p99 is within its limit."""
    limits = [demand.p99_ms or math.inf for demand, _ in work]
    return min(limits) == math.inf or all(
        latency.total_ms <= limit * slack
        for requests, slack in ((_TRIAL_REQUESTS, _CLEAR_MISS), (_REQUESTS, ROUNDING))
        for latency, limit in zip(latencies(work, requests), limits, strict=True)
    )


def highest(holds: Callable[[float], bool], low: float, high: float) -> float:
    """Return the highest value between the two that holds, to 0.5%. `low` is taken to hold."""
    while high > 1.005 * low:
        middle = math.sqrt(low * high)
        low, high = (middle, high) if holds(middle) else (low, middle)
    return low


@lru_cache(maxsize=4096)
def latencies(work: Work, requests: int = _REQUESTS) -> tuple[Latency, ...]:
    """Return each model's p99. The same work always gives the same answer."""
    if utilization(work) >= 1:
        return tuple(Latency(math.inf, speed.tail_ms) for _, speed in work)
    if sum(demand.rate for demand, _ in work) * sum(s.tail_ms for _, s in work) < _IDLE * 1000 and (
        sum(bool(demand.sources) for demand, _ in work) < 2
    ):
        return tuple(Latency(0, speed.sizes[0].tail_ms) for _, speed in work)
    arrivals, counted = _requests(work, requests)
    answers = serve(arrivals, [speed for _, speed in work])
    waits = [
        (ends - service - times)[kept]
        for (ends, service), times, kept in zip(answers, arrivals, counted, strict=True)
    ]
    found = []
    for own, (_, service), kept in zip(waits, answers, counted, strict=True):
        latency = _p99(own, service[kept])
        if len(own) < _FOR_A_P99:  # Too rare to tell by itself, it waits as the others do.
            everyone = np.concatenate(waits)
            pooled = _p99(everyone, np.full(len(everyone), service.max()))
            latency = max(latency, pooled, key=lambda one: one.total_ms)
        found.append(latency)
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
