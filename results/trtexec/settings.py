"""The settings of a run, in our terms. What the log does not show is left out."""

from __future__ import annotations

import re
from typing import Any

from results.trtexec.figures import NUMBER
from results.trtexec.log import Log, Shapes

DEFAULT_WARMUP_MS = 200.0
POOLS = {
    "dla_sram": "dlaSRAM",
    "dla_local_dram": "dlaLocalDRAM",
    "dla_global_dram": "dlaGlobalDRAM",
    "tactic_shared": "tacticSharedMem",
}
_TYPES = ("int4", "fp8", "int8", "bf16", "fp16")
_MEBIBYTES = {"": 1, "M": 1, "G": 2**10, "K": 2**-10, "B": 2**-20}


def timing_of(log: Log) -> dict[str, Any]:
    def switch(label: str, on: str, off: str, before_11: bool) -> bool | None:
        if (echoed := log.enabled(label)) is not None or not log.command:
            return echoed
        if on in log.flags or off in log.flags:
            return on in log.flags
        return before_11 != ((log.major or 7) >= 11)  # Only 7 has a banner with no version.

    def number(label: str, default: float, *flags: str) -> float | None:
        value = log.number(label, *flags)
        return default if value is None and log.command else value

    warmup, idle = warmup_ms(log), number("Idle time", 0, "idleTime")
    label = "Streams" if "Streams" in log.fields else "Inference Streams"
    streams, iterations = (
        number(label, 1, "infStreams", "streams"),
        number("Iterations", 10, "iterations"),
    )
    graph = switch("CUDA Graph", "useCudaGraph", "noCudaGraph", False)
    if strategy := log.flags.get("rtxCudaGraphStrategy"):
        graph = strategy != "disable"
    elif (log.version or "").endswith("-rtx") and not graph:
        graph = None  # It has a capture of its own, whose default has changed.
    separate = switch("Separate profiling", "separateProfileRun", "", False)
    profiled = bool(log.profile or {"dumpProfile", "exportProfile"} & log.flags.keys())
    return _known(
        warmup_s=warmup and warmup / 1000,
        seconds=number("Duration", 3, "duration"),
        min_iterations=iterations and int(iterations),
        cuda_graph=graph and not capture_failed(log),
        streams=streams and int(streams),
        idle_s=idle and idle / 1000,
        data_transfers=switch("Data transfers", "includeDataTransfers", "noDataTransfers", True),
        spin_wait=switch("Spin-wait", "useSpinWait", "noSpinWait", False),
        profiler=None if separate is None else profiled and not separate,
    )


def warmup_ms(log: Log) -> float | None:
    stated = log.find(rf"^(?:Duration: .*\(\+ |Warmup completed \d+ queries over )({NUMBER}) ?ms")
    asked = float(stated[1]) if stated else log.number("", "warmUp")
    return DEFAULT_WARMUP_MS if asked is None and log.command else asked


def capture_failed(log: Log) -> bool:
    return bool(log.find(r"not permitted under CUDA graph capture|without using CUDA graph"))


def builder_of(log: Log) -> dict[str, Any]:
    """A loaded engine was built with settings that this run does not know."""
    flags = precision_flags(log)
    if flags is None:
        return {}
    pools = _pools(log)
    given = log.flags.get
    pairs = (each.rpartition(":") for each in given("layerPrecisions", "").split(",") if each)
    layer_precisions = {name: kind for name, _, kind in pairs}
    settings = _known(
        flags=[flag.upper() for flag in flags],
        workspace_mb=pools.get("workspace", log.number("Workspace", "workspace")),
        optimization_level=log.count("BuilderOptimizationLevel", "builderOptimizationLevel"),
        tiling_level=log.count("", "tilingOptimizationLevel"),
        memory_pools_mb={ours: pools[theirs] for ours, theirs in POOLS.items() if theirs in pools},
        precision_constraints=given("precisionConstraints", "none") if layer_precisions else None,
        timing_cache=log.setting("timingCacheFile", "timingCacheFile"),
    )
    if not log.command:
        return settings
    return settings | {
        "sparsity": given("sparsity", "disable") != "disable",
        "tf32": "noTF32" not in log.flags,
        "gpu_fallback": "allowGPUFallback" in log.flags,
        "layer_precisions": layer_precisions,
        "input_formats": [each for each in given("inputIOFormats", "").split(",") if each],
        "output_formats": [each for each in given("outputIOFormats", "").split(",") if each],
    }


def precision_flags(log: Log) -> list[str] | None:
    """The lower precisions that the builder was allowed, lowest first."""
    line = log.fields.get("Precision", "").lower()
    # The line alone will not do: it is printed for a loaded engine too, and says FP32.
    if log.engine or not (log.command or (line and "Load engine" in log.fields)):
        return None
    if _strongly_typed(log):
        return []
    asked = {*log.flags, *(("int8", "fp16") if "best" in log.flags else ())}
    return [each for each in _TYPES if each in (line or asked)]


def precision_of(log: Log) -> str | None:
    flags = precision_flags(log)
    if flags is None:
        return None
    if flags == ["bf16", "fp16"]:
        return "bf16+fp16"
    if flags:
        return "best" if "best" in log.flags else flags[0]
    if _strongly_typed(log):
        return "as-is"
    # Our fp32 has TF32 off, and trtexec leaves it on where the GPU has it.
    capability = log.number("Compute Capability")
    if "noTF32" in log.flags or (capability and capability < 8):
        return "fp32"
    return "tf32" if capability and log.command else "as-is"


def implicit_batch(log: Log) -> int | None:
    """The batch of a Caffe or UFF model, which its shapes leave out."""
    if log.fields.get("Format") in ("Caffe", "UFF") or {"deploy", "uff"} & log.flags.keys():
        return None if log.fields.get("Batch") == "Explicit" else query_weight(log)
    return None


def query_weight(log: Log) -> int:
    """trtexec counts an inference as --batch queries, even if the engine ignores that flag."""
    return log.count("Batch", "batch") or 1


def iterations_of(log: Log) -> int | None:
    known = log.command or "Batch" in log.fields or (log.major or 0) >= 10
    return log.summary.queries // query_weight(log) if log.summary.queries and known else None


def batch_of(inputs: Shapes, outputs: Shapes) -> int | None:
    """A leading axis is a batch if an output has it too; that of a bare image is not."""
    shape = next((each for each in inputs.values() if len(each) > 1), None)
    if shape is None or shape[0] < 1 or (len(shape) == 3 and shape[0] == 3):
        return None
    shared = any(each[:1] == shape[:1] for each in outputs.values())
    return shape[0] if shape[0] == 1 or shared or (not outputs and len(shape) == 4) else None


def _strongly_typed(log: Log) -> bool:
    stated = "strongly" in log.fields.get("Precision", "").lower()
    return stated or "stronglyTyped" in log.flags or (log.major or 0) >= 11


def _pools(log: Log) -> dict[str, float]:
    """The echo is trusted first: TensorRT 10 reads `1024MiB` as 1024 bytes."""
    if echoed := log.fields.get("Memory Pools"):
        return {name: float(size) for name, size in re.findall(rf"(\w+): ({NUMBER}) MiB", echoed)}
    entries = (
        re.fullmatch(rf"(\w+):({NUMBER})([BKMG]?)", e)
        for e in log.flags.get("memPoolSize", "").split(",")
    )
    return {found[1]: float(found[2]) * _MEBIBYTES[found[3]] for found in entries if found}


def _known(**settings: Any) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if value is not None}
