"""A small convolutional network, for `demo` and `doctor`."""

from __future__ import annotations

from pathlib import Path

import numpy as np
from onnx import TensorProto, helper, numpy_helper

SIDE = 64


def write_convnet(path: Path) -> Path:
    random = np.random.default_rng(0)

    def weight(name: str, *shape: int) -> TensorProto:
        values = random.normal(0, np.sqrt(2 / np.prod(shape[1:])), shape)
        return numpy_helper.from_array(values.astype(np.float32), name)

    nodes, weights, flowing = [], [weight("classes", 16, 64)], "images"
    for index, (taken, made) in enumerate([(3, 16), (16, 32), (32, 64)]):
        kernel, conv, relu = (f"{kind}{index}" for kind in ("kernel", "conv", "relu"))
        weights.append(weight(kernel, made, taken, 3, 3))
        window = {"kernel_shape": [3, 3], "pads": [1] * 4, "strides": [2, 2]}
        nodes.append(
            helper.make_node("Conv", [flowing, kernel], [conv], conv, None, None, None, **window)
        )
        nodes.append(helper.make_node("Relu", [conv], [relu], relu))
        flowing = relu
    nodes += [
        helper.make_node("GlobalAveragePool", [flowing], ["pooled"], "pool"),
        helper.make_node("Flatten", ["pooled"], ["features"], "flatten"),
        helper.make_node("Gemm", ["features", "classes"], ["logits"], "classify", transB=1),
    ]
    images = helper.make_tensor_value_info("images", TensorProto.FLOAT, ["batch", 3, SIDE, SIDE])
    logits = helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["batch", 16])
    graph = helper.make_graph(nodes, "convnet", [images], [logits], weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    path.write_bytes(model.SerializeToString())
    return path
