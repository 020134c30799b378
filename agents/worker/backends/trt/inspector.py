"""What the engine inspector and the profiler tell about an engine's layers."""

from __future__ import annotations

import json
import re
from typing import Any, Callable

_TYPES = (
    ("fp8", r"fp8|e4m3"),
    ("int8", r"int8"),
    ("bf16", r"bf16|bfloat"),
    ("fp16", r"fp16|half"),
    ("fp32", r"fp32|float"),
)


def inspect_layers(trt: Any, engine: Any, context: Any = None) -> list[dict[str, Any]]:
    """An engine built without detailed verbosity tells only names.

    With dynamic shapes, version 8 tells types only for a context that has its shapes.
    """
    inspector = engine.create_engine_inspector()
    if context is not None:
        inspector.execution_context = context
    text = inspector.get_engine_information(trt.LayerInformationFormat.JSON)
    try:
        layers = json.loads(text, strict=False)["Layers"]
    except (ValueError, KeyError):  # Names with quotes in them break the inspector's JSON.
        return []
    return [layer if isinstance(layer, dict) else {"Name": layer} for layer in layers]


def describe_layer(name: str, inspected: dict[str, Any] | None, on_dla: bool) -> dict[str, Any]:
    kind = (inspected or {}).get("LayerType")
    # A DLA's subgraph is a foreign node, but so is one that the GPU's compiler made.
    unsure = on_dla and not kind and "ForeignNode" in name
    return {
        "name": name,
        "operator": kind,
        "precision": layer_precision(inspected or {}),
        "ran_on": None if unsure else "dla" if kind == "DLA" else "gpu",
        "inspected": json.dumps(inspected) if inspected else None,
    }


def time_layers(
    trt: Any, context: Any, run: Callable[[], None], warmup: int, iterations: int
) -> dict[str, list[float]]:
    """Each layer's time in each iteration. One that runs in a loop is summed."""
    times: dict[str, list[float]] = {}
    iteration = -1

    class Profiler(trt.IProfiler):  # type: ignore[misc]
        def report_layer_time(self, layer_name: str, ms: float) -> None:
            if iteration >= 0:
                times.setdefault(layer_name, [0.0] * iterations)[iteration] += ms

    profiler = Profiler()
    context.profiler = profiler
    for iteration in range(-warmup, iterations):  # noqa: B007  The profiler reads it.
        run()
    return times


def layer_precision(layer: dict[str, Any]) -> str | None:
    first = (layer.get("Inputs") or [{}])[0]
    text = first.get("Datatype") or first.get("Format/Datatype", "")
    return next((n for n, pattern in _TYPES if re.search(pattern, text, re.IGNORECASE)), None)
