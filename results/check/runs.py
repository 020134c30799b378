"""Check or accept one run of a store: choose its baseline, judge it, and gather the findings."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from agents.worker.contract import Fault, Status
from results.check import rules
from results.check.builds import Mask
from results.check.causes import add_causes
from results.check.findings import (
    Acceptance,
    Aspect,
    CheckResult,
    Finding,
    Reason,
    Verdict,
    gravest_first,
)
from results.check.history import (
    History,
    accepted_runs,
    nights_in,
    read_history,
    read_rechecks,
    record_acceptance,
)
from results.check.missing import MeasurementIds, find_missing
from results.check.nightly import judge_night
from results.check.old_runs import OldRuns
from results.check.options import CheckOptions, CheckScope
from results.check.other_campaigns import accepted_elsewhere, maybe_continued, own_runs, with_doubts
from results.check.pairs import judge_pairs
from results.check.renames import read_renames, rename_model
from results.check.rules import Rechecks
from results.check.views import ci_files_guard, write_ci_files
from results.compare.absences import host_of, is_whole_host
from results.errors import InputError, NothingToDo
from results.schema import Row
from results.select import columns_of, selector_list
from results.statistics import Allowance
from results.store import Store
from results.store.merged import merged_behind


@dataclass(frozen=True)
class _Terms:
    """What a run is judged with, whichever its baseline."""

    rechecks: Rechecks
    threshold: float
    allowance: Allowance
    renames: dict[str, str]

    def night(
        self, rows: list[Row], past: History, counted: Mask, pinned: Mask | None = None
    ) -> list[Finding]:
        return judge_night(
            rows, past, counted, pinned, self.rechecks, self.threshold, self.allowance
        )

    def pairs(self, candidates: list[Row], baselines: list[Row], named: list[str]) -> list[Finding]:
        return judge_pairs(
            candidates, baselines, named, self.rechecks, self.threshold, self.allowance
        )


def check_store(
    store: Path,
    *,
    run: str | None = None,
    where: str | Sequence[str] | None = None,
    baseline: str | None = None,
    candidate: str | None = None,
    threshold: float | str | None = None,
    strict: bool = False,
    rename: str | Sequence[str] | Mapping[str, str] | None = None,
    junit: str | os.PathLike[str] | None = None,
    summary: str | os.PathLike[str] | None = None,
) -> CheckResult:
    """Judge a run as `trtfleet check` does, and write the JUnit file and the summary if asked.

    `threshold` is a fraction, as in 0.05, or a percentage with its sign, as in "5%". `rename` is
    "OLD=NEW", a list of those, or a mapping from old names to new ones.
    """
    options = CheckOptions(
        baseline=baseline,
        candidate=candidate,
        threshold=threshold,
        strict=strict,
        junit=Path(junit) if junit else None,
        summary=Path(summary) if summary else None,
        where=tuple(selector_list(where)),
        run=run,
    )
    with ci_files_guard(options):
        if isinstance(rename, Mapping):
            rename = [f"{old}={new}" for old, new in rename.items()]
        for text in [rename] if isinstance(rename, str) else rename or ():
            rename_model(store, str(text))
        result = check_run(Store.open(store), options)
        write_ci_files(result, options)
    return result


def check_run(store: Store, options: CheckOptions) -> CheckResult:
    """Judge the run that the options choose, and write nothing."""
    if options.run is None:
        _refuse_unplanned_run(store)
    scope = CheckScope(store, options)
    runs = scope.runs_up_to(options.run)
    return check_with_merged(scope, runs, [] if options.run else merged_behind(store))


def check_with_merged(scope: CheckScope, runs: Sequence[Row], merged: Sequence[str]) -> CheckResult:
    """Judge the last of `runs` and the `merged` runs, and return the gravest result.

    What was just merged must not pass on the strength of a run that began after it. Nor does
    a campaign's first run fail that one, only for having no history.
    """
    results = [
        check_last_run(scope, scope.runs_up_to(run_id))
        for run_id in merged
        if any(map(scope.is_candidate, scope.rows(run_id)))
    ]
    results = [r for r in results if not all(map(_is_new, r.findings))]
    return max([*results, check_last_run(scope, runs)], key=lambda r: r.outcome.exit_status)


def _is_new(finding: Finding) -> bool:
    return finding.reason is Reason.NO_HISTORY


def _refuse_unplanned_run(store: Store) -> None:
    """A run that waits for its devices has no rows, and the run before must not pass for it."""
    if under_way := store.marks.under_way().keys() - {"import"}:
        for run_id in under_way - {run["run_id"] for run in store.runs()}:
            raise NothingToDo(
                f"run {run_id} has no rows yet. Let it end, or name another with --run"
            )


def check_last_run(scope: CheckScope, runs: Sequence[Row]) -> CheckResult:
    """Judge the last of `runs`, which are all of the store's runs up to that one."""
    store, options, threshold = scope.store, scope.options, scope.options.threshold_fraction
    ids = [run["run_id"] for run in runs]
    rows, rechecks = scope.rows(ids[-1]), read_rechecks(store, ids[-1:])
    accepted, renames = accepted_runs(store, own_runs(runs)), read_renames(store)
    old_runs = OldRuns(store, runs, renames)
    missing = find_missing(store, runs, accepted, renames, old_runs.last())
    terms = _Terms(rechecks, threshold, _allowance(store, ids), renames)
    if scope.baseline:
        findings = _against_baseline(scope, ids[:-1], rows, terms)
    else:
        gone = _candidate_rows(scope, missing.device_gone)
        # Where a missed host's own series are named, the row that stands for them says no more.
        named = {(host_of(row), row["model"]) for row in gone}
        rows = [
            row
            for row in filter(scope.is_candidate, rows)
            if not (is_whole_host(row) and (host_of(row), row["model"]) in named)
        ]
        findings = _absences(store, ids[-1], gone)
        older = _older_logs(store, ids, rows)
        findings += [rules.unjudged(row, Reason.OLDER_LOG) for row in older.values()]
        rows = [row for row in rows if row["measurement_id"] not in older]
        accepted |= accepted_elsewhere(store, runs, rows)
        judged = _against_history(store, ids, rows, accepted, old_runs, terms)
        for kin, their_runs in maybe_continued(store, runs, judged):
            theirs = accepted_runs(store, their_runs) | accepted
            continued = _against_history(store, their_runs, kin, theirs, old_runs, terms)
            judged = with_doubts(judged, continued)
        findings += judged
    # The baseline's side of a pair may have had a run of its own, and is not missed.
    reported = {row["series_id"] for f in findings for row in (f.row, f.before) if row}
    dropped = (r for r in _candidate_rows(scope, missing.dropped) if r["series_id"] not in reported)
    findings += [_not_planned(row, ids[-1]) for row in dropped]
    weighed = [rules.weigh_causes(finding) for finding in add_causes(store, findings)]
    findings = gravest_first(rules.without_echoes(weighed))

    outcome = rules.outcome_of(findings, options.strict)
    imported = any(finding.row["imported_from"] for finding in findings)
    maybe_wrong_run = imported and not options.run
    return CheckResult(
        run_id=ids[-1],
        against=scope.baseline or "its history",
        outcome=outcome,
        findings=findings,
        last_measured_run=_last_measured_run(store, ids) if maybe_wrong_run else None,
    )


def accept_run(store: Path, run: str, *, where: str | Sequence[str] | None = None) -> Acceptance:
    """Make a run, or "latest", the baseline of its series, as `trtfleet check --accept` does."""
    opened = Store.open(store)
    scope = CheckScope(opened, CheckOptions(where=tuple(selector_list(where))))
    runs = scope.runs_up_to(None if run == "latest" else run)
    run_id = runs[-1]["run_id"]
    merged = filter(scope.rows, merged_behind(opened)) if run == "latest" else ()
    if others := [other for other in merged if other != run_id]:
        listed = ", ".join([*others, run_id])
        raise InputError(f"since the merge, `check` judges runs {listed}. Accept one by its id")
    rows = scope.rows(run_id)
    if any(row["status"] == Status.PENDING for row in rows):
        raise NothingToDo(f"run {run_id} is still going. Accept it once it has ended")
    renames = read_renames(opened)
    missing = find_missing(opened, runs, {}, renames, OldRuns(opened, runs, renames).last())
    gone = _candidate_rows(scope, missing.device_gone)
    if where:  # Accepting the whole run lets these go without a record of each.
        gone += _candidate_rows(scope, missing.dropped)
    missed = _missed_hosts(opened, run_id)
    # Accepting forgets the devices that have left, but not those of a host that is still expected.
    series = {row["series_id"] for row in gone if host_of(row) not in missed}
    series |= {row["series_id"] for row in rows if not rules.is_lost(row)}
    if not series:
        chosen = " among those that --where picks" if where else ""
        raise NothingToDo(f"run {run_id} has no measurement to accept{chosen}")
    record_acceptance(opened, run_id, series)
    return Acceptance(run_id, len(series), list(filter(rules.is_lost, rows)))


def _candidate_rows(scope: CheckScope, measurements: MeasurementIds) -> list[Row]:
    rows = (row for run, ids in measurements.items() for row in scope.rows(run, ids))
    return list(filter(scope.is_candidate, rows))


def _allowance(store: Store, runs: list[str]) -> Allowance:
    """Learn the spread between builds from the latest runs' rows that have several."""
    columns, recent = ["run_id", "builds"], runs[-rules.HISTORY_NIGHTS :]
    built = store.tables["measurements"].scan(recent, columns).filter(pc.field("builds") > 1)
    rebuilt = built["run_id"].unique().to_pylist()[-rules.FIRST_NIGHTS :]
    if not rebuilt:
        return Allowance()
    table = store.table(list(dict.fromkeys(Allowance.COLUMNS)), rebuilt)
    return Allowance(table.filter(pc.field("builds") > 1).to_pylist())


def _not_planned(last_good: Row, run_id: str) -> Finding:
    finding = Finding(last_good | {"run_id": run_id}, Verdict.ABSENT, Aspect.STATUS)
    return replace(finding, reason=Reason.NOT_PLANNED, detail=last_good["run_id"], before=last_good)


def _missed_hosts(store: Store, run_id: str) -> dict[str, str]:
    """Return the hosts that the run expected without knowing their devices, with each reason."""
    table = store.table(["device", "fault", "reason"], run_id)
    lost = table.filter(pc.field("fault") == Fault.LOST).to_pylist()
    return {host_of(row): row["reason"] for row in lost if is_whole_host(row)}


def _absences(store: Store, run_id: str, gone: list[Row]) -> list[Finding]:
    """Report the series of devices that earlier runs had and this run lacks."""
    missed = _missed_hosts(store, run_id) if gone else {}
    return [
        rules.absent(row, missed[host_of(row)])
        if host_of(row) in missed
        else Finding(row, Verdict.ABSENT, Aspect.STATUS, Reason.DEVICE_GONE)
        for row in (last_good | {"run_id": run_id} for last_good in gone)
    ]


def _older_logs(store: Store, runs: list[str], rows: list[Row]) -> dict[str, Row]:
    """Return, by id, the imported rows whose series has a log of a later date in an earlier run."""
    if not any(row["imported_from"] for row in rows):
        return {}
    columns = ["run_id", "series_id", "measurement_id", "started_at", "imported_at"]
    dated = store.table(columns, runs).filter(pc.field("started_at") != pc.field("imported_at"))
    earlier = dated.filter(pc.field("run_id") != runs[-1]).sort_by("started_at").to_pylist()
    newest = {log["series_id"]: log["started_at"] for log in earlier}
    older = {
        log["measurement_id"]
        for log in dated.filter(pc.field("run_id") == runs[-1]).to_pylist()
        if log["started_at"] < newest.get(log["series_id"], log["started_at"])
    }
    return {row["measurement_id"]: row for row in rows if row["measurement_id"] in older}


def _against_history(
    store: Store,
    runs: list[str],
    rows: list[Row],
    accepted: dict[str, str],
    old_runs: OldRuns,
    terms: _Terms,
) -> list[Finding]:
    """Judge rows of the last of `runs` against their series' nights since the accepted one."""
    *earlier, run_id = runs
    findings = [
        Finding(row, Verdict.ACCEPTED, Aspect.STATUS)
        for row in rows
        if accepted.get(row["series_id"]) == run_id
    ]
    rows = [row for row in rows if accepted.get(row["series_id"]) != run_id]
    if not rows:
        return findings
    first = {*accepted.values(), *old_runs.first(rows, accepted)}
    history = read_history(store, rows, earlier, first, renames=terms.renames)
    judged = terms.night(rows, history, history.since_accepted)
    if past := history.inherited:
        inherited = terms.night(rows, past, past.since_accepted)
        judged = rules.with_inherited(judged, inherited, terms.threshold)
    return findings + judged


def _against_baseline(
    scope: CheckScope, earlier: list[str], rows: list[Row], terms: _Terms
) -> list[Finding]:
    """Judge a run's rows against `--baseline`: within the run if any pair up, else before it."""
    named = columns_of([scope.baseline, scope.candidate])
    candidates = list(filter(scope.is_candidate, rows))
    others = [row for row in candidates if not scope.is_baseline(row)]
    findings = terms.pairs(others, list(filter(scope.is_baseline, rows)), named)
    if not candidates or any(finding.before for finding in findings):
        return findings

    matching = scope.baseline_series(earlier)
    series = pa.array([row["series_id"] for row in candidates], pa.string())
    same_series = matching.filter(pc.is_in(matching["series_id"], series))
    renamed = any(row["model"] in terms.renames.values() for row in candidates)
    if not (same_series.num_rows or (renamed and matching.num_rows)):
        # As when each runtime had a run of its own.
        baselines = _baselines(scope, rows, matching["run_id"].to_pylist()[-1:])
        if not (baselines or matching.num_rows):
            return [_without_baseline(row, scope.baseline) for row in candidates]
        return terms.pairs(candidates, baselines, named)
    pinned_runs = (
        (matching if renamed else same_series)["run_id"]
        .unique()
        .to_pylist()[-rules.HISTORY_NIGHTS :]
    )
    history = read_history(scope.store, candidates, earlier, set(pinned_runs), True, terms.renames)
    pinned = nights_in(matching, history)
    counted = np.logical_or.accumulate(pinned, axis=1)
    findings = terms.night(candidates, history, counted, pinned)
    # A log that leaves its device or its precision unknown shares its series with no other row.
    new = [finding.row for finding in findings if finding.lacks_history]
    logs = _baselines(scope, rows, []) if new else []
    paired = [finding for finding in terms.pairs(new, logs, named) if finding.before]
    done = {finding.row["measurement_id"] for finding in paired}
    return [*paired, *(f for f in findings if f.row["measurement_id"] not in done)]


def _baselines(scope: CheckScope, judged: list[Row], runs: list[str]) -> list[Row]:
    """Read the baseline's rows in `runs` and in every other import, even a later one."""
    others = (run for run in dict.fromkeys([*scope.imports, *runs]) if run != judged[0]["run_id"])
    return [row for run in others for row in scope.rows(run) if scope.is_baseline(row)]


def _without_baseline(row: Row, selector: str | None) -> Finding:
    verdict = Verdict.ABSENT if rules.is_lost(row) else Verdict.UNJUDGED
    return Finding(row, verdict, Aspect.STATUS, Reason.NO_BASELINE, selector)


def _last_measured_run(store: Store, runs: list[str]) -> str | None:
    for run_id in reversed(runs):
        if store.table(["imported_from"], run_id)["imported_from"].null_count:
            return run_id
    return None
