"""Make the JSON from which the page's script draws charts and filters rows."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping

from results.check.findings import Aspect
from results.columns import COLUMNS, MEDIAN_WITH_INTERVAL
from results.procure.answer import SizedBy
from results.procure.assessment import PowerSource
from results.report import words
from results.report.checks import CampaignHistory
from results.report.ranking import Point, size_of
from results.report.sections import CostliestLayers, CostSection
from results.schema import Row
from results.work import is_capacity

# The page has a filter for each of these.
FILTERS = (words.model, words.device, words.backend, words.precision, words.profile, words.batch)
# The charts label their axes and bars with these.
HEADINGS = {
    name: COLUMNS[name].heading for name in ("median_ms", "samples_per_s", "h2d_ms", "d2h_ms")
}


def measurement(row: Row, point: Point, on_front: bool, percentiles: list[float] | None) -> Row:
    """Describe one row. Of a whole module's rows, only the slowest carries the module's figures."""
    is_lead = row is point.row
    if is_capacity(row):  # The charts are of latency, and a search chose this row's batch.
        row = row | dict.fromkeys((*MEDIAN_WITH_INTERVAL, "p99_ms", "h2d_ms", "d2h_ms"))
    copies = row["h2d_ms"], row["d2h_ms"]
    return {
        **{label.__name__: label(row) for label in (*FILTERS, words.shape)},
        "workload": point.workload,
        "size": size_of(row),
        "mark": point.mark,
        "front": on_front and is_lead,
        "ms": _rounded(row["median_ms"]),
        "low": _rounded(row["median_low_ms"]),
        "high": _rounded(row["median_high_ms"]),
        "p99": _rounded(row["p99_ms"]),
        "rate": _rounded(point.rate) if is_lead else None,
        "perJoule": _rounded(point.per_joule) if is_lead else None,
        "bursts": bool(point.power and point.power.source == PowerSource.BURSTS),
        "copies": _all_rounded(copies) if any(copies) and row["median_ms"] else None,
        "spread": percentiles and _all_rounded(percentiles),
    }


def history(campaign: CampaignHistory, row_numbers: Mapping[str, int]) -> Row:
    """Describe a campaign's runs and series, with the gravest findings first."""
    runs = [run["run_id"] for run in campaign.runs]
    findings = campaign.checked.findings
    judged = {f.row["measurement_id"]: f for f in findings if f.aspect is Aspect.LATENCY}

    def series(measurement_id: str) -> Row:
        medians = _all_rounded(campaign.medians[measurement_id])
        described: Row = {"row": row_numbers[measurement_id], "ms": medians}
        if finding := judged.get(measurement_id):
            since = runs.index(finding.since) if finding.since in runs else None
            described |= {"verdict": finding.verdict, "baseline": _rounded(finding.baseline)}
            described |= {"since": since, "onset": finding.onset}
        return described

    ordered = dict.fromkeys([*judged, *campaign.medians])
    return {
        "runs": runs,
        "times": [f"{run['started_at']:%Y-%m-%d %H:%M:%S}" for run in campaign.runs],
        "series": [series(key) for key in ordered if key in campaign.medians],
    }


def operators(engine: CostliestLayers, row_numbers: Mapping[str, int]) -> Row:
    return {
        "row": row_numbers[engine.row["measurement_id"]],
        "names": [operator["name"][:60] for operator in engine.operators],
        "percent": _all_rounded(operator["percent"] for operator in engine.operators),
    }


def offers(costs: CostSection) -> list[Row]:
    """Describe the offers whose total cost is known."""
    return [
        {
            "name": f"{offer['way']} {offer['units']} x {offer['device_model']}"
            + (" (claimed)" if offer["basis"] == SizedBy.CLAIMED else ""),
            "low": offer["total_cost_low"],
            "high": offer["total_cost_high"],
            "total": offer["total_cost"],
        }
        for offer, *_ in costs.records
        if offer["total_cost"] is not None
    ]


def _rounded(value: float | None) -> float | None:
    return float(f"{value:.5g}") if value is not None and math.isfinite(value) else None


def _all_rounded(values: Iterable[float | None]) -> list[float | None]:
    return list(map(_rounded, values))
