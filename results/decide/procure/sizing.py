"""The fewest units of one product that serve a load, and the configurations that get there."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from results.decide.procure import queueing
from results.decide.procure.configurations import Configuration
from results.decide.procure.load import Demand, Terms
from results.errors import ResultsError

_MOST_UNITS = 10**9
_MOST_COMBINATIONS = 20_000
_ROUNDING = 1 + 1e-9


@dataclass(frozen=True)
class Pool:
    """Units that all run the same models, each in its configuration, and share the load evenly."""

    demands: tuple[Demand, ...]
    chosen: tuple[Configuration, ...]
    terms: Terms
    headroom: float
    end: int | None = None  # Which end of the intervals to take the times from.

    @cached_property
    def services(self) -> list[queueing.Service]:
        return [
            each.service.slower_by(each.spread[self.end])
            if each.spread and self.end is not None
            else each.service
            for each in self.chosen
            if each.service
        ]

    def work(self, units: int) -> queueing.Work:
        parts = (demand.on_one_of(units * self.terms.slices) for demand in self.demands)
        return list(zip(parts, self.services, strict=True))

    @cached_property
    def units(self) -> int | None:
        """More units shorten the wait and lengthen the fill, so each round allows for the last
        round's fill until the count stands still."""
        units = self.units_for_throughput
        while units is not None:
            more = self._units_for_wait(units)
            if more == units:
                return units
            units = more
        return None

    @cached_property
    def units_for_throughput(self) -> int | None:
        """Leaving latency aside."""
        if self._overloaded(_MOST_UNITS):
            return None
        return bisect.bisect_left(
            range(_MOST_UNITS), True, 1, key=lambda n: not self._overloaded(n)
        )

    @property
    def count(self) -> int:
        """`units`, of a pool that is known to serve its load."""
        assert self.units
        return self.units

    @property
    def busy(self) -> float:
        return queueing.busy(self.work(self.count))

    @property
    def binding(self) -> str:
        """What one unit fewer would break."""
        if self.count == 1:
            return "none"
        return self._overloaded(self.count - 1) or "p99"

    def why_not(self) -> str:
        units = self.units_for_throughput
        if units is None:
            one = queueing.busy(self.work(_MOST_UNITS))
            return f"one source alone would keep it {one:.0%} busy"
        pairs = zip(self.demands, queueing.latencies(self.work(units)), strict=True)
        demand, latency = max(pairs, key=lambda p: p[1].total_ms / (p[0].p99_ms or math.inf))
        if latency.service_ms > (demand.p99_ms or math.inf):
            return f"a batch alone takes {latency.service_ms:.4g} ms, over {demand.p99_ms:g}"
        return (
            f"no number of units meets {demand.p99_ms:g} ms: with {units}, it takes "
            f"{latency.fill_ms:.4g} to fill + {latency.wait_ms:.4g} waiting + "
            f"{latency.service_ms:.4g} to compute"
        )

    def _overloaded(self, units: int) -> str | None:
        share = queueing.busy(self.work(units))
        if share > (1 - self.headroom) * _ROUNDING:
            return "throughput"
        sources = max(demand.sources or 0 for demand in self.demands)
        return "sources" if sources > units * (self.terms.max_sources or math.inf) else None

    def _units_for_wait(self, least: int) -> int | None:
        allowed = [
            (d.p99_ms or math.inf) * _ROUNDING - queueing.fill_ms(d, s.batch) - s.tail_ms
            for d, s in self.work(least)
        ]

        def meets(units: int) -> bool:
            waits = queueing.waits_ms(self.work(units))
            return all(wait <= most for wait, most in zip(waits, allowed, strict=True))

        if meets(least):
            return least
        if not meets(_MOST_UNITS):
            return None
        return bisect.bisect_left(range(_MOST_UNITS), True, least, key=meets)


def layouts(alone: Sequence[Sequence[Pool]]) -> list[tuple[Pool, ...]]:
    """The ways to serve every model, from each one's pools that would serve it alone.

    Either every unit runs all models in turn, or each model has units of its own.
    """
    if len(alone) == 1 or not all(alone):
        return [(pool,) for pool in alone[0]] if all(alone) else []
    fronts = [[p for p in pools if not any(_beats(o, p) for o in pools)] for pools in alone]
    if math.prod(map(len, fronts)) > _MOST_COMBINATIONS:
        raise ResultsError(
            f"the models' configurations combine in over {_MOST_COMBINATIONS} ways. "
            "Leave some out with --where"
        )
    found: list[tuple[Pool, ...]] = []
    for pools in itertools.product(*fronts):
        chosen = tuple(pool.chosen[0] for pool in pools)
        demands = tuple(pool.demands[0] for pool in pools)
        shared = Pool(demands, chosen, pools[0].terms, pools[0].headroom)
        if _can_share(chosen) and shared.units:
            found.append((shared,))
        found.append(pools)
    return found


def _beats(one: Pool, other: Pool) -> bool:
    ours, theirs = (
        (-p.services[0].rate, p.services[0].tail_ms, p.chosen[0].power_w or math.inf)
        for p in (one, other)
    )
    alike = one.services[0].batch == other.services[0].batch
    alike &= _can_share((*one.chosen, *other.chosen), memory=False)
    return alike and ours != theirs and all(a <= b for a, b in zip(ours, theirs, strict=True))


def _can_share(chosen: Sequence[Configuration], memory: bool = True) -> bool:
    """A board is in one power mode, and holds every model's memory at once."""
    if len({(each.row["power_mode"], each.row["clocks"]) for each in chosen}) > 1:
        return False
    needed_mb = sum(max(row["memory_mb"] or 0 for row in each.rows) for each in chosen)
    return not memory or needed_mb <= 1024 * (chosen[0].row["memory_gb"] or math.inf)
