"""What `check` finds in each campaign's latest run, and the history behind it."""

from __future__ import annotations

import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from agents.worker.contract import Status
from results.check.findings import CheckResult, Finding, Reason, Verdict, gravest_first
from results.check.history import read_history
from results.check.options import CheckOptions, CheckScope
from results.check.other_campaigns import own_runs, replaced_campaigns
from results.check.renames import read_renames
from results.check.runs import check_with_merged
from results.check.views import describe_finding, headline
from results.report import words
from results.report.snapshot import namesake
from results.report.words import Sentence, count
from results.rows import grouped, groups_by, is_shared
from results.schema import Row
from results.store import Store
from results.store.merged import merged_behind
from results.work import is_capacity, is_unmeasured

_MOST_CAMPAIGNS, _MOST_TOLD, _MOST_LISTED = 10, 3, 500
_QUIET = (Verdict.STEADY, Verdict.ACCEPTED, Verdict.UNJUDGED)


@dataclass(frozen=True)
class CampaignHistory:
    """The latency of a campaign's series over its runs, and what `check` finds in the latest."""

    name: str
    runs: list[Row]
    medians: dict[str, np.ndarray]  # By measurement: a value for each run, or NaN if not ok.
    checked: CheckResult
    command: str  # It gives that result.

    @property
    def verdicts(self) -> Counter[Verdict]:
        """The number of series with each verdict. A series' gravest finding decides."""
        series = grouped(self.checked.findings, lambda finding: finding.row["measurement_id"])
        return Counter(findings[0].verdict for findings in series)

    @property
    def is_unjudged(self) -> bool:
        """Whether the run has only new or accepted series, as when each run tries other cases."""
        planned = (f for f in self.checked.findings if f.reason is not Reason.NOT_PLANNED)
        return all(f.verdict in (Verdict.UNJUDGED, Verdict.ACCEPTED) for f in planned)

    @property
    def fails(self) -> bool:
        """Whether `check` found something to act on. A first run has only nothing to compare."""
        return not self.is_unjudged and self.checked.outcome.exit_status != 0


def histories(
    store: Store, index: pa.Table, rows: Sequence[Row], where: Sequence[str]
) -> tuple[list[CampaignHistory], int]:
    """Check the latest campaigns in `index`, newest first, and count the older ones left out."""
    runs = store.runs()
    # Imports have no order in time.
    measured = set(index["run_id"].filter(index["imported_from"].is_null()).unique().to_pylist())
    last = {run["campaign"]: at for at, run in enumerate(runs) if run["run_id"] in measured}
    for at in sorted(last.values())[-_MOST_CAMPAIGNS:]:
        for former in replaced_campaigns(store, runs[: at + 1]):  # Its successor is held to it.
            last.pop(former, None)
    own = (row for row in rows if row["series_id"] and not row["imported_from"])
    shown = groups_by(own, lambda row: row["campaign"])
    scope = CheckScope(store, CheckOptions(where=tuple(where)))
    merged = [run for run in merged_behind(store) if run in measured]
    found = [
        _history(
            scope, shown.get(runs[at]["campaign"], []), runs[: at + 1], merged, at == len(runs) - 1
        )
        for at in sorted(last.values(), reverse=True)[:_MOST_CAMPAIGNS]
    ]
    return found, len(last) - len(found)


def _history(
    scope: CheckScope, rows: list[Row], runs: list[Row], merged: list[str], is_latest: bool
) -> CampaignHistory:
    rows = list({(row["series_id"], namesake(row)): row for row in rows}.values())
    rows, nights, medians = [row for row in rows if not is_capacity(row)], [], {}
    if rows:
        past = read_history(
            scope.store, rows, [run["run_id"] for run in runs], renames=read_renames(scope.store)
        )
        nights = [run for run in runs if run["run_id"] in past.runs]
        medians = {
            row["measurement_id"]: values
            for row, values in zip(rows, past.values["median_ms"], strict=True)
            if np.isfinite(values).sum() >= (2 if row["status"] == Status.OK else 1)
        }
    name = runs[-1]["campaign"] or "the run"
    own = set(own_runs(runs)[:-1])
    checked = check_with_merged(scope, runs, [run for run in merged if run in own])
    flags = [word for text in scope.where for word in ("--where", text)]
    if not is_latest or set(merged) - own:
        flags += ["--run", checked.run_id]
    return CampaignHistory(
        name, nights, medians, checked, shlex.join(["trtfleet", "check", *flags])
    )


def notable_findings(campaigns: Sequence[CampaignHistory]) -> tuple[list[Finding], int]:
    """Return the findings that are news, the gravest first, and count those that do not fit."""
    findings = (finding for campaign in campaigns for finding in campaign.checked.findings)
    notable = gravest_first(finding for finding in findings if finding.verdict not in _QUIET)
    return notable[:_MOST_LISTED], len(notable[_MOST_LISTED:])


def findings_by_row(findings: Sequence[Finding], rows: Sequence[Row]) -> dict[str, Finding]:
    """Give each shown measurement its gravest finding, or that of a later untried or shared one."""
    own = {f.row["measurement_id"]: f for f in reversed(findings)}
    unshown = (f for f in reversed(findings) if is_unmeasured(f.row) or is_shared(f.row))
    later = {f.row["series_id"]: f for f in unshown}
    return {
        row["measurement_id"]: finding
        for row in rows
        if (finding := own.get(row["measurement_id"]) or later.get(row["series_id"]))
    }


def failing_checks(campaigns: Sequence[CampaignHistory]) -> Iterator[Sentence]:
    failing = (campaign for campaign in campaigns if campaign.fails)
    return map(_checked, sorted(failing, key=lambda c: -c.checked.outcome.exit_status))


def passing_checks(campaigns: Sequence[CampaignHistory]) -> Iterator[Sentence]:
    return (_checked(c) for c in campaigns if not (c.fails or c.is_unjudged))


def unchecked(campaigns: Sequence[CampaignHistory]) -> Iterator[Sentence]:
    if unjudged := [campaign for campaign in campaigns if campaign.is_unjudged]:
        names = ", ".join(campaign.name for campaign in unjudged)
        rest = f"Nothing in the latest run of {names} has an earlier result to be judged against."
        if any(Verdict.ACCEPTED in campaign.verdicts for campaign in unjudged):
            rest += " An accepted run is its own baseline."
        if dropped := sum(len(campaign.checked.dropped) for campaign in unjudged):
            rest += f" No longer planned, which fails “trtfleet check”: {dropped:,} series."
        yield Sentence("Not checked for regressions.", rest, "history")


def _checked(campaign: CampaignHistory) -> Sentence:
    counts, result = campaign.verdicts, campaign.checked
    total, status = counts.total(), result.outcome.exit_status
    if counts[Verdict.REGRESSION]:
        lead = count(counts[Verdict.REGRESSION], "regression")
    elif counts[Verdict.ABSENT]:
        lead = f"{counts[Verdict.ABSENT]:,} of {total:,} series absent"
    elif counts[Verdict.UNCLEAR]:
        lead = count(counts[Verdict.UNCLEAR], "possible regression")
    elif status:
        lead = "An incomplete check"
    elif unjudged := counts[Verdict.UNJUDGED] + counts[Verdict.ACCEPTED]:
        lead = f"No regression in the {total - unjudged:,} judged of {total:,} series"
    else:
        lead = "No regression"
    rest = f"{headline(result)}. “{campaign.command}” exits {status}."
    bad = [f for f in result.findings if f.verdict not in (*_QUIET, Verdict.FASTER)]
    details = [_told(finding) for finding in bad[:_MOST_TOLD]]
    if len(bad) > _MOST_TOLD:
        details.append(f"And {len(bad) - _MOST_TOLD:,} more, under History.")
    return Sentence(f"{lead} in {campaign.name}.", rest, "history", bool(status), details)


def _told(finding: Finding) -> str:
    what = next(iter(describe_finding(finding)), finding.verdict)
    return f"{words.model(finding.row)}, {words.setup(finding.row)}: {what}"
