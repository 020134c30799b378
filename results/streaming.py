"""Print Arrow tables as CSV or JSON, a slice at a time, to the letter as `emit` prints records.

Arrow writes the numbers and times. Python writes the rest, once for each distinct value of a slice.
"""

from __future__ import annotations

import csv
import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from types import SimpleNamespace
from typing import Any, TypeAlias

import pyarrow as pa
import pyarrow.compute as pc

from results.output import as_json, inert

_Texts: TypeAlias = pa.Array | str  # A text for each row, or one for all of them.

_SLICE_ROWS = 2000
_TIME = pa.timestamp("us", "UTC")
_MAY_NEED_QUOTES = re.compile(r'[",\r\n]')
# `writerow` returns what `write` does, which here is the line itself.
_csv_line: Callable[[Any], str] = csv.writer(
    SimpleNamespace(write=str), lineterminator="\n"
).writerow


def print_csv(tables: Iterable[pa.Table]) -> None:
    """Print tables that have the same columns, under one heading."""
    for number, rows in enumerate(_slices(tables)):
        if not number:
            sys.stdout.write(_csv_line(rows.column_names))
        parts: list[_Texts] = []
        for column in rows.columns:
            parts += ["," if parts else "", _written(column, _csv_cell, r"\1 \2")]
        print(_joined(parts, rows.num_rows, "\n"), flush=True)


def print_json(tables: Iterable[pa.Table]) -> None:
    """Print the rows of these tables as one list of objects."""
    started = False
    for rows in _slices(tables):
        parts: list[_Texts] = []
        for name, column in zip(rows.column_names, rows.columns, strict=True):
            before = ",\n" if parts else "  {\n"
            parts += [f"{before}    {as_json(name)}: ", _written(column, _json_value, r'"\1T\2"')]
        sys.stdout.write(",\n" if started else "[\n")
        sys.stdout.write(_joined([*parts, "\n  }"], rows.num_rows, ",\n"))
        started = True
    print("\n]" if started else "[]", flush=True)


def _slices(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    for table in tables:
        for start in range(0, table.num_rows, _SLICE_ROWS):
            yield table.slice(start, _SLICE_ROWS)


def _joined(parts: list[_Texts], count: int, between_rows: str) -> str:
    """Put each of `count` rows together from its parts."""
    merged: list[_Texts] = [pa.repeat("", count)]
    for part in parts:
        if isinstance(part, str) and isinstance(merged[-1], str):
            merged[-1] += part
        else:
            merged.append(part)
    return between_rows.join(pc.binary_join_element_wise(*merged, "").to_pylist())


def _written(column: pa.ChunkedArray, write: Callable[[Any], str], time_form: str) -> _Texts:
    """Return the text that `write` gives each value. `time_form` joins a date and a time so."""
    if column.null_count == len(column):
        return write(None)
    if column.type == _TIME:
        text = column.cast(pa.timestamp("us")).cast(pa.string())
        text = pc.binary_join_element_wise(pc.replace_substring(text, ".000000", ""), "+00:00", "")
        return pc.replace_substring_regex(text, "(.*) (.*)", time_form).fill_null(write(None))
    if column.type == pa.float64():
        text, size = column.cast(pa.string()), pc.abs(column)
        # Arrow writes whole, small and large numbers in another way than Python does.
        alike = pc.and_(pc.greater_equal(size, 1e-4), pc.less(size, 1e9))
        alike = pc.and_(alike, pc.not_equal(size, pc.floor(size)))
        others = _each_distinct(pc.if_else(alike, None, column), write)
        return pc.if_else(alike.fill_null(False), text, others)
    if pa.types.is_nested(column.type):  # A newer trtfleet may add such a column.
        return pa.array(map(write, column.to_pylist()), pa.string())
    if pa.types.is_dictionary(column.type):  # Its dictionary has the other slices' values too.
        array = column.combine_chunks()
        used = array.indices.dictionary_encode("encode")
        return _spread(map(write, array.dictionary.take(used.dictionary).to_pylist()), used.indices)
    return _each_distinct(column, write)


def _each_distinct(column: pa.ChunkedArray, write: Callable[[Any], str]) -> _Texts:
    encoded = column.combine_chunks().dictionary_encode("encode")
    return _spread(map(write, encoded.dictionary.to_pylist()), encoded.indices)


def _spread(distinct: Iterable[str], indices: pa.Array) -> _Texts:
    texts = list(distinct)
    return texts[0] if len(texts) == 1 else pa.array(texts, pa.string()).take(indices)


def _csv_cell(value: Any) -> str:
    text = "" if value is None else str(inert(value))
    return _csv_line([text])[:-1] if _MAY_NEED_QUOTES.search(text) else text


def _json_value(value: Any) -> str:
    if isinstance(value, int | float):  # An encoder that indents is slow to start.
        return json.dumps(value)
    return as_json(value).replace("\n", "\n    ")
