"""Latency at the shapes that were not timed, and the choice of those that are."""

from __future__ import annotations

import itertools
from collections.abc import Iterable

import numpy as np
from scipy.interpolate import RBFInterpolator
from scipy.optimize import nnls

from harness.advise.search import Latency
from harness.advise.traffic import Indices, Numbers, Points, logs


def curve_through(points: Points, latencies: Numbers, trend: Latency | None = None) -> Latency:
    """It meets every timed point, and follows `trend` between them."""
    follows = trend or _polynomial(points, latencies)
    misses = np.log(latencies / follows(points))
    if len(points) == 1:
        return lambda at: follows(at) * np.exp(misses[0])
    between = RBFInterpolator(logs(points), misses, kernel="linear", degree=0)
    return lambda at: follows(at) * np.exp(between(logs(at)))


def _polynomial(points: Points, latencies: Numbers) -> Latency:
    """Work is a sum of products of sizes. With no negative term, it cannot swing between points."""
    count = points.shape[1]
    products = (itertools.combinations_with_replacement(range(count), n) for n in range(5))
    powers = np.array(
        [[axes.count(a) for a in range(count)] for axes in itertools.chain(*products)]
    )
    powers, top = powers[powers.max(axis=1) <= 2], logs(points).max(axis=0)

    def terms(at: Points) -> Numbers:
        return np.exp((logs(at) - top) @ powers.T)

    relative = terms(points) / latencies[:, None]
    factors, _ = nnls(relative, np.ones(len(points)), maxiter=100 * len(powers))
    return lambda at: terms(at) @ factors


def draw(
    mass: Numbers, count: int, certain: Iterable[int], offset: float
) -> tuple[Indices, Numbers]:
    """At most `count` positions, evenly spaced by mass, and the chance that each had.

    Those in `certain`, and those too heavy to be passed over, have a chance of 1.
    """
    chances = np.ones(len(mass))
    if len(mass) <= count:
        return np.arange(len(mass)), chances
    taken = np.isin(np.arange(len(mass)), list(certain))
    while True:
        left = max(count - int(taken.sum()), 2)
        chances = np.where(taken, 1.0, mass * left / mass[~taken].sum())
        if not (heavy := ~taken & (chances >= 1)).any() or (taken | heavy).all():
            break
        taken |= heavy
    drawn = np.searchsorted(np.cumsum(np.where(taken, 0, chances)), np.arange(left) + offset)
    chosen = np.union1d(np.flatnonzero(taken), drawn[drawn < len(mass)])
    return chosen, np.minimum(chances[chosen], 1)
