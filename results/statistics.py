"""From the samples of several passes to a latency and its interval.

Iterations within a process are correlated, so only the passes count as evidence. Latencies vary by
ratios, so intervals are made on a logarithmic scale, where they cannot reach below zero.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
from scipy.special import ndtri, stdtrit

from agents.worker.contract import Status, TimingCache
from inventory.backends import backend_of
from results.rows import grouped, groups_by
from results.work import is_capacity

# A percentile is reported only when this many samples lie beyond it.
_TAIL_SAMPLES = 3
# A GPU's passes can agree to 0.01%, while all of them lie 0.1% off its level over minutes.
NARROWEST_PCT = 0.25
# Standard deviations to allow for where a store has measured none. Four builds of ResNet-18 on an
# H100 had 0.92%. Eight unchanged runs of a virtual CPU lay between 0.58 and 0.68 ms.
BUILD_SPREAD_PCT = 1.0
RUN_SPREAD_PCT, CPU_RUN_SPREAD_PCT = NARROWEST_PCT, 6.0
# A store's own spread takes the default's place from this many degrees of freedom.
_ENOUGH_FREEDOM = 3
# It is taken a tenth wider, as the defaults are, which keeps wrong verdicts under 1 in 20.
_HEADROOM = 1.1**2
_FREEDOM_OF_A_DEFAULT = 1000
# A difference between two runs of this many times the usual one is a change, not noise.
_CHANGE_FACTOR = 5
# A change in latency is taken to move a capacity at most this many times as far.
_MOST_LEVERAGE = 3
CAPACITY_WITH_INTERVAL = ("capacity_per_s", "capacity_low_per_s", "capacity_high_per_s")
# Engines that were built from one timing cache have the same kernels, and so the same luck.
NEW_TIMINGS = TimingCache.NEW.value
OLD_TIMINGS = TimingCache.REUSED.value, TimingCache.GIVEN.value


@dataclass(frozen=True)
class Estimate:
    """A positive quantity: its logarithm, that logarithm's variance, and the degrees of freedom."""

    log: float
    variance: float
    freedom: float

    @property
    def value(self) -> float:
        return math.exp(self.log)

    def interval(self) -> tuple[float, float] | tuple[None, None]:
        """Return the 95% Student t interval, or Nones if there was only one observation."""
        if self.freedom < 1:
            return None, None
        half = float(stdtrit(self.freedom, 0.975)) * math.sqrt(self.variance)
        return math.exp(self.log - half), math.exp(self.log + half)

    def over(self, other: Estimate) -> Estimate:
        """Return the ratio of two independent estimates, with Welch's degrees of freedom."""
        parts = [(self.variance, self.freedom), (other.variance, other.freedom)]
        return _with_variances(self.log - other.log, parts)

    def widened(self, *spreads: Spread) -> Estimate:
        """Return the same value, with these independent spreads added to its error."""
        parts = [(part.variance, part.freedom) for part in spreads if part.variance]
        return _with_variances(self.log, [(self.variance, self.freedom), *parts])


@dataclass(frozen=True)
class Spread:
    """The variance of a latency's logarithm from one cause, and its degrees of freedom."""

    variance: float
    freedom: float = _FREEDOM_OF_A_DEFAULT


def estimate(medians: Sequence[float]) -> Estimate:
    """Estimate the geometric mean of independent observations."""
    logs, count = np.log(medians), len(medians)
    variance = float(logs.var(ddof=1)) / count if count > 1 else 0.0
    return Estimate(float(logs.mean()), variance, count - 1)


def reported(medians: Sequence[float]) -> Estimate:
    """Estimate a latency, with an interval no narrower than `NARROWEST_PCT`."""
    own = estimate(medians)
    if own.freedom < 1:
        return own
    least_error = math.log1p(NARROWEST_PCT / 100) / float(stdtrit(own.freedom, 0.975))
    return replace(own, variance=max(own.variance, least_error**2))


def estimate_from_row(median: float, high: float | None, passes: int | None) -> Estimate:
    """Recover an estimate from a stored median and the upper end of its interval."""
    if high is None or not passes or passes < 2:
        return Estimate(math.log(median), 0.0, 0)
    error = math.log(high / median) / float(stdtrit(passes - 1, 0.975))
    return Estimate(math.log(median), error**2, passes - 1)


def observations(row: Mapping[str, Any]) -> int:
    """Count what a row's interval is over: its builds if it has several, or else its passes."""
    return row["builds"] if (row["builds"] or 1) > 1 else row["passes"]


def latency_of(row: Mapping[str, Any]) -> Estimate:
    """Recover the estimate of a stored row's latency."""
    return estimate_from_row(row["median_ms"], row["median_high_ms"], observations(row))


def cost_of(row: Mapping[str, Any]) -> Estimate | None:
    """Estimate what a row is judged by: its latency, or a capacity row's ms for each request.

    Return None if it was not measured, or if it held no rate.
    """
    if not is_capacity(row):
        return latency_of(row) if row["median_ms"] else None
    rate, low, high = _values(row, CAPACITY_WITH_INTERVAL)
    if not rate:
        return None
    if not (low and high):
        return Estimate(math.log(1000 / rate), 0.0, 0)
    # The interval need not be even, so its longer side counts.
    error = math.log(max(high / rate, rate / low)) / float(ndtri(0.975))
    return Estimate(math.log(1000 / rate), error**2, _FREEDOM_OF_A_DEFAULT)


def geometric_mean(parts: Sequence[Estimate]) -> Estimate:
    """Average independent estimates, with the uncertainty that their own errors give."""
    if len(parts) == 1:
        return parts[0]
    variances = [(part.variance / len(parts) ** 2, part.freedom) for part in parts]
    return _with_variances(statistics.fmean(part.log for part in parts), variances)


def pooled(units: Sequence[Estimate]) -> Estimate:
    """Average identical devices. If they differ by more than their errors, widen the interval."""
    mean = geometric_mean(units)
    if len(units) < 2:
        return mean
    excess = float(np.var([unit.log for unit in units], ddof=1)) / len(units) - mean.variance
    if excess <= 0 or mean.freedom < 1:
        return mean
    return _with_variances(mean.log, [(mean.variance, mean.freedom), (excess, len(units) - 1)])


def _with_variances(log: float, parts: Sequence[tuple[float, float]]) -> Estimate:
    """Add variances, each with its degrees of freedom, by the Welch-Satterthwaite rule."""
    total, least = math.fsum(variance for variance, _ in parts), min(free for _, free in parts)
    if not total or least < 1:
        return Estimate(log, total, least)
    shares = math.fsum((variance / total) ** 2 / free for variance, free in parts)
    return Estimate(log, total, max(least, 1 / shares))


class Allowance:
    """What a row's interval leaves out and a verdict must allow for: other builds, and other runs.

    It learns both spreads from a store's rows, given oldest first. Without any, it has defaults.
    """

    _BUILT = ("model", "precision", "shapes", "kind", "backend", "backend_version")
    _REPEATED = (
        *(*_BUILT, "model_hash", "profile", "input_values", "timing", "engine_hash", "runtime"),
        *("device", "driver_version", "power_mode", "clocks", "concurrency", "threads"),
    )
    # All that it reads of a row.
    COLUMNS = (
        *_REPEATED,
        "run_id",
        "status",
        "conditions",
        "median_ms",
        "builds",
        "build_spread_pct",
        *("capacity_limit_ms", "capacity_per_s", "samples_per_s", "timing_cache"),
    )

    def __init__(self, rows: Iterable[Mapping[str, Any]] = ()) -> None:
        good = [row for row in rows if row.get("status") == Status.OK and row.get("median_ms")]
        rebuilt = [
            row for row in good if is_rebuilt(row) and row.get("build_spread_pct") is not None
        ]
        self._rebuilt = groups_by(rebuilt, lambda row: _values(row, self._BUILT))
        self._least = max(_squared(BUILD_SPREAD_PCT), _build_spread(rebuilt).variance)
        self._repeated = groups_by(good, lambda row: _values(row, self._REPEATED))
        self._run_spreads: dict[tuple[Any, float], Spread] = {}

    def between_builds(self, row: Mapping[str, Any]) -> Spread:
        """Return how one build of the row's case differs from the mean of all possible builds."""
        if not backend_of(row.get("backend")).builds_engines:
            return Spread(0)
        own = _build_spread(self._rebuilt.get(_values(row, self._BUILT), []))
        if own.freedom < _ENOUGH_FREEDOM:
            own = Spread(max(self._least, own.variance))
        return _levered(own, row)

    def between_runs(self, row: Mapping[str, Any]) -> Spread:
        """Return how one run of the row's engine on its device differs from the mean of many."""
        times_host = row.get("kind") == "cpu" or "enqueue-bound" in (row.get("conditions") or "")
        default = _squared(CPU_RUN_SPREAD_PCT if times_host else RUN_SPREAD_PCT)
        key = _values(row, self._REPEATED)
        if (key, default) not in self._run_spreads:
            self._run_spreads[key, default] = _run_spread(self._repeated.get(key, []), default)
        return _levered(self._run_spreads[key, default], row)

    def between(
        self, ours: Sequence[Mapping[str, Any]], theirs: Sequence[Mapping[str, Any]]
    ) -> tuple[Spread, Spread]:
        """Return what builds, and what runs, add to the ratio of two sides' geometric means.

        An engine that both sides ran cancels. So does a run on one device, whose jobs take turns.
        """
        weighted = [
            (row, sign / len(side), number)
            for sign, side in ((1, ours), (-1, theirs))
            for number, row in enumerate(side, 1)
        ]
        engines = [{row.get("engine_hash") for row in side} - {None} for side in (ours, theirs)]

        def luck(part: tuple[Mapping[str, Any], float, int]) -> object:
            engine = part[0].get("engine_hash")
            if _used_timing_cache(part[0]) and not all(engine in side for side in engines):
                return part[1]  # All such engines of a side count as one build.
            return engine or part[1:]

        builds = grouped((part for part in weighted if not is_rebuilt(part[0])), luck)
        runs = grouped(weighted, lambda part: _values(part[0], ("run_id", "device")))

        def total(groups: list[list[Any]], of: Callable[[Mapping[str, Any]], Spread]) -> Spread:
            shares = [(math.fsum(part[1] for part in g) ** 2, of(g[0][0])) for g in groups]
            counted = [(share, one) for share, one in shares if share * one.variance]
            # The sides' spreads are often one estimate, so their degrees of freedom do not add up.
            freedom = min((one.freedom for _, one in counted), default=_FREEDOM_OF_A_DEFAULT)
            return Spread(math.fsum(share * one.variance for share, one in counted), freedom)

        return total(builds, self.between_builds), total(runs, self.between_runs)

    def ratio(self, row: Mapping[str, Any], baseline: Mapping[str, Any]) -> Estimate:
        """Return a row's latency over a baseline's, with an interval that can bear a verdict."""
        return latency_of(row).over(latency_of(baseline)).widened(*self.between([row], [baseline]))


def _values(row: Mapping[str, Any], columns: Sequence[str]) -> tuple[Any, ...]:
    return tuple(map(row.get, columns))


def _squared(percent: float) -> float:
    return (percent / 100) ** 2


def is_rebuilt(row: Mapping[str, Any]) -> bool:
    """Tell whether the row's own interval is over several builds already."""
    return (row.get("builds") or 1) > 1 and not (is_capacity(row) or _used_timing_cache(row))


def _used_timing_cache(row: Mapping[str, Any]) -> bool:
    return row.get("timing_cache") in (NEW_TIMINGS, *OLD_TIMINGS)


def _levered(spread: Spread, row: Mapping[str, Any]) -> Spread:
    """A server that must idle half of the time to hold its limit loses 2% for 1% of latency."""
    rate, full = row.get("capacity_per_s"), row.get("samples_per_s")
    if not (rate and full):
        return spread
    leverage = min(max(full / rate, 1), _MOST_LEVERAGE)
    return replace(spread, variance=spread.variance * leverage**2)


def _build_spread(rebuilt: Sequence[Mapping[str, Any]]) -> Spread:
    freedom = sum(row["builds"] - 1 for row in rebuilt)
    squares = sum((row["builds"] - 1) * _squared(row["build_spread_pct"]) for row in rebuilt)
    return Spread(_HEADROOM * squares / freedom if freedom else 0, freedom)


def _run_spread(repeated: Sequence[Mapping[str, Any]], default: float) -> Spread:
    """Estimate from successive runs, so that a lasting change counts once at most."""
    medians = {row.get("run_id"): row["median_ms"] for row in repeated}
    steps = [abs(math.log(after / before)) for before, after in pairwise(medians.values())]
    usual = max(statistics.median(steps or [0]), math.sqrt(default))
    squares = [step**2 for step in steps if step <= _CHANGE_FACTOR * usual]
    freedom = len(squares) * 2 / 3  # Successive differences overlap.
    if freedom < _ENOUGH_FREEDOM:
        return Spread(default)
    return Spread(_HEADROOM * statistics.fmean(squares) / 2, freedom)


def supports_percentile(samples: int, rank: int) -> bool:
    """Tell whether enough of so many samples lie beyond a percentile to report it."""
    return samples * (100 - rank) >= _TAIL_SAMPLES * 100


def spreads(builds: Sequence[Sequence[float]]) -> tuple[float | None, float]:
    """Return the standard deviations between builds and within them, in percent.

    Each build has the same number of medians. Passes scatter the builds' means too, and that part
    is taken out of the first figure.
    """
    logs = np.log(builds)
    within = float(logs.var(axis=1, ddof=1).mean())
    if len(logs) < 2:
        return None, 100 * math.sqrt(within)
    between = float(logs.mean(axis=1).var(ddof=1)) - within / logs.shape[1]
    return 100 * math.sqrt(max(between, 0)), 100 * math.sqrt(within)


def latency_columns(
    passes: Sequence[Sequence[float]],
    batch: int,
    builds: int = 1,
    medians: Sequence[float] | None = None,
) -> dict[str, float | int | None]:
    """Compute a row's latency columns from the samples of its passes.

    The passes took several `builds` in turn, and each build is then one observation.
    """
    medians = medians or [float(np.median(samples)) for samples in passes]
    if builds > 1:
        medians = [estimate(medians[build::builds]).value for build in range(builds)]
    latency = reported(medians)
    low, high = latency.interval()
    every = np.concatenate(passes)
    # Each pass weighs the same here too, though a fast one fits in more iterations.
    mean = float(np.mean([np.mean(samples) for samples in passes]))

    def percentile(rank: int) -> float | None:
        supported = supports_percentile(every.size, rank)
        return float(np.percentile(every, rank)) if supported else None

    return {
        "median_ms": latency.value,
        "median_low_ms": low,
        "median_high_ms": high,
        "mean_ms": mean,
        "min_ms": float(every.min()),
        "p90_ms": percentile(90),
        "p99_ms": percentile(99),
        "samples_per_s": batch * 1000 / latency.value,
        "passes": len(passes),
        "iterations": int(every.size),
    }
