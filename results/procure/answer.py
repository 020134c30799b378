"""Price each product for the load, rank the offers, and say why each of the others lost."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum

from results.procure.assessment import Configuration, row_criteria
from results.procure.capacity import was_searched, with_capacities
from results.procure.configurations import configurations
from results.procure.costs import Cost, Payment, cost_of, payments, unit_power
from results.procure.doubts import Bill, break_evens
from results.procure.input_sizes import require_one_size
from results.procure.load import Claim, Demand, Load, Product, Terms, products, unmeasured_product
from results.procure.placement import for_placing, over_all_cores
from results.procure.server import Speed
from results.procure.sizing import Allocation, layouts
from results.schema import Row
from results.steering import require_same_values

ONLY_A_CAPACITY = "a capacity does not tell how long a model takes beside others"
_POWER_ERROR = 0.05  # Power readings of two cards may differ by this share for no reason.


class OfferVerdict(StrEnum):
    """How an offer fared against the others."""

    BEST = "best"
    UNDECIDED = "undecided"  # A missing cost decides whether it is the best.
    LOST = "lost"
    COST_UNKNOWN = "cost unknown"
    CANNOT_SERVE = "cannot serve"
    NOT_JUDGED = "not judged"


class SizedBy(StrEnum):
    """Whether a capacity row or a paced run confirms the number of units, or it is simulated."""

    MEASURED = "measured"
    ESTIMATE = "estimate"
    CLAIMED = "claimed"  # By somebody else's figure.


@dataclass(frozen=True)
class Offer:
    """The cheapest way to serve the load by buying, or by renting, one product."""

    product: Product
    terms: Terms
    way: Payment
    # For each model, every configuration, sized for that model alone.
    tried: tuple[tuple[Allocation, ...], ...]
    allocations: tuple[Allocation, ...] = ()  # The chosen ones; none if it cannot serve the load.
    cost: Cost | None = None
    # The cost at each end of the 95% intervals. None without one, or if the limit is then missed.
    low: Cost | None = None
    high: Cost | None = None
    verdict: OfferVerdict = OfferVerdict.CANNOT_SERVE
    reason: str | None = None
    overlaps_best: bool = False  # It lost by less than the measurements may be off.
    has_unchecked_rows: bool = False  # --allow-unchecked would admit rows of a model that it lacks.
    break_even: float | None = None  # It wins if the missing costs differ by this much.

    @property
    def chosen(self) -> list[Configuration]:
        return [config for allocation in self.allocations for config in allocation.chosen]

    @property
    def basis(self) -> SizedBy:
        if self.terms.claim:
            return SizedBy.CLAIMED
        confirmed = self.allocations and all(
            allocation.is_measured for allocation in self.allocations
        )
        return SizedBy.MEASURED if confirmed else SizedBy.ESTIMATE

    @property
    def total(self) -> float | None:
        return self.cost.total if self.cost else None

    @property
    def action(self) -> str:
        mark = " (not measured)" if self.terms.claim else ""
        return f"{self.way} {self.cost.units if self.cost else 0} x {self.product.name}{mark}"

    @property
    def unsettled(self) -> list[Allocation]:
        """The configurations that might save a unit, if only they had a good row."""
        return [
            option
            for allocation in self.allocations
            for options in self.tried
            for option in options
            if option.demands[0] in allocation.demands and allocation.count > 1
            if not self.has_no_use_for(option, options)
            if _might_beat(option, options, allocation.count) or self._is_only_a_capacity(option)
        ]

    def must_share(self, demand: Demand) -> bool:
        """Tell whether the model has a limit to meet on units that other models use too."""
        steady = [own[0].demands[0] for own in self.tried if own and own[0].demands[0].sources]
        beside = demand.sources and len(steady) > 1 and any(other.p99_ms for other in steady)
        return bool(demand.frame_p99_ms or beside)

    def _is_only_a_capacity(self, option: Allocation) -> bool:
        """Tell whether it is a capacity, where sharing a unit needs the times of its batches."""
        return bool(option.capacity and option.speeds and self.must_share(option.demands[0]))

    def search_limit_ms(self, demand: Demand) -> float | None:
        """Return the limit of the capacity search that would size the model, if one would."""
        return None if self.must_share(demand) else demand.p99_ms

    def has_no_use_for(self, option: Allocation, options: Sequence[Allocation]) -> bool:
        """Tell whether a model's other rows have answered all that a good row of it could."""
        [config], [demand] = option.chosen, option.demands
        if limit_ms := self.search_limit_ms(demand):
            # Steady sources may exceed a capacity, so their ordinary rows still count.
            return bool(option.capacity or not demand.sources) and was_searched(config, limit_ms)
        if not option.capacity:
            return False
        timed = (other.chosen[0] for other in options if other.speeds and not other.capacity)
        return any(other.family == config.family for other in timed)

    def undecided(self, options: Sequence[Allocation]) -> list[Allocation]:
        """List a model's options that are of no use only for want of a good measurement."""
        return [
            option
            for option in options
            if not self.has_no_use_for(option, options)
            if option.is_undecided or self._is_only_a_capacity(option)
        ]


def _might_beat(option: Allocation, options: Sequence[Allocation], units: int) -> bool:
    """Tell whether a good row of one of a model's `options` could need fewer than `units`."""
    [config] = option.chosen
    if option.lacks_p99 and not option.serves and (option.least or 0) < units:
        return True
    if not (config.outdated or config.is_shared):
        return config.was_lost
    others = (other.chosen[0] for other in options)
    if any(
        c.setup == config.setup and (c.has_failed or (c.speed and not c.is_shared)) for c in others
    ):
        return False
    if speed := config.past_speed:
        past = replace(option, chosen=(replace(config, speed=speed),))
        return (past.units or units) < units
    return config.was_lost or bool(config.speed)


def procure(
    rows: Sequence[Row], load: Load, terms: Mapping[str, Terms], unchecked: bool = False
) -> list[Offer]:
    """Return an offer for each product and way to pay, the best first.

    `rows` are oldest first, and `terms` is keyed by product. `unchecked` admits rows whose
    accuracy is not proven.
    """
    models = [demand.model for demand in load.demands]
    rows = [row for row in rows if row["model"] in models]
    criteria = {}
    for model in models:
        own = [row for row in rows if row["model"] == model]
        criteria[model] = row_criteria(own, unchecked)
        current = (None, criteria[model].model_hash)
        usable = [row for row in own if row["model_hash"] in current]
        require_one_size(model, usable)
        require_same_values(model, usable)
    offers = []
    claimed = [unmeasured_product(name) for name, given in terms.items() if given.claim]
    for product in [*products(rows, terms), *claimed]:
        given = terms.get(product.name, Terms())
        tried = []
        for demand in load.demands:
            own = [row for row in product.rows if row["model"] == demand.model]
            found = (
                [_claimed(product, given.claim)]
                if given.claim
                else with_capacities(configurations(own, criteria[demand.model]))
            )
            if len(models) > 1 and product.is_jetson:
                found = for_placing(found, product.rows)
                found += list(over_all_cores(found))
            tried.append(tuple(Allocation((demand,), (c,), given, load.headroom) for c in found))
        possible = layouts([[option for option in options if option.serves] for options in tried])
        for way in payments(given):
            offer = Offer(product, given, way, tuple(tried))
            offers.append(_cheapest(offer, possible, load) if possible else _unable(offer, load))
    offers.sort(key=_rank)
    offers = [_with_verdict(offer, offers[0], load) for offer in offers]
    if any(offer.verdict == OfferVerdict.UNDECIDED for offer in offers):
        reason = "cheapest only in the costs that are known"
        offers[0] = replace(offers[0], verdict=OfferVerdict.UNDECIDED, reason=reason)
    return offers


def undecided(offers: Sequence[Offer]) -> Iterator[str]:
    """Yield a sentence for each offer that wins if a missing cost is beyond its break-even."""
    for offer in offers[1:]:
        if offer.verdict == OfferVerdict.UNDECIDED:
            yield f"To {offer.action} {offer.reason}."


def maybe_cheaper(offers: Sequence[Offer]) -> Iterator[str]:
    """Yield a sentence for each device that serves the load, but is not on offer at any price."""
    for offer in offers:
        if offer.cost and offer.cost.hardware is None and (total := offers[0].total) is not None:
            most = total / offer.cost.units
            yield f"{offer.product.name} has no price, and may be cheaper below {most:,.0f} a unit."


def not_judged(offers: Sequence[Offer]) -> Iterator[str]:
    """Yield sentences that name the products that may have lost for lack of good rows."""
    names = [offer.product.name for offer in offers if offer.verdict == OfferVerdict.NOT_JUDGED]
    if listed := ", ".join(dict.fromkeys(names)):
        perhaps = ", and perhaps cheaper" if offers[0].cost else ""
        yield f"Not judged for lack of usable rows{perhaps}: {listed}."
    if listed := ", ".join(dict.fromkeys(o.product.name for o in offers if o.unsettled)):
        yield f"Rows that were lost, shared, outdated or without a p99 might save units: {listed}."


def _claimed(product: Product, claim: Claim) -> Configuration:
    return Configuration(product.rows, Speed(1, claim.rate, 0), claim=claim)


def _rank(offer: Offer) -> tuple[float, ...]:
    """Order offers by cost, then by units, and then by the room that they leave."""
    if not offer.cost:
        return math.inf, math.inf
    busy = max(allocation.busy for allocation in offer.allocations)
    return math.inf if offer.total is None else offer.total, offer.cost.units, busy


def _cheapest(offer: Offer, possible: Sequence[tuple[Allocation, ...]], load: Load) -> Offer:
    """Choose the cheapest layout; of equals, the one that rests on the most measurements."""

    def rank(layout: tuple[Allocation, ...]) -> tuple[float, ...]:
        cost = cost_of(layout, offer.way, load)
        money = cost.total if comparable else cost.hardware
        unconfirmed = sum(not allocation.is_measured for allocation in layout)
        busy = max(allocation.busy for allocation in layout)
        return money or 0, cost.units, unconfirmed, len(layout), busy

    # A power reading that is missing, or of another kind, must not decide the layout.
    sources = {power and power.source for layout in possible for power in map(unit_power, layout)}
    comparable = len(sources) == 1 and None not in sources
    best = min(possible, key=rank)
    low, high = (_cost_at_end(best, end, offer.way, load) for end in (0, 1))
    cost = cost_of(best, offer.way, load)
    # Close to a limit, the simulation's noise can outweigh a narrow interval.
    low, high = low and min(low, cost, key=_units), high and max(high, cost, key=_units)
    return replace(offer, allocations=best, cost=cost, low=low, high=high)


def _units(cost: Cost) -> int:
    return cost.units


def _cost_at_end(layout: Sequence[Allocation], end: int, way: Payment, load: Load) -> Cost | None:
    if not all(config.spread for allocation in layout for config in allocation.chosen):
        return None
    moved = [replace(allocation, end=end) for allocation in layout]
    return cost_of(moved, way, load) if all(allocation.units for allocation in moved) else None


def _unable(offer: Offer, load: Load) -> Offer:
    """Explain an offer that serves no load. It cannot serve only if good rows show that."""
    reasons, unchecked, open_ended = [], [], []
    for demand, options in zip(load.demands, offer.tried, strict=True):
        if not any(option.serves for option in options):
            reasons.append(_why_unable(demand, offer.undecided(options) or options))
            unchecked.append(any(option.chosen[0].only_unchecked for option in options))
            open_ended.append(not any(map(_tells, options)) or bool(offer.undecided(options)))
    if not reasons:
        lacking = [option for options in offer.tried for option in offer.undecided(options)]
        reasons, open_ended = [_why_not_together(lacking, load)], [bool(lacking)]
    return replace(
        offer,
        verdict=OfferVerdict.NOT_JUDGED if all(open_ended) else OfferVerdict.CANNOT_SERVE,
        reason="; ".join(reasons),
        has_unchecked_rows=any(unchecked),
    )


def _tells(option: Allocation) -> bool:
    """A capacity that one steady source exceeds does not show that the source is too much."""
    [config] = option.chosen
    timed = option.speeds and (config.serves_nothing or not option.capacity)
    return bool(timed or config.has_failed)


def _why_not_together(lacking: Sequence[Allocation], load: Load) -> str:
    if models := dict.fromkeys(option.demands[0].model for option in lacking if option.capacity):
        return f"{' and '.join(models)}: {ONLY_A_CAPACITY}"
    if limit_ms := load.demands[0].frame_p99_ms:
        return f"the stages do not fit one unit, in {limit_ms:g} ms or its memory or power mode"
    return "the models of one source do not fit one unit, in its time, memory or power mode"


def _why_unable(demand: Demand, options: Sequence[Allocation]) -> str:
    if not options:
        return f"{demand.model} was not measured on it"
    if usable := [option for option in options if option.speeds]:
        nearest = min(usable, key=lambda o: o.chosen[0].capacity_limit_ms or o.speeds[0].tail_ms)
        [config] = nearest.chosen
        shared = ", on a shared device" if config.is_shared else ""
        if config.capacity_limit_ms:
            return f"{demand.model} in {config.row['precision']}{shared}: {nearest.why_not()}"
        return f"{demand.model} at its quickest ({config.label}{shared}): {nearest.why_not()}"
    reasons = Counter(option.why_not() for option in options).most_common(3)
    return f"{demand.model} has no usable row: {'; '.join(reason for reason, _ in reasons)}"


def _with_verdict(offer: Offer, first: Offer, load: Load) -> Offer:
    if offer.cost is None or first.cost is None:
        return offer
    known = offer.cost.hardware
    if (
        offer.total is None
        and first.total is not None
        and known is not None
        and known < first.total
    ):
        gap = first.total - known
        reason = (
            f"is cheaper if its electricity costs under {gap:,.0f}; its power is unknown (--watts)"
        )
        return replace(offer, verdict=OfferVerdict.UNDECIDED, reason=reason, break_even=gap)
    if offer.total is None or first.total is None:
        lacking = "its price" if offer.cost.hardware is None else "its power, for the electricity,"
        return replace(offer, verdict=OfferVerdict.COST_UNKNOWN, reason=f"{lacking} is missing")
    if offer is first:
        return replace(offer, verdict=OfferVerdict.BEST)
    extra = offer.total - first.total
    leader, rival = (
        Bill(first.product, first.terms, first.way, first.cost),
        Bill(offer.product, offer.terms, offer.way, offer.cost),
    )
    costs = f"costs {extra:,.{0 if extra >= 10 else 2}f} more" if extra else "costs the same"
    if conditions := break_evens(leader, rival, extra, load):
        reason = f"{costs} so far, and wins if {' or '.join(conditions)}"
        return replace(offer, verdict=OfferVerdict.UNDECIDED, reason=reason, break_even=extra)
    if extra and first.total:
        costs += f" ({extra / first.total:.0%})" if extra >= first.total / 100 else " (under 1%)"
    doubt = _doubt(offer, first, extra) if extra else None
    reason = f"{costs}, but {doubt}, so the order is unclear" if doubt else costs
    return replace(offer, verdict=OfferVerdict.LOST, reason=reason, overlaps_best=bool(doubt))


def _doubt(offer: Offer, first: Offer, extra: float) -> str | None:
    """Say why the measurements do not show that the offer is the dearer one, if they do not."""
    if held_ms := _held_to_less(offer, first):
        return f"its capacity was measured within only {held_ms:g} ms"
    if offer.product is first.product:  # Bought or rented, its units move together.
        ends = [(offer.low, first.low), (offer.high, first.high)]
    elif first.low and not first.high:
        return "the ranges overlap"
    else:
        ends = [(offer.low or offer.cost, first.high or first.cost)]
    if any(ours and theirs and (ours.total or 0) <= (theirs.total or 0) for ours, theirs in ends):
        return "the ranges overlap"
    bills = [own.cost.electricity or 0 for own in (offer, first) if own.cost]
    return "a power reading may be off by more" if extra < _POWER_ERROR * min(bills) else None


def _held_to_less(offer: Offer, first: Offer) -> float | None:
    """Return the limit of a capacity that sizes the offer, if the best had a looser one.

    No bound is known on what a looser limit gains, so only the price of one unit can rule it out.
    """
    if offer.product is first.product or not offer.cost:
        return None
    if (offer.total or 0) / offer.cost.units > (first.total or 0):
        return None
    theirs = {a.demands: a.capacity.capacity_limit_ms for a in first.allocations if a.capacity}
    for allocation in offer.allocations:
        held, asked_ms = allocation.capacity, allocation.demands[0].p99_ms or math.inf
        if held and allocation.count > 1 and not was_searched(held, asked_ms):
            held_ms = held.capacity_limit_ms or math.inf
            if held_ms < (theirs.get(allocation.demands) or asked_ms):
                return held_ms
    return None
