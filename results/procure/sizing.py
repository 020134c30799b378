"""Count the units of one product that a load needs.

Where no capacity row or paced run tells, the p99 is that of the `simulation`.
"""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cached_property

from inventory import ONE_MODULE
from results.errors import InputError
from results.procure.assessment import Configuration, has_result
from results.procure.capacity import exceeded_limit_ms, was_searched
from results.procure.load import Demand, Terms
from results.procure.paced import ROUNDING, PacedRun
from results.procure.placement import Place, placements
from results.procure.server import Speed, Work, utilization
from results.procure.simulation import latencies, meets_limits
from results.settings import timing_of

_MOST_UNITS = 10**9
_MOST_COMBINATIONS = 20_000
# Engines get this share of the nominal memory, less CUDA's part and, on a module, the system's.
_USABLE_MEMORY, _CUDA_MB, _SYSTEM_MB = 0.93, 512, 1024


class BindingLimit(StrEnum):
    """The limit that one unit fewer would break."""

    NONE = "none"
    THROUGHPUT = "throughput"
    SOURCES = "sources"
    P99 = "p99"
    CAPACITY = "capacity"


@dataclass(frozen=True)
class Allocation:
    """Units that all run the same models, each in its configuration, and share the load evenly."""

    demands: tuple[Demand, ...]
    chosen: tuple[Configuration, ...]
    terms: Terms
    headroom: float
    end: int | None = None  # Take the times from the fast (0) or the slow (1) end of the intervals.
    places: tuple[Place, ...] = ()  # On a Jetson, for several models.

    @cached_property
    def speeds(self) -> list[Speed]:
        speeds = [
            config.speed.slower_by(config.spread[self.end])
            if config.spread and self.end is not None
            else config.speed
            for config in self.chosen
            if config.speed
        ]
        placed = zip(speeds, self.places, strict=False)
        return [replace(s.slower_by(at.slowdown), device=at.device) for s, at in placed] or speeds

    @property
    def capacity(self) -> Configuration | None:
        """The capacity row that sizes it, if it is of one model and has one."""
        first, *others = self.chosen
        return first if first.capacity_limit_ms and not others else None

    @property
    def is_measured(self) -> bool:
        """Whether a device was seen to serve a unit's load, and not only simulated."""
        held = self.capacity
        return bool(self.confirmation or (held and not held.is_unsettled and held.throttling == 1))

    @property
    def is_spread(self) -> bool:
        """Whether its models run at the same time, on several devices of a module."""
        return len({place.device for place in self.places}) > 1 or self.chosen[0].split > 1

    def work(self, units: int) -> Work:
        """Return what reaches the busiest server, given that many units."""
        parts = (demand.on_one_of(units * self.terms.slices) for demand in self.demands)
        return tuple(zip(parts, self.speeds, strict=True))

    @cached_property
    def units(self) -> int | None:
        """The fewest units that serve the load, if any do. Paced runs overrule the estimate."""
        least = None if self.lacks_p99 else self.least
        estimated = least and _fewest(self.is_expected_to_serve, least)
        return min(filter(None, (estimated, self.confirmed_units)), default=None)

    @cached_property
    def least(self) -> int | None:
        """The fewest units that have the throughput, and that no measurement rules out."""
        return _fewest(lambda n: not (self._overloaded(n) or self.ruled_out(n) or self._above(n)))

    @cached_property
    def confirmed_units(self) -> int | None:
        """The fewest units that a paced run shows to be enough."""
        if not any(config.paced_runs for config in self.chosen):
            return None
        return _fewest(
            lambda n: bool(self._confirmation(n)) and not (self._overloaded(n) or self.ruled_out(n))
        )

    @property
    def lacks_p99(self) -> bool:
        """Whether only a missing p99 keeps it from being simulated. A p90 would be too low."""
        pairs = zip(self.demands, self.chosen, strict=True)
        lacking = any(d.limit_ms and not (config.has_p99 or config.claim) for d, config in pairs)
        return bool(lacking and self.speeds and self.least and not self._too_slow())

    @property
    def is_undecided(self) -> bool:
        """Whether one model's configuration fails to serve only for want of a good measurement."""
        [config] = self.chosen
        if self.serves or config.has_failed:
            return False
        if config.speed:
            return self.lacks_p99 or config.is_shared or bool(self.capacity) or self._was_slowed
        return config.was_lost or all(map(has_result, config.rows))

    @property
    def _was_slowed(self) -> bool:
        """Whether it would serve, had a capacity at another limit not raised its times."""
        [config], limit_ms = self.chosen, self.demands[0].p99_ms
        if config.correction == 1 or not limit_ms or was_searched(config, limit_ms):
            return False
        as_timed = replace(config, speed=self.speeds[0].slower_by(1 / config.correction))
        return replace(self, chosen=(as_timed,)).serves

    @property
    def serves(self) -> bool:
        return bool(self.speeds and self.units)

    @property
    def can_be_paced(self) -> bool:
        """Whether a paced run can measure it: one model, one stream and one device."""
        config, *others = self.chosen
        alone = not (others or config.row["concurrency"] or config.claim or self.capacity)
        return alone and config.split == 1 and timing_of(config.row)["streams"] == 1

    @property
    def confirmation(self) -> PacedRun | None:
        """The lightest paced load that shows `count` to be enough."""
        return self._confirmation(self.count)

    def ruled_out(self, units: int) -> str | None:
        """Say how a paced run rules out that many units. A failure alone holds beside others."""
        pairs = self._per_core(units)
        found = (run.rules_out(part) for config, part in pairs for run in config.paced_runs)
        return next(filter(None, found), None)

    @property
    def count(self) -> int:
        """The number of units, for an allocation that is known to serve its load."""
        assert self.units
        return self.units

    @property
    def busy(self) -> float:
        return utilization(self.work(self.count))

    @property
    def binding(self) -> BindingLimit:
        if self.count == 1:
            return BindingLimit.NONE
        if limit := self._overloaded(self.count - 1):
            held = self.capacity and limit == BindingLimit.THROUGHPUT
            return BindingLimit.CAPACITY if held else limit
        if self._above(self.count - 1):
            return BindingLimit.CAPACITY
        has_limit = any(demand.limit_ms for demand in self.demands)
        return BindingLimit.P99 if has_limit else BindingLimit.THROUGHPUT

    def why_not(self) -> str:
        """Say why no number of units serves the load."""
        if left_out := self.chosen[0].left_out:
            return left_out
        if (held := self.capacity) and held.serves_nothing:
            return f"even a light load misses {held.capacity_limit_ms:g} ms"
        if limit_ms := self._above(_MOST_UNITS):
            return f"a capacity search found that even a light load misses {limit_ms:g} ms"
        if failure := self.ruled_out(_MOST_UNITS):
            return f"under paced load, {failure}"
        units = _fewest(lambda n: not self._overloaded(n))
        if units is None:
            one = utilization(self.work(_MOST_UNITS))
            if self.capacity:
                return f"one source alone is {one:.0%} of its capacity under random arrivals"
            return f"one source alone would keep it {one:.0%} busy"
        if failure := self.ruled_out(units):
            return f"no number of units is expected to serve it: under paced load, {failure}"
        if len(self.chosen) == 1 and self._was_slowed:
            return "its times meet the limit, but not once they are raised to match its capacity"
        if too_slow := self._too_slow():
            return too_slow
        if self.lacks_p99:
            return "it was not timed for long enough to have a p99"
        pairs = zip(self.demands, latencies(self.work(_MOST_UNITS)), strict=True)
        demand, latency = max(pairs, key=lambda p: p[1].total_ms / (p[0].limit_ms or math.inf))
        return (
            f"no number of units meets {demand.limit_ms:g} ms: with one source on each, "
            f"it takes {latency.wait_ms:.4g} waiting + {latency.service_ms:.4g} to compute"
        )

    def _too_slow(self) -> str | None:
        """Refuse a batch that misses the limit, lest its throughput be counted as headroom."""
        for demand, config, speed in zip(self.demands, self.chosen, self.speeds, strict=True):
            limit_ms, held_ms = demand.limit_ms or math.inf, config.capacity_limit_ms
            if held_ms and held_ms > limit_ms * ROUNDING:
                return f"its capacity was measured within {held_ms:g} ms, and not {limit_ms:g}"
            if not held_ms and speed.tail_ms > limit_ms * ROUNDING:
                return f"a batch alone takes {speed.tail_ms:.4g} ms, over {limit_ms:g}"
        return None

    def _above(self, units: int) -> float | None:
        """Return the limit of a measured capacity that rules out that many units, if one does."""
        found = (exceeded_limit_ms(*pair, self.headroom) for pair in self._per_core(units))
        return next(filter(None, found), None)

    def _per_core(self, units: int) -> Iterator[tuple[Configuration, Demand]]:
        """Yield each model's load on one device, which is what paced runs and capacities had."""
        for config, (part, _) in zip(self.chosen, self.work(units), strict=True):
            sources = part.sources and math.ceil(part.sources / config.split)
            yield config, replace(part, rate=part.rate / config.split, sources=sources)

    def _overloaded(self, units: int) -> BindingLimit | None:
        share = utilization(self.work(units))
        if share > (1 - self.headroom) * ROUNDING:
            return BindingLimit.THROUGHPUT
        sources = max(demand.sources or 0 for demand in self.demands)
        if sources > units * (self.terms.max_sources or math.inf):
            return BindingLimit.SOURCES
        return None

    def _confirmation(self, units: int) -> PacedRun | None:
        if len(self.chosen) > 1:
            return None
        [(part, _)] = self.work(units)
        confirmations = (
            run for run in self.chosen[0].paced_runs if run.confirms(part, self.end == 1)
        )
        return min(confirmations, key=lambda run: run.rate, default=None)

    def is_expected_to_serve(self, units: int) -> bool:
        """A bare rate must keep its p99 when it grows into the headroom. Sources cannot grow."""
        if self.chosen[0].claim:  # The figure is of a load within the limits.
            return True
        if self.capacity:
            return not self._too_slow()
        grown = tuple(
            (part if part.sources else replace(part, rate=part.rate / (1 - self.headroom)), speed)
            for part, speed in self.work(units)
        )
        return not self._too_slow() and meets_limits(grown)


def _fewest(enough: Callable[[int], bool], least: int = 1) -> int | None:
    """Search for the fewest units that are enough. More than enough must be enough too."""
    if enough(least):
        return least
    if not enough(_MOST_UNITS):
        return None
    step = 1
    while not enough(most := min(least + step, _MOST_UNITS)):
        least, step = most, 2 * step
    return bisect.bisect_left(range(most), True, least + 1, key=enough)


def layouts(alone: Sequence[Sequence[Allocation]]) -> list[tuple[Allocation, ...]]:
    """List the ways to serve all models, given the allocations that serve each one alone.

    Either every unit runs all models in turn, or those with a bare rate have units of their own.
    The models of one source or pipeline stay together, since a frame reaches only one unit.
    """
    if len(alone) == 1 or not all(alone):
        return [(allocation,) for allocation in alone[0]] if all(alone) else []
    fronts = [
        [one for one in options if not any(_beats(other, one) for other in options)]
        for options in alone
    ]
    if math.prod(map(len, fronts)) > _MOST_COMBINATIONS:
        raise InputError(
            f"the models' configurations combine in over {_MOST_COMBINATIONS} ways. "
            "Leave some out with --where"
        )
    steady = [front for front in fronts if front[0].demands[0].sources]
    found: list[tuple[Allocation, ...]] = [(shared,) for shared in _together(fronts)]
    if len(steady) < len(fronts) and not fronts[0][0].demands[0].frame_p99_ms:
        groups = [_on_its_own(front) for front in fronts if not front[0].demands[0].sources]
        if steady:
            groups.append(_together(steady) if len(steady) > 1 else _on_its_own(steady[0]))
        found += itertools.product(*groups)
    return found


def _on_its_own(options: Sequence[Allocation]) -> list[Allocation]:
    """A model with units of its own uses several devices only as a whole module was measured."""
    return [option for option in options if option.chosen[0].split == 1]


def _together(fronts: Sequence[Sequence[Allocation]]) -> list[Allocation]:
    """Return the ways to share units that need the fewest, for each power mode.

    Simulations take time, so the most promising go first, and the rest are tried against them.
    """
    candidates = []
    for apart in itertools.product(*fronts):
        chosen = tuple(allocation.chosen[0] for allocation in apart)
        demands = tuple(allocation.demands[0] for allocation in apart)
        # A capacity does not tell how long a model takes beside others.
        timed = not any(config.capacity_limit_ms for config in chosen)
        if not (_can_share(chosen) and (timed or not any(d.limit_ms for d in demands))):
            continue
        for places in placements(chosen):
            shared = Allocation(demands, chosen, apart[0].terms, apart[0].headroom, places=places)
            if shared.least:
                least = max(shared.least, *(allocation.count for allocation in apart))
                split = any(config.split > 1 for config in chosen)  # Only if that saves a unit.
                candidates.append((split, least, utilization(shared.work(1)), shared))
    best: dict[Hashable, Allocation] = {}
    for _, least, _, shared in sorted(candidates, key=lambda candidate: candidate[:3]):
        rival = best.get(mode := _mode(shared.chosen[0]))
        if rival and (least >= rival.count or not shared.is_expected_to_serve(rival.count - 1)):
            continue
        if shared.units and (not rival or shared.count < rival.count):
            best[mode] = shared
    return list(best.values())


def _beats(one: Allocation, other: Allocation) -> bool:
    """Tell whether `one` is comparable, and no worse in rate, latency, power and memory."""
    ours, theirs = (
        (-speed.rate, speed.tail_ms, config.power.watts if config.power else math.inf, _mb(config))
        for allocation in (one, other)
        for speed, config in zip(allocation.speeds, allocation.chosen, strict=True)
    )
    alike = one.speeds[0].batch == other.speeds[0].batch
    alike &= len({(len(c.rows), c.split, c.row["kind"]) for c in (*one.chosen, *other.chosen)}) == 1
    alike &= not any(c.paced_runs or c.capacity_limit_ms for c in (*one.chosen, *other.chosen))
    alike &= _can_share((*one.chosen, *other.chosen), memory=False)
    return alike and ours != theirs and all(a <= b for a, b in zip(ours, theirs, strict=True))


def _can_share(chosen: Sequence[Configuration], memory: bool = True) -> bool:
    """Tell whether the models fit one unit, which has one power mode and holds them all at once."""
    if len(set(map(_mode, chosen))) > 1:
        return False
    row = chosen[0].row
    reserved = _CUDA_MB + (_SYSTEM_MB if row["family"] in ONE_MODULE or row["kind"] == "cpu" else 0)
    usable = _USABLE_MEMORY * 1024 * (row["memory_gb"] or math.inf) - reserved
    return not memory or sum(map(_mb, chosen)) <= usable


def _mode(chosen: Configuration) -> Hashable:
    return chosen.row["power_mode"], chosen.row["clocks"]


def _mb(chosen: Configuration) -> float:
    """Each device of a whole module loads an engine of its own, into the one memory."""
    each = (row["capacity_memory_mb"] or row["memory_mb"] or 0 for row in chosen.rows)
    return chosen.split * sum(each)
