"""A model's ONNX nodes, as the store keeps them, and how they connect."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from results.schema import Row

QUANTIZABLE = frozenset({"Conv", "ConvTranspose", "Gemm", "MatMul"})
_OPERATOR_IN_NAME = re.compile(r"(?:^|/)([A-Z][A-Za-z0-9]*)(?:_clone)?(?:_\d+)*$")


@dataclass(frozen=True)
class Node:
    name: str
    operator: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    position: int


class Graph:
    """With no nodes, it stands for a model that is known only by the names in a profile."""

    def __init__(self, rows: Iterable[Row] = (), inputs: Collection[str] = ()) -> None:
        self.nodes = [
            Node(row["name"], row["operator"], tuple(row["inputs"]), tuple(row["outputs"]), index)
            for index, row in enumerate(rows)
        ]
        self.named = {node.name: node for node in self.nodes}
        self.operations = [node for node in self.nodes if node.operator != "Constant"]
        self.producer = {name: node for node in self.nodes for name in node.outputs if name}
        readers = defaultdict(list)
        for node in self.nodes:
            for name in filter(None, dict.fromkeys(node.inputs)):
                readers[name].append(node)
        self.readers: dict[str, list[Node]] = dict(readers)
        # The node table does not tell weights from inputs. Unless told, any of them may be either.
        sources = self.readers.keys() - self.producer.keys()
        self._doubtful = sources if sources.isdisjoint(inputs) else set()
        self.varying = self._downstream(self._doubtful | set(inputs))

    def _downstream(self, varying: set[str]) -> set[str]:
        for node in self.nodes:
            # A subgraph reads outer tensors that its node does not list.
            if node.operator in ("If", "Loop", "Scan") or varying.intersection(node.inputs):
                varying.update(node.outputs)
        return varying

    def computes(self, node: Node) -> bool:
        """False for what a builder folds into constants."""
        return not self.varying.isdisjoint(node.outputs)

    def parents(self, node: Node) -> list[Node]:
        return [self.producer[name] for name in node.inputs if name in self.producer]

    def children(self, node: Node) -> list[Node]:
        return [reader for name in node.outputs for reader in self.readers.get(name, ())]

    def operator(self, name: str) -> str | None:
        """Exporters name a node after its operator, which serves where there is no graph."""
        if name in self.named:
            return self.named[name].operator
        found = None if "..." in name else _OPERATOR_IN_NAME.search(name)
        return found[1] if found else None

    def leading(self, names: Iterable[str]) -> list[str]:
        """The nodes that do most of a fused layer's work: its matrix products, if it has any."""
        names = list(names)
        return [name for name in names if self.operator(name) in QUANTIZABLE] or names

    def is_quantizable(self, name: str) -> bool:
        node = self.named.get(name)
        if node and node.operator == "MatMul" and node.inputs[1] not in self._doubtful:
            return node.inputs[1] not in self.varying
        return self.operator(name) in QUANTIZABLE
