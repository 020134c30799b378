import numpy as np
import pytest
from scipy import stats

from results.statistics import estimate, estimate_from_row, latency_columns, latency_of


def test_the_interval_comes_from_the_passes_and_not_from_their_length():
    short, long = (latency_columns([[m] * count for m in (1.0, 1.1, 1.3)], 4) for count in (1, 999))
    logs = np.log([1.0, 1.1, 1.3])
    expected = np.exp(stats.t.interval(0.95, 2, logs.mean(), stats.sem(logs)))
    for columns in (short, long):
        assert [columns["median_low_ms"], columns["median_high_ms"]] == pytest.approx(expected)
    assert long["samples_per_s"] == pytest.approx(4000 / long["median_ms"])
    assert (short["p99_ms"], long["p99_ms"]) == (None, 1.3)


def test_a_ratio_of_stored_rows_has_welchs_interval():
    first, second = [2.0, 2.1, 2.3], [1.0, 1.01, 1.05, 0.98, 1.0]
    stored = [
        estimate_from_row(e.value, e.interval()[1], e.freedom + 1)
        for e in map(estimate, (first, second))
    ]
    welch = stats.ttest_ind(np.log(first), np.log(second), equal_var=False).confidence_interval()
    assert stored[0].over(stored[1]).interval() == pytest.approx(np.exp(welch))


@pytest.mark.parametrize(("builds", "passes"), [(3, 12), (1, 3), (None, 3)])
def test_several_builds_are_the_evidence_in_place_of_the_passes(builds, passes):
    made = estimate([2.0, 2.1, 2.3])
    row = {"median_ms": made.value, "median_high_ms": made.interval()[1]}
    found = latency_of(row | {"builds": builds, "passes": passes})
    assert (found.variance, found.freedom) == (pytest.approx(made.variance), 2)


@pytest.mark.parametrize("medians", [[2.0, 2.0, 2.0], [2.0, 2.0001, 1.9999, 2.0, 2.0]])
def test_passes_that_agree_closely_leave_room_for_the_drift_that_they_share(medians):
    columns = latency_columns([[m] for m in medians], 1)
    ends = [columns["median_low_ms"], columns["median_high_ms"]]
    assert ends == pytest.approx([2 / 1.0025, 2 * 1.0025])
    assert latency_of(columns | {"builds": 1}).interval() == pytest.approx(ends)


def test_one_pass_has_no_interval():
    assert latency_columns([[2.0, 2.1]], 1)["median_high_ms"] is None
