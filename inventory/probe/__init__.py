"""Find this host's devices, and watch them while they are timed. It runs on Python 3.8.

Every worker step imports this, so what only some need is imported where it is used.
"""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from inventory import ABSENT
from inventory.probe import modes
from inventory.probe.cpu import find_cpu
from inventory.probe.jetson import find_jetson, is_supported

if TYPE_CHECKING:
    from inventory.probe.cpu_watch import CpuWatch
    from inventory.probe.gpu_watch import GpuWatch
    from inventory.probe.watch import JetsonWatch

__all__ = ["board_state", "find_devices", "is_jetson", "missing_gpu", "watch_board", "watch_device"]

ROOT = Path("/")
_OF_THE_MODULE = ("family", "jetpack_version", "power_mode", "power_modes", "clocks")
_THOR = "11.0"  # The compute capability of the one Jetson that has MIG.


def is_jetson() -> bool:
    """Tell whether this is a Jetson that can run jobs."""
    return is_supported(ROOT)


def board_state() -> dict[str, str | None]:
    """Return the power mode and clocks, which the board's owner can change between two steps."""
    return modes.state(ROOT) if is_jetson() else {"power_mode": None, "clocks": None}


def watch_board() -> JetsonWatch:
    """Return a context manager that samples a Jetson's sensors, and elsewhere does nothing."""
    from inventory.probe.watch import JetsonWatch

    return JetsonWatch(ROOT if is_jetson() else None)


def watch_device(
    uuid: str | None, on_cpu: bool, metering: bool, interval_s: float | None = None
) -> JetsonWatch | GpuWatch | CpuWatch:
    """Return a context manager whose `summary` holds the device's readings within it."""
    if is_jetson():
        return watch_board()
    if on_cpu:
        from inventory.probe.cpu_watch import CpuWatch

        return CpuWatch(ROOT)
    from inventory.probe.gpu_watch import GpuWatch

    return GpuWatch(uuid, metering, interval_s)


def find_devices() -> dict[str, Any]:
    from inventory.probe.machine import machine_id

    cpu = find_cpu(ROOT)
    jetson, problems = find_jetson(ROOT, cpu["memory_gb"])
    gpus: list[dict[str, Any]] = []
    if jetson:
        cpu.update({key: jetson[key] for key in _OF_THE_MODULE})
        cpu["device_model"] = f"{jetson['device_model']} CPU"
        gpus, troubles = _jetson_gpus(jetson)
        problems += troubles
    elif not problems:
        from inventory.probe.nvml import find_gpus

        gpus, problems = find_gpus(cpu["memory_gb"])
        gpus = gpus or missing_gpu(problems)
    machine = {"machine_id": machine_id(ROOT)}
    devices = [found if "absent" in found else {**found, **machine} for found in (*gpus, cpu)]
    return {"devices": devices, "problems": problems}


def missing_gpu(problems: list[str]) -> list[dict[str, Any]]:
    """Stand in for GPUs that should work and do not, or else a run would choose the CPU."""
    absent = {"name": "gpu0", "kind": "gpu", "absent": f"{ABSENT} {'; '.join(problems)}"}
    return [absent] if problems else []


def _jetson_gpus(module: dict[str, Any]) -> tuple[list[dict[str, Any]], list[str]]:
    """Return the module's GPU, or its slices, which share its memory and its power mode."""
    if module["compute_capability"] != _THOR:
        return [module], []
    from inventory.probe.nvml import find_gpus, in_mig_mode

    if not in_mig_mode():
        return [module], []
    found, problems = find_gpus(None)
    slices = []
    for piece in found:
        profile = piece["device_model"].partition("MIG ")[2] or piece["name"]
        model = f"{module['device_model']} MIG {profile}"
        own = {"name": piece["name"], "uuid": piece["uuid"], "device_model": model}
        slices.append({**module, **own})
    return slices or missing_gpu(problems), problems
