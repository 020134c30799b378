"""One table's folder of Parquet files, safe to read while others write and compact.

A file called `RUN--STAMP.parquet` holds rows of that run alone. Any other, a pack, may hold any.
"""

from __future__ import annotations

import time
import uuid
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from results.store.footer import Footer, read_footer
from results.store.storage import Storage

Runs = str | Collection[str] | None
Found = TypeVar("Found")

ENCODED = pa.dictionary(pa.int32(), pa.string())
_SEPARATOR = "--"
_MANY_ROWS = 10_000  # From this size, finding a file's empty columns is quicker than reading them.


class TableFolder:
    """The files of one table. `key` identifies a row, and `on_damage` hears of bad files."""

    def __init__(
        self,
        storage: Storage,
        name: str,
        schema: pa.Schema,
        key: list[str],
        on_damage: Callable[[str], None],
    ) -> None:
        self.storage, self.name, self.schema, self.key = storage, name, schema, key
        self._on_damage = on_damage

    def append(self, run_id: str | None, table: pa.Table) -> None:
        """Write a new file of a run's rows, or a pack if there is no `run_id`."""
        # Files are read in name order, so a run's rows come back in the order they were added.
        stamp = f"{time.time_ns():016x}{uuid.uuid4().hex[:8]}"
        stem = f"{run_id}{_SEPARATOR}{stamp}" if run_id else f"pack-{stamp}"
        self.write(f"{self.name}/{stem}.parquet", table)

    def write(self, file: str, table: pa.Table) -> None:
        if table.num_rows:
            sink = pa.BufferOutputStream()
            pq.write_table(table, sink, compression="zstd", write_page_checksum=True)
            self.storage.write(file, sink.getvalue().to_pybytes())

    def read(self, runs: Runs = None, columns: Sequence[str] | None = None) -> pa.Table:
        """Read each row once, though a crash or a merge may have left it in two files."""
        table = self.scan(runs, columns and [*columns, *self.key])
        table = table.take(first_rows(table.select(self.key)))
        return table.select(list(dict.fromkeys(columns))) if columns else table

    def scan(
        self,
        runs: Runs,
        columns: Sequence[str] | None,
        encoded: bool = False,
        reduce: Callable[[pa.Table], pa.Table] = lambda table: table,
    ) -> pa.Table:
        """Read every file, with `reduce` applied to each. `encoded` dictionary-encodes the text."""
        wanted = _as_set(runs)
        empty = reduce(self._conformed(pa.table({}), columns, encoded))

        def read(source: Any) -> pa.Table | None:
            if columns and not self._footer(source).groups_of(wanted):
                return None
            return reduce(self.rows_in(source, wanted, columns, encoded))

        tables = self.map_files(wanted, read)
        # Columns that a newer trtfleet added are kept.
        return pa.concat_tables([empty, *tables.values()], promote_options="default")

    def newer_columns(self, runs: Runs) -> list[str]:
        """List the columns that a newer trtfleet added to the files that may hold these runs."""
        footers = self.map_files(_as_set(runs), self._footer).values()
        names = dict.fromkeys(name for footer in footers for name in footer.names)
        return [name for name in names if self._type(name, False) is None]

    def files(self, runs: Collection[str] | None = None) -> list[str]:
        """List the files that may hold these runs. Packs come first: they have the older rows."""
        names = [name for name in self.storage.names(self.name) if name.endswith(".parquet")]
        held = [
            name for name in names if runs is None or run_of(name) is None or run_of(name) in runs
        ]
        return sorted(held, key=lambda name: run_of(name) is not None)

    def map_files(
        self, runs: Collection[str] | None, use: Callable[[Any], Found]
    ) -> dict[str, Found]:
        """Apply `use` to each sound file, following the rows that a compaction moves meanwhile."""
        done: dict[str, Found | None] = {}
        while True:
            files = self.files(runs)
            try:
                for file in files:
                    if file not in done:
                        done[file] = self.try_file(file, use)
            except FileNotFoundError:
                if file in self.files(runs):  # A link that leads nowhere.
                    raise
                continue  # A compaction has replaced it.
            return {file: found for file in files if (found := done[file]) is not None}

    def try_file(self, file: str, use: Callable[[Any], Found]) -> Found | None:
        """Apply `use` to a file, or return None if it is damaged. Disk and network errors raise."""
        try:
            with self.storage.open(file) as source:
                return use(source)
        except (pa.ArrowException, OSError, UnicodeDecodeError):
            content = self.storage.read(file)  # Arrow's errors do not tell the two apart.
        if self.is_sound(content):
            return use(pa.BufferReader(content))
        self._on_damage(file)
        return None

    def is_sound(self, content: bytes) -> bool:
        try:
            self.rows_in(pa.BufferReader(content))
        except MemoryError:
            raise
        except (pa.ArrowException, OSError, UnicodeDecodeError):
            return False
        return True

    def rows_in(
        self,
        source: Any,
        runs: Collection[str] | None = None,
        columns: Sequence[str] | None = None,
        encoded: bool = False,
    ) -> pa.Table:
        """Read these runs and columns of one open file."""
        footer = self._footer(source)
        groups = footer.groups_of(runs)
        names = [
            n for n in footer.names if columns is None or n in columns or (runs and n == "run_id")
        ]
        if columns and footer.metadata.num_rows >= _MANY_ROWS:  # `_conformed` makes them anew.
            names = [n for n in names if n not in footer.all_null or not self._type(n, False)]
        file = pq.ParquetFile(
            source,
            metadata=footer.metadata,
            read_dictionary=[n for n in names if self._type(n, encoded) == ENCODED],
            page_checksum_verification=True,
        )
        table = file.read_row_groups(groups, names)
        if runs:
            table = table.filter(pc.is_in(table["run_id"], pa.array(runs, pa.string())))
        return self._conformed(table, columns, encoded)

    def _footer(self, source: Any) -> Footer:
        footer = read_footer(source)
        if not {"run_id", *self.key} <= set(footer.names):
            raise pa.ArrowInvalid("not a file of this table")
        return footer

    def _type(self, column: str, encoded: bool) -> pa.DataType | None:
        kind = self.schema.field(column).type if self.schema.get_field_index(column) >= 0 else None
        return ENCODED if encoded and kind == pa.string() and column not in self.key else kind

    def _conformed(self, table: pa.Table, columns: Sequence[str] | None, encoded: bool) -> pa.Table:
        """Give a file's table today's schema. A column that an older file lacks is null."""
        held, arrays = dict(zip(table.column_names, table.columns, strict=True)), {}
        for name in columns or (*self.schema.names, *held):
            kind = self._type(name, encoded)
            array = held[name] if name in held else pa.nulls(table.num_rows, kind)
            arrays[name] = array if kind in (None, array.type) else array.cast(kind)
        return pa.table(arrays)


def run_of(file: str) -> str | None:
    """Return the run that a file is named after, or None for a pack."""
    return file.rpartition("/")[2].rpartition(_SEPARATOR)[0] or None


def first_rows(keys: pa.Table) -> np.ndarray:
    """Return the positions of the rows whose values have not appeared before."""
    numbered = keys.append_column("_row", pa.array(np.arange(keys.num_rows)))
    groups = numbered.group_by(keys.column_names, use_threads=False).aggregate([("_row", "min")])
    return np.sort(groups["_row_min"].to_numpy())


def _as_set(runs: Runs) -> frozenset[str] | None:
    return None if runs is None else frozenset([runs] if isinstance(runs, str) else runs)
