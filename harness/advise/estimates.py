"""A set's latency over the traffic: predicted from the survey, or measured by a run of its own."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from harness.advise.curves import curve_through, draw
from harness.advise.search import Latency
from harness.advise.sets import Box, ProfileSet
from harness.advise.traffic import Indices, Numbers, Point, Traffic, bulk, quantile_index
from results.schema import Row
from results.statistics import Estimate, latency_of, observations

Timings = dict[Box, dict[Point, Row]]
Wanted = dict[Box, tuple[Point, ...]]
_TAIL = 0.99


@dataclass(frozen=True, eq=False)
class Prediction:
    """`timed_share` of the requests run at a shape that was timed; the rest are interpolated."""

    mean: Estimate
    latencies: Numbers
    tail_index: int
    timed_share: float

    @property
    def p99_ms(self) -> float:
        return float(self.latencies[self.tail_index])


@dataclass(frozen=True, eq=False)
class Measured:
    """`parts` is each drawn shape's share of the mean, whose spread gives the sampling error."""

    passes_only: Estimate
    parts: Numbers
    p99_ms: float
    timed_share: float

    @property
    def mean(self) -> Estimate:
        return _with_sampling(self.passes_only, self.parts)

    def over(self, other: Measured) -> Estimate:
        """Both were timed at the same drawn shapes, so much of the sampling error cancels."""
        return _with_sampling(self.passes_only.over(other.passes_only), self.parts - other.parts)


@dataclass(frozen=True, eq=False)
class Drawn:
    """The traffic's shapes that a confirming run times, and the chance that each had."""

    indices: Indices
    chances: Numbers


def survey_shapes(traffic: Traffic, count: int) -> tuple[Point, ...]:
    """Where the requests and the work are, and both ends. Every engine is timed at these."""
    mass = traffic.weights * np.sqrt(bulk(traffic.points))
    # A little is spread over all shapes, for the tail.
    mass = 0.8 * mass / mass.sum() + 0.2 / len(mass)
    return tuple(map(traffic.point, draw(mass, count, (0, len(mass) - 1), 0.5)[0]))


def shapes_in(boxes: Iterable[Box], shapes: Sequence[Point]) -> Wanted:
    inside = {box: np.flatnonzero(box.holds(np.array(shapes))).tolist() for box in boxes}
    return {box: tuple(sorted({box.opt, *(shapes[i] for i in at)})) for box, at in inside.items()}


def curve_of(
    rows: dict[Point, Row],
    shapes: Sequence[Point],
    trend: Latency | None = None,
    value: Callable[[Row], float] = lambda row: row["median_ms"],
) -> Latency:
    """Through the survey's `shapes` alone: an opt shape may be faster than its neighbours."""
    points = [point for point in rows if point in shapes] or list(rows)
    return curve_through(np.array(points), np.array([value(rows[p]) for p in points]), trend)


def predict(
    traffic: Traffic,
    profiles: ProfileSet,
    timings: Timings,
    shapes: Sequence[Point],
    trend: Latency | None,
) -> Prediction:
    """All sets follow one `trend`, so that its errors do not pass for differences between them."""
    routes, weights = profiles.route(traffic.points), traffic.weights
    timed = _timed(traffic, profiles, timings)

    def latencies(value: Callable[[Row], float]) -> Numbers:
        found = np.empty(len(routes))
        for index, box in enumerate(profiles.boxes):
            if not box.fixed and (own := routes == index).any():
                found[own] = curve_of(timings[box], shapes, trend, value)(traffic.points[own])
        found[list(timed)] = list(map(value, timed.values()))
        return found

    usual = latencies(lambda row: row["median_ms"])
    rows = [row for box in profiles.boxes for row in timings[box].values()]
    mean = _estimate(weights @ usual, weights @ latencies(_one_error_up), rows)
    tail = quantile_index(usual, weights, _TAIL)
    return Prediction(mean, usual, tail, float(weights[list(timed)].sum()))


def draw_to_confirm(
    traffic: Traffic, sets: dict[ProfileSet, Prediction], count: int
) -> tuple[Drawn, Wanted]:
    """Each shape's chance follows its part in the mean, so that a few shapes measure it well."""
    certain = [prediction.tail_index for prediction in sets.values()]
    ranged = [each for each in sets if not all(box.fixed for box in each.boxes)]
    for box in (box for each in ranged for box in each.boxes if box.fixed):
        certain += np.flatnonzero(box.holds(traffic.points)).tolist()
    latencies = sets[(ranged or list(sets))[0]].latencies
    drawn = Drawn(*draw(traffic.weights * latencies, count, certain, 0.37))
    boxes = (box for each in sets for box in each.boxes)
    return drawn, shapes_in(boxes, list(map(traffic.point, drawn.indices)))


def measure(
    traffic: Traffic, profiles: ProfileSet, timings: Timings, drawn: Drawn, tail_index: int
) -> Measured:
    """No latency is interpolated: a drawn shape counts for its share over its chance."""
    timed = _timed(traffic, profiles, timings)
    whole = len(timed) == len(traffic.points)
    indices = np.arange(len(timed)) if whole else drawn.indices
    weights = traffic.weights[indices] / (1 if whole else drawn.chances)
    rows = [timed[index] for index in indices.tolist()]
    latencies = np.array([row["median_ms"] for row in rows])
    mean = _estimate(weights @ latencies, weights @ list(map(_one_error_up, rows)), rows)
    by_chance = drawn.chances < 1
    if whole:
        parts, tail_index = np.zeros(by_chance.sum()), quantile_index(latencies, weights, _TAIL)
    else:
        parts = (weights * latencies / mean.value)[by_chance]
    share = float(traffic.weights[indices].sum())
    return Measured(mean, parts, timed[tail_index]["median_ms"], share)


def _timed(traffic: Traffic, profiles: ProfileSet, timings: Timings) -> dict[int, Row]:
    """The row of each of the traffic's shapes that has one."""
    boxes = [profiles.boxes[index] for index in profiles.route(traffic.points)]
    rows = (timings[b].get(b.opt if b.fixed else traffic.point(i)) for i, b in enumerate(boxes))
    return {index: row for index, row in enumerate(rows) if row}


def _one_error_up(row: Row) -> float:
    own = latency_of(row)
    return own.value * math.exp(math.sqrt(own.variance))


def _estimate(mean: float | Numbers, raised: float | Numbers, rows: Sequence[Row]) -> Estimate:
    """A pass times all of an engine's shapes, so their errors add up and do not average out."""
    freedom = min(map(observations, rows)) - 1
    return Estimate(math.log(mean), math.log(raised / mean) ** 2, freedom)


def _with_sampling(estimate: Estimate, parts: Numbers) -> Estimate:
    if len(parts) < 2:
        return estimate
    sampling = Estimate(0, len(parts) * float(parts.var(ddof=1)), len(parts) - 1)
    return estimate.over(sampling) if sampling.variance else estimate
