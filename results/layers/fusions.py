"""The nodes that ONNX Runtime fuses into a layer without naming them.

Its profile gives a fused layer one node's name, or none. The rest are found in the graph: the
neighbours that no layer names, and that an operator of this kind is known to take in.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence

from results.layers.graph import Graph, Node

_ACTIVATIONS = "Relu Clip LeakyRelu Sigmoid HardSigmoid HardSwish Tanh"
_NORM = "ReduceMean ReduceMean Sub Sub Pow Sqrt Div Mul Add Add"
# A fused operator, the operators of which it always holds one, and what else it may hold.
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
# Lacking a kernel, it runs one of these as the several nameless layers that define it.
_EXPANDED = {"Softmax", "LogSoftmax", "LayerNormalization", "Gelu", "HardSwish", "Mish"}


def complete(
    named: Sequence[tuple[str, ...] | None], operators: Sequence[str | None], graph: Graph
) -> list[tuple[str, ...]]:
    """Each layer's nodes, in graph order. Layers are in execution order; a reformat is None."""
    search = _Search([names or () for names in named], graph)
    completed = []
    expanded: list[Node] = []
    for index, (names, operator) in enumerate(zip(named, operators, strict=True)):
        nodes = [graph.named[name] for name in names or () if name in graph.named]
        kinds = (kind for kind in _FUSIONS if re.fullmatch(kind[0], operator or ""))
        if kind := next(kinds, None):
            nodes = search.grow(index, nodes, set(kind[1].split()), Counter(kind[2].split()))
        elif names == ():
            nodes = expanded = search.nameless(index, _EXPANDED) or expanded
        if names:
            expanded = []
        nodes.sort(key=lambda node: node.position)
        completed.append(tuple(node.name for node in nodes) or names or ())
    return completed


class _Search:
    def __init__(self, named: Sequence[tuple[str, ...]], graph: Graph) -> None:
        self.graph = graph
        layer_of = {name: index for index, names in enumerate(named) for name in names}
        self.free = {n.name for n in graph.nodes if graph.computes(n) and n.name not in layer_of}
        self.ready: dict[str, int] = {}  # The last named layer that each node has to wait for.
        for node in graph.nodes:
            waits = (self.ready.get(parent.name, -1) for parent in graph.parents(node))
            self.ready[node.name] = layer_of.get(node.name, max(waits, default=-1))

    def grow(self, index: int, nodes: list[Node], core: set[str], room: Counter[str]) -> list[Node]:
        nodes = nodes or self.nameless(index, core)
        room -= Counter(node.operator for node in nodes)

        def take(other: Node, is_core: bool = False) -> None:
            can = other.name in self.free and self.ready[other.name] <= index
            if can and (is_core or room[other.operator] > 0):
                room[other.operator] -= 1
                self.free.remove(other.name)
                nodes.append(other)

        # A layer may be named after its last node. The core lies before that, never after it.
        for node in nodes:  # It grows meanwhile.
            for parent in self.graph.parents(node):
                if not any(each.operator in core for each in nodes):
                    take(parent, parent.operator in core)
        for node in nodes:
            for other in (*self.graph.parents(node), *self.graph.children(node)):
                take(other)
        return nodes

    def nameless(self, index: int, core: set[str]) -> list[Node]:
        """Layers run depth first, so this is the one whose inputs were made last."""
        nodes = (self.graph.named[name] for name in self.free)
        able = [node for node in nodes if node.operator in core and self.ready[node.name] < index]
        chosen = sorted(able, key=lambda node: (-self.ready[node.name], node.position))[:1]
        self.free.difference_update(node.name for node in chosen)
        return chosen
