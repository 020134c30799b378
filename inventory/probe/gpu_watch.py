"""Sample a GPU through NVML while it is timed. It only reads, and never fails a measurement."""

from __future__ import annotations

import functools
import statistics
import threading
import time
from typing import Any, Callable

import pynvml

INTERVAL_S = 0.05
# The energy counter steps about ten times a second. Power is taken between two of its steps.
_COUNTER_POLL_S, _LEAST_STEPS = 0.01, 4
_PATIENCE_S = 5
# How far back a reading looks: one that is younger than this is partly of the time before.
_INSTANT_LOOKS_BACK_S, _AVERAGE_LOOKS_BACK_S = 0.125, 1.1
_POWER_INSTANT = 186
_SM_CLOCK, _MEMORY_CLOCK, _DIE = 1, 2, 0
_THROTTLING = {
    0x04: "power cap",
    0x08: "hardware slowdown",
    0x20: "temperature",
    0x40: "temperature",
    0x80: "power brake",
}
_COMBINED: dict[str, Callable[[list[Any]], Any]] = {
    "power_w": statistics.fmean,
    "temperature_c": max,
    "gpu_clock_mhz": statistics.median,
    "memory_clock_mhz": statistics.median,
    "gpu_memory_mb": max,
    "other_processes": max,
    "throttle_reasons": lambda masks: sorted(
        {name for bit, name in _THROTTLING.items() for mask in masks if mask & bit}
    ),
}


class GpuWatch:
    """A sampler of NVML. It has a thread of its own, as a call takes as long as an inference."""

    def __init__(self, uuid: str | None, metering: bool, interval_s: float | None = None) -> None:
        self._interval_s = interval_s or INTERVAL_S
        self._uuid, self._metering = uuid, metering
        self._ready, self._stop = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._readings: list[dict[str, Any]] = []
        self._steps: list[tuple[float, int]] = []
        self._trouble: str | None = None

    def __enter__(self) -> GpuWatch:
        try:
            self._thread.start()
        except RuntimeError as error:
            self._trouble = f"the GPU was not watched ({error})"
        else:
            self._ready.wait(_PATIENCE_S)
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        if self._thread.is_alive():
            self._thread.join(_PATIENCE_S)
        if self._thread.is_alive():
            self._trouble = "NVML did not answer"

    def summary(self) -> dict[str, Any]:
        found = {}
        for key, combine in _COMBINED.items():
            known = [reading[key] for reading in self._readings[:] if reading[key] is not None]
            found[key] = combine(known) if known else None
        steps = self._steps[1:]  # The first is where the counter stood, not when it stepped.
        if len(steps) >= _LEAST_STEPS:
            found["power_w"] = (steps[-1][1] - steps[0][1]) / (steps[-1][0] - steps[0][0]) / 1000
        trouble = self._trouble
        if not trouble and self._metering and found["power_w"] is None:
            trouble = "NVML tells no power of this device"
        if not trouble and found["other_processes"] is None:
            trouble = "NVML lists no processes here, so one that shares the GPU may go unseen"
        return {**found, "telemetry_trouble": trouble}

    def _run(self) -> None:
        try:
            device, board = handles(self._uuid)
            self._ready.set()
            start = due = time.monotonic()
            counting = self._metering and device is board
            while not self._stop.wait(_COUNTER_POLL_S if counting else self._interval_s):
                if counting:
                    self._count(board)
                if time.monotonic() >= due:
                    self._readings.append(_reading(device, board, time.monotonic() - start))
                    due = time.monotonic() + 5 * INTERVAL_S * counting
            if not self._readings or self._readings[-1]["power_w"] is None:
                age_s = time.monotonic() - start if self._readings else 0
                self._readings.append(_reading(device, board, age_s))
        except Exception as error:
            self._trouble = f"reading NVML failed ({type(error).__name__}: {error})"
        finally:
            self._ready.set()

    def _count(self, board: Any) -> None:
        millijoules = _asked(pynvml.nvmlDeviceGetTotalEnergyConsumption, board)
        if millijoules is not None and (not self._steps or millijoules != self._steps[-1][1]):
            self._steps.append((time.monotonic(), millijoules))


@functools.lru_cache
def handles(uuid: str | None) -> tuple[Any, Any]:
    """Return the device and the GPU that holds it. They differ only for a MIG slice."""
    pynvml.nvmlInit()
    device = pynvml.nvmlDeviceGetHandleByUUID(uuid)
    if str(uuid).startswith("MIG-"):
        return device, pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(device)
    return device, device


def _reading(device: Any, board: Any, age_s: float) -> dict[str, Any]:
    # In a container the process ids are not ours to recognise, so they are counted.
    processes = _asked(pynvml.nvmlDeviceGetComputeRunningProcesses, device)
    memory = _asked(pynvml.nvmlDeviceGetMemoryInfo, device)
    reasons = _asked(pynvml.nvmlDeviceGetCurrentClocksEventReasons, board)
    if reasons is None:  # Its name before driver 535.
        reasons = _asked(pynvml.nvmlDeviceGetCurrentClocksThrottleReasons, board)
    return {
        "power_w": _watts(board, age_s) if device is board else None,  # Slices share one sensor.
        "temperature_c": _asked(pynvml.nvmlDeviceGetTemperature, board, _DIE),
        "gpu_clock_mhz": _asked(pynvml.nvmlDeviceGetClockInfo, board, _SM_CLOCK),
        "memory_clock_mhz": _asked(pynvml.nvmlDeviceGetClockInfo, board, _MEMORY_CLOCK),
        "gpu_memory_mb": memory.used / 2**20 if memory else None,
        "other_processes": len(processes) - 1 if processes else None,
        "throttle_reasons": reasons,
    }


def _watts(board: Any, age_s: float) -> float | None:
    if age_s < _INSTANT_LOOKS_BACK_S:
        return None
    fields = _asked(pynvml.nvmlDeviceGetFieldValues, board, [_POWER_INSTANT])
    if fields is not None and not fields[0].nvmlReturn:
        return fields[0].value.uiVal / 1000 or None
    if age_s < _AVERAGE_LOOKS_BACK_S:
        return None
    return (_asked(pynvml.nvmlDeviceGetPowerUsage, board) or 0) / 1000 or None


def _asked(query: Callable[..., Any], *arguments: Any) -> Any:
    """Which queries a GPU answers depends on its model, its driver and our privileges."""
    try:
        return query(*arguments)
    except Exception:  # A function that an old driver lacks raises an error of another family.
        return None
