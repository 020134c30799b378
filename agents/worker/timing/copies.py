"""Time what surrounds an inference: the copies through pinned memory, and the host's launch."""

from __future__ import annotations

import ctypes
import time
import zlib
from statistics import fmean, median
from typing import cast

from agents.worker.contract import Fault, StepError, TimingPass
from agents.worker.timing.cuda import Cuda
from agents.worker.timing.lane import Lane

_LEAST_TRIPS, _MOST_TRIPS, _TRIPS_S = 3, 50, 0.02


class RoundTrip:
    """Calling it serves one batch: inputs to the device, the inference, and outputs back."""

    def __init__(self, lane: Lane) -> None:
        self.lane, cuda = lane, lane.cuda
        self._inputs: list[tuple[int, int, int]] = []
        self._outputs: list[tuple[int, int, int]] = []
        self.enqueue_s = self.queueing_s = 0.0
        if cuda is None:
            return
        cuda.synchronize()
        for address, array in lane.engine.uploaded.items():
            pinned = cuda.allocate_pinned(array.nbytes)
            ctypes.memmove(pinned, array.ctypes.data, array.nbytes)
            self._inputs.append((address, pinned, array.nbytes))
        for address, size in lane.engine.output_buffers().items():
            self._outputs.append((address, cuda.allocate_pinned(size), size))
        self()  # The first copy through new pages is slow.

    def __call__(self) -> None:
        cuda = self.lane.cuda
        if cuda is None:
            self.lane.launch()
            return
        start = time.perf_counter()
        self.copy_in(cuda)
        launching = time.perf_counter()
        self.lane.launch()
        self.enqueue_s = time.perf_counter() - launching
        self.copy_out(cuda)
        self.queueing_s = time.perf_counter() - start - self.enqueue_s
        cuda.wait()

    def stages_ms(self, cuda: Cuda, computing: bool = True) -> list[float]:
        """Time the copy in, the compute if asked, and the copy out of one batch.

        They queue behind a pause, so that Python is not timed.
        """
        events = cuda.events(4 if computing else 3)
        cuda.hold(2 * (self.queueing_s + (self.enqueue_s if computing else 0)) + 1e-4)
        cuda.record(events[0])
        self.copy_in(cuda)
        cuda.record(events[1])
        if computing:
            self.lane.launch()
            cuda.record(events[2])
        self.copy_out(cuda)
        cuda.record(events[-1])
        return [cuda.elapsed_ms(*pair) for pair in zip(events, events[1:])]

    def outputs_digest(self) -> list[int]:
        """Serve one batch into cleared buffers, and return a checksum of each output."""
        assert self.lane.cuda
        for address, _, size in self._outputs:
            self.lane.cuda.clear(address, size)
        self()
        views = ((ctypes.c_char * size).from_address(host) for _, host, size in self._outputs)
        return [zlib.crc32(view) for view in views]

    def copy_in(self, cuda: Cuda) -> None:
        for copy in self._inputs:
            cuda.copy_in(*copy)

    def copy_out(self, cuda: Cuda) -> None:
        for copy in self._outputs:
            cuda.copy_out(*copy)


def time_copies(lane: Lane) -> TimingPass:
    """Time a few round trips after the sampling, so that copies never touch the compute time."""
    if lane.cuda is None:
        return {}
    trips: list[tuple[float, ...]] = []
    try:
        trip, end = RoundTrip(lane), time.monotonic() + _TRIPS_S
        while len(trips) < _LEAST_TRIPS or (len(trips) < _MOST_TRIPS and time.monotonic() < end):
            start = time.perf_counter()
            trip()
            whole_ms = (time.perf_counter() - start) * 1000
            copies_ms = trip.stages_ms(lane.cuda, computing=False)
            trips.append((*copies_ms, trip.enqueue_s * 1000, whole_ms))
    except StepError as error:
        if error.fault == Fault.CRASH:
            raise
        return {"copies_trouble": error.reason}
    names = ("h2d_ms", "d2h_ms", "enqueue_ms", "end_to_end_ms")
    columns = {name: median(times) for name, times in zip(names, zip(*trips))}
    mean_ms = fmean(h2d_ms + d2h_ms for h2d_ms, d2h_ms, *_ in trips)
    return {**cast(TimingPass, columns), "copies_mean_ms": mean_ms}
