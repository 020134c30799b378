"""The commands that list and test devices."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

from harness.cli import options as o
from harness.cli.campaigns import exit_as, measured_rows, where

if TYPE_CHECKING:
    from inventory.devices import Device, Host

_INSTALL_ADVICE = (
    "has no GPU backend. Install trtfleet with its `tensorrt` extra (`rtx` for TensorRT-RTX), or "
    "name a Python that has TensorRT or onnxruntime-gpu with --runtime NAME=PYTHON"
)


def devices(
    selectors: o.Devices = None,
    address: o.Address = None,
    runtime: o.Runtimes = None,
    fleet: o.FleetFile = None,
    wait_for_devices: o.Wait = None,
    output: o.Output = o.Format.TABLE,
) -> None:
    """List the devices, and the backends that can run on each."""
    from harness.cli.output import emit
    from harness.cluster.fleet import open_fleet
    from harness.plan.places import select_devices

    with open_fleet(where(address, runtime, fleet, wait_for_devices)) as opened:
        hosts = opened.hosts
    rows = [
        _described(host, device, bool(fleet))
        for host, device in select_devices(selectors or ["kind=*"], hosts)
    ]
    shown = ["device", "state", "expected", "device_model", "driver_version", "backends", "tags"]
    emit(rows, output, shown)
    raise typer.Exit(any(row["state"] == "absent" for row in rows))


def doctor(
    selectors: o.Devices = None,
    address: o.Address = None,
    runtime: o.Runtimes = None,
    output: o.Output = o.Format.TABLE,
) -> None:
    """Build, run and check a small model on every device."""
    from harness.campaign.builtin import doctor_campaign
    from harness.cli.output import emit, say
    from harness.models.builtin import write_convnet

    with tempfile.TemporaryDirectory() as folder:
        campaign = doctor_campaign(write_convnet(Path(folder) / "convnet.onnx"), selectors or None)
        rows = measured_rows(campaign, Path(folder) / "store", where(address, runtime))
        for row in rows:
            if row["status"] == "failed" and row["log"]:
                lines = (Path(folder) / "store" / row["log"]).read_text().splitlines()
                say("\n".join([f"The end of the log of {row['device']}:", *lines[-12:]]))
    shown = [row for row in rows if (row["kind"], row["backend"]) != ("cpu", "tensorrt")]
    columns = ["device", "runtime", "backend", "backend_version", "status", "reason"]
    kept = [*columns, "device_model", "median_ms", "accuracy"]
    emit([{key: row[key] for key in kept} for row in shown], output, columns)
    for device in dict.fromkeys(row["device"] for row in shown):
        if all(row["status"] == "skipped" for row in shown if row["device"] == device):
            say(f"{device} {_INSTALL_ADVICE}")
    raise exit_as(rows)


def _described(host: Host, device: Device, listed: bool) -> dict[str, Any]:
    from inventory.capabilities import why_not_backend

    backends = []
    for runtime in host.runtimes:
        suffix = f" ({runtime.name})" if len(host.runtimes) > 1 else ""
        backends += [f"broken{suffix}: {runtime.error}"] if runtime.error else []
        for name, installed in runtime.backends.items():
            if not why_not_backend(device, runtime, name):
                backends.append(
                    f"{name} {installed.version or f'broken: {installed.error}'}{suffix}"
                )
    tags = ",".join(f"{key}={value}" for key, value in device.tags.items())
    return {
        **device.columns(),
        "state": "absent" if device.absent else "busy" if device.busy else "idle",
        "expected": device.expected if listed else None,
        "backends": None if device.absent else "; ".join(backends) or "none",
        "tags": tags or None,
        "price": host.price,
        "price_per_hour": host.price_per_hour,
    }
