"""The trtexec command that repeats a row."""

from __future__ import annotations

import json
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from results.schema import Row
from results.shapes import format_spec, parse_spec
from results.trtexec.log import arguments, release
from results.trtexec.settings import POOLS

_ENDS = ("min", "opt", "max")
# For a row that does not record its flags.
_FLAGS = {
    "fp16": ["FP16"],
    "bf16": ["BF16"],
    "int8": ["INT8", "FP16"],
    "fp8": ["FP8", "FP16"],
    "best": ["BEST"],
}
_PRECISION_FLAGS = ("FP16", "BF16", "INT8", "FP8", "INT4", "BEST")
_ADAPTIVE = {"warmup_s": "warm-up", "seconds": "duration"}


@dataclass
class Command:
    """`words` is empty if no command repeats the row, and `remarks` then says why."""

    words: list[str] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)

    def add(self, flag: str, value: Any = True) -> None:
        if value is True:
            self.words.append(f"--{flag}")
        elif value is not None and value is not False and value != "":
            self.words.append(f"--{flag}={f'{value:.10g}' if type(value) is float else value}")


def reproduce(row: Row, rows: Sequence[Row], store: str) -> Command:
    """`rows` may hold the other profiles of this row's engine."""
    if row["imported_from"]:
        if row["command"]:
            return Command(arguments(row["command"]))
        return Command(remarks=["no command: the file that was imported does not hold one"])
    built_only = (row["reason"] or "").startswith("built only")
    if row["status"] == "skipped" and not built_only:
        return Command(remarks=[f"no command, since it was skipped: {row['reason']}"])
    if not row["backend_version"]:
        return Command(remarks=["no command: its TensorRT version is not known"])

    version, rtx = release(row["backend_version"]), row["backend_version"].endswith("-rtx")
    command = Command(["tensorrt_rtx" if rtx else "trtexec"])
    builder, built, timing, files = (
        json.loads(row[c] or "{}") for c in ("builder", "built_with", "timing", "model_files")
    )
    if files.get("engine"):
        command.add("loadEngine", files["engine"])
        command.add("shapes", row["shapes"])
        if (row["engine_profiles"] or 1) > 1:
            command.remarks.append(f"add --useProfile with the index of profile {row['profile']}")
    else:
        _model(command, row, files, store)
        _shapes(command, row, rows, version)
        _precision(command, row, builder, built, version)
        _builder(command, builder, version)
        command.add("timingCacheFile", files.get("timing_cache") or builder.get("timing_cache"))
    if _dla_core(row):
        command.add("useDLACore", _dla_core(row))
        if not files.get("engine"):
            _dla(command, builder, built, version)
    for plugin in files.get("plugins") or ():
        command.add("plugins" if version < (8, 6) else "staticPlugins", plugin)
    if built_only:
        command.add("buildOnly" if version < (8, 6) else "skipInference")
    else:
        inputs = (files.get("inputs") or {}).items()
        command.add("loadInputs", ",".join(f"{_name(name)}:{path}" for name, path in inputs))
        _timing(command, row, timing, version, rtx)
    _conditions(command, row)
    return command


def timing_arguments(row: Row) -> list[str]:
    """For trtexec to time the row's own engine, of one profile, as the row was timed."""
    command = Command()
    _timed_shapes(command, row)
    command.add("useDLACore", _dla_core(row))
    _launching(command, row["cuda_graph"], release(row["backend_version"]), rtx=False)
    return command.words


def _dla_core(row: Row) -> str | None:
    found = re.search(r"/dla(\d+)$", row["device"] or "")
    return found[1] if found else None


def _model(command: Command, row: Row, files: dict[str, Any], store: str) -> None:
    route = row["precision_route"] or ""
    folder = f"export-{(row['engine_hash'] or row['measurement_id'])[:8]}"
    model, cache, exported = files.get("onnx"), files.get("calibration_cache"), []
    if not model or (route.endswith("graph") and route != "original graph"):
        model = f"{folder}/model.onnx"
        exported.append(model)
    if "calibrat" in route and not cache:
        cache = f"{folder}/calibration.cache"
        exported.append(cache)
    command.add("onnx", model)
    command.add("calib", cache if "calibrat" in route else None)
    if exported and (row["engine_hash"] or row["status"] != "failed"):
        where = f"measurement_id={row['measurement_id']}"
        options = ["--store", store, "--run", row["run_id"], "--where", where, "--out", folder]
        command.remarks.append(f"first, to write {' and '.join(exported)}:")
        command.remarks.append(shlex.join(["trtfleet", "cache", "export", *options]))
    elif exported:
        command.remarks.append(f"no engine was built, so supply {' and '.join(exported)} yourself")


def _shapes(command: Command, row: Row, rows: Sequence[Row], version: tuple[int, int]) -> None:
    def ranges(each: Row) -> tuple[str, ...]:
        return tuple(each[f"{end}_shapes"] for end in _ENDS)

    count, profiles = row["engine_profiles"] or 1, [ranges(row)]
    if count > 1:
        same = ("run_id", "device", "engine_hash")
        kin = [each for each in rows if row["engine_hash"] and all(each[c] == row[c] for c in same)]
        found = list({each["profile"]: ranges(each) for each in kin}.values())
        if version >= (10, 0) and len(found) == count:
            profiles = found
        else:
            command.remarks.append(f"the engine had {count} profiles, and this builds one of them")
    for index, ends in enumerate(profiles):
        command.add("profile", index if len(profiles) > 1 else None)
        for end, spec in zip(_ENDS, ends, strict=True):
            command.add(f"{end}Shapes", spec)
    command.add("useProfile", profiles.index(ranges(row)) if len(profiles) > 1 else None)
    _timed_shapes(command, row)


def _timed_shapes(command: Command, row: Row) -> None:
    # trtexec refuses a shape for a static model.
    dynamic = parse_spec(row["opt_shapes"] or "")
    shapes = parse_spec(row["shapes"] or "")
    command.add("shapes", format_spec({n: shape for n, shape in shapes.items() if n in dynamic}))


def _precision(
    command: Command,
    row: Row,
    builder: dict[str, Any],
    built: dict[str, Any],
    version: tuple[int, int],
) -> None:
    flags = builder.get("flags")
    if flags is None:
        by_flags = (row["precision_route"] or "builder flags").startswith("builder flags")
        flags = _FLAGS.get(row["precision"], []) if by_flags or version < (10, 0) else []
    flags = [flag for flag in flags if flag in _PRECISION_FLAGS and version < (11, 0)]
    for flag in flags:
        command.add(flag.lower())
    weakly_typed = built.get("weakly_typed", flags or builder.get("precision_flags") == [])
    command.add("stronglyTyped", not weakly_typed and version[0] in (9, 10))
    command.add("noTF32", row["precision"] == "fp32" or builder.get("tf32") is False)
    if weakly_typed and not built:
        command.remarks.append(
            "this row does not record the nodes of `keep_fp32` or `keep_unquantized`; "
            "if it had any, add them to --layerPrecisions"
        )
    if weakly_typed and (pinned := built.get("pinned", builder.get("layer_precisions"))):
        command.add("precisionConstraints", builder.get("precision_constraints", "obey"))
        command.add("layerPrecisions", ",".join(f"{_name(n)}:{p}" for n, p in pinned.items()))


def _dla(
    command: Command, builder: dict[str, Any], built: dict[str, Any], version: tuple[int, int]
) -> None:
    # Without this flag, trtexec would not let the GPU convert the inputs and outputs either.
    command.add("allowGPUFallback", not built.get("direct_io"))
    command.add("adjustForDLA", version >= (11, 0))
    if not built.get("direct_io") and not builder.get("gpu_fallback"):
        command.remarks.append("no layer fell back: the GPU only converts inputs and outputs")
    if not built and version < (11, 0):
        command.remarks.append(
            "trtexec prefers precision constraints, and this row's build did not"
        )


def _builder(command: Command, builder: dict[str, Any], version: tuple[int, int]) -> None:
    # A bare number is MiB in every version.
    pools = {"workspace": builder.get("workspace_mb")}
    for pool, size in (builder.get("memory_pools_mb") or {}).items():
        if pool in POOLS:
            pools[POOLS[pool]] = size
        else:
            command.remarks.append(
                f"trtexec has no flag for the {pool} pool, which was {size:g} MiB"
            )
    command.add("memPoolSize", ",".join(f"{name}:{mb:.12g}" for name, mb in pools.items() if mb))
    if version >= (8, 6):
        command.add("builderOptimizationLevel", builder.get("optimization_level"))
    command.add("tilingOptimizationLevel", builder.get("tiling_level"))
    command.add("sparsity", "enable" if builder.get("sparsity") else None)
    for side in ("input", "output"):
        formats = builder.get(f"{side}_formats") or ()
        if version >= (11, 0):  # The graph gives the type.
            formats = [each.rpartition(":")[2] for each in formats]
        command.add(f"{side}IOFormats", ",".join(formats))
    command.add("verbose", bool(builder.get("verbose")))


def _timing(
    command: Command, row: Row, timing: dict[str, Any], version: tuple[int, int], rtx: bool
) -> None:
    graph = timing.get("cuda_graph", True) if row["cuda_graph"] is None else row["cuda_graph"]
    _launching(command, bool(graph), version, rtx)
    if rtx:
        command.remarks.append(
            "if the options that it prints show data transfers on, add --noDataTransfers "
            f"--useSpinWait{' --useCudaGraph' * bool(graph)}"
        )
    if not timing:
        command.remarks.append("the row does not record its warm-up and duration")
        return
    command.add("warmUp", timing.get("warmup_s") and timing["warmup_s"] * 1000)
    command.add("duration", timing.get("seconds"))
    command.add("iterations", timing.get("min_iterations"))
    if (timing.get("streams") or 1) > 1:
        command.add("streams" if version < (8, 6) else "infStreams", timing["streams"])
    command.add("idleTime", (timing.get("idle_s") or 0) * 1000 or None)
    if adaptive := [name for key, name in _ADAPTIVE.items() if timing.get(key) is None]:
        command.remarks.append(
            f"trtexec's default stands in for the adaptive {' and '.join(adaptive)}"
        )
    if timing.get("cold_l2"):
        command.remarks.append(
            "trtexec cannot empty the L2 cache before each inference as this row did, "
            "so it may be faster"
        )


def _launching(command: Command, graph: bool, version: tuple[int, int], rtx: bool) -> None:
    if version < (11, 0):
        command.add("useCudaGraph", graph)
        command.add("noDataTransfers")
        command.add("useSpinWait")
    elif not graph:
        command.add(*(("rtxCudaGraphStrategy", "disable") if rtx else ("noCudaGraph", True)))


def _conditions(command: Command, row: Row) -> None:
    if row["device_uuid"] and row["kind"] == "gpu" and row["family"] != "jetson":
        command.remarks.append(f"CUDA_VISIBLE_DEVICES={row['device_uuid']} picks the same GPU")
    if (row["builds"] or 1) > 1:
        command.remarks.append(f"the row is the mean of {row['builds']} builds, and this is one")
    if row["paced_sources"]:
        command.remarks.append("trtexec cannot pace requests, so this repeats only median_ms")
    if row["concurrency"]:
        command.remarks.append(
            "this ran beside the module's other devices: start their commands at the same time"
        )


def _name(name: str) -> str:
    return f"'{name}'" if ":" in name else name
