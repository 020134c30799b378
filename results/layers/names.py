"""Finds the ONNX nodes in a layer, from its metadata, its name and the known fusions."""

from __future__ import annotations

import bisect
import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any

from results.layers.graph import Graph, Node
from results.schema import Row

# A graph is taken for an engine's source if it has this share of the names in the layers.
_LEAST_SHARE_KNOWN = 0.8
_QUANTIZERS = ("QuantizeLinear", "DequantizeLinear")
_CONVERTERS = ("Cast", *_QUANTIZERS)
_REFORMAT = re.compile(
    r"Reformatting CopyNode for |Reorder(?:In|Out)put|.* (?:in|out)put reformatter \d+$"
    r"|.* (?:to|from) nvm$"
)
_ONLY_MOVES_DATA = re.compile(r"__myl_(?:Cast?|Resh?|Tran?|Move?)+_")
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
_CONVERSION_SUFFIX = re.compile(
    r"(?:_(?:int8|fp8)_\d+)?(?:_(?:fp16|bf16)_*)?_(?:cast|Q|DQ)(?:$|[/_])"
)
# What follows a node's name in the layers with which ONNX Runtime quantizes its bias.
_BIAS_STEPS = re.compile(r"_(?:scale|bias_(?:div|div_round|int32|dq))$")
# Without a graph, these are taken for weights, tensors, and TensorRT's own layers.
_NOT_A_NODE = re.compile(
    r"^(?:__my|\[trainStation|ONNXTRT_|onnx::|dummy_shape|entry\^|exit\^)|Unnamed Layer"
    r"|\.(?:weight|bias|running_mean|running_var)$|_output_\d+| copy$|_copy_(?:in|out)put$"
    r"|(?:^|/)(?:Constant|Identity)(?:_\d+)?$"
)

_ACTIVATIONS = "Relu Clip LeakyRelu Sigmoid HardSigmoid HardSwish Tanh"
_NORM = "ReduceMean ReduceMean Sub Sub Pow Sqrt Div Mul Add Add"
# ONNX Runtime's fused operators: the pattern of the name, the operators of which it always holds
# one (its core), and the others that it may hold, each listed as often as it may occur.
_FUSIONS = (
    (r"(?:Fused|QLinear|NhwcFused)?Conv", "Conv", f"BatchNormalization Mul Add Add {_ACTIVATIONS}"),
    (r"(?:Fused|Q)?Gemm", "Gemm MatMul", f"Add {_ACTIVATIONS}"),
    (r"FusedMatMul", "MatMul", "Div Mul Transpose Transpose"),
    (r"MatMulIntegerToFloat|DynamicQuantizeMatMul|MatMulNBits|QLinearMatMul", "MatMul", "Add"),
    (r"QuickGelu", "Sigmoid", "Mul Mul"),
    (r"(?:Bias|Fast)?Gelu", "Erf Tanh Gelu", "Add Add Add Div Pow Mul Mul Mul Mul"),
    (r"Skip\w*LayerNormalization", "LayerNormalization Sqrt", f"{_NORM} Add Add"),
    (r"\w*LayerNormalization", "LayerNormalization Sqrt", _NORM),
    (r"\w*Attention", "Softmax", "MatMul Add Reshape Transpose " * 5 + "Div Mul"),
)
# Without a kernel for one of these, ONNX Runtime runs it as several nameless layers.
_EXPANDED = {"Softmax", "LogSoftmax", "LayerNormalization", "Gelu", "HardSwish", "Mish"}


class MappedBy(StrEnum):
    """How a layer got its nodes: the values of the `basis` column."""

    METADATA = "metadata"
    NAME = "name"
    RANGE = "range"
    UNRESOLVED_RANGE = "unresolved range"
    GRAPH = "graph"
    CONVERSION = "conversion"
    JOINED = "joined"


@dataclass(frozen=True)
class LayerContent:
    """What a layer computes: either ONNX nodes, or a reformat of data between them.

    If a reformat casts or quantizes tensors that the graph has, `converts` names them.
    """

    nodes: tuple[str, ...] = ()
    basis: MappedBy | None = None
    reformat: bool = False
    converts: tuple[str, ...] = ()
    quantizes: bool = False


def inspected(layer: Row) -> dict[str, Any]:
    """Return what TensorRT's engine inspector said about a stored layer."""
    described: dict[str, Any] = json.loads(layer["inspected"] or "{}")
    return described


def read(layer: Row, graph: Graph) -> LayerContent:
    """Find a stored layer's nodes in its metadata, or else in its name."""
    name = _DECORATION.sub("", layer["name"])
    if name not in graph.named and _REFORMAT.match(name):
        return LayerContent(reformat=True)
    listed = _resolve(_metadata(layer), MappedBy.METADATA, layer["operator"], graph)
    if listed.nodes or listed.reformat:
        return listed
    if foreign := _FOREIGN.fullmatch(name):
        return _range(foreign[1], graph)
    named = _resolve(list(_parts(name, graph)), MappedBy.NAME, layer["operator"], graph)
    if named.nodes or named.reformat:
        return named
    moves = _ONLY_MOVES_DATA.match(name) or layer["operator"] in ("Reformat", *_CONVERTERS)
    return LayerContent(reformat=bool(moves))


def is_built_from(layers: Sequence[Row], graph: Graph) -> bool:
    """Whether the engine of these layers was built from this graph, to judge by their names."""
    no_graph = Graph()
    nodes = {node for layer in layers for node in read(layer, no_graph).nodes}
    names = {end for node in nodes for end in node.split("...")}
    known = sum(any(_look_up(name, graph)) for name in names)
    return bool(graph.nodes and known) and known >= _LEAST_SHARE_KNOWN * len(names)


def _metadata(layer: Row) -> list[str]:
    entries = str(inspected(layer).get("Metadata") or "").split("[ONNX Layer: ")[1:]
    return [entry.rpartition("]")[0] for entry in entries]


def _parts(name: str, graph: Graph) -> Iterator[str]:
    """Split a fused layer's name, such as `A + PWN(B, C)`, into the names in it."""
    if name in graph.named:
        yield name
        return
    for part in _SEPARATOR.split(name):
        while part.count(")") > part.count("(") and part.endswith(")"):
            part = part[:-1]
        # The GPU's compiler joins names without spaces.
        yield from [part] if part in graph.named else filter(None, part.split("+"))


def _resolve(parts: list[str], basis: MappedBy, operator: str | None, graph: Graph) -> LayerContent:
    """Sort the parts of a name into nodes and conversions. `operator` is the layer's own."""
    nodes, converted, quantizes, reformat = [], [], False, False
    for part in parts:
        node, tensor = _look_up(part, graph)
        if graph.operator(node or part) in _QUANTIZERS:  # The model's own Q/DQ nodes.
            quantizes = reformat = True
            converted += _past_quantizers(graph.named[node], graph) if node in graph.named else []
        elif part not in graph.named and (
            _CONVERSION_SUFFIX.search(part) or (tensor and operator in _CONVERTERS)
        ):
            reformat, quantizes = True, quantizes or part.endswith(("_Q", "_DQ"))
            converted += [tensor] if tensor else []
        elif node in graph.named and part not in graph.named and _BIAS_STEPS.search(part):
            reformat = True
            converted += graph.named[node].inputs[1:]
        elif node:
            nodes.append(node)
        elif tensor in graph.producer and len(parts) == 1 and operator != "Reformat":
            nodes.append(graph.producer[tensor].name)  # ONNX Runtime names a layer by its output.
    if len(nodes) > 1:
        known = graph.named
        nodes = [
            name for name in nodes if name not in known or graph.depends_on_inputs(known[name])
        ]
    if nodes:
        return LayerContent(tuple(dict.fromkeys(nodes)), basis)
    return LayerContent(reformat=reformat, converts=tuple(converted), quantizes=quantizes)


def _past_quantizers(node: Node, graph: Graph) -> list[str]:
    """Return the outputs of a Q/DQ node, and those of the Q/DQ nodes that read them."""
    following = [child for child in graph.children(node) if child.operator in _QUANTIZERS]
    return [*node.outputs, *(name for child in following for name in child.outputs)]


def _look_up(part: str, graph: Graph) -> tuple[str | None, str | None]:
    """Return the node and the tensor that have the longest name that this part starts with."""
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
    """Find a nameless node, which ONNX Runtime calls by its operator and index, as in `Conv_3`."""
    operator, _, index = part.partition("_")
    if not (index.isascii() and index.isdigit() and int(index) < len(graph.without_constants)):
        return None
    node = graph.without_constants[int(index)]
    return node.name if node.operator == operator and node.name in node.outputs else None


def _range(inner: str, graph: Graph) -> LayerContent:
    """Return the nodes of `{ForeignNode[First...Last]}`, given the text in its brackets."""
    first, dots, last = inner.partition("...")
    if not dots:
        parts = list(_parts(inner, graph))
        return _resolve(parts, MappedBy.NAME, None, graph)
    if not graph.nodes:
        ends = (_plain_end(first), _plain_end(last))
        return LayerContent(("...".join(ends),), MappedBy.UNRESOLVED_RANGE)
    starts, stops = _positions(first, graph), _positions(last, graph)
    if not (starts and stops):
        return LayerContent((inner,), MappedBy.UNRESOLVED_RANGE)
    within = graph.nodes[min(*starts, *stops) : max(*starts, *stops) + 1]
    return LayerContent(
        tuple(node.name for node in within if graph.depends_on_inputs(node)), MappedBy.RANGE
    )


def _plain_end(end: str) -> str:
    return " + ".join(part for part in end.split(" + ") if not _UNNAMED.match(part)) or end


def _positions(end: str, graph: Graph) -> list[int]:
    """Find one end of a range in the graph. A constant counts as the node that first reads it."""
    found = []
    for part in _parts(end, graph):
        name, tensor = _look_up(part, graph)
        node = graph.named.get(name or "") or graph.producer.get(tensor or "")
        if node and graph.depends_on_inputs(node):
            found.append(graph.position[node])
        elif readers := graph.children(node) if node else graph.readers.get(tensor or ""):
            found.append(graph.position[readers[0]])
    return found


def with_fused_nodes(
    contents: Sequence[LayerContent], operators: Sequence[str | None], graph: Graph
) -> list[LayerContent]:
    """Add the nodes that ONNX Runtime fused into each layer. Layers are in execution order.

    Its profile gives a fused layer one node's name, or none. The rest are found in the graph: the
    neighbours that no layer names, and that an operator of this kind is known to take in.
    """
    search = _FusionSearch(contents, graph)
    completed = []
    expanded: list[Node] = []
    for index, (content, operator) in enumerate(zip(contents, operators, strict=True)):
        nodes = [graph.named[name] for name in content.nodes if name in graph.named]
        fusions = (fusion for fusion in _FUSIONS if re.fullmatch(fusion[0], operator or ""))
        if fusion := next(fusions, None):
            _, core, optional = fusion
            nodes = search.grow(index, nodes, set(core.split()), Counter(optional.split()))
        elif not (content.nodes or content.reformat):
            nodes = expanded = search.claim_core(index, _EXPANDED) or expanded
        if content.nodes:
            expanded = []
        nodes.sort(key=graph.position.__getitem__)
        names = tuple(node.name for node in nodes) or content.nodes
        basis = content.basis or (MappedBy.GRAPH if names else None)
        completed.append(replace(content, nodes=names, basis=basis))
    return completed


class _FusionSearch:
    """Hands out the nodes that no layer names, each to one layer."""

    def __init__(self, contents: Sequence[LayerContent], graph: Graph) -> None:
        self.graph = graph
        layer_of = {name: index for index, content in enumerate(contents) for name in content.nodes}
        self.unclaimed = {node.name for node in graph.nodes if graph.depends_on_inputs(node)}
        self.unclaimed -= layer_of.keys()
        self.ready_after: dict[str, int] = {}  # The last named layer that a node has to wait for.
        for node in graph.nodes:
            waits = (self.ready_after.get(parent.name, -1) for parent in graph.parents(node))
            self.ready_after[node.name] = layer_of.get(node.name, max(waits, default=-1))
        self._by_operator = defaultdict[str, list[Node]](list)  # Unclaimed, in `_rank`'s order.
        for node in sorted((graph.named[name] for name in self.unclaimed), key=self._rank):
            self._by_operator[node.operator].append(node)

    def _rank(self, node: Node) -> tuple[int, int]:
        """Layers run depth first, so of the nodes that are ready, the highest in rank runs next."""
        return self.ready_after[node.name], -self.graph.position[node]

    def grow(self, index: int, nodes: list[Node], core: set[str], room: Counter[str]) -> list[Node]:
        """Extend layer `index` with a `core` node, and with the neighbours that `room` allows."""
        nodes = nodes or self.claim_core(index, core)
        room -= Counter(node.operator for node in nodes)

        def claim(other: Node, is_core: bool = False) -> None:
            available = other.name in self.unclaimed and self.ready_after[other.name] <= index
            if available and (is_core or room[other.operator] > 0):
                room[other.operator] -= 1
                self.unclaimed.remove(other.name)
                nodes.append(other)

        # A layer may be named after its last node. The core lies before that, never after it.
        for node in nodes:  # The list grows meanwhile.
            for parent in self.graph.parents(node):
                if not any(held.operator in core for held in nodes):
                    claim(parent, parent.operator in core)
        for node in nodes:
            for other in (*self.graph.parents(node), *self.graph.children(node)):
                claim(other)
        return nodes

    def claim_core(self, index: int, core: set[str]) -> list[Node]:
        """Give a nameless layer the `core` node whose inputs were made last, if there is one."""
        ready = []
        for operator in core:
            nodes = self._by_operator[operator]
            end = bisect.bisect_left(nodes, index, key=lambda node: self.ready_after[node.name])
            while end and nodes[end - 1].name not in self.unclaimed:
                end -= 1
                del nodes[end]
            ready += nodes[end - 1 : end] if end else []
        chosen = sorted(ready, key=self._rank)[-1:]
        self.unclaimed.difference_update(node.name for node in chosen)
        return chosen
