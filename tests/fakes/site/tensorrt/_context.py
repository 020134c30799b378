"""Bind an engine's tensors, and run it on the fake driver."""

import ctypes
import math
import os
from functools import partial

import fake_layouts
import numpy as np
from fake_cuda import driver

from ._callbacks import refuse
from ._enums import ProfilingVerbosity
from ._host import crash
from ._version import MAJOR, RELEASE


def _raise_without_the_gil(message):
    if RELEASE < (10, 13):
        crash()
    raise RuntimeError(message)


class _InvalidDims:
    def __len__(self):
        return -1

    def __getitem__(self, index):
        raise IndexError


class _Context:
    def __init__(self, engine):
        self._engine, self.active_optimization_profile = engine, 0
        self._shapes, self._addresses, self._allocators, self._results = {}, {}, {}, None
        self.profiler, self.nvtx_verbosity, self._ran = None, ProfilingVerbosity.DETAILED, {}
        self._launched = False
        self._data_dependent = bool({"NonZero", "NonMaxSuppression"} & set(engine.operators))

    def set_optimization_profile_async(self, profile_index, stream_handle):
        if profile_index >= len(self._engine.profiles):
            _raise_without_the_gil("no such profile")
        self.active_optimization_profile, self._shapes = profile_index, {}
        return True

    def set_input_shape(self, name, shape):
        fixed = (tuple(self._engine.tensors[name].shape),) * 3
        low, _, high = self._engine.profiles[self.active_optimization_profile].shapes.get(
            name, fixed
        )
        if not all(a <= n <= b for a, n, b in zip(low, shape, high)):
            return refuse(self._engine.logger, f"{shape} does not satisfy the profile", False)
        self._shapes[name], self._results = tuple(shape), None
        print("bound", name, "as", list(shape))
        return True

    def set_tensor_address(self, name, memory):
        self._addresses[name] = memory
        return True

    def set_output_allocator(self, name, output_allocator):
        assert output_allocator.initialized
        self._allocators[name] = output_allocator
        return True

    def infer_shapes(self):
        if not self._compute():
            _raise_without_the_gil("Error in inferShapes")
        return []

    def get_tensor_shape(self, name):
        if not self._compute():
            if MAJOR > 9:
                raise RuntimeError(f"Could not get shape for tensor '{name}'")
            return _InvalidDims()
        if self._data_dependent:
            return self._ran.get(name, (-1,)) if MAJOR == 8 else (-1,)
        return self._results[name].shape

    def _compute(self):
        if self._results is None:
            feed = {tensor.name: self._read(tensor) for tensor in self._engine.inputs}
            names = [output.name for output in self._engine.session.get_outputs()]
            try:
                self._results = dict(zip(names, self._engine.session.run(None, feed)))
            except Exception as error:
                return refuse(self._engine.logger, f"Internal Error ({error})", False)
        return True

    def get_tensor_strides(self, name):
        shape = self._shapes[name] if name in self._shapes else self._results[name].shape
        return fake_layouts.strides(self._engine.tensors[name]._layout.name, shape)

    def execute_async_v3(self, stream_handle):
        assert stream_handle, "the default stream adds synchronization"
        assert self.nvtx_verbosity is not ProfilingVerbosity.DETAILED, "it slows each launch"
        if self._results is None or self._engine.tensors.keys() - self._addresses.keys():
            return refuse(self._engine.logger, "a shape or an address is not set", False)
        ms = 1 + np.prod(self._shapes[self._engine.inputs[0].name]) / 1000
        layers, self._launched = self._engine._layers_of(self.active_optimization_profile), True
        on_dla = any(layer.kind == "DLA" for layer in layers)
        ms *= 3 if on_dla else 1
        kernels = [kernel for layer in layers for kernel in layer.kernels]
        capturable = not (self._data_dependent or on_dla)
        # A graph keeps what was bound at its capture, unless FAKE_STALE_GRAPHS is set.
        bound = () if "FAKE_STALE_GRAPHS" in os.environ else (self._results, dict(self._addresses))
        driver.launch(partial(self._write_outputs, *bound), ms, stream_handle, capturable, kernels)
        for layer in layers if self.profiler else ():
            self.profiler.report_layer_time(layer.name, ms / len(layers))
        return True

    def _read(self, tensor):
        shape, address = self._shapes[tensor.name], self._addresses[tensor.name]
        size = fake_layouts.store(tensor._layout.name, np.empty(shape, tensor.dtype.value)).nbytes
        assert tensor.is_shape_tensor != (address in driver.memory), "wrong side of the bus"
        raw = ctypes.string_at(
            address if tensor.is_shape_tensor else driver.require(address, size), size
        )
        values = fake_layouts.load(
            tensor._layout.name, np.frombuffer(raw, tensor.dtype.value), shape
        )
        return (values * tensor._scale if tensor._scale else values).astype(tensor.real_type)

    def _write_outputs(self, results=None, addresses=None):
        for name, result in (results or self._results).items():
            tensor = self._engine.tensors[name]
            values = np.rint(result / tensor._scale).clip(-128, 127) if tensor._scale else result
            raw = fake_layouts.store(
                tensor._layout.name, values.astype(tensor.dtype.value)
            ).tobytes()
            address = (addresses or self._addresses)[name]
            if self._data_dependent:
                allocator = self._allocators[name]
                if MAJOR < 10:  # Version 8 asks for the size that the last run gave.
                    last = MAJOR == 8 and self._ran.get(name)
                    size = math.prod(last) * len(raw) // (result.size or 1) if last else len(raw)
                    address = allocator.reallocate_output(name, address, size, 256)
                else:
                    address = allocator.reallocate_output_async(name, address, len(raw), 256, 1)
                allocator.notify_shape(name, result.shape)
                self._ran[name] = result.shape
            ctypes.memmove(driver.require(address, len(raw)), raw, len(raw))
