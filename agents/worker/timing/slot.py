"""A server's slot on a real device: a stream, with buffers for every batch size."""

from __future__ import annotations

import timeit
from statistics import median

from agents.worker.timing.copies import RoundTrip
from agents.worker.timing.cuda import Cuda
from agents.worker.timing.lane import Lane
from agents.worker.timing.server import BatchTimes

_PROBES = 3


class DeviceSlot:
    """On a CPU it has no stream, and a batch has ended once it is sent."""

    def __init__(self, cuda: Cuda | None) -> None:
        self.cuda = cuda
        self.trips: dict[int, RoundTrip] = {}
        if cuda:
            self._computed, self._done = cuda.events(2)

    @property
    def lanes(self) -> list[Lane]:
        return [trip.lane for trip in self.trips.values()]

    @property
    def no_graph_reason(self) -> str | None:
        return next(filter(None, (lane.facts.get("no_graph_reason") for lane in self.lanes)), None)

    def add(self, size: int, lane: Lane) -> None:
        self.trips[size] = RoundTrip(lane)

    def clear(self) -> None:
        self.trips.clear()
        if self.cuda:
            self.cuda.free_buffers()

    def times(self, size: int) -> BatchTimes:
        """Time a size roughly. That serves to plan, and is no result."""
        trip, probes = self.trips[size], []
        if self.cuda is None:
            return BatchTimes(0, min(timeit.repeat(trip, number=1, repeat=_PROBES)), 0)
        for _ in range(_PROBES):
            trip()
            stages_s = (ms / 1000 for ms in trip.stages_ms(self.cuda))
            probes.append((*stages_s, trip.enqueue_s + trip.queueing_s))
        return BatchTimes(*map(median, zip(*probes)))

    def send(self, size: int, after: DeviceSlot | None) -> None:
        trip, cuda = self.trips[size], self.cuda
        if cuda is None:
            trip.lane.launch()
            return
        trip.copy_in(cuda)
        if after:
            cuda.wait_for(after._computed)
        trip.lane.launch()
        cuda.record(self._computed)
        trip.copy_out(cuda)
        cuda.record(self._done)

    def is_done(self) -> bool:
        return self.cuda is None or self.cuda.has_passed(self._done)
