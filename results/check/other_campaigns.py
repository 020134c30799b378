"""Find the models that may have come from another campaign, with a new file or new settings.

Their earlier runs are no history, as two campaigns can have two models of one name. But a campaign
takes its name from a file or a folder, and renaming that must not hide a slowdown.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from results.check import rules
from results.check.findings import Finding, Reason, Verdict
from results.rows import groups_by
from results.schema import Row
from results.store import Store

_HASHES = ("model_hash", "settings_hash")


def maybe_continued(
    store: Store, runs: Sequence[Row], findings: Sequence[Finding]
) -> Iterator[tuple[list[Row], list[str]]]:
    """Yield rows of the last of `runs`, without their hashes, and the runs that they may continue.

    A row with no history may continue any campaign. A later one may only continue those that ended
    before its own began, and that had one of its first models.
    """
    ids, campaign = [run["run_id"] for run in runs], runs[-1]["campaign"]
    last = {run["campaign"]: at for at, run in enumerate(runs)}
    if len(last) < 2:
        return
    measured = {f.row["measurement_id"]: f.row for f in findings if not f.row["imported_from"]}
    new = {finding.row["measurement_id"] for finding in findings if finding.lacks_history}
    rows = [row | dict.fromkeys(_HASHES) for row in measured.values()]
    yield [row for row in rows if row["measurement_id"] in new], ids

    first = next(at for at, run in enumerate(runs) if run["campaign"] == campaign)
    if not (ended := [ids[at] for at in last.values() if at < first]):
        return
    columns = ["run_id", "campaign", "model", *_HASHES]
    table = store.table(columns, [*ended, ids[first]]).group_by(columns).aggregate([])
    models = {
        name: {tuple(row[key] for key in columns[2:]) for row in own if row["model_hash"]}
        for name, own in groups_by(table.to_pylist(), lambda row: row["campaign"]).items()
    }
    ours = models.pop(campaign, set())
    former = {name: theirs for name, theirs in models.items() if theirs & ours}
    changed = {model for theirs in former.values() for model, *_ in theirs - ours}
    yield (
        [row for row in rows if row["model"] in changed and row["measurement_id"] not in new],
        [run["run_id"] for run in runs if run["campaign"] in (campaign, *former)],
    )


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
