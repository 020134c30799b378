"""Each candidate's geometric mean over the cases that all of them ran."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum

from agents.worker.contract import Status
from results.compare.cases import case_columns, describe
from results.compare.cells import NO_RATE, RATIO, verdict_between
from results.rows import split_notes
from results.schema import Row
from results.steering import steering_values
from results.work import as_asked, has_many_shapes, is_capacity, short_sizes

COLUMNS = ("candidate", "baseline", "measure", "cases", *RATIO, "verdict", "cases_with_caveats")


class Measure(StrEnum):
    """What a mean's ratios are of."""

    LATENCY = "latency"
    CAPACITY = "capacity"


@dataclass(frozen=True)
class ComparisonSummary:
    """Each candidate's mean ratio, and what the means do not show."""

    means: list[Row]
    left_out: dict[str, list[str]]  # For each reason, the names of the cases that no mean covers.
    slow_units: list[str]


def summarize(cells: Sequence[Row]) -> ComparisonSummary:
    """Average the cells from `compare`: each baseline apart, and capacity apart from latency."""
    groups: dict[tuple[str | None, bool], dict[int, dict[str, Row]]] = {}
    for cell in cells:
        case = groups.setdefault((cell["baseline"], is_capacity(cell)), {}).setdefault(
            cell["case"], {}
        )
        case[cell["candidate"]] = cell
    names, means, left_out = _case_names(cells), [], dict[str, list[str]]()
    for (baseline, of_capacity), cases in groups.items():
        if baseline is None:
            left_out.setdefault("no baseline", []).extend(names[number] for number in cases)
            continue
        others = [
            cell for case in cases.values() for name, cell in case.items() if name != baseline
        ]
        # A candidate without any ratio would leave no case to the others.
        rated = list(dict.fromkeys(cell["candidate"] for cell in others if cell["ratio"]))
        common = []
        for number, case in cases.items():
            if why := ", ".join(_gaps(case, baseline, rated)):
                left_out.setdefault(why, []).append(names[number])
            else:
                common.append(case)
        for name in dict.fromkeys(cell["candidate"] for cell in others):
            counted = [case[name] for case in common if name in rated]
            means.append({"candidate": name, "baseline": baseline, **_mean(counted, of_capacity)})
    slow = (remark for cell in cells for remark in split_notes(cell["slow_units"]))
    return ComparisonSummary(means, left_out, list(dict.fromkeys(slow)))


def _gaps(case: dict[str, Row], baseline: str, rated: Sequence[str]) -> Iterator[str]:
    """Yield the reasons why a case cannot count in the means."""
    if (status := case[baseline]["status"]) != Status.OK:
        yield f"{baseline} {status}"
        return
    if case[baseline]["capacity_per_s"] == 0:
        yield f"{baseline} {NO_RATE}"
        return
    if not rated:
        yield "no ratio"
    for name in rated:
        if name not in case:
            yield f"{name} not run"
        elif case[name]["capacity_per_s"] == 0:
            yield f"{name} {NO_RATE}"
        elif case[name]["ratio"] is None:
            status = case[name]["status"]
            yield f"{name} {'has no ratio' if status == Status.OK else status}"


def _mean(cells: Sequence[Row], of_capacity: bool) -> Row:
    """Average ratios, and their intervals' ends: shapes share passes, so errors may not cancel."""

    def of(column: str) -> float | None:
        values = [cell[column] for cell in cells]
        return statistics.geometric_mean(values) if values and all(values) else None

    mean = {column: of(column) for column in RATIO}
    low, high = mean["ratio_low"], mean["ratio_high"]
    if of_capacity and low and high:
        low, high = 1 / high, 1 / low
    verdict = verdict_between(low, high)
    return {
        "measure": Measure.CAPACITY.value if of_capacity else Measure.LATENCY.value,
        "cases": len(cells),
        **mean,
        "verdict": verdict.value if cells else None,
        "cases_with_caveats": sum(bool(cell["caveats"]) for cell in cells),
    }


def _case_names(cells: Sequence[Row]) -> dict[int, str]:
    """Name each case by its model and shapes, and whatever else tells the cases apart."""
    first = {cell["case"]: as_asked(cell) for cell in reversed(cells)}
    telling = [
        column
        for column in (case_columns(cells[0]["by"]) if cells else ())
        if column in ("model", "shapes") or len({cell[column] for cell in first.values()}) > 1
    ]

    def name(cell: Row) -> str:
        shown = cell | {"shapes": short_sizes(cell)} if has_many_shapes(cell) else cell
        parts = (describe(column, shown[column]) for column in telling if shown[column])
        return " ".join([*parts, *steering_values(cell), *filter(None, [cell["work"]])])

    return {number: name(cell) for number, cell in first.items()}
