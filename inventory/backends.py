"""What each backend is and does. Other code asks for a trait, and never tests a name."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Backend:
    """The traits of an inference library. `name` is what campaigns and rows call it."""

    name: str
    title: str
    kinds: tuple[str, ...] = ()  # The kinds of device that it runs on.
    # It builds an engine file, with optimization profiles.
    builds_engines: bool = False
    # Its builder picks kernels by timing them on the device. See `builds_by_timing`.
    times_kernels: bool = False
    has_trtexec: bool = False  # trtexec can build and time what it runs.
    # A layer is an ONNX node, or a fused operator that does not name the nodes in it.
    layers_are_operators: bool = False
    gpu_package: str | None = None  # The package to install, if the usual one is for CPUs alone.
    simulated_on_gpu: tuple[str, ...] = ()  # Precisions that it runs on a GPU in a wider type.
    oldest: tuple[int, ...] = ()  # The first version that can be used.


TENSORRT = Backend(
    "tensorrt",
    "TensorRT",
    ("gpu", "dla"),
    builds_engines=True,
    times_kernels=True,
    has_trtexec=True,
    oldest=(8, 5),  # Earlier ones build, but cannot be run by tensor names.
)
ONNX_RUNTIME = Backend(
    "onnxruntime",
    "ONNX Runtime",
    ("cpu", "gpu"),
    layers_are_operators=True,
    gpu_package="onnxruntime-gpu",
    simulated_on_gpu=("int8", "fp8"),
)
# A device gets the first of these that it can use.
BACKENDS = {backend.name: backend for backend in (TENSORRT, ONNX_RUNTIME)}


def backend_of(name: str | None) -> Backend:
    """Return the backend of that name. A row that names none, or a later one, has no traits."""
    return BACKENDS.get(name or "") or Backend(name or "", name or "")


def backends_for(kind: str | None) -> list[Backend]:
    """Return the backends for a kind of device, best first. An unknown kind may take any."""
    return [backend for backend in BACKENDS.values() if kind is None or kind in backend.kinds]


def builds_by_timing(name: str, version: str | None) -> bool:
    """Tell whether a build needs its device to itself. TensorRT-RTX's builder times nothing."""
    return backend_of(name).times_kernels and not is_rtx(version)


def is_rtx(version: str | None) -> bool:
    """Tell whether a version of TensorRT is that of TensorRT-RTX, which counts from 1."""
    return (version or "").endswith("-rtx")
