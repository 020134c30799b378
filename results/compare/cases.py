"""Arrange rows into cases and candidates, and set each candidate beside its case's baseline.

Candidates differ along one axis, such as the precision. A case is all that they have in common.
"""

from __future__ import annotations

import functools
import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

from agents.worker.contract import Status
from results.columns import MEDIAN_WITH_INTERVAL
from results.compare import absences, caveats
from results.compare.cells import (
    HARDWARE,
    PooledUnits,
    cell_figures,
    hardware,
    pool_units,
    slow_units_of,
)
from results.compare.units import UNIT, named_by_unit
from results.compare.variants import builds_of, telling_settings, with_work
from results.errors import InputError
from results.rows import grouped, groups_by
from results.schema import Row
from results.shapes import parse_spec
from results.statistics import CAPACITY_WITH_INTERVAL, Allowance
from results.steering import steering_values
from results.work import (
    SEARCH_COLUMNS,
    WORK_COLUMNS,
    asked_shapes,
    has_figure,
    is_capacity,
    replaces,
)

# What tells two rows apart, besides the run. Rows that differ here are never mixed.
IDENTITY = (
    "model",
    "shapes",
    "precision",
    "profile",
    "device",
    "device_model",
    "power_mode",
    "clocks",
    "concurrency",
    "backend",
    "backend_version",
    "runtime",
)
# Each axis, with the columns that change along with it.
AXES = {
    "device": (
        "device",
        "device_model",
        "power_mode",
        "clocks",
        "concurrency",
        "backend",
        "backend_version",
        "runtime",
    ),
    "backend": ("backend", "backend_version", "runtime"),
    "version": ("backend_version", "runtime"),
    "power_mode": ("power_mode", "clocks"),
    "precision": ("precision",),
    "profile": ("profile",),
    "run": ("run_id", "backend_version"),
    "model": ("model",),
}
# The columns that make an axis the default one, where its first is not enough.
_DEFAULT_AXIS_COLUMNS = {
    "device": ("device", "device_model", "concurrency"),
    "power_mode": ("power_mode", "clocks"),
}
_KEPT = (
    *IDENTITY,
    "batch",
    "dims",
    "input_values",
    "model_hash",
    "run_id",
    "started_at",
    "imported_from",
    "status",
    "reason",
    "notes",
    *SEARCH_COLUMNS,
)
_MEASURED = (*MEDIAN_WITH_INTERVAL, "passes", "builds", "driver_version", "power_limit_w", *UNIT)
# All that is read of a row.
COLUMNS = tuple(
    dict.fromkeys(
        (
            *_KEPT,
            *_MEASURED,
            *CAPACITY_WITH_INTERVAL,
            *HARDWARE,
            *caveats.COLUMNS,
            *absences.COLUMNS,
            *WORK_COLUMNS,
            *Allowance.COLUMNS,
        )
    )
)

Predicate = Callable[[Row], bool]
Key = tuple[Any, ...]
# Each candidate's rows, by unit.
CaseRows = dict[Key, dict[str, Row]]


def case_columns(by: str) -> list[str]:
    """Return the columns that tell cases apart when candidates differ along the axis `by`."""
    return [column for column in IDENTITY if column not in AXES[by]]


def default_axis(rows: Sequence[Row], pool: bool = True, sides: Sequence[Predicate] = ()) -> str:
    """Return the first axis along which the measured rows differ, but never `model`."""
    rows = _by_unit(rows, sides)
    measured = _with_pools(list(filter(has_figure, rows)), pool, list(map(_as_stored, sides)))
    telling = {axis: columns[:1] for axis, columns in AXES.items()} | _DEFAULT_AXIS_COLUMNS

    def rivals(axis: str) -> list[list[Row]]:
        """Runs that have no case in common are parts of one survey, and no candidates."""
        alike = ["capacity_limit_ms", *(case_columns(axis) if axis == "run" else ())]
        return grouped(measured, lambda row: _key(row, alike))

    differing = (
        axis
        for axis in AXES
        for own in rivals(axis)
        if axis != "model" and len({_key(row, telling[axis]) for row in own}) > 1
    )
    return next(differing, "device")


def compare(
    rows: Sequence[Row],
    by: str,
    is_baseline: Predicate | None = None,
    is_candidate: Predicate | None = None,
    pool: bool = True,
    allowance: Allowance | None = None,
) -> list[Row]:
    """Return one cell for each case and candidate, from each unit's last row that falls in it.

    Imported rows have no order in time, so each has a cell. `ratio` is the cell's latency over the
    baseline's: below 1 is faster. Its interval includes `allowance`, by default that of these rows.
    Capacity rows come last, and meet only each other. Their `ratio` is of capacities.
    """
    if by not in AXES:
        raise InputError(f"cannot compare by '{by}'. Choose from {', '.join(AXES)}")
    allowance = allowance or Allowance(rows)
    if by != "run":
        rows = absences.placed_absences(rows)
    rows = _by_unit(rows, list(filter(None, (is_baseline, is_candidate))))
    is_baseline = _as_stored(is_baseline) if is_baseline else None
    is_candidate = _as_stored(is_candidate) if is_candidate else None
    if is_candidate and is_baseline:
        rows = [row for row in rows if is_candidate(row) or is_baseline(row)]
    sides, cells = [side for side in (is_baseline, is_candidate) if side], list[Row]()
    for own in grouped(sorted(with_work(rows), key=is_capacity), is_capacity):
        cases, start = (
            _cases(_with_pools(own, pool, sides), by),
            cells[-1]["case"] + 1 if cells else 0,
        )
        cells += _cells(cases, start, by, is_baseline, is_candidate, allowance)
    return cells


def _cells(
    cases: Sequence[CaseRows],
    start: int,
    by: str,
    is_baseline: Predicate | None,
    is_candidate: Predicate | None,
    allowance: Allowance,
) -> list[Row]:
    """Return the cells of these cases, which are numbered from `start`."""
    pools = [
        {key: pool_units(list(units.values())) for key, units in case.items()} for case in cases
    ]
    slow = slow_units_of([units for case in pools for units in case.values()], allowance)
    candidates = _candidates(pools)
    units = {key: _units(case.get(key, {}) for case in cases) for key in candidates}
    labels = _labels(candidates, AXES[by], units)

    def matching(case: CaseRows, side: Predicate | None) -> list[Key]:
        return [key for key in case if side is None or any(map(side, case[key].values()))]

    named = {key for case in cases for key in matching(case, is_candidate)} if is_candidate else ()
    first = next((key for key in candidates if key not in named), None)
    cells = []
    for number, (case, found) in enumerate(zip(cases, pools, strict=True), start):
        bases = matching(case, is_baseline) if is_baseline else [k for k in case if k == first]
        base = _baseline_of(found, bases, labels)
        shown = {base, *matching(case, is_candidate)}
        for key in filter(shown.__contains__, candidates):
            devices = units[key] if by == "device" else _units(case.values())
            cells.append(
                {"case": number, "candidate": labels[key], "baseline": base and labels[base]}
                | {"by": by, **{column: found[key].row.get(column) for column in _KEPT}}
                | {"device": ", ".join(devices) or None, "work": _work(found[key].row, by)}
                | cell_figures(found[key], found[base] if base else None, by, slow, allowance)
            )
    return cells


def describe(column: str, value: object) -> str:
    """Write a value as a heading or a label shows it."""
    return f"{value} clocks" if column == "clocks" else str(value)


def _work(row: Row, by: str) -> str | None:
    """Say what sets the row's case apart from the plain one of its name and shapes."""
    words = (None if by == "model" else row["file"], *row["load"], *row["build"])
    return " ".join(filter(None, words)) or None


def _by_unit(rows: Sequence[Row], sides: Sequence[Predicate]) -> list[Row]:
    """Name the rows' units. One that was renamed stays two if a selector tells its names apart."""
    named = named_by_unit(rows)
    renamed = (
        (old, old | {"device": new["device"], "host": absences.host_of(new)})
        for old, new in zip(rows, named, strict=True)
        if old["device"] != new["device"]
    )
    told_apart = any(side(old) != side(new) for old, new in renamed for side in sides)
    return named_by_unit(rows, follow_renames=False) if told_apart else named


def _as_stored(side: Predicate) -> Predicate:
    return lambda row: side(row | {"device": row.get("stored_device", row["device"])})


def _with_pools(rows: Sequence[Row], pool: bool, sides: Sequence[Predicate]) -> list[Row]:
    """Give each row a `pool`, which identical units share unless a selector tells them apart."""
    picked = [{row["device"] for row in rows if side(row)} for side in sides]
    own = [row for row in rows if pool and not (row["imported_from"] or row.get("namesake"))]
    pools = {
        (unit, model): (kind, *(unit in units for units in picked))
        for (unit, model), row in {_unit(row): row for row in own}.items()
        if (kind := hardware(row))
    }
    sizes = Counter(pools.values())
    shared = {unit: key for unit, key in pools.items() if sizes[key] > 1}
    return [
        row | {"pool": (not row["imported_from"] and shared.get(_unit(row))) or row["device"]}
        for row in rows
    ]


def _unit(row: Row) -> tuple[str, str]:
    return row["device"], row["device_model"]


def _key(row: Row, columns: Sequence[str]) -> Key:
    return tuple(_part_of_key(row, column) for column in columns)


def _part_of_key(row: Row, column: str) -> object:
    match column:
        case "device":
            return row["pool"]
        case "model":
            return " ".join(filter(None, (row["model"], row.get("file"))))
        case "shapes":
            sizes = _shapes(asked_shapes(row)) or row["batch"]  # A log may give the batch alone.
            return sizes, steering_values(row), row.get("load")
    return row.get(column)


@functools.lru_cache(maxsize=4096)
def _shapes(spec: str | None) -> frozenset[Any]:
    """Return a key for shapes that ignores the inputs' order, and the name of a lone input."""
    inputs = parse_spec(spec or "")
    return frozenset(inputs.values() if len(inputs) == 1 else inputs.items())


def _cases(rows: Sequence[Row], by: str) -> list[CaseRows]:
    """Sort rows into cases, and into candidates along the axis `by`.

    A candidate's key ends with its number among the imported rows that are otherwise alike.
    """
    down, candidates = case_columns(by), [_key(row, AXES[by]) for row in rows]

    def refined(keys: Sequence[Key], details: Sequence[Hashable]) -> list[Key]:
        """Add a detail to the keys of those cases in which one candidate has several."""
        seen: dict[Key, set[Hashable]] = {}
        for row, key, candidate, detail in zip(rows, keys, candidates, details, strict=True):
            seen.setdefault((key, candidate, row["device"]), set()).add(detail)
        split = {key for (key, *_), found in seen.items() if len(found) > 1}
        return [
            (key, detail if key in split else None)
            for key, detail in zip(keys, details, strict=True)
        ]

    keys = [_key(row, [c for c in down if c not in ("profile", "shapes")]) for row in rows]
    shapes = [_key(row, ["shapes"]) for row in rows]
    if by == "model":  # Two models seldom have the same inputs, so they meet at a batch size.
        batches = (
            (is_capacity(row) or row["batch"] or shape, steering_values(row), row["load"])
            for row, shape in zip(rows, shapes, strict=True)
        )
        keys = refined(list(zip(keys, batches, strict=True)), shapes)
    else:
        keys = list(zip(keys, shapes, strict=True))
    if "profile" in down:
        keys = refined(keys, [row["profile"] for row in rows])
    keys = refined(keys, builds_of(rows, keys, with_range=by != "profile"))
    builds = groups_by({key for key in keys if key[1] is not None}, lambda key: key[0])
    telling = {
        key: telling_settings(key[1], [other[1] for other in alike])
        for alike in builds.values()
        for key in alike
    }
    cases: dict[Key, CaseRows] = {}
    for row, key, candidate in zip(rows, keys, candidates, strict=True):
        case = cases.setdefault(key, {})
        numbered = ((*candidate, number) for number in itertools.count(1))
        units = case.setdefault(
            next(k for k in numbered if not (row["imported_from"] and k in case)), {}
        )
        earlier = units.get(row["device"])
        if not earlier or replaces(row, earlier):
            units.pop(row["device"], None)  # So that the latest comes last.
            units[row["device"]] = row | {"build": telling.get(key, ())}
    return list(cases.values())


def _candidates(cases: Sequence[dict[Key, PooledUnits]]) -> list[Key]:
    """List the candidates in order of appearance, with those that measured nothing last."""
    usable: dict[Key, bool] = {}
    for case in cases:
        for key, pool in case.items():
            measured = pool.row["status"] == Status.OK and bool(pool.latencies)
            usable[key] = usable.get(key, False) or measured
    return sorted(usable, key=lambda key: not usable[key])


def _units(groups: Iterable[Iterable[str]]) -> list[str]:
    return sorted({unit for group in groups for unit in group if unit})


def _labels(
    candidates: list[Key], across: Sequence[str], units: dict[Key, list[str]]
) -> dict[Key, str]:
    differing = [i for i in range(1, len(across)) if len({c[i] for c in candidates}) > 1]

    def label(key: Key) -> str:
        parts = {across[i]: key[i] for i in (0, *differing)}
        if "device" in parts and len(units[key]) > 1:
            parts |= {"device": f"{len(units[key])} x {key[1]}", "device_model": None}
        elif "device" in parts:
            parts["device"] = next(iter(units[key]), None)
        if across[0] == "power_mode" and not any(parts.values()):
            parts["power_mode"] = "default"
        name = " ".join(describe(column, part) for column, part in parts.items() if part)
        return f"{name or '-'} #{key[-1]}" if key[-1] > 1 else name or "-"

    labels = {key: label(key) for key in candidates}
    taken = Counter(labels.values())
    return {
        key: name if taken[name] == 1 else f"{name} ({', '.join(units[key])})"
        for key, name in labels.items()
    }


def _baseline_of(
    case: dict[Key, PooledUnits], matching: list[Key], labels: dict[Key, str]
) -> Key | None:
    matching = [key for key in matching if case[key].row["status"] != Status.SKIPPED] or matching[
        :1
    ]
    if len(matching) > 1:
        named = "; ".join(labels[key] for key in matching[:8])
        more = "; ..." if len(matching) > 8 else ""
        source = case[matching[0]].row["imported_from"]
        how = f", as by adding imported_from={source}" if source else ""
        raise InputError(
            f"the baseline matches several candidates ({named}{more}). Narrow it to one{how}"
        )
    return matching[0] if matching else None
