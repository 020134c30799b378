"""`check_store` and `accept_run`, which the command and the Python API both call."""

import json
from pathlib import Path

import pytest

from results.check.findings import Cause, CheckOutcome, Onset, Reason
from results.check.runs import accept_run, check_store
from results.errors import InputError, NothingToDo
from tests.support.nights import judged, measured, nights, write

STORE = Path("trtfleet-store")


def test_the_function_is_silent_and_returns_what_the_command_prints(cli, capsys):
    for model in ("m", "other"):
        write(*nights([1] * 5, model=model, driver_version="1"))
        write(*nights([1.3, 2], 6, model=model, driver_version="2"))
    result = check_store(STORE, run="run6", where="model=m", threshold=0.05, junit="j.xml")
    assert capsys.readouterr() == ("", "") and 'failures="1"' in Path("j.xml").read_text()
    printed = cli("check", "--run=run6", "--where=model=m", "--threshold=5%", "--format=json")
    assert (printed.status, printed.rows) == (result.outcome.exit_status, result.records)
    [finding] = result.findings
    assert finding.onset is Onset.STEP
    assert [possible.cause for possible in finding.causes] == [Cause.DRIVER]


@pytest.mark.parametrize(
    ("tonight", "strict", "outcome", "status"),
    [
        ({"ms": 1}, True, CheckOutcome.NO_REGRESSION, 0),
        ({"ms": 2}, False, CheckOutcome.REGRESSION, 3),
        ({"ms": 1.1, "conditions": "shared"}, False, CheckOutcome.UNCLEAR, 0),
        ({"ms": 2, "conditions": "shared"}, False, CheckOutcome.UNCLEAR_STRICT, 1),
        ({"ms": 1.1, "conditions": "shared"}, True, CheckOutcome.UNCLEAR_STRICT, 1),
        ({"ms": None, "status": "failed", "fault": "lost"}, False, CheckOutcome.INCOMPLETE, 1),
    ],
)
def test_the_exit_status_follows_from_the_outcome(tonight, strict, outcome, status):
    write(*nights([1] * 5), measured(run=6, **tonight))
    assert check_store(STORE, strict=strict).outcome is outcome
    assert outcome.exit_status == status


@pytest.mark.parametrize("threshold", [5, 1.0, -0.05, float("nan")])
def test_a_number_that_is_no_fraction_is_refused_as_a_threshold(threshold):
    with pytest.raises(InputError, match="give a fraction"):
        check_store(STORE, threshold=threshold)


def test_a_failure_keeps_its_error_apart_from_the_reason():
    write(*nights([1] * 2), measured(None, 3, status="failed", reason="no {kernel}: sm_90"))
    [finding] = check_store(STORE).findings
    assert (finding.reason, finding.error) == (Reason.STOPPED_WORKING, "no {kernel}: sm_90")
    assert finding.record()["reason"] == "was ok, and is now failed: no {kernel}: sm_90"


def test_a_tag_that_the_latest_run_lacks_is_no_misspelling():
    write(*nights([1] * 3, tags=json.dumps({"team": "x"})), measured(1, 4))
    assert check_store(STORE, where="campaign=c,team=x").run_id == "run3"
    assert judged(baseline="team=x")[1][0]["nights"] == 3


def test_accepting_is_silent_and_returns_what_it_did(capsys):
    write(measured(1), measured(None, device="b/gpu0", status="failed", fault="lost"))
    acceptance = accept_run(STORE, "latest")
    assert (acceptance.run_id, acceptance.series, len(acceptance.lost)) == ("run1", 1, 1)
    assert capsys.readouterr() == ("", "")
    with pytest.raises(NothingToDo):
        accept_run(STORE, "latest", where="model=other")


@pytest.mark.parametrize(("levels", "status"), [([1, 1, 1, 2], 3), ([1, 1, 2, 1], 0), ([1], 0)])
@pytest.mark.parametrize("gathered", [False, True])
def test_a_merged_stores_last_night_is_judged_behind_a_later_run(cli, levels, status, gathered):
    write(*nights(levels, model="theirs", campaign="site"), path="site")
    write(*nights([1] * 3, 5), path="site" if gathered else STORE)
    for _ in range(2):
        assert cli("merge", "site").status == 0
        assert cli("check").status == status
    write(measured(1, 8))
    assert cli("check").status == 0


def test_a_merged_run_of_the_same_campaign_is_judged_behind_a_later_one(cli):
    write(*nights([1] * 3), measured(1, 5))
    write(measured(2, 4), path="late")
    cli("merge", "late")
    assert cli("check").status == 3
    refused = cli("check", "--accept", "latest")
    assert refused.status == 2 and "run4, run5" in refused.err
    cli("check", "--accept", "run4")
    assert cli("check").status == 0
