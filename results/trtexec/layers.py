"""The rows of the layers table, and what they show of the DLA."""

from __future__ import annotations

import json
import re
from collections import defaultdict, deque
from typing import Any

from agents.worker.placement import is_subgraph
from results.schema import Row
from results.trtexec.exports import tensors
from results.trtexec.pairing import Bundle

_TYPES = {
    "fp8": "fp8|e4m3",
    "fp4": "fp4|e2m1",
    "uint8": "uint8",
    "int8": "int8",
    "int4": "int4",
    "int32": "int32",
    "int64": "int64",
    "bool": "bool",
    "bf16": "bf16|bfloat",
    "fp16": "fp16|half",
    "fp32": "fp32|float",
}


def layer_rows(bundle: Bundle) -> list[Row]:
    """The timed layers in their order, then those that only the inspector lists."""
    listed = bundle.info.layers if bundle.info else ()
    waiting: dict[str, deque[int]] = defaultdict(deque)  # Names repeat.
    for index, layer in enumerate(listed):
        waiting[layer["Name"]].append(index)
    profile, rows = bundle.profile, []
    for timed in profile.layers if profile else ():
        queue = waiting[timed.name]
        rows.append(
            _described(listed[queue.popleft()] if queue else {"Name": timed.name}, bundle)
            | {"mean_ms": timed.mean_ms, "median_ms": timed.median_ms}
            | {"iterations": profile and profile.iterations}
        )
    untimed = sorted(index for queue in waiting.values() for index in queue)
    rows += [_described(listed[index], bundle) for index in untimed]
    return [row | {"position": position} for position, row in enumerate(rows)]


def dla_columns(bundle: Bundle, layers: list[Row]) -> Row:
    log = bundle.log
    on_dla = sum(layer["ran_on"] == "dla" for layer in layers)
    if not log or log.dla_core is None:
        return {"dla_subgraphs": on_dla} if on_dla else {}
    if (placement := log.placement) and placement.subgraphs is not None:
        return {
            "dla_subgraphs": len(placement.subgraphs),
            "dla_layers": None
            if placement.lists_subgraphs and placement.dla
            else len(placement.dla),
            "fallback_layers": len(placement.gpu) if placement.gpu or placement.dla else None,
        }
    whole = bundle.info or (bundle.profile and bundle.profile.total_ms is not None)
    return {"dla_subgraphs": on_dla} if whole and all(x["ran_on"] for x in layers) else {}


def _described(layer: dict[str, Any], bundle: Bundle) -> Row:
    first = next(iter(tensors(layer, "Inputs") + tensors(layer, "Outputs")), {})
    kind = str(first.get("Datatype") or first.get("Format/Datatype")).lower()
    operator = layer.get("LayerType")
    return {
        "name": layer["Name"],
        "operator": operator if isinstance(operator, str) and operator.isascii() else None,
        "precision": next((name for name, words in _TYPES.items() if re.search(words, kind)), None),
        "ran_on": _ran_on(layer["Name"], operator, bundle),
        "inspected": json.dumps(layer) if len(layer) > 1 else None,
    }


def _ran_on(name: str, operator: Any, bundle: Bundle) -> str | None:
    log = bundle.log
    if "dla" in str(operator).lower():
        return "dla"
    if log and log.dla_core is not None and (log.major or 0) >= 11 and not operator:
        # How this version names a DLA's layers is not established, so only its lists count.
        return "dla" if log.placement and name in (log.placement.subgraphs or ()) else None
    if not is_subgraph(name) or str(operator).lower() == "myelin":
        return "gpu"
    if log and log.placement:
        if any(each.endswith(name) for each in log.placement.gpu):
            return "gpu"
        if log.placement.subgraphs is None:
            return None
        return "dla" if log.placement.subgraphs else "gpu"
    if not log or not (log.command or "DLACore" in log.fields) or log.dla_core is not None:
        return None
    # A loaded engine uses the DLA if it was built to, whatever this run's flags.
    has_dla = log.fields.get("Selected Device", "Orin") in ("Orin", "Xavier")
    return None if log.engine and has_dla else "gpu"
