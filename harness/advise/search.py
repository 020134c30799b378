"""The best way to cut traffic into groups along one of its axes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from harness.advise.traffic import Indices, Numbers, Points, logs

Latency = Callable[[Points], Numbers]
# For an end, the cost of the slices from each start up to that end.
_Costs = Callable[[int], Numbers]
# Where one axis falls as another rises, every group has a padded shape of its own to price.
_MOST_PADDING_SLICES = 512


@dataclass(frozen=True, eq=False)
class Cut:
    """`groups` numbers each point's group, rising along `axis`."""

    axis: int
    groups: Indices
    cost: float


def best_ranges(points: Points, mass: Numbers, most: int) -> dict[int, Cut]:
    """For each number of groups, the cut that keeps `mass` nearest to the groups' centres.

    TensorRT picks its kernels for the opt shape, so what lies near it should lose least.
    """
    places = logs(points) - np.average(logs(points), axis=0, weights=mass)

    def costs(slices: Indices) -> _Costs:
        total = _running(slices, mass)
        squares = _running(slices, mass * (places**2).sum(axis=1))
        moments = [_running(slices, mass * place) for place in places.T]

        def ending_at(end: int) -> Numbers:
            spread = squares[end] - squares[:end]
            pull = sum((moment[end] - moment[:end]) ** 2 for moment in moments)
            # Rounding can leave a slice of very rare shapes with no mass at all.
            return np.maximum(spread - pull / np.maximum(total[end] - total[:end], 1e-300), 0)

        return ending_at

    return _best_cuts(points, costs, most)


def best_padding(points: Points, weights: Numbers, latency: Latency, most: int) -> dict[int, Cut]:
    """For each number of groups, the cut with the least mean latency when each group is padded."""

    def costs(slices: Indices) -> _Costs:
        total = _running(slices, weights)
        tops = np.full((len(total) - 1, points.shape[1]), points.min())
        np.maximum.at(tops, slices, points)
        # The padded shape changes at few starts. The ends come in order, so these carry over.
        starts, corners = np.empty(0, np.intp), tops[:0]

        def ending_at(end: int) -> Numbers:
            nonlocal starts, corners
            corners = np.maximum(np.vstack([corners, tops[end - 1]]), tops[end - 1])
            changes = np.append(True, (corners[1:] != corners[:-1]).any(axis=1))
            starts, corners = np.append(starts, end - 1)[changes], corners[changes]
            padded = np.repeat(latency(corners), np.diff(starts, append=end))
            return (total[end] - total[:end]) * padded

        return ending_at

    return _best_cuts(points, costs, most, _MOST_PADDING_SLICES if points.shape[1] > 1 else None)


def _best_cuts(
    points: Points, costs: Callable[[Indices], _Costs], most: int, finest: int | None = None
) -> dict[int, Cut]:
    """A slice is the points of one size along an axis, or of several if there are over `finest`."""
    best: dict[int, Cut] = {}
    for axis, sizes in enumerate(points.T):
        values, slices = np.unique(sizes, return_inverse=True)
        count = min(len(values), finest or len(values))
        slices = slices * count // len(values)
        for cost, starts in _partitions(count, costs(slices), most):
            if len(starts) not in best or cost < best[len(starts)].cost:
                best[len(starts)] = Cut(axis, np.searchsorted(starts, slices, "right") - 1, cost)
    return best


def _partitions(count: int, costs: _Costs, most: int) -> list[tuple[float, list[int]]]:
    """The least cost of 1 to `most` runs of slices, and where they start. Dynamic programming."""
    most = min(most, count)
    least = np.full((most + 1, count + 1), np.inf)
    least[0, 0] = 0
    last_start = np.zeros(least.shape, np.intp)
    for end in range(1, count + 1):
        totals = least[:-1, :end] + costs(end)
        last_start[1:, end] = chosen = totals.argmin(axis=1)
        least[1:, end] = totals[np.arange(most), chosen]
    found = []
    for runs in range(1, most + 1):
        starts = [count]
        for left in range(runs, 0, -1):
            starts.insert(0, int(last_start[left, starts[0]]))
        found.append((float(least[runs, count]), starts[:-1]))
    return found


def _running(slices: Indices, values: Numbers) -> Numbers:
    return np.append(0.0, np.cumsum(np.bincount(slices, values)))
