"""From the samples of several passes to a latency and its interval.

Iterations within a process are correlated, so only the passes count as evidence. Latencies vary by
ratios, so intervals are made on a logarithmic scale, where they cannot reach below zero.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.special import stdtrit

# A percentile is reported only when this many samples lie beyond it.
_TAIL_SAMPLES = 3
# A GPU's passes can agree to 0.01%, while all of them lie 0.1% off its level over minutes.
NARROWEST_PCT = 0.25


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
        """The 95% Student t interval."""
        if self.freedom < 1:
            return None, None
        half = float(stdtrit(self.freedom, 0.975)) * math.sqrt(self.variance)
        return math.exp(self.log - half), math.exp(self.log + half)

    def over(self, other: Estimate) -> Estimate:
        """The ratio of two independent estimates, with Welch's degrees of freedom."""
        variance, freedom = self.variance + other.variance, min(self.freedom, other.freedom)
        if variance and freedom >= 1:
            shares = sum((each.variance / variance) ** 2 / each.freedom for each in (self, other))
            freedom = max(freedom, 1 / shares)
        return Estimate(self.log - other.log, variance, freedom)


def estimate(medians: Sequence[float]) -> Estimate:
    logs, count = np.log(medians), len(medians)
    variance = float(logs.var(ddof=1)) / count if count > 1 else 0.0
    return Estimate(float(logs.mean()), variance, count - 1)


def reported(medians: Sequence[float]) -> Estimate:
    """As `estimate`, but never surer than the drift that successive passes share allows."""
    own = estimate(medians)
    if own.freedom < 1:
        return own
    least_error = math.log1p(NARROWEST_PCT / 100) / float(stdtrit(own.freedom, 0.975))
    return replace(own, variance=max(own.variance, least_error**2))


def estimate_from_row(median: float, high: float | None, passes: int | None) -> Estimate:
    """Undo `Estimate.interval`."""
    if high is None or not passes or passes < 2:
        return Estimate(math.log(median), 0.0, 0)
    error = math.log(high / median) / float(stdtrit(passes - 1, 0.975))
    return Estimate(math.log(median), error**2, passes - 1)


def observations(row: Mapping[str, Any]) -> int:
    """A row of several builds has its interval over them, and not over its passes."""
    return row["builds"] if (row["builds"] or 1) > 1 else row["passes"]


def latency_of(row: Mapping[str, Any]) -> Estimate:
    return estimate_from_row(row["median_ms"], row["median_high_ms"], observations(row))


def supports_percentile(samples: int, rank: int) -> bool:
    return samples * (100 - rank) >= _TAIL_SAMPLES * 100


def spreads(builds: Sequence[Sequence[float]]) -> tuple[float | None, float]:
    """Standard deviations in percent, between builds and within them, of as many medians each.

    Passes scatter the builds' means too, and that part is taken out of the first.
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
    """With several `builds`, which the passes went round in turn, each build is one observation."""
    medians = medians or [float(np.median(samples)) for samples in passes]
    if builds > 1:
        medians = [estimate(medians[build::builds]).value for build in range(builds)]
    latency = reported(medians)
    low, high = latency.interval()
    pooled = np.concatenate(passes)
    # Each pass weighs the same here too, though a fast one fits in more iterations.
    mean = float(np.mean([np.mean(samples) for samples in passes]))

    def percentile(rank: int) -> float | None:
        supported = supports_percentile(pooled.size, rank)
        return float(np.percentile(pooled, rank)) if supported else None

    return {
        "median_ms": latency.value,
        "median_low_ms": low,
        "median_high_ms": high,
        "mean_ms": mean,
        "min_ms": float(pooled.min()),
        "p90_ms": percentile(90),
        "p99_ms": percentile(99),
        "samples_per_s": batch * 1000 / latency.value,
        "passes": len(passes),
        "iterations": int(pooled.size),
    }
