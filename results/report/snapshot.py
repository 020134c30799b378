"""Choose the rows that a report shows: the latest of each series, as many as a page can hold.

A store may have a million rows, so the choice is made on an index of a few columns.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from agents.worker.contract import Status
from results.compare.absences import placed_absences
from results.compare.query import recent_files
from results.compare.units import are_other_units, case_of, named_by_unit
from results.compare.variants import with_work
from results.procure import history
from results.procure.paced import LOAD
from results.rows import SHARED, grouped, groups_by
from results.schema import Row
from results.select import columns_of, mask, no_match
from results.store import Store
from results.work import has_figure, is_unmeasured, replaces, work_of

# A series that was measured in two of these states has a row for each.
_STATE = ("series_id", "device_model", "power_mode", "clocks")
_UNIT = ("device_uuid", "machine_id")
INDEX = (
    *("run_id", "measurement_id", "model", "device", "imported_from", "median_ms"),
    *("model_hash", "timing", "status", "fault", "conditions"),
    *(*_STATE, *_UNIT, *LOAD),
)


def read_index(
    store: Store, where: Sequence[str], run_id: str | None, for_cost: bool
) -> tuple[pa.Table, pa.Table]:
    """Return the index of the rows that `where` chooses, and the index of all rows, oldest first.

    With `for_cost`, both have the columns that `procure` needs too.
    """
    columns = [*INDEX, *(history.COLUMNS if for_cost else ()), *columns_of(where)]
    stored = store.table(columns, run_id, encoded=True)
    chosen = stored.filter(mask(stored, where)) if where else stored
    if not chosen.num_rows:
        raise no_match(stored, where, f"{store.path} has no rows yet")
    return chosen, stored


def latest(index: pa.Table) -> pa.Table:
    """Keep every imported row, and each series' last row for each state, work and outcome."""
    keys = [*_STATE, *_UNIT, "model_hash", "timing", "status", "fault"]
    kept = np.array(pc.or_(index["imported_from"].is_valid(), index["series_id"].is_null()))
    kept[_last_alike(index, keys, ~kept)] = True
    return index.filter(recent_files(index, kept))


def _last_alike(index: pa.Table, keys: Sequence[str], among: np.ndarray) -> np.ndarray:
    """Find the last of the rows that agree in `keys`, and in whether their device was shared."""
    shared = pc.match_substring(index["conditions"].cast(pa.string()), SHARED).fill_null(False)
    alike = index.select(keys).unify_dictionaries().append_column(SHARED, shared)
    numbered = alike.append_column("row", [np.arange(index.num_rows)]).filter(among)
    groups = numbered.group_by(alike.column_names).aggregate([("row", "max")])
    return np.sort(groups["row_max"].to_numpy())


def count_cases(index: pa.Table) -> int:
    """Count the index's imported rows, and its series in each of their states."""
    own = index.filter(pc.and_(index["imported_from"].is_null(), index["series_id"].is_valid()))
    keys = [*_STATE, *_UNIT, "model_hash"]
    states = own.select(keys).unify_dictionaries().group_by(keys)
    return int(index.num_rows - own.num_rows + states.aggregate([]).num_rows)


def without_replaced(rows: Sequence[Row]) -> list[Row]:
    """Name each unit, and drop the rows that later ones replace.

    A row replaces only those of its own file and load, and only as `replaces` allows. A campaign's
    failure also ends with its model's next file.
    """
    placed = named_by_unit(placed_absences(rows))
    own = [row for row in placed if row["series_id"] and not row["imported_from"]]
    alike = grouped(own, lambda row: (_state(row), _series(row), row["model_hash"]))
    standing = {_standing(group)["measurement_id"] for group in alike}
    by_claim = [row for row in own if row["measurement_id"] in standing]
    by_claim.sort(key=lambda row: not is_unmeasured(row))
    last_of_series = {_series(row): row for row in by_claim}
    files = {_series(row): row["model_hash"] for row in by_claim if row["model_hash"]}

    def work(row: Row) -> Hashable:
        return _state(row), _series(row), row["model_hash"] or files.get(_series(row))

    def has_ended(row: Row) -> bool:
        now = last_of_series[_series(row)]
        mended = row["model_hash"] != now["model_hash"] and row["campaign"] == now["campaign"]
        return now is not row and (not has_figure(row) or (row["status"] != Status.OK and mended))

    last = {work(row): row for row in by_claim}

    def on_unit(row: Row) -> Hashable:
        return row["device"], case_of(row), row["power_mode"], row["clocks"]

    last_names = {on_unit(row): row.get("stored_device") for row in by_claim}
    replaced = {
        row["measurement_id"]
        for row in own
        if last.get(work(row)) is not row
        or has_ended(row)
        or last_names[on_unit(row)] != row.get("stored_device")
    }
    kept = [row for row in placed if row["measurement_id"] not in replaced]
    return _with_files(kept)


def _standing(rows: Sequence[Row]) -> Row:
    """Return the one of these rows of one work, given oldest first, that no later one replaces."""
    return functools.reduce(lambda earlier, row: row if replaces(row, earlier) else earlier, rows)


def _with_files(rows: Sequence[Row]) -> list[Row]:
    """Give each row its `file`, if its model has several, and say whether it `is_older`."""
    files = [None if row["imported_from"] else row["file"] for row in with_work(rows)]
    pairs = list(zip(rows, files, strict=True))
    newest = {row["model"]: file for row, file in pairs if file and has_figure(row)}
    return [
        row | {"file": file, "is_older": bool(file) and file != newest.get(row["model"], file)}
        for row, file in pairs
    ]


def _series(row: Row) -> Hashable:
    return row["series_id"], namesake(row), work_of(row).load


def namesake(row: Row) -> str | None:
    """Return what tells a row from those of another unit with the same name, if there is one."""
    return row["device"] if row.get("namesake") else None


def whole_models(index: pa.Table, most: int, first: Sequence[str] = ()) -> pa.Table:
    """Keep at most `most` rows, of the `first` models and then the latest. Only one may be cut."""
    if index.num_rows > most:  # No model is left out for the sake of another's older files.
        index = index.filter(recent_files(index, np.full(index.num_rows, True), 1))
    if index.num_rows <= most:
        return index
    models = index["model"].to_pylist()
    runs = {run: order for order, run in enumerate(dict.fromkeys(index["run_id"].to_pylist()))}
    age = [-runs[run] for run in index["run_id"].to_pylist()]
    groups = sorted(grouped(range(len(models)), models.__getitem__), key=lambda g: age[g[-1]])
    groups.sort(key=lambda group: models[group[0]] not in first)
    kept = groups[0][-most:]
    for group in groups[1:]:
        if len(kept) + len(group) <= most:
            kept += group
    return index.take(sorted(kept))


def paced_loads(store: Store, index: pa.Table, shown: Sequence[Row]) -> list[tuple[Row, Row]]:
    """Return the latest row of each paced load, paired with the shown row of its series.

    A run has only one load, so these come from several.
    """
    keys = [*_STATE, *_UNIT, "model_hash", "timing", *LOAD]
    own = index.take(_last_alike(index, keys, np.array(index["paced_sources"].is_valid())))
    current = groups_by(shown, _state)
    own = own.filter(np.array([_state(row) in current for row in own.to_pylist()], bool))
    pairs = (
        (row, now)
        for row in (fetch(store, own) if own.num_rows else ())
        for now in current[_state(row)]
        if work_of(row) == work_of(now) and not (namesake(now) and are_other_units(row, now))
    )
    loads = grouped(pairs, lambda pair: (pair[1]["measurement_id"], *map(pair[0].get, LOAD)))
    found = ((_standing([row for row, _ in load]), load[0][1]) for load in loads)
    return [(row | {"file": now["file"]}, now) for row, now in found]


def _state(row: Row) -> tuple[object, ...]:
    return tuple(row[column] for column in _STATE)


def fetch(store: Store, index: pa.Table) -> list[Row]:
    """Read every column of the rows in this index."""
    runs, ids = (set(index[name].to_pylist()) for name in ("run_id", "measurement_id"))
    return list(store.table(None, runs, ids=ids).to_pylist())
