"""Hold the simulation of ordinary rows to the capacities that were measured."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from agents.worker.bisection import highest
from agents.worker.contract import LONGEST_LIMIT_MS
from results.procure.assessment import Configuration, Warming
from results.procure.load import Demand
from results.procure.paced import ROUNDING
from results.procure.server import Speed
from results.procure.simulation import meets_limits
from results.rows import groups_by


def with_capacities(found: Sequence[Configuration]) -> list[Configuration]:
    """Give each configuration its family's capacities, and slow those that would claim more.

    Within a capacity's limit, none then serves more than it. At a looser limit, one may.
    """
    clean = [c for c in found if c.capacity_limit_ms and c.speed and not c.is_shared]
    found = [_unless_refuted(config, clean) for config in found]
    measured = groups_by((c for c in clean if any(c is own for own in found)), lambda c: c.family)
    found = [replace(c, capacities=tuple(measured.get(c.family, ()))) for c in found]
    factors: dict[Hashable, float] = {}
    for config in found:
        if config.speed and config.has_p99 and not config.capacity_limit_ms:
            # A capacity of 0 is about one request's time, and tells nothing of throughput.
            for held in (held for held in _bounds(config) if held.rate):
                key = config.family, config.row["backend_version"]
                claims = partial(_claims_more, config.speed, held)
                if claims(known := factors.get(key, 1)):
                    factors[key] = highest(claims, known, _limit_ms(held) / config.speed.tail_ms)

    def corrected(config: Configuration) -> Configuration:
        factor = factors.get((config.family, config.row["backend_version"]))
        if not (factor and config.speed) or config.capacity_limit_ms:
            return config
        return replace(config, speed=config.speed.slower_by(factor), correction=factor)

    return list(map(corrected, found))


def _unless_refuted(config: Configuration, clean: Sequence[Configuration]) -> Configuration:
    """Leave out a capacity if a later search found clearly less, though its limit was looser."""
    if not (config.speed and (limit_ms := config.capacity_limit_ms)) or config.serves_nothing:
        return config
    for other in clean:
        looser_ms = other.capacity_limit_ms or 0
        later = other.row["started_at"] > config.row["started_at"] and looser_ms > limit_ms
        if later and other.family == config.family and _rate_at(other, 0) < _rate_at(config, 1):
            why = f"a later search found a lower capacity, even within {looser_ms:g} ms"
            return replace(config, speed=None, left_out=why)
    return config


def _rate_at(config: Configuration, end: int) -> float:
    """Return the rate at the fast (0) or the slow (1) end of its interval."""
    return config.speed.rate / (config.spread or (1, 1))[end] if config.speed else 0


def exceeded_limit_ms(config: Configuration, part: Demand, headroom: float) -> float | None:
    """Return the limit of a capacity that one server's load is above, if it is no tighter.

    A lone steady source never queues, so it can do what random arrivals cannot.
    """
    if not part.p99_ms or config.capacity_limit_ms:
        return None
    exceeded = (
        _limit_ms(held)
        for held in _bounds(config)
        if part.p99_ms <= _limit_ms(held) * ROUNDING and not (part.sources == 1 and held.rate)
        if part.rate > (1 - headroom) * held.rate * ROUNDING
    )
    return min(exceeded, default=None)


def was_searched(config: Configuration, p99_ms: float) -> bool:
    """Tell whether a capacity search of its family at that limit would add nothing."""
    asked = min(p99_ms, LONGEST_LIMIT_MS)
    return any(
        asked <= limit_ms * ROUNDING and (other.serves_nothing or limit_ms <= asked * ROUNDING)
        for other in _speaking_for(config)
        if (limit_ms := other.capacity_limit_ms) and not other.is_unsettled
        if other.warming > Warming.HURRIED or other.throttling == 1
    )


def _speaking_for(config: Configuration) -> Iterator[Configuration]:
    """Yield its family's capacities, but for those of a backend that was replaced before it ran."""
    row = config.row
    for other in config.capacities:
        same = row["backend_version"] in (None, other.row["backend_version"])
        if same or row["imported_from"] or other.row["started_at"] >= row["started_at"]:
            yield other


def _bounds(config: Configuration) -> Iterator[Demand]:
    """Yield each capacity that bounds it, as the load that was held."""
    for other in _speaking_for(config):
        if other.speed:
            rate = 0 if other.serves_nothing else other.speed.rate
            yield Demand("", rate, None, other.capacity_limit_ms)


def _limit_ms(held: Demand) -> float:
    return held.p99_ms or math.inf


def _claims_more(speed: Speed, held: Demand, factor: float) -> bool:
    slowed = speed.slower_by(factor)
    return slowed.tail_ms <= _limit_ms(held) and meets_limits(((held, slowed),))
