"""Flatten offers and their configurations into the records of `--format json`."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace

from results.procure.answer import Offer, OfferVerdict, SizedBy
from results.procure.assessment import PowerSource
from results.procure.caveats import offer_caveats
from results.procure.costs import Payment, unit_power
from results.procure.load import Demand, Load
from results.procure.paced import copies_ms
from results.procure.simulation import frame_p99_ms, is_pipeline, latencies
from results.procure.sizing import Allocation, BindingLimit
from results.schema import Row


@dataclass(frozen=True, kw_only=True)
class OfferRecord:
    """One offer for one model. The units and costs are those of the whole load, in each."""

    device_model: str
    way: Payment
    basis: SizedBy
    verdict: OfferVerdict
    reason: str | None
    units: int | None = None
    spares: int | None = None
    hosts: int | None = None
    total_cost: float | None = None
    hardware_cost: float | None = None
    electricity_cost: float | None = None
    cost_per_million: float | None = None
    watts: float | None = None
    samples_per_joule: float | None = None
    units_low: int | None
    units_high: int | None
    total_cost_low: float | None
    total_cost_high: float | None
    break_even_cost: float | None
    priced_by: str | None
    claimed_by: str | None
    model: str
    load_per_s: float
    p99_limit_ms: float | None
    frame_p99_limit_ms: float | None
    configuration: str | None = None
    measurement_id: str | None = None
    backend: str | None = None
    precision: str | None = None
    batch: int | None = None
    shapes: str | None = None
    power_mode: str | None = None
    placement: str | None = None
    model_units: int | None = None
    binding_limit: BindingLimit | None = None
    busy: float | None = None
    device_samples_per_s: float | None = None
    watts_from: PowerSource | None = None
    copies_ms: float | None = None
    estimated_p99_ms: float | None = None
    fill_ms: float | None = None
    wait_ms: float | None = None
    service_ms: float | None = None
    estimated_frame_p99_ms: float | None = None
    capacity_per_s: float | None = None
    capacity_limit_ms: float | None = None
    capacity_p99_ms: float | None = None
    paced_load: str | None = None
    paced_p99_ms: float | None = None
    paced_measurement_id: str | None = None
    caveats: str | None


@dataclass(frozen=True)
class ConfigurationRecord:
    """One configuration that was considered, sized for its model alone, and why it won or lost."""

    device_model: str
    way: Payment
    basis: SizedBy
    model: str
    measurement_id: str
    configuration: str
    units: int | None
    reason: str


def offer_record(offer: Offer, demand: Demand) -> OfferRecord:
    cost, low, high = offer.cost, offer.low, offer.high
    record = OfferRecord(
        device_model=offer.product.name,
        way=offer.way,
        basis=offer.basis,
        verdict=offer.verdict,
        reason=offer.reason,
        units_low=low.units if low else None,
        units_high=high.units if high else None,
        total_cost_low=low.total if low else None,
        total_cost_high=high.total if high else None,
        break_even_cost=offer.break_even,
        priced_by=offer.terms.priced_by,
        claimed_by=offer.terms.claim.source if offer.terms.claim else None,
        model=demand.model,
        load_per_s=demand.rate,
        p99_limit_ms=demand.p99_ms,
        frame_p99_limit_ms=demand.frame_p99_ms,
        caveats="; ".join(offer_caveats(offer)) or None,
    )
    if cost is None:
        return record
    return replace(
        _with_allocation(record, next(d for d in offer.allocations if demand in d.demands), demand),
        units=cost.units,
        spares=cost.units - sum(allocation.count for allocation in offer.allocations),
        hosts=cost.hosts if offer.product.needs_host or offer.terms.host_price else None,
        total_cost=cost.total,
        hardware_cost=cost.hardware,
        electricity_cost=cost.electricity,
        cost_per_million=cost.per_million,
        watts=cost.watts,
        samples_per_joule=cost.samples_per_joule,
    )


def offer_records(offer: Offer, load: Load) -> list[Row]:
    """Return the offer's record for each model, as plain data."""
    return [as_row(offer_record(offer, demand)) for demand in load.demands]


def as_row(record: OfferRecord | ConfigurationRecord) -> Row:
    """Turn a record into what JSON would give back: a dict, with enums as plain text."""
    return {k: str(v) if isinstance(v, str) else v for k, v in asdict(record).items()}


def configuration_records(offer: Offer) -> Iterator[ConfigurationRecord]:
    """Yield every configuration that was considered, each model's chosen one first."""
    for options in offer.tried:
        chosen = next((o for o in options if any(o.chosen[0] is c for c in offer.chosen)), None)
        for option in sorted(options, key=lambda option: (option is not chosen, not option.serves)):
            yield ConfigurationRecord(
                device_model=offer.product.name,
                way=offer.way,
                basis=SizedBy.MEASURED
                if option.serves and option.is_measured
                else SizedBy.ESTIMATE,
                model=option.demands[0].model,
                measurement_id=option.chosen[0].row["measurement_id"],
                configuration=option.chosen[0].label,
                units=option.units if option.serves else None,
                reason=_why_it_lost(option, chosen, len(offer.tried) > 1),
            )


def _with_allocation(record: OfferRecord, allocation: Allocation, demand: Demand) -> OfferRecord:
    """Fill in how the model is served, with its measured or else its estimated p99."""
    index = allocation.demands.index(demand)
    chosen, power = allocation.chosen[index], unit_power(allocation)
    copied = ("measurement_id", "backend", "precision", "batch", "shapes", "power_mode")
    record = replace(
        record,
        configuration=chosen.label,
        **{column: chosen.row[column] for column in copied},
        placement=allocation.places[index].name if allocation.places else None,
        model_units=allocation.units,
        binding_limit=allocation.binding,
        busy=allocation.busy,
        device_samples_per_s=allocation.speeds[index].rate,
        watts_from=power.source if power else None,
        copies_ms=max(map(copies_ms, chosen.rows)) or None,
    )
    if run := allocation.confirmation:
        return replace(
            record,
            paced_load=run.load,
            paced_p99_ms=run.row["paced_p99_ms"],
            paced_measurement_id=run.row["measurement_id"],
        )
    if chosen.capacity_limit_ms:
        held = ("capacity_per_s", "capacity_limit_ms", "capacity_p99_ms")
        return replace(record, **{column: chosen.row[column] for column in held})
    if not chosen.has_p99 or any(config.capacity_limit_ms for config in allocation.chosen):
        return record
    work = allocation.work(allocation.count)
    latency = latencies(work)[index]
    bounded = latency.wait_ms < math.inf  # With no headroom, a queue can grow without end.
    return replace(
        record,
        estimated_p99_ms=latency.total_ms if bounded else None,
        fill_ms=0.0,  # The server never waits for a batch to fill.
        wait_ms=latency.wait_ms if bounded else None,
        service_ms=latency.service_ms,
        estimated_frame_p99_ms=frame_p99_ms(work) if is_pipeline(work) else None,
    )


def _why_it_lost(allocation: Allocation, chosen: Allocation | None, several: bool) -> str:
    if not allocation.serves:
        return allocation.why_not()
    if allocation is chosen:
        return "chosen"
    if chosen is None:
        return "another model cannot be served"
    if allocation.count > chosen.count:
        return f"needs more units, for {allocation.binding}"
    if several:
        return "no better beside the other models"
    ours, theirs = unit_power(allocation), unit_power(chosen)
    if allocation.count < chosen.count or (
        ours and theirs and ours.source == theirs.source and ours.watts > theirs.watts
    ):
        return "draws more power"
    if chosen.is_measured and not allocation.is_measured:
        return "saves no unit, and is only an estimate"
    return "has less room to spare" if allocation.busy > chosen.busy else "saves no unit"
