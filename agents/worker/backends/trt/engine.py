"""Load a TensorRT engine, bind it to our buffers, and run it."""

from __future__ import annotations

import hashlib
import json
import os
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np

from agents.worker.backends.trt import dla, inspector, prebuilt
from agents.worker.backends.trt.layout import Layout, layout_of
from agents.worker.backends.trt.library import Library
from agents.worker.contract import (
    ENGINE_FILE,
    SCALES_FILE,
    Case,
    CaseCheck,
    EngineFacts,
    Fault,
    Job,
    ProfiledLayer,
    Shape,
    StepError,
    Workspace,
)
from agents.worker.tensors import Tensors
from agents.worker.timing.cuda import Cuda

# The file of compiled kernels starts with the SHA-256 of the rest.
DIGEST_BYTES = 32


def load(
    job: Job, workspace: Workspace, cuda: Cuda | None, checking: bool, twin: Any = None
) -> LoadedEngine:
    if cuda is None:
        raise StepError("TensorRT does not run on a CPU", Fault.UNSUPPORTED)
    return LoadedEngine(job, workspace, cuda, twin)


class LoadedEngine:
    """A deserialized engine with one execution context, on one stream."""

    def __init__(
        self, job: Job, workspace: Workspace, cuda: Cuda, twin: LoadedEngine | None
    ) -> None:
        self._job, self._cuda = job, cuda
        self._library: Library = twin._library if twin else Library(job, workspace)
        library, plan = self._library, workspace.file(job.engine, ENGINE_FILE)
        if twin and not library.has_bindings:
            engine, self._weights_bytes = twin._engine, 0
        else:
            self._runtime = library.runtime(job.recipe.builder.dla_core)
            self._weights_bytes = plan.stat().st_size
            loaded = self._runtime.deserialize_cuda_engine(plan.read_bytes())
            engine = library.require(loaded, "load the engine")
        self._engine: Any = engine
        self._kernels = None
        scales = plan.with_name(SCALES_FILE)
        self._scales = json.loads(scales.read_text()) if scales.is_file() else {}
        # A rebuild compiles its own kernels, even if its engine came out the same.
        rebuild = f"-{job.recipe.build}" if job.recipe.build else ""
        driver = f"-{quote(job.target.driver, safe='')}" if job.target.driver else ""
        self._kernels_file = workspace.kernels / f"{job.engine}{rebuild}{driver}"
        self._config = library.runtime_config(engine)
        if self._config is not None:
            self._kernels = self._config.create_runtime_cache()
            saved = _read_verified(self._kernels_file)
            if saved:
                self._kernels.deserialize(saved)  # If it is refused, they are compiled again.
            self._config.set_runtime_cache(self._kernels)
        self._renew_context()
        names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
        is_input = {n: engine.get_tensor_mode(n) == library.trt.TensorIOMode.INPUT for n in names}
        self._input_names = [name for name in names if is_input[name]]
        self._output_names = [name for name in names if not is_input[name]]
        self._outputs: dict[str, Any] = {}
        self._profile: int | None = None  # That of the bound case.
        self.no_graph_reason: str | None = None
        self.uploaded: dict[int, Any] = {}

    def _renew_context(self) -> None:
        self._context: Any = None  # Before version 10, the old one would keep its profile.
        if self._config is None:
            context = self._engine.create_execution_context()
        else:
            context = self._engine.create_execution_context(self._config)
        self._context = self._library.require(context, "create an execution context")
        # We build with detailed verbosity for the inspector. Here it would slow each plain launch.
        context.nvtx_verbosity = self._library.trt.ProfilingVerbosity.LAYER_NAMES_ONLY

    def _has_data_sized_output(self) -> bool:
        return any(not isinstance(output, _Buffer) for output in self._outputs.values())

    def bind(self, case: Case, inputs: Tensors) -> CaseCheck:
        if self._has_data_sized_output():
            # A used context of version 8 asks for its last run's size, and writes past it.
            self._renew_context()
        library, context = self._library, self._context
        profile = case.profile_index
        found: CaseCheck = {}
        if self._job.recipe.prebuilt:
            profile, inputs, found = prebuilt.complete(
                library, self._engine, self._input_names, case, inputs, self._job.raw_inputs
            )
        if context.active_optimization_profile != profile:
            # Up to 10.12, a refusal is raised without the GIL, which kills the process.
            if profile >= self._engine.num_optimization_profiles:
                raise StepError(f"the engine has no profile {profile}")
            try:
                context.set_optimization_profile_async(profile, self._cuda.stream)
            except RuntimeError:
                raise library.failure("select the profile") from None
        self._host_tensors: Tensors = {}  # TensorRT keeps only their addresses.
        self._outputs, self.uploaded = {}, {}
        for name in self._input_names:
            accepted = context.set_input_shape(name, inputs[name].shape)
            library.require(accepted, f"take the shape of '{name}'", Fault.SHAPE)
        for name in self._input_names:
            array = self._layout(name, inputs[name].shape).pack(inputs[name])
            address = self._host(name, array)
            if not address:
                address = self._cuda.upload(array)
                self.uploaded[address] = array
            self._set_address(name, address)
        shapes = [self._output_shape(name) for name in self._output_names]
        for name, shape in zip(self._output_names, shapes):
            self._bind_output(name, shape)
        growing = self._has_data_sized_output()
        self.no_graph_reason = "an output's size depends on the data" if growing else None
        if self._job.target.kind == "dla":
            self.no_graph_reason = "a DLA's work cannot be captured"
        if self._job.raw_inputs:
            fed = {name: array.shape for name, array in inputs.items()}
            found["batch"] = prebuilt.batch_of(fed, shapes)
        self._profile = profile
        return found

    def _layout(self, name: str, shape: Shape) -> Layout:
        scale = self._scales.get(name)
        return layout_of(self._library, self._engine, self._context, name, shape, scale)

    def _output_shape(self, name: str) -> Shape:
        """Ask for it without `infer_shapes`, which up to 10.12 kills the process on a refusal."""
        action = "work out the outputs' shapes"
        with self._library.unless_logged(action, Fault.SHAPE):
            try:
                return tuple(self._context.get_tensor_shape(name))
            except (RuntimeError, ValueError):  # Version 8 returns a shape of length -1.
                raise self._library.failure(action, Fault.SHAPE) from None

    def _bind_output(self, name: str, shape: Shape) -> None:
        dtype = np.dtype(self._library.dtype(self._engine, name))
        if any(size < 0 for size in shape):
            self._outputs[name] = allocator = _output_allocator(self._library.trt, self._cuda)
            allocator.dtype = dtype
            self._library.require(
                self._context.set_output_allocator(name, allocator), f"allocate '{name}'"
            )
            self._set_address(name, 0)
            return
        address = self._host(name, np.zeros(shape, dtype))
        if address is None:
            layout = self._layout(name, shape)
            address = self._cuda.allocate(layout.elements * dtype.itemsize)
            self._outputs[name] = _Buffer(address, layout)
        self._set_address(name, address)

    def _host(self, name: str, array: Any) -> int | None:
        """The array's address, if TensorRT wants this tensor (a shape tensor) on the host."""
        if self._engine.get_tensor_location(name) != self._library.trt.TensorLocation.HOST:
            return None
        self._host_tensors[name] = array
        return array.ctypes.data

    def _set_address(self, name: str, address: int) -> None:
        self._library.require(self._context.set_tensor_address(name, address), f"bind '{name}'")

    def enqueue(self) -> None:
        if not self._context.execute_async_v3(self._cuda.stream):
            for output in self._outputs.values():
                if getattr(output, "error", None):
                    raise output.error
            raise self._library.failure("run the engine", Fault.SHAPE)

    def outputs(self) -> Tensors:
        self._cuda.synchronize()
        found = {
            n: self._host_tensors[n].copy() for n in self._output_names if n not in self._outputs
        }
        for name, output in self._outputs.items():
            stored = self._cuda.download(output.address, output.shape, output.dtype)
            found[name] = output.layout.unpack(stored) if isinstance(output, _Buffer) else stored
        return found

    def output_buffers(self) -> dict[int, int]:
        outputs = self._outputs.values()
        return {out.address: int(np.prod(out.shape)) * out.dtype.itemsize for out in outputs}

    def held_bytes(self) -> int | None:
        # Its name changed in 10.1.
        size = getattr(self._engine, "device_memory_size_v2", None)
        return self._weights_bytes + (self._engine.device_memory_size if size is None else size)

    def check_case(self) -> CaseCheck:
        if self._job.target.kind == "dla":  # The inspector lists only what fell back.
            return {}
        recipe = self._job.recipe
        counts = inspector.count_types(
            self._inspect(), self._kernel_names, recipe.builder.weakly_typed
        )
        inspector.require_eight_bits(counts, recipe, self._job.matrix_nodes)
        return {"matrix_types": counts}

    def _inspect(self) -> list[dict[str, Any]]:
        if self._profile is None:
            return inspector.inspect_layers(self._library.trt, self._engine)
        context = self._context if self._library.has_bindings else None
        layers = inspector.inspect_layers(self._library.trt, self._engine, context)
        return inspector.of_profile(layers, self._profile)

    def _kernel_names(self) -> list[str] | None:
        if self.no_graph_reason:
            return None
        try:
            return self._cuda.kernel_names(self.enqueue)
        except StepError:  # A loop or a plugin may not be captured.
            return None

    def keep_kernels(self) -> None:
        if self._kernels is not None:
            _write_verified(self._kernels_file, bytes(self._kernels.serialize()))

    def finish_check(self) -> EngineFacts:
        self.keep_kernels()
        if not (self._job.recipe.prebuilt and self._job.target.shares_module):
            return {}
        layers = inspector.inspect_layers(self._library.trt, self._engine)
        return dla.check_prebuilt(layers, self._job.target.kind)

    def profile_layers(self, warmup: int, iterations: int) -> list[ProfiledLayer]:
        def run() -> None:
            self.enqueue()
            self._cuda.synchronize()

        trt, on_dla = self._library.trt, self._job.target.kind == "dla"
        times: dict[str, Any] = {}
        if iterations:
            times = inspector.time_layers(trt, self._context, run, warmup, iterations)
        inspected = {layer["Name"]: layer for layer in self._inspect()}
        if not iterations:
            times = dict.fromkeys(inspected)
        return [
            {**inspector.describe_layer(name, inspected.get(name), on_dla), "samples_ms": samples}
            for name, samples in times.items()
        ]


class _Buffer:
    """The device memory of an output whose size is known before the run."""

    def __init__(self, address: int, layout: Layout) -> None:
        self.address, self.layout = address, layout
        self.shape, self.dtype = (layout.elements,), layout.dtype


def _output_allocator(trt: Any, cuda: Cuda) -> Any:
    class GrowingBuffer(trt.IOutputAllocator):  # type: ignore[misc]
        """For an output whose size depends on the data. It allocates only to grow."""

        def __init__(self) -> None:
            super().__init__()
            self.address, self.capacity = 0, -1
            self.shape: Shape = ()
            self.error: StepError | None = None

        def reallocate_output(self, name: str, memory: Any, size: int, alignment: int) -> int:
            if size > self.capacity:
                try:
                    self.address, self.capacity = cuda.allocate(size), size
                except StepError as error:  # TensorRT would only print it.
                    self.error = error
                    return 0
            return self.address

        def reallocate_output_async(
            self, name: str, memory: Any, size: int, alignment: int, stream: Any
        ) -> int:
            return self.reallocate_output(name, memory, size, alignment)

        def notify_shape(self, name: str, shape: Any) -> None:
            self.shape = tuple(shape)

    return GrowingBuffer()


def _read_verified(path: Path) -> bytes | None:
    try:
        content = path.read_bytes()
    except OSError:
        return None
    digest, rest = content[:DIGEST_BYTES], content[DIGEST_BYTES:]
    return rest if hashlib.sha256(rest).digest() == digest else None


def _write_verified(path: Path, content: bytes) -> None:
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    partial.write_bytes(hashlib.sha256(content).digest() + content)
    partial.replace(path)
