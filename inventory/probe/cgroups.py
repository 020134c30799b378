"""The limits that a container or a service manager puts on this process."""

from __future__ import annotations

import re
from pathlib import Path, PurePosixPath

from inventory.probe.files import read, read_int


def cpu_limit(root: Path) -> float | None:
    """In cores."""
    settings = [
        read(folder / "cpu.max")
        or f"{read_int(folder / 'cpu.cfs_quota_us')} {read_int(folder / 'cpu.cfs_period_us')}"
        for folder in _groups(root, "cpu")
    ]
    quotas = (re.match(r"(\d+) (\d+)", setting) for setting in settings)  # Not `max` or -1.
    return min((int(quota[1]) / int(quota[2]) for quota in quotas if quota), default=None)


def memory_limit(root: Path) -> int | None:
    """In bytes. Version 1 writes a huge number for no limit."""
    names = ("memory.max", "memory.limit_in_bytes")
    limits = (read_int(folder / name) for folder in _groups(root, "memory") for name in names)
    return min(filter(None, limits), default=None)


def _groups(root: Path, controller: str) -> list[Path]:
    """Our group and those above it, in versions 1 and 2. A container sees its own at the top."""
    top, folders = root / "sys/fs/cgroup", []
    for controllers, name in re.findall(
        r"(?m)^\d+:([^:\n]*):/(.*)$", read(root / "proc/self/cgroup")
    ):
        if not controllers or controller in controllers.split(","):
            group, mount = PurePosixPath(name), top / controller if controllers else top
            folders += [mount / each for each in (group, *group.parents)]
    return folders or [top]
