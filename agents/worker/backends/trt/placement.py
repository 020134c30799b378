"""Which layers run on a DLA. With GPU fallback, TensorRT moves any or all of them in silence."""

from __future__ import annotations

import re
from typing import Any

from agents.worker.contract import Fault, StepError

_NO_DLA_RESULT = "so this would be the GPU's latency, not a DLA's"


def count_placements(lines: list[str], layers: list[str], fallback: bool) -> dict[str, int | None]:
    """`lines` are from the builder's log, and `layers` are the network's, in order."""
    on_dla = [line for line in lines if line.startswith("[DlaLayer]")]
    on_gpu = [line for line in lines if line.startswith("[GpuLayer]")]
    if not on_dla and not on_gpu:
        if fallback:
            raise StepError(
                "TensorRT did not say which layers run on the DLA. Turn gpu_fallback off"
            )
        return {"dla_layers": len(layers)}
    if not on_dla:
        reason = f"all {len(on_gpu)} layers fell back to the GPU, {_NO_DLA_RESULT}"
        raise StepError(reason, Fault.UNSUPPORTED)
    positions = {name: index for index, name in enumerate(layers)}
    subgraphs = [_covered(line, positions) for line in on_dla]
    fallen = {position for line in on_gpu for position in _covered(line, positions)}
    # A subgraph's name gives only its ends, and layers between them may have fallen back.
    counted = len(set().union(*subgraphs) - fallen) if all(subgraphs) else None
    # TensorRT 8 lists subgraphs. Later ones list their layers, and announce each subgraph apart.
    offloaded = {line for line in lines if "offloaded to DLA" in line}
    listed = all("{ForeignNode[" in line for line in on_dla)
    return {
        "dla_subgraphs": len(on_dla) if listed else len(offloaded) or None,
        "dla_layers": counted if on_gpu else len(layers),
        "fallback_layers": len(on_gpu),
    }


def _covered(line: str, positions: dict[str, int]) -> set[int]:
    text = re.sub(r"^\[\w+\] (?:[A-Z_]+: )?", "", line)
    parts = re.split(r"\{ForeignNode\[|\]\}|\.\.\.| \+ | \|\| |PWN\(|, ", text)
    names = (part if part in positions else part.rstrip(")") for part in parts)
    found = {positions[name] for name in names if name in positions}
    return set(range(min(found), max(found) + 1)) if found and "..." in text else found


def check_prebuilt_placement(layers: list[dict[str, Any]], kind: str) -> dict[str, Any]:
    """An engine runs where it was built to, whichever device it is loaded for."""
    subgraphs = sum(layer.get("LayerType") == "DLA" for layer in layers)
    if not layers or any("LayerType" not in x and "ForeignNode" in x["Name"] for x in layers):
        return {
            "remark": "the engine does not tell whether it uses a DLA, so the device is as you "
            "named it; detailed profiling verbosity at its build would tell"
        }
    if kind == "dla" and not subgraphs:
        raise StepError(f"the engine has no layer for a DLA, {_NO_DLA_RESULT}", Fault.UNSUPPORTED)
    if kind != "dla" and subgraphs:
        reason = "the engine was built for a DLA; select one, as in `devices: kind=dla`"
        raise StepError(reason, Fault.UNSUPPORTED)
    if not subgraphs:
        return {}
    return {"dla_subgraphs": subgraphs, "fallback_layers": len(layers) - subgraphs}
