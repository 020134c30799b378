"""What a layer's metadata and name say about the ONNX nodes in it."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from results.layers.graph import Graph, Node
from results.schema import Row

# The share of an engine's names that a graph needs, to be taken for its source.
_FITS = 0.8
_QUANTIZERS = ("QuantizeLinear", "DequantizeLinear")
_CONVERTERS = ("Cast", *_QUANTIZERS)
_REFORMAT = re.compile(
    r"Reformatting CopyNode for |Reorder(?:In|Out)put|.* (?:in|out)put reformatter \d+$"
    r"|.* (?:to|from) nvm$"
)
_ONLY_MOVES = re.compile(r"__myl_(?:Cast?|Resh?|Tran?|Move?)+_")
_DECORATION = re.compile(r" \[profile \d+\]|_myl\d+_\d+$")
_FOREIGN = re.compile(r"\{ForeignNode\[(.*)\]\}")
_SEPARATOR = re.compile(r" \+ | \|\| |, |PWN\(")
_UNNAMED = re.compile(r"\(Unnamed Layer\* \d+\)")
# What TensorRT and ONNX Runtime put before the name of a node or a tensor.
_PREFIX = re.compile(
    r"InsertedPrecisionFreeCast_|fused |node_of_|scale_(?:constant|eltwise)_of_"
    r"|(?:copied_)?(?:reshape|squeeze|unsqueeze|shuffle)(?:_node)?_(?:before|after)_"
)
# What follows a tensor's name in the Cast and Q/DQ nodes that our conversions add.
_ADDED = re.compile(r"(?:_(?:int8|fp8)_\d+)?(?:_(?:fp16|bf16)_*)?_(?:cast|Q|DQ)(?:$|[/_])")
# What follows a node's name in the layers with which ONNX Runtime quantizes its bias.
_BIAS_STEPS = re.compile(r"_(?:scale|bias_(?:div|div_round|int32|dq))$")
# Where there is no graph to ask: weights, tensors, and TensorRT's own layers.
_NOT_A_NODE = re.compile(
    r"^(?:__my|\[trainStation|ONNXTRT_|onnx::|dummy_shape|entry\^|exit\^)|Unnamed Layer"
    r"|\.(?:weight|bias|running_mean|running_var)$|_output_\d+| copy$|_copy_(?:in|out)put$"
    r"|(?:^|/)(?:Constant|Identity)(?:_\d+)?$"
)


@dataclass(frozen=True)
class Reading:
    """`converts` holds the tensors that a layer casts or quantizes, if it does nothing else."""

    nodes: tuple[str, ...] = ()
    basis: str | None = None
    reformat: bool = False
    converts: tuple[str, ...] = ()
    quantizes: bool = False


def inspected(layer: Row) -> dict[str, Any]:
    described: dict[str, Any] = json.loads(layer["inspected"] or "{}")
    return described


def read(layer: Row, graph: Graph) -> Reading:
    name = _DECORATION.sub("", layer["name"])
    if name not in graph.named and _REFORMAT.match(name):
        return Reading(reformat=True)
    listed = _resolve(_metadata(layer), "metadata", layer, graph)
    if listed.nodes or listed.reformat:
        return listed
    if foreign := _FOREIGN.fullmatch(name):
        return _range(foreign[1], graph)
    named = _resolve(list(_parts(name, graph)), "name", layer, graph)
    if named.nodes or named.reformat:
        return named
    moves = _ONLY_MOVES.match(name) or layer["operator"] in ("Reformat", *_CONVERTERS)
    return Reading(reformat=bool(moves))


def fits(layers: Sequence[Row], graph: Graph) -> bool:
    """Whether the engine of these layers was built from this graph, to judge by their names."""
    nameless = Graph()
    nodes = {node for layer in layers for node in read(layer, nameless).nodes}
    names = {end for node in nodes for end in node.split("...")}
    known = sum(any(_look_up(name, graph)) for name in names)
    return bool(graph.nodes and known) and known >= _FITS * len(names)


def _metadata(layer: Row) -> list[str]:
    entries = str(inspected(layer).get("Metadata") or "").split("[ONNX Layer: ")[1:]
    return [entry.rpartition("]")[0] for entry in entries]


def _parts(name: str, graph: Graph) -> Iterator[str]:
    if name in graph.named:
        yield name
        return
    for part in _SEPARATOR.split(name):
        while part.count(")") > part.count("(") and part.endswith(")"):
            part = part[:-1]
        # The GPU's compiler joins names without spaces.
        yield from [part] if part in graph.named else filter(None, part.split("+"))


def _resolve(parts: list[str], basis: str, layer: Row, graph: Graph) -> Reading:
    nodes, converted, quantizes, reformat = [], [], False, False
    for part in parts:
        node, tensor = _look_up(part, graph)
        if graph.operator(node or part) in _QUANTIZERS:  # The model's own Q/DQ nodes.
            quantizes = reformat = True
            converted += _past_quantizers(graph.named[node], graph) if node in graph.named else []
        elif part not in graph.named and (
            _ADDED.search(part) or (tensor and layer["operator"] in _CONVERTERS)
        ):
            reformat, quantizes = True, quantizes or part.endswith(("_Q", "_DQ"))
            converted += [tensor] if tensor else []
        elif node in graph.named and part not in graph.named and _BIAS_STEPS.search(part):
            reformat = True
            converted += graph.named[node].inputs[1:]
        elif node:
            nodes.append(node)
        elif tensor in graph.producer and len(parts) == 1 and layer["operator"] != "Reformat":
            nodes.append(graph.producer[tensor].name)  # ONNX Runtime names a layer by its output.
    if len(nodes) > 1:
        nodes = [n for n in nodes if n not in graph.named or graph.computes(graph.named[n])]
    if nodes:
        return Reading(tuple(dict.fromkeys(nodes)), basis)
    return Reading(reformat=reformat, converts=tuple(converted), quantizes=quantizes)


def _past_quantizers(node: Node, graph: Graph) -> list[str]:
    following = [child for child in graph.children(node) if child.operator in _QUANTIZERS]
    return [*node.outputs, *(name for child in following for name in child.outputs)]


def _look_up(part: str, graph: Graph) -> tuple[str | None, str | None]:
    """The node, or else the tensor, whose name is the longest that this part starts with."""
    if part in graph.named:
        return part, None
    while prefix := _PREFIX.match(part):
        part = part[prefix.end() :]
    if not graph.nodes:
        return (None if _NOT_A_NODE.search(part) else part), None
    if unnamed := _by_index(part, graph):
        return unnamed, None
    ends = [len(part), *reversed([mark.start() for mark in re.finditer(r"[_/ ]", part)])]
    for end in ends:
        start, rest = part[:end], part[end:]
        if re.fullmatch(r"_\d+", rest):  # Conv_1 is another node than Conv.
            continue
        node = start if start in graph.named else None
        tensor = start if start in graph.producer or start in graph.readers else None
        if node or tensor:
            return node, tensor
    return None, None


def _by_index(part: str, graph: Graph) -> str | None:
    """ONNX Runtime calls a nameless node by its operator and index, not counting constants."""
    operator, _, index = part.partition("_")
    if not (index.isascii() and index.isdigit() and int(index) < len(graph.operations)):
        return None
    node = graph.operations[int(index)]
    return node.name if node.operator == operator and node.name in node.outputs else None


def _range(inner: str, graph: Graph) -> Reading:
    first, dots, last = inner.partition("...")
    if not dots:
        parts = list(_parts(inner, graph))
        return _resolve(parts, "name", {"operator": None}, graph)
    if not graph.nodes:
        ends = (_plain_end(first), _plain_end(last))
        return Reading(("...".join(ends),), "unresolved range")
    starts, stops = _positions(first, graph), _positions(last, graph)
    if not (starts and stops):
        return Reading((inner,), "unresolved range")
    within = graph.nodes[min(*starts, *stops) : max(*starts, *stops) + 1]
    return Reading(tuple(node.name for node in within if graph.computes(node)), "range")


def _plain_end(end: str) -> str:
    return " + ".join(part for part in end.split(" + ") if not _UNNAMED.match(part)) or end


def _positions(end: str, graph: Graph) -> list[int]:
    """An end may be a fused layer, or a constant, which stands where it is first read."""
    found = []
    for part in _parts(end, graph):
        name, tensor = _look_up(part, graph)
        node = graph.named.get(name or "") or graph.producer.get(tensor or "")
        if node and graph.computes(node):
            found.append(node.position)
        elif readers := graph.children(node) if node else graph.readers.get(tensor or ""):
            found.append(readers[0].position)
    return found
