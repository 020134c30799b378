"""Pick rows of a store with selectors, and compare them."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from harness.errors import InputError, NothingToDo
from inventory.selector import Selector, parse_selector
from results.decide.compare import AXES, COLUMNS, IDENTITY, compare, default_axis
from results.schema import MEASUREMENTS, Row
from results.store import Store

# A selector may name the keys of these JSON columns. The later wins.
_NESTED = ("dims", "tags")
_GROUPED = (*IDENTITY, "imported_from")
_MOST_CELLS = 50_000
_VALUES_NAMED = 8


def predicate(text: str, rows: Sequence[Row]) -> Callable[[Row], bool]:
    selector = parse_selector(text)
    selector.check_keys({*MEASUREMENTS.names, *(key for row in rows for key in _record(row))})
    return _test(selector)


def _test(selector: Selector) -> Callable[[Row], bool]:
    return lambda row: selector.matches(_record(row))


def select(rows: Sequence[Row], where: Sequence[str]) -> list[Row]:
    """The rows that match any of the selectors, or all if there is none."""
    tests = [predicate(text, rows) for text in where]
    return [row for row in rows if not tests or any(test(row) for test in tests)]


def columns_of(selectors: Iterable[str | None]) -> list[str]:
    """The columns that `mask` reads for these selectors."""
    keys = [term.key for text in selectors if text for term in parse_selector(text).terms]
    named = ([key] if key in MEASUREMENTS.names else _NESTED for key in keys)
    return list(dict.fromkeys(column for columns in named for column in columns))


def mask(table: pa.Table, where: Sequence[str]) -> np.ndarray:
    """As `select`, for a large table: each distinct value is tested once."""
    chosen = np.full(table.num_rows, not where)
    for selector in map(parse_selector, where):
        known = {*MEASUREMENTS.names, *table.column_names}
        nested = []
        if any(term.key not in known for term in selector.terms):
            found = (_distinct(table[column]) for column in _NESTED)
            nested = [([json.loads(v or "{}") for v in values], codes) for values, codes in found]
            selector.check_keys(known.union(*(each for objects, _ in nested for each in objects)))
        matches = np.full(table.num_rows, True)
        for term in selector.terms:
            if term.key in known:
                values, codes = _distinct(table[term.key])
                matches &= np.array([term.accepts(value) for value in values], bool)[codes]
                continue
            accepted = np.full(table.num_rows, term.accepts(None))
            for objects, codes in nested:
                has = np.array([term.key in each for each in objects], bool)[codes]
                fits = np.array([term.accepts(each.get(term.key)) for each in objects], bool)
                accepted = np.where(has, fits[codes], accepted)
            matches &= accepted
        chosen |= matches
    return chosen


def no_match(
    table: pa.Table, where: Sequence[str] | None, empty: str = "the store has no rows yet"
) -> NothingToDo:
    """Names the values that there are, for a term that no row meets. With no selector: `empty`."""
    if not where:
        return NothingToDo(empty)
    told = f"no row matches {' or '.join(map(repr, where))}"
    for term in (term for text in where for term in parse_selector(text).terms):
        if term.key in table.column_names:
            values = [value for value in _distinct(table[term.key])[0] if value is not None]
            if values and not any(map(term.accepts, values)):
                listed = ", ".join(map(str, values[:_VALUES_NAMED]))
                more = ", ..." * (len(values) > _VALUES_NAMED)
                return NothingToDo(
                    f"{told}. {term.key} is one of: {listed}{more} (* is a wildcard)"
                )
    return NothingToDo(f"{told}. `trtfleet show --all` lists them")


def _distinct(column: pa.ChunkedArray) -> tuple[list[Any], np.ndarray]:
    array = column.dictionary_encode().combine_chunks()
    values = [*array.dictionary.to_pylist(), None]
    return values, array.indices.cast(pa.int32()).fill_null(len(values) - 1).to_numpy()


@dataclass(frozen=True)
class Comparison:
    """What `compare` was asked."""

    by: str | None = None
    where: Sequence[str] = ()
    baseline: str | None = None
    candidate: str | None = None
    pool: bool = True


def compare_store(store: Store, asked: Comparison, run_id: str | None = None) -> list[Row]:
    """A few columns of every row show which rows count. Only those are read whole."""
    sides = columns_of([asked.baseline, asked.candidate])
    ids = ["run_id", "measurement_id"]
    index = [*ids, *_GROUPED, "median_ms", *sides, *columns_of(asked.where)]
    table = store.table(index, run_id, encoded=True)

    def fetch(positions: np.ndarray) -> list[Row]:
        runs, wanted = (set(table[name].take(positions).to_pylist()) for name in ids)
        return store.table([*COLUMNS, *sides, *_NESTED], runs, ids=wanted).to_pylist()

    return _compare(table, asked, fetch)


def compare_table(table: pa.Table, asked: Comparison) -> list[Row]:
    return _compare(table, asked, lambda positions: table.take(positions).to_pylist())


def _compare(
    table: pa.Table, asked: Comparison, fetch: Callable[[np.ndarray], list[Row]]
) -> list[Row]:
    texts = (asked.baseline, asked.candidate)
    sides = {text: mask(table, [text]) for text in texts if text}
    chosen = mask(table, asked.where)
    if not chosen.any():
        raise no_match(table, asked.where)
    for text, side in sides.items():
        if not (side & chosen).any():
            raise no_match(table, [text])

    baseline, candidate = (_test(parse_selector(text)) if text else None for text in texts)
    by, rows = asked.by or _named_axis(asked), []
    if by != "run":
        rows = fetch(_first_and_last(table, chosen, list(sides.values())))
        by = by or default_axis(rows, asked.pool, [s for s in (baseline, candidate) if s])
    if by == "run":
        if all(texts):
            chosen &= np.logical_or.reduce(list(sides.values()))
        if (count := int(chosen.sum())) > _MOST_CELLS:
            raise InputError(
                f"{count:,} measurements are too many to set side by side by run. Name two runs, "
                "as in --baseline run_id=ID --candidate run_id=ID, or narrow them with --where"
            )
        rows = fetch(np.flatnonzero(chosen))
    return compare(rows, by, baseline, candidate, asked.pool)


def _first_and_last(table: pa.Table, chosen: np.ndarray, sides: list[np.ndarray]) -> np.ndarray:
    """Of rows that are alike, the last is compared and the first sets the order."""
    flags = [chosen, table["median_ms"].is_valid().to_numpy(), *sides]
    keys = {name: _distinct(table[name])[1] for name in _GROUPED}
    keys = {name: codes for name, codes in keys.items() if codes.min() != codes.max()}
    keys |= {f"flag {number}": flag for number, flag in enumerate(flags)}
    groups = pa.table({**keys, "row": np.arange(table.num_rows)}).group_by(list(keys))
    ends = groups.aggregate([("row", "min"), ("row", "max")])
    kept = np.array(table["imported_from"].is_valid())  # No imported row replaces another.
    kept[ends["row_min"].to_numpy()] = kept[ends["row_max"].to_numpy()] = True
    return np.flatnonzero(kept & chosen)


def _named_axis(asked: Comparison) -> str | None:
    """A baseline such as precision=fp32 says along which axis to compare."""
    text = asked.baseline or asked.candidate
    keys = [term.key for term in parse_selector(text).terms] if text else []
    named = (axis for key in keys for axis in reversed(AXES) if key in _keys_of(axis))
    return next(named, None)


def _keys_of(axis: str) -> tuple[str, ...]:
    return AXES[axis] if axis == "version" else AXES[axis][:1] * (axis != "device")


def _record(row: Row) -> dict[str, Any]:
    return {**json.loads(row["dims"] or "{}"), **json.loads(row["tags"] or "{}"), **row}
