"""What a webhook is told of a check."""

from harness.run.outcome import outcome_message
from results.check.runs import check_store
from tests.support.nights import measured, nights, write


def test_the_message_names_what_is_absent_or_unclear(tmp_path):
    tonight = measured(3, 4, conditions="shared")
    store = write(*nights([1] * 3), *nights([1] * 3, model="gone"), tonight, path=tmp_path / "s")
    rows = store.table(None, "run4").to_pylist()
    *_, absent, unclear = outcome_message(rows, check_store(store.path), 1)["text"].splitlines()
    assert absent.startswith("gone ") and "no longer planned" in absent
    assert unclear.startswith("m ") and "latency +" in unclear
