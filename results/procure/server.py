"""A model of the server in `agents/worker/timing/server.py`, for one or several models."""

from __future__ import annotations

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from heapq import heapreplace
from typing import NamedTuple

import numpy as np

from results.procure.load import Demand
from results.rows import grouped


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
    device: str = ""  # Within a module. Models on one device take turns.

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

    def on_devices(self, count: int) -> Speed:
        """Return the speed of that many like devices, which take their batches from one queue."""
        return replace(
            self,
            rate=self.rate * count,
            smaller=tuple(size.on_devices(count) for size in self.smaller),
            lanes=self.lanes * count,
            steps=self.steps and self.steps._replace(busy_ms=self.steps.busy_ms / count),
        )

    def at_most(self, rate: float) -> Speed:
        """Return it with its full batches held to that rate."""
        if rate >= self.rate:
            return self
        steps = self.steps and self.steps._replace(busy_ms=1000 * self.batch / rate)
        return replace(self, rate=rate, steps=steps)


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
        busy = 1e3 * size.batch / size.rate
        copy_in, compute, copy_out, busy = size.steps or (0, size.lanes * busy, 0, busy)
        compute -= (size.lanes - self._lanes) * busy  # It shares the device with fewer batches.
        slow_by = size.tail_ms - copy_in - compute - copy_out
        return copy_in, compute, copy_out, busy, slow_by, size.tail_ms

    def add(self, model: int, moment: float, count: int) -> int:
        """Queue requests that arrive after the last batch was sent. Return their position."""
        queue, first = self.queues[model], self.served[model]
        position = bisect_right(queue, moment, first)
        queue[position:position] = [moment] * count
        self.oldest[model] = queue[first]
        return position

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
    return list(map(_by_request, batches))


class Stage(NamedTuple):
    """What became of one stage's requests, in the order in which they were served."""

    frames: np.ndarray
    arrivals: np.ndarray
    answers: np.ndarray  # As `serve` returns them.


def serve_frames(
    frames: np.ndarray, counts: Sequence[Sequence[int]], speeds: Sequence[Speed]
) -> tuple[np.ndarray, list[Stage]]:
    """Run frames through the stages, and return when each frame ends and what each stage did.

    `counts` has each stage's requests for each frame. They arrive when its last stage ends.
    """
    stages = range(len(speeds))
    groups = grouped(stages, lambda stage: speeds[stage].device)
    devices = [Device([()] * len(own), [speeds[stage] for stage in own]) for own in groups]
    homes = {
        stage: (device, model)
        for device, own in zip(devices, groups, strict=True)
        for model, stage in enumerate(own)
    }
    owners: list[list[int]] = [[] for _ in stages]
    batches: list[list[float]] = [[] for _ in stages]
    ended, left = frames.tolist(), [0] * len(frames)

    def enter(frame: int, earliest: int) -> None:
        for stage in stages[earliest:]:
            if count := counts[stage][frame]:
                device, model = homes[stage]
                position, left[frame] = device.add(model, ended[frame], count), count
                owners[stage][position:position] = [frame] * count
                return

    for frame in range(len(frames)):
        enter(frame, 0)
    # The earliest batch goes first, as its results may change the other devices' next ones.
    while (due := min((d.next_batch(), i) for i, d in enumerate(devices)))[0][0] < math.inf:
        (now, model), index = due
        stage, first = groups[index][model], devices[index].served[model]
        count, answered, _ = batch = devices[index].send(now, model)
        batches[stage] += batch
        for frame in owners[stage][first : first + count]:
            ended[frame], left[frame] = max(ended[frame], answered), left[frame] - 1
            if not left[frame]:
                enter(frame, stage + 1)
    arrivals = (homes[s][0].queues[homes[s][1]][: len(owners[s])] for s in stages)
    return np.array(ended), [
        Stage(np.array(own, int), np.array(times), _by_request(sent))
        for own, times, sent in zip(owners, arrivals, batches, strict=True)
    ]


def _by_request(batches: Sequence[float]) -> np.ndarray:
    table = np.reshape(batches, (-1, 3))
    return np.repeat(table[:, 1:], table[:, 0].astype(int), axis=0).T


def utilization(work: Work) -> float:
    """Return the busiest device's load, as a share of what it does in full batches."""
    by_device = grouped(work, lambda pair: pair[1].device)
    return max(sum(demand.rate / speed.rate for demand, speed in own) for own in by_device)
