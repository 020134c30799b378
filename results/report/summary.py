"""Write the sentences with which a report opens, under the heading "Findings"."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from agents.worker.contract import Status
from results.compare.cases import compare
from results.compare.cells import RatioVerdict, verdict
from results.compare.summary import summarize
from results.report import words
from results.report.capacity import Capacities
from results.report.checks import CampaignHistory, failing_checks, passing_checks, unchecked
from results.report.ranking import Mark, Point, contenders, fp32_first
from results.report.sections import WITHOUT_IMPORTS, CostSection
from results.report.words import Sentence, count, number
from results.rows import conditions_of, grouped
from results.schema import Row
from results.statistics import Allowance

_MOST_WORKLOADS, _MOST_CANDIDATES = 4, 6
_VERDICTS = {"same": "the same, within 2%"}
# What each condition means for the reader, and whether it puts the numbers in doubt.
_CONDITIONS = {
    "shared": ("another program used the device, so the times may be too long", True),
    "throttled": ("the device lowered its clocks while it was timed", True),
    "noisy": ("the passes disagree, so the intervals are wide", False),
    "enqueue-bound": ("launching sets the pace, so a faster device would gain little", False),
    "transfer-bound": ("the copies set the pace, and the median leaves them out", False),
}
# Each axis is compared within the groups of this column that differ along it.
_COMPARED_WITHIN = {
    "device": "model",
    "backend": "device",
    "precision": "model",
    "profile": "model",
}


def summary_sentences(
    points: Sequence[Point],
    capacities: Capacities,
    campaigns: Sequence[CampaignHistory],
    costs: CostSection | None,
    paced: Sequence[Row],
    allowance: Allowance,
) -> list[Sentence]:
    """Return the whole summary: the purchase, if there is one, and then what needs action."""
    models = {demand.model for demand in costs.load.demands} if costs else set()
    workloads = contenders(points)
    bought = [rivals for rivals in workloads if rivals[0].row["model"] in models]
    others = [rivals for rivals in workloads if rivals[0].row["model"] not in models]
    comparisons = list(_comparisons(points, allowance))
    unrankable = "No row can be ranked.", "None is both measured here and known to be accurate."
    winners = list(_winners(others, allowance))
    if points and not workloads:
        winners = [Sentence(*unrankable, "measurements")]
    every = [*points, *(entry.point for entry in capacities.entries)]
    means = [sentence for sentence in comparisons if not sentence.alarming]
    passed, unjudged = list(passing_checks(campaigns)), list(unchecked(campaigns))
    return [
        *(_purchase(costs) if costs else ()),
        *_winners(bought, allowance),
        *failing_checks(campaigns),
        *(sentence for sentence in comparisons if sentence.alarming),
        # One campaign's pass must not be taken for that of another, in which nothing was judged.
        *(unjudged + passed if passed else ()),
        *capacities.sentences,
        *(means + winners if bought else winners + means),
        *(() if passed else unjudged),
        *_paced_loads(paced),
        *_exclusions(every),
        *_conditions([row for point in every for row in point.rows]),
    ]


def _purchase(costs: CostSection) -> Iterator[Sentence]:
    load, *answer = costs.headline
    if costs.offers and costs.offers[0].cost:
        lead, *rest = answer
        rest += (f"{o.product.name} may be as cheap." for o in costs.offers if o.overlaps_best)
        yield Sentence(lead, " ".join([load, *rest]), "cost")
    else:
        rest = [load, *answer, *([WITHOUT_IMPORTS] if costs.ignores_imports else ())]
        yield Sentence("No measured device serves the load.", " ".join(rest), "cost", True)


def _winners(workloads: Sequence[list[Point]], allowance: Allowance) -> Iterator[Sentence]:
    yield from (_winner(rivals, allowance) for rivals in workloads[:_MOST_WORKLOADS])
    if (more := len(workloads) - _MOST_WORKLOADS) > 0:
        yield Sentence("", f"The matrix has the best of {count(more, 'more workload')}.", "matrix")


def _winner(rivals: list[Point], allowance: Allowance) -> Sentence:
    first, *others = sorted(rivals, key=lambda point: point.latency)
    most = max(rivals, key=lambda point: point.rate or 0)
    quickest = f"{number(first.latency)} ms {words.figure(first.row, 'median_high_ms')}".strip()
    lead = f"{first.workload}: {quickest} at best, and up to {number(most.rate)} samples/s."
    rest = f"The {'quickest' if others else 'only candidate'} is {words.setup(first.row)}"
    tied = others and verdict(allowance.ratio(first.row, others[0].row)) != "faster"
    if tied:
        rest += f", though not clearly ahead of {words.setup(others[0].row, first.row)}"
    if most is not first:
        rest += f". The most samples come from {words.setup(most.row, None if tied else first.row)}"
    return Sentence(lead, rest + ".", "pareto")


def _comparisons(points: Sequence[Point], allowance: Allowance) -> Iterator[Sentence]:
    """Give the geometric means of `compare` along each axis in which the rows differ."""
    for axis, own in _axes(points):
        cells = compare(own, axis, allowance=allowance)
        summary = summarize(cells)
        names = {cell["candidate"]: _candidate_name(cell, axis) for cell in cells}
        means = [mean for mean in summary.means if mean["ratio"]]
        left_out = sum(map(len, summary.left_out.values()))
        for mean in means[:_MOST_CANDIDATES]:
            yield _geometric_mean(mean, names, axis, left_out)
            yield from _slower_cases(mean, cells, names, axis)
        if (more := len(means) - _MOST_CANDIDATES) > 0:
            yield Sentence("", f"“trtfleet compare --by {axis}” has {more} more.", "matrix")
        if axis == "device":
            for unit in summary.slow_units[:_MOST_CANDIDATES]:
                yield Sentence("A slow unit:", f"{unit}.", "matrix", True)


def _slower_cases(
    mean: Row, cells: Sequence[Row], names: dict[str, str], axis: str
) -> Iterator[Sentence]:
    """State the slowdowns that a mean hides, and all those that a newer version brings."""
    slower = [
        cell
        for cell in cells
        if (cell["candidate"], cell["baseline"]) == (mean["candidate"], mean["baseline"])
        and cell["verdict"] == RatioVerdict.SLOWER
    ]
    if not slower or (axis != "version" and mean["verdict"] == RatioVerdict.SLOWER):
        return
    worst = max(slower, key=lambda cell: cell["ratio"])
    lead = f"{names[mean['candidate']]} is {worst['ratio'] - 1:.0%} slower than "
    lead += f"{names[mean['baseline']]} on {words.model(worst)}."
    rest = f"That is {words.setup(worst)}: {number(worst['median_ms'])} ms"
    if len(slower) > 1:
        rest += f", the worst of {len(slower)} slower cases"
    if worst["caveats"]:
        rest += f"; {worst['caveats']}"
    yield Sentence(lead, rest + ".", "matrix", axis == "version")


def _upgrades(rows: Sequence[Row]) -> Iterator[list[Row]]:
    """Yield the rows of the models that ran on the same versions or runtimes, the oldest first."""

    def version(row: Row) -> tuple[tuple[int, ...], str | None]:
        return tuple(map(int, re.findall(r"\d+", row["backend_version"] or ""))), row["runtime"]

    joined: dict[object, list[Row]] = {}
    for own in grouped(rows, lambda row: (row["backend"], row["model"], row["device"])):
        versions = frozenset(version(row) for row in own if row["status"] == Status.OK)
        if len(versions) > 1:
            joined.setdefault((own[0]["backend"], versions), []).extend(own)
    return (sorted(own, key=lambda row: version(row)[0]) for own in joined.values())


def _axes(points: Sequence[Point]) -> Iterator[tuple[str, list[Row]]]:
    """Yield each axis of `compare` with the rows that differ along it."""
    measured = [point for point in points if not point.row["imported_from"]]
    # An upgrade's slowdown counts even if the rows cannot win, as when their accuracy is waived.
    for group in _upgrades([row for point in measured for row in point.rows]):
        yield "version", group
    rows = [row for point in measured if point.mark is not Mark.UNRANKED for row in point.rows]

    def differing(within: str, *columns: str) -> Iterator[list[Row]]:
        for group in grouped(rows, lambda row: row[within]):
            good = (row for row in group if row["status"] == Status.OK)
            if len({tuple(row[column] for column in columns) for row in good}) > 1:
                yield group

    for axis, within in _COMPARED_WITHIN.items():
        if joined := [row for group in differing(within, axis) for row in group]:
            yield axis, fp32_first(joined)
    # Each device model has its own power modes.
    for group in differing("device_model", "power_mode", "clocks"):
        yield "power_mode", group


def _candidate_name(cell: Row, axis: str) -> str:
    if axis in ("backend", "version"):
        return words.backend(cell)
    name, model = cell["candidate"], cell["device_model"]
    if axis != "device":
        return {"profile": "profile ", "power_mode": f"{model} in "}.get(axis, "") + name
    if pool := re.fullmatch(r"(\d+) x (.*)", name):  # It would read as several at work together.
        return f"{pool[2]} (the mean of {pool[1]} units)"
    return name if not model or model in name else f"{name} ({model})"


def _geometric_mean(mean: Row, names: dict[str, str], axis: str, left_out: int) -> Sentence:
    candidate, baseline = names[mean["candidate"]], names[mean["baseline"]]
    lead = f"{candidate} takes {number(mean['ratio'])} times as long as {baseline}:"
    lead += f" {_VERDICTS.get(mean['verdict'], mean['verdict'])}."
    rest = f"The geometric mean of {count(mean['cases'], 'case')}"
    if mean["ratio_low"]:
        rest += f", with a 95% interval of {number(mean['ratio_low'])}"
        rest += f" to {number(mean['ratio_high'])}"
    if left_out:
        rest += f"; {left_out} left out"
    if caveats := mean["cases_with_caveats"]:
        rest += f"; {caveats} with a caveat, which “trtfleet compare --by {axis}” gives"
    return Sentence(lead, rest + ".", "matrix")


def _paced_loads(paced: Sequence[Row]) -> Iterator[Sentence]:
    if paced:
        kept_up = sum(bool(row["paced_kept_up"]) for row in paced)
        rest = f"{kept_up:,} of {count(len(paced), 'measurement')} kept up."
        yield Sentence("Under paced load:", rest, "paced")


def _exclusions(points: Sequence[Point]) -> Iterator[Sentence]:
    """Count the rows that cannot win: those that are not ok, are imported or are unranked."""
    rows = [row for point in points for row in point.rows]
    if statuses := Counter(row["status"] for row in rows if row["status"] != Status.OK):
        tally = ", ".join(f"{amount:,} {status}" for status, amount in statuses.most_common())
        lead, rest = f"Of {count(len(rows), 'measurement')}: {tally}.", ""
        if Status.INACCURATE in statuses:
            rest = "An inaccurate row keeps its latency, but wins nothing."
        yield Sentence(lead, rest, "failures", set(statuses) != {Status.SKIPPED})
    if imported := sum(bool(row["imported_from"]) for row in rows):
        why = "An import has no interval and no accuracy check, and wins nothing."
        yield Sentence(f"{imported:,} imported.", why, "measurements")
    unranked = (point for point in points if point.mark is Mark.UNRANKED)
    reasons = Counter(point.excluded for point in unranked for _ in point.rows)
    for reason, amount in reasons.most_common():
        yield Sentence(f"{amount:,} unranked:", f"{reason}.", "measurements")


def _conditions(rows: Sequence[Row]) -> Iterator[Sentence]:
    counts = Counter(name for row in rows for name in conditions_of(row))
    for name, (meaning, alarming) in _CONDITIONS.items():
        if counts[name]:
            yield Sentence(f"{counts[name]:,} {name}:", f"{meaning}.", "measurements", alarming)
