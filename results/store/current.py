"""From plans and attempts to one current row for each measurement."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from agents.worker.contract import Fault, Status
from results.store.files import ENCODED, Runs, TableFolder

_ID = "measurement_id"
_RUNS_AT_A_TIME = 64
_UNFINISHED = {
    "status": Status.FAILED.value,
    "fault": Fault.LOST.value,
    "reason": "not measured: the run was killed, is still going in another store, or had the row "
    "in a damaged file (`run --resume` finishes it, or `run.py` in an exported folder)",
}
_PENDING = {"status": Status.PENDING.value, "fault": None, "reason": "the run is still going"}


def current_rows(
    plans: TableFolder,
    measurements: TableFolder,
    columns: Sequence[str] | None,
    runs: Runs,
    ids: Collection[str] | None,
    encoded: bool,
    under_way: Mapping[str, Mapping[str, int]],
    pending: bool,
) -> pa.Table:
    """Read each measurement's latest attempt, or else its plan: by run, then in plan order.

    `under_way` is as `RunMarks` gives it. Without `pending`, rows still to come are left out.
    """
    listed = None if ids is None else pa.array(ids, pa.string())

    def only(table: pa.Table) -> pa.Table:
        return table if listed is None else table.filter(pc.is_in(table[_ID], listed))

    needed = columns and [*columns, *measurements.key, "run_id", "started_at", "imported_at"]
    planned = plans.scan(runs, [_ID, "run_id"], True, only)
    table = measurements.scan(runs, needed, True, only)
    if retried := {key: n for attempts in under_way.values() for key, n in attempts.items()}:
        replaced = pa.array([*retried.values()]).take(pc.index_in(table[_ID], pa.array([*retried])))
        table = table.filter(pc.greater(table["attempt"], replaced).fill_null(True))
    numbers = _numbered(planned, table)
    of_plans, of_rows = numbers[: planned.num_rows], numbers[planned.num_rows :]
    positions = _latest(table, of_rows, int(numbers.max(initial=-1)) + 1)

    unmeasured = positions[of_plans] < 0
    if unmeasured.any():
        wanted = planned.filter(unmeasured)
        rows = _from_plans(plans, wanted, needed, under_way, pending)
        found = pc.index_in(wanted[_ID], rows[_ID]).fill_null(-1).to_numpy()
        positions[of_plans[unmeasured]] = np.where(found < 0, -1, table.num_rows + found)
        positions = positions[positions >= 0]
        table = pa.concat_tables([table, rows], promote_options="default")

    positions = positions[np.argsort(_integers(run_times(table))[positions], kind="stable")]
    arrays = {name: table[name] for name in columns or table.column_names}
    del table, planned
    for name, array in arrays.items():  # One at a time, so that the table is never held twice.
        is_empty = array.null_count == len(array)
        taken = array.slice(0, positions.size) if is_empty else array.take(positions)
        arrays[name] = taken.cast(pa.string()) if array.type == ENCODED and not encoded else taken
    return pa.table(arrays)


def run_times(table: pa.Table) -> pa.ChunkedArray:
    """Return the times that put runs in order. An import counts from when it was made."""
    return pc.coalesce(table["imported_at"], table["started_at"])


def _numbered(planned: pa.Table, measured: pa.Table) -> np.ndarray:
    """Number the measurement ids of both tables from 0, within a run in order of appearance.

    A planned measurement's id belongs to one run, so a few runs are numbered at a time, which is
    several times quicker. An import has no plan, and its id may recur in another run.
    """
    both = pa.concat_tables(table.select([_ID, "run_id"]) for table in (planned, measured))
    runs = both["run_id"].combine_chunks()
    codes = runs.indices.fill_null(len(runs.dictionary)).to_numpy()
    block_of_run = np.zeros(len(runs.dictionary) + 1, np.int32)
    block_of_run[codes[: planned.num_rows]] = 1
    block_of_run *= np.arange(block_of_run.size) // _RUNS_AT_A_TIME + 1
    blocks, numbers, count = block_of_run[codes], np.empty(both.num_rows, np.int32), 0
    for block in np.unique(block_of_run):
        inside = blocks == block
        ids = both[_ID].filter(inside).combine_chunks().dictionary_encode("encode")
        numbers[inside] = count + ids.indices.to_numpy()
        count += len(ids.dictionary)
    return numbers


def _latest(table: pa.Table, numbers: np.ndarray, count: int) -> np.ndarray:
    """Return, for each number, the position of its latest attempt, or -1."""
    positions = np.full(count, -1)
    positions[numbers] = np.arange(numbers.size)
    repeated = np.flatnonzero(np.bincount(numbers, minlength=count)[numbers] > 1)
    ages = (_integers(table[column])[repeated] for column in ("finished_at", "attempt"))
    newest_first = repeated[np.lexsort(tuple(ages))][::-1]
    distinct, first = np.unique(numbers[newest_first], return_index=True)
    positions[distinct] = newest_first[first]
    return positions


def _integers(column: pa.ChunkedArray) -> np.ndarray:
    return column.cast(pa.int64()).fill_null(-1).to_numpy()


def _from_plans(
    plans: TableFolder,
    wanted: pa.Table,
    columns: Sequence[str] | None,
    under_way: Mapping[str, Mapping[str, int]],
    pending: bool,
) -> pa.Table:
    """Read the plans of measurements that have no attempt: pending ones, or else failed ones."""
    ids = wanted[_ID].combine_chunks()
    rows = plans.scan(
        wanted["run_id"].cast(pa.string()).unique().to_pylist(),
        columns and [name for name in (*columns, "status") if name in plans.schema.names],
        True,
        lambda table: table.filter(pc.is_in(table[_ID], ids)),
    )
    waiting = pc.equal(rows["status"], Status.PLANNED.value).fill_null(False)
    retried = pa.array([key for attempts in under_way.values() for key in attempts], pa.string())
    waiting = pc.or_(waiting, pc.is_in(rows[_ID], retried))
    going = pc.is_in(rows["run_id"].cast(pa.string()), pa.array(list(under_way), pa.string()))
    arrays = dict(zip(rows.column_names, rows.columns, strict=True))
    for name, text in _UNFINISHED.items():
        before = arrays.get(name, pa.nulls(rows.num_rows)).cast(pa.string())
        unfinished = pc.if_else(going, pa.scalar(_PENDING[name], pa.string()), text)
        arrays[name] = pc.if_else(waiting, unfinished, before).cast(ENCODED)
    rows = pa.table({name: arrays[name] for name in arrays if not columns or name in columns})
    return rows if pending else rows.filter(pc.invert(pc.and_(waiting, going)))
