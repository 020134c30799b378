"""Find the highest rate that a server holds within a p99 limit, and confirm it once it is warm."""

from __future__ import annotations

import math
from dataclasses import dataclass
from statistics import fmean, geometric_mean
from typing import Protocol, Sequence

import numpy as np

from agents.worker.contract import LONGEST_WARMING_S, RISE_S, Pass
from agents.worker.timing.long_run import Queue
from agents.worker.timing.paced import poisson_arrivals
from agents.worker.timing.server import BatchTimes

_FIRST_TRY = 0.85  # Of the throughput in full batches.
_LIGHTEST = 0.005  # Of the time. So few requests hardly ever meet, so a lighter load is no better.
_COARSE = 1.04  # The search ends on a bracket this wide. A further stream has to gain as much.
_STEP, _LONGEST_STRIDE = 1.015, 4
_LONGEST_DROP = 1.13  # After a rate that did not hold, so that a spell of noise costs little.
_LEAST_WINDOWS, _HELD_WINDOWS = 18, 5
_LEVEL_C, _LEVEL_POWER = 1.0, 0.04
_RISE_WINDOWS = 12
_FEW_REQUESTS = 8000  # A window with fewer tells too little of a long run's bursts.
_LUCKY_REQUESTS = 1000  # With fewer, it may pass at any rate.


@dataclass(frozen=True)
class Window:
    """A stretch of random arrivals at one rate."""

    rate: float
    seconds: float
    latencies_ms: list[float]  # Empty if the server fell behind.
    mean_batch: float
    readings: Pass
    seed: int
    requests: int


class Bench(Protocol):
    """A device under a server."""

    times: dict[int, BatchTimes]

    def throughput(self, streams: int) -> float | None:
        """Return the requests a second in full batches, or None if it cannot have those streams."""

    def window(self, streams: int, rate: float, brief: bool) -> Window: ...


@dataclass(frozen=True)
class HighestRate:
    """The rate that was held, or 0. Windows passed and failed by turns between `low` and `high`."""

    rate: float
    low: float
    high: float
    streams: int
    held: Sequence[Window]
    settled: bool | None = None


def p99_ms(windows: Sequence[Window]) -> float:
    if not all(window.latencies_ms for window in windows):
        return math.inf
    return float(np.percentile(np.concatenate([window.latencies_ms for window in windows]), 99))


def highest_rate(
    bench: Bench, limit_ms: float, warming_s: float = 0, rise_s: float = RISE_S
) -> HighestRate:
    """Add streams while that helps. Confirm the best, after `warming_s` of load at the least.

    A temperature is level once it has not risen for `rise_s`.
    """
    best, streams, lightest = 0.0, 0, _LIGHTEST / sum(bench.times[min(bench.times)])
    while throughput := bench.throughput(streams + 1):
        found = _bisect(bench, streams + 1, limit_ms, max(best * _COARSE, lightest), throughput)
        if not found:
            break
        best, streams = found, streams + 1
    if not best:
        return HighestRate(0, 0, 0, 1, ())
    windows, settled = _until_settled(bench, streams, limit_ms, best, lightest, warming_s, rise_s)
    rate, step = geometric_mean(window.rate for window in _last_third(windows)), _STEP
    worked_out = _worked_out(bench, streams, limit_ms, windows, lightest)
    rate, windows = min([rate, *worked_out[1:2]]), _as_warm_as_the_last(windows)
    while rate >= lightest:
        held = _hold(bench, streams, limit_ms, rate)
        windows += held
        if p99_ms(held) <= limit_ms:
            telling = [w for w in windows if not worked_out or w.requests >= _LUCKY_REQUESTS]
            failed = [w.rate for w in windows if p99_ms([w]) > limit_ms]
            passed = [w.rate for w in telling if p99_ms([w]) <= limit_ms]
            low = min([rate, *failed, *worked_out]) / _STEP
            high = max([rate, *passed, *worked_out]) * _STEP
            return HighestRate(rate, low, high, streams, held, settled)
        rate, step = rate / step, min(step**2, _LONGEST_DROP)
    return HighestRate(0, 0, best, streams, (), settled)


def _bisect(bench: Bench, streams: int, limit_ms: float, least: float, most: float) -> float:
    """Return about the highest rate that passes, or 0 if not even `least` does."""

    def passes(rate: float) -> bool:
        # Twice, as one stall of the host would send the search the wrong way.
        return any(p99_ms([bench.window(streams, rate, True)]) <= limit_ms for _ in range(2))

    if least >= most or (streams > 1 and not passes(least)):
        return 0
    low, high = least if streams > 1 else 0, most
    rate = _FIRST_TRY * most if low < _FIRST_TRY * most else (low + high) / 2
    while high > max(low * _COARSE, least):
        low, high = (rate, high) if passes(rate) else (low, rate)
        rate = max(least, (low + high) / 2 if low or high > most / 4 else high / 4)
    return low


def _worked_out(
    bench: Bench, streams: int, limit_ms: float, windows: list[Window], least: float
) -> list[float]:
    """Return a long run's low, likely and high rate, or none if the windows can tell them."""
    last = [window for window in windows if window.latencies_ms][-(_LEAST_WINDOWS // 3) :]
    if not last or last[-1].requests >= _FEW_REQUESTS:
        return []
    seen = [(poisson_arrivals(w.requests, w.rate, w.seed), w.latencies_ms) for w in last]
    queue = Queue(bench.times, streams).fitted(seen, limit_ms)
    return queue.highest_rates(limit_ms, least, 2 * max(window.rate for window in last))


def _until_settled(
    bench: Bench,
    streams: int,
    limit_ms: float,
    rate: float,
    least: float,
    warming_s: float,
    rise_s: float,
) -> tuple[list[Window], bool | None]:
    """Follow the limit up and down while the device warms, and tell whether that has ended."""
    windows: list[Window] = []
    run = 0  # How many windows in a row have passed or, below zero, failed.
    while True:
        windows.append(bench.window(streams, rate, False))
        passed = p99_ms(windows[-1:]) <= limit_ms
        run = max(run, 0) + 1 if passed else min(run, 0) - 1
        stride = min(2 ** max(0, abs(run) - 2), _LONGEST_STRIDE)
        rate = max(least, rate * _STEP ** (stride if passed else -stride))
        spent_s = sum(window.seconds for window in windows)
        if len(windows) >= _LEAST_WINDOWS and spent_s >= min(warming_s, LONGEST_WARMING_S):
            level = _level(windows, rise_s)
            if level is not False or spent_s >= LONGEST_WARMING_S:
                return windows, level


def _last_third(windows: list[Window]) -> list[Window]:
    return windows[-(len(windows) // 3) :]


def _as_warm_as_the_last(windows: list[Window]) -> list[Window]:
    """Leave out the warming. A host's noise comes in spells, so the interval needs all the rest."""
    celsius = [window.readings.get("temperature_c") or 0 for window in windows]
    warm = min(celsius[-len(_last_third(windows)) :]) - _LEVEL_C
    return windows[next(index for index, degrees in enumerate(celsius) if degrees >= warm) :]


def _level(windows: list[Window], rise_s: float) -> bool | None:
    """Tell whether power and temperature are level, or None if neither is known.

    A fixed share of all the windows is looked at, so that a slow rise adds up and is seen.
    """
    verdicts = []
    if watts := _early_and_late(_last_third(windows), "power_w"):
        verdicts.append(abs(watts[1] - watts[0]) < _LEVEL_POWER * watts[1])
    if celsius := _early_and_late(_last_third(windows), "temperature_c"):
        verdicts.append(abs(celsius[1] - celsius[0]) < _LEVEL_C)
    count = max(_RISE_WINDOWS, round(rise_s / windows[-1].seconds))
    if celsius := _early_and_late(windows[-count:], "temperature_c"):
        rise_c = round(celsius[1] - celsius[0], 6)  # A whole degree must not come out as 0.999.
        verdicts.append(len(windows) >= count and rise_c < _LEVEL_C)
    return all(verdicts) if verdicts else None


def _early_and_late(windows: Sequence[Window], key: str) -> tuple[float, float] | None:
    values = [value for w in windows if isinstance(value := w.readings.get(key), (int, float))]
    third = max(1, len(values) // 3)
    return (fmean(values[:third]), fmean(values[-third:])) if len(values) > 1 else None


def _hold(bench: Bench, streams: int, limit_ms: float, rate: float) -> list[Window]:
    """Hold the rate, but stop once so many requests were late that the rest cannot mend it."""
    held: list[Window] = []
    late = 0.0
    while len(held) < _HELD_WINDOWS and late <= 0.01 * _HELD_WINDOWS:
        held.append(bench.window(streams, rate, False))
        latencies_ms = held[-1].latencies_ms
        late += float(np.mean(np.greater(latencies_ms, limit_ms))) if latencies_ms else 1
    return held
