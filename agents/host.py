"""Describe this host: its devices, its version of trtfleet, and the backends of each runtime."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import os
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import agents
import inventory
from agents.cache import Cache
from agents.launch import launch
from agents.locks import device_is_taken, host_is_taken, host_lock
from agents.remembered import Remembered
from inventory.devices import Device, Host, Installed, Runtime, host_from_json
from inventory.probe import missing_gpu
from inventory.probe.cpu import find_cpu

OWN_RUNTIME = "default"
# JetPack installs TensorRT for this Python alone.
JETPACK_RUNTIME, JETPACK_PYTHON = "jetpack", "/usr/bin/python3"
_SETTINGS, _AT_START = "TRTFLEET_HOST_SETTINGS", "TRTFLEET_HOST_AT_START"
_PROBE_TIMEOUT_S = 120
_NOT_PROBED = "its backends were not probed, as that would disturb the step that is running"


@dataclass(frozen=True)
class HostSettings:
    """The settings that the user gives a host. `runtimes` maps names to Python executables."""

    name: str = field(default_factory=socket.gethostname)
    tags: dict[str, str] = field(default_factory=dict)
    runtimes: dict[str, str] = field(default_factory=dict)

    def environment(self, found: Host | None = None) -> dict[str, str]:
        """Return the variables by which a Ray node passes these on to `describe_agent`."""
        at_start = {_AT_START: json.dumps(asdict(found))} if found else {}
        return {_SETTINGS: json.dumps(asdict(self)), **at_start}


@functools.lru_cache
def code_version() -> str:
    """Return the release with a digest of the agents' code, as installs from git share a number."""
    digest = hashlib.sha256()
    for package in (agents, inventory):
        for path in sorted(Path(package.__path__[0]).rglob("*.py")):
            digest.update(path.read_bytes())
    return f"{agents.__version__}+{digest.hexdigest()[:8]}"


def describe_agent(briefly: bool = False) -> Host:
    """Describe the host as it is now. A device that has gone since its agent started is absent."""
    settings = HostSettings(**json.loads(os.environ.get(_SETTINGS, "{}")))
    if _AT_START not in os.environ:
        return describe_host(settings, briefly)
    before = host_from_json(json.loads(os.environ[_AT_START]))
    busy = {device.name for device in before.devices if _is_busy(device)}
    try:
        now = describe_host(settings, briefly, before)
    except OSError as error:
        now = replace(before, problems=(f"it cannot be probed: {error}",))
    # Numbers shift when a GPU drops off the bus, so a device keeps the name of its UUID.
    names = {device.uuid or device.name: device.name for device in before.devices}
    found = {device.uuid or device.name: device for device in now.devices}
    why = "absent: the agent had this device when it started, and no longer finds it"
    devices = [
        replace(found.pop(key), name=old.name, busy=old.name in busy)
        if key in found
        else replace(old, absent=why)
        for key, old in zip(names, before.devices)
    ]
    problems = (
        *now.problems,
        *(f"restart its agent to offer {d.device_model}" for d in found.values() if not d.absent),
    )
    return replace(now, devices=tuple(devices), problems=problems)


def describe_host(
    settings: HostSettings, briefly: bool = False, at_start: Host | None = None
) -> Host:
    """Describe the host. While a step has it alone, give the last description, and probe nothing.

    If that is missing or out of date, wait for the step, as a plan needs the backends' versions.
    With `briefly`, make do with the description `at_start`, or with a list of the devices.
    """
    cache = Cache()
    pythons, remembered = _pythons(settings), _remembered(cache, settings)
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(host_lock(wait=False))
        except BlockingIOError:
            if host := remembered.read():
                return _with_states(host)
            if briefly:
                host = at_start or _probe(cache, settings, {})
                return _with_states(replace(host, problems=(*host.problems, _NOT_PROBED)))
            stack.enter_context(host_lock())
        host = _probe(cache, settings, pythons)
        remembered.write(host)
    return _with_states(host)


def last_description(settings: HostSettings) -> Host | None:
    """Return what the host's last probe found, unless it has restarted or changed its packages."""
    return _remembered(Cache(), settings).read()


def _pythons(settings: HostSettings) -> dict[str, str]:
    return {**settings.runtimes, OWN_RUNTIME: settings.runtimes.get(OWN_RUNTIME, sys.executable)}


def _remembered(cache: Cache, settings: HostSettings) -> Remembered:
    identity = asdict(settings), code_version()
    return Remembered(cache, identity, [*_pythons(settings).values(), JETPACK_PYTHON])


def _probe(cache: Cache, settings: HostSettings, pythons: dict[str, str]) -> Host:
    """Probe in workers, so that a driver or an import that crashes is a finding like any other."""
    with ThreadPoolExecutor() as pool:
        probing = pool.submit(launch, cache, sys.executable, {"step": "devices"}, _PROBE_TIMEOUT_S)
        runtimes = list(pool.map(lambda item: _runtime(cache, *item), pythons.items()))
        outcome = probing.result()
        found = outcome.probed or {
            "devices": [*missing_gpu([f"no GPU: {outcome.error}"]), find_cpu(Path("/"))],
            "problems": [f"no GPU: {outcome.error}"],
        }
        devices = [
            Device(settings.name, tags=settings.tags, **device) for device in found["devices"]
        ]
        if pythons and devices[0].family == "jetson":
            if JETPACK_RUNTIME not in pythons and Path(JETPACK_PYTHON).exists():
                runtimes.insert(
                    len(settings.runtimes), _runtime(cache, JETPACK_RUNTIME, JETPACK_PYTHON)
                )
            devices[1:1] = _dla_cores(devices[0], runtimes)
    return Host(settings.name, tuple(devices), tuple(runtimes), tuple(found["problems"]))


def _dla_cores(gpu: Device, runtimes: list[Runtime]) -> list[Device]:
    """List the cores that a TensorRT here can use: some boards have cores that theirs cannot."""
    count = max(
        installed.dla_cores for r in runtimes for installed in [Installed(), *r.backends.values()]
    )
    model = f"{gpu.device_model} DLA"
    return [
        replace(gpu, name=f"dla{i}", kind="dla", device_model=model, dla_core=i)
        for i in range(count)
    ]


def _with_states(host: Host) -> Host:
    return replace(host, devices=tuple(replace(d, busy=_is_busy(d)) for d in host.devices))


def _is_busy(device: Device) -> bool:
    """A step on any part of a Jetson takes the whole module."""
    whole_module = device.family == "jetson" and host_is_taken()
    return whole_module or device_is_taken(device.uuid or device.kind or "")


def _runtime(cache: Cache, name: str, python: str) -> Runtime:
    outcome = launch(cache, python, {"step": "probe"}, _PROBE_TIMEOUT_S)
    if outcome.error:
        return Runtime(name, python, error=outcome.error)
    backends = {
        name: Installed.from_json(found) for name, found in outcome.probed["backends"].items()
    }
    return Runtime(name, python, backends, outcome.probed["python_version"])
