"""The store: open it, append rows, read the current ones, merge and compact."""

from __future__ import annotations

import contextlib
import json
import logging
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import pyarrow as pa
import pyarrow.compute as pc

from results.columns import COLUMNS, TABLES
from results.errors import InputError
from results.schema import Row
from results.store import upkeep
from results.store.current import current_rows, run_times
from results.store.files import Runs, TableFolder, first_rows
from results.store.marks import RunMarks
from results.store.storage import Bucket, LocalFolder, Storage, is_url, write_atomically

if TYPE_CHECKING:
    import pandas as pd

log = logging.getLogger("trtfleet")

FORMAT = 1
_MARKER = "format.json"
_BLOCK_ROWS = 25_000
_DAMAGED = "damaged"
# The tables that are read across runs.
_PACKED = ("plans", "measurements")


class BaseStore:
    """A store in a folder or in a bucket, with what both allow: merging and compacting."""

    def __init__(self, storage: Storage) -> None:
        self.storage, self._damaged = storage, set[str]()
        self.tables = {
            name: TableFolder(storage, name, table.schema, list(table.key), self._on_damage)
            for name, table in TABLES.items()
        }

    def check_format(self, create: bool = False) -> None:
        """Refuse what is not a store that this release reads. `create` starts a missing one."""
        try:
            marker = self.storage.read(_MARKER)
        except (FileNotFoundError, NotADirectoryError):
            if create:
                return self.storage.write(_MARKER, json.dumps({"format": FORMAT}).encode())
            raise InputError(
                f"there is no store at {self.storage}. "
                "Check the path. `trtfleet run` makes one, and `trtfleet import` makes one of logs"
            ) from None
        if create and not marker and isinstance(self.storage, Bucket):  # An interrupted upload.
            return self.storage.write(_MARKER, json.dumps({"format": FORMAT}).encode())
        try:
            version = int(json.loads(marker)["format"])
        except (ValueError, KeyError, TypeError):
            raise InputError(
                f'{self.storage}/{_MARKER} is damaged. It should hold {{"format": {FORMAT}}}'
            ) from None
        if version > FORMAT:
            raise InputError(
                f"{self.storage} has format {version}, and this trtfleet reads up to {FORMAT}. "
                "Upgrade it"
            )
        return None

    def merge(self, source: BaseStore) -> int:
        """Add what `source` has and this store lacks. Return the number of new measurements."""
        with self.storage.exclusive():
            self._discard_empty()
            held = set(self.storage.names("logs", deep=True))
            for log in source.storage.names("logs", deep=True):
                if log.endswith(".log") and log not in held:
                    self.storage.write(log, source.storage.read(log))
            added = {  # Measurements last: they refer to the rest.
                name: upkeep.add_missing(folder, source.tables[name], name in _PACKED)
                for name, folder in self.tables.items()
            }
        self.compact()
        return added["measurements"]

    def _discard_empty(self) -> None:
        """Forget what an interrupted upload left empty, or its name would keep the real one out."""
        empty = self.storage.discard_empty("logs", ".log")
        if isinstance(self.storage, Bucket):  # A folder's damaged tables are set aside.
            empty += [f for name in TABLES for f in self.storage.discard_empty(name, ".parquet")]
        for file in empty:
            log.warning(
                "%s/%s was empty. Merging the store that has it sends it again", self.storage, file
            )

    def compact(self, run_id: str | None = None) -> None:
        """Join this run's files, and those of many runs once there are enough."""
        # On a full disk, or with no right to delete, the small files do as well.
        with contextlib.suppress(OSError), self.storage.exclusive():
            for name, folder in self.tables.items():
                if run_id:
                    upkeep.join_run(folder, run_id)
                if name in _PACKED:
                    upkeep.pack(folder)

    def _on_damage(self, file: str) -> None:
        """Warn of a damaged file, and move it out of its table, where it would stop pandas too."""
        if file in self._damaged:
            return
        self._damaged.add(file)
        storage, moved = self.storage, ""
        if isinstance(storage, LocalFolder):
            with contextlib.suppress(OSError):  # A store may be read-only.
                storage.move(file, f"{_DAMAGED}/{file}")
                moved = f". It is set aside in {storage}/{_DAMAGED}"
        log.warning(
            "%s/%s is damaged or not ours, so its rows are left out%s", storage, file, moved
        )


class Store(BaseStore):
    """A store in a folder, which runs write to and commands read."""

    def __init__(self, path: Path) -> None:
        if is_url(str(path)):
            raise InputError(
                "only `merge` takes a URL as a store. Merge it into a folder, and name that one"
            )
        super().__init__(LocalFolder(path))
        self.path, self.marks = path, RunMarks(path)

    @classmethod
    def open(cls, path: Path) -> Store:
        """Open a store that exists, and warn of its damaged files."""
        store = cls(path)
        store.check_format()
        store._review_damaged()
        return store

    @classmethod
    def create(cls, path: Path) -> Store:
        """Open the store, making it first if there is none."""
        if path.is_file():
            raise InputError(
                f"{path} is a file, and a store is a folder. Name another with --store"
            )
        cls(path).check_format(create=True)
        (path / "measurements").mkdir(exist_ok=True)
        return cls.open(path)

    def append(self, table: str, run_id: str, rows: list[Row]) -> None:
        """Add a file with these rows of a run to a table. Columns that they lack are null."""
        folder = self.tables[table]
        unknown = {name for row in rows for name in row} - set(folder.schema.names)
        assert not unknown, f"{table} has no column {unknown}"  # Arrow would drop it silently.
        folder.append(run_id, pa.Table.from_pylist(rows, folder.schema))

    def write_log(self, run_id: str, name: str, text: str) -> str:
        """Write a job's log, and return its path within the store."""
        relative = f"logs/{run_id}/{name}.log"
        write_atomically(self.path / relative, lambda path: path.write_text(text, errors="replace"))
        return relative

    @contextlib.contextmanager
    def running(self, run_id: str) -> Iterator[None]:
        """Keep others from resuming this run meanwhile, and compact its files afterwards."""
        with self.marks.running(run_id):
            try:
                yield
            finally:
                self.compact(run_id)

    def add_run(self, source: Store, run_id: str) -> None:
        """Add what this store lacks of one run of `source`."""
        with self.storage.exclusive():
            for log in source.storage.names(f"logs/{run_id}"):
                self.storage.write(log, source.storage.read(log))
            for name, folder in self.tables.items():
                rows, held = source.tables[name].read(run_id), folder.scan(run_id, folder.key)
                first = first_rows(pa.concat_tables([held, rows.select(folder.key)]))
                folder.append(run_id, rows.take(first[first >= held.num_rows] - held.num_rows))
        self.compact(run_id)

    def table(
        self,
        columns: Sequence[str] | None,
        runs: Runs = None,
        *,
        ids: Collection[str] | None = None,
        encoded: bool = False,
        pending: bool = False,
        retried: bool = False,
    ) -> pa.Table:
        """Read the current row of each measurement: oldest run first, then in plan order.

        `runs` and `ids` (of measurements) narrow it. With `encoded`, text other than
        `measurement_id` is dictionary-encoded, which takes a fraction of the memory.

        Pending rows come only with `runs` or with `pending`: a reader that takes the latest of all
        runs' rows must not have them hide a result. A failure that its run is to try again is
        pending too, except with `retried`.
        """
        plans, measurements = self.tables["plans"], self.tables["measurements"]
        unknown = set(columns or ()) - COLUMNS.keys()
        unknown = unknown and unknown.difference(measurements.newer_columns(None))
        assert not unknown, f"measurements have no column {unknown}"
        # The marks first: a run that ends meanwhile has all its rows by the time they are read.
        under_way, pending = self.marks.under_way(), pending or runs is not None
        under_way = {run_id: {} for run_id in under_way} if retried else under_way
        return current_rows(plans, measurements, columns, runs, ids, encoded, under_way, pending)

    def in_blocks(self, columns: Sequence[str], chosen: pa.Table) -> Iterator[pa.Table]:
        """Read more columns of rows that `table` gave, in their order, and never all at once."""
        for start in range(0, chosen.num_rows, _BLOCK_ROWS):
            block = chosen.slice(start, _BLOCK_ROWS)
            runs, ids = block["run_id"].unique().to_pylist(), block["measurement_id"]
            rows = self.table(columns, runs, ids=ids.to_pylist(), encoded=True)
            if not rows["measurement_id"].equals(ids):  # A row that was imported twice may move.
                rows = rows.take(pc.index_in(ids, rows["measurement_id"]).drop_null())
            yield rows

    def measurements(self, run_id: str | None = None) -> pd.DataFrame:
        """Read `table` with every column, as a DataFrame."""
        return as_frame(self.table(None, run_id, pending=True))

    def runs(self) -> list[Row]:
        """List each run's id, campaign and start, oldest first. An import starts when made."""
        about, found = ["run_id", "campaign", "started_at", "imported_at"], {}

        def one_for_each_run(table: pa.Table) -> pa.Table:
            return table.take(first_rows(table.select(["run_id"]).unify_dictionaries()))

        for name in ("measurements", "plans"):
            table = self.tables[name].scan(None, about, True, one_for_each_run)
            rows = table.select(about[:2]).append_column("started_at", run_times(table)).to_pylist()
            found.update({row["run_id"]: row for row in rows})
        return sorted(found.values(), key=lambda row: (row["started_at"], row["run_id"]))

    def last_ended_run(self) -> str | None:
        under_way = self.marks.under_way()
        ended = [run["run_id"] for run in self.runs() if run["run_id"] not in under_way]
        return ended[-1] if ended else None

    def find_run(self, given: str | None) -> str | None:
        """Return the id that is `given` or alone contains it, or by default the latest run's."""
        ids = [run["run_id"] for run in self.runs()]
        if given is None:
            return ids[-1] if ids else None
        matching = [given] if given in ids else [run_id for run_id in ids if given in run_id]
        if len(matching) != 1:
            problem = "several runs match" if matching else "no run matches"
            listed = ", ".join((matching or ids)[-8:]) or "none"
            raise InputError(f"{problem} '{given}' in {self.path}. The latest: {listed}")
        return matching[0]

    def _review_damaged(self) -> None:
        """Warn of the files that are set aside. One that was only half copied goes back."""
        folder = LocalFolder(self.path)
        for name, table in self.tables.items():
            for aside in folder.names(f"{_DAMAGED}/{name}"):
                with contextlib.suppress(OSError):
                    if table.is_sound(folder.read(aside)):
                        folder.move(aside, aside.removeprefix(f"{_DAMAGED}/"))
                        continue
                log.warning(
                    "%s/%s is damaged, so its rows are left out. Merge a sound copy of the store "
                    "if there is one, and delete the file",
                    *(folder, aside),
                )


def open_anywhere(location: str, create: bool = False) -> BaseStore:
    """Open a store by a folder's path or by a bucket's URL."""
    if not is_url(location):
        return (Store.create if create else Store.open)(Path(location))
    archive = BaseStore(Bucket(location))
    archive.check_format(create)
    return archive


def as_frame(table: pa.Table) -> pd.DataFrame:
    """Convert a table to a DataFrame in which counts and flags stay so where some are null."""
    import pandas as pd

    nullable = {pa.int64(): pd.Int64Dtype(), pa.bool_(): pd.BooleanDtype()}
    return table.to_pandas(types_mapper=nullable.get)


def records(frame: pd.DataFrame) -> list[Row]:
    """Convert a DataFrame to rows of plain Python values, with None for whatever is missing."""
    return pa.Table.from_pandas(frame, preserve_index=False).to_pylist()
