"""What the engine inspector and the profiler tell about an engine's layers."""

from __future__ import annotations

import itertools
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
_PROFILE_MARK = re.compile(r" \[profile (\d+)\]")


def inspect_layers(trt: Any, engine: Any, context: Any = None) -> list[dict[str, Any]]:
    """An engine built without detailed verbosity tells only names.

    With dynamic shapes, version 8 tells types only for a context that has run.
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


def of_profile(layers: list[dict[str, Any]], wanted: int) -> list[dict[str, Any]]:
    """The inspector lists each profile's layers in turn, and marks names after the first profile.

    A kernel of the graph compiler may lack the mark, and goes with the others of its subgraph.
    """
    profile, found = 0, []
    for _, group in itertools.groupby(layers, _subgraph):
        members = list(group)
        marks = (_PROFILE_MARK.search(layer["Name"]) for layer in members)
        profile = next((int(mark[1]) for mark in marks if mark), profile)
        found += members if profile == wanted else []
    return found or layers


def _subgraph(layer: dict[str, Any]) -> str:
    kernel = re.search(r"_myl(\d+)_\d+$", layer["Name"])
    return kernel[1] if kernel else str(layer["Name"])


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
