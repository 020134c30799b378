"""Measure what rounding alone does to a model's outputs, by running it with fewer bits.

Only the significand is shortened. An overflow is no rounding, and stays an error of the engine.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto, TensorProto, helper

from agents.worker import tensors
from agents.worker.comparison import compare_outputs
from agents.worker.contract import ROUNDING_SLACK, TENSORS_FILE, OutputErrors
from agents.worker.matching import matched
from agents.worker.tensors import Tensors
from harness.models import reference
from harness.models.flow import Flow, is_plugin
from harness.models.functions import inline_functions
from harness.models.onnx_file import load_skeleton, subgraphs

# Raise it when the same inputs would give another measurement: it is part of the cache key.
REVISION = 3
# The significand's bits at each precision. Long sums lose many of fp32's 24. With the slack, 14
# allow an fp32 engine about 0.6 of the error of TF32.
_BITS = {"fp32": 14, "tf32": 11, "fp16": 11, "bf16": 8}
_EIGHT_BIT = 5  # An int8 range is set by its largest value, so a typical one gets few steps.
_FULL_BITS = 24
# An output is chaotic if rounding as fine as fp32's moves it by this much.
_CHAOS_BITS, _CHAOS = 20, 0.01
_MOST_ROUNDED = 2000  # Tensors. A larger graph has them spread over it.
_MATRIX = {"Conv", "ConvTranspose", "Gemm", "MatMul", "Einsum", "LSTM", "GRU", "RNN", "Attention"}
_COMPARING = {"Greater", "GreaterOrEqual", "Less", "LessOrEqual"}
_RANKING = {"ArgMax", "ArgMin", "TopK"}
_KEEPING_PLACES = {"Identity", "Cast", "Reshape", "Squeeze", "Unsqueeze", "Flatten", "Not"}
_LABELLING = {*_COMPARING, *_RANKING, "Equal", "NonZero", "NonMaxSuppression", "Hardmax", "Unique"}
_FEWEST_LEVELS = 32  # Integers with fewer distinct values may be a mask, however they were made.
_SPLITTER = "trtfleet/splitter"


def bits_of(precision: str) -> int:
    return _BITS.get(precision, _EIGHT_BIT)


@dataclass(frozen=True)
class RoundingModel:
    """A model that rounds to any number of bits, and the nodes that decide its label outputs.

    `amounts` are the outputs whose values are computed and not picked, as an image's pixels are.
    """

    session: Any
    deciders: dict[str, NodeProto]
    amounts: set[str]

    def run(self, inputs: Tensors, names: list[str], bits: int) -> Tensors:
        scores = [name for node in self.deciders.values() for name in node.input]
        names = list(dict.fromkeys([*names, *scores]))
        splitter = np.array(2.0 ** (_FULL_BITS - bits) + 1 if bits < _FULL_BITS else 1, np.float32)
        arrays = reference.run_session(self.session, names, {**inputs, _SPLITTER: splitter})
        return dict(zip(names, arrays, strict=True))


def write_rounding(
    model: Path,
    inputs_file: Path,
    reference_file: Path,
    bits: int,
    reordered: tuple[str, ...],
    batch: int | None,
    folder: Path,
) -> dict[str, Any]:
    """Write how far rounding moves each value, or which labels are near ties.

    Return the errors of each output as a whole, and the names of the chaotic outputs.
    """
    rounding = reference.kept_session(rounding_model, model)
    want, shapes = tensors.load_stored(reference_file)
    few_rows = any(want[name].shape != shapes[name] for name in want)
    inputs = tensors.load_stored(inputs_file)[0] if few_rows else tensors.load(inputs_file)
    if few_rows:
        batch = len(next(iter(want.values())))
    noise, errors = measure(rounding, inputs, want, bits, reordered, batch)
    tensors.save(folder / TENSORS_FILE, noise, shapes)
    chaotic = []
    if any(own.get("rel_error", 0) > _CHAOS for own in errors.values()):
        finely = rounding.run(inputs, list(want), _CHAOS_BITS)
        fine = compare_outputs(finely, want, noise, reordered, batch)
        chaotic = [name for name in want if fine[name].get("rel_error", 0) > _CHAOS]
    return {"errors": errors, "chaotic": chaotic}


def measure(
    rounding: RoundingModel,
    inputs: Tensors,
    want: Tensors,
    bits: int,
    reordered: tuple[str, ...],
    batch: int | None,
) -> tuple[Tensors, dict[str, OutputErrors]]:
    """Return how far rounding moves each value of the reference, and each output as a whole."""
    run = functools.partial(rounding.run, inputs, list(want))
    rounded = run(bits)
    exact = run(_FULL_BITS) if rounding.deciders else {}
    amounts = {
        name: array.astype(np.float64)
        for name, array in want.items()
        if name in rounding.amounts
        and array.dtype.kind in "iu"
        and len(np.unique(array)) >= _FEWEST_LEVELS
    }
    movable = [name for name in reordered if name in want]
    ordered = rounded | matched(rounded, want | amounts, movable, batch or 1)[0]
    noise = {}
    for name, array in want.items():
        decider = rounding.deciders.get(name)
        tied = _near_ties(decider, exact, rounded, bits) if decider else None
        if tied is not None and tied.size == array.size and rounded[name].shape == array.shape:
            noise[name] = tied.reshape(array.shape) | (rounded[name] != array)
        elif name in amounts and ordered[name].shape == array.shape:
            # The least change can move such a value to the next integer.
            noise[name] = np.abs(ordered[name] - amounts[name]) + 0.25
        elif ordered[name].shape == array.shape:
            noise[name] = _movement(ordered[name], array, bits)
    errors = compare_outputs(rounded, want, noise, reordered, batch)
    for name in want:
        if name in noise and noise[name].dtype == bool:
            errors[name].pop("agreement", None)  # Its near ties are known one by one.
    return noise, errors


def _movement(rounded: NDArray[Any], exact: NDArray[Any], bits: int) -> NDArray[Any]:
    if exact.dtype.kind != "f":
        return np.asarray(rounded != exact, np.float32)
    with np.errstate(all="ignore"):
        # The output is rounded too, though never as coarsely as an 8-bit activation.
        moved = np.abs(rounded - exact.astype(np.float32)) + np.abs(exact) * 2.0 ** -max(bits, 8)
        return np.where(np.isfinite(moved), moved, 0).astype(np.float32)


def rounding_model(path: Path) -> RoundingModel:
    model = inline_functions(load_skeleton(path).model)[0]
    flow, graph = Flow(model), model.graph
    values = [*flow.graph.input, *flow.graph.value_info, *flow.graph.output]
    types = {value.name: value.type.tensor_type.elem_type for value in values}
    data = flow.downstream(value.name for value in flow.inputs)
    floats = {name for name in data if types.get(name) == TensorProto.FLOAT}
    nodes = list(type(graph)(node=graph.node).node)
    # A tensor is rounded where it enters one of these nodes, and where it leaves a matrix node.
    chosen = [name for n in nodes if n.op_type in _MATRIX for name in (*n.input, *n.output)]
    chosen = [name for name in dict.fromkeys(chosen) if name in floats]
    chosen = chosen[:: len(chosen) // _MOST_ROUNDED + 1]
    deciding = [node for node in nodes if node.op_type in _COMPARING | _RANKING]
    rounded = {*chosen, *(name for node in deciding for name in node.input if name in floats)}
    makers = {name: node for node in nodes for name in node.output}
    found = {value.name: _decider(value.name, makers, data) for value in graph.output}
    steady = floats - flow.ranked() - flow.selected()  # Other scores may come in any order.
    deciders = {name: node for name, node in found.items() if node and steady & {*node.input}}
    amounts = {value.name for value in graph.output if _is_computed(value.name, makers, data)}

    graph.ClearField("node")
    fed = rounded - set(makers)
    for name in sorted(fed):
        graph.node.extend(_rounding_nodes(name, f"{name}/rounded"))
    for node in nodes:
        node.input[:] = [f"{name}/rounded" if name in fed else name for name in node.input]
        made = [name for name in node.output if name in rounded]
        node.output[:] = [f"{name}/exact" if name in made else name for name in node.output]
        graph.node.append(node)
        for name in made:
            graph.node.extend(_rounding_nodes(f"{name}/exact", name))
    graph.input.append(helper.make_tensor_value_info(_SPLITTER, TensorProto.FLOAT, []))
    scores = {name for node in deciders.values() for name in node.input}
    for name in sorted(scores - {value.name for value in graph.output}):
        graph.output.add(name=name)
    return RoundingModel(reference.cpu_session(path, model.SerializeToString()), deciders, amounts)


def _rounding_nodes(source: str, target: str) -> list[NodeProto]:
    """Return Veltkamp's splitting, which rounds in three operations. What overflows it is kept."""
    scaled, low, high, overflowed = (f"{target}/split{step}" for step in range(4))
    return [
        helper.make_node("Mul", [source, _SPLITTER], [scaled]),
        helper.make_node("Sub", [scaled, source], [low]),
        helper.make_node("Sub", [scaled, low], [high]),
        helper.make_node("IsNaN", [high], [overflowed]),
        helper.make_node("Where", [overflowed, source, high], [target]),
    ]


def _decider(name: str, makers: dict[str, NodeProto], data: set[str]) -> NodeProto | None:
    """Return the node that picks this output's labels, if each label has stayed in its place."""
    while node := makers.get(name):
        if node.op_type in _COMPARING | _RANKING:
            return node if name == node.output[-1] else None
        sources = [source for source in node.input if source in data]
        # Arithmetic with a constant, and a table of names, only call the labels something else.
        renames = node.op_type in ("Add", "Mul") or (
            node.op_type == "Gather" and node.input[0] not in data
        )
        if len(sources) != 1 or not (renames or node.op_type in _KEEPING_PLACES):
            return None
        name = sources[0]
    return None


def _is_computed(name: str, makers: dict[str, NodeProto], data: set[str]) -> bool:
    """Tell whether the values come from matrix layers, with no label among them."""
    sources, seen, computed = [name], {name}, False
    for source in sources:
        if (node := makers.get(source)) is None:
            continue
        if node.op_type in _LABELLING or node.domain or is_plugin(node) or any(subgraphs(node)):
            return False
        computed |= node.op_type in _MATRIX
        if node.op_type not in _MATRIX:
            given = node.input[:1] if node.op_type.startswith("Gather") else node.input
            sources += [other for other in given if other in data and other not in seen]
            seen.update(given)
    return computed


def _near_ties(decider: NodeProto, exact: Tensors, rounded: Tensors, bits: int) -> NDArray[Any]:
    """Mark the decisions whose margin rounding could close."""
    first, *rest = (np.nan_to_num(exact[name]).astype(np.float64) for name in decider.input)
    moved = np.abs(np.nan_to_num(rounded[decider.input[0]]) - first)
    if decider.op_type in _COMPARING:
        margins = np.abs(first - rest[0])
        moved = np.abs(moved + np.abs(np.nan_to_num(rounded[decider.input[1]]) - rest[0]))
        nearest = np.argsort(margins, None)[: max(8, margins.size // 100)]
        return np.asarray(margins <= ROUNDING_SLACK * _rms(moved.ravel()[nearest]))
    options = {entry.name: helper.get_attribute_value(entry) for entry in decider.attribute}
    ranks = decider.op_type == "TopK"
    axis = options.get("axis", -1 if ranks else 0)
    count = int(rest[0].item()) if rest else options.get("k", 1)
    sign = 1 if decider.op_type == "ArgMin" or not options.get("largest", 1) else -1
    first, moved = np.moveaxis(first, axis, -1), np.moveaxis(moved, axis, -1)
    order = np.argsort(sign * first, -1)[..., : count + 1]
    best, moved = np.take_along_axis(first, order, -1), np.take_along_axis(moved, order, -1)
    reach = np.maximum(_rms(moved), np.abs(best[..., :-1]) * 2.0 ** -(bits + 1))
    close = np.zeros((*best.shape[:-1], count + 1), bool)
    close[..., 1 : best.shape[-1]] = np.abs(np.diff(best)) <= ROUNDING_SLACK * reach
    return np.moveaxis(close[..., :-1] | close[..., 1:], -1, axis)


def _rms(values: NDArray[Any]) -> float:
    return float(np.sqrt(np.square(values).mean())) if values.size else 0.0
