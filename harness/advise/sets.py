"""Sets of profiles that could serve the traffic."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum

import numpy as np
from numpy.typing import NDArray

from harness.advise.search import Cut, Latency, best_padding, best_ranges
from harness.advise.traffic import (
    Indices,
    Numbers,
    Point,
    Points,
    Traffic,
    bulk,
    logs,
    quantile_index,
)
from results.shapes import format_shape


class Kind(StrEnum):
    """From the simplest to serve. Padding changes the inputs, so it comes last."""

    UNPADDED = "no padding"
    WIDE = "wide"
    RANGES = "ranges"
    EXACT = "exact"
    PADDED = "padded"


@dataclass(frozen=True)
class Box:
    """A profile, in the traffic's axes."""

    low: Point
    opt: Point
    high: Point

    @classmethod
    def at(cls, point: Point) -> Box:
        return cls(point, point, point)

    @property
    def fixed(self) -> bool:
        return self.low == self.high

    @property
    def name(self) -> str:
        low, opt, high = map(format_shape, (self.low, self.opt, self.high))
        return opt if self.fixed else f"{low}-{high}@{opt}"

    @property
    def volume(self) -> int:
        return math.prod(high - low + 1 for low, high in zip(self.low, self.high, strict=True))

    def holds(self, points: Points) -> NDArray[np.bool_]:
        return np.asarray(((points >= self.low) & (points <= self.high)).all(axis=1))


@dataclass(frozen=True)
class ProfileSet:
    """A request goes to the first box that holds it, or that it can be padded up to."""

    kind: Kind
    boxes: tuple[Box, ...]

    @property
    def name(self) -> str:
        if self.kind is Kind.WIDE:
            return f"wide, opt {format_shape(self.boxes[0].opt)}"
        if self.kind is Kind.EXACT and not self.boxes[-1].fixed:
            return f"{len(self.boxes) - 1} exact + wide"
        return self.kind.value if self.kind is Kind.UNPADDED else f"{len(self.boxes)} {self.kind}"

    @property
    def complexity(self) -> tuple[int, int]:
        return len(self.boxes), list(Kind).index(self.kind)

    def covers(self, wide: Box) -> bool:
        """Whether every shape within `wide` has a profile. Only a wide box overlaps others."""
        if self.kind is Kind.PADDED:
            return any(box.high == wide.high for box in self.boxes)
        return sum(box.volume for box in self.boxes) >= wide.volume

    def route(self, points: Points) -> Indices:
        padded = self.kind is Kind.PADDED
        fits = np.array(
            [(points <= b.high).all(axis=1) if padded else b.holds(points) for b in self.boxes]
        )
        assert fits.any(axis=0).all(), f"{self.name} leaves a shape out"
        return fits.argmax(axis=0)


def wide_box(traffic: Traffic, opt: Point | None = None) -> Box:
    points = traffic.points
    opt = opt or _middle(points, traffic.weights)
    return Box(_point(points.min(axis=0)), opt, _point(points.max(axis=0)))


def wide_sets(traffic: Traffic) -> list[ProfileSet]:
    """Opt at the middle request, at the middle of the work, and at the largest shape."""
    points = traffic.points
    opts = None, _middle(points, traffic.weights * bulk(points)), traffic.point(-1)
    return list(dict.fromkeys(ProfileSet(Kind.WIDE, (wide_box(traffic, o),)) for o in opts))


def padded_sets(traffic: Traffic, latency: Latency, most: int) -> list[ProfileSet]:
    """The most shapes first, since they waste least."""
    if any(position is not None for keys in traffic.axes for _, position in keys):
        return []  # A larger value in a shape tensor asks for another answer.
    cuts = best_padding(traffic.points, traffic.weights, latency, most)
    sets = []
    for count in sorted(cuts, reverse=True):
        tops = (traffic.points[cuts[count].groups == g].max(axis=0) for g in range(count))
        sets.append(ProfileSet(Kind.PADDED, tuple(Box.at(_point(top)) for top in tops)))
    return sets


def range_sets(traffic: Traffic, latency: Latency, most: int) -> list[ProfileSet]:
    mass = traffic.weights * latency(traffic.points)
    cuts = best_ranges(traffic.points, mass, most)
    return [
        ProfileSet(Kind.RANGES, tuple(_ranges(traffic.points, mass, cuts[count])))
        for count in sorted(cuts.keys() - {1})
    ]


def exact_sets(traffic: Traffic, latency: Latency, most: int, wide: Box | None) -> list[ProfileSet]:
    """Every shape if they are few. Else those that take most time, and `wide` for the rest."""
    if len(traffic.points) <= most:
        return [ProfileSet(Kind.EXACT, tuple(Box.at(_point(each)) for each in traffic.points))]
    if wide is None or most < 2:
        return []
    heaviest = np.argsort(-traffic.weights * latency(traffic.points), kind="stable")[: most - 1]
    return [ProfileSet(Kind.EXACT, (*(Box.at(traffic.point(i)) for i in sorted(heaviest)), wide))]


def _ranges(points: Points, mass: Numbers, cut: Cut) -> Iterator[Box]:
    """They reach as far as is safe, so that a shape which the traffic lacked may have a home."""
    sizes = points[:, cut.axis]
    rising = np.diff(points[np.argsort(sizes, kind="stable")], axis=0)
    # An axis that follows the cut one may have to: the model might refuse any other pairing.
    follows = (rising >= 0).all(axis=0) & (rising[rising[:, cut.axis] == 0] == 0).all(axis=0)
    # Likewise, a model that sees only multiples of 32 may take nothing else.
    step = np.gcd.reduce(rising[:, cut.axis])
    for group in range(cut.groups.max() + 1):
        own = cut.groups == group
        low = np.where(follows, points[own].min(axis=0), points.min(axis=0))
        high = np.where(follows, points[own].max(axis=0), points.max(axis=0))
        if group and follows.sum() == 1:
            low[cut.axis] = sizes[cut.groups < group].max() + step
        yield Box(_point(low), _middle(points[own], mass[own]), _point(high))


def _middle(points: Points, mass: Numbers) -> Point:
    """The shape that is nearest to the median of each axis."""
    places = logs(points)
    median = [place[quantile_index(place, mass, 0.5)] for place in places.T]
    return _point(points[np.abs(places - median).sum(axis=1).argmin()])


def _point(sizes: Points) -> Point:
    return tuple(sizes.tolist())
