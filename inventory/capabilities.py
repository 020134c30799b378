"""What a backend can do on a device, as far as is known before anything is built."""

from __future__ import annotations

import re

from inventory.devices import Device, Runtime
from inventory.selector import Term

_LEAST_COMPUTE_CAPABILITY = {"fp16": 5.3, "int8": 6.1, "tf32": 8.0, "bf16": 8.0, "fp8": 8.9}
_NOT_ON_A_CPU = {
    "tf32": "TF32 is a mode of NVIDIA's tensor cores; a CPU has none",
    "bf16": "ONNX Runtime has no bf16 kernels for the CPU",
    "fp8": "ONNX Runtime has no fp8 kernels for the CPU",
}


def best_backend(device: Device, runtime: Runtime) -> str | None:
    """A TensorRT that is installed but broken still counts, so that it fails in the open."""
    usable = (b for b in ("tensorrt", "onnxruntime") if not why_not_backend(device, runtime, b))
    return next(usable, None)


def why_not_backend(device: Device, runtime: Runtime, backend: str) -> str | None:
    if backend == "tensorrt" and device.kind == "cpu":
        return "TensorRT does not run on a CPU"
    if backend != "tensorrt" and device.kind == "dla":
        return "only TensorRT runs on a DLA"
    if runtime.error:
        return None
    installed = runtime.backends.get(backend)
    if installed is None:
        return f"{backend} is not installed in runtime '{runtime.name}' of {device.host}"
    if device.dla_core is not None and device.dla_core >= installed.dla_cores:
        return f"the TensorRT in runtime '{runtime.name}' of {device.host} cannot use this DLA"
    cpu_build = not installed.error and "cuda" not in installed.features
    if backend == "onnxruntime" and device.kind != "cpu" and cpu_build:
        return f"runtime '{runtime.name}' of {device.host} has onnxruntime, not onnxruntime-gpu"
    return None


def why_too_old(device: Device, runtime: Runtime, backend: str) -> str | None:
    version = runtime.backends[backend].version or ""
    # Before 8.5 it builds, but cannot be run by tensor names. TensorRT-RTX counts from 1.
    if backend != "tensorrt" or not re.match(r"([0-7]|8\.[0-4])\.[\d.]*$", version):
        return None
    cure = "JetPack 5.1" if device.family == "jetson" else "TensorRT 8.5"
    return (
        f"runtime '{runtime.name}' of {device.host} has TensorRT {version}, which is too old. "
        f"Install {cure} or later"
    )


def why_not_precision(device: Device, backend: str, precision: str) -> str | None:
    if device.kind == "cpu":
        return _NOT_ON_A_CPU.get(precision)
    if device.kind == "dla":
        able = precision in ("fp16", "int8", "unknown")
        return None if able else "a DLA computes in fp16 and int8 only"
    least = _LEAST_COMPUTE_CAPABILITY.get(precision, 0)
    if device.compute_capability and float(device.compute_capability) < least:
        return (
            f"{precision} needs compute capability {least}; "
            f"{device.device_model} has {device.compute_capability}"
        )
    if backend == "onnxruntime" and precision in ("int8", "fp8"):
        return f"ONNX Runtime's CUDA provider only simulates {precision}; use TensorRT"
    return None


def why_not_state(device: Device, modes: list[str] | None, clocks: str | None) -> str | None:
    """How a Jetson differs from what is required of it, and the command that would mend that."""
    if device.family != "jetson":
        return None
    unmet = []
    wanted = [Term("power_mode", "=", mode) for mode in modes or ()]
    if wanted and not any(term.accepts(device.power_mode) for term in wanted):
        known = device.power_modes
        number = next((known[name] for t in wanted for name in known if t.accepts(name)), None)
        if number is not None:
            fix = f"set it with `sudo nvpmodel -m {number}`"
        elif known:
            fix = f"it has only {', '.join(known)}"
        else:
            fix = "set it with `sudo nvpmodel -m ID`, taking the ID from /etc/nvpmodel.conf"
        mode = device.power_mode or "unknown"
        unmet.append(f"its power mode is {mode}, not {' or '.join(modes or ())}: {fix}")
    if clocks and device.clocks != clocks:
        fix = "`sudo jetson_clocks`" if clocks == "locked" else "`sudo jetson_clocks --restore`"
        fix += " or a reboot" * (clocks != "locked")
        unmet.append(f"its clocks are {device.clocks or 'unknown'}, not {clocks}: run {fix}")
    return f"{device.host} is not as required: {', and '.join(unmet)}" if unmet else None
