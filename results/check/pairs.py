"""Judge one selection of rows against another, case by case, with no history."""

from __future__ import annotations

import math
import statistics
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from scipy.special import ndtri, stdtr

from agents.worker.contract import Status
from inventory.backends import backend_of
from results.check import rules
from results.check.findings import (
    RECHECKS,
    ROUNDS,
    Aspect,
    Finding,
    Metric,
    Reason,
    Verdict,
    covers_builds,
)
from results.check.rules import Rechecks, is_disturbed, rechecks_of
from results.check.time_series import ALWAYS_SUSPECT
from results.compare.caveats import unknowns
from results.compare.units import are_other_units
from results.errors import InputError
from results.rows import groups_by, names_no_model
from results.schema import Row
from results.settings import timing_of
from results.shapes import parse_spec
from results.statistics import Allowance, Estimate, cost_of, estimate
from results.work import as_asked, has_figure, is_capacity

_CASE = ("model", "shapes", "input_values", "batch", "precision", "profile", "concurrency")
_SOFTWARE = ("backend", "runtime", "backend_version")
_HARDWARE = ("kind", "device_model", "power_mode", "clocks")
_MAYBE_UNLOGGED = ("precision", "batch", "power_mode", "clocks")


def judge_pairs(
    candidates: Sequence[Row],
    baselines: Sequence[Row],
    named: Collection[str],
    rechecks: Rechecks,
    threshold: float,
    allowance: Allowance,
) -> list[Finding]:
    """Pair each candidate with its baseline and judge it.

    `named` are the columns that the selectors name. A pair's cases may differ only in those.
    """
    findings, pairs = list[Finding](), list[tuple[Row, Row]]()
    ours, theirs = (list(map(as_asked, side)) for side in (candidates, baselines))
    differing = {
        column
        for column in (*_CASE, "device", *_HARDWARE)
        if not {row[column] for row in ours} & {row[column] for row in theirs}
    }
    names_hardware = set(named) - {*_CASE, *_SOFTWARE, "run_id"}
    if not any(row["imported_from"] for row in ours) and any(r["imported_from"] for r in theirs):
        names_hardware -= {"imported_from", "campaign", "device"}  # These only pick the logs.
    across_devices = bool(names_hardware) and bool(differing - {*_CASE})
    columns = [column for column in _CASE if column not in differing.intersection(named)]
    for row, base in _paired(candidates, baselines, columns, across_devices):
        if finding := _judge_status(row, base, threshold, across_backends="backend" in named):
            findings.append(replace(finding, before=base))
        elif base:
            pairs.append((row, base))
    metrics = rules.metrics(threshold)
    rechecked = [_is_rechecked(row, base, rechecks, rules.speed_metric(row)) for row, base in pairs]
    # Rechecks are new evidence, so Bonferroni's correction counts only the rechecked pairs.
    rechecked_count = sum(rechecked)
    for (row, base), again in zip(pairs, rechecked, strict=True):
        speed, *others = (metric for metric in metrics if rules.applies(metric, row))
        alpha = rules.LATENCY.false_alarm_rate / (rechecked_count if again else len(pairs))
        repeats = rechecks if again else {}
        finding = _judge_no_rate(row, base, repeats) if is_capacity(row) else None
        finding = finding or _judge_speed(row, base, speed, repeats, alpha, allowance)
        if are_other_units(row, base) and not across_devices:
            finding = rules.across_units(finding, threshold)
        findings.append(finding)
        if row["precision"] == base["precision"]:
            others = [metric for metric in others if rules.bears_on(metric, base, row)]
            rises = (_judge_by_threshold(row, base, metric, rechecks) for metric in others)
            findings += filter(None, rises)
        for condition in rules.CONDITIONS:
            held = base[condition.column] == condition.good
            held = held and rules.bears_on(condition, base, row)
            if held and (broken := rules.broken(row, condition, rechecks)):
                findings.append(replace(broken, before=base))
    return findings


def _is_rechecked(row: Row, base: Row, rechecks: Rechecks, metric: Metric) -> bool:
    """Return whether the pair was measured again. A side from an earlier run never is."""
    sides = (side for side in (row, base) if side["run_id"] == row["run_id"])
    return all(rechecks_of(side, rechecks, metric) for side in sides)


def _paired(
    candidates: Sequence[Row], baselines: Sequence[Row], columns: list[str], across_devices: bool
) -> Iterator[tuple[Row, Row | None]]:
    """Yield each candidate with the baseline of the same case on like hardware, if there is one."""

    def work_of(row: Row) -> tuple[object, ...]:
        asked = as_asked(row)
        return row["capacity_limit_ms"], *(asked[column] for column in columns)

    def case_of(row: Row) -> tuple[object, ...]:
        # Like devices may share a campaign's jobs. A log tells too little to know them alike.
        device = ("device",) if row["imported_from"] or not row["device_model"] else ()
        hardware = () if across_devices else (*_HARDWARE, *device)
        return *work_of(row), *(row[column] for column in hardware)

    cases = groups_by(baselines, case_of)
    on_device = groups_by(baselines, lambda row: (row["device"], work_of(row)))
    of_model = groups_by(baselines, lambda row: row["model"] if "model" in columns else None)
    for row in candidates:
        alike = cases.get(case_of(row), [])
        if row["power_limit_w"] and not alike:  # An older release did not record a card's limit.
            unrecorded = cases.get(case_of(row | {"power_mode": None}), [])
            alike = [base for base in unrecorded if not base["power_limit_w"]]
        if row["device"] and not alike:  # A new power mode or card must not hide a slowdown.
            alike = on_device.get((row["device"], work_of(row)), [])
        if not alike:
            others = of_model.get(row["model"] if "model" in columns else None, [])
            alike = [base for base in others if _fits_a_log(row, base, columns, across_devices)]
            alike = [base for base in alike if not _unknown(row, base)] or alike
        yield row, _nearest(row, alike)


def _fits_a_log(row: Row, base: Row, columns: list[str], across_devices: bool) -> bool:
    """Tell whether a log may be of the other row's case. It names no host and no profile."""
    logs = [side for side in (row, base) if side["imported_from"]]
    if not logs or is_capacity(row) or is_capacity(base):
        return False
    keys = {*columns, *(() if across_devices else _HARDWARE)} - {"profile", "input_values"}
    keys -= {key for key in _MAYBE_UNLOGGED for log in logs if log[key] is None}
    if any(names_no_model(log["device_model"]) for log in logs):
        keys -= {"device_model"}
    same_load = timing_of(row)["streams"] == timing_of(base)["streams"]
    return same_load and all(_value(row, key) == _value(base, key) for key in keys)


def _value(row: Row, column: str) -> object:
    """The order of the inputs does not count."""
    return parse_spec(row[column] or "") if column == "shapes" else row[column]


def _unknown(row: Row, base: Row) -> str | None:
    """Say why no ratio can be taken, if none can."""
    if missing := unknowns(row, base, "version") or unknowns(base, row, "version"):
        return missing
    logs = (side for side in (row, base) if side["imported_from"])
    if row["device"] != base["device"] and any(names_no_model(s["device_model"]) for s in logs):
        return "no ratio: a log's device is unknown (import again with --device-model)"
    return None


def _nearest(row: Row, baselines: list[Row]) -> Row | None:
    """Prefer the row's own device, then its hardware and software, then a baseline that worked."""
    baselines = [base for base in baselines if not are_other_units(row, base)] or baselines
    for column in ("device", *_HARDWARE, *_SOFTWARE):
        baselines = [base for base in baselines if base[column] == row[column]] or baselines
    baselines = list(filter(rules.worked, baselines)) or baselines[:1]
    if len(baselines) > 1:
        listed = "; ".join(
            " ".join(filter(None, (base["device"], base["runtime"], base["imported_from"])))
            for base in baselines[:5]
        )
        raise InputError(
            f"the baseline matches several rows for {row['model']} ({listed}). Narrow it to one"
        )
    return baselines[0] if baselines else None


def _judge_status(
    row: Row, base: Row | None, threshold: float, across_backends: bool
) -> Finding | None:
    """Judge whether both sides work and can be compared. None leaves it to the numbers."""
    if lost := next((side for side in (row, base) if side and rules.is_lost(side)), None):
        return rules.absent(row, lost["reason"])
    if base is None:
        return Finding(row, Verdict.UNJUDGED, Aspect.STATUS, Reason.NOT_IN_BASELINE)
    if not rules.worked(base):
        return rules.unjudged(row, Reason.BASELINE_NOT_OK, base["status"])
    if not rules.worked(row):
        return rules.stopped_working(row)
    if row["backend"] != base["backend"] and not across_backends:
        return rules.changed_backend(row, base["backend"])
    if row["status"] == base["status"] == Status.SKIPPED:
        return rules.still_builds(row)
    if is_capacity(row):
        return None if has_figure(row) and has_figure(base) else rules.without_capacity(row)
    missing = _unknown(row, base)
    if not missing:
        return None
    ours, theirs = row["median_ms"], base["median_ms"]
    if not (ours and theirs and ours > theirs * max(rules.ALWAYS_FAILS, 1 + threshold)):
        return rules.unjudged(row, Reason.NO_RATIO, missing)
    # What a log leaves unknown must not excuse a large slowdown.
    finding = Finding(row, Verdict.UNCLEAR, Aspect.LATENCY, Reason.NO_RATIO, missing)
    return replace(finding, metric=rules.LATENCY, value=ours, baseline=theirs)


def _judge_no_rate(row: Row, base: Row, rechecks: Rechecks) -> Finding | None:
    """Judge a pair of capacity rows if a side held no rate, and so has no ratio."""
    metric = rules.CAPACITY
    if not _median(base, rechecks, metric):
        return replace(rules.without_baseline_rate(row), before=base)
    if _median(row, rechecks, metric):
        return None
    finding = _judge_by_threshold(row, base, metric, rechecks)
    return finding and replace(finding, reason=finding.reason or Reason.NO_RATE)


def _median(row: Row, rechecks: Rechecks, metric: Metric) -> float:
    repeats = rechecks_of(row, rechecks, metric) or [row]
    return statistics.median(repeat[metric.column] for repeat in repeats)


def _judge_speed(
    row: Row, base: Row, metric: Metric, rechecks: Rechecks, alpha: float, allowance: Allowance
) -> Finding:
    """Apply Welch's test. A change must exceed the luck of builds and of runs too.

    `steady` needs the interval of what was measured under the threshold. Once a pair has been
    measured again, the ratio itself must be, and its interval must rule out a large slowdown.
    """

    def as_built(side: Row) -> Row:
        repeats = rechecks_of(side, rechecks, metric)
        if not rules.are_rebuilds(side, repeats) or is_capacity(side):
            return side  # A search may choose another engine without building any.
        return side | {"builds": len(repeats), "timing_cache": None}

    def cost(side: Row) -> Estimate:
        first, repeats = cost_of(side), rechecks_of(side, rechecks, metric)
        if first and not repeats:
            return first
        again = estimate([own.value for own in map(cost_of, repeats) if own])
        # Rechecks of the same builds say nothing of how builds differ, so that error stays.
        return again.over(replace(first, log=0)) if first and covers_builds(row, base) else again

    def shown(own: Estimate) -> float:
        return 1000 / own.value if is_capacity(row) else own.value

    ours, theirs = cost(row), cost(base)
    measured, limit = ours.over(theirs), 1 + metric.threshold
    ratio = measured.widened(*allowance.between([as_built(row)], [as_built(base)]))
    error, high = math.sqrt(ratio.variance), measured.interval()[1]
    # No recheck can tell the luck of an earlier run's build, so in the end it is allowed for.
    is_final = len(rechecks.get(row["measurement_id"], ())) >= ROUNDS * RECHECKS
    luck = min(math.exp(-ndtri(alpha) * error), ALWAYS_SUSPECT) if is_final else 1
    cleared = bool(rechecks) and ratio.value <= max(limit, luck)
    verdict, reason = Verdict.UNCLEAR, None
    if high is None:
        reason = Reason.NO_INTERVAL
    elif high > limit and is_disturbed(row, rechecks, metric):
        reason = Reason.SHARED_DEVICE
    elif ratio.value > limit and (not error or stdtr(ratio.freedom, -ratio.log / error) < alpha):
        verdict, reason = Verdict.REGRESSION, _build_caveat(row, base, bool(rechecks))
    elif is_disturbed(base, rechecks, metric):
        reason = Reason.SHARED_BASELINE
    elif high <= limit or (cleared and high < rules.ALWAYS_FAILS):
        faster = (ratio.interval()[1] or 1) < 1 and ratio.value < 1 / limit
        verdict = Verdict.FASTER if faster else Verdict.STEADY
    return Finding(
        row,
        verdict,
        metric.aspect,
        reason,
        metric=metric,
        value=shown(ours),
        baseline=shown(theirs),
        noise=None if high is None else error,
        rechecks=len(rechecks_of(row, rechecks, metric)),
        before=base,
    )


def _build_caveat(row: Row, base: Row, rechecked: bool) -> Reason | None:
    """Warn if a regression rests on single builds, since two builds can differ by chance."""
    builds_engines = backend_of(row["backend"]).builds_engines
    if not builds_engines or row["engine_hash"] == base["engine_hash"] or covers_builds(row, base):
        return None
    if row["run_id"] != base["run_id"]:
        return None if rechecked and covers_builds(base) else Reason.ONE_BUILD_OF_A_SIDE
    if rechecked:
        return None
    if covers_builds(row) or covers_builds(base):
        return Reason.ONE_BUILD_OF_A_SIDE
    return Reason.ONE_BUILD_OF_EACH_SIDE


def _judge_by_threshold(row: Row, base: Row, metric: Metric, rechecks: Rechecks) -> Finding | None:
    """Report a rise in a metric that has no interval, so that its wide threshold alone decides."""
    if row[metric.column] is None or base[metric.column] is None:
        return None
    ours, theirs = (_median(side, rechecks, metric) for side in (row, base))
    now, then = metric.cost(ours), metric.cost(theirs)
    if now - then <= max(metric.least_rise, then * rules.threshold_of(row, metric)):
        return None
    disturbed = is_disturbed(row, rechecks, metric)
    return Finding(
        row,
        Verdict.UNCLEAR if disturbed else Verdict.REGRESSION,
        metric.aspect,
        Reason.SHARED_DEVICE if disturbed else None,
        metric=metric,
        value=ours,
        baseline=theirs,
        rechecks=len(rechecks_of(row, rechecks, metric)),
        before=base,
    )
