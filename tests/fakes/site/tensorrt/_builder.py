"""Check a network against its configuration, place its layers, and serialize it."""

import json
import os
import pickle

import numpy as np

from ._calibration import calibrate
from ._callbacks import refuse
from ._config import _Config, _Profile
from ._enums import (
    DeviceType,
)
from ._host import cpu_session, gpu_name, inject, start, tf32_override
from ._layers import fuse, log_placement
from ._network import _Network
from ._runtime import Runtime
from ._version import MAJOR, __version__

_ON_A_DLA = {"Conv", "Relu", "Add", "MatMul", "Cast", "QuantizeLinear", "DequantizeLinear"}


class Builder:
    def __init__(self, logger):
        start(logger)
        self._logger = logger

    create_network = _Network
    create_optimization_profile = _Profile

    def create_builder_config(self):
        return _Config(self._logger)

    def build_serialized_network(self, network, config):
        flags = sorted(flag.name for flag in config._flags)
        if inject("build", self._logger):
            return None
        if network.strong and {"FP16", "INT8", "BF16"} & set(flags):
            return refuse(self._logger, "a strongly typed network takes no precision flags")
        open_inputs = [t for t in network.inputs if t.is_shape_tensor or -1 in t.shape]
        for profile in config._profiles or [_Profile()]:
            for tensor in open_inputs:
                if tensor.name not in (
                    profile.values if tensor.is_shape_tensor else profile.shapes
                ):
                    return refuse(self._logger, f"{tensor.name} is missing from a profile")
            for end in range(3):
                if problem := _problem_at(network, profile, end):
                    return refuse(self._logger, problem)
        tensors, on_dla = [*network.inputs, *network.outputs], set()
        if network.strong and any(tensor.dtype != tensor._parsed_as for tensor in tensors):
            return refuse(self._logger, "a strongly typed network keeps its types")
        if config.default_device_type is DeviceType.DLA:
            if problem := _dla_problem(network, config, flags):
                return refuse(self._logger, problem)
            on_dla = _ON_A_DLA if config.DLA_core < Runtime.num_DLA_cores else set()
        # The DLA's compiler may refuse what the builder took for a candidate.
        accepted = on_dla - set(os.environ.get("FAKE_DLA_REFUSES", "").split())
        layers = fuse(network, flags, accepted)
        if config.default_device_type is DeviceType.DLA:
            fallen = [layer.name for layer in layers if layer.kind != "DLA"]
            if fallen and "GPU_FALLBACK" not in flags:
                return refuse(self._logger, f"{fallen[0]} is not supported on DLA")
            if "DIRECT_IO" in flags and any(tensor._layout.name == "LINEAR" for tensor in tensors):
                return refuse(self._logger, "kDIRECT_IO has no conformant implementation")
            log_placement(self._logger, network, on_dla, layers)
        batches = 0
        if "INT8" in flags and "DequantizeLinear" not in network.operators:
            batches = calibrate(network, config)
            if batches is None:
                return refuse(self._logger, "an input is bound to nullptr")
        settings = {
            "flags": flags,
            "strongly_typed": network.strong,
            "pools": config._pools,
            "level": getattr(config, "builder_optimization_level", None),
            "aux_streams": getattr(config, "max_aux_streams", None),
            "pinned": {
                layer.name: layer.precision.name for layer in network.layers if layer.precision
            },
            "calibration_batches": batches,
        }
        picked = config._timings._pick(network.operators)
        if os.environ.get("FAKE_TRIPS_OVER") in picked.values():
            return refuse(self._logger, "Internal Error (Assertion failed: no such tactic)")
        print("picked", json.dumps(picked))
        print("built for DLA core", config.DLA_core)
        print("built with", json.dumps(settings))
        kept = network.model, network.inputs, network.outputs, network.operators, config._profiles
        return b"ftrt" + pickle.dumps(
            (__version__, gpu_name(), tf32_override(), flags, layers, *kept)
        )


def _dla_problem(network, config, flags):
    ranges = [ends for profile in config._profiles for ends in profile.shapes.values()]
    if config.DLA_core < 0 or any(low != high for low, _, high in ranges):
        return "a DLA needs a core and static shapes"
    if MAJOR == 11:
        return None if network._adjusted and "Cast" in network.operators else "not made for a DLA"
    if network.strong or "QuantizeLinear" in network.operators or "BF16" in flags:
        return "this version's DLA takes neither strong types, Q/DQ nodes nor bf16"
    return None if {"FP16", "INT8"} & set(flags) else "a DLA needs fp16 or int8"


def _problem_at(network, profile, end):
    feed, named = {}, {}
    for tensor in network.inputs:
        shape = profile.shapes[tensor.name][end] if tensor.name in profile.shapes else tensor.shape
        if any(n and named.setdefault(n, size) != size for n, size in zip(tensor.names, shape)):
            return "dimensions with one name must be equal"
        values = profile.values[tensor.name][end] if tensor.is_shape_tensor else 0
        feed[tensor.name] = np.full(shape, values, tensor.real_type)
    try:
        cpu_session(network.model).run(None, feed)
    except Exception as error:
        return f"the profile violates shape constraints: {error}"
    return None
