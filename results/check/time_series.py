"""Test whether the latest value of each series lies above its baseline by more than its noise.

Three steps do this for all series at once: estimate the noise, fit a change point, and test the
latest value against the nights before that point. Arrays hold logarithms, with a row for each
series, a column for each night, and NaN where there is no value.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import ndtri, stdtr, stdtrit

from results.check.builds import Builds, Counts, Mask, Numbers, median_variance, medians

# Estimating the noise.
_LEAST_NOISE = 0.001
# A difference this many times the usual one is a step or an outlier, not noise.
_OUTLIER_FACTOR = 5
# The mean of the kept differences between two Gaussian nights, in standard deviations.
_MEAN_DIFFERENCE = 1.125
_FREEDOM_OF_A_DIFFERENCE = 0.5
_FREEDOM_OF_THE_PRIOR = 2
_LEAST_PEERS, _NIGHTS_OF_A_PEER, _MOST_FREEDOM_OF_PEERS = 10, 6, 100

# Fitting a change point.
_SHORTEST_DRIFT = 5
# Steps are more common, so a drift has to explain this many more variances to be preferred.
_DRIFT_PENALTY = 4
_NIGHTS_OF_AN_IMPROVEMENT = 3
_NIGHTS_OF_AN_END = 10
_LATER_DEVIATIONS = 1.5
_MOST_LUCKY_NIGHTS = 5

# Testing the latest value.
# A series is a suspect below this p-value, which is not corrected for the number of series.
_SUSPECT_P = 0.005
# However noisy a series is, a rise of 10% is a suspect.
ALWAYS_SUSPECT = 1.1
_NEAR_THRESHOLD = 0.75
# A rise of 20% that lasts never becomes the baseline, however few the nights before it.
_ALWAYS_LASTING = np.log(1.2)
# One measurement is taken to have the tails of Student's t with this many degrees of freedom.
_TAILS = 3
# This share of the false alarms goes to changes of several nights, and the rest to single nights.
_LASTING_SHARE = 0.2
# A lucky build in the baseline would raise the same false alarm night after night.
_MOST_ALPHA_OF_BUILDS = 0.002
# Three standard Gaussian rechecks have this median standard deviation.
_MEDIAN_RECHECK_DEVIATION = 0.833
_LEAST_RECHECKED_SERIES, _MOST_VARIANCE_WITHIN_A_NIGHT = 3, 0.7


@dataclass(frozen=True)
class Noise:
    """Each series' standard deviation from night to night, and its degrees of freedom."""

    scale: Numbers
    freedom: Numbers


@dataclass(frozen=True)
class NoiseModel:
    """The data from which the noise of each series is estimated."""

    nights: Numbers
    prior: Numbers  # The noise to assume of a series that has few nights and few peers.
    groups: Counts  # Series with the same number here are peers.

    def estimate(self, step: Counts | None = None) -> Noise:
        """Estimate each series' own noise, and shrink it towards its peers' or the prior.

        The jump to the night given in `step` is not counted as noise.
        """
        own, count = self._own_log_noise(step)
        freedom = count * _FREEDOM_OF_A_DIFFERENCE
        variance = 1 / (2 * np.maximum(freedom, _FREEDOM_OF_A_DIFFERENCE))  # That of `own`.
        prior, weight = np.log(self.prior), np.full(len(own), float(_FREEDOM_OF_THE_PRIOR))
        least = own.copy()
        for group in np.unique(self.groups):
            members = self.groups == group
            peers = members & (count >= _NIGHTS_OF_A_PEER - 1)
            if peers.sum() < _LEAST_PEERS:
                continue
            # Peers weigh more the less they differ, beyond what chance alone would make them.
            spread = max(own[peers].var(ddof=1) - variance[peers].mean(), 1e-9)
            prior[members] = own[peers].mean()
            weight[members] = min(1 / (2 * spread), _MOST_FREEDOM_OF_PEERS, freedom[peers].sum())
            # A series that is plainly noisier than its peers keeps its own noise.
            error = np.sqrt(variance)
            least -= 1.5 * error * (members & (own < prior + 3 * error))
        bounded = np.maximum(own, prior - np.log(10))  # Two nights can agree closely by chance.
        blend = (weight * prior + freedom * bounded) / (weight + freedom)
        return Noise(np.exp(np.maximum(blend, least)), weight + freedom)

    def _own_log_noise(self, step: Counts | None) -> tuple[Numbers, Counts]:
        """Return the logarithm of each series' noise, and the number of differences behind it.

        Differences between successive nights are used, since a step or a drift inflates few.
        """
        nights, position = self.nights, np.arange(self.nights.shape[1])
        gaps_last = np.argsort(np.isnan(nights), axis=1, stable=True)
        differences = np.abs(np.diff(np.take_along_axis(nights, gaps_last, axis=1), axis=1))
        if step is not None:
            before = (np.isfinite(nights) & (position < step[:, None])).sum(axis=1)
            differences[position[1:] == before[:, None]] = np.nan
        # With few differences, the prior has to say what is usual.
        usual = medians(np.column_stack([differences, self.prior, self.prior]))
        kept = differences <= _OUTLIER_FACTOR * usual[:, None]
        count = kept.sum(axis=1)
        mean = np.where(kept, differences, 0).sum(axis=1) / np.maximum(count, 1)
        return np.log(np.maximum(mean / _MEAN_DIFFERENCE, _LEAST_NOISE)), count


@dataclass(frozen=True)
class ChangePoints:
    """For each series, the night on which a rise begins, and the nights at its two levels."""

    start: Counts
    is_drift: Mask
    before: Mask
    after: Mask


def _fit_rise(nights: Numbers, noise: Numbers) -> ChangePoints:
    """Fit the best step or ramp to each series by least squares, whether significant or not."""
    width, known = nights.shape[1], np.isfinite(nights)
    elapsed = np.arange(width) - np.arange(width)[:, None] + 1.0
    ramps = np.maximum(elapsed[: max(width - _SHORTEST_DRIFT + 1, 0)], 0)
    shapes = np.vstack([elapsed > 0, ramps / ramps[:, -1:]])

    weights = known.astype(float)
    count = np.maximum(weights.sum(axis=1, keepdims=True), 1)
    smooth = np.where(known, _without_spikes(nights), 0)
    centred = (smooth - smooth.sum(axis=1, keepdims=True) / count) * weights
    squares = weights @ (shapes**2).T - (weights @ shapes.T) ** 2 / count
    gain = np.maximum(centred @ shapes.T, 0) ** 2 / np.maximum(squares, 1e-6)
    gain[:, width:] -= _DRIFT_PENALTY * noise[:, None] ** 2
    gain[squares < 1e-6] = -np.inf
    best = gain.argmax(axis=1)
    before, after = known & (shapes <= 0.2)[best], known & (shapes >= 0.8)[best]
    return ChangePoints((known & (shapes > 0)[best]).argmax(axis=1), best >= width, before, after)


def _without_spikes(nights: Numbers) -> Numbers:
    """Apply a running median of three. A night that lacks a neighbour stays as it is."""
    earlier, own, later = nights[:, :-2], nights[:, 1:-1], nights[:, 2:]
    middle = np.clip(own, np.minimum(earlier, later), np.maximum(earlier, later))
    smooth = nights.copy()
    smooth[:, 1:-1] = np.where(np.isnan(middle), own, middle)
    return smooth


def _start_of_step(nights: Numbers, halfway: Numbers) -> Counts:
    """Find the night from which a series is mostly above `halfway`, and never twice below it."""
    high, low = nights > halfway[:, None], nights <= halfway[:, None]
    position = np.arange(nights.shape[1])
    settled = np.where(low[:, :-1] & ~high[:, 1:], position[1:], 0).max(axis=1, initial=0)
    lead = np.cumsum((high.astype(int) - low)[:, ::-1], axis=1)
    return position[-1] - np.where(position[::-1] >= settled[:, None], lead, -1).argmax(axis=1)


def _level(
    nights: Numbers, among: Mask, noise: Noise, builds: Builds | None
) -> tuple[Numbers, Numbers]:
    """Return the level of these nights, and its variance."""
    if builds:
        return builds.level(nights, among, noise.scale)
    return medians(nights, among), median_variance(among.sum(axis=1)) * noise.scale**2


def _drifted(
    nights: Numbers, first: Mask, noise: Noise, builds: Builds, alpha: float
) -> tuple[Mask, Numbers]:
    """Find the slow rises that the luck of builds hides from a change point, and their sizes."""
    size, score = builds.trend(nights, noise.scale)
    long_enough = np.isfinite(nights).sum(axis=1) >= 3 * _NIGHTS_OF_AN_END
    last = np.isfinite(nights) & (
        np.isfinite(nights)[:, ::-1].cumsum(axis=1)[:, ::-1] <= _NIGHTS_OF_AN_END
    )
    # A regression that was mended tilts the line too, but has not stayed.
    stayed = medians(nights, last) - medians(nights, first)
    found = long_enough & (score > -ndtri(alpha)) & (stayed > size / 2)
    # So does a lucky first build. Where there are enough later nights, they must rise too.
    later = np.where(builds.of_first(nights), np.nan, nights)
    rows = np.flatnonzero(found & (np.isfinite(later).sum(axis=1) >= 3 * _NIGHTS_OF_AN_END))
    if rows.size:
        found[rows] = builds.of(rows).trend(later[rows], noise.scale[rows])[1] > _LATER_DEVIATIONS
    return found, np.minimum(size, stayed)


def _is_first_luck(
    nights: Numbers, rise: ChangePoints, size: Numbers, noise: Noise, builds: Builds
) -> Mask:
    """Find the rises that are only the end of a lucky first build, as some series will have one.

    Its luck is drawn once and is there on every night, so all series count in the correction.
    """
    others = (rise.before & ~builds.of_first(nights)).sum(axis=1)
    _, variance = builds.level(nights, rise.before & builds.of_first(nights), noise.scale)
    known = ~rise.is_drift & (rise.after.sum(axis=1) >= _NIGHTS_OF_AN_END)
    mostly_first = 4 * others <= rise.before.sum(axis=1)
    return known & mostly_first & (size < builds.first_luck * np.sqrt(variance))


def _is_fast_start(
    nights: Numbers, rise: ChangePoints, size: Numbers, noise: Noise, alpha: float
) -> Mask:
    """Find the rises that are only the end of a few nights that were fast by chance.

    Nothing measures those nights again, so their outliers would raise a doubt on every later one.
    """
    low, variance = _level(nights, rise.before, noise, None)
    count, fast = rise.before.sum(axis=1), nights < (low + size / 2)[:, None]
    first_was_fast = fast[np.arange(len(nights)), np.isfinite(nights).argmax(axis=1)]
    dipped = ~first_was_fast & ((fast & rise.before).sum(axis=1) < _NIGHTS_OF_AN_IMPROVEMENT)
    by_chance = _p_value(size / np.sqrt(variance), _median_tails(count), noise) > alpha
    known = rise.after.sum(axis=1) >= _NIGHTS_OF_AN_END
    return ~rise.is_drift & (count <= _MOST_LUCKY_NIGHTS) & (dipped | known & by_chance)


def _size_and_p_value(
    nights: Numbers, rise: ChangePoints, noise: Noise, builds: Builds | None
) -> tuple[Numbers, Numbers]:
    """Measure each fitted rise. Its p-value allows for every night having been tried as a start."""
    high, high_variance = _level(nights, rise.after, noise, builds)
    low, low_variance = _level(nights, rise.before, noise, builds)
    size, error = high - low, np.sqrt(high_variance + low_variance)
    before, after = rise.before.sum(axis=1), rise.after.sum(axis=1)
    p_value = _p_value(size / error, _median_tails(np.minimum(before, after)), noise)
    # Early starts are corrected less, or a baseline of one night would fade as the history grows.
    return size, p_value * np.minimum(np.isfinite(nights).sum(axis=1) - 1, 4 * before)


def _since_improvements(
    history: Numbers, noise: Noise, threshold: Numbers, builds: Builds | None
) -> Numbers:
    """Drop the nights before a series became faster for good, so that losing the gain shows."""
    history = history.copy()
    rows = np.flatnonzero(np.isfinite(history).sum(axis=1) > _NIGHTS_OF_AN_IMPROVEMENT)
    while rows.size:
        own, nights = Noise(noise.scale[rows], noise.freedom[rows]), history[rows]
        fall = _fit_rise(-nights, own.scale)
        size, p_value = _size_and_p_value(-nights, fall, own, builds and builds.of(rows))
        # Coming part of the way back from a regression is no improvement.
        first = medians(nights, fall.before & (np.isfinite(nights).cumsum(axis=1) <= 5))
        gain = np.minimum(size, first - medians(nights, fall.after))
        long_enough = fall.after.sum(axis=1) >= _NIGHTS_OF_AN_IMPROVEMENT
        found = (gain > threshold[rows]) & (p_value < _SUSPECT_P) & long_enough
        rows = rows[found]
        history[rows] = np.where(fall.after, nights, np.nan)[found]
    return history


@dataclass(frozen=True)
class LatestValues:
    """The value to judge of each series: its measurement, or the median of its rechecks."""

    value: Numbers
    error: Numbers  # The standard error, or 0 if it is unknown.
    rechecks: Counts
    recheck_deviation: Numbers  # NaN if the series was not measured again.
    is_final: Mask  # It has had all the rechecks that it can get.


@dataclass(frozen=True)
class BaselineTest:
    """How the latest value of each series compares with its baseline."""

    baseline: Numbers
    nights: Counts  # The number of nights behind the baseline.
    noise: Numbers
    regressed: Mask
    suspect: Mask  # It is above the threshold, but noise could explain that.
    improved: Mask
    start: Counts  # The night on which the rise began. The latest comes one past the history.
    is_drift: Mask


def compare_with_baseline(
    history: Numbers,
    latest: LatestValues,
    noise_model: NoiseModel,
    *,
    pinned: Mask | None,
    outdated: Mask,
    threshold: Numbers,
    false_alarm_rate: float,
    builds: Builds | None = None,
) -> BaselineTest:
    """Test each series' latest value against the median of its nights before any lasting rise.

    If `pinned` is given, only those nights are the baseline. `outdated` nights ran another model
    or backend version than the latest. `false_alarm_rate` is the chance that any series is found
    to regress when none has changed.
    """
    noise = noise_model.estimate()
    if pinned is None:
        history = _since_improvements(history, noise, threshold, builds)
    nights = np.column_stack([history, latest.value])
    rise = _fit_rise(nights, noise.scale)
    in_baseline = _with_latest(np.isfinite(history))
    if pinned is not None:
        in_baseline &= _with_latest(pinned)
        rise = replace(rise, before=in_baseline, after=rise.after & ~in_baseline)
    tested = (in_baseline.any(axis=1) & np.isfinite(latest.value)).sum()
    alpha = false_alarm_rate / max(tested, 1)  # Bonferroni's correction.
    alpha = min(alpha, _MOST_ALPHA_OF_BUILDS) if builds else alpha

    # The nights of a lasting rise must not become the baseline, nor its step the noise.
    size, rise_p = _size_and_p_value(nights, rise, noise, builds)
    repeated = (size > threshold) & (rise.after.sum(axis=1) > 1)
    without_step = noise_model.estimate(rise.start)
    luck = builds.variance if builds else np.zeros(len(nights))
    with_luck = Noise(np.sqrt(without_step.scale**2 + luck), without_step.freedom)
    proven = repeated & _one_night_sufficed(size, rise, with_luck, alpha, outdated)
    lasting = proven | repeated & ((rise_p < _SUSPECT_P) | (size > _ALWAYS_LASTING))
    if pinned is None:
        lucky = _is_fast_start(nights, rise, size, noise, alpha)
        if builds:
            lucky |= _is_first_luck(nights, rise, size, noise, builds)
        lasting &= (size > np.log(ALWAYS_SUSPECT)) | ~lucky
    noise = Noise(
        np.where(proven, without_step.scale, noise.scale),
        np.where(proven, without_step.freedom, noise.freedom),
    )
    in_baseline = np.where(lasting[:, None], rise.before, in_baseline)
    creeping = np.zeros(len(nights), bool)
    if builds and pinned is None:
        first = np.isfinite(nights) & (np.isfinite(nights).cumsum(axis=1) <= _NIGHTS_OF_AN_END)
        creeping, crept = _drifted(nights, first, noise, builds, alpha * _LASTING_SHARE)
        creeping &= (crept > threshold) & ~(lasting & (rise_p < alpha * _LASTING_SHARE))
        in_baseline = np.where(creeping[:, None], first, in_baseline)
    baseline, baseline_variance = _level(nights, in_baseline, noise, builds)

    excess, count = latest.value - baseline, in_baseline.sum(axis=1)
    variance = _variance_of_latest(latest, noise, builds) + baseline_variance
    rechecked = latest.rechecks > 0
    # Rechecks remove the latest night's outliers. The baseline's remain, for its part of the sum.
    tails = np.where(rechecked, _median_tails(count) * variance / baseline_variance / 2, _TAILS)
    tails = np.nan_to_num(tails)
    score = excess / np.sqrt(variance)
    # Where builds make most of the variance, the doubt about the noise matters less.
    diluted = np.fmax(variance / noise.scale**2, 1) ** 2 if builds else 1
    sure = Noise(noise.scale, noise.freedom * diluted)
    tails = np.maximum(tails, _TAILS) * np.where(rechecked, diluted, 1)
    latest_p = _p_value(np.abs(score), tails, sure)
    significant = latest_p < alpha * (1 - _LASTING_SHARE)
    above, continues = excess > threshold, lasting & (excess > size / 2)
    regressed = above & (significant | creeping | continues & (rise_p < alpha * _LASTING_SHARE))
    spread = np.sqrt(variance if builds else noise.scale**2 + baseline_variance)
    # One build tells too little to clear a new engine that is near the threshold.
    is_new = bool(builds and builds.is_new)
    near = is_new & ~rechecked & (excess > _NEAR_THRESHOLD * threshold)
    unusual = (excess > -ndtri(_SUSPECT_P) * spread) | continues | is_new
    # A doubt that outlasts all rechecks fails the night, so it must be as rare as a false alarm.
    unusual = np.where(latest.is_final, score > -ndtri(alpha), unusual)
    unusual |= excess > np.log(ALWAYS_SUSPECT)

    # Date the slowdown by the fitted rise only if the two are of about the same size.
    fits = (size > excess / 2) & (excess > size / 2)
    step = _start_of_step(nights, baseline + np.where(fits, np.minimum(size, excess), excess) / 2)
    drifts = fits & rise.is_drift
    start = np.where(drifts, rise.start, step)
    after_baseline = in_baseline.shape[1] - in_baseline[:, ::-1].argmax(axis=1)
    return BaselineTest(
        baseline=baseline,
        nights=count,
        noise=noise.scale,
        regressed=regressed,
        suspect=(above | near) & unusual & ~regressed,
        improved=significant & (excess < -threshold),
        start=np.where(creeping, after_baseline, start),
        is_drift=drifts | creeping,
    )


def _with_latest(nights: Mask) -> Mask:
    """Add a column of False for the latest night."""
    return np.pad(nights, ((0, 0), (0, 1)))


def _one_night_sufficed(
    size: Numbers, rise: ChangePoints, noise: Noise, alpha: float, outdated: Mask
) -> Mask:
    """Return whether one night proved each rise: by its size, or with a new model or version.

    After few good nights, further slow ones add too little evidence to stay out of the baseline.
    """
    score = size / (noise.scale * np.sqrt(1 + median_variance(rise.before.sum(axis=1))))
    significant = _p_value(score, np.full(len(size), _TAILS), noise) < alpha * (1 - _LASTING_SHARE)
    last_good = rise.before.shape[1] - 1 - rise.before[:, ::-1].argmax(axis=1)
    new_version = _with_latest(outdated)[np.arange(len(size)), last_good]
    return significant | new_version & (size > -ndtri(_SUSPECT_P) * noise.scale)


def _variance_of_latest(latest: LatestValues, noise: Noise, builds: Builds | None) -> Numbers:
    """Rechecks average out the noise in which they differ, but not the night's own."""
    rechecked, share = latest.rechecks > 0, 0.0
    if builds:  # Their rechecks differ by their builds too.
        share = _MOST_VARIANCE_WITHIN_A_NIGHT / 2
    elif rechecked.sum() >= _LEAST_RECHECKED_SERIES:
        within = np.median((latest.recheck_deviation / noise.scale)[rechecked])
        share = min(float(within / _MEDIAN_RECHECK_DEVIATION) ** 2, _MOST_VARIANCE_WITHIN_A_NIGHT)
    variance = noise.scale**2 * (1 - share * (1 - median_variance(latest.rechecks)))
    variance = np.maximum(variance, latest.error**2)
    return variance + (builds.variance * median_variance(builds.latest) if builds else 0)


def _median_tails(count: Counts) -> Numbers:
    """Return a median's degrees of freedom: it is far off only if half of its values are."""
    return _TAILS * np.ceil(np.maximum(count, 1) / 2)


def _p_value(score: Numbers, tails: Numbers, noise: Noise) -> Numbers:
    """Return the upper tail of a t distribution scaled to the standard Gaussian's quartiles."""
    freedom = np.floor(np.clip(noise.freedom, _TAILS, tails))
    distinct, index = np.unique(freedom, return_inverse=True)
    return stdtr(freedom, -score * stdtrit(distinct, 0.75)[index] / ndtri(0.75))
