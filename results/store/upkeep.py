"""Merge and compact a table's files. Callers hold `Storage.exclusive`; readers need no lock."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

import pyarrow as pa

from results.store.files import TableFolder, first_rows, run_of
from results.store.footer import read_footer

# A pack of this many rows is not written again. It bounds the memory that any step needs.
PACK_ROWS = 50_000
# So many smaller files are packed.
PACK_FILES = 16
_REPLACES = b"trtfleet.replaces"


def join_run(folder: TableFolder, run_id: str) -> None:
    """Join the files of one run into one."""
    files = [file for file in folder.files([run_id]) if run_of(file)]
    if len(files) > 1:
        _replace(folder, files, run_id)


def pack(folder: TableFolder) -> None:
    """Join the files of many runs, since a reader pays for each file that it opens."""
    footers = folder.map_files(None, _footer)
    small = {file: rows for file, (rows, _) in footers.items() if rows < PACK_ROWS}
    for successor, (_, replaced) in footers.items():
        # A crash may have kept a compaction from removing what it had replaced.
        if (left := footers.keys() & replaced) and _read(folder, [successor]):
            for file in left:
                folder.storage.remove(file)
                small.pop(file, None)
    if len(small) >= PACK_FILES:
        for batch in _batches(small):
            _replace(folder, batch, None)


def add_missing(ours: TableFolder, theirs: TableFolder, packed: bool) -> int:
    """Copy the rows that `ours` lacks, and return their number."""
    added, done = 0, set[str]()
    while True:
        # A name is never used twice, so a file that is here under it holds the same rows.
        skipped = done if packed else done.union(ours.files())
        files = [file for file in theirs.files() if file not in skipped]
        for batch in _to_copy(theirs, files, packed):
            added += _copy(ours, _read(theirs, batch))
        done.update(files)
        # If a file is gone, their compaction has moved its rows into one that was not listed.
        if set(files) <= set(theirs.files()):
            return added


def _to_copy(theirs: TableFolder, files: list[str], packed: bool) -> Iterator[list[str]]:
    if packed:
        footers = theirs.map_files(None, _footer)
        yield from _batches({file: footers[file][0] for file in files if file in footers})
    else:
        yield from ([file] for file in files)


def _copy(ours: TableFolder, tables: Mapping[str, pa.Table]) -> int:
    if not tables:
        return 0
    rows = pa.concat_tables(tables.values(), promote_options="default")
    held = ours.scan(rows["run_id"].unique().to_pylist(), ours.key)
    first = first_rows(pa.concat_tables([held, rows.select(ours.key)]))
    new = rows.take(first[first >= held.num_rows] - held.num_rows)
    runs = new["run_id"].unique().to_pylist()
    if len(tables) == 1 and new.num_rows == rows.num_rows:
        ours.write(next(iter(tables)), new)
    else:
        ours.append(
            runs[0] if len(runs) == 1 and re.fullmatch(r"\w[\w.-]*", runs[0]) else None, new
        )
    return new.num_rows


def _footer(source: Any) -> tuple[int, list[str]]:
    """Return a file's number of rows, and the names of the files that it replaced."""
    footer = read_footer(source).metadata
    return footer.num_rows, json.loads((footer.metadata or {}).get(_REPLACES, "[]"))


def _batches(sizes: Mapping[str, int]) -> Iterator[list[str]]:
    batch, total = [], 0
    for file, rows in sizes.items():
        batch.append(file)
        total += rows
        if total >= PACK_ROWS:
            yield batch
            batch, total = [], 0
    if batch:
        yield batch


def _read(folder: TableFolder, files: list[str]) -> dict[str, pa.Table]:
    """Read these files, except those that are damaged or gone."""
    tables = {}
    for file in files:
        try:
            table = folder.try_file(file, folder.rows_in)
        except FileNotFoundError:
            continue
        if table is not None:
            tables[file] = table
    return tables


def _replace(folder: TableFolder, files: list[str], run_id: str | None) -> None:
    """Replace files with one. It is written before they go, so a crash leaves only duplicates."""
    tables = _read(folder, files)
    if len(tables) > 1:
        rows = pa.concat_tables(tables.values(), promote_options="default")
        rows = rows.take(first_rows(rows.select(folder.key)))
        folder.append(run_id, rows.replace_schema_metadata({_REPLACES: json.dumps(list(tables))}))
        for file in tables:
            folder.storage.remove(file)
