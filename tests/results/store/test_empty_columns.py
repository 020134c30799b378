"""A large file's empty columns are not read, which must change no value."""

import pyarrow.parquet as pq

from results.store import files
from tests.support.nights import measured, write


def test_a_column_with_one_value_in_one_row_group_keeps_it(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_MANY_ROWS", 1)
    rows = [measured(1, model=f"m{n}", conditions="shared" if n == 3 else None) for n in range(5)]
    store = write(*rows, path=tmp_path)
    [file] = (tmp_path / "measurements").iterdir()
    pq.write_table(pq.read_table(file), file, row_group_size=2)
    for encoded in (False, True):
        assert store.table(["conditions", "clocks"], encoded=encoded).to_pydict() == {
            "conditions": [None, None, None, "shared", None],
            "clocks": [None] * 5,
        }
