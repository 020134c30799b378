"""Work out what a long run would hold, where a device is too slow to be given one.

A short window starts with an empty queue and offers exactly its rate. So it misses the bursts
that make a p99, and a slow device passes it at up to three times its capacity.
"""

from __future__ import annotations

import bisect
import heapq
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Mapping, Sequence

import numpy as np

from agents.worker.bisection import highest
from agents.worker.timing.paced import poisson_arrivals
from agents.worker.timing.server import BatchTimes, after_lead_in

if TYPE_CHECKING:
    from numpy.typing import NDArray

_REQUESTS = 40_000
_MOST_SLOWED = 16
_DOUBT = 1.03  # How far the time of a batch may be off.


@dataclass(frozen=True)
class Queue:
    """The server on paper. Its batches take `slowed` times as long as `times` say."""

    times: Mapping[int, BatchTimes]
    streams: int
    slowed: float = 1

    def latencies_ms(self, arrivals: NDArray[Any]) -> NDArray[Any]:
        sizes, moments = sorted(self.times), arrivals.tolist()
        padded = (self.times[sizes[bisect.bisect_left(sizes, n)]] for n in range(sizes[-1] + 1))
        spans = [self._spans_s(times) for times in padded]
        free, ends = [0.0] * self.streams, list(moments)
        first = 0
        while first < len(moments):
            sent = max(free[0], moments[first])
            count = min(sizes[-1], bisect.bisect_right(moments, sent, first) - first)
            busy_s, whole_s = spans[count]
            heapq.heapreplace(free, sent + busy_s)
            ends[first : first + count] = [sent + whole_s] * count
            first += count
        return after_lead_in(1000 * (np.array(ends) - arrivals))

    def _spans_s(self, times: BatchTimes) -> tuple[float, float]:
        """Return how long a batch holds up the next one on its stream, and how long it takes."""
        whole = times.copy_in + times.compute + times.copy_out
        busy = max(*times, whole / 2) if self.streams == 1 else whole
        return self.slowed * busy, self.slowed * whole

    def fitted(self, seen: Sequence[tuple[NDArray[Any], list[float]]], limit_ms: float) -> Queue:
        """Slow it until those arrivals take as long as they did. That takes in heat and jitter."""

        def mean_ms(windows: Sequence[Any]) -> float:
            # Cut off, so that one stall of the host weighs little.
            return float(np.minimum(np.concatenate(windows), 2 * limit_ms).mean())

        def is_faster(slowed: float) -> bool:
            queue = replace(self, slowed=slowed)
            return mean_ms([queue.latencies_ms(arrivals) for arrivals, _ in seen]) <= measured_ms

        measured_ms = mean_ms([latencies_ms for _, latencies_ms in seen])
        return replace(self, slowed=highest(is_faster, 1 / _MOST_SLOWED, _MOST_SLOWED, 1.002))

    def highest_rates(self, limit_ms: float, least: float, most: float) -> list[float]:
        """Return the highest rate within the limit, between the ends of its interval."""
        at_one_a_second = poisson_arrivals(_REQUESTS, 1, 0)

        def rate_with(doubt: float, least: float, most: float) -> float:
            queue = replace(self, slowed=self.slowed * doubt)

            def holds(rate: float) -> bool:
                latencies_ms = queue.latencies_ms(at_one_a_second / rate)
                return bool(np.percentile(latencies_ms, 99) <= limit_ms)

            return highest(holds, least, most, 1.015)

        rate = rate_with(1, least, most)
        return [rate_with(_DOUBT, least, rate), rate, rate_with(1 / _DOUBT, rate, 2 * rate)]
