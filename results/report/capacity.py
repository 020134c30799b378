"""The report's section on capacity: each search's result, and its share of the highest."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

from agents.worker.contract import Status
from results.compare.cells import RatioVerdict, verdict
from results.procure.assessment import unproven
from results.report import words
from results.report.ranking import Point
from results.report.words import Sentence, count, number
from results.rows import grouped
from results.schema import Row
from results.shapes import parse_spec
from results.statistics import Allowance, cost_of
from results.steering import steering_values
from results.work import asked_shapes, work_of

_MOST_TOLD = 4
_UNSAID = dict.fromkeys(
    ("profile", "file")
)  # A sentence names the limit, and is of the newest file.


@dataclass(frozen=True)
class Entry:
    """One search, beside the best of its model's file at the same limit and request."""

    point: Point
    is_best: bool = False
    share: float | None = None  # Its capacity over the best one's.
    verdict: RatioVerdict | None = None

    @property
    def row(self) -> Row:
        return self.point.row


@dataclass(frozen=True)
class Capacities:
    """The section's lines, and its sentences for the findings."""

    entries: list[Entry]
    sentences: list[Sentence]


def capacities(
    rows: Sequence[Row], models: Sequence[str], allow_unchecked: bool, allowance: Allowance
) -> Capacities:
    """Rank the capacity rows. `models` orders the lines."""
    rank = {model: position for position, model in enumerate(models)}

    def order(own: list[Row]) -> tuple[object, ...]:
        return rank[words.model(own[0])], own[0]["is_older"], own[0]["capacity_limit_ms"]

    cases = [
        list(_ranked(own, allow_unchecked, allowance))
        for own in sorted(grouped(rows, _case), key=order)
    ]
    told = [case for case in cases if not case[0].point.excluded]
    sentences = list(map(_sentence, told[:_MOST_TOLD]))
    if more := len(told[_MOST_TOLD:]):
        sentences.append(Sentence("", f"Capacity has {count(more, 'more workload')}.", "capacity"))
    return Capacities([entry for case in cases for entry in case], sentences)


def _case(row: Row) -> Hashable:
    request = frozenset(parse_spec(asked_shapes(row) or "").items())
    return row["model"], work_of(row), row["capacity_limit_ms"], request, steering_values(row)


def _ranked(rows: Sequence[Row], allow_unchecked: bool, allowance: Allowance) -> Iterator[Entry]:
    def excluded(row: Row) -> str | None:
        if row["status"] != Status.OK or row["capacity_per_s"] is None:
            return row["reason"] or row["status"]
        if row["is_older"]:
            return "measured before the model's content changed"
        return None if allow_unchecked else unproven(row)

    points = [Point((row,), words.model(row), excluded(row), None, None) for row in rows]
    points.sort(key=lambda point: (bool(point.excluded), -(point.row["capacity_per_s"] or 0)))
    best = points[0].row
    for point in points:
        row, theirs = point.row, cost_of(best)
        if point.excluded or not theirs or row is best:
            yield Entry(point, is_best=row is best and bool(theirs) and not point.excluded)
        elif ours := cost_of(row):
            ratio = ours.over(theirs).widened(*allowance.between([row], [best]))
            yield Entry(point, share=1 / ratio.value, verdict=verdict(ratio))
        else:
            yield Entry(point, share=0, verdict=RatioVerdict.SLOWER)


def _sentence(case: Sequence[Entry]) -> Sentence:
    first, *others = (entry for entry in case if not entry.point.excluded)
    row = first.row
    model, limit = words.model(row), f"a p99 of {row['capacity_limit_ms']:g} ms"
    if not first.is_best:
        rest = f"Even a light load misses it, at {words.shape(row)}."
        return Sentence(f"{model}: no load is served within {limit}.", rest, "capacity", True)
    lead = f"{model}: up to {number(row['capacity_per_s'])} requests/s within {limit}."
    rest = f"That is {words.setup(row | _UNSAID)}"
    if others:
        second, name = others[0], words.setup(others[0].row | _UNSAID, row)
        is_behind = second.verdict is RatioVerdict.SLOWER
        rest += (
            f"; {name} holds {second.share:.0%} of that"
            if is_behind
            else f", though not clearly ahead of {name}"
        )
    return Sentence(lead, rest + ".", "capacity")
