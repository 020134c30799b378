"""Find the runs that would confirm an offer, or measure what it had to do without."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from agents.worker.contract import LONGEST_LIMIT_MS
from inventory.backends import backend_of
from results.output import in_full
from results.procure.answer import Offer, OfferVerdict
from results.procure.assessment import PowerSource
from results.procure.capacity import was_searched
from results.procure.costs import Payment, hardware_cost, payments, unit_power
from results.procure.load import Demand, Load
from results.procure.paced import POISSON, STAGGERED
from results.procure.sizing import Allocation, BindingLimit
from results.rows import grouped
from results.schema import Row

# In each of at least two passes: a p99 needs 300 in all.
_ITERATIONS, _REQUESTS = 200, 150
_PACED_S = 5
_SMALL_BATCH = 32
_MOST_GAIN = 2  # Another batch size, or the DLA cores, may raise a unit's throughput this much.
_UNDER_LOAD = (PowerSource.PACED, PowerSource.CAPACITY, PowerSource.FULL_LOAD)
_HAS_DLA = re.compile(r"AGX Orin|Orin NX|Xavier")


@dataclass(frozen=True)
class MissingRun:
    """A run that has yet to be made, with the settings of `row` apart from those given here."""

    purpose: str
    row: Row
    more: dict[str, Any] = field(default_factory=dict)  # Settings, as a campaign names them.
    batches: Sequence[int] = ()  # Other batch sizes to run at,
    cases: Sequence[Row] = ()  # or rows of its engine, to run in their own profiles.

    @property
    def label(self) -> str:
        return f"{self.row['model']} on {self.row['device_model']} {self.purpose}"


def missing_runs(offer: Offer, load: Load, rows: Sequence[Row]) -> Iterator[MissingRun]:
    """Yield an offer's missing runs, each of the files that its model was last measured from."""
    own = (row for row in rows if row["median_ms"] and not row["imported_from"])
    latest = {row["model"]: row for row in own}
    for run in () if offer.terms.claim else _missing_runs(offer, load, rows):
        last = latest.get(run.row["model"], run.row)
        if last["model_hash"] == run.row["model_hash"]:
            yield run
        else:
            yield replace(run, row=run.row | {"model_files": last["model_files"]})


def _missing_runs(offer: Offer, load: Load, rows: Sequence[Row]) -> Iterator[MissingRun]:
    """`rows` supply the settings of a model that the product never ran."""
    for demand, tried in zip(load.demands, offer.tried, strict=True):
        limit_ms = offer.search_limit_ms(demand)
        serving = next((a for a in offer.allocations if demand in a.demands), None)
        if not tried:
            yield from _first_run(offer, demand, rows)
            continue
        doubted = offer.unsettled if serving else offer.undecided(tried)
        doubted = [option for option in doubted if option.demands == (demand,)]
        if limit_ms and not (serving and len(serving.chosen) > 1):
            yield from _searches(tried, doubted, serving, limit_ms)
            doubted = [o for o in doubted if o.lacks_p99 or o.chosen[0].row["concurrency"]]
            doubted += _outrun(tried) if demand.sources else []
        elif serving or not (doubted or any(option.serves for option in tried)):
            yield from _at_other_batches(tried, serving)
        yield from map(_again, doubted)
        if serving:
            yield from _to_confirm(offer, load, serving, tried)
            yield from _with_the_dla(offer, serving, tried)


def could_win(offer: Offer, first: Offer, load: Load) -> bool:
    """Tell whether more rows could make it the best: its throughput alone leaves it a chance."""
    most = (first.high and first.high.total) or first.total
    unclear = offer.overlaps_best or offer.verdict == OfferVerdict.UNDECIDED
    if offer is first or most is None or unclear:
        return True
    if offer.terms.price is None and offer.terms.price_per_hour is None:
        return False
    fewest = 1
    if offer.allocations and not offer.unsettled:
        needed = sum(map(_at_best, offer.allocations))
        fewest = math.ceil(needed / _MOST_GAIN)
    return hardware_cost(fewest + load.spares, offer.terms, offer.way, load) <= most


def _at_best(allocation: Allocation) -> float:
    """Return the units that its throughput needs, if a capacity has slowed it for no reason."""
    return (allocation.least or 1) / max(config.correction for config in allocation.chosen)


def batch_dims(row: Row) -> list[str]:
    """Name the row's dimensions that are its batch size."""
    dims = {} if row["capacity_limit_ms"] else json.loads(row["dims"] or "{}")  # It has none.
    equal = [name for name, size in dims.items() if size == row["batch"]]
    return [name for name in equal if "batch" in name.lower()] or equal[:1]


def _first_run(offer: Offer, demand: Demand, rows: Sequence[Row]) -> Iterator[MissingRun]:
    """Run a model that the product never ran, as it last ran elsewhere."""
    own = min(offer.product.rows, key=lambda row: row["kind"] != "gpu")
    here = {key: own[key] for key in ("kind", "family", "device_model", "power_mode")}
    here |= dict.fromkeys(("backend", "concurrency", "clocks", "runtime"))
    for row in [row for row in rows if row["model"] == demand.model and row["median_ms"]][-1:]:
        limit_ms, moved = offer.search_limit_ms(demand), row | here
        yield _search(moved, limit_ms) if limit_ms else MissingRun("on this device", moved)


def _searches(
    tried: Sequence[Allocation],
    doubted: Sequence[Allocation],
    serving: Allocation | None,
    limit_ms: float,
) -> Iterator[MissingRun]:
    """Search each family that would confirm the answer, or that might need fewer units."""
    units = serving.count if serving else math.inf

    def is_promising(option: Allocation) -> bool:
        if serving and option.chosen[0] is serving.chosen[0]:
            return units > 1 or not serving.is_measured
        fewest = option.speeds and math.ceil(_at_best(option) / _MOST_GAIN)
        return any(option is other for other in doubted) or bool(fewest and fewest < units)

    promising = [option.chosen[0] for option in tried if is_promising(option)]
    lacking = (c for c in promising if not (c.row["concurrency"] or was_searched(c, limit_ms)))
    for family in grouped(lacking, lambda config: config.family):
        yield _search(family[-1].row, limit_ms)


def _outrun(tried: Sequence[Allocation]) -> list[Allocation]:
    """List the capacities that one steady source exceeds. Only its batches' times can size that."""
    if any(option.serves for option in tried):
        return []
    timed = {option.chosen[0].family for option in tried if option.speeds and not option.capacity}
    return [
        option
        for option in tried
        if (held := option.capacity) and option.speeds and not held.serves_nothing
        if option.is_expected_to_serve(1) and held.family not in timed
    ]


def _search(row: Row, limit_ms: float) -> MissingRun:
    limit = in_full(min(limit_ms, LONGEST_LIMIT_MS))
    timing = {"streams": 1, "cold_l2": False}
    purpose = f"in {row['precision']}, for its capacity within {limit} ms"
    return MissingRun(purpose, row, {"capacity": f"{limit}ms", "timing": timing})


def _at_other_batches(
    tried: Sequence[Allocation], serving: Allocation | None
) -> Iterator[MissingRun]:
    """Where no search applies, add the powers of two that the simulation could use."""
    usable = [option for option in tried if option.speeds]
    if not usable or (serving and serving.binding in (BindingLimit.NONE, BindingLimit.SOURCES)):
        return
    chosen = (o for o in usable if serving and any(o.chosen[0] is c for c in serving.chosen))
    option = next(chosen, min(usable, key=lambda option: option.speeds[0].tail_ms))
    [config], [speed], limit_ms = option.chosen, option.speeds, option.demands[0].limit_ms
    most = 2 * speed.batch if 2 * speed.tail_ms < (limit_ms or math.inf) else speed.batch
    # Small batches that are sure to fit half of the limit are all tried at once.
    while limit_ms and most < _SMALL_BATCH and 4 * most * speed.tail_ms < speed.batch * limit_ms:
        most *= 2
    timed = (other.chosen[0] for other in tried if not other.capacity)
    measured = {other.row["batch"] for other in timed if other.family == config.family}
    batches = _powers_of_two(most) if limit_ms else [most]
    if set(batches) - measured and _has_batch_axis(config.row):
        purpose = f"at batch {', '.join(map(str, batches))}, which might need fewer units"
        yield MissingRun(purpose, config.row, batches=batches)


def _powers_of_two(most: int) -> list[int]:
    return sorted({most, *(2**power for power in range(most.bit_length()))})


def _has_batch_axis(row: Row) -> bool:
    return bool(batch_dims(row)) or row["request_shapes"] not in (None, row["shapes"])


def _again(option: Allocation) -> MissingRun:
    """Repeat a configuration whose row cannot be used, for long enough to have a p99."""
    [config] = option.chosen
    if option.capacity:  # No search applies, so the simulation needs the times of its batches.
        batches = _powers_of_two(config.row["batch"] or 1) if _has_batch_axis(config.row) else ()
        return MissingRun("for the times of its batches", config.row, batches=batches)
    timing: dict[str, Any] = {"cold_l2": False} if config.left_out else {}
    if option.demands[0].limit_ms and not config.has_p99 and config.row["median_ms"]:
        slowest_ms = max(row["median_ms"] or 0 for row in config.rows)
        timing["seconds"] = math.ceil(_ITERATIONS * slowest_ms / 1000)
    purpose = "for long enough to have a p99" if option.lacks_p99 else "again, for a usable row"
    return MissingRun(purpose, config.row, {"timing": timing}, cases=[config.row])


def _to_confirm(
    offer: Offer, load: Load, serving: Allocation, tried: Sequence[Allocation]
) -> Iterator[MissingRun]:
    """Pace a load that no capacity search decides, and read the power if that counts."""
    [demand] = tried[0].demands
    chosen, limit_ms = serving.chosen[serving.demands.index(demand)], offer.search_limit_ms(demand)
    if limit_ms and len(serving.chosen) == 1 and not chosen.row["concurrency"]:
        if not was_searched(chosen, limit_ms) and not serving.is_measured:
            return  # The search reads the power too.
        if was_searched(chosen, limit_ms) and demand.sources:
            serving = _as_steady(serving, tried)
            [chosen] = serving.chosen
    power = unit_power(serving)
    readable = (offer.product.is_computer or offer.product.needs_host) and not offer.product.card
    counted = readable and load.electricity and Payment.BUY in payments(offer.terms)
    unsure = counted and (power is None or power.source not in _UNDER_LOAD)
    energy = {"energy": True} if unsure and not chosen.row["concurrency"] else {}
    if serving.can_be_paced and not serving.confirmation:
        [(part, _)] = serving.work(serving.count)
        more, cases = {"paced": _paced(part), **energy}, [*chosen.smaller, chosen.row]
        if chosen.throttling > 1 or chosen.is_sustained:  # A cool device confirms no hot one.
            more["timing"] = {"preset": "sustained"}
        yield MissingRun("under one unit's share of the load", chosen.row, more, cases=cases)
    elif energy and not chosen.capacity_limit_ms:
        yield MissingRun("for its power at full load", chosen.row, energy, cases=[chosen.row])


def _as_steady(serving: Allocation, tried: Sequence[Allocation]) -> Allocation:
    """Steady sources may need fewer units than a capacity allows, which only pacing can show."""
    unbounded = (
        replace(option, chosen=(replace(option.chosen[0], capacities=()),))
        for option in tried
        if option.speeds and option.can_be_paced
    )
    return min([serving, *unbounded], key=lambda option: option.units or math.inf)


def _paced(part: Demand) -> dict[str, Any]:
    """Return the `paced` settings for one unit's load, rounded up so that the run covers it."""
    sources = part.sources or 1
    fps = math.ceil(round(part.rate / sources * 1000, 6)) / 1000
    seconds = math.ceil(_REQUESTS / part.rate) if part.p99_ms else 0
    paced = {"sources": sources, "fps": fps, "arrivals": STAGGERED if part.sources else POISSON}
    return paced | ({"seconds": seconds} if seconds > _PACED_S else {})


def _with_the_dla(
    offer: Offer, serving: Allocation, tried: Sequence[Allocation]
) -> Iterator[MissingRun]:
    """Time a whole module, if its DLA cores might save a unit or the answer counts on them."""
    if serving.binding in (BindingLimit.NONE, BindingLimit.SOURCES) and not serving.is_spread:
        return
    row = serving.chosen[serving.demands.index(tried[0].demands[0])].row
    rows = [option.chosen[0].row for option in tried]
    has_dla = _HAS_DLA.search(offer.product.name) or any(row["kind"] == "dla" for row in rows)
    uses_dla = "dla" in backend_of(row["backend"]).kinds
    if has_dla and uses_dla and not any(row["concurrency"] for row in rows):
        row = row | {"device_model": row["device_model"].removesuffix(" DLA")}
        yield MissingRun("on the GPU and the DLA cores at once", row, {"whole_module": True})
