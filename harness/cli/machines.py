"""The commands that list and test devices."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from harness.cli import options as o
from harness.cli.campaigns import where
from results.output import Format


def devices(
    selectors: o.Devices = None,
    address: o.Address = None,
    runtime: o.Runtimes = None,
    fleet: o.FleetFile = None,
    wait_for_devices: o.Wait = None,
    output: o.Output = Format.TABLE,
) -> None:
    """List the devices, and the backends that can run on each."""
    from harness.doctor.devices import DeviceState, list_devices, show_devices

    hosts = replace(where(address, runtime, fleet, wait_for_devices), briefly=True)
    found = list_devices(hosts, selectors, bool(fleet))
    show_devices(found, output)
    raise typer.Exit(any(device["state"] == DeviceState.ABSENT for device in found))


def doctor(
    thorough: Annotated[
        bool,
        typer.Option(
            "--thorough", help="Try each precision route, several profiles and a plugin too."
        ),
    ] = False,
    trtexec: Annotated[
        str | None,
        typer.Option(metavar="PATH", help="The hosts' trtexec, if not on PATH or JetPack's."),
    ] = None,
    out: Annotated[Path | None, o.output_file("Write a record for a bug report, as JSON.")] = None,
    selectors: o.Devices = None,
    address: o.Address = None,
    runtime: o.Runtimes = None,
    output: o.Output = Format.TABLE,
) -> None:
    """Build, run and check a small model on every device, and let trtexec time it too."""
    from harness.doctor.examine import examine
    from harness.doctor.views import record_text, require_writable, show_examination

    if out:
        require_writable(out)
    found = examine(where(address, runtime), selectors or None, thorough, trtexec)
    show_examination(found, output, thorough)
    if out:
        out.write_text(record_text(found))
    raise typer.Exit(not found.passed)
