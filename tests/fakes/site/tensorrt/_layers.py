"""An engine's layers: how nodes fuse, their types, and what the log and the inspector tell."""

import itertools
from collections import namedtuple

from ._callbacks import ILogger
from ._version import MAJOR

Layer = namedtuple("Layer", "name kind precision kernels")
_MATRIX = ("Conv", "MatMul", "Gemm")
_IN_KERNELS = {"Int8": "i8f32_i8i32", "Half": "f16f16_f16f16", "Float": "f32f32_tf32f32"}


def fuse(network, flags, on_dla):
    """Up to version 9, all of a transformer but its convolutions is one Myelin layer."""
    transformer = bool({"Softmax", "LayerNormalization"} & set(network.operators))

    def place(node):
        compiled = transformer and node[1] != "Conv"
        return "DLA" if node[1] in on_dla else "Myelin" if compiled and MAJOR < 10 else None

    def described(layer, operator):
        calibrated = "INT8" in flags and "DequantizeLinear" not in network.operators
        if layer.precision:
            precision = layer.precision.name.title()
        elif layer._quantized or (calibrated and (operator == "Conv" or not transformer)):
            precision = "Int8"
        else:
            precision = "Half" if "FP16" in flags or "Cast" in network.operators else "Float"
        work = f"xmma_gemm_{_IN_KERNELS[precision]}" if operator in _MATRIX else "pointwise"
        return Layer(layer.name, operator, precision, [f"sm80_{work}_execute_kernel_trt"])

    layers = []
    for kind, nodes in itertools.groupby(zip(network.layers, network.operators), place):
        run = [described(*node) for node in nodes]
        ends = "...".join(dict.fromkeys((run[0].name, run[-1].name)))
        kernels = [kernel for layer in run for kernel in layer.kernels]
        layers += [Layer(f"{{ForeignNode[{ends}]}}", kind, "Float", kernels)] if kind else run
    return layers


def log_placement(logger, network, candidates, layers):
    """Version 8 lists what was compiled. Later ones list candidates, and then compile them."""
    subgraphs = [layer.name for layer in layers if layer.kind == "DLA"]
    nodes = [(layer.name, operator) for layer, operator in zip(network.layers, network.operators)]
    if MAJOR == 8:
        on_dla, after = subgraphs, []
        on_gpu = [(layer.name, layer.kind) for layer in layers if layer.kind != "DLA"]
    else:
        on_dla = [name for name, operator in nodes if operator in candidates]
        on_gpu = [node for node in nodes if node[1] not in candidates]
        after = [f"{name} successfully offloaded to DLA.\n\tMemory: 1 MiB" for name in subgraphs]
        after.append(f"\tNumber of DLA node candidates offloaded : {len(subgraphs)} out of 2")
    for line in (
        "---------- Layers Running on DLA ----------",
        *(f"[DlaLayer] {name}" for name in on_dla),
        "---------- Layers Running on GPU ----------",
        *(f"[GpuLayer] {kind.upper()}: {name}" for name, kind in on_gpu),
        *after,
    ):
        logger.log(ILogger.Severity.INFO if MAJOR == 8 else ILogger.Severity.VERBOSE, line)


def inspect(layer, with_types):
    key = "Datatype" if MAJOR == 11 else "Format/Datatype"
    kind = layer.precision if with_types else "N/A due to dynamic shapes"
    found = {"Name": layer.name, "LayerType": layer.kind, "Inputs": [{key: kind}]}
    if layer.kind in _MATRIX:
        found["TacticName"] = layer.kernels[0].rpartition("_execute")[0]
    return found
