"""The release of Jetson Linux (L4T), and the JetPack that it belongs to."""

from __future__ import annotations

import re
from pathlib import Path

from inventory.probe.files import read

# Exact releases only: 36.4.0 and 36.4.3 are different JetPacks, so a neighbour says nothing.
_L4T_OF_JETPACK = {
    "5.0": ("34.1.0",),
    "5.0.1": ("34.1.1",),
    "5.0.2": ("35.1.0",),
    "5.1": ("35.2.1",),
    "5.1.1": ("35.3.1",),
    "5.1.2": ("35.4.1",),
    "5.1.3": ("35.5.0",),
    "5.1.4": ("35.6.0",),
    "5.1.5": ("35.6.1", "35.6.2"),
    "5.1.6": ("35.6.4",),
    "5.1.7": ("35.6.5",),
    "5.1.8": ("35.7.0",),
    "6.0": ("36.2.0", "36.3.0"),
    "6.1": ("36.4.0", "36.4.2"),
    "6.2": ("36.4.3",),
    "6.2.1": ("36.4.4", "36.4.7"),
    "6.2.2": ("36.5.0",),
    "6.2.3": ("36.5.2",),
    "7.0": ("38.2.0", "38.2.1", "38.2.2"),
    "7.1": ("38.4.0",),
    "7.2": ("39.2.0",),
    "7.2.1": ("39.2.1",),
}


def find_l4t(root: Path) -> str | None:
    """Three numbers, such as 36.4.3."""
    release = read(root / "etc/nv_tegra_release")
    found = re.search(r"\bR(\d+)\b.*?REVISION:\s*(\d+)(?:\.(\d+))?", release) or _packaged(root)
    return ".".join(found.groups("0")) if found else None


def jetpack_of(l4t: str | None) -> str | None:
    return next((name for name, releases in _L4T_OF_JETPACK.items() if l4t in releases), None)


def _packaged(root: Path) -> re.Match[str] | None:
    for entry in read(root / "var/lib/dpkg/status").split("\n\n"):
        # A removed package keeps its entry, and its version, until it is purged.
        if "Package: nvidia-l4t-core\n" in entry and re.search(r"(?m)^Status:.* installed$", entry):
            return re.search(r"(?m)^Version: (?:\d+:)?(\d+)\.(\d+)(?:\.(\d+))?", entry)
    return None
