"""What `compare` opens with, where a store's runs differ in their models or files."""

from tests.support.nights import write
from tests.support.reports import timed


def test_runs_with_no_case_in_common_are_not_set_against_each_other(cli):
    write(timed(1, run=1, model="a"), timed(2, run=2, model="b"))
    assert {cell["by"] for cell in cli("compare", "--format", "json").rows} == {"device"}
    write(timed(3, run=3, model="b"))
    assert {cell["by"] for cell in cli("compare", "--format", "json").rows} == {"run"}


def test_a_file_that_was_rolled_back_does_not_stand_for_its_model(cli):
    files = enumerate(["good", "withdrawn", "good"], 1)
    rows = [timed(1, run=run, model_hash=file, device=d) for run, file in files for d in "ab"]
    write(*rows, timed(1, run=3, model="other", device="a"))
    opening = cli("compare", "--no-pool").out.partition("Median")[0]
    assert "file good" in opening and "withdraw" not in opening
