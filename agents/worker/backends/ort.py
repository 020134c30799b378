"""The ONNX Runtime backend, which runs on CUDA or on the CPU."""

from __future__ import annotations

import bisect
import contextlib
import copy
import importlib.util
import json
import os
import re
import sys
import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Iterator

import numpy as np

from agents.worker.contract import (
    MODEL_FILE,
    Case,
    CaseCheck,
    EngineFacts,
    Fault,
    Job,
    ProfiledLayer,
    StepError,
    Workspace,
)
from agents.worker.tensors import Tensors
from agents.worker.timing.cuda import Cuda

_CUDA, _CPU = "CUDAExecutionProvider", "CPUExecutionProvider"
_MATRIX_OPERATOR = re.compile(r"Conv(?!ert)|Gemm|MatMul|Attention|LSTM|GRU|Einsum")
_TYPES = {"float": "fp32", "float16": "fp16", "bfloat16": "bf16", "int8": "int8", "uint8": "int8"}
# A CUDA session works out shapes on the CPU by design; those tensors are this small.
_SHAPE_ELEMENTS = 16
# This pass quantizes weights and biases that the graph leaves in floating point, and spoils them.
_HARMFUL = ["WeightBiasQuantization"]
# The profiler holds 2.6 kB for each run of each node until it ends, so large graphs run less.
_MOST_EVENTS = 60_000
_LEAST_WARMUP, _LEAST_ITERATIONS = 1, 5
_DETAILS = ("op_name", "provider", "input_type_shape")


def import_quietly() -> Any:
    """ONNX Runtime reports to its makers over HTTPS, unless it is told not to before it loads."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    return importlib.import_module("onnxruntime")


def probe() -> dict[str, Any] | None:
    if importlib.util.find_spec("onnxruntime") is None:
        return None
    onnxruntime = import_quietly()
    cuda = _CUDA in onnxruntime.get_available_providers()
    return {"version": onnxruntime.__version__, "features": ["cuda"] if cuda else []}


def count_dla_cores() -> int:
    return 0


def build(job: Job, workspace: Workspace) -> EngineFacts:
    """There is no engine file: the build is a first session, and the graph stands for its size."""
    model = workspace.file(job.recipe.model, MODEL_FILE)
    engine = load(job, workspace, Cuda() if job.target.kind != "cpu" else None, checking=False)
    size = sum(path.stat().st_size for path in model.parent.rglob("*") if path.is_file())
    return {"build_s": engine.load_s, "engine_bytes": size}


def load(
    job: Job, workspace: Workspace, cuda: Cuda | None, checking: bool, twin: Any = None
) -> Session:
    if twin and cuda is None:  # A second session's idle threads would spin beside the first's.
        return copy.copy(twin)
    return Session(job, workspace, cuda, checking)


def explain(error: Exception) -> StepError:
    """Restate ONNX Runtime's error without its source paths and C++ signatures."""
    text = re.sub(
        r"\[ONNXRuntimeError\] : \d+ : \w+ : |Load model from \S+ failed:", "", str(error)
    )
    text = re.sub(r"/\S+\.(?:cc|h|cu):\d+ (?:.*?\) (?:const )?(?:\[with .*?\] )?)?", "", text)
    text = " ".join(text.split())
    if re.search(r"Failed to allocate memory|out of memory|bad_alloc", text):
        return StepError(f"out of memory: {text}", Fault.MEMORY)
    if re.search("Could not find an implementation|Provider type for .* is not set", text):
        return StepError(f"ONNX Runtime has no kernel here: {text}", Fault.UNSUPPORTED)
    return StepError(f"ONNX Runtime: {text}")


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except (StepError, OSError):
        raise
    except Exception as error:  # ONNX Runtime's errors share no base class.
        raise explain(error) from error


def _open(ort: Any, model: str, options: Any, providers: list[Any]) -> Any:
    def session(exact_int8: str) -> Any:
        # Without VNNI, an x86's faster int8 products saturate, and give wrong sums.
        options.add_session_config_entry("session.x64quantprecision", exact_int8)
        return ort.InferenceSession(
            model, options, providers, enable_fallback=0, disabled_optimizers=_HARMFUL
        )

    try:
        return session("1")
    except Exception as error:
        if "replace the existing tensor" not in str(error):
            raise
    # That option cannot rewrite a shared int8 weight. The accuracy check shows any saturation.
    return session("0")


class Session:
    """An inference session, bound to our buffers. It is what this backend has for an engine."""

    def __init__(self, job: Job, workspace: Workspace, cuda: Cuda | None, checking: bool) -> None:
        self._job, self._workspace, self._cuda = job, workspace, cuda
        self.no_graph_reason = (
            "an output's size depends on the data" if job.data_sized_outputs else None
        )
        self._load(checking)

    def _load(self, profiling: bool) -> None:
        ort, job, workspace, cuda = import_quietly(), self._job, self._workspace, self._cuda
        options, self._run_options = ort.SessionOptions(), ort.RunOptions()
        options.intra_op_num_threads = job.target.threads or 1
        options.enable_profiling = profiling
        options.profile_file_prefix = str(workspace.output / "profile")
        providers: list[Any] = [_CPU]
        if cuda:
            refuse_own_stream(ort.__version__)
            if hasattr(ort, "preload_dlls"):
                ort.preload_dlls()
            tf32 = int(job.recipe.builder.tf32)
            providers = [(_CUDA, {"user_compute_stream": str(cuda.stream), "use_tf32": str(tf32)})]
            self._run_options.add_run_config_entry("disable_synchronize_execution_providers", "1")
        model = workspace.file(job.recipe.model, MODEL_FILE)
        start = time.perf_counter()
        with _explained():
            self._session = _open(ort, str(model), options, providers)
        self.load_s = time.perf_counter() - start
        self._session.disable_fallback()
        if cuda and _CUDA not in self._session.get_providers():
            raise StepError(
                "ONNX Runtime fell back to the CPU, because its CUDA provider did not load. "
                "The log names the missing library; install onnxruntime-gpu[cuda,cudnn]"
            )
        self._names = [o.name for o in self._session.get_outputs() if o.type.startswith("tensor")]
        self._buffers: dict[int, int] = {}
        self.uploaded: dict[int, Any] = {}

    def bind(self, case: Case, inputs: Tensors) -> CaseCheck:
        # A model's own fp16 file may take fp16 inputs. ONNX Runtime keeps only the addresses.
        halves = {i.name for i in self._session.get_inputs() if i.type == "tensor(float16)"}
        inputs = {n: a.astype(np.float16) if n in halves else a for n, a in inputs.items()}
        self._case, self._inputs = case, inputs
        self._binding = self._session.io_binding()
        self._buffers, self.uploaded = {}, {}
        with _explained():
            for name, array in inputs.items():
                if self._cuda is None or name in self._job.shape_inputs:
                    self._binding.bind_cpu_input(name, array)
                else:
                    address = self._cuda.upload(array)
                    self._binding.bind_input(name, "cuda", 0, array.dtype, array.shape, address)
                    self.uploaded[address] = array
            self._unbound = [output.name for output in self._session.get_outputs()]
            start = time.perf_counter()
            self.enqueue()  # Only a run tells the outputs' shapes.
            if self._cuda:
                self._cuda.synchronize()
            first_ms = (time.perf_counter() - start) * 1000
            first = self.outputs()
            sized = [name for name in first if name not in self._job.data_sized_outputs]
            self._unbound = [name for name in self._unbound if name not in sized]
            if self._cuda:
                for name, array in first.items():
                    # An output that ONNX Runtime allocates gets one too, to time its copy from.
                    address = self._cuda.allocate(array.nbytes)
                    self._buffers[address] = array.nbytes
                    if name in sized:
                        self._binding.bind_output(
                            name, "cuda", 0, array.dtype, array.shape, address
                        )
        return {"first_inference_ms": first_ms}

    def enqueue(self) -> None:
        try:
            # An output stays bound to the buffer of its last run, which may no longer fit.
            for name in self._unbound:
                self._binding.bind_output(name, "cuda" if self._cuda else "cpu")
            # The public method's checks take 40 microseconds in Python, inside the timed call.
            self._session._sess.run_with_iobinding(self._binding._iobinding, self._run_options)
        except Exception as error:
            raise explain(error) from error

    def outputs(self) -> Tensors:
        if self._cuda:
            self._cuda.synchronize()
        values = dict(
            zip((o.name for o in self._session.get_outputs()), self._binding.get_outputs())
        )
        return {name: np.array(values[name].numpy()) for name in self._names}

    def output_buffers(self) -> dict[int, int]:
        return self._buffers

    def _end_profile(self) -> Profile:
        return read_profile(Path(self._session.end_profiling()))

    def profile_layers(self, warmup: int, iterations: int) -> list[ProfiledLayer]:
        if self._cuda:
            raise StepError("on CUDA, ONNX Runtime's profiler times launches, not the GPU's work")
        if not iterations:
            raise StepError("ONNX Runtime lists its layers only as it runs them")
        # Only a profile tells how many events a run has. The shortest one may have to do.
        least = min(iterations, _LEAST_ITERATIONS)
        profile = self._profiled(min(warmup, _LEAST_WARMUP), least)
        runs = min(warmup + iterations, _MOST_EVENTS // max(profile.events_per_run, 1))
        warmup = max(warmup * runs // (warmup + iterations), min(warmup, _LEAST_WARMUP))
        if runs - warmup <= least:
            return profile.layers(least)
        del self._binding, self._session  # A session's profiler does not start again.
        self._load(profiling=True)
        self.bind(self._case, self._inputs)
        return self._profiled(warmup, runs - warmup).layers(runs - warmup)

    def _profiled(self, warmup: int, iterations: int) -> Profile:
        for _ in range(warmup + iterations):
            self.enqueue()
        profile = self._end_profile()
        if len(profile.run_starts) <= warmup + iterations:  # Binding is a run too.
            raise StepError("ONNX Runtime's profiler ran out of room for this many nodes")
        return profile

    def held_bytes(self) -> int | None:
        return None

    def check_case(self) -> CaseCheck:
        return {}

    def keep_kernels(self) -> None:
        pass

    def finish_check(self) -> EngineFacts:
        nodes = self._end_profile().nodes
        if self._cuda:
            refuse_cpu_work(nodes)
        matrix = [node for node in nodes.values() if _MATRIX_OPERATOR.search(node["op_name"])]
        return {"matrix_types": dict(Counter(map(_compute_type, matrix)))}


@dataclass
class Profile:
    """What ONNX Runtime's profiler saw. Its times are in microseconds."""

    nodes: dict[str, dict[str, Any]] = field(default_factory=dict)  # As each one last ran.
    events: list[tuple[str, int, int]] = field(default_factory=list)  # A node, its start and time.
    run_starts: list[int] = field(default_factory=list)

    @property
    def events_per_run(self) -> int:
        return len(self.events) // len(self.run_starts)

    def layers(self, iterations: int) -> list[ProfiledLayer]:
        """Return each layer's time in each of the last runs."""
        starts = sorted(self.run_starts)[-iterations:]
        times: dict[str, list[float]] = defaultdict(lambda: [0.0] * iterations)
        for name, start, duration in self.events:
            if start >= starts[0]:
                times[name][bisect.bisect(starts, start) - 1] += duration / 1000
        return [
            {
                "name": name,
                "operator": self.nodes[name]["op_name"],
                "ran_on": "cpu",
                "precision": _compute_type(self.nodes[name]),
                "samples_ms": samples,
            }
            for name, samples in times.items()
        ]


def read_profile(path: Path) -> Profile:
    """Read the profiler's file, which has an event on each line, without ever holding it whole."""
    profile, pending = Profile(), ""
    with path.open(encoding="utf-8") as lines:
        for line in lines:
            pending += line
            if pending.strip() in ("[", "]", ""):
                pending = ""
            elif line.rstrip().endswith(("}},", "}}")):  # A node's name may break the line.
                event, pending = json.loads(pending.rstrip(",\n"), strict=False), ""
                name = event["name"]
                if name == "model_run":
                    profile.run_starts.append(event["ts"])
                elif event.get("cat") == "Node" and name.endswith("_kernel_time"):
                    name, details = sys.intern(name[: -len("_kernel_time")]), event["args"]
                    profile.nodes[name] = {key: details[key] for key in _DETAILS if key in details}
                    profile.events.append((name, event["ts"], event["dur"]))
    if pending:
        raise StepError(f"ONNX Runtime's profile is cut short, at: {pending[:80]}")
    return profile


def refuse_own_stream(version: str) -> None:
    """Raise before version 1.18, which ignores our stream, so that our events miss its work."""
    if [int(part) for part in re.findall(r"\d+", version)[:2]] < [1, 18]:
        raise StepError(
            f"ONNX Runtime {version} cannot be timed on a GPU. Install onnxruntime-gpu 1.18 or "
            "later, or use the tensorrt backend",
            Fault.UNSUPPORTED,
        )


def refuse_cpu_work(nodes: dict[str, dict[str, Any]]) -> None:
    """Raise if a CUDA session's profile shows more than shape arithmetic on the CPU."""
    fallen = [
        f"{name} ({node['op_name']})"
        for name, node in nodes.items()
        if node["provider"] == _CPU
        and any(
            np.prod(shape) > _SHAPE_ELEMENTS and "float" in kind
            for tensor in node.get("input_type_shape", [])
            for kind, shape in tensor.items()
        )
    ]
    if fallen:
        raise StepError(
            f"ONNX Runtime fell back to the CPU for {len(fallen)} of {len(nodes)} nodes, so this "
            f"would not be the GPU's latency: {', '.join(fallen[:3])}. It has no CUDA kernel for "
            "them at this precision and opset"
        )


def _compute_type(node: dict[str, Any]) -> str:
    if re.search("Integer|QLinear|QGemm|DynamicQuantize", node["op_name"]):
        return "int8"
    kind = next(iter((node.get("input_type_shape") or [{"unknown": []}])[0]))
    return _TYPES.get(kind, kind)
