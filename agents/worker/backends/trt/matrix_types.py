"""The types in which an engine's convolutions and matrix products really run."""

from __future__ import annotations

import re
from collections import Counter
from typing import Any, Callable

from agents.worker.backends.trt.inspector import layer_precision
from agents.worker.contract import LEAST_CALIBRATED_SHARE, CaseSkipped, Recipe

_MATRIX_LAYER = re.compile(r"conv|gemm|matmul|matrix|correlation|fullyconnected", re.IGNORECASE)
# From version 10, the graph compiler lists its kernels, and names them after what they fuse.
_FUSED_PRODUCT = re.compile(r"_gemm_mha|__myl_[A-Za-z]*(Fc|Conv)(?![a-z])")
_MATRIX_KERNEL = re.compile(r"gem[mv]|fprop", re.IGNORECASE)
# The first type in a kernel's name is that of its operands.
_KERNEL_TYPE = re.compile(
    r"(?P<fp8>e4m3|e5m2)|(?P<int8>_[is]8(?!\d)|int8|_i\d{3,})|(?P<bf16>bf16)"
    r"|(?P<fp16>_fp?16|__half|hgemm|_h\d{3,})|(?P<fp32>_f32|tf32|sgemm)"
)
_COPIES = ("Reformat", "NoOp", "Constant", "Shuffle")


def count_types(
    layers: list[dict[str, Any]], kernels: Callable[[], list[str] | None], weakly_typed: bool
) -> dict[str, int]:
    """`kernels` names those that one inference launches, if that can be told.

    Up to version 9, a subgraph of the graph compiler, Myelin, is one layer that tells nothing of
    its inside. It holds all of a transformer's products, so those are counted by their kernels.
    """
    listed = [layer for layer in layers if layer.get("Inputs") and _is_matrix(layer)]
    types = [layer_precision(each) or _kernel_type(each.get("TacticName", "")) for each in listed]
    if any(layer.get("LayerType") == "Myelin" for layer in layers):
        launched = kernels()
        types += [None] if launched is None else map(_kernel_type, _unlisted(launched, listed))
    elif not listed and weakly_typed:  # Then the other layers show whether a flag had any effect.
        computing = (layer for layer in layers if layer.get("LayerType") not in _COPIES)
        types = list(filter(None, map(layer_precision, computing)))
    return dict(Counter(name or "unknown" for name in types))


def require_eight_bits(counts: dict[str, int], recipe: Recipe, matrix_nodes: int) -> None:
    """A row must not say int8 or fp8 of an engine that computes in something else.

    `matrix_nodes` is the graph's count, which stands in for what a Myelin layer hides.
    """
    asked, total = recipe.precision, sum(counts.values())
    if asked not in ("int8", "fp8") or not total:
        return
    matched, known = counts.get(asked, 0), total - counts.get("unknown", 0)
    if recipe.calibration:  # Myelin takes no calibration, so what it hides is not int8.
        total = max(total, matrix_nodes) if known < total else total
        if matched >= LEAST_CALIBRATED_SHARE * total:
            return
        counts = {**counts, "unknown": total - known}
        cure = ". `route: graph` with no calibration cache leaves TensorRT no choice"
    elif matched or known < total:
        return
    else:
        cure = ""
    rest = {"a hidden type" if k == "unknown" else k: n for k, n in counts.items() if k != asked}
    others = ", ".join(f"{count} in {name}" for name, count in rest.items() if count)
    raise CaseSkipped(
        f"TensorRT ran {matched} of {total} matrix layers in {asked} ({others}), "
        f"so this would not be an {asked} latency{cure}"
    )


def _is_matrix(layer: dict[str, Any]) -> bool:
    by_type = _MATRIX_LAYER.search(layer.get("LayerType", ""))
    return bool(by_type or _FUSED_PRODUCT.match(layer.get("Name", "")))


def _unlisted(launched: list[str], listed: list[dict[str, Any]]) -> list[str]:
    """The matrix kernels that belong to no listed layer. A kernel's name starts with its tactic."""
    kernels = list(filter(_MATRIX_KERNEL.search, launched))
    for tactic in filter(None, (layer.get("TacticName") for layer in listed)):
        own = next((kernel for kernel in kernels if tactic in kernel), None)
        if own:
            kernels.remove(own)
    return kernels


def _kernel_type(name: str) -> str | None:
    found = _KERNEL_TYPE.search(name)
    return found.lastgroup if found else None
