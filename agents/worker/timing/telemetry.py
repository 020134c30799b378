"""Read a device's sensors and memory while it is timed, and tell what disturbed it."""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import ContextManager, Iterator, Sequence, cast

import numpy as np

from agents.worker.contract import Disturbance, Job, Pass
from agents.worker.timing.cuda import Cuda
from agents.worker.timing.lane import Lane
from inventory.probe import watch_device

# A power cap is how a device runs a heavy model: dropping those passes would flatter it.
POWER_CAP = "power cap"
_STALL_RATIO, _STALL_MS, _STALL_SAMPLES = 1.5, 0.05, 20


def watched(job: Job, interval_s: float | None = None) -> ContextManager[Pass]:
    """Watch the sensors during a block, if the job asks for that. Readings appear as it ends."""
    if not job.budget.telemetry:
        return contextlib.nullcontext(Pass())
    return _reading(job, False, interval_s)


def metered(job: Job) -> ContextManager[Pass]:
    """Watch the sensors for seconds, with `power_w` from the energy counter if there is one."""
    return _reading(job, True)


@contextlib.contextmanager
def _reading(job: Job, metering: bool, interval_s: float | None = None) -> Iterator[Pass]:
    readings: Pass = {}
    with watch_device(job.target.uuid, job.target.kind == "cpu", metering, interval_s) as watch:
        yield readings
    readings.update(cast(Pass, watch.summary()))


def is_capped(readings: Pass) -> bool:
    return POWER_CAP in (readings.get("throttle_reasons") or ())


def disturbance(readings: Pass, replays_ms: Sequence[float] = ()) -> Disturbance | None:
    """Tell why to measure a pass again. `replays_ms` are of a graph that had the GPU alone."""
    if readings.get("other_processes") or readings.get("other_cores"):
        return Disturbance.SHARED
    if set(readings.get("throttle_reasons") or ()) - {POWER_CAP}:
        return Disturbance.THROTTLED
    if len(replays_ms) >= _STALL_SAMPLES:
        # A process that NVML does not list still takes its time slices.
        middle, high = np.percentile(replays_ms, (50, 90))
        if high > max(_STALL_RATIO * middle, middle + _STALL_MS):
            return Disturbance.STALLED
    return None


class MemoryMeter:
    """Measures the memory that engines take. It has to be made before they are loaded.

    Where the GPU shares the host's memory, its free memory moves with the page cache and with every
    other program. There, add up what the backend and this process account for.
    """

    def __init__(self, cuda: Cuda | None) -> None:
        self._cuda, self._shared = cuda, bool(cuda and cuda.shares_host_memory())
        self._before = self._used_bytes()

    def grown_mb(self, lanes: Sequence[Lane]) -> float | None:
        grown = self._used_bytes() - self._before
        if self._shared:  # Lanes may share an engine or a stream.
            held = [engine.held_bytes() for engine in {lane.engine for lane in lanes}]
            if None in held:
                return None
            streams = {lane.cuda for lane in lanes if lane.cuda}
            grown += sum(filter(None, held)) + sum(cuda.allocated_bytes() for cuda in streams)
        grown -= sum(lane.flush_bytes for lane in lanes)
        return grown / 2**20 if grown > 0 else None

    def _used_bytes(self) -> int:
        if self._cuda and not self._shared:
            return -self._cuda.free_bytes()
        field = "RssAnon:" if self._shared else "VmRSS:"
        return int(Path("/proc/self/status").read_text().split(field)[1].split()[0]) * 1024
