import numpy as np
import pytest

from results.check.builds import medians
from results.check.time_series import LatestValues, NoiseModel, compare_with_baseline


def noise_model(history):
    return NoiseModel(history, np.full(len(history), 0.01), np.zeros(len(history), int))


def judge(nights, rechecks=None):
    count, history = len(nights), nights[:, :-1]
    zeros = np.zeros(count, int)
    latest = LatestValues(nights[:, -1], zeros, zeros, np.full(count, np.nan), zeros > 0)
    if rechecks is not None:
        deviation = rechecks.std(axis=1, ddof=1)
        latest = LatestValues(np.median(rechecks, axis=1), zeros, zeros + 3, deviation, zeros > 0)
    return compare_with_baseline(
        history,
        latest,
        noise_model(history),
        pinned=None,
        outdated=np.zeros(history.shape, bool),
        threshold=np.full(count, 0.02),
        false_alarm_rate=0.04,
    )


def quiet(series, nights, noise=0.003):
    return np.random.default_rng(0).normal(0, noise, (series, nights))


@pytest.mark.filterwarnings("ignore:All-NaN")
def test_medians_pass_over_gaps():
    values = quiet(200, 4)
    values[values > 0.001] = np.nan
    np.testing.assert_allclose(medians(values), np.nanmedian(values, axis=1))


def test_a_noisy_series_among_quiet_ones_keeps_its_noise():
    nights = quiet(100, 30)
    nights[0] *= 20
    scale = noise_model(nights).estimate().scale
    assert scale[0] > 0.035
    assert np.median(scale) == pytest.approx(0.003, rel=0.15)


def test_steps_outliers_and_gaps_do_not_inflate_the_noise():
    nights = quiet(1, 40)
    nights[0, 20:] += 0.5
    nights[0, 7], nights[0, 12] = 2, np.nan
    assert noise_model(nights).estimate().scale[0] < 0.005


def test_one_measurement_has_to_be_further_off_among_more_series():
    nights = quiet(500, 31, 0.01)
    nights[0, -1] = 0.08
    assert judge(nights[:1]).regressed[0]
    many = judge(nights)
    assert many.suspect[0] and not many.regressed.any()


def test_rechecks_catch_small_slowdowns_and_raise_few_false_alarms():
    random, caught, alarms = np.random.default_rng(0), [], []
    for _ in range(40):
        days = random.normal(0, 0.005, (500, 31))
        days[:5, -1] += np.log(1.05)
        nights = days + 0.005 * random.standard_t(3, days.shape)
        found = judge(nights, days[:, -1:] + 0.005 * random.standard_t(3, (500, 3))).regressed
        caught += list(found[:5])
        alarms.append(found[5:].any())
    assert np.mean(caught) >= 0.95 and np.mean(alarms) <= 0.05


def test_a_small_step_is_proved_by_the_nights_that_follow():
    nights = quiet(500, 40, 0.01)
    nights[0, 30:] += 0.05
    found = judge(nights)
    assert list(np.flatnonzero(found.regressed)) == [0]
    assert (found.start[0], found.is_drift[0]) == (30, False)


def test_a_drift_is_found_and_dated():
    nights = quiet(50, 40)
    nights[0, 20:] += 0.004 * np.arange(1, 21)
    found = judge(nights)
    assert found.regressed[0] and found.is_drift[0] and abs(found.start[0] - 20) <= 2


@pytest.mark.parametrize(
    ("levels", "start"),
    [
        ([1] + [1.2] * 30, 1),  # It never becomes the normal.
        ([1] * 10 + [1.5] * 20 + [1], None),  # It was mended.
        ([1] * 10 + [1.5] * 20 + [1.2] * 6, 10),  # It was half mended.
        ([1.2] * 20 + [1] * 6 + [1.2], 26),  # A gain was lost.
        ([1] * 20 + [1.2] * 5 + [1] * 4 + [1.2] * 2, 29),  # It came back.
        ([1] * 10 + [np.nan] * 2 + [1.2] * 3, 12),  # The device was away.
        ([1] * 10 + [0.5] + [1] * 5, None),
        ([1] * 10 + [1.015] * 10, None),
    ],
)
def test_histories(levels, start):
    found = judge(np.log(levels) + quiet(1, len(levels)))
    assert (found.start[0] if found.regressed[0] else None) == start


@pytest.mark.parametrize(
    ("first", "later", "series", "is_baseline"),
    [
        ([0, -0.05, -0.05], 5, 500, False),  # A gain needs three nights.
        ([0, -0.05, -0.05, -0.05], 5, 500, True),
        ([-0.08], 5, 500, True),
        ([-0.08], 20, 500, False),  # Some first night of so many series is that fast.
        ([-0.08], 20, 12, True),
        ([-0.15], 20, 500, True),
        ([-0.05] * 6, 20, 500, True),
    ],
)
def test_a_few_fast_first_nights_are_a_baseline_unless_chance_explains_them(
    first, later, series, is_baseline
):
    nights = quiet(series, len(first) + later, 0.007)
    nights[0] = first + [0.004 * (-1) ** night for night in range(later)]
    assert judge(nights).baseline[0] == pytest.approx(first[-1] * is_baseline, abs=0.005)
