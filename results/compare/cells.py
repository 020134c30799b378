"""One candidate in one case: its latency over identical devices, and its ratio to the baseline.

A unit is one device. Identical units are pooled, and one that lags behind its peers is named.
What stands for the latency of a capacity row is its time for each request.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum

from agents.worker.contract import Status
from results.columns import MEDIAN_WITH_INTERVAL
from results.compare.caveats import differences, mismatches, unknowns
from results.rows import disturbance, is_shared, names_no_model
from results.schema import Row
from results.statistics import (
    CAPACITY_WITH_INTERVAL,
    Allowance,
    Estimate,
    Spread,
    cost_of,
    geometric_mean,
    pooled,
)
from results.work import has_figure, is_capacity

# Latencies that are closer than this, with confidence, are the same.
MARGIN = 0.02
HARDWARE = ("device_model", "kind", "memory_gb", "threads")
RATIO = ("ratio", "ratio_low", "ratio_high")
NO_RATE = "serves no load within the limit"


class RatioVerdict(StrEnum):
    """What the interval of a ratio says of a candidate."""

    FASTER = "faster"
    SLOWER = "slower"
    SAME = "same"
    UNCLEAR = "unclear"


@dataclass(frozen=True, eq=False)
class PooledUnits:
    """The identical devices that ran one candidate in one case, taken as one."""

    row: Row  # The latest good row, with the latency of all the units.
    latencies: dict[str, Estimate]  # By device.
    rows: dict[str, Row]  # The rows behind those latencies.
    remarks: list[str]  # Chiefly on the units that are left out.
    disturbed: list[str]  # Remarks on the units that count, but were shared or throttled.


@dataclass(frozen=True)
class Lag:
    """A unit's latency over its peers', as the geometric mean of the cases that they share."""

    ratio: float
    cases: int


def hardware(row: Row) -> tuple[object, ...] | None:
    """Return what identical devices have in common, or None if this row does not tell enough."""
    if row["imported_from"] or names_no_model(row["device_model"]):
        return None
    return tuple(row[column] for column in HARDWARE)


def pool_units(rows: Sequence[Row]) -> PooledUnits:
    """Pool the rows of identical units, given oldest first, that are like the latest good one."""
    good = [row for row in rows if row["status"] == Status.OK and has_figure(row)]
    alone = [row for row in good if not is_shared(row)]
    lead = [*rows, *(alone or good), *filter(cost_of, alone or good)][-1]
    latencies, remarks, disturbed = {}, [], []
    for row in rows:
        if row is not lead and row["status"] != Status.OK:
            if good or row["status"] != lead["status"]:
                why = ": ".join(filter(None, (row["status"], row["reason"])))
                remarks.append(f"{row['device']} is left out ({why})")
        elif row is not lead and (found := differences(row, lead)):
            remarks.append(f"{row['device']} is left out ({', '.join(found)})")
        elif alone and is_shared(row):
            remarks.append(f"{row['device']} is left out ({disturbance(row)})")
        elif has_figure(row):
            if cost := cost_of(row):
                latencies[row["device"]] = cost
            elif cost_of(lead):
                remarks.append(f"{row['device']} is left out (it {NO_RATE})")
            if what := disturbance(row):
                disturbed.append(f"{row['device']} was {what}")
    if len(latencies) > 1:
        if len({row["driver_version"] for row in good if row["device"] in latencies}) > 1:
            remarks.append("the units have different drivers")
        if len({not row["power_limit_w"] for row in good if row["device"] in latencies}) > 1:
            remarks.append("the power limit of some units is unknown")
        mean = pooled(list(latencies.values()))
        columns: Sequence[str] = MEDIAN_WITH_INTERVAL
        if is_capacity(lead):
            mean, columns = replace(mean, log=math.log(1000) - mean.log), CAPACITY_WITH_INTERVAL
        lead = lead | dict(zip(columns, (mean.value, *mean.interval()), strict=True))
    counted = {row["device"]: row for row in rows if row["device"] in latencies}
    return PooledUnits(lead, latencies, counted, remarks, disturbed)


def slow_units_of(pools: Sequence[PooledUnits], allowance: Allowance) -> dict[str, Lag]:
    """Find the units that lag by more than another build or another run would explain."""
    allowed: dict[str, list[Sequence[Spread]]] = {}
    for pool in pools:
        rows = list(pool.rows.values())
        for row, peer in zip(rows, rows[1:] + rows[:1], strict=True) if len(rows) > 1 else ():
            allowed.setdefault(row["device"], []).append(allowance.between([row], [peer]))
    # A unit's cases share engines and a run, so more of them do not narrow the allowance.
    widest = {
        unit: max(own, key=lambda spreads: sum(spread.variance for spread in spreads))
        for unit, own in allowed.items()
    }
    return slow_units((pool.latencies for pool in pools), widest)


def slow_units(
    groups: Iterable[Mapping[str, Estimate]], allowed: Mapping[str, Sequence[Spread]] = {}
) -> dict[str, Lag]:
    """Find the units that lag, given the latencies of identical units in each case.

    A unit is judged once, over all its cases: judged in each, some unit would lag by chance.
    """
    ratios: dict[str, list[Estimate]] = {}
    for group in groups:
        ranked = sorted(group, key=lambda unit: group[unit].log)
        for unit in ranked if len(ranked) > 1 else ():
            peers = [other for other in ranked if other != unit]
            ratios.setdefault(unit, []).append(group[unit].over(group[peers[len(peers) // 2]]))
    means = {
        unit: geometric_mean(of_unit).widened(*allowed.get(unit, ()))
        for unit, of_unit in ratios.items()
    }
    return {
        unit: Lag(mean.value, len(ratios[unit]))
        for unit, mean in means.items()
        if (mean.interval()[0] or 0) > 1 + MARGIN
    }


def verdict(ratio: Estimate) -> RatioVerdict:
    """Judge a candidate by its latency over the baseline's."""
    return verdict_between(*ratio.interval())


def verdict_between(low: float | None, high: float | None) -> RatioVerdict:
    """Judge a candidate by the ends of its ratio's interval."""
    if low is None or high is None:
        return RatioVerdict.UNCLEAR
    if low >= 1 / (1 + MARGIN) and high <= 1 + MARGIN:
        return RatioVerdict.SAME
    if high < 1:
        return RatioVerdict.FASTER
    return RatioVerdict.SLOWER if low > 1 else RatioVerdict.UNCLEAR


def cell_figures(
    pool: PooledUnits,
    baseline: PooledUnits | None,
    by: str,
    slow: Mapping[str, Lag],
    allowance: Allowance,
) -> Row:
    """Return a cell's latency or capacity, its ratio, verdict and caveats."""
    ratio, remarks = (
        _ratio(pool, baseline, by, allowance) if baseline and baseline is not pool else (None, [])
    )
    judged, figures = verdict(ratio) if ratio else None, MEDIAN_WITH_INTERVAL
    if is_capacity(pool.row):
        ratio, figures = ratio and replace(ratio, log=-ratio.log), CAPACITY_WITH_INTERVAL
        if baseline and baseline is not pool:
            judged = judged or _verdict_without_ratio(pool.row, baseline.row)
    values = (ratio.value, *ratio.interval()) if ratio else (None, None, None)
    units = sorted(pool.latencies, key=str) if len(pool.latencies) > 1 else []
    lagging = [
        f"{unit} takes {lag.ratio - 1:.0%} longer than its peers, over "
        f"{lag.cases} {'measurement' if lag.cases == 1 else 'measurements'}"
        for unit in units
        if (lag := slow.get(unit))
    ]
    return {
        **dict.fromkeys((*MEDIAN_WITH_INTERVAL, *CAPACITY_WITH_INTERVAL)),
        **{column: pool.row[column] for column in figures},
        **dict(zip(RATIO, values, strict=True)),
        "verdict": judged.value if judged else None,
        "caveats": "; ".join([*pool.disturbed, *remarks, *pool.remarks]) or None,
        "units": len(pool.latencies) or None,
        "slow_units": "; ".join(lagging) or None,
    }


def _verdict_without_ratio(row: Row, base: Row) -> RatioVerdict | None:
    """Judge two capacities of which one is 0."""
    if not all(side["status"] == Status.OK and has_figure(side) for side in (row, base)):
        return None
    ours, theirs = (bool(side["capacity_per_s"]) for side in (row, base))
    return None if ours == theirs else RatioVerdict.FASTER if ours else RatioVerdict.SLOWER


def _ratio(
    pool: PooledUnits, baseline: PooledUnits, by: str, allowance: Allowance
) -> tuple[Estimate | None, list[str]]:
    row, base = pool.row, baseline.row
    # An inaccurate row keeps its latency, but neither wins nor sets the bar.
    if row["status"] != Status.OK:
        return None, []
    if base["status"] != Status.OK:
        return None, [f"the baseline is {base['status']}"]
    if missing := unknowns(row, base, by):
        return None, [missing]
    ours, theirs, remarks = pool.latencies, baseline.latencies, mismatches(row, base, by)
    remarks += [f"in the baseline, {remark}" for remark in baseline.disturbed]
    if not (ours and theirs):
        return None, [f"{'the baseline' if ours else 'it'} {NO_RATE}", *remarks]
    shared = [unit for unit in ours if unit in theirs]
    if by != "device" and ours.keys() != theirs.keys():
        remarks.append(
            "the ratio is of the units that ran both" if shared else "measured on different units"
        )
    if by != "device" and shared:  # Unit by unit, so that a unit's own speed cancels.
        ratio = pooled([ours[unit].over(theirs[unit]) for unit in shared])
        sides = [[side.rows[unit] for unit in shared] for side in (pool, baseline)]
    else:
        ratio = pooled(list(ours.values())).over(pooled(list(theirs.values())))
        sides = [list(side.rows.values()) for side in (pool, baseline)]
    return ratio.widened(*allowance.between(*sides)), remarks
