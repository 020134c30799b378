"""Offer a device random arrivals, for the search for its capacity."""

from __future__ import annotations

import itertools
import math
import time

import numpy as np

from agents.worker.contract import (
    Disturbance,
    Fault,
    Job,
    StepError,
    Workspace,
)
from agents.worker.slots import SlotLoader
from agents.worker.timing.highest_rate import Window, p99_ms
from agents.worker.timing.paced import poisson_arrivals, thinned
from agents.worker.timing.server import BatchTimes, Server, serve
from agents.worker.timing.slot import DeviceSlot
from agents.worker.timing.telemetry import MemoryMeter, disturbance, watched

_MOST_STREAMS = 4
_FLOODED_BATCHES = 6
# A window has enough requests for a p99, unless that would take longer than the longest.
_LEAST_REQUESTS, _MOST_REQUESTS = 1000, 2_000_000
_SLOWER = 0.97
_SENSORS_S = 0.2  # Each reading delays a few requests.


def _worthwhile(times: dict[int, BatchTimes]) -> dict[int, BatchTimes]:
    """Drop the largest sizes if a smaller one serves more, as it then clears a queue sooner."""
    rates = {size: size / max(stages) for size, stages in times.items()}
    limit = max(size for size, rate in rates.items() if rate >= _SLOWER * max(rates.values()))
    return {size: stages for size, stages in times.items() if size <= limit}


def window_size(rate: float, least_s: float, longest_s: float, share: float) -> tuple[int, float]:
    """Return the requests and the seconds of that share of a window."""
    seconds = share * min(max(least_s, _LEAST_REQUESTS / rate), longest_s)
    if rate * seconds < 1:  # A lone request is the lightest load there is, so wait no longer.
        return 1, seconds
    count = min(_MOST_REQUESTS, round(rate * seconds))
    return count, count / rate


class DeviceBench:
    """The job's cases as the batch sizes of a server, whose slots are opened as streams need."""

    def __init__(self, job: Job, workspace: Workspace) -> None:
        assert job.capacity
        self._job, self._limit_s, self._start = job, job.capacity.limit_s, time.monotonic()
        self._loader = SlotLoader(job, workspace)
        self._window_s = job.capacity.window_s(job.budget)
        self._longest_s = job.capacity.longest_window_s(job.budget)
        self._slots = [self._loader.open()]
        self._meter = MemoryMeter(self._slots[0].cuda)
        self._memory_mb: list[float | None] = []
        self._fill(self._slots[0])
        [first] = self._slots
        self.times = _worthwhile({size: first.times(size) for size in first.trips})
        self.no_graph_reason = first.no_graph_reason
        self.sending_share, self._seeds = 0.0, itertools.count(1)
        self.shared: Disturbance | None = None

    def _fill(self, slot: DeviceSlot) -> None:
        self._loader.add_sharing(slot, self._job.cases)
        slot.lanes[-1].engine.keep_kernels()
        lanes = [lane for known in self._slots if known is not slot for lane in known.lanes]
        self._memory_mb.append(self._meter.grown_mb([*lanes, *slot.lanes]))

    def _log(self, streams: int, text: str) -> None:
        print(f"{time.monotonic() - self._start:.1f} s, streams={streams}: {text}")

    def memory_mb(self, streams: int) -> float | None:
        return self._memory_mb[self._loader.slots_for(streams) - 1]

    def server(self, streams: int) -> Server:
        while len(self._slots) < self._loader.slots_for(streams):
            slot = self._loader.open()
            self._fill(slot)
            self._slots.append(slot)
        return Server(self._slots[: self._loader.slots_for(streams)], self.times, streams)

    def throughput(self, streams: int) -> float | None:
        if streams > (_MOST_STREAMS if self._job.target.kind == "gpu" else 1):
            return None
        try:
            self.server(streams)
        except StepError as error:
            if streams == 1 or error.fault != Fault.MEMORY:
                raise
            self._log(streams, error.reason)
            return None
        count, rate = _FLOODED_BATCHES * streams * max(self.times), 0.0
        for _ in range(2):  # The first flood tells how many requests last for a while.
            count = min(_MOST_REQUESTS, max(count, int(rate * self._window_s / 5)))
            rate = serve(self.server(streams), np.zeros(count), math.inf).throughput
        self._log(streams, f"{rate:.5g}/s in full batches")
        return rate

    def window(self, streams: int, rate: float, brief: bool) -> Window:
        share = 0.5 if brief else 1
        count, span_s = window_size(rate, self._window_s, self._longest_s, share)
        seed = next(self._seeds)
        arrivals = poisson_arrivals(count, count / span_s, seed)
        patience_s = 2 * self._limit_s + span_s / 20
        with watched(self._job, _SENSORS_S) as readings:
            server = self.server(streams)
            served = serve(server, arrivals, span_s, patience_s, pause=self._loader.pause)
        self.sending_share = served.sending_share
        if disturbance(readings) == Disturbance.SHARED:  # Throttling is part of the capacity.
            self.shared = Disturbance.SHARED
        latencies_ms = thinned(served.latencies_ms)
        window = Window(rate, span_s, latencies_ms, served.mean_batch, readings, seed, count)
        sensors = {key: readings.get(key) for key in ("power_w", "temperature_c")}
        shown = "".join(f", {key} {value:.0f}" for key, value in sensors.items() if value)
        self._log(streams, f"at {rate:.5g}/s: p99 {p99_ms([window]):.4g} ms{shown}")
        return window
