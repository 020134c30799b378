"""How a precision is reached on a backend: in the graph, or by builder flags."""

from __future__ import annotations

from dataclasses import dataclass, replace

from agents.worker.contract import LEAST_CALIBRATED_SHARE
from harness.models.convert import QUANTIZED
from harness.plan.model import Model
from inventory.devices import Device, Installed

_FLAGS = {"fp16": ("FP16",), "bf16": ("BF16",), "int8": ("INT8", "FP16"), "fp8": ("FP8", "FP16")}
_ALL_BUT_A_STEM = 0.85


@dataclass(frozen=True)
class Route:
    """`computes` is the precision to expect of the matrix layers, and sets the tolerance."""

    name: str
    computes: str
    convert: bool = False
    flags: tuple[str, ...] = ()
    calibrator: bool = False
    skip: str | None = None
    flagless: bool = False  # The builder chooses types, with no precision flag set.

    @property
    def weakly_typed(self) -> bool:
        return bool(self.flags) or self.flagless


def choose_route(model: Model, precision: str, device: Device, installed: Installed) -> Route:
    if model.engine:
        if precision in ("bf16", "fp8") and _only_weak_types(installed):
            return Route("none", precision, skip=f"{precision} needs TensorRT 10 or later")
        return Route("prebuilt engine", "unknown" if precision in ("as-is", "best") else precision)
    route = _usual_route(model, precision, device, installed)
    asked = model.spec.builder.precision_flags
    if asked is not None and "flag_FP16" in installed.features:
        flags = tuple(flag.upper() for flag in asked)
        if "flag_BF16" not in installed.features or float(device.compute_capability or 8) < 8:
            flags = tuple(flag for flag in flags if flag != "BF16") or flags
        if not flags and route.name in ("original graph", "own file"):
            route = replace(route, flags=(), flagless=True)
        elif flags and precision not in ("fp32", "tf32"):
            route = _with_flags(model, precision, device, flags)
    if device.kind == "dla" and route.flags:
        if route.computes == "int8" and not route.calibrator:
            reason = "before TensorRT 11 a DLA takes no Q/DQ graph; give the fp32 file to calibrate"
            return Route("none", "int8", skip=reason)
        route = replace(route, flags=tuple(flag for flag in route.flags if flag != "BF16"))
    if precision == "int8" and route.calibrator and (kept := _too_many_kept(model)):
        return Route("none", precision, skip=kept)
    return route


def _only_weak_types(installed: Installed) -> bool:
    return "flag_FP16" in installed.features and "strongly_typed" not in installed.features


def _too_many_kept(model: Model) -> str | None:
    """A DLA's engine tells no types, so this is found here and not after the build."""
    nodes, kept = model.facts.matrix_nodes, {*model.fp32_nodes, *model.unquantized_nodes}
    free = sum(name not in kept for name in nodes)
    if free >= LEAST_CALIBRATED_SHARE * len(nodes):
        return None
    return (
        f"`keep_fp32` and `keep_unquantized` leave {free} of {len(nodes)} matrix nodes to int8, "
        "so this would not be an int8 latency. Keep fewer"
    )


def _with_flags(model: Model, precision: str, device: Device, flags: tuple[str, ...]) -> Route:
    """Exactly these, as trtexec would set them."""
    stored = model.own_files.get(precision, model.facts).precision
    if stored in QUANTIZED:
        return Route("Q/DQ file, builder flags", stored, flags=flags)
    lacking = precision in _FLAGS and precision.upper() not in flags
    if lacking or (precision in ("fp16", "bf16") and "INT8" in flags):
        allowed = " and ".join(flags).lower()
        reason = (
            f"with the flags {allowed}, the engine would not be in {precision}. "
            "Change `precisions` or `builder.precision_flags`"
        )
        return Route("none", precision, skip=reason)
    if "INT8" in flags:
        return _with_int8(model, precision, device, flags)
    narrow = [flag.lower() for flag in flags if flag != "FP8"]
    if not narrow or precision == "fp8":
        return Route("none", precision, skip="the FP8 flag needs a file with fp8 Q/DQ nodes")
    return Route("builder flags", min(narrow), flags=flags)


def _with_int8(model: Model, precision: str, device: Device, flags: tuple[str, ...]) -> Route:
    """TensorRT's calibration leaves a transformer's products unquantized, where it works at all."""
    facts = model.facts
    if model.calibration_cache:
        return Route("builder flags, calibration cache", "int8", flags=flags, calibrator=True)
    # A DLA takes no Q/DQ graph, and ours are calibrated on a CPU, which runs no plugin.
    if device.kind != "dla" and not facts.has_plugins:
        if precision == "best" and facts.transformer_share > _ALL_BUT_A_STEM and "FP16" in flags:
            return Route("builder flags", "fp16", flags=tuple(f for f in flags if f != "INT8"))
        if precision != "best" and (facts.transformer_share > 0.5 or model.spec.route == "graph"):
            return Route("builder flags, int8 Q/DQ graph", "int8", convert=True, flags=flags)
    return Route("builder flags, calibrator", "int8", flags=flags, calibrator=True)


def _usual_route(model: Model, precision: str, device: Device, installed: Installed) -> Route:
    features = installed.features
    has_flags = "flag_FP16" in features
    # Before TensorRT 10, and on its DLAs, even the graph's own types need flags to allow them.
    weak_only = _only_weak_types(installed) or (has_flags and device.kind == "dla")
    own = model.own_files.get(precision)
    stored = (own or model.facts).precision

    def untouched(name: str, computes: str) -> Route:
        # Strong types would keep all around a Q/DQ file's int8 layers in fp32, as 8 does not.
        by_flags = weak_only or (stored == "int8" and has_flags and model.spec.route == "auto")
        return Route(name, computes, flags=_FLAGS.get(stored, ()) if by_flags else ())

    if precision == "tf32" and not model.spec.builder.tf32:
        return Route("none", precision, skip="`builder.tf32` is off")
    if precision == "as-is" or (precision == "best" and (own or stored != "fp32")):
        able = model.spec.builder.tf32 and float(device.compute_capability or 0) >= 8
        tf32 = stored == "fp32" and able
        return untouched("own file" if own else "original graph", "tf32" if tf32 else stored)
    if stored == ("fp32" if precision == "tf32" else precision):
        return untouched("own file" if own else "original graph", precision)
    if stored != "fp32":
        reason = f"the file is in {stored} already, and is never converted twice. Use as-is"
        return Route("none", precision, skip=reason)

    if precision == "best":
        if has_flags and model.spec.route == "auto":
            # As trtexec's --best, which leaves out what a GPU lacks.
            capability = float(device.compute_capability or 0)
            has = {"FP16": True, "BF16": capability >= 8, "INT8": capability != 10.3}
            flags = tuple(flag for flag in has if has[flag] and f"flag_{flag}" in features)
            if "INT8" not in flags:
                return Route("builder flags", "fp16", flags=flags)
            return _with_int8(model, precision, device, flags)
        if device.kind == "cpu":
            return Route("original graph", "fp32")
        precision = "fp16"
    if precision in ("bf16", "fp8") and weak_only:
        return Route("none", precision, skip=f"{precision} needs TensorRT 10 or later")
    if has_flags and precision != "fp8" and (weak_only or model.spec.route == "auto"):
        if precision != "int8":
            return Route("builder flags", precision, flags=_FLAGS[precision])
        return _with_int8(model, precision, device, _FLAGS[precision])
    if precision == "int8" and model.calibration_cache:
        reason = (
            "a calibration cache needs the builder flags of TensorRT 8 or 10; "
            "for other backends, give `calibration.samples` in its place"
        )
        return Route("none", precision, skip=reason)
    kind = "Q/DQ graph" if precision in QUANTIZED else "graph"
    return Route(f"{precision} {kind}", precision, convert=True)
