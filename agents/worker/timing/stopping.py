"""The rules that end a warm-up, the sampling of a pass, and the passes of a measurement."""

from __future__ import annotations

import math
import time
from dataclasses import dataclass
from statistics import median, median_grouped, stdev
from typing import Callable, Iterator, Sequence

from agents.worker.contract import COARSEST_TICK_MS, TextEnum, TimingPass
from agents.worker.settings import Budget

Clock = Callable[[], float]

# Plain launches and CPUs vary far more from process to process than CUDA graphs do.
_PASSES_WITHOUT_GRAPHS = 5
_MOST_KEPT = 100_000
_DRIFT_NEEDS_S = 10
_WINDOW_SAMPLES, _WINDOW_GROWTH = 3, 1.5
# Shares of the asked interval that a trend, and one pass's own error, may take.
_TREND_SHARE, _ERROR_SHARE = 1 / 4, 1 / 3
_SHARE_BY_PASSES = {3: 1 / 2, 4: 3 / 4}
# A 99th percentile needs this many samples. They are taken if they fit in a minute.
_TAIL_SAMPLES = 300
_SLOWEST_TAIL_S = 60 / _TAIL_SAMPLES
MOST_TAIL_S = 2 * _SLOWEST_TAIL_S  # For each sample, if a device slows down on the way.
_STUDENT_T = (12.706, 4.303, 3.182, 2.776, 2.571)


class StoppedBy(TextEnum):
    """Why a measurement took no more passes: the values of `stopped_by`."""

    INTERVAL = "interval"  # Its confidence interval was as narrow as asked.
    TIME_LIMIT = "time limit"
    PASSES = "passes"


@dataclass(frozen=True)
class Sampled:
    """The latencies of a pass. A long one keeps an evenly spaced part of those it has `drawn`."""

    samples_ms: list[float]
    drawn: int
    seconds: float
    tail_s: float = 0  # The part of the time that only the 99th percentile needed.

    @property
    def drift_pct(self) -> float | None:
        tenth = len(self.samples_ms) // 10
        if self.seconds < _DRIFT_NEEDS_S or not tenth:
            return None
        return 100 * (median(self.samples_ms[-tenth:]) / median(self.samples_ms[:tenth]) - 1)


NO_SAMPLES = Sampled([], 0, 0)


def warm_up(
    latencies: Iterator[float], budget: Budget, now: Clock = time.monotonic, rested_s: float = 0
) -> Sampled | None:
    """Run until three windows in a row agree. Return None if they still trend at the limit.

    If the first three agree, the device was level already, and the last two come back as samples.
    Windows grow while they disagree, so that a slow ramp does not pass for a level. A GPU that
    has rested comes back in flat steps, which would: so it runs for as long as it rested before
    any sample is kept. The first window is never kept, and so is part of that lead-in.
    """
    fixed_s, lead_in_s = budget.warmup_s, min(rested_s - budget.window_s, budget.lead_in_s)
    end = now() + (lead_in_s if fixed_s is None else fixed_s)
    while now() < end:
        next(latencies)
    if fixed_s is not None:
        return NO_SAMPLES
    end, length = now() + budget.max_warmup_s, budget.window_s
    windows: list[list[float]] = []
    ends: list[float] = []
    while now() < end:
        window: list[float] = []
        until = min(now() + length, end)
        while now() < until or (len(window) < _WINDOW_SAMPLES and now() < end):
            window.append(next(latencies))
        if len(window) >= _WINDOW_SAMPLES:
            windows.append(window)
            ends.append(now())
        if len(windows) >= 3:
            if _level(windows[-3:], budget):
                level = windows[1] + windows[2]
                return (
                    Sampled(level, len(level), ends[2] - ends[0]) if len(ends) == 3 else NO_SAMPLES
                )
            length *= _WINDOW_GROWTH
    return NO_SAMPLES if len(windows) < 3 else None  # Inferences so slow that no trend can be seen.


def sample(
    latencies: Iterator[float],
    budget: Budget,
    now: Clock = time.monotonic,
    head: Sampled = NO_SAMPLES,
    least: int = 0,
) -> Sampled:
    """Sample on from `head`. Unless inferences are too slow, draw `least` or more."""
    start = now() - head.seconds
    end = start + (budget.max_seconds if budget.seconds is None else budget.seconds)
    look = start + budget.min_seconds if budget.seconds is None else math.inf
    most = math.inf if budget.max_iterations is None else budget.max_iterations
    kept, drawn, stride = head.samples_ms[:], head.drawn, 1
    while drawn < budget.min_iterations or (drawn < most and now() < end):
        latency = next(latencies)
        if not drawn % stride:
            kept.append(latency)
        drawn += 1
        if len(kept) > _MOST_KEPT:
            kept, stride = kept[::2], 2 * stride
        if drawn >= max(budget.min_iterations, budget.wanted_iterations) and now() >= look:
            if _precise(kept, budget):
                break
            look = start + (now() - start) * _WINDOW_GROWTH
    enough_at = last_at = now()
    # The median decides, since one stall must not cost the percentile that would show it.
    affordable = drawn < least and median(kept) / 1000 + budget.idle_s <= _SLOWEST_TAIL_S
    while affordable and drawn < least and last_at - enough_at < least * MOST_TAIL_S:
        kept.append(next(latencies))
        drawn, last_at = drawn + 1, now()
    return Sampled(kept, drawn, last_at - start, last_at - enough_at)


def has_fixed_length(budget: Budget) -> bool:
    return budget.seconds is not None or budget.max_iterations is not None


def tail_samples(passes: Sequence[TimingPass], budget: Budget, builds: int, on_cpu: bool) -> int:
    """Return the samples that the next pass owes to a 99th percentile, after these `passes`.

    The passes that are certain to run share them. `quick`, and a fixed length, owe none.
    """
    if has_fixed_length(budget) or budget.wanted_iterations * budget.min_passes < _TAIL_SAMPLES:
        return 0
    expected: TimingPass = {"cuda_graph": budget.cuda_graph and not on_cpu}
    certain = least_passes(passes or [expected], budget) * builds
    return math.ceil(_TAIL_SAMPLES / certain / budget.streams) if len(passes) < certain else 0


def pass_median(samples: Sequence[float]) -> float:
    """Interpolate between the clock's ticks. On a tick, all passes would agree exactly."""
    values = sorted(set(samples))
    tick = min((high - low for low, high in zip(values, values[1:])), default=math.inf)
    return median_grouped(samples, tick) if tick <= COARSEST_TICK_MS else median(samples)


def least_passes(passes: Sequence[TimingPass], budget: Budget) -> int:
    graphs = all(timed["cuda_graph"] for timed in passes)
    return budget.passes or max(budget.min_passes, 0 if graphs else _PASSES_WITHOUT_GRAPHS)


def why_enough(passes: Sequence[TimingPass], budget: Budget, builds: int = 1) -> StoppedBy | None:
    """Tell why a measurement needs no more passes, or None while it does."""
    if len(passes) < least_passes(passes, budget) * builds:
        return None
    # Between builds, no number of passes narrows the interval.
    if budget.passes or builds > 1 or not budget.limit_s:
        return StoppedBy.PASSES
    error = stdev(math.log(timed["median_ms"]) for timed in passes) / math.sqrt(len(passes))
    share = 100 * math.expm1(student_t(len(passes) - 1) * error) / budget.interval_pct
    if sum(timed["spent_s"] for timed in passes) >= budget.limit_s:
        return StoppedBy.INTERVAL if share <= 1 else StoppedBy.TIME_LIMIT
    # A few passes can agree by luck. Stopping on that would leave the truth outside too often.
    return StoppedBy.INTERVAL if share <= _SHARE_BY_PASSES.get(len(passes), 1) else None


def student_t(freedom: int) -> float:
    """Return Student's 97.5% quantile. A board that runs an exported folder has no SciPy."""
    if freedom <= len(_STUDENT_T):
        return _STUDENT_T[freedom - 1]
    terms = (1.95996, 2.37227, 2.82250, 2.55585, 1.58953)  # The Cornish-Fisher expansion.
    return sum(term / freedom**power for power, term in enumerate(terms))


def _precise(samples: list[float], budget: Budget) -> bool:
    half = len(samples) // 2
    tight = _error(samples) <= _ERROR_SHARE * budget.interval_pct / 100 * median(samples)
    return tight and _level([samples[:half], samples[half:]], budget)


def _level(windows: Sequence[list[float]], budget: Budget) -> bool:
    """Whether their medians differ by no more than noise. A ramp would widen an earlier error."""
    medians = [median(window) for window in windows]
    allowed = _TREND_SHARE * budget.interval_pct / 100 * medians[-1] + 2 * _error(windows[-1])
    return max(medians) - min(medians) <= allowed


def _error(samples: list[float]) -> float:
    """Half the 95% interval of their median, from its order statistics."""
    ordered = sorted(samples)
    rank = max(0, int(len(ordered) / 2 - math.sqrt(len(ordered))))
    return (ordered[-1 - rank] - ordered[rank]) / 2
