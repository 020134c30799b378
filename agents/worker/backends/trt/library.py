"""Wrap the installed TensorRT. Its versions are told apart here, by features and not numbers."""

from __future__ import annotations

import contextlib
import ctypes
import importlib
import importlib.util
import re
import sys
from dataclasses import dataclass, field
from typing import Any, Iterator

from agents.worker.contract import Fault, Job, StepError, Workspace
from agents.worker.placement import tells_placement

_DTYPES = {
    "FLOAT": "float32",
    "HALF": "float16",
    "INT8": "int8",
    "UINT8": "uint8",
    "INT32": "int32",
    "INT64": "int64",
    "BOOL": "bool",
}
_REBUILD = "; an engine has to be built for its device and its TensorRT: "
_CAUSES = (
    (r"out of memory|OutOfMemory|cudaErrorMemoryAllocation", "out of memory: ", Fault.MEMORY),
    (r"does not support this compute capability|Unsupported SM", "", Fault.UNSUPPORTED),
    (
        r"Version tag does not match|not compatible with this version|expecting library version",
        f"the engine is from another version{_REBUILD}",
        Fault.UNSUPPORTED,
    ),
    (
        r"incompatible device|expecting compute|Platform specific tag|kPLATFORM_TAG",
        f"the engine is from another GPU or system{_REBUILD}",
        Fault.UNSUPPORTED,
    ),
    (r"magic ?tag", "this is no engine, or one of another version or edition: ", Fault.MODEL),
)


def _import() -> Any:
    for name in ("tensorrt", "tensorrt_rtx"):
        spec = importlib.util.find_spec(name)
        if spec and spec.origin:  # A bare folder of that name has no origin.
            return importlib.import_module(name)
    return None


def probe() -> dict[str, Any] | None:
    trt = _import()
    if trt is None:
        return None
    edition = "-rtx" if trt.__name__ == "tensorrt_rtx" else ""
    # RTX takes its precision from the graph, though 1.4 still lists the flags.
    flags = () if edition else ("FP16", "BF16", "INT8")
    present = {
        "strongly_typed": hasattr(trt.NetworkDefinitionCreationFlag, "STRONGLY_TYPED"),
        **{f"flag_{flag}": hasattr(trt.BuilderFlag, flag) for flag in flags},
    }
    features = [name for name, found in present.items() if found]
    return {"version": trt.__version__ + edition, "features": features}


@dataclass
class _Log:
    """What TensorRT has told its logger, which alone hears the cause of a failure."""

    errors: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    placements: list[str] = field(default_factory=list)  # Where each layer runs.

    def failure(self, action: str, fault: Fault) -> StepError:
        cause = "; ".join(list(dict.fromkeys(self.errors))[:3]) or "it gave no reason"
        self.errors.clear()
        for pattern, prefix, known in _CAUSES:
            if re.search(pattern, cause, re.IGNORECASE):
                return StepError(f"{prefix}TensorRT could not {action}: {cause}", known)
        return StepError(f"TensorRT could not {action}: {cause}", fault)

    @contextlib.contextmanager
    def starting(self) -> Iterator[None]:
        """A builder or a runtime that cannot reach its GPU raises TypeError, of all things."""
        try:
            yield
        except TypeError:
            self.errors = self.errors or self.warnings[::-1]  # 8.5 only warns of it.
            raise self.failure("start", Fault.DEVICE) from None


def count_dla_cores() -> int:
    trt, log = _import(), _Log()
    logger = _logger(trt, log, verbose=False)
    with log.starting():
        return trt.Runtime(logger).num_DLA_cores


class Library:
    """TensorRT's module, with its plugins loaded and a logger that remembers errors."""

    def __init__(self, job: Job, workspace: Workspace) -> None:
        self.trt = trt = _import()
        if trt is None:
            raise StepError("TensorRT is not installed in this runtime", Fault.DEVICE)
        self.log = _Log()
        self.logger = _logger(trt, self.log, job.verbose)
        trt.init_libnvinfer_plugins(self.logger, "")
        for digest in job.recipe.plugins:
            for path in sorted((workspace.bundles / digest).glob("*")):
                self._load_plugin(str(path))

    def _load_plugin(self, path: str) -> None:
        try:
            library = ctypes.CDLL(path, mode=ctypes.RTLD_GLOBAL)
        except OSError as error:
            raise StepError(f"a plugin library does not load on this host: {error}") from None
        # Older libraries register themselves as they load; these wait to be asked.
        if hasattr(library, "getCreators") or hasattr(library, "getPluginCreators"):
            registry = self.trt.get_plugin_registry()
            # Before 8.6, nothing asks them.
            if hasattr(registry, "load_library") and registry.load_library(path) is None:
                if not self.said("(exists already)"):  # A library may do both.
                    raise self.failure("register a plugin library")
                self.log.errors.clear()

    def require(self, result: Any, action: str, fault: Fault = Fault.MODEL) -> Any:
        """TensorRT signals failure with None or False, and tells only its logger why."""
        if result is None or result is False:
            raise self.failure(action, fault)
        return result

    def builder(self) -> Any:
        with self.log.starting():
            return self.trt.Builder(self.logger)

    def runtime(self, dla_core: int | None) -> Any:
        with self.log.starting():
            runtime = self.trt.Runtime(self.logger)
        if dla_core is not None:
            runtime.DLA_core = dla_core
        return runtime

    @contextlib.contextmanager
    def unless_logged(self, action: str, fault: Fault = Fault.MODEL) -> Iterator[None]:
        """Raise if the block logs an error, for calls whose results do not tell a failure."""
        self.log.errors.clear()
        yield
        if self.log.errors:
            raise self.failure(action, fault)

    def failure(self, action: str, fault: Fault = Fault.MODEL) -> StepError:
        return self.log.failure(action, fault)

    def said(self, pattern: str) -> str | None:
        """The pattern's first group, in the errors so far."""
        found = re.search(pattern, "\n".join(self.log.errors), re.MULTILINE)
        return found[1] if found else None

    def named(self, enumeration: str, name: str, setting: str) -> Any:
        """Return a member of an enumeration, or raise if this version lacks it."""
        member = getattr(getattr(self.trt, enumeration, None), name, None)
        if member is None:
            reason = f"TensorRT {self.trt.__version__} has no {enumeration}.{name} for {setting}"
            raise StepError(reason, Fault.UNSUPPORTED)
        return member

    @property
    def has_bindings(self) -> bool:
        """Before version 10, each profile has bindings of its own, and serves one context."""
        return hasattr(self.trt.ICudaEngine, "num_bindings")

    def network_flags(self, strongly_typed: bool) -> int:
        # Looked up by name, because the bits moved between versions.
        flags = self.trt.NetworkDefinitionCreationFlag
        wanted = {"EXPLICIT_BATCH": self.has_bindings, "STRONGLY_TYPED": strongly_typed}
        return sum(1 << int(getattr(flags, n)) for n in wanted if wanted[n] and hasattr(flags, n))

    def dtype(self, engine: Any, tensor: str) -> str:
        name = engine.get_tensor_dtype(tensor).name
        if name not in _DTYPES:
            raise StepError(f"'{tensor}' is {name}, which trtfleet cannot bind", Fault.UNSUPPORTED)
        return _DTYPES[name]

    def runtime_config(self, engine: Any) -> Any:
        """RTX compiles kernels at run time, by default in the background of our timing."""
        strategies = getattr(self.trt, "DynamicShapesKernelSpecializationStrategy", None)
        if strategies is None:
            return None
        config = self.require(engine.create_runtime_config(), "configure the runtime")
        config.dynamic_shapes_kernel_specialization_strategy = strategies.EAGER
        return config


def _logger(trt: Any, kept: _Log, verbose: bool) -> Any:
    class Logger(trt.ILogger):  # type: ignore[misc]
        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(trt.ILogger.Severity.ERROR):
                kept.errors.append(" ".join(message.split()))
            elif int(severity) == int(trt.ILogger.Severity.WARNING):
                kept.warnings.append(" ".join(message.split()))
            else:
                kept.placements += filter(tells_placement, message.splitlines())
            if verbose or int(severity) <= int(trt.ILogger.Severity.INFO):
                print(f"[TensorRT {severity.name}] {message}", file=sys.stderr)

    return Logger()
