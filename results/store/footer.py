"""A Parquet file's footer. It is parsed once, though a command may open the file many times."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Collection
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

_TAIL_BYTES = 2**16  # One read of this size holds most footers.


class Footer:
    """What a file says of its columns, and of the runs in each of its row groups."""

    def __init__(self, metadata: Any) -> None:
        self.metadata = metadata
        self.names: list[str] = metadata.schema.to_arrow_schema().names

    def groups_of(self, runs: Collection[str] | None) -> list[int]:
        """List the row groups that may hold any of these runs."""
        if runs is None:
            return list(range(self.metadata.num_row_groups))
        return [
            group
            for group, ends in enumerate(self._first_and_last_runs)
            if any(ends is None or ends[0] <= run <= ends[1] for run in runs)
        ]

    @functools.cached_property
    def all_null(self) -> set[str]:
        """The columns that hold no value, as many do in any one fleet."""
        counts = Counter[str]()
        for group in map(self.metadata.row_group, range(self.metadata.num_row_groups)):
            for chunk in map(group.column, range(group.num_columns)):
                if known := chunk.statistics:
                    counts[chunk.path_in_schema] += known.null_count or 0
        return {name for name in self.names if counts[name] == self.metadata.num_rows}

    @functools.cached_property
    def _first_and_last_runs(self) -> list[tuple[str, str] | None]:
        found = []
        for group in map(self.metadata.row_group, range(self.metadata.num_row_groups)):
            chunks = map(group.column, range(group.num_columns))
            ends = next(chunk for chunk in chunks if chunk.path_in_schema == "run_id").statistics
            found.append((ends.min, ends.max) if ends and ends.has_min_max else None)
        return found


def read_footer(source: Any) -> Footer:
    """Return an open file's footer. It is remembered by its bytes, so it is never out of date."""
    size = source.size()
    tail = source.read_at(min(size, _TAIL_BYTES), max(size - _TAIL_BYTES, 0))
    length = int.from_bytes(tail[-8:-4], "little") + 8  # A file ends with the length and "PAR1".
    return _parsed(tail) if length <= len(tail) else Footer(pq.read_metadata(source))


@functools.lru_cache(128)
def _parsed(tail: bytes) -> Footer:
    return Footer(pq.read_metadata(pa.BufferReader(tail)))
