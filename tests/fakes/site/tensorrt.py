"""A strict TensorRT 8.5, 8.6, 10 or 11 (FAKE_TENSORRT) that computes with ONNX Runtime on the CPU.

One inference takes 1 ms, and 1 microsecond more for each element of its first input; a DLA takes
three times as long, and has only the operators in `_ON_A_DLA`.
A file in FAKE_CONTROL called `STEP-FAULT` or `STEP-FAULT-once` injects that fault.
"""

import ctypes
import enum
import itertools
import json
import os
import pickle
import signal
import struct
import time
from pathlib import Path
from types import SimpleNamespace

import fake_layouts
import fake_nvml
import numpy as np
from fake_cuda import driver

__version__ = os.environ.get("FAKE_TENSORRT", "11.0.0")
if __version__ == "broken":
    raise ImportError("libnvinfer.so.11: cannot open shared object file")
MAJOR, _MINOR = map(int, __version__.split(".")[:2])
_ON_A_DLA = {"Conv", "Relu", "Add", "MatMul", "Cast", "QuantizeLinear", "DequantizeLinear"}

NetworkDefinitionCreationFlag = enum.IntEnum(
    "NetworkDefinitionCreationFlag",
    {8: ["EXPLICIT_BATCH"], 10: ["EXPLICIT_BATCH", "STRONGLY_TYPED"], 11: ["STRONGLY_TYPED"]}[
        MAJOR
    ],
    start=0,
)
_WEAK = ["FP16", "INT8", "FP8", "OBEY_PRECISION_CONSTRAINTS", "PREFER_PRECISION_CONSTRAINTS"]
BuilderFlag = enum.Enum(
    "BuilderFlag",
    ["TF32", "SPARSE_WEIGHTS", "GPU_FALLBACK", *{8: _WEAK, 10: [*_WEAK, "BF16"], 11: []}[MAJOR]],
)
_NUMPY = {
    "FLOAT": "f4",
    "HALF": "f2",
    "INT8": "i1",
    "UINT8": "u1",
    "INT32": "i4",
    "INT64": "i8",
    "BOOL": "?",
}
DataType = enum.Enum(
    "DataType",
    {name: np.dtype(code) for name, code in _NUMPY.items() if MAJOR > 8 or name != "INT64"},
)
float32, float16, int32 = DataType.FLOAT, DataType.HALF, DataType.INT32
DeviceType = enum.Enum("DeviceType", ["GPU", "DLA"])
OnnxParserFlag = enum.Enum(
    "OnnxParserFlag", ["NATIVE_INSTANCENORM", *["ADJUST_FOR_DLA"] * (MAJOR == 11)]
)
MemoryPoolType = enum.Enum(
    "MemoryPoolType", ["WORKSPACE", "DLA_MANAGED_SRAM", "DLA_LOCAL_DRAM", "DLA_GLOBAL_DRAM"]
)
TensorFormat = enum.IntEnum(
    "TensorFormat", {"LINEAR": 0, "HWC8": 2, "CHW16": 4, "CHW32": 5, "HWC": 8, "DLA_HWC4": 10}
)
LayerType = enum.Enum("LayerType", ["CONSTANT", "IDENTITY"])
ProfilingVerbosity = enum.Enum("ProfilingVerbosity", ["DETAILED"])
TensorIOMode = enum.Enum("TensorIOMode", ["INPUT", "OUTPUT"])
TensorLocation = enum.Enum("TensorLocation", ["DEVICE", "HOST"])
LayerInformationFormat = enum.Enum("LayerInformationFormat", ["JSON"])


class ILogger:
    Severity = enum.IntEnum(
        "Severity", ["INTERNAL_ERROR", "ERROR", "WARNING", "INFO", "VERBOSE"], start=0
    )


class IProfiler:
    pass


class IOutputAllocator:
    def __init__(self):
        self.initialized = True


if MAJOR < 11:

    class IInt8EntropyCalibrator2:
        pass


def init_libnvinfer_plugins(logger, namespace):
    return True


def _refuse(logger, message, result=None):
    logger.log(ILogger.Severity.ERROR, message)
    return result


def _inject(step, logger):
    """Return whether the step has to report a failure."""
    control = Path(os.environ.get("FAKE_CONTROL", "/nonexistent"))
    for path in sorted(control.glob(f"{step}-*")):
        if path.name.endswith("-once"):
            path.unlink()
        fault = path.name.split("-")[1]
        print(f"injected: {fault}", flush=True)
        if fault == "oom":
            return _refuse(logger, "Cuda Runtime (out of memory)", True)
        if fault == "vanish":
            (control / f"vanished-{os.environ['CUDA_VISIBLE_DEVICES']}").touch()
        elif fault == "hang":
            (control / "hanging").write_text(str(os.getpid()))
            time.sleep(600)
        elif fault == "slow":
            with (control / "spans").open("a") as spans:
                start = time.monotonic()
                time.sleep(1)
                print(os.environ["CUDA_VISIBLE_DEVICES"], start, time.monotonic(), file=spans)
        else:
            os.kill(os.getpid(), {"segfault": signal.SIGSEGV, "killed": signal.SIGKILL}[fault])
    return False


def _session(model):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.add_session_config_entry("session.x64quantprecision", "1")
    return onnxruntime.InferenceSession(model, options)


class _Tensor:
    def __init__(self, value, is_shape_tensor):
        import onnx

        tensor = value.type.tensor_type
        self.name, self.is_shape_tensor = value.name, is_shape_tensor
        self.shape = [d.dim_value if d.HasField("dim_value") else -1 for d in tensor.shape.dim]
        self.names = [dim.dim_param for dim in tensor.shape.dim]
        self.real_type = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        self.dtype = int32 if MAJOR == 8 and self.real_type == "i8" else DataType(self.real_type)
        self._parsed_as, self._scale, self.allowed_formats = self.dtype, None, 1

    @property
    def _layout(self):
        return next(each for each in TensorFormat if self.allowed_formats >> each & 1)


class OnnxParser:
    def __init__(self, network, logger):
        self._network, self._logger, self._errors = network, logger, []

    def set_flag(self, flag):
        self._network._adjusted = flag.name == "ADJUST_FOR_DLA"

    num_errors = property(lambda self: len(self._errors))

    def get_error(self, index):
        return self._errors[index]

    def parse_from_file(self, path):
        import onnx

        model = onnx.load(path)
        for index, node in enumerate(model.graph.node):
            if node.domain:
                error = SimpleNamespace(node=lambda i=index: i, desc=lambda: "Plugin not found")
                if MAJOR > 8:
                    error.node_name, error.node_operator = node.name.__str__, node.op_type.__str__
                self._errors.append(error)
                said = f'While parsing node number {index} [{node.op_type} -> "{node.output[0]}"]:'
                _refuse(self._logger, said)
        graph, network = model.graph, self._network
        sizes = {node.input[1] for node in graph.node if node.op_type in ("Expand", "Reshape")}
        weights = {tensor.name for tensor in graph.initializer}
        network.model = model.SerializeToString()
        network.inputs = [_Tensor(v, v.name in sizes) for v in graph.input if v.name not in weights]
        network.outputs = [_Tensor(value, False) for value in graph.output]
        network.operators = [node.op_type for node in graph.node]
        made = SimpleNamespace(dtype=float32)
        network.layers = [
            SimpleNamespace(
                name=node.name or f"node_{index}",
                type=LayerType.IDENTITY,
                precision=None,
                get_output=lambda i: made,
            )
            for index, node in enumerate(graph.node)
        ]
        return not self._errors


class _Network:
    def __init__(self, flags):
        strong = getattr(NetworkDefinitionCreationFlag, "STRONGLY_TYPED", None)
        self.strong = MAJOR == 11 or (strong is not None and bool(flags >> strong & 1))
        assert MAJOR > 8 or flags & 1, "the ONNX parser needs an explicit batch"
        self._adjusted = False

    num_inputs = property(lambda self: len(self.inputs))
    num_outputs = property(lambda self: len(self.outputs))
    num_layers = property(lambda self: len(self.layers))

    def get_input(self, index):
        return self.inputs[index]

    def get_output(self, index):
        return self.outputs[index]

    def get_layer(self, index):
        return self.layers[index]


class _Profile:
    def __init__(self):
        self.shapes, self.values = {}, {}

    def set_shape(self, name, low, opt, high):
        self.shapes[name] = low, opt, high

    def set_shape_input(self, name, low, opt, high):
        self.values[name] = low, opt, high


class _Config:
    __slots__ = (
        "DLA_core",
        "_flags",
        "_pools",
        "_profiles",
        "_timings",
        "default_device_type",
        "profiling_verbosity",
    )
    __slots__ += ("_calibration_profile", "int8_calibrator") if MAJOR < 11 else ()
    __slots__ += ("builder_optimization_level",) if (MAJOR, _MINOR) > (8, 5) else ()

    def __init__(self):
        self._flags, self._profiles, self._pools = {BuilderFlag.TF32}, [], {}
        self.default_device_type, self.DLA_core = DeviceType.GPU, -1
        if "builder_optimization_level" in self.__slots__:
            self.builder_optimization_level = 3

    def set_flag(self, flag):
        self._flags.add(flag)

    def clear_flag(self, flag):
        self._flags.discard(flag)

    def set_memory_pool_limit(self, pool, size):
        assert not pool.name.startswith("DLA") or (size >= 4096 and not size & size - 1)
        self._pools[pool.name] = size

    def add_optimization_profile(self, profile):
        self._profiles.append(profile)
        return len(self._profiles) - 1

    def create_timing_cache(self, blob):
        return SimpleNamespace(serialize=lambda: b"timings" + blob[:7], _seed=blob)

    def set_timing_cache(self, cache, ignore_mismatch):
        self._timings = cache
        return cache._seed[:7] in (b"", b"timings")

    def get_timing_cache(self):
        return self._timings

    if MAJOR < 11:

        def set_calibration_profile(self, profile):
            self._calibration_profile = profile
            return True


class Builder:
    def __init__(self, logger):
        self._logger = logger

    create_network = _Network
    create_builder_config = _Config
    create_optimization_profile = _Profile

    def build_serialized_network(self, network, config):
        flags = sorted(flag.name for flag in config._flags)
        if _inject("build", self._logger):
            return None
        if network.strong and {"FP16", "INT8", "BF16"} & set(flags):
            return _refuse(self._logger, "a strongly typed network takes no precision flags")
        open_inputs = [t for t in network.inputs if t.is_shape_tensor or -1 in t.shape]
        for profile in config._profiles or [_Profile()]:
            for tensor in open_inputs:
                if tensor.name not in (
                    profile.values if tensor.is_shape_tensor else profile.shapes
                ):
                    return _refuse(self._logger, f"{tensor.name} is missing from a profile")
            for end in range(3):
                if problem := _problem_at(network, profile, end):
                    return _refuse(self._logger, problem)
        tensors, on_dla = [*network.inputs, *network.outputs], set()
        if network.strong and any(each.dtype != each._parsed_as for each in tensors):
            return _refuse(self._logger, "a strongly typed network keeps its types")
        if config.default_device_type is DeviceType.DLA:
            if problem := _dla_problem(network, config, flags):
                return _refuse(self._logger, problem)
            on_dla = _ON_A_DLA if config.DLA_core < Runtime.num_DLA_cores else set()
        layers = _fuse(network, on_dla)
        placed = ILogger.Severity.INFO if MAJOR == 8 else ILogger.Severity.VERBOSE
        for name, kind in layers if config.default_device_type is DeviceType.DLA else ():
            if kind != "DLA" and "GPU_FALLBACK" not in flags:
                return _refuse(self._logger, f"{name} is not supported on DLA")
            line = f"[DlaLayer] {name}" if kind == "DLA" else f"[GpuLayer] {kind.upper()}: {name}"
            if MAJOR > 8 and kind == "DLA":
                line = f"{name} successfully offloaded to DLA."
            self._logger.log(placed, line)
        for layer, operator in zip(network.layers, network.operators) if MAJOR > 8 else ():
            if operator in on_dla:
                self._logger.log(placed, f"[DlaLayer] {layer.name}")
        batches = 0
        if "INT8" in flags and "QuantizeLinear" not in network.operators:
            batches = self._calibrate(network, config)
        settings = {
            "flags": flags,
            "strongly_typed": network.strong,
            "pools": config._pools,
            "level": getattr(config, "builder_optimization_level", None),
            "pinned": {each.name: each.precision.name for each in network.layers if each.precision},
            "calibration_batches": batches,
        }
        print("built for DLA core", config.DLA_core)
        print("built with", json.dumps(settings))
        kept = network.model, network.inputs, network.outputs, network.operators, config._profiles
        return b"ftrt" + pickle.dumps((__version__, _gpu(), _tf32(), flags, layers, *kept))

    def _calibrate(self, network, config):
        calibrator, batches = config.int8_calibrator, 0
        cache = calibrator.read_calibration_cache()
        if cache is None:
            session, peaks = _session(network.model), {}
            while addresses := calibrator.get_batch([tensor.name for tensor in network.inputs]):
                batches, feed = batches + 1, {}
                for tensor, address in zip(network.inputs, addresses):
                    dynamic = -1 in tensor.shape
                    profile = config._calibration_profile if dynamic else None
                    shape = profile.shapes[tensor.name][1] if dynamic else tensor.shape
                    fed_as = tensor._parsed_as if tensor.dtype is DataType.INT8 else tensor.dtype
                    values = np.frombuffer(driver.memory[address], fed_as.value).reshape(shape)
                    feed[tensor.name] = values.astype(tensor.real_type)
                outputs = zip((each.name for each in network.outputs), session.run(None, feed))
                for name, values in (*feed.items(), *outputs):
                    peaks[name] = max(peaks.get(name, 0), float(np.abs(values).max()))
            lines = [
                f"{name}: {struct.pack('>f', peak / 127).hex()}" for name, peak in peaks.items()
            ]
            cache = "\n".join(["TRT-fake", *lines]).encode()
            calibrator.write_calibration_cache(memoryview(cache))
        scales = dict(line.rpartition(": ")[::2] for line in cache.decode().splitlines())
        for tensor in (*network.inputs, *network.outputs):
            if tensor.dtype is DataType.INT8 and tensor._parsed_as is float32:
                [tensor._scale] = struct.unpack(">f", bytes.fromhex(scales[tensor.name]))
        return batches


def _tf32():
    return os.environ.get("NVIDIA_TF32_OVERRIDE", "-1")


def _gpu():
    visible = os.environ["CUDA_VISIBLE_DEVICES"]
    return next((g["name"] for g in fake_nvml.gpus() if visible in (g["uuid"], "0")), None)


def _dla_problem(network, config, flags):
    ranges = [ends for profile in config._profiles for ends in profile.shapes.values()]
    if config.DLA_core < 0 or any(low != high for low, _, high in ranges):
        return "a DLA needs a core and static shapes"
    if MAJOR == 11:
        return None if network._adjusted and "Cast" in network.operators else "not made for a DLA"
    if network.strong or "QuantizeLinear" in network.operators or "BF16" in flags:
        return "this version's DLA takes neither strong types, Q/DQ nodes nor bf16"
    return None if {"FP16", "INT8"} & set(flags) else "a DLA needs fp16 or int8"


def _fuse(network, on_dla):
    """The name and the type of each of the engine's layers."""
    layers, nodes = [], zip(network.layers, network.operators)
    for fused, run in itertools.groupby(nodes, lambda node: node[1] in on_dla):
        run = [(layer.name, operator) for layer, operator in run]
        ends = "...".join(dict.fromkeys((run[0][0], run[-1][0])))
        layers += [(f"{{ForeignNode[{ends}]}}", "DLA")] if fused else run
    return layers


def _problem_at(network, profile, end):
    feed, named = {}, {}
    for tensor in network.inputs:
        shape = profile.shapes[tensor.name][end] if tensor.name in profile.shapes else tensor.shape
        if any(n and named.setdefault(n, size) != size for n, size in zip(tensor.names, shape)):
            return "dimensions with one name must be equal"
        values = profile.values[tensor.name][end] if tensor.is_shape_tensor else 0
        feed[tensor.name] = np.full(shape, values, tensor.real_type)
    try:
        _session(network.model).run(None, feed)
    except Exception as error:
        return f"the profile violates shape constraints: {error}"
    return None


class Runtime:
    num_DLA_cores, DLA_core = int(os.environ.get("FAKE_DLA_CORES", 0)), -1

    def __init__(self, logger):
        self._logger = logger

    def deserialize_cuda_engine(self, plan):
        if plan[:4] != b"ftrt":
            return _refuse(
                self._logger, "Serialization assertion magicTagRead == kMAGIC_TAG failed"
            )
        version, gpu, *parts = pickle.loads(plan[4:])
        assert self.DLA_core < self.num_DLA_cores
        print("loaded on DLA core", self.DLA_core)
        if gpu != _gpu():
            return _refuse(
                self._logger, "The engine plan file is generated on an incompatible device"
            )
        if version != __version__:
            return _refuse(
                self._logger, "Serialization assertion failed. Version tag does not match"
            )
        return None if _inject("load", self._logger) else _Engine(self._logger, *parts)


class _Engine:
    def __init__(self, logger, tf32, flags, layers, model, inputs, outputs, operators, profiles):
        self.logger, self.flags, self.session = logger, flags, _session(model)
        self.inputs, self.operators, self.profiles = inputs, operators, profiles or [_Profile()]
        self.tensors = {tensor.name: tensor for tensor in (*inputs, *outputs)}
        self.num_io_tensors, self.num_optimization_profiles = len(self.tensors), len(self.profiles)
        self._layers, self._contexts, self._tf32 = layers, 0, tf32

    def get_tensor_shape(self, name):
        return self.tensors[name].shape

    def get_tensor_profile_shape(self, name, profile_index):
        return self.profiles[profile_index].shapes[name]

    def is_shape_inference_io(self, name):
        return self.tensors[name].is_shape_tensor

    def get_tensor_format(self, name, profile_index=0):
        return self.tensors[name]._layout

    def get_tensor_vectorized_dim(self, name, profile_index=0):
        return 1 if self.get_tensor_components_per_element(name) > 1 else -1

    def get_tensor_components_per_element(self, name, profile_index=0):
        return fake_layouts.LAYOUTS[self.tensors[name]._layout.name][1]

    def get_tensor_name(self, index):
        return list(self.tensors)[index]

    def get_tensor_mode(self, name):
        return TensorIOMode.INPUT if self.tensors[name] in self.inputs else TensorIOMode.OUTPUT

    def get_tensor_dtype(self, name):
        return self.tensors[name].dtype

    def get_tensor_location(self, name):
        return TensorLocation.HOST if self.tensors[name].is_shape_tensor else TensorLocation.DEVICE

    def create_execution_context(self):
        if self._tf32 != _tf32():
            said = f"NVIDIA_TF32_OVERRIDE env var at build {self._tf32} and at execution {_tf32()}"
            return _refuse(self.logger, f"Inconsistent setting of {said}")
        self._contexts += 1
        if MAJOR == 8 and self._contexts > 1:
            return _refuse(self.logger, "profile 0 has been chosen by another context")
        return _Context(self)

    def create_engine_inspector(self):
        kind = "Half" if "FP16" in self.flags or "Cast" in self.operators else "Float"
        key = "Datatype" if MAJOR == 11 else "Format/Datatype"
        layers = [{"Name": n, "LayerType": t, "Inputs": [{key: kind}]} for n, t in self._layers]
        return SimpleNamespace(get_engine_information=lambda _: json.dumps({"Layers": layers}))


class _Context:
    def __init__(self, engine):
        self._engine, self.active_optimization_profile = engine, 0
        self._shapes, self._addresses, self._allocators, self._results = {}, {}, {}, None
        self.profiler = None
        self._data_dependent = bool({"NonZero", "NonMaxSuppression"} & set(engine.operators))

    def set_optimization_profile_async(self, index, stream):
        if index >= len(self._engine.profiles):
            raise RuntimeError("no such profile")
        self.active_optimization_profile, self._shapes = index, {}
        return True

    def set_input_shape(self, name, shape):
        fixed = (tuple(self._engine.tensors[name].shape),) * 3
        low, _, high = self._engine.profiles[self.active_optimization_profile].shapes.get(
            name, fixed
        )
        if not all(a <= n <= b for a, n, b in zip(low, shape, high)):
            return _refuse(self._engine.logger, f"{shape} does not satisfy the profile", False)
        self._shapes[name], self._results = tuple(shape), None
        return True

    def set_tensor_address(self, name, address):
        self._addresses[name] = address
        return True

    def set_output_allocator(self, name, allocator):
        assert allocator.initialized
        self._allocators[name] = allocator
        return True

    def infer_shapes(self):
        unset = [t.name for t in self._engine.inputs if t.name not in self._shapes]
        if not unset:
            feed = {tensor.name: self._read(tensor) for tensor in self._engine.inputs}
            names = [output.name for output in self._engine.session.get_outputs()]
            self._results = dict(zip(names, self._engine.session.run(None, feed)))
        return unset

    def get_tensor_shape(self, name):
        return (-1,) if self._data_dependent else self._results[name].shape

    def get_tensor_strides(self, name):
        shape = self._shapes[name] if name in self._shapes else self._results[name].shape
        return fake_layouts.strides(self._engine.tensors[name]._layout.name, shape)

    def execute_async_v3(self, stream):
        assert stream, "the default stream adds synchronization"
        if self._results is None or self._engine.tensors.keys() - self._addresses.keys():
            return _refuse(self._engine.logger, "a shape or an address is not set", False)
        ms = 1 + np.prod(self._shapes[self._engine.inputs[0].name]) / 1000
        layers = self._engine._layers
        on_dla = any(kind == "DLA" for _, kind in layers)
        ms *= 3 if on_dla else 1
        driver.launch(self._write_outputs, ms, stream, not (self._data_dependent or on_dla))
        for name, _ in layers if self.profiler else ():
            self.profiler.report_layer_time(name, ms / len(layers))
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

    def _write_outputs(self):
        for name, result in self._results.items():
            tensor = self._engine.tensors[name]
            values = np.rint(result / tensor._scale).clip(-128, 127) if tensor._scale else result
            raw = fake_layouts.store(
                tensor._layout.name, values.astype(tensor.dtype.value)
            ).tobytes()
            address = self._addresses[name]
            if self._data_dependent:
                allocator = self._allocators[name]
                if MAJOR == 8:
                    address = allocator.reallocate_output(name, address, len(raw), 256)
                else:
                    address = allocator.reallocate_output_async(name, address, len(raw), 256, 1)
                allocator.notify_shape(name, result.shape)
            ctypes.memmove(driver.require(address, len(raw)), raw, len(raw))
