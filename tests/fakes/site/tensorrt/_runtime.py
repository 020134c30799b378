"""Load an engine, and answer questions about it."""

import json
import os
import pickle
import weakref

import fake_layouts

from ._callbacks import refuse
from ._config import _Profile
from ._context import _Context
from ._enums import (
    TensorIOMode,
    TensorLocation,
)
from ._host import cpu_session, gpu_name, inject, start, tf32_override
from ._layers import inspect
from ._plugins import supplies
from ._version import MAJOR, RELEASE, __version__

SCRATCH_BYTES = 48 * 2**20


class Runtime:
    num_DLA_cores, DLA_core = int(os.environ.get("FAKE_DLA_CORES", 0)), -1

    def __init__(self, logger):
        start(logger)
        self._logger = logger

    def deserialize_cuda_engine(self, serialized_engine):
        plan = bytes(serialized_engine)
        if plan[:4] != b"ftrt":
            return refuse(self._logger, "Serialization assertion magicTagRead == kMAGIC_TAG failed")
        version, gpu, *parts = pickle.loads(plan[4:])
        assert self.DLA_core < self.num_DLA_cores
        print("loaded on DLA core", self.DLA_core)
        if gpu != gpu_name():
            return refuse(
                self._logger, "The engine plan file is generated on an incompatible device"
            )
        if version != __version__:
            return refuse(
                self._logger, "Serialization assertion failed. Version tag does not match"
            )
        if "Twist" in parts[-2] and not supplies("Twist"):
            return refuse(self._logger, "Cannot find plugin: Twist, version: 1")
        return None if inject("load", self._logger) else ICudaEngine(self._logger, *parts)


class ICudaEngine:
    def __init__(self, *parts):
        logger, tf32, flags, layers, model, inputs, outputs, operators, profiles = parts
        self.logger, self.flags, self.session = logger, flags, cpu_session(model)
        self.inputs, self.operators, self.profiles = inputs, operators, profiles or [_Profile()]
        self.tensors = {tensor.name: tensor for tensor in (*inputs, *outputs)}
        self.num_io_tensors, self.num_optimization_profiles = len(self.tensors), len(self.profiles)
        self._layers, self._contexts, self._tf32 = layers, weakref.WeakSet(), tf32

    def _layers_of(self, profile):
        mark = f" [profile {profile}]" if profile else ""
        return [layer._replace(name=layer.name + mark) for layer in self._layers]

    def get_tensor_shape(self, name):
        return self.tensors[name].shape

    def get_tensor_profile_shape(self, name, profile_index):
        return self.profiles[profile_index].shapes[name]

    def is_shape_inference_io(self, name):
        return self.tensors[name].is_shape_tensor

    def _components(self, name):
        return fake_layouts.LAYOUTS[self.tensors[name]._layout.name][1]

    if RELEASE > (8, 6, 0):

        def get_tensor_format(self, name, profile_index=0):
            return self.tensors[name]._layout

        def get_tensor_vectorized_dim(self, name, profile_index=0):
            return 1 if self._components(name) > 1 else -1

        def get_tensor_components_per_element(self, name, profile_index=0):
            return self._components(name)

    if MAJOR < 10:
        num_bindings = property(lambda self: len(self.tensors) * len(self.profiles))

        def _bound(self, index):
            return (list(self.tensors) * len(self.profiles))[index]

        def get_binding_index(self, name):
            return list(self.tensors).index(name)

        def get_binding_format(self, index):
            return self.tensors[self._bound(index)]._layout

        def get_binding_vectorized_dim(self, index):
            return 1 if self._components(self._bound(index)) > 1 else -1

        def get_binding_components_per_element(self, index):
            return self._components(self._bound(index))

    if RELEASE < (10, 1):
        device_memory_size = SCRATCH_BYTES
    else:
        device_memory_size_v2 = SCRATCH_BYTES

    def get_tensor_name(self, index):
        return list(self.tensors)[index]

    def get_tensor_mode(self, name):
        return TensorIOMode.INPUT if self.tensors[name] in self.inputs else TensorIOMode.OUTPUT

    def get_tensor_dtype(self, name):
        return self.tensors[name].dtype

    def get_tensor_location(self, name):
        return TensorLocation.HOST if self.tensors[name].is_shape_tensor else TensorLocation.DEVICE

    def create_execution_context(self):
        if self._tf32 != tf32_override():
            said = f"at build {self._tf32} and at execution {tf32_override()}"
            return refuse(
                self.logger, f"Inconsistent setting of NVIDIA_TF32_OVERRIDE env var {said}"
            )
        if MAJOR < 10 and self._contexts:
            return refuse(self.logger, "profile 0 has been chosen by another context")
        context = _Context(self)
        self._contexts.add(context)
        return context

    def create_engine_inspector(self):
        dynamic = any(-1 in tensor.shape for tensor in self.inputs)

        layers = [x for profile in range(len(self.profiles)) for x in self._layers_of(profile)]
        return _Inspector(layers, typed=not dynamic or MAJOR > 9)


class _Inspector:
    def __init__(self, layers, typed):
        self._layers, self._typed, self.execution_context = layers, typed, None

    def get_engine_information(self, format):
        told = self._typed or (self.execution_context and self.execution_context._launched)
        return json.dumps({"Layers": [inspect(layer, told) for layer in self._layers]})
