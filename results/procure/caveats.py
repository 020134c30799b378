"""Say what could make an offer's figures wrong, and what all of the offers assume."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from results.procure.answer import ONLY_A_CAPACITY, Offer, maybe_cheaper
from results.procure.assessment import Configuration, PowerSource, unproven
from results.procure.capacity import was_searched
from results.procure.costs import Payment, unit_power
from results.procure.load import Load, product_name
from results.procure.paced import ROUNDING
from results.procure.placement import leans_on_the_gpu
from results.procure.sizing import Allocation, BindingLimit
from results.rows import disturbance
from results.schema import Row

_UNEVEN, _DRIFT_PCT = 1.2, 5


def offer_caveats(offer: Offer) -> list[str]:
    """List what could make this offer's figures wrong."""
    found = [
        text
        for allocation in offer.allocations
        if not offer.terms.claim
        for text in _allocation_caveats(offer, allocation)
    ]
    terms = offer.terms
    for option in offer.unsettled:
        why = "its device was shared" if option.chosen[0].is_shared else ONLY_A_CAPACITY
        why = why if option.serves else option.why_not()
        found.append(f"might need fewer units: {option.chosen[0].label} ({why})")
    if terms.claim:
        found.append(f"not measured: its rate is claimed by {terms.claim.source}")
    elif offer.allocations and offer.low is None:
        found.append("no range: a row has no interval")
    elif offer.allocations and offer.high is None:
        found.append("at the slow end of its interval, no number of units serves the load")
    if offer.allocations and offer.product.card:
        found.append(
            f"a unit is {terms.slices} of these MIG slices (--slices), each taken to be as fast "
            "beside busy neighbours as it was measured"
        )
    priced = offer.allocations and offer.way == Payment.BUY and terms.price is not None
    if priced and not terms.price:
        found.append("its price is 0, so it counts as free. Leave a price out if it is unknown")
    if priced and offer.product.needs_host and terms.host_price is None:
        found.append("no host's cost is counted (--host-price)")
    if offer.cost and offer.cost.watts and offer.product.needs_host and terms.host_watts is None:
        found.append("no host's power is counted (--host-watts)")
    if len(offer.allocations) > 1:
        found.append("each model with a bare rate has units of its own")
    if any(len(a.chosen) > 1 and not a.is_spread for a in offer.allocations) and not terms.claim:
        found.append("the models take turns on each unit, and were not measured together")
    return list(dict.fromkeys(found))


def assumptions(offers: Sequence[Offer], load: Load, rows: Sequence[Row]) -> Iterator[str]:
    """Yield the sentences that say what all of the offers assume."""
    serving = [offer for offer in offers if offer.allocations and not offer.terms.claim]
    if any(allocation.confirmation for offer in serving for allocation in offer.allocations):
        yield (
            "Where it says measured, a device served at least one unit's share of the load for "
            "some seconds, copies included. Its server sent partial batches, and yours has to."
        )
    allocations = [allocation for offer in serving for allocation in offer.allocations]
    if any(allocation.capacity for allocation in allocations):
        yield (
            "A capacity was held under random arrivals, copies included, by a server that sends "
            "partial batches and overlaps copies with compute. Yours has to."
        )
    if not serving or not all(a.capacity or a.confirmation for a in allocations):
        yield (
            "An estimate comes from a simulated server, which sends partial batches and overlaps "
            "copies with compute. Yours has to. Only the batches' times were measured."
        )
    used = (chosen.row for offer in serving for chosen in offer.chosen)
    for model in dict.fromkeys(row["model"] for row in used if row["batch"] is None):
        yield (
            f"{model} has no known batch, so its load and its costs count inferences, and not "
            "samples. If an inference holds several, run it again with `batch_axis`."
        )
    if any(demand.sources for demand in load.demands):
        yield "Sources are taken to be steady and out of step, and each to stay on one unit."
    if not all(demand.sources for demand in load.demands):
        yield "Samples are taken to arrive at random, and each unit to have a queue of its own."
    yield from _unmeasured_copies(serving)
    yield "Decoding and pre- and post-processing were not measured."
    if not all(demand.limit_ms for demand in load.demands):
        yield "Without a --p99, a model is sized for throughput alone."
    if any(offer.way == Payment.BUY and offer.total is not None for offer in offers):
        drawn = filter(
            None, (unit_power(allocation) for offer in serving for allocation in offer.allocations)
        )
        paced = any(power.source == PowerSource.PACED for power in drawn)
        unless = ", unless it was read under paced load" if paced else ""
        yield (
            f"Electricity is counted as if every unit always drew its full-load power{unless}."
            if load.electricity is not None
            else "Purchases leave out electricity (--electricity)."
        )
    if any(maybe_cheaper(offers)):
        yield "A device whose cost is missing could be the cheaper one."
    models = {demand.model for demand in load.demands}
    if unknown := sum(r["model"] in models and not product_name(r) for r in rows if r["median_ms"]):
        yield (
            f"Rows left out because their device's model is unknown: {unknown}. "
            "Import them again with --device-model."
        )


def _unmeasured_copies(offers: Sequence[Offer]) -> Iterator[str]:
    guessed = [
        (o, allocation)
        for o in offers
        for allocation in o.allocations
        if not (allocation.confirmation or allocation.capacity)
    ]
    names = (
        o.product.name
        for o, allocation in guessed
        if not all(c.has_copies for c in allocation.chosen)
    )
    lacking = dict.fromkeys(names)
    if lacking:
        yield (
            f"Times leave out copies to and from {', '.join(lacking)}, which were not measured, "
            "so they are too low."
        )


def _allocation_caveats(offer: Offer, allocation: Allocation) -> Iterator[str]:
    for demand, chosen in zip(allocation.demands, allocation.chosen, strict=True):
        yield from _configuration_caveats(chosen)
        behind = [run for run in chosen.paced_runs if run.may_rule_out and not run.kept_up]
        if behind:
            lightest = min(behind, key=lambda run: run.rate)
            yield f"{demand.model} did not keep up with {lightest.load}, which bounds a unit"
    if allocation.binding == BindingLimit.P99 and (
        failure := allocation.ruled_out(allocation.count - 1)
    ):
        yield f"a paced row rules out fewer units: {failure}"
    if len(allocation.chosen) == 1:
        yield from _evidence_caveats(offer, allocation)
    for config, place in zip(allocation.chosen, allocation.places, strict=False):
        model = config.row["model"]
        if leans_on_the_gpu(config):
            yield f"{model} is taken to hold the GPU too, as no whole module was measured"
        elif place.slowdown > 1:
            yield f"{model} is taken to be {place.slowdown - 1:.0%} slower, as in a busy module"
        elif allocation.is_spread and not config.contention:
            yield f"the other devices are taken not to slow {model}: no whole module was measured"


def _evidence_caveats(offer: Offer, allocation: Allocation) -> Iterator[str]:
    [demand], held = allocation.demands, allocation.capacity
    asked_ms = demand.p99_ms or math.inf
    if held and allocation.count > 1 and not was_searched(held, asked_ms):
        if (held_ms := held.capacity_limit_ms or math.inf) * ROUNDING < asked_ms:
            yield f"{demand.model} was held to {held_ms:g} ms, and a looser limit might save units"
    elif not allocation.is_measured:
        own = next(options for options in offer.tried if options[0].demands == (demand,))
        held_by = (o.units for o in own if o.capacity and o.serves and o.is_measured)
        if confirmed := list(filter(None, (*held_by, *(o.confirmed_units for o in own)))):
            yield f"measurements confirm only that {min(confirmed)} units serve {demand.model}"
        if allocation.chosen[0].row["concurrency"]:
            yield "no run can confirm this, since a whole module is never put under requests"


def _configuration_caveats(chosen: Configuration) -> Iterator[str]:
    row = chosen.row
    model = row["model"]
    for device_row in chosen.rows:
        if why := unproven(device_row):
            yield f"{model} is not known to be accurate: {why}"
        if fell := device_row["fallback_layers"]:
            yield f"{fell} of {model}'s layers fall back from the DLA to the GPU"
    if row["input_data"] == "generated" and row["precision"] not in ("fp32", "tf32"):
        yield f"{model}'s accuracy in {row['precision']} was checked on generated inputs only"
    if chosen.is_unsettled:
        yield f"{model}'s capacity may be too high, as power and temperature had not settled"
    if chosen.correction > 1:
        yield f"{model}'s times are raised by {chosen.correction - 1:.0%}, to match its capacity"
    if row["median_ms"] and (ratio := (row["mean_ms"] or 0) / row["median_ms"]) > _UNEVEN:
        yield f"{model}'s mean time is {ratio:.1f} times its median: was the device disturbed?"
    if chosen.throttling > 1:
        yield f"the device throttles, so {model}'s times are raised by {chosen.throttling - 1:.0%}"
    if row["shapes"] is None:
        yield f"the size of {model}'s inputs is unknown"
    if row["family"] == "jetson" and not row["power_mode"]:
        yield "the power mode is unknown"
    if chosen.capacity_limit_ms and chosen.is_sustained and not chosen.is_shared:
        return  # A settled capacity includes what heat and the power limit take.
    for what in filter(None, map(disturbance, chosen.rows)):
        yield f"the device was {what} while {model} was timed"
    if (row["drift_pct"] or 0) > _DRIFT_PCT:
        yield f"{model} slowed by {row['drift_pct']:.0f}% in the course of a pass"
