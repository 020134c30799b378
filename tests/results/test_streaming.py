import contextlib
import io
from datetime import UTC

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from results.output import Format, emit
from results.store.files import ENCODED
from results.streaming import print_csv, print_json

PRINTERS = pytest.mark.parametrize(
    ("output", "stream"), [(Format.CSV, print_csv), (Format.JSON, print_json)]
)
TEXT = st.text("=+-@\t\r\n\",' \\a界\x1b", max_size=4)
COLUMNS = {
    "name": (ENCODED, TEXT),
    'an "id", too': (pa.string(), TEXT),
    "ms": (pa.float64(), st.floats()),
    "count": (pa.int64(), st.integers(-(2**63), 2**63 - 1)),
    "flag": (pa.bool_(), st.booleans()),
    "at": (pa.timestamp("us", "UTC"), st.datetimes(timezones=st.just(UTC))),
    "newer": (pa.list_(pa.string()), st.lists(TEXT, max_size=2)),
}
SCHEMA = pa.schema({name: kind for name, (kind, _) in COLUMNS.items()})
ROW = st.fixed_dictionaries({name: st.none() | values for name, (_, values) in COLUMNS.items()})


def printed(function, *arguments):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        function(*arguments)
    return out.getvalue()


@PRINTERS
@settings(max_examples=40)
@given(st.lists(st.lists(ROW, min_size=1, max_size=4), min_size=1, max_size=2))
def test_tables_print_as_their_records_do(output, stream, blocks):
    tables = [pa.Table.from_pylist(rows, SCHEMA) for rows in blocks]
    records = [row for table in tables for row in table.to_pylist()]
    assert printed(stream, tables) == printed(emit, records, output, [])


@PRINTERS
def test_numbers_of_every_size_keep_pythons_digits(output, stream):
    drawn = 10 ** np.random.default_rng(0).uniform(-8, 18, 2000)
    edges = [0.0, -0.0, 1.0, 1e-4, 9.9e-5, 1e9, 1e9 - 0.5, 1e16, np.inf, np.nan]
    numbers = np.concatenate([drawn, -drawn.astype(np.float32), edges])
    table = pa.table({"row": np.arange(numbers.size), "ms": numbers})
    assert printed(stream, [table]) == printed(emit, table.to_pylist(), output, [])
