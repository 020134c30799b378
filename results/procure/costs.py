"""Add up what some units cost to buy or rent, and the power that they draw."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

from inventory import ONE_MODULE
from results.procure.assessment import Power, PowerSource
from results.procure.load import Load, Terms, is_slice
from results.procure.server import utilization
from results.procure.sizing import Allocation
from results.rows import grouped

HOURS_A_YEAR = 8760


class Payment(StrEnum):
    """The way in which units are paid for."""

    BUY = "buy"
    RENT = "rent"


@dataclass(frozen=True)
class Cost:
    """The cost of serving the whole load. A figure that depends on an unknown is None."""

    units: int  # With the spares.
    hosts: int
    hardware: float | None  # The purchase or the rent.
    watts: float | None  # Of all units and hosts.
    electricity: float | None
    total: float | None
    per_million: float | None
    samples_per_joule: float | None


def payments(terms: Terms) -> list[Payment]:
    """List the ways to pay that have a price. With none, it is a purchase of unknown price."""
    if terms.price_per_hour is None:
        return [Payment.BUY]
    return [Payment.RENT] if terms.price is None else [Payment.BUY, Payment.RENT]


def hardware_cost(units: int, terms: Terms, way: Payment, load: Load) -> float:
    """Return the rent of these units, or their price with their hosts'."""
    hosts = math.ceil(units / terms.devices_per_host)
    paid = hosts if terms.whole_hosts else units
    if way == Payment.RENT:
        return paid * (terms.price_per_hour or 0) * load.years * HOURS_A_YEAR
    return paid * (terms.price or 0) + hosts * (terms.host_price or 0)


def cost_of(allocations: Sequence[Allocation], way: Payment, load: Load) -> Cost:
    terms, hours = allocations[0].terms, load.years * HOURS_A_YEAR
    units = sum(allocation.count for allocation in allocations) + load.spares
    hosts = math.ceil(units / terms.devices_per_host)
    of_hosts = math.ceil((units - load.spares) / terms.devices_per_host) * (terms.host_watts or 0)
    drawn = [
        allocation.count * power.watts
        for allocation in allocations
        if (power := unit_power(allocation))
    ]
    watts = sum(drawn) + of_hosts if len(drawn) == len(allocations) else None
    hardware: float | None = None
    electricity: float | None = None
    total: float | None
    if way == Payment.RENT:  # The rent pays for the host and the electricity.
        total = hardware = hardware_cost(units, terms, way, load)
    else:
        if terms.price is not None:
            hardware = hardware_cost(units, terms, way, load)
        total = hardware
        if load.electricity:
            electricity = None if watts is None else watts / 1000 * hours * load.electricity
            total = None if hardware is None or electricity is None else hardware + electricity
    millions = sum(demand.rate for demand in load.demands) * hours * 3600 / 1e6
    per_joule = _per_joule(allocations, of_hosts)
    per_million = None if total is None else total / millions
    return Cost(units, hosts, hardware, watts, electricity, total, per_million, per_joule)


def unit_power(allocation: Allocation) -> Power | None:
    """Return one unit's power. A reading under load wins over the product's `watts`."""
    if len(allocation.chosen) == 1 and not is_slice(allocation.chosen[0].row):
        [(part, _)] = allocation.work(allocation.count)
        paced = [
            run
            for run in allocation.chosen[0].paced_runs
            if run.covers(part) and run.row["paced_power_w"]
        ]
        if paced:
            return Power(
                min(paced, key=lambda run: run.rate).row["paced_power_w"], PowerSource.PACED
            )
    if readings := _readings(allocation):
        source = max((power.source for power in readings), key=list(PowerSource).index)
        if allocation.is_spread:
            return _of_busy_module(allocation, readings, source)
        return Power(max(power.watts for power in readings), source)
    return _rated(allocation)


def _of_busy_module(
    allocation: Allocation, readings: Sequence[Power], source: PowerSource
) -> Power:
    """Devices that work at once draw what a whole module did, and at most the sum of their own."""
    watts = [power.watts for power in readings]
    seen = (config.contention and config.contention.power for config in allocation.chosen)
    whole = [power.watts for power in seen if power and power.source == source]
    models = zip(watts, allocation.chosen, allocation.speeds, strict=True)
    # Models that take turns on a device draw no more than the hungriest of them.
    by_device = grouped(models, lambda model: model[2].device)
    added = sum(max(own * config.split for own, config, _ in turns) for turns in by_device)
    return Power(max(*whole, *watts) if whole else added, source)


def _rated(allocation: Allocation) -> Power | None:
    """Return the given watts, or else the card's limit. Watts below a reading are too low."""
    limits = [config.row["power_limit_w"] or 0 for config in allocation.chosen]
    read = max(config.power.watts if config.power else 0 for config in allocation.chosen)
    given = allocation.terms.watts
    if given is not None and given >= read:
        return Power(given, PowerSource.GIVEN)
    whole_card = not is_slice(allocation.chosen[0].row) or allocation.terms.slices > 1
    return Power(max(limits), PowerSource.LIMIT) if max(limits) and whole_card else None


def _readings(allocation: Allocation) -> list[Power]:
    """Return the measured power of every model on the unit, or nothing if one lacks it.

    Short bursts read too low on a card. On a module they count, unless more watts were given.
    """
    is_module = allocation.chosen[0].row["family"] in ONE_MODULE
    found = [
        power
        for config in allocation.chosen
        if (power := config.power)
        if power.source != PowerSource.BURSTS
        or (is_module and power.watts >= (allocation.terms.watts or 0))
    ]
    return found if len(found) == len(allocation.chosen) else []


def _per_joule(allocations: Sequence[Allocation], of_hosts: float) -> float | None:
    """Return the samples a joule at full load, which does not depend on how full the units are."""
    watts = of_hosts
    for allocation in allocations:
        if readings := _readings(allocation):
            pairs = zip(allocation.demands, readings, strict=True)
            joules = sum(demand.rate * (power.joules or 0) for demand, power in pairs)
            watts += (
                _full_rate(allocation) * joules / sum(demand.rate for demand in allocation.demands)
            )
        elif rated := _rated(allocation):
            watts += allocation.count * rated.watts
        else:
            return None
    return sum(map(_full_rate, allocations)) / watts if watts else None


def _full_rate(allocation: Allocation) -> float:
    """Return the samples a second, in the load's mix of models, if no unit ever rested."""
    needed = utilization(tuple(zip(allocation.demands, allocation.speeds, strict=True)))
    return (
        sum(demand.rate for demand in allocation.demands)
        * allocation.count
        * allocation.terms.slices
        / needed
    )
