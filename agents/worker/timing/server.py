"""A batching server. Its work is for each batch, not each request, so Python keeps ahead of it."""

from __future__ import annotations

import bisect
import math
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Callable, Mapping, NamedTuple, Protocol, Sequence

import numpy as np

from agents.worker.timing.loop import collector_off

if TYPE_CHECKING:
    from numpy.typing import NDArray

# A sleep overshoots, so the last of a wait is spun.
_SPIN_S = 0.002
_NAP_S = 0.0001
_LEAD_IN = 0.1


class BatchTimes(NamedTuple):
    """The seconds that one batch takes in each stage. `send` is the host's, and overlaps them."""

    copy_in: float
    compute: float
    copy_out: float
    send: float = 0


class Slot(Protocol):
    """Room for one batch, from its copy in to its copy out."""

    def send(self, size: int, after: Any) -> None:
        """Start a batch. If `after` is a slot, the compute waits for the end of that one's."""

    def is_done(self) -> bool: ...


@dataclass
class Batch:
    """The requests that are served together. They are numbered in the order of their arrival."""

    first: int
    count: int
    size: int
    sent: float
    slot: Slot
    ended: float = math.inf


class Server:
    """It never waits for a batch to fill, and pads what is waiting to the next of its sizes.

    With one stream and two slots, a batch is copied in while the one before it computes. It is
    formed as late as that allows, so that it takes the most requests and they wait the least.
    """

    def __init__(
        self, slots: Sequence[Slot], times: Mapping[int, BatchTimes], streams: int = 1
    ) -> None:
        self.sizes, self.taken, self.overlaps = sorted(times), 0, len(slots) > 1
        self.under_way: list[Batch] = []
        self._free, self.times, self._in_turn = list(slots), times, streams == 1
        self._computed = -math.inf  # When the last finished batch's compute ended.

    def due(self, waiting: int) -> float:
        """Return the moment to send so many requests, unless a batch ends before it."""
        if not (waiting and self._free):
            return math.inf
        if not (self._in_turn and self.under_way) or waiting >= self.sizes[-1]:
            return -math.inf
        ahead = self.under_way[-1]
        theirs, ours = self.times[ahead.size], self.times[self._size(waiting)]
        computed = max(ahead.sent + theirs.copy_in, self._computed) + theirs.compute
        return computed - max(ours.copy_in, ours.send)

    def send(self, waiting: int, now: float) -> None:
        count, slot = min(waiting, self.sizes[-1]), self._free.pop()
        batch = Batch(self.taken, count, self._size(count), now, slot)
        slot.send(batch.size, self.under_way[-1].slot if self._in_turn and self.under_way else None)
        self.under_way.append(batch)
        self.taken += count

    def finished(self, now: Callable[[], float]) -> Batch | None:
        """Return a batch that has ended, if there is one."""
        for index, batch in enumerate(self.under_way):
            if batch.slot.is_done():
                batch.ended = now()
                self._computed = batch.ended - self.times[batch.size].copy_out
                self._free.append(self.under_way.pop(index).slot)
                return batch
        return None

    def _size(self, count: int) -> int:
        return self.sizes[bisect.bisect_left(self.sizes, count)]


# Passes the time until a moment at most. The flag says that a batch may end before it.
Pause = Callable[[float, bool], None]


def spin(until: float, busy: bool) -> None:
    rest = until - time.perf_counter() - _SPIN_S
    if rest > 0 and not busy:
        time.sleep(rest)


def nap(until: float, busy: bool) -> None:
    """Wait without spinning, for a power meter that would count the busy core."""
    time.sleep(max(0, min(until - time.perf_counter(), _NAP_S if busy else math.inf)))


@dataclass(frozen=True)
class Served:
    """What became of a timetable of requests."""

    kept_up: bool
    throughput: float
    mean_batch: float
    latencies_ms: NDArray[Any]  # After a lead-in. Empty unless it kept up.
    sending_share: float  # Of the host's time.


def serve(
    server: Server,
    arrivals: NDArray[Any],
    span_s: float,
    patience_s: float = math.inf,
    now: Callable[[], float] = time.perf_counter,
    pause: Pause = spin,
) -> Served:
    """Serve requests that arrive within `span_s`. Give up once one has waited for `patience_s`.

    Arrivals follow a timetable, so a slow device cannot hold back the requests that would show it.
    """
    batches: list[Batch] = []
    total, caught_up, sending_s = len(arrivals), False, 0.0
    with collector_off():
        origin = now()
        arrivals = arrivals + origin
        while server.taken < total or server.under_way:
            if server.under_way and (batch := server.finished(now)):
                batches.append(batch)
            moment = now()
            arrived = max(server.taken, min(total, int(arrivals.searchsorted(moment, "right"))))
            waiting = arrived - server.taken
            due = server.due(waiting)
            if moment < due:
                if server.taken < total or server.under_way:
                    coming = arrivals[arrived] if arrived < total else math.inf
                    pause(min(due, coming), bool(server.under_way))
                continue
            overdue = moment - origin > span_s and not caught_up and waiting > server.sizes[-1]
            if overdue or moment - arrivals[server.taken] > patience_s:
                total, caught_up = server.taken, False
                continue
            if waiting <= server.sizes[-1] and (moment - origin >= span_s / 2 or arrived == total):
                caught_up = True
            server.send(waiting, moment)
            sending_s += now() - moment
    if not batches:  # The host itself stalled for longer than the patience.
        return Served(False, 0, 0, np.empty(0), 0)
    took_s, mean_batch = batches[-1].ended - origin, total / len(batches)
    if not (caught_up and _has_room(server, batches, total / span_s)):
        # Its latencies would tell only how long the pass was.
        return Served(False, total / took_s, mean_batch, np.empty(0), sending_s / took_s)
    batches.sort(key=lambda batch: batch.first)
    ends = np.repeat([batch.ended for batch in batches], [batch.count for batch in batches])
    latencies_ms = after_lead_in(1000 * (ends - arrivals))
    return Served(True, total / took_s, mean_batch, latencies_ms, sending_s / took_s)


def after_lead_in(latencies_ms: NDArray[Any]) -> NDArray[Any]:
    """Leave out the first requests, which found the queue empty."""
    return latencies_ms[int(_LEAD_IN * len(latencies_ms)) :]


def _has_room(server: Server, batches: Sequence[Batch], rate: float) -> bool:
    """A queue that grows too slowly to see still shows in the time of the fullest batches."""
    limit = server.sizes[-1]
    times = server.times[limit]
    hidden_s = times.copy_in + times.copy_out if server.overlaps else 0
    held_s = [
        batch.ended - max(batch.sent + hidden_s, before.ended)
        for before, batch in zip(batches, batches[1:])
        if batch.size == limit
    ]
    return 2 * len(held_s) < len(batches) or limit * len(held_s) > rate * sum(held_s)
