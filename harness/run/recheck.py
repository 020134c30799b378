"""Measure suspected regressions again, into a table of their own, leaving the run as it was."""

from __future__ import annotations

import contextlib
import logging
import secrets
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from agents.cache import Cache
from harness.campaign.campaign import Campaign
from harness.cluster.fleet import Where, open_fleet
from harness.cluster.preflight import HeadUnreachable
from harness.cluster.waits import keeping, name_run
from harness.errors import ClusterError, HeadLost, RunEnded
from harness.planning.jobs import PlannedJob, plan_jobs, timed_together
from harness.run.campaign import Detached, dispatch_work
from harness.run.job_run import JobRun, prepare_jobs, split_settled
from harness.run.prepare import Preparer
from harness.run.progress import Progress
from harness.run.recorder import RunRecorder
from harness.run.snapshot import Snapshot
from inventory.backends import backend_of
from results.check.findings import (
    RECHECKS,
    ROUNDS,
    CheckResult,
    Finding,
    Reason,
    Verdict,
    covers_builds,
)
from results.check.options import CheckOptions
from results.check.runs import check_run
from results.check.views import write_ci_files
from results.errors import NothingToDo
from results.output import say
from results.schema import Row
from results.store import Store

log = logging.getLogger("trtfleet")

# Each suspect's row by its series, and whether its engine is to be built anew each time.
Suspects = Mapping[str, tuple[Row, bool]]


def suspects_among(findings: Sequence[Finding]) -> Suspects:
    """Return the rows whose numbers are in doubt, and their baselines if those are of this run."""
    found: dict[str, tuple[Row, bool]] = {}
    for finding in findings:
        row, before = finding.row, finding.before
        # A lucky build would become the baseline, and make the next one a regression.
        maybe_lucky = finding.verdict is Verdict.FASTER and finding.other_builds
        measurable = finding.metric or finding.reason is Reason.FELL_BEHIND
        if maybe_lucky or (finding.is_suspect and measurable):
            engines = {(r["engine_hash"], r["backend_version"]) for r in (row, before) if r}
            # A night is judged against a level, which has no interval over builds.
            covered = before and finding.nights is None and covers_builds(row, before)
            # Rebuilds would blur a slowdown of an engine against its own nights.
            held_to_itself = finding.nights and finding.is_speed
            for side in (row, before):
                if side and side["run_id"] == row["run_id"]:
                    anew = (
                        (finding.other_builds or (len(engines) > 1 and not held_to_itself))
                        and backend_of(side["backend"]).builds_engines
                        and not covered
                    )
                    _, already = found.get(side["series_id"], (side, False))
                    found[side["series_id"]] = side, anew or already
    return found


def still_in_doubt(findings: Sequence[Finding], rounds: int) -> list[Finding]:
    """Return the findings that are worth measuring again, after so many rounds of rechecks."""
    if not rounds:
        return list(findings)
    # With no rechecks in the store, the last round was cut short, and so would the next be.
    if not any(finding.rechecks for finding in findings):
        return []
    return [
        f
        for f in findings
        if f.verdict is Verdict.UNCLEAR and f.reason in (None, Reason.OTHER_UNIT)
    ]


def jobs_for(jobs: Sequence[PlannedJob], suspects: Suspects) -> list[PlannedJob]:
    """Return one round of rechecks: only the suspects, each on the device that measured it."""
    chosen = []
    for group in timed_together(split_settled(jobs)[1]):
        own = [
            suspects[m.series] for job in group for m in job.measurements if m.series in suspects
        ]
        for job in group if own else ():
            kept = tuple(m for m in job.measurements if job.group or m.series in suspects)
            places = tuple(p for p in job.places if job.group or p.device.id == own[0][0]["device"])
            again = replace(job, measurements=kept, places=places)
            if any(anew for _, anew in own):
                again = replace(again, build=secrets.token_hex(8))
            chosen += [again] if places else []
    return chosen


def recheck(
    campaign: Campaign,
    store: Store,
    suspects: Suspects,
    where: Where,
    progress: Progress,
    deadline: float | None,
    detached: Detached | None = None,
) -> None:
    """Measure the suspects again. If this ends early, their first measurements are judged alone."""
    run_id = next(iter(suspects.values()))[0]["run_id"]
    snapshot = detached.snapshot if detached else Snapshot.of(campaign)
    models, cache = snapshot.models, Cache()
    with contextlib.ExitStack() as stack:
        stack.callback(cache.unpin)
        stack.enter_context(keeping(deadline))
        stack.enter_context(store.running(run_id))
        name_run(run_id)
        scratch = Store.create(Path(stack.enter_context(tempfile.TemporaryDirectory())))
        try:
            fleet = stack.enter_context(open_fleet(replace(where, wait_s=0)))
            fleet.start()
            preparer = Preparer(cache, progress.announce, deadline, snapshot)
            stack.callback(preparer.close)
            recorder = RunRecorder(scratch, campaign, preparer)

            def record(finished: Sequence[JobRun]) -> None:
                for rows in recorder.record(finished):
                    store.append("rechecks", run_id, as_rechecks(rows, suspects))
                    progress.finished(rows)

            planned = plan_jobs(campaign, models, fleet.hosts)
            rounds = [
                prepare_jobs(jobs_for(planned, suspects), preparer, record) for _ in range(RECHECKS)
            ]
            preparer.close()
            for number, work in enumerate(rounds, 1):
                progress.announce(f"Measuring the suspects again, {number} of {RECHECKS}")
                dispatch_work(work, fleet, cache, record, progress, deadline)
        except (RunEnded, ClusterError, NothingToDo) as ending:
            if detached and isinstance(ending, HeadLost | HeadUnreachable):
                raise
            log.warning("Not every suspect was measured again: %s", ending)


def as_rechecks(rows: Sequence[Row], suspects: Suspects) -> list[Row]:
    """File each row under the measurement that it repeats, unless its model or version differs."""
    kept = []
    for row in (row for row in rows if row["series_id"] in suspects):
        first, _ = suspects[row["series_id"]]
        if all(
            row[key] == first[key] for key in ("model_hash", "settings_hash", "backend_version")
        ):
            identity = {key: first[key] for key in ("run_id", "measurement_id", "attempt")}
            kept.append(row | identity | {"log": None})
        else:
            log.warning(
                "%s has changed since it was measured, so its recheck is void", row["model"]
            )
    return kept


def check_with_rechecks(
    path: Path,
    run_id: str,
    options: CheckOptions,
    remeasure: Callable[[Store, Suspects], None] | None,
) -> CheckResult:
    """Judge a run that has just ended. `remeasure` adds the suspects' rechecks to the store.

    What they leave unclear is measured again, and fails the check if it stays so.
    """
    store, options = Store.open(path), replace(options, run=run_id, strict=True)
    result = check_run(store, options)
    for number in range(ROUNDS):
        doubts = still_in_doubt(result.findings, number)
        if not (remeasure and (suspects := suspects_among(doubts))):
            break
        rebuilt = sum(anew for _, anew in suspects.values())
        say(f"Suspects to measure again: {len(suspects)}, {rebuilt} of them on new engines")
        remeasure(store, suspects)
        result = check_run(store, options)
    write_ci_files(result, options)
    return result
