"""Decide what other campaigns' runs and acceptances mean for the run that is judged.

Two campaigns can have two models of one name, so other files or settings are no history. But a
campaign takes its name from a file or a folder, and renaming that must not hide a slowdown.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import pyarrow.compute as pc

from results.check import rules
from results.check.findings import Finding, Reason, Verdict
from results.check.history import STATE, accepted_runs, unmeasured
from results.rows import groups_by
from results.schema import Row
from results.store import Store

_HASHES = ("model_hash", "settings_hash")


def own_runs(runs: Sequence[Row]) -> list[str]:
    """Return the ids of the runs of the last one's campaign."""
    return [run["run_id"] for run in runs if run["campaign"] == runs[-1]["campaign"]]


def accepted_elsewhere(store: Store, runs: Sequence[Row], rows: Sequence[Row]) -> dict[str, str]:
    """Return the rows' series whose last accepted run had the same model in another campaign."""
    last, columns = accepted_runs(store, [run["run_id"] for run in runs]), ["series_id", *_HASHES]
    if not (others := set(last.values()) - set(own_runs(runs))):
        return {}
    ours = {tuple(row[key] for key in columns) for row in rows}
    return {
        row["series_id"]: row["run_id"]
        for row in store.table(["run_id", *columns], others).to_pylist()
        if last.get(row["series_id"]) == row["run_id"]
        and tuple(row[key] for key in columns) in ours
    }


def maybe_continued(
    store: Store, runs: Sequence[Row], findings: Sequence[Finding]
) -> Iterator[tuple[list[Row], list[str]]]:
    """Yield rows of the last of `runs`, without their hashes, and the runs that they may continue.

    On its first night a series may continue any campaign. Later, only its campaign's former names.
    """
    if len({run["campaign"] for run in runs}) < 2:
        return
    measured = [finding for finding in findings if not finding.row["imported_from"]]
    former, changed = _former_names(store, runs)
    for rows, campaigns in (
        (_on_first_night(store, runs, measured), {run["campaign"] for run in runs}),
        ([f.row for f in measured if f.row["model"] in changed], {runs[-1]["campaign"], *former}),
    ):
        if unhashed := {row["measurement_id"]: row | dict.fromkeys(_HASHES) for row in rows}:
            yield [*unhashed.values()], [r["run_id"] for r in runs if r["campaign"] in campaigns]


def replaced_campaigns(store: Store, runs: Sequence[Row]) -> set[str]:
    """Return the former names of the last run's campaign, if it has all of their last series."""
    last = {run["campaign"]: run["run_id"] for run in runs}

    def series(campaign: str) -> set[str]:
        return set(store.table(["series_id"], last[campaign])["series_id"].to_pylist())

    former, _ = _former_names(store, runs)
    return {name for name in former if series(name) <= series(runs[-1]["campaign"])}


def _on_first_night(store: Store, runs: Sequence[Row], findings: Sequence[Finding]) -> list[Row]:
    """A series that has never worked lacks a history on its later nights too."""
    if not (rows := [finding.row for finding in findings if finding.lacks_history]):
        return []
    earlier = store.table(STATE, own_runs(runs)[-rules.HISTORY_NIGHTS - 1 :])
    earlier = earlier.filter(~unmeasured(earlier)).filter(pc.field("run_id") != runs[-1]["run_id"])
    tried = set(earlier["series_id"].unique().to_pylist())
    return [row for row in rows if rules.worked(row) or row["series_id"] not in tried]


def _former_names(store: Store, runs: Sequence[Row]) -> tuple[set[str], set[str]]:
    """Find the campaigns that ended before this one began, with one of its first models.

    Return them, and the models that they ever had in another version.
    """
    campaign, first = runs[-1]["campaign"], own_runs(runs)[0]
    last = {run["campaign"]: run["run_id"] for run in runs}
    earlier = runs[: [run["run_id"] for run in runs].index(first)]
    if not (ended := {run["run_id"] for run in earlier} & set(last.values())):
        return set(), set()
    models = _models(store, [*ended, first])
    ours = models.pop(campaign, set())
    former = {name for name, theirs in models.items() if theirs & ours}
    if not former:
        return set(), set()
    ever = _models(store, [run["run_id"] for run in earlier if run["campaign"] in former])
    return former, {model for theirs in ever.values() for model, *_ in theirs - ours}


def _models(store: Store, runs: list[str]) -> dict[str, set[tuple[str, ...]]]:
    """Return each campaign's models in these runs, as their names and hashes."""
    columns = ["campaign", "model", *_HASHES]
    table = store.table(columns, runs, encoded=True).unify_dictionaries()
    distinct = table.group_by(columns).aggregate([]).to_pylist()
    return {
        name: {tuple(row[key] for key in columns[1:]) for row in own if row["model_hash"]}
        for name, own in groups_by(distinct, lambda row: row["campaign"]).items()
    }


def with_doubts(findings: Sequence[Finding], continued: Sequence[Finding]) -> list[Finding]:
    """Add what would fail the check if the rows did continue other campaigns, as `unclear`."""
    rows = {finding.row["measurement_id"]: finding.row for finding in findings}
    found = {finding.key: finding for finding in findings}
    for doubt in continued:
        own = found.get(doubt.key)
        if doubt.is_suspect and not (own and own.verdict is Verdict.REGRESSION):
            if doubt.verdict is Verdict.REGRESSION or rules.fails_though_unclear(doubt, False):
                doubt = replace(doubt, verdict=Verdict.UNCLEAR, reason=Reason.OTHER_CAMPAIGN)
            found[doubt.key] = replace(doubt, row=rows[doubt.row["measurement_id"]])
    judged = {f.row["measurement_id"] for f in found.values() if f.is_suspect}
    return [
        finding
        for finding in found.values()
        if finding.verdict is not Verdict.UNJUDGED or finding.row["measurement_id"] not in judged
    ]
