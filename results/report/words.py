"""How the report names rows, heads columns and writes numbers. The templates call these too."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from inventory.backends import backend_of, is_rtx
from results.columns import COLUMNS, COUNT, NUMBER
from results.schema import Row
from results.shapes import format_shape
from results.steering import steering_values
from results.work import as_asked, short_sizes, work_of

# A terminal table may give the unit in its title. The report's tables have none.
_UNITS = {"ms": "ms", "mj": "mJ"}


@dataclass(frozen=True)
class Heading:
    """The heading of a table's column. Its meaning shows when the pointer rests on it."""

    text: str
    numeric: bool = False
    meaning: str | None = None


@dataclass(frozen=True)
class Sentence:
    """One of the findings. Its lead is bold, and links to the section with the evidence."""

    lead: str
    rest: str
    section: str
    alarming: bool = False
    details: Sequence[str] = ()


def headings(*names: str) -> list[Heading]:
    """Return the headings of these columns of the store."""
    found = []
    for column in map(COLUMNS.__getitem__, names):
        text, unit = column.heading, _UNITS.get(column.name.rpartition("_")[2])
        if unit and not column.display and not text.endswith(unit):
            text = f"{text} {unit}"
        meaning = None if column.display else column.meaning.replace("`", "")
        found.append(Heading(text, column.type in (NUMBER, COUNT), meaning))
    return found


def figure(row: Row, name: str) -> str:
    """Write a row's number in the format that its column declares, or else as `number` does."""
    column = COLUMNS[name]
    return column.cell(row) if column.format or column.display else number(row[name])


def number(value: float | None) -> str:
    """Write three significant digits, or all those before the point."""
    if value is None:
        return ""
    if isinstance(value, int):
        return f"{value:,}"
    if value == 0 or not math.isfinite(value) or abs(value) < 1e-4:
        return f"{value:.3g}"
    exponent = int(f"{value:.2e}".partition("e")[2])
    return f"{value:,.{max(0, 2 - exponent)}f}"


def count(amount: int, noun: str) -> str:
    return f"{amount:,} {noun}" if amount == 1 else f"{amount:,} {noun}s"


def passes(row: Row) -> str:
    """Say how many passes and builds the row's interval rests on."""
    if row["imported_from"] or not row["passes"]:
        return ""
    builds = f" over {row['builds']} builds" if (row["builds"] or 1) > 1 else ""
    cut_short = ", to the time limit" if row["stopped_by"] == "time limit" else ""
    return f"{row['passes']}{builds}{cut_short}"


def model(row: Row) -> str:
    return row["model"] or "unknown model"


def device(row: Row) -> str:
    name, unit = (row["device_model"] or "").removeprefix("NVIDIA "), row["device"]
    name = f"{name} ({unit})" if name and unit else name or unit or "unknown device"
    clocks = row["clocks"] and f"{row['clocks']} clocks"
    return ", ".join(filter(None, (name, row["power_mode"], clocks, row["concurrency"])))


def backend(row: Row) -> str:
    name, version = backend_of(row["backend"]).title, row["backend_version"] or ""
    if is_rtx(version):  # It is another product than TensorRT, and must not pass for it.
        name, version = "TensorRT-RTX", version.removesuffix("-rtx")
    runtime = None if row["runtime"] in (None, "default") else f"in {row['runtime']}"
    return " ".join(filter(None, (name or "no backend", version, runtime)))


def precision(row: Row) -> str:
    return row["precision"] or "unknown precision"


def profile(row: Row) -> str:
    return row["profile"] or "none"


def batch(row: Row) -> str:
    return str(row["batch"] or "unknown")


def day(row: Row) -> str:
    """Give the day on which the row was measured, and never pass that of an import for it."""
    if row["imported_from"] and row["imported_at"] in (None, row["started_at"]):
        return ""
    return f"{row['started_at']:%Y-%m-%d}" if row["started_at"] else ""


def shape(row: Row) -> str:
    """List the inputs' shapes without their names, and whatever else sets the amount of work."""
    row = as_asked(row)
    if not row["shapes"]:
        return f"batch {row['batch']}" if row["batch"] else "unknown shape"
    load = () if row["imported_from"] else work_of(row).load
    return " ".join([short_sizes(row), *steering_values(row), *load, row.get("file") or ""]).strip()


def shape_list(shapes: Iterable[tuple[object, ...]]) -> str:
    """Join shapes with commas, or give just one if they are all the same."""
    texts = list(map(format_shape, shapes))
    return ", ".join(texts[:1] if len(set(texts)) == 1 else texts)


def setup(row: Row, after: Row | None = None) -> str:
    """Name a row within a sentence, without its device and backend if `after` has the same."""
    case = f"{precision(row)} at {shape(row)}"
    if row["profile"] not in (None, "auto"):
        case += f" (profile {row['profile']})"
    if after and (backend(after), device(after)) == (backend(row), device(row)):
        return case
    return f"{case} with {backend(row)} on {device(row)}"
