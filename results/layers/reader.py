"""Read the layers of a store's measurements, each with its model's graph."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

import pyarrow as pa
import pyarrow.compute as pc

from results.errors import ResultsError
from results.layers.graph import Graph
from results.layers.mapping import Profile, best_statistic, map_layers
from results.layers.names import fits
from results.layers.pairs import is_own_file
from results.schema import Row
from results.shapes import parse_spec
from results.store import Store


class LayerReader:
    """`stored` is the store's current rows. `given` is a graph for those that came without one."""

    def __init__(self, store: Store, stored: Sequence[Row], given: Graph | None = None) -> None:
        self._stored, self._given = stored, given
        self._table = cache(lambda name, run_id: store.tables[name].read(run_id))
        folder = store.tables["layers"]
        keys = folder.read(None, [*folder.key, "mean_ms"])
        counts = keys.group_by(["measurement_id", "attempt"]).aggregate([("mean_ms", "count")])
        self._timed = {_key(each): each["mean_ms_count"] > 0 for each in counts.to_pylist()}

    def has_layers(self, row: Row) -> bool:
        return _key(row) in self._timed

    def has_times(self, row: Row) -> bool:
        return self._timed.get(_key(row), False)

    def profiles(self, *rows: Row, statistic: str | None = None) -> list[Profile]:
        """All by one statistic, so that they can be compared."""
        engines = [self._layers(row) for row in rows]
        best = best_statistic(*engines)
        if statistic == "median" and best == "mean":
            raise ResultsError("this profile holds means alone. Leave --statistic out")
        chosen = best and (statistic or best)
        return [
            map_layers(row, layers, self._graph(row, layers), chosen)
            for row, layers in zip(rows, engines, strict=True)
        ]

    def _layers(self, row: Row) -> list[Row]:
        table = self._table("layers", row["run_id"])
        layers = _where(table, "measurement_id", row["measurement_id"])
        layers = [each for each in layers if each["attempt"] == row["attempt"]]
        # Merged stores can hold two attempts with one number, and the row is the later one.
        last = max(each["finished_at"] for each in layers)
        return [each for each in layers if each["finished_at"] == last]

    def _graph(self, row: Row, layers: list[Row]) -> Graph:
        own = self._stored_graph(row)
        if own.nodes and not is_own_file(row):
            return own
        namesakes = {r["model_hash"]: r for r in self._stored if r["model"] == row["model"]}
        others = [self._stored_graph(each) for each in reversed(namesakes.values())]
        graphs = filter(None, (own, self._given, *others))
        return next((graph for graph in graphs if fits(layers, graph)), Graph())

    def _stored_graph(self, row: Row) -> Graph:
        if not row["model_hash"]:
            return Graph()
        nodes = _where(self._table("nodes", row["run_id"]), "model_hash", row["model_hash"])
        nodes.sort(key=lambda node: node["position"])
        return Graph(nodes, parse_spec(row["shapes"] or ""))


def _key(row: Row) -> tuple[str, int]:
    return row["measurement_id"], row["attempt"]


def _where(table: pa.Table, column: str, value: str) -> list[Row]:
    return list(table.filter(pc.field(column) == value).to_pylist())
