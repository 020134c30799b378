"""What a webhook is told of a run that has its rows."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Sequence
from typing import Any

from agents.worker.contract import Status
from harness.run.notify import as_text
from results.check.findings import CheckResult, Verdict
from results.check.views import case_name, describe_finding, headline
from results.schema import Row

_MOST_LINES, _MOST_RECORDS = 10, 100


def outcome_message(rows: Sequence[Row], check: CheckResult | None, status: int) -> dict[str, Any]:
    """Return the message about a run that has its rows. Slack shows only its `text`."""
    first, counts = rows[0], Counter(row["status"] for row in rows)
    findings = check.findings if check else []
    regressions = [finding for finding in findings if finding.verdict is Verdict.REGRESSION]
    wrong = [row for row in rows if row["status"] in (Status.FAILED, Status.INACCURATE)]
    tally = ", ".join(f"{count} {name}" for name, count in counts.items())
    failing = (f for f in findings if f.is_suspect or f.verdict is Verdict.ABSENT)
    details = [f"{case_name(f.row)}: {'; '.join(describe_finding(f))}" for f in failing]
    details += [f"{case_name(row)}: {row['status']}: {row['reason']}" for row in wrong]
    lines = [f"{first['campaign']} {'failed' if status else 'passed'}: {tally}"]
    lines += [headline(check) if check else f"Run {first['run_id']}", *details[:_MOST_LINES]]
    if len(details) > _MOST_LINES:
        lines.append(f"and {len(details) - _MOST_LINES} more")
    return {
        **as_text(lines),
        "campaign": first["campaign"],
        "run_id": first["run_id"],
        "labels": json.loads(first["labels"] or "{}"),
        "exit_status": status,
        "rows": dict(counts),
        "check": check and check.outcome,
        "regressions": [finding.record() for finding in regressions[:_MOST_RECORDS]],
    }
