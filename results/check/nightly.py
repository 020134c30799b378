"""Judge each row of a run against the earlier nights of its series."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.special import ndtri

from agents.worker.contract import Status
from results.check import rules
from results.check.builds import Builds, Mask, Numbers, medians
from results.check.findings import RECHECKS, ROUNDS, Aspect, Finding, Metric, Onset, Reason, Verdict
from results.check.history import History
from results.check.rules import Rechecks
from results.check.time_series import (
    ALWAYS_SUSPECT,
    LatestValues,
    NoiseModel,
    compare_with_baseline,
)
from results.schema import Row
from results.statistics import Allowance, cost_of, is_rebuilt
from results.work import has_figure, is_capacity

_LEAST_RATE = 1e-100


def judge_night(
    rows: Sequence[Row],
    history: History,
    counted: Mask,
    pinned: Mask | None,
    rechecks: Rechecks,
    threshold: float,
    allowance: Allowance,
) -> list[Finding]:
    """Return one or more findings for each row, in the rows' order.

    Only `counted` nights can be in the baseline, and of those only the `pinned` ones, if given.
    Every night of the history adds to the estimate of the noise.
    """
    working = counted & (history.backend >= 0)
    reference = working if pinned is None else working & pinned
    findings: dict[int, list[Finding]] = defaultdict(list)
    for index, row in enumerate(rows):
        if finding := _judge_status(row, history, index, working[index], reference[index]):
            findings[index].append(finding)
    undecided = np.array([index not in findings for index in range(len(rows))])
    codes = {name: code for code, name in enumerate(history.backends)}
    own_backend = np.array([codes.get(row["backend"], -2) for row in rows])
    same_backend = history.backend == own_backend[:, None]
    for metric in rules.metrics(threshold):
        usable = same_backend & (undecided & [rules.applies(metric, row) for row in rows])[:, None]
        if not usable.any():
            continue
        past = np.where(usable, history.values[metric.column], np.nan)
        past = _held_to(rows, metric, past, history, counted & usable, pinned is not None)
        night = _Night(rows, metric, past, pinned, rechecks, history)
        for index, finding in _judge_metric(night, counted, allowance).items():
            findings[index].append(finding)
    for index, row in enumerate(rows):
        if index not in findings:
            findings[index].append(_without_numbers(row, history, index, reference[index]))
    for condition in rules.CONDITIONS:
        held = history.held[condition.column] & working
        for index in np.flatnonzero(undecided & (held & reference).any(axis=1)).tolist():
            if finding := rules.broken(rows[index], condition, rechecks):
                findings[index].append(_dated_after(finding, history, index, held[index]))
    return [finding for index in range(len(rows)) for finding in findings[index]]


def _judge_status(
    row: Row, history: History, index: int, working: Mask, reference: Mask
) -> Finding | None:
    """Judge whether the row still works, on the same backend. None leaves it to the numbers."""
    if rules.is_lost(row):
        return rules.absent(row, row["reason"])
    if not reference.any():
        return rules.unjudged(row, Reason.NO_HISTORY)
    backend = history.backend[index]
    usual = backend[reference.argmax()]
    if not rules.worked(row):
        finding = rules.stopped_working(row)
    elif row["backend"] != history.backends[usual]:
        finding = rules.changed_backend(row, history.backends[usual])
    else:
        return None
    return _dated_after(finding, history, index, working & (backend == usual))


def _dated_after(finding: Finding, history: History, index: int, good: Mask) -> Finding:
    after_good = int(np.flatnonzero(good)[-1]) + 1
    # Nights on which it was not measured do not date the failure.
    start = after_good + int(np.append(history.measured[index, after_good:], True).argmax())
    return _dated(finding, Onset.STEP, history, index, good, start)


def _without_numbers(row: Row, history: History, index: int, reference: Mask) -> Finding:
    """Judge a row that works, but whose latency has nothing to be compared with."""
    if row["status"] == Status.SKIPPED:
        return rules.still_builds(row)
    if not has_figure(row):
        return (
            rules.without_capacity(row)
            if is_capacity(row)
            else rules.unjudged(row, Reason.NO_MEDIAN)
        )
    if (history.values[rules.CAPACITY.column][index, reference] == 0).any():
        return rules.without_baseline_rate(row)
    was_shared = history.shared[index, reference].any()
    reason = Reason.HISTORY_SHARED if was_shared else Reason.HISTORY_WITHOUT_MEDIAN
    return rules.unjudged(row, reason)


def _held_to(
    rows: Sequence[Row],
    metric: Metric,
    past: Numbers,
    history: History,
    counted: Mask,
    pinned: bool,
) -> Numbers:
    """Return the past values that the rows can be held to.

    Sharing only slows a device, so a shared night that was far faster than the first unshared one
    counts. Without it, the slow night would become the baseline. So would the first night at a new
    power limit or load, unless the nights before it count. They do, unless they were worse.
    """
    if metric.is_speed:
        past = np.where(past > 0, past, np.nan)
    latest = np.array([row[metric.column] for row in rows], float)

    def first_of(nights: Mask) -> tuple[Mask, Numbers]:
        """Mark the nights before the first of these, or the judged one, and give its cost."""
        values = np.column_stack([np.where(nights, past, np.nan), latest])
        first = np.isfinite(values).argmax(axis=1)[:, None]
        return np.arange(past.shape[1]) < first, metric.cost(np.take_along_axis(values, first, 1))

    if history.other_terms.any() and not pinned:
        before, cost = first_of(counted & ~history.other_terms)
        level = medians(metric.cost(past), before & counted & history.other_terms)[:, None]
        is_first = before.all(axis=1, keepdims=True)
        kept = before & (is_first | (level < cost * (1 + metric.threshold)))
        past = np.where(history.other_terms & ~kept, np.nan, past)
    if not metric.is_speed:
        return past
    before, cost = first_of(counted)
    shared = np.where(history.shared_speed > 0, history.shared_speed, np.nan)
    far_faster = metric.cost(shared) * rules.SHARED_BASELINE_GAIN < cost
    return np.where(far_faster & before & counted, shared, past)


@dataclass(frozen=True)
class _Night:
    """What one metric of a run is judged from."""

    rows: Sequence[Row]
    metric: Metric
    values: Numbers
    pinned: Mask | None
    rechecks: Rechecks
    history: History

    @property
    def floor(self) -> float:
        """An error of 0 has no logarithm."""
        return self.metric.least_rise / 100 or np.finfo(float).tiny

    @cached_property
    def repeats(self) -> list[list[Row]]:
        return [rules.rechecks_of(row, self.rechecks, self.metric) for row in self.rows]

    @cached_property
    def latest(self) -> LatestValues:
        return _latest_values(self.rows, self.repeats, self.metric, self.floor, self.rechecks)


def _judge_metric(night: _Night, counted: Mask, allowance: Allowance) -> dict[int, Finding]:
    """Return findings by their row's index: for speed always, and otherwise only for a rise.

    An engine is held closely to its own nights. Against all nights, the luck of builds counts too.
    """
    rows, engine = night.rows, night.history.engine
    known = np.isfinite(night.values) & counted
    if not known.any():
        return {}
    if not night.metric.is_speed:
        return dict(_test(night, counted, None, 1))
    variance = np.array([allowance.between_builds(row).variance for row in rows])
    repeats = night.repeats
    rebuilt = np.array([rules.are_rebuilds(*pair) for pair in zip(rows, repeats, strict=True)])
    counts = np.array([row["builds"] if is_rebuilt(row) else 1 for row in rows])
    counts *= np.where(rebuilt, [*map(len, repeats)], 1)
    engines = night.history.kernels.copy()
    engines[rebuilt, -1] = engines.max() + 1  # Rebuilds share no night's luck.
    luck = -float(ndtri(night.metric.false_alarm_rate / known.any(axis=1).sum()))
    builds = Builds(variance, engines, counts, night.history.times, False, luck)
    own = (engine == 0) | (variance == 0)[:, None]
    usable = known if night.pinned is None else known & night.pinned
    others = (usable & ~own).any(axis=1)
    seen = (usable & own).sum(axis=1) >= np.where(others, rules.NIGHTS_OF_AN_ENGINE, 1)
    # New engines are few, so they are a family of their own in Bonferroni's correction.
    tests = [
        (own & (seen & ~(rebuilt & others))[:, None], None),
        ((others & seen)[:, None], builds),
        ((others & ~seen)[:, None], replace(builds, is_new=True)),
    ]
    tests = [(nights, built) for nights, built in tests if (nights & known).any()]
    found: dict[int, Finding] = {}
    for nights, built in tests:
        for index, finding in _test(night, counted & nights, built, len(tests)):
            # A few fast nights of an engine are no level to hold it to. Other builds tell more.
            if not built and others[index] and _rests_on_few_nights(finding):
                continue
            if index not in found or _gravity(finding) > _gravity(found[index]):
                found[index] = finding
    return found


def _rests_on_few_nights(finding: Finding) -> bool:
    """A doubt that would come back every night needs twice the nights of any other finding."""
    lingers = finding.verdict is Verdict.UNCLEAR and finding.since != finding.row["run_id"]
    is_small = (finding.rise or 0) < ALWAYS_SUSPECT
    return (finding.nights or 0) < rules.NIGHTS_OF_AN_ENGINE * (2 if lingers and is_small else 1)


def _gravity(finding: Finding) -> tuple[bool, bool]:
    return finding.verdict is Verdict.REGRESSION, finding.is_suspect


def _test(
    night: _Night, counted: Mask, builds: Builds | None, families: int
) -> Iterator[tuple[int, Finding]]:
    """Test the rows against the `counted` nights, with a share of the metric's false alarms."""
    rows, metric, pinned = night.rows, night.metric, night.pinned
    rechecks, history, is_speed = night.rechecks, night.history, metric.is_speed
    repeats, latest = night.repeats, night.latest
    nights = np.log(np.maximum(metric.cost(night.values), night.floor))
    on_cpu = np.array([is_speed and row["kind"] == "cpu" for row in rows])
    prior = np.maximum(np.where(on_cpu, rules.CPU_PRIOR_NOISE, metric.prior_noise), latest.error)
    device_models = np.unique([str(row["device_model"]) for row in rows], return_inverse=True)[1]
    # The latest value must lie above the baseline even with `least_rise` taken off it.
    remainder = np.maximum(1 - metric.least_rise / np.exp(latest.value), 1e-300)
    thresholds = np.log1p([rules.threshold_of(row, metric) for row in rows])
    past = np.where(counted, nights, np.nan)
    test = compare_with_baseline(
        past,
        latest,
        NoiseModel(nights, prior, device_models),
        pinned=pinned,
        outdated=history.outdated,
        threshold=np.fmax(thresholds, -np.log(remainder)),
        false_alarm_rate=metric.false_alarm_rate / families,
        builds=builds,
    )

    risen = test.regressed | test.suspect
    reported = np.isfinite(test.baseline + latest.value) & (risen | is_speed)
    verdicts = [Verdict.REGRESSION, Verdict.UNCLEAR, Verdict.FASTER, Verdict.STEADY]
    ranks = np.select([test.regressed, test.suspect, test.improved], [0, 1, 2], 3)
    for index in np.flatnonzero(reported).tolist():
        row, value = rows[index], float(metric.cost(math.exp(latest.value[index])))
        reason = Reason.IMPORTED if row["imported_from"] else None
        if metric.aspect is Aspect.CAPACITY and value < _LEAST_RATE:  # 0 has no logarithm.
            value, reason = 0.0, Reason.NO_RATE
        finding = Finding(
            row,
            verdicts[ranks[index]],
            metric.aspect,
            reason,
            metric=metric,
            other_builds=builds is not None,
            value=value,
            baseline=float(metric.cost(math.exp(test.baseline[index]))),
            noise=float(test.noise[index]),
            nights=int(test.nights[index]),
            rechecks=len(repeats[index]),
        )
        if risen[index]:
            onset = Onset.DRIFT if test.is_drift[index] else Onset.STEP
            known = np.isfinite(past[index])
            finding = _dated(finding, onset, history, index, known, test.start[index])
            if rules.is_disturbed(row, rechecks, metric):
                finding = replace(finding, verdict=Verdict.UNCLEAR, reason=Reason.SHARED_DEVICE)
        compared = np.isfinite(past[index]) & (True if pinned is None else pinned[index])
        if is_speed and history.borrowed[index, compared].any():
            # Only the nights before a rise show how units differ when nothing is wrong.
            compared[test.start[index] if risen[index] else len(compared) :] = False
            units = history.units_on(index, compared)
            finding = rules.across_units(finding, metric.threshold, units)
        yield index, finding


def _latest_values(
    rows: Sequence[Row], rechecks: list[list[Row]], metric: Metric, floor: float, every: Rechecks
) -> LatestValues:
    """Rechecks replace a suspect's first measurement, because that was picked for being high."""

    def logs_of(measured: Sequence[Row]) -> Numbers:
        values = np.array([row[metric.column] for row in measured], float)
        return np.log(np.maximum(metric.cost(values), floor))

    value, deviation = logs_of(rows), np.full(len(rows), np.nan)
    error = _standard_errors(rows) if metric.is_speed else np.zeros(len(rows))
    for index, repeats in enumerate(rechecks):
        if repeats:
            logs = logs_of(repeats)
            value[index], deviation[index] = np.median(logs), logs.std(ddof=1)
            if metric.is_speed:
                error[index] = np.median(_standard_errors(repeats)) / math.sqrt(len(logs))
    final = [len(every.get(row["measurement_id"], ())) >= ROUNDS * RECHECKS for row in rows]
    return LatestValues(value, error, np.array([*map(len, rechecks)]), deviation, np.array(final))


def _standard_errors(rows: Sequence[Row]) -> Numbers:
    return np.sqrt([cost.variance if cost else 0 for cost in map(cost_of, rows)])


def _dated(
    finding: Finding, onset: Onset, history: History, index: int, known: Mask, start: int
) -> Finding:
    """Add when the change began. `start` is a night, or one past them for the judged run."""
    runs = history.runs
    earlier = np.flatnonzero(known[:start])
    last_good = runs[earlier[-1]] if earlier.size else None
    since = runs[start] if start < len(runs) else finding.row["run_id"]
    unseen = int(history.times[start] - history.times[earlier[-1]]) - 1 if earlier.size else 0
    nights = (night for night in (*earlier[-1:], start) if night < len(runs))
    stored_as = {
        runs[n]: history.series_on(index, n) for n in nights if history.source[index, n] >= 0
    }
    return replace(
        finding, onset=onset, since=since, last_good=last_good, unseen=unseen, stored_as=stored_as
    )
