"""Put the answer of `procure` into a few sentences, for one screen and for the memo."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from results.output import cell
from results.procure.answer import (
    Offer,
    OfferVerdict,
    SizedBy,
    maybe_cheaper,
    not_judged,
    undecided,
)
from results.procure.assessment import PowerSource
from results.procure.caveats import offer_caveats
from results.procure.costs import Payment
from results.procure.load import Demand, Load
from results.procure.records import OfferRecord, offer_record

MISSING = "missing"
_MOST_SENTENCES = 2  # Of one kind. The details have the rest.


def money(amount: float | None) -> str:
    return MISSING if amount is None else f"{amount:,.{0 if amount >= 100 else 2}f}"


def headline(offers: Sequence[Offer], load: Load) -> Iterator[str]:
    """Yield the load, what to buy, its range and the runner-up, and what could change that."""
    period = f"{load.years:g} {'year' if load.years == 1 else 'years'}"
    spares = f" {load.spares} spare," if load.spares else ""
    frame_ms = load.demands[0].frame_p99_ms
    demands = ("; then " if frame_ms else "; ").join(map(_demand, load.demands))
    demands += f"; a frame's p99 within {frame_ms:g} ms" if frame_ms else ""
    yield f"Load: {demands}. {load.headroom:.0%} headroom,{spares} {period}."
    if not (offers and offers[0].cost):
        yield from not_judged(offers)
        return
    first, lead = offers[0], offers[0].basis.capitalize()
    lost = [offer for offer in offers if offer.verdict == OfferVerdict.LOST]
    close = [offer for offer in lost if offer.overlaps_best]
    if first.verdict == OfferVerdict.BEST:
        lead += ", but a close call" if close else ""
        spare = f", {load.spares} of them spare" if load.spares else ""
        yield f"{lead}: {first.action}{spare}, for {money(first.total)} in all."
    elif first.verdict == OfferVerdict.UNDECIDED:
        so_far = f"To {first.action} costs {money(first.total)} so far."
        yield f"No winner yet, as a cost is missing. {so_far}"
    else:
        yield f"{lead}, in units only: {first.action}, but {first.reason} (--price, --watts)."
    yield from _range(first)
    for allocation in first.allocations:
        placed = zip(allocation.demands, allocation.places, strict=False)
        if listed := ", ".join(f"{demand.model} on {place.name}" for demand, place in placed):
            yield f"Placement: {listed}."
    yield from list(undecided(offers))[:_MOST_SENTENCES]
    if lost and first.verdict == OfferVerdict.BEST:
        yield f"Runner-up: {lost[0].action}, which {lost[0].reason}."
        if close and close[0] is not lost[0]:
            yield f"To {close[0].action} {close[0].reason}."
    yield from list(maybe_cheaper(offers))[:_MOST_SENTENCES]
    yield from not_judged(offers)


def basis(offers: Sequence[Offer], load: Load) -> Iterator[str]:
    """Yield what was measured and what is assumed for the first offer, or why none serves."""
    if not (offers and offers[0].cost):
        reasons = dict.fromkeys(f"{offer.product.name}: {offer.reason}." for offer in offers)
        yield from list(reasons)[: 2 * _MOST_SENTENCES]
        return
    first = offers[0]
    records = [offer_record(first, demand) for demand in load.demands]
    for record in records if first.basis != SizedBy.CLAIMED else ():
        found = f"Measured: {record.model} in {record.configuration}"
        if record.paced_load:
            p99 = f", at a p99 of {cell(record.paced_p99_ms)} ms" if record.paced_p99_ms else ""
            found += f", with {record.paced_load}{p99}"
        elif record.capacity_per_s:
            found += f". {_held(first, record)}"
            rivals = (o for o in offers if o.cost and o.product is not first.product)
            if len(records) == 1 and (rival := next(rivals, None)):
                theirs = offer_record(rival, load.demands[0])
                found += f". {_held(rival, theirs)}" if theirs.capacity_per_s else ""
        elif record.estimated_p99_ms and not record.estimated_frame_p99_ms:
            found += f". Simulated: a p99 of {cell(record.estimated_p99_ms)} ms"
        yield f"{found}."
    if frame_ms := records[0].estimated_frame_p99_ms if first.basis != SizedBy.CLAIMED else None:
        yield f"Simulated: a frame's p99 of {cell(frame_ms)} ms."
    claims = {offer.product.name: offer.terms.claim for offer in offers}
    for name, claim in claims.items():
        if claim:
            yield f"Claimed for {name}: {claim.rate:.10g} samples/s, by {claim.source}."
    assumed = ["steady sources" if demand.sources else "random arrivals" for demand in load.demands]
    assumed += ["a server that sends partial batches", "no decoding or pre- and post-processing"]
    if first.basis == SizedBy.ESTIMATE and not all(config.has_copies for config in first.chosen):
        assumed.append("no time for copies")
    if first.way == Payment.BUY and first.total is not None and load.electricity is None:
        assumed.append("no electricity")
    if records[0].electricity_cost or (first.way == Payment.BUY and _pays_for_hosts(first)):
        yield f"Cost: {bill(first, records)}."
    yield f"Assumed: {', '.join(dict.fromkeys(assumed))}."
    if first.basis != SizedBy.CLAIMED and (caveats := offer_caveats(first)):
        shown, more = caveats[: 2 * _MOST_SENTENCES], len(caveats) - 2 * _MOST_SENTENCES
        yield f"Notes: {'; '.join(shown)}{f'; and {more} more' if more > 0 else ''}."


def bill(offer: Offer, records: Sequence[OfferRecord]) -> str:
    """Split an offer's total into its hardware and its electricity."""
    first = records[0]
    text = f"{money(first.hardware_cost)} to {first.way}"
    if first.way == Payment.BUY and _pays_for_hosts(offer):
        text += f", with {first.hosts} {'host' if first.hosts == 1 else 'hosts'}"
    if first.electricity_cost is None:
        return text
    sources = dict.fromkeys(record.watts_from for record in records)
    unread = (PowerSource.GIVEN, PowerSource.LIMIT)
    told = (str(source) if source in unread else f"read under {source}" for source in sources)
    power = f"{first.watts:,.0f} W all the time, {' and '.join(told)}"
    return f"{text}, and {money(first.electricity_cost)} for electricity ({power})"


def _pays_for_hosts(offer: Offer) -> bool:
    return bool(offer.terms.host_price) and offer.total is not None


def _held(offer: Offer, record: OfferRecord) -> str:
    """Give the capacity with its interval, and the share of it that a unit's load is."""
    config = next(c for c in offer.chosen if c.row["measurement_id"] == record.measurement_id)
    rate = record.device_samples_per_s or 0
    ends = " to ".join(_per_s(rate / factor) for factor in reversed(config.spread or ()))
    held = f"{_per_s(rate)} requests/s ({ends})" if ends else f"{_per_s(rate)} requests/s"
    return f"One {offer.product.name} holds {held}, and would be at {record.busy:.0%} of that"


def _per_s(rate: float) -> str:
    return f"{rate:,.{0 if rate >= 100 else 1}f}"


def _range(offer: Offer) -> Iterator[str]:
    low, high = offer.low, offer.high
    if low and high and low.units != high.units:
        costs = "" if low.total is None else f", for {money(low.total)} to {money(high.total)}"
        yield f"Range: {low.units} to {high.units} units{costs}."
    elif low and high:
        yield f"Range: {low.units} at both ends of the measurements' intervals."
    elif low:
        yield f"Range: from {low.units}; at the slow end, no number of units meets the limit."


def _demand(demand: Demand) -> str:
    noun = "source" if demand.sources == 1 else "sources"
    steady = demand.sources and f"{demand.sources} {noun} at {demand.rate / demand.sources:g} fps"
    limit = f", p99 within {demand.p99_ms:g} ms" if demand.p99_ms else ""
    return f"{demand.model}, {steady or f'{demand.rate:.10g} samples/s'}{limit}"
