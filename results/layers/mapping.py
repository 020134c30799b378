"""Charges each of an engine's layers to ONNX nodes, so that all of its time is accounted for.

A layer that computes nodes is an *owner*. Any other layer, such as a reformat, is charged to the
owners that it serves.
"""

from __future__ import annotations

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from inventory.backends import backend_of
from results.layers import Statistic, names
from results.layers.graph import Graph
from results.layers.names import LayerContent, MappedBy
from results.schema import Row
from results.trtexec.exports import tensors


@dataclass(frozen=True)
class Layer:
    """One layer of an engine, with its time and its ONNX nodes."""

    index: int
    name: str
    operator: str | None
    precision: str | None
    ran_on: str | None
    ms: float
    quartiles: tuple[float, float]  # The first and the third, of its raw times.
    output_size: int | None  # The number of values that it writes.
    nodes: tuple[str, ...]
    owners: tuple[int, ...]  # The layers that share its time evenly: itself, if it has nodes.
    basis: MappedBy | None
    reformat: bool


class Charge(NamedTuple):
    """The `share` of a layer's time that one owner bears."""

    layer: Layer
    owner: Layer
    share: float

    @property
    def ms(self) -> float:
        return self.layer.ms * self.share


@dataclass(frozen=True)
class LayerProfile:
    """A measurement's layers in execution order. With no `statistic`, they were not timed."""

    row: Row
    graph: Graph
    statistic: Statistic | None
    layers: tuple[Layer, ...]

    @cached_property
    def total_ms(self) -> float:
        return math.fsum(layer.ms for layer in self.layers)

    @property
    def reformat_ms(self) -> float:
        return math.fsum(layer.ms for layer in self.layers if layer.reformat)

    @property
    def unattributed_ms(self) -> float:
        return math.fsum(layer.ms for layer in self.layers if not layer.owners)

    def charges(self) -> Iterator[Charge]:
        for layer in self.layers:
            for owner in layer.owners:
                yield Charge(layer, self.layers[owner], 1 / len(layer.owners))


def best_statistic(*engines: Sequence[Row]) -> Statistic | None:
    """Prefer medians, which resist a preempted iteration. An old trtexec exports only means."""
    timed = [layer for layers in engines for layer in layers if layer["mean_ms"] is not None]
    if not timed:
        return None
    has_medians = all(layer["median_ms"] is not None for layer in timed)
    return Statistic.MEDIAN if has_medians else Statistic.MEAN


def map_layers(
    row: Row, stored: Sequence[Row], graph: Graph, statistic: Statistic | None
) -> LayerProfile:
    """Map a measurement's rows of the `layers` table to the nodes of its graph."""
    stored = sorted(stored, key=lambda layer: layer["position"])
    if statistic:  # The inspector also lists layers that did not run, such as other profiles'.
        stored = [layer for layer in stored if layer[f"{statistic}_ms"] is not None]
    contents = _trim_ranges([names.read(layer, graph) for layer in stored])
    operators = [layer["operator"] for layer in stored]
    if backend_of(row["backend"]).layers_are_operators:
        contents = names.with_fused_nodes(contents, operators, graph)
    layers: list[Layer] = []
    for layer, content, (owners, basis) in zip(
        stored, contents, _owners(contents, operators, graph), strict=True
    ):
        ms = layer[f"{statistic}_ms"] if statistic else 0.0
        layers.append(
            Layer(
                index=len(layers),
                name=layer["name"],
                operator=layer["operator"],
                precision=layer["precision"],
                ran_on=layer["ran_on"],
                ms=ms,
                quartiles=_quartiles(layer["samples_ms"], ms),
                output_size=_output_size(layer),
                nodes=content.nodes,
                owners=owners,
                basis=basis,
                reformat=content.reformat,
            )
        )
    return LayerProfile(row, graph, statistic, tuple(layers))


def _trim_ranges(contents: list[LayerContent]) -> list[LayerContent]:
    """Take out of each range the side branches that a named layer or a shorter range holds."""
    ranges = {i: content for i, content in enumerate(contents) if content.basis is MappedBy.RANGE}
    others = (content for i, content in enumerate(contents) if i not in ranges)
    taken = {name for content in others for name in content.nodes}
    trimmed: dict[tuple[str, ...], tuple[str, ...]] = {}
    for nodes in sorted(dict.fromkeys(content.nodes for content in ranges.values()), key=len):
        trimmed[nodes] = tuple(name for name in nodes if name not in taken) or nodes
        taken.update(nodes)
    return [
        replace(content, nodes=trimmed[content.nodes]) if i in ranges else content
        for i, content in enumerate(contents)
    ]


def _owners(
    contents: list[LayerContent], operators: list[str | None], graph: Graph
) -> Iterator[tuple[tuple[int, ...], MappedBy | None]]:
    """Yield each layer's owners, and how they were found."""
    owners = [index for index, content in enumerate(contents) if content.nodes]
    owners_of_node = defaultdict(list)
    for index in owners:
        for name in contents[index].nodes:
            owners_of_node[name].append(index)
    previous: tuple[int, ...] = ()
    passed = 0
    for index, content in enumerate(contents):
        following = tuple(owners[passed : passed + 1])
        if content.nodes:
            previous, passed = (index,), passed + 1
            yield previous, content.basis
        elif readers := _readers(content.converts, index, owners_of_node, graph):
            # ONNX Runtime gives each reader a DequantizeLinear of its own.
            has_one_reader = operators[index] == "DequantizeLinear"
            yield readers[:1] if has_one_reader else readers, MappedBy.CONVERSION
        elif (content.quantizes or (content.reformat and not previous)) and following:
            yield following, MappedBy.CONVERSION
        else:
            yield previous, MappedBy.JOINED if previous else None


def _readers(
    converted: Sequence[str], index: int, owners_of_node: dict[str, list[int]], graph: Graph
) -> tuple[int, ...]:
    """Return the later owners that read the tensors which layer `index` converts."""
    readers = (node.name for tensor in converted for node in graph.readers.get(tensor, ()))
    later = {name: [i for i in owners_of_node.get(name, ()) if i > index] for name in readers}
    waiting = [name for name, owners in later.items() if owners]
    needing = [name for name in waiting if graph.is_quantizable(name)] or waiting
    return tuple(sorted({later[name][0] for name in needing}))


def _quartiles(samples: Sequence[float] | None, ms: float) -> tuple[float, float]:
    if not samples or len(samples) < 2:
        return ms, ms
    low, _, high = statistics.quantiles(samples, method="inclusive")
    return low, high


def _output_size(layer: Row) -> int | None:
    sizes = next(iter(tensors(names.inspected(layer), "Outputs")), {}).get("Dimensions")
    known = isinstance(sizes, list) and all(isinstance(size, int) and size > 0 for size in sizes)
    return math.prod(sizes or ()) if known else None
