"""Choose the rows of a store that a comparison needs, and compare them."""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from inventory.selector import parse_selector
from results.compare.cases import AXES, COLUMNS, IDENTITY, compare, default_axis
from results.compare.units import UNIT
from results.compare.variants import RANGE
from results.errors import InputError
from results.rows import grouped
from results.schema import Row
from results.select import NESTED_COLUMNS, columns_of, distinct, mask, no_match, predicate
from results.statistics import Allowance
from results.store import Store
from results.work import SEARCH_COLUMNS

log = logging.getLogger("trtfleet")

_IDS = ("run_id", "measurement_id")
_VARIANT = ("model_hash", "timing", "builder", "input_values", "threads", *RANGE, *SEARCH_COLUMNS)
_GROUPED = tuple(dict.fromkeys((*IDENTITY, *UNIT, *_VARIANT, "status", "fault", "conditions")))
# A model that is retrained every night would otherwise have a line for each night.
_MOST_FILES = 5
_MOST_LEARNED_ROWS = 10_000
_MOST_CELLS = 50_000


@dataclass(frozen=True)
class CompareOptions:
    """The options of `compare`. `where`, `baseline` and `candidate` are selectors."""

    by: str | None = None
    where: Sequence[str] = ()
    baseline: str | None = None
    candidate: str | None = None
    pool: bool = True


def compare_store(store: Store, asked: CompareOptions, run_id: str | None = None) -> list[Row]:
    """Compare a store's rows. A few columns show which rows count, and only those are read."""
    sides = columns_of([asked.baseline, asked.candidate])
    index = [*_IDS, *_GROUPED, "median_ms", "builds", *sides, *columns_of(asked.where)]
    table = store.table(index, run_id, encoded=True)

    def fetch(positions: np.ndarray) -> list[Row]:
        return _fetch(store, table, positions, [*COLUMNS, *sides, *NESTED_COLUMNS])

    whole = None if run_id else table
    return _compare(table, asked, fetch, lambda models: allowance_of(store, models, whole))


def compare_table(table: pa.Table, asked: CompareOptions) -> list[Row]:
    """Compare rows that are in memory already."""

    def fetch(positions: np.ndarray) -> list[Row]:
        return list(table.take(positions).to_pylist())

    return _compare(table, asked, fetch, lambda models: Allowance(fetch(_learned(table, models))))


def allowance_of(store: Store, models: Collection[str], index: pa.Table | None = None) -> Allowance:
    """Learn the spreads between builds and runs from a store, for verdicts on these models."""
    if index is None:
        index = store.table([*_IDS, "model", "builds"], encoded=True)
    return Allowance(_fetch(store, index, _learned(index, models), Allowance.COLUMNS))


def _learned(table: pa.Table, models: Collection[str]) -> np.ndarray:
    """Find the latest rows of these models, and the latest rows with rebuilds of any."""
    (names, codes), (counts, of_row) = distinct(table["model"]), distinct(table["builds"])
    own = np.array([name in models for name in names])[codes]
    rebuilt = np.array([(count or 1) > 1 for count in counts])[of_row]
    return np.union1d(*(np.flatnonzero(rows)[-_MOST_LEARNED_ROWS:] for rows in (own, rebuilt)))


def _fetch(
    store: Store, index: pa.Table, positions: np.ndarray, columns: Sequence[str]
) -> list[Row]:
    runs, ids = (set(index[name].take(positions).to_pylist()) for name in _IDS)
    return list(store.table(columns, runs, ids=ids).to_pylist()) if ids else []


def _compare(
    table: pa.Table,
    asked: CompareOptions,
    fetch: Callable[[np.ndarray], list[Row]],
    learn: Callable[[set[str]], Allowance],
) -> list[Row]:
    texts = (asked.baseline, asked.candidate)
    sides = {text: mask(table, [text]) for text in texts if text}
    chosen = mask(table, asked.where)
    if not chosen.any():
        raise no_match(table, asked.where)
    for text, side in sides.items():
        if not (side & chosen).any():
            raise no_match(table, [text])

    baseline, candidate = (predicate(text) if text else None for text in texts)
    by, rows = "device" if asked.by == "device_model" else asked.by or _named_axis(asked), []
    if by != "run":
        named = np.logical_or.reduce([sides[t] for t in sides if "model_hash" in columns_of([t])])
        recent = recent_files(table, chosen) | (chosen & named)
        rows = fetch(_first_and_last(table, recent, list(sides.values())))
        by = by or default_axis(rows, asked.pool, list(filter(None, (baseline, candidate))))
    if by == "run":
        if all(texts):
            chosen &= np.logical_or.reduce(list(sides.values()))
        if (count := int(chosen.sum())) > _MOST_CELLS:
            raise InputError(
                f"{count:,} measurements are too many to set side by side by run. Name two runs, "
                "as in --baseline run_id=ID --candidate run_id=ID, or narrow them with --where"
            )
        rows = fetch(np.flatnonzero(chosen))
    return compare(rows, by, baseline, candidate, asked.pool, learn({row["model"] for row in rows}))


def recent_files(table: pa.Table, chosen: np.ndarray, most: int = _MOST_FILES) -> np.ndarray:
    """Keep the chosen rows of the last few files that each device ran under each model's name."""
    columns = {name: distinct(table[name]) for name in ("model", "device", "model_hash")}
    digests, of_row = columns["model_hash"]
    if len(digests) <= most:
        return chosen
    codes = {name: codes[chosen] for name, (_, codes) in columns.items()}
    groups = pa.table({**codes, "row": np.flatnonzero(chosen)}).group_by(list(codes))
    last = groups.aggregate([("row", "max")]).sort_by("row_max").to_pylist()
    files = grouped(
        (g for g in last if digests[g["model_hash"]]), lambda g: (g["model"], g["device"])
    )
    recent = {group["model_hash"] for own in files for group in own[-most:]}
    if older := {group["model_hash"] for own in files for group in own} - recent:
        log.warning(
            "Older model files are left out (%d). Choose one with --where run_id=ID",
            len(older),
        )
    return chosen & ~np.isin(of_row, list(older))


def _first_and_last(table: pa.Table, chosen: np.ndarray, sides: list[np.ndarray]) -> np.ndarray:
    """Find the last of rows that are alike, which is compared, and the first, for its order."""
    flags = [chosen, table["median_ms"].is_valid().to_numpy(), *sides]
    keys = {name: distinct(table[name])[1] for name in _GROUPED}
    keys = {name: codes for name, codes in keys.items() if codes.min() != codes.max()}
    keys |= {f"flag {number}": flag for number, flag in enumerate(flags)}
    groups = pa.table({**keys, "row": np.arange(table.num_rows)}).group_by(list(keys))
    ends = groups.aggregate([("row", "min"), ("row", "max")])
    kept = np.array(table["imported_from"].is_valid())  # No imported row replaces another.
    kept[ends["row_min"].to_numpy()] = kept[ends["row_max"].to_numpy()] = True
    return np.flatnonzero(kept & chosen)


def _named_axis(asked: CompareOptions) -> str | None:
    """Return the axis that the baseline or candidate implies, as `precision=fp32` does."""
    text = asked.baseline or asked.candidate
    keys = [term.key for term in parse_selector(text).terms] if text else []
    if keys and set(keys) <= {"model", "model_hash"}:
        return "model"
    named = (axis for key in keys for axis in reversed(AXES) if key in _keys_of(axis))
    return next(named, None)


def _keys_of(axis: str) -> tuple[str, ...]:
    """Return the selector keys that imply an axis. Devices and models are named on any axis."""
    if axis in ("device", "model"):
        return ()
    return AXES[axis] if axis == "version" else AXES[axis][:1]
