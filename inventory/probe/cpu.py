"""The CPU, as much of it as this process may use."""

from __future__ import annotations

import os
import platform
import re
from pathlib import Path
from typing import Any

from inventory.probe.cgroups import cpu_limit
from inventory.probe.files import read


def find_cpu(root: Path) -> dict[str, Any]:
    named = re.search(r"^model name\s*:\s*(.+)$", read(root / "proc/cpuinfo"), re.MULTILINE)
    memory = re.search(r"MemTotal:\s*(\d+)", read(root / "proc/meminfo"))
    return {
        "name": "cpu",
        "kind": "cpu",
        "family": "cpu",
        "device_model": " ".join(named[1].split()) if named else f"{platform.machine()} CPU",
        "memory_gb": round(int(memory[1]) / 2**20) if memory else None,
        "threads": _usable_cores(root),
    }


def _usable_cores(root: Path) -> int:
    """Physical cores within the affinity mask and the container's quota: more threads contend."""
    topology = root / "sys/devices/system/cpu"
    cores = {
        read(topology / f"cpu{cpu}/topology/thread_siblings_list") or cpu
        for cpu in os.sched_getaffinity(0)
    }
    return max(1, int(min(len(cores), cpu_limit(root) or len(cores))))
