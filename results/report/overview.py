"""The table with which a report opens: models down and devices across, as `compare` has them."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from results.compare.cases import IDENTITY, compare
from results.compare.overview import models_against_devices
from results.report import words
from results.report.ranking import size_of
from results.rows import grouped, groups_by
from results.schema import Row
from results.statistics import Allowance
from results.work import work_of

_FEW_LINES = 12
_ALIKE = (
    *(column for column in IDENTITY if column != "device"),
    "batch",
    "imported_from",
    "model_hash",
)


@dataclass(frozen=True)
class Entry:
    """One case on one device, or on several identical ones."""

    compared: Row  # The record of `compare`.
    rows: list[Row]


@dataclass(frozen=True)
class Line:
    """The entries of one case, by the heading of their column."""

    entries: dict[tuple[str, str], list[Entry]]
    variant: str  # Its profile, and what else tells it from the model's other lines.
    chief: bool  # It stands for its model, until the reader asks for all cases.


@dataclass(frozen=True)
class Overview:
    """The whole table. A column's heading is a device and its backend."""

    columns: list[tuple[str, str]]
    lines: list[Line]
    baseline: tuple[str, str] | None


def overview(
    rows: Sequence[Row], models: Sequence[str], changed: Collection[str], allowance: Allowance
) -> Overview:
    """Set the devices side by side. `rows` are oldest first, and `models` orders the lines.

    The lines of the `changed` measurements are always in sight.
    """
    alike, cells = groups_by(rows, _case), compare(rows, "device", allowance=allowance)
    entries = [Entry(cell, _rows_of(cell, alike[_case(cell)])) for cell in cells]
    chief = {cell["case"] for line in models_against_devices(cells).lines for cell in line.values()}
    chief |= {
        entry.compared["case"]
        for entry in entries
        if any(row["measurement_id"] in changed for row in entry.rows)
    }
    rank = {model: position for position, model in enumerate(models)}

    def order(case: list[Entry]) -> tuple[object, ...]:
        row = case[0].rows[0]
        model = rank[words.model(row)], row["is_older"]
        return *model, size_of(row) or 0, words.shape(row), words.precision(row)

    cases = sorted(grouped(entries, lambda entry: entry.compared["case"]), key=order)
    bases = (e for e in entries if e.compared["candidate"] == e.compared["baseline"])
    baseline = next(map(_heading, bases), None)
    columns = sorted(dict.fromkeys(map(_heading, entries)), key=lambda column: column != baseline)
    few = len(cases) <= _FEW_LINES
    lines = [
        Line(groups_by(case, _heading), _variant(case), few or case[0].compared["case"] in chief)
        for case in cases
    ]
    return Overview(columns, lines, baseline)


def _variant(case: Sequence[Entry]) -> str:
    profiles = dict.fromkeys(filter(None, (entry.compared["profile"] for entry in case)))
    told = words.shape(case[0].rows[0]).split()
    work = (word for word in (case[0].compared["work"] or "").split() if word not in told)
    return " ".join(["/".join(profiles), *work]).strip()


def _case(row: Row) -> tuple[object, ...]:
    return tuple(row[column] for column in _ALIKE)


def _rows_of(cell: Row, alike: Sequence[Row]) -> list[Row]:
    """Find the rows behind a record of `compare`, which lists its units with commas."""
    units = f", {cell['device']}, "
    own = [row for row in alike if not row["device"] or f", {row['device']}, " in units]

    def likeness(row: Row) -> tuple[bool, bool, int]:
        """A unit has several rows if they were timed under different loads."""
        load = work_of(row).load
        named = set(load) <= set((cell["work"] or "").split())
        return row["median_ms"] == cell["median_ms"], named, len(load)

    return [max(of_unit, key=likeness) for of_unit in grouped(own, lambda row: row["device"])]


def _heading(entry: Entry) -> tuple[str, str]:
    row, units = entry.rows[0], entry.compared["device"]
    if units and units != row["device"]:
        row = row | {"device": f"mean of {units.count(', ') + 1} units"}
    return words.device(row), words.backend(row) + (", imported" if row["imported_from"] else "")
