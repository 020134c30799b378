"""Estimate levels and trends from nights that ran several builds of an engine.

Nights of one build share its luck, so a build counts for little more than one night. Arrays hold
logarithms, with a row for each series and a column for each night.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

Numbers = NDArray[np.float64]
Mask = NDArray[np.bool_]
Counts = NDArray[np.int64]

# Values are clipped at this many standard deviations, so that no outlier decides.
_CLIP = 3


def medians(values: Numbers, among: Mask | bool = True) -> Numbers:
    """Return each row's median, or NaN for an empty row. `np.nanmedian` is many times slower."""
    ordered = np.sort(np.where(among, values, np.nan), axis=1)
    count, rows = np.isfinite(ordered).sum(axis=1), np.arange(len(ordered))
    if not ordered.shape[1]:
        return np.full(len(ordered), np.nan)
    return (ordered[rows, (count - 1) // 2] + ordered[rows, count // 2]) / 2


def median_variance(count: Counts) -> Numbers:
    """Return the variance of the median of `count` standard Gaussian values."""
    return np.where(count > 2, np.pi / 2, 1) / np.maximum(count, 1)


@dataclass(frozen=True)
class Builds:
    """The engines behind the values, where the latest is compared with other builds."""

    variance: Numbers  # Between the builds of each series.
    engines: Counts  # Nights with the same number ran the same engine. The latest comes last.
    latest: Counts  # The number of builds behind the latest value.
    times: Counts  # Each night's position among all nights, of which some were not read.
    is_new: bool  # The latest engines have too few nights to be held to their own.
    first_luck: float  # Among all series, a first build may be lucky by so many deviations.

    def of(self, rows: Counts) -> Builds:
        return replace(
            self, variance=self.variance[rows], engines=self.engines[rows], latest=self.latest[rows]
        )

    def of_first(self, nights: Numbers) -> Mask:
        """Mark the nights of each series' first build."""
        first = np.isfinite(nights).argmax(axis=1)[:, None]
        return self.engines == np.take_along_axis(self.engines, first, axis=1)

    def level(self, nights: Numbers, among: Mask, noise: Numbers) -> tuple[Numbers, Numbers]:
        """Return each series' mean over the builds of these nights, and its variance."""
        built = _ByBuild(self, nights, among, noise)
        centre, reach = medians(nights, among), _CLIP * np.sqrt(self.variance + noise**2)
        clipped = np.clip(built.level, (centre - reach)[built.row], (centre + reach)[built.row])
        return built.mean(clipped), 1 / built.total(built.weight)

    def trend(self, nights: Numbers, noise: Numbers) -> tuple[Numbers, Numbers]:
        """Fit a line, within and between builds. Return its whole rise, and that one's z-score."""
        known = np.isfinite(nights)
        built = _ByBuild(self, nights, known, noise)
        times, scale = self.times[built.columns], noise[built.row][built.of_night]
        middle = np.bincount(built.of_night, times) / built.count
        elapsed = (times - middle[built.of_night]) / scale
        residual = np.clip((built.values - built.level[built.of_night]) / scale, -_CLIP, _CLIP)
        apart = middle - built.mean(middle)[built.row]
        above = built.level - built.mean(built.level)[built.row]
        products = np.bincount(built.of_night, elapsed * residual) + built.weight * apart * above
        squares = built.total(np.bincount(built.of_night, elapsed**2) + built.weight * apart**2)
        slope = built.total(products) / squares
        return slope * (self.times[-1] - self.times[known.argmax(axis=1)]), slope * np.sqrt(squares)


class _ByBuild:
    """Some nights, grouped into one entry for each build of each series."""

    def __init__(self, builds: Builds, nights: Numbers, among: Mask, noise: Numbers) -> None:
        rows, self.columns = np.nonzero(among & np.isfinite(nights))
        self.values, self._series = nights[rows, self.columns], len(nights)
        size = int(builds.engines.max()) + 1
        keys = rows * size + builds.engines[rows, self.columns]
        keys, self.of_night, self.count = np.unique(keys, return_inverse=True, return_counts=True)
        ordered = self.values[np.lexsort((self.values, self.of_night))]
        first, self.row = np.cumsum(self.count) - self.count, keys // size
        self.level = (ordered[first + (self.count - 1) // 2] + ordered[first + self.count // 2]) / 2
        own = noise[self.row] ** 2 * median_variance(self.count)
        self.weight = 1 / (builds.variance[self.row] + own)

    def total(self, values: Numbers) -> Numbers:
        """Sum over each series' builds. A sum of nothing is NaN."""
        sums = np.bincount(self.row, values, self._series)
        return np.where(sums == 0, np.nan, sums)

    def mean(self, values: Numbers) -> Numbers:
        return np.bincount(self.row, self.weight * values, self._series) / self.total(self.weight)
