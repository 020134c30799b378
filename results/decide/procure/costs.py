"""What a set of units costs over its years. Whatever rests on an unknown is None."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from results.decide.procure import queueing
from results.decide.procure.load import Load, Terms
from results.decide.procure.sizing import Pool

BUY, RENT = "buy", "rent"
_HOURS_A_YEAR = 8760


@dataclass(frozen=True)
class Cost:
    """`hardware` is the purchase or the rent. `watts` is what all of it draws at full load."""

    units: int
    hosts: int
    hardware: float | None
    watts: float | None
    electricity: float | None
    total: float | None
    per_million: float | None
    samples_per_joule: float | None


def ways(terms: Terms) -> list[str]:
    """With no price at all, it is a purchase whose price is missing."""
    if terms.price_per_hour is None:
        return [BUY]
    return [RENT] if terms.price is None else [BUY, RENT]


def cost_of(pools: Sequence[Pool], way: str, load: Load) -> Cost:
    terms, hours = pools[0].terms, load.years * _HOURS_A_YEAR
    units = sum(pool.count for pool in pools)
    hosts = math.ceil(units / terms.devices_per_host)
    paid = hosts if terms.whole_hosts else units
    each = [unit_watts(pool) for pool in pools]
    drawn = [pool.count * w for pool, w in zip(pools, each, strict=True) if w is not None]
    watts = None if None in each else sum(drawn) + hosts * (terms.host_watts or 0)
    hardware: float | None = None
    electricity: float | None = None
    total: float | None
    if way == RENT:  # The rent pays for the host and the electricity.
        total = hardware = paid * (terms.price_per_hour or 0) * hours
    else:
        if terms.price is not None:
            hardware = paid * terms.price + hosts * (terms.host_price or 0)
        total = hardware
        if load.electricity:
            electricity = None if watts is None else watts / 1000 * hours * load.electricity
            total = None if hardware is None or electricity is None else hardware + electricity
    millions = sum(demand.rate for demand in load.demands) * hours * 3600 / 1e6
    per_joule = sum(map(_full_rate, pools)) / watts if watts else None
    per_million = None if total is None else total / millions
    return Cost(units, hosts, hardware, watts, electricity, total, per_million, per_joule)


def unit_watts(pool: Pool) -> float | None:
    """A reading belongs to its configuration, so it wins over the figure for the whole product."""
    readings = [each.power_w for each in pool.chosen if each.power_w]
    return max(readings) if len(readings) == len(pool.chosen) else pool.terms.watts


def _full_rate(pool: Pool) -> float:
    """Samples a second, in the load's mix of models, if no unit ever rested."""
    needed = queueing.busy(list(zip(pool.demands, pool.services, strict=True)))
    return sum(demand.rate for demand in pool.demands) * pool.count * pool.terms.slices / needed
