"""Tell this machine from every other, whatever it is called.

/etc/machine-id cannot: boards flashed from one image share it, and a container has none or a new
one each time. DMI's serial numbers need root, so two users would disagree about one machine.
"""

from __future__ import annotations

import hashlib
import os
import re
from pathlib import Path

from inventory.probe.files import find, read
from inventory.probe.jetson import read_tree

# Any text. It names a machine whose hardware is hidden, or one of several simulated on one host.
VARIABLE = "TRTFLEET_MACHINE_ID"
_LOCALLY_ASSIGNED = 0x02  # A bit of a MAC address's first byte.


def machine_id(root: Path = Path("/")) -> str:
    """Return a digest of the best fact that there is. Only the last one changes at a reboot."""
    return _digest(
        _named()
        or _hardware(root)
        or read(root / "proc/sys/kernel/random/boot_id") + read(root / "etc/machine-id")
        or os.uname().nodename
    )


def lasting_id(root: Path = Path("/")) -> str:
    """Return `machine_id` if it outlasts a reboot, and otherwise a digest of the host's names."""
    return _digest(_named()) if _named() else hardware_id(root)


def hardware_id(root: Path = Path("/")) -> str:
    """Return `lasting_id` as it is at boot, when no login has set the variable."""
    return _digest(_hardware(root) or f"{os.uname().nodename} {read(root / 'etc/machine-id')}")


def _named() -> str:
    return os.environ.get(VARIABLE, "").strip()


def _hardware(root: Path) -> str:
    return _module_serial(root) or _network_card(root) or _gpu_uuids(root)


def _digest(fact: str) -> str:
    return hashlib.sha256(os.fsencode(f"trtfleet {fact}")).hexdigest()[:12]


def _module_serial(root: Path) -> str:
    serial = read_tree(root, "serial-number")
    return serial if len(set(serial)) > 1 else ""  # A blank EEPROM gives one digit, repeated.


def _network_card(root: Path) -> str:
    """Return the lowest permanent address of a built-in card. A container sees none."""
    addresses = [
        read(card / "address").strip()
        for card in find(root / "sys/class/net", "*")
        if (card / "device").exists()
        and read(card / "addr_assign_type").strip() == "0"
        and "/usb" not in str((card / "device").resolve())
    ]
    lowest = min(filter(re.compile(r"(?!(00:){5})(\w\w:){5}\w\w").fullmatch, addresses), default="")
    if lowest and int(lowest[:2], 16) & _LOCALLY_ASSIGNED:  # Unique only within its own network.
        return lowest + read(root / "etc/machine-id").strip()
    return lowest


def _gpu_uuids(root: Path) -> str:
    """Ask the kernel, as NVML can hang, and this is called outside the workers too."""
    described = map(read, find(root / "proc/driver/nvidia/gpus", "*/information"))
    return " ".join(sorted(re.findall(r"GPU-[0-9a-f]{8}-[0-9a-f-]+", " ".join(described))))
