"""Gather the data of the report's sections: matrix, distributions, layers and cost."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from results.compare.cases import IDENTITY, compare
from results.layers import breakdown
from results.layers.reader import LayerReader
from results.procure.answer import Offer, procure
from results.procure.caveats import assumptions
from results.procure.load import Load, Terms
from results.procure.records import offer_records
from results.procure.summary import headline
from results.report import words
from results.report.ranking import Point, fp32_first
from results.rows import grouped
from results.schema import Row
from results.shapes import parse_spec
from results.statistics import Allowance
from results.steering import steering_values
from results.store import Store
from results.work import work_of

_PERCENTILES = (5, 25, 50, 75, 95)
_MOST_PROFILED, _MOST_LAYERS, _MOST_OPERATORS = 40, 15, 10
_ATTEMPT = ("measurement_id", "attempt", "finished_at")
# These columns find the row that a record of `compare` came from.
_ROW_KEY = (*IDENTITY, "batch", "run_id", "imported_from", "median_ms", "reason")
WITHOUT_IMPORTS = "Imported rows are left out. Only “trtfleet procure --allow-unchecked” uses them."


@dataclass(frozen=True)
class MatrixCell:
    """One precision of one case in a model's matrix."""

    row: Row
    point: Point
    compared: Row  # The record of `compare`, with the ratio to the baseline's precision.
    best: bool  # It is the quickest at its shape, among the rows that may win.


@dataclass(frozen=True)
class Matrix:
    """A model's table, with devices, profiles and shapes down, and precisions across."""

    model: str
    precisions: list[str]
    lines: list[dict[str, MatrixCell]]


def matrices(points: Sequence[Point], allowance: Allowance) -> list[Matrix]:
    return [
        _matrix(own, allowance) for own in grouped(points, lambda point: words.model(point.row))
    ]


def _matrix(points: Sequence[Point], allowance: Allowance) -> Matrix:
    def key(row: Row) -> tuple[object, ...]:
        return tuple(row[column] for column in _ROW_KEY)

    def order(line: dict[str, MatrixCell]) -> tuple[object, ...]:
        row = next(iter(line.values())).row
        return words.device(row), words.backend(row), row["batch"] or 0

    owners = {key(row): (row, point) for point in points for row in point.rows}
    ranked = (row for row, point in owners.values() if not point.excluded)
    by_shape = grouped(
        ranked,
        lambda row: (
            frozenset(parse_spec(row["shapes"] or "").items()),
            steering_values(row),
            work_of(row).load,
        ),
    )
    best = {
        min(rivals, key=lambda row: row["median_ms"])["measurement_id"]
        for rivals in by_shape
        if len(rivals) > 1
    }
    rows = fp32_first([row for row, _ in owners.values()])
    lines: dict[int, dict[str, MatrixCell]] = {}
    for compared in compare(rows, "precision", pool=False, allowance=allowance):
        row, point = owners[key(compared)]
        cell = MatrixCell(row, point, compared, row["measurement_id"] in best)
        lines.setdefault(compared["case"], {})[compared["candidate"]] = cell
    precisions = list(dict.fromkeys(name for line in lines.values() for name in line))
    return Matrix(words.model(rows[0]), precisions, sorted(lines.values(), key=order))


def percentiles(store: Store, rows: Sequence[Row]) -> dict[str, list[float]]:
    """Return p5, the quartiles and p95 of all passes' raw samples, by measurement."""
    found = {}
    for own in grouped(rows, lambda row: row["run_id"]):  # One run is in memory at a time.
        ids = pa.array([row["measurement_id"] for row in own], pa.string())
        table = store.tables["samples"].read(own[0]["run_id"])
        table = table.filter(pc.field("measurement_id").isin(ids))
        attempts = table.select(_ATTEMPT).to_pylist()
        passes: dict[tuple[object, ...], list[np.ndarray]] = {}
        for attempt, samples in zip(attempts, table["samples_ms"], strict=True):
            if samples.is_valid and len(samples):
                passes.setdefault(tuple(attempt.values()), []).append(samples.values.to_numpy())
        for row in own:
            arrays = passes.get(tuple(row[column] for column in _ATTEMPT))
            if row["median_ms"] and arrays:
                pooled = np.concatenate(arrays)
                found[row["measurement_id"]] = np.percentile(pooled, _PERCENTILES).tolist()
    return found


@dataclass(frozen=True)
class CostliestLayers:
    """The layers and operators that take the most time in one profiled measurement."""

    row: Row
    statistic: str | None  # What a layer's time is, such as the median.
    count: int  # The number of layers in the whole engine.
    layers: list[Row]
    operators: list[Row]
    cautions: list[str]


def costliest_layers(store: Store, rows: Sequence[Row]) -> tuple[list[CostliestLayers], int]:
    """Summarize the latest rows that have layer times, and count the older ones left out."""
    reader = LayerReader(store, rows)
    profiled = list(filter(reader.has_times, rows))
    found = []
    for row in profiled[-_MOST_PROFILED:]:
        [profile] = reader.profiles(row)
        layers = breakdown.by_layer(profile)
        operators = [operator for operator in breakdown.by_operator(profile) if operator["ms"]]
        operators.sort(key=lambda operator: -operator["ms"])
        top = layers[:_MOST_LAYERS], operators[:_MOST_OPERATORS]
        cautions = list(breakdown.cautions(profile))
        found.append(CostliestLayers(row, profile.statistic, len(layers), *top, cautions))
    return found, len(profiled) - len(found)


@dataclass(frozen=True)
class CostSection:
    """What `procure` answers for a load."""

    load: Load
    offers: list[Offer]
    records: list[list[Row]]  # For each offer, a record for each model of the load.
    assumptions: list[str]
    ignores_imports: bool

    @property
    def headline(self) -> list[str]:
        """The load, and then the answer, in the sentences of `procure`."""
        return list(headline(self.offers, self.load))


def cost_section(
    rows: Sequence[Row], load: Load, terms: Mapping[str, Terms], allow_unchecked: bool
) -> CostSection:
    """Size and price the load. Imported rows win nothing in a report, so they are left out."""
    measured = [row for row in rows if not row["imported_from"]]
    offers = procure(measured, load, terms, allow_unchecked)
    assumed, ignores_imports = list(assumptions(offers, load, measured)), len(measured) < len(rows)
    if ignores_imports:
        assumed.append(WITHOUT_IMPORTS)
    records = [offer_records(offer, load) for offer in offers]
    return CostSection(load, offers, records, assumed, ignores_imports)
