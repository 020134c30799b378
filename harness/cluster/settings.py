"""Under these settings, Ray contacts nothing that the user did not name."""

from __future__ import annotations

import json
import os
import time
from collections.abc import Iterable
from pathlib import Path

from agents.cache import default_root
from agents.host import code_version
from harness.memory import usable_memory
from inventory.devices import Device, Host

LOOPBACK = "127.0.0.1"
QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "off",  # With the first alone, one report is still sent.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # Under `uv run`, Ray would upload the user's folder.
    "RAY_DEFAULT_PYTHON_VERSION_MATCH_LEVEL": "minor",
}
ONLY_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
PRELOAD, LEAN_WORKER = "RAY_preload_python_modules", "harness.cluster.lean_worker"
# Ray's smallest share of a resource: it places a task, and keeps no other task out.
TOKEN_SHARE = 0.0001
CHUNK_BYTES = 8 * 2**20
_HOST_PREFIX, _VERSION_PREFIX = "trtfleet-host:", "trtfleet-version:"
_AGENT_PREFIX, _START_PREFIX = "trtfleet-agent:", "trtfleet-start:"
# Where, in the head's key-value store, agents claim their names and record that they have joined.
NAMESPACE = b"trtfleet"
_MEMORY_FOR_BUILDS = 0.8
# Only chunks of files pass through it, and on a Jetson it comes out of the GPU's memory.
_OBJECT_STORE_BYTES = 100 * 2**20


def device_resource(device: Device) -> str:
    """A Jetson does one step at a time. As one resource, it needs one of Ray's workers for that."""
    return f"trtfleet-device:{f'{device.host}/module' if device.family == 'jetson' else device.id}"


def joining_resources(agent_id: str) -> tuple[str, str]:
    """Return the resource that all of an agent's nodes have, and that of its next node alone."""
    return f"{_AGENT_PREFIX}{agent_id}", f"{_START_PREFIX}{agent_id}:{time.time_ns()}"


def host_resource(name: str) -> str:
    return f"{_HOST_PREFIX}{name}"


def agent_resource(resources: Iterable[str]) -> str | None:
    """Return the resource that places a task on this agent, and on no other of the same name."""
    return next((name for name in resources if name.startswith(_AGENT_PREFIX)), None)


def start_resource(resources: Iterable[str]) -> str | None:
    return next((name for name in resources if name.startswith(_START_PREFIX)), None)


def host_named_in(resources: Iterable[str]) -> str | None:
    return _named(_HOST_PREFIX, resources)


def version_named_in(resources: Iterable[str]) -> str | None:
    return _named(_VERSION_PREFIX, resources)


def _named(prefix: str, resources: Iterable[str]) -> str | None:
    return next((name.removeprefix(prefix) for name in resources if name.startswith(prefix)), None)


def node_environment(home: Path) -> dict[str, str]:
    """Give Ray a HOME with an empty cluster file: without one, it asks the clouds' metadata."""
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    inherited = {k: v for k, v in os.environ.items() if k not in ("RAY_ADDRESS", "RAY_TMPDIR")}
    return {
        **inherited,
        **QUIET,
        "HOME": str(home),
        "TRTFLEET_USER_HOME": str(Path.home()),
        "TRTFLEET_CACHE": str(default_root()),
        # Ray would kill its own worker for the memory that a build takes, and hide the cause.
        "RAY_memory_monitor_refresh_ms": "0",
        "RAY_worker_niceness": "0",  # Our workers would inherit Ray's 15, and be timed at it.
        # A run keeps its idle workers, as a new one would start beside a step that is timed.
        "RAY_idle_worker_killing_time_threshold_ms": str(7 * 86400 * 1000),
        PRELOAD: LEAN_WORKER,
        "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
    }


def node_arguments(
    host: Host | None, address: str, memory_gb: float | None = None, marks: Iterable[str] = ()
) -> list[str]:
    """Return the arguments of `ray start`. A node with no host offers no devices.

    `marks` are further resources, by which the node is known.
    """
    devices = {device_resource(device) for device in (host.devices if host else ())}
    resources = dict.fromkeys((*devices, *marks), 1)
    resources |= {host_resource(host.name): 1} if host else {}
    resources[_VERSION_PREFIX + code_version()] = 1
    memory = memory_gb * 2**30 if memory_gb else usable_memory() * _MEMORY_FOR_BUILDS
    return [
        "--block",
        f"--memory={int(memory)}",
        "--disable-usage-stats",
        "--include-log-monitor=false",
        "--num-gpus=0",
        # Tasks ask for no CPU. This is how many of Ray's workers are kept ready.
        f"--num-cpus={len(devices) + (len(devices) > 1)}",
        f"--node-ip-address={address}",
        f"--object-store-memory={_OBJECT_STORE_BYTES}",
        f"--resources={json.dumps(resources)}",
    ]


def head_arguments(port: int) -> list[str]:
    return ["--head", "--no-monitor", "--include-dashboard=false", f"--port={port}"]
