"""The rules of the gate: what is watched, how much of a rise counts, and what fails a check.

Two modules apply them: `nightly` against a series' history, and `pairs` between two selections.
The statistical test against the history is in `time_series`, with its own constants.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow.compute as pc

from agents.worker.contract import Fault, Status
from results.check.causes import row_changes
from results.check.findings import (
    CASE_COLUMNS,
    RECHECKS,
    Aspect,
    Cause,
    CheckOutcome,
    Finding,
    Metric,
    Reason,
    Verdict,
)
from results.procure.paced import LOAD
from results.rows import DISTURBANCE, is_shared
from results.schema import Row
from results.select import NESTED_COLUMNS
from results.statistics import CAPACITY_WITH_INTERVAL, Allowance
from results.work import SEARCH_COLUMNS, is_capacity, work_of

DEFAULT_THRESHOLD = 0.02
# A series is judged against so many of its latest runs, and of its first since it was accepted.
HISTORY_NIGHTS, FIRST_NIGHTS = 60, 10
# One in so many of the runs before the latest is read too, to show a drift and more builds.
SAMPLED_EVERY = 4
# With so many nights, an engine is held to its own level, as well as to that of all builds.
NIGHTS_OF_AN_ENGINE = 3
# A slowdown by this factor fails even if it is unclear. One of 25% may measure a little less.
ALWAYS_FAILS = 1.2
# A shared night is a baseline if the first undisturbed one took this many times as long.
SHARED_BASELINE_GAIN = 1.24
# A slowdown by this factor needs little proof, if it came with a change in `VERSION_COLUMNS`.
LARGE_SLOWDOWN = 1.5
LARGE_SLOWDOWN_DEVIATIONS = 2.6
VERSION_COLUMNS = ("model_hash", "backend_version")
# A CPU shares its host with everything else, so its latency starts with a wider prior.
CPU_PRIOR_NOISE = 0.1
# No slow spell of a virtual CPU is this slow. One preemption, though, multiplies its p99.
LONGEST_CPU_SPELL, CPU_TAIL_THRESHOLD = 3, 4.0
# Two like units may differ by this much, unless the history has enough units to show how they do.
UNIT_SPREAD, ENOUGH_UNITS = 0.05, 5
# These change without anybody's doing, as when a search chooses a smaller batch on a slow night.
_INCIDENTAL = (Cause.DEVICE, Cause.UNIT, Cause.MACHINE, Cause.BATCH_LIMIT)

# The rows that measured a measurement again, by the measurement's id.
Rechecks = Mapping[str, list[Row]]


LATENCY = Metric(Aspect.LATENCY, "median_ms", DEFAULT_THRESHOLD, 0, 0.01, false_alarm_rate=0.035)
CAPACITY = Metric(
    Aspect.CAPACITY, "capacity_per_s", DEFAULT_THRESHOLD, false_alarm_rate=0.01, more_is_better=True
)
# To watch another column, add a line.
METRICS = (
    LATENCY,
    CAPACITY,
    Metric(Aspect.MEMORY, "memory_mb", 0.1, 32),
    Metric(Aspect.ACCURACY, "rel_error", 1.0, 1e-4, 0.05, raised_by_sharing=False),
    Metric(Aspect.P99, "p99_ms", 1.0, 0.02, 0.05, follows_latency=True),
    Metric(Aspect.COPIES, "h2d_ms", 1.0, 0.02, 0.05),
    Metric(Aspect.COPIES, "d2h_ms", 1.0, 0.02, 0.05),
    Metric(Aspect.PACED, "paced_p99_ms", 1.0, 0.02, 0.05, follows_latency=True),
    Metric(Aspect.PACED, "paced_samples_per_s", 0.25, follows_latency=True, more_is_better=True),
)


@dataclass(frozen=True)
class Condition:
    """A column that the gate watches, whose value must not turn from `good` to `bad`."""

    aspect: Aspect
    column: str
    good: object
    bad: object
    reason: Reason
    broken_by_sharing: bool = False


CONDITIONS = (
    Condition(Aspect.ACCURACY, "accuracy", "passed", "not comparable", Reason.NOT_COMPARABLE),
    Condition(Aspect.PACED, "paced_kept_up", True, False, Reason.FELL_BEHIND, True),
)

# These are all the columns that a check reads of the rows that it judges.
JUDGED_COLUMNS = list(
    dict.fromkeys(
        [
            *CASE_COLUMNS,
            "input_values",
            *(cause.column for cause in Cause),
            *(watched.column for watched in (*METRICS, *CONDITIONS)),
            *Allowance.COLUMNS,
            *("measurement_id", "attempt", "campaign", "settings_hash", "imported_from", "kind"),
            *("status", "reason", "fault", "median_high_ms", "passes", "engine_bytes", "batch"),
            *("builds", "throttle_reasons", *NESTED_COLUMNS, *DISTURBANCE),
            *(*SEARCH_COLUMNS, *CAPACITY_WITH_INTERVAL, *LOAD),
        ]
    )
)


def metrics(threshold: float) -> list[Metric]:
    """Return the watched metrics, latency first. `--threshold` applies to it and to capacity."""
    return [
        replace(metric, threshold=threshold) if metric.is_speed else metric for metric in METRICS
    ]


def speed_metric(row: Row) -> Metric:
    return CAPACITY if is_capacity(row) else LATENCY


def applies(metric: Metric, row: Row) -> bool:
    """A capacity row's times and memory are of a batch that another search may not choose."""
    return metric.aspect is Aspect.ACCURACY or is_capacity(row) == (
        metric.aspect is Aspect.CAPACITY
    )


def bears_on(watched: Metric | Condition, earlier: Row, row: Row) -> Any:
    """Tell whether a row is held to an earlier one's value. Their columns may be arrays.

    A paced load is held to one that was no lighter, and its served rate to the same load alone.
    """
    if watched.aspect is not Aspect.PACED:
        return True
    found = earlier["paced_arrivals"] == row["paced_arrivals"]
    for column in ("paced_sources", "paced_fps"):
        more = np.nan_to_num(np.array(earlier[column], float) - np.array(row[column], float))
        found = found & (more == 0 if watched.column == "paced_samples_per_s" else more >= 0)
    return found


def without_baseline_rate(row: Row) -> Finding:
    """Judge a capacity row whose baseline held no rate, so that nothing can be worse."""
    rate = row[CAPACITY.column]
    verdict, reason = (
        (Verdict.FASTER, Reason.HAD_NO_RATE) if rate else (Verdict.STEADY, Reason.NO_RATE)
    )
    return Finding(row, verdict, Aspect.CAPACITY, reason, metric=CAPACITY, value=rate, baseline=0.0)


def threshold_of(row: Row, metric: Metric) -> float:
    is_tail = metric.follows_latency and not metric.more_is_better
    return CPU_TAIL_THRESHOLD if is_tail and row["kind"] == "cpu" else metric.threshold


def failing_rise(row: Row, metric: Metric) -> float:
    """Return the factor from which a rise fails the check, whatever else could explain it."""
    return ALWAYS_FAILS if metric.is_speed else 2 * (1 + threshold_of(row, metric))


def is_lost(row: Row) -> bool:
    """Return whether the device was away, or the run has not got to the row: no evidence."""
    return row["fault"] == Fault.LOST or row["status"] == Status.PENDING


def worked(row: Row) -> bool:
    """Return whether the row is ok, or was built in a campaign that builds without timing."""
    built = row["status"] == Status.SKIPPED and row["engine_bytes"] is not None and not row["fault"]
    return row["status"] == Status.OK or built


# This is `worked` for a whole Arrow table.
WORKED = (pc.field("status") == Status.OK) | (
    (pc.field("status") == Status.SKIPPED)
    & pc.field("engine_bytes").is_valid()
    & pc.field("fault").is_null()
)


def absent(row: Row, error: str | None) -> Finding:
    return Finding(row, Verdict.ABSENT, Aspect.STATUS, Reason.LOST, error=error)


def without_capacity(row: Row) -> Finding:
    return Finding(row, Verdict.ABSENT, Aspect.CAPACITY, Reason.NO_CAPACITY)


def stopped_working(row: Row) -> Finding:
    aspect = Aspect.ACCURACY if row["status"] == Status.INACCURATE else Aspect.STATUS
    return Finding(row, Verdict.REGRESSION, aspect, Reason.STOPPED_WORKING, error=row["reason"])


def changed_backend(row: Row, earlier: str | None) -> Finding:
    return Finding(row, Verdict.REGRESSION, Aspect.BACKEND, Reason.BACKEND_CHANGED, earlier)


def broken(row: Row, condition: Condition, rechecks: Rechecks) -> Finding | None:
    """Report a condition that held in the baseline, if it fails in the row or in its rechecks."""
    if row[condition.column] != condition.bad:
        return None
    repeats = rechecks_of(row, rechecks, condition) if condition.broken_by_sharing else []
    if 2 * sum(repeat[condition.column] == condition.good for repeat in repeats) > len(repeats):
        return None
    shared = condition.broken_by_sharing and any(map(is_shared, repeats or [row]))
    verdict = Verdict.UNCLEAR if shared else Verdict.REGRESSION
    return Finding(row, verdict, condition.aspect, condition.reason, rechecks=len(repeats))


def still_builds(row: Row) -> Finding:
    return Finding(row, Verdict.STEADY, Aspect.STATUS, Reason.STILL_BUILDS)


def unjudged(row: Row, reason: Reason, detail: str | None = None) -> Finding:
    """Leave a row unjudged. If the row itself failed, that is the reason given."""
    if worked(row):
        return Finding(row, Verdict.UNJUDGED, Aspect.STATUS, reason, detail)
    return Finding(row, Verdict.UNJUDGED, Aspect.STATUS, Reason.NEVER_WORKED, error=row["reason"])


def rechecks_of(row: Row, rechecks: Rechecks, metric: Metric | Condition) -> list[Row]:
    """Return the row's full sets of rechecks. An incomplete set counts as none.

    Earlier sets count beside the last only if they were as undisturbed, and as newly built.
    """
    if not (repeats := rechecks.get(row["measurement_id"])):
        return []
    usable = [repeat for repeat in repeats if repeat[metric.column] is not None]
    starts = range(len(usable) - RECHECKS, -1, -RECHECKS)
    sets = [usable[start : start + RECHECKS] for start in starts]
    kinds = [(any(map(is_shared, one)), are_rebuilds(row, one)) for one in sets]
    return [r for one, kind in zip(sets, kinds, strict=True) if kind == kinds[0] for r in one]


def are_rebuilds(row: Row, repeats: list[Row]) -> bool:
    """Return whether rechecks ran other engines than the row did."""
    return any(repeat["engine_hash"] not in (None, row["engine_hash"]) for repeat in repeats)


def is_disturbed(row: Row, rechecks: Rechecks, metric: Metric) -> bool:
    """Return whether another program may have raised the value that is judged.

    Rechecks replace the first measurement, so if there are any, only they count.
    """
    judged = rechecks_of(row, rechecks, metric) or [row]
    return metric.raised_by_sharing and any(map(is_shared, judged))


def across_units(finding: Finding, threshold: float, units: int = 1) -> Finding:
    """Qualify a verdict on latency whose baseline has other units, and `units` in all."""
    finding = replace(finding, other_units=True, reason=finding.reason or Reason.OTHER_UNIT)
    within_spread = units < ENOUGH_UNITS and (finding.rise or 0) < 1 + threshold + UNIT_SPREAD
    if finding.verdict is Verdict.REGRESSION and within_spread:
        return replace(finding, verdict=Verdict.UNCLEAR, reason=Reason.OTHER_UNIT)
    return finding


def with_inherited(own: list[Finding], inherited: list[Finding], threshold: float) -> list[Finding]:
    """Add to a unit's findings what came with the unit, and so is in all of its own nights."""
    found = {finding.key: finding for finding in own}
    for finding in inherited:
        before = found.get(finding.key)
        beyond_spread = (finding.rise or 0) >= 1 + threshold + UNIT_SPREAD
        if finding.verdict is Verdict.REGRESSION:
            graver = not before or before.verdict is not Verdict.REGRESSION
        else:
            graver = finding.is_suspect and beyond_spread and not (before and before.is_suspect)
        if graver:
            found[finding.key] = finding
    return list(found.values())


def weigh_causes(finding: Finding) -> Finding:
    """Revise a verdict on a number, given what changed with it."""
    before = finding.before
    if finding.reason is Reason.OTHER_CAMPAIGN:
        return finding
    if before and finding.is_suspect and _is_other_work(finding, before):
        return replace(finding, verdict=Verdict.UNCLEAR, reason=Reason.OTHER_LOAD)
    if not (finding.is_speed and finding.nights and before):
        return finding
    if finding.verdict is Verdict.UNCLEAR and _is_large_and_new(finding, before):
        finding = replace(finding, verdict=Verdict.REGRESSION)
    if finding.verdict is Verdict.REGRESSION and _is_one_slow_cpu_night(finding, before):
        return replace(finding, verdict=Verdict.UNCLEAR, reason=Reason.ONE_SLOW_CPU_NIGHT)
    return finding


def _is_other_work(finding: Finding, before: Row) -> bool:
    """More streams or a cold cache raise times and memory, though nothing has become worse."""
    if not finding.metric or finding.aspect is Aspect.ACCURACY:
        return False
    imported = finding.row["imported_from"] or before["imported_from"]
    return not imported and work_of(finding.row).load != work_of(before).load


def _is_large_and_new(finding: Finding, before: Row) -> bool:
    """A large slowdown that came with a new model or version is not one chance among many."""
    if finding.reason is Reason.SHARED_DEVICE:
        return False
    assert finding.rise and finding.noise
    deviations = math.log(finding.rise) / finding.noise
    large = finding.rise > LARGE_SLOWDOWN and deviations > LARGE_SLOWDOWN_DEVIATIONS
    return large and any(before[column] != finding.row[column] for column in VERSION_COLUMNS)


def _is_one_slow_cpu_night(finding: Finding, before: Row) -> bool:
    """A virtual CPU can be 50% slower for minutes, with no sign of it in any counter."""
    row = finding.row
    changed = any(change.cause not in _INCIDENTAL for change in row_changes(before, row))
    is_spell = row["kind"] == "cpu" and (finding.rise or 0) < LONGEST_CPU_SPELL
    return is_spell and finding.since == row["run_id"] and not changed


def without_echoes(findings: list[Finding]) -> list[Finding]:
    """Leave out the rises that only repeat a row's regression in latency."""
    regressed = (f for f in findings if f.verdict is Verdict.REGRESSION)
    slower = {f.row["measurement_id"] for f in regressed if f.aspect is Aspect.LATENCY}
    return [
        f
        for f in findings
        if not (f.metric and f.metric.follows_latency and f.row["measurement_id"] in slower)
    ]


def fails_though_unclear(finding: Finding, strict: bool) -> bool:
    """Only a small rise that has not been measured again gets the benefit of the doubt."""
    if finding.verdict is not Verdict.UNCLEAR:
        return False
    metric, rise = finding.metric, finding.rise
    small = metric and rise and rise < failing_rise(finding.row, metric)
    other_work = finding.reason in (Reason.OTHER_LOAD, Reason.OTHER_CAMPAIGN)
    return strict or bool(finding.rechecks) or not small or other_work


def outcome_of(findings: Sequence[Finding], strict: bool) -> CheckOutcome:
    """Sum up a run's findings. One judged series is enough for a pass."""
    verdicts = {finding.verdict for finding in findings}
    if Verdict.REGRESSION in verdicts:
        return CheckOutcome.REGRESSION
    if Verdict.ABSENT in verdicts or verdicts <= {Verdict.UNJUDGED}:
        return CheckOutcome.INCOMPLETE
    if any(fails_though_unclear(finding, strict) for finding in findings):
        return CheckOutcome.UNCLEAR_STRICT
    return CheckOutcome.UNCLEAR if Verdict.UNCLEAR in verdicts else CheckOutcome.NO_REGRESSION
