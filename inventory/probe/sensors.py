"""A Jetson's sensors in sysfs: found once, so that a sample reads only a few files."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path

from inventory.probe.files import find, read, read_int
from inventory.probe.modes import gpu_devfreq
from inventory.probe.readings import Reading, is_gpu_zone, rails_of_total


@dataclass(frozen=True)
class Sensors:
    rails: dict[str, tuple[Path, ...]]  # Files whose product is microwatts; the total's rails only.
    zones: dict[str, Path]
    gpu_clock: Path | None
    overcurrent: tuple[Path, ...]


def find_sensors(root: Path) -> Sensors:
    # The same monitor shows in both places, under a number that changes between boots.
    links = find(root, "sys/class/hwmon/hwmon*") + find(root, "sys/bus/i2c/devices/*/hwmon/hwmon*")
    monitors = sorted({link.resolve() for link in links})
    rails = [rail for monitor in monitors for rail in _rails(monitor)]
    names = [name for name, _ in rails]
    summed = rails_of_total(names)
    if any(names.count(name) > 1 for name in summed):
        summed = ()  # The carrier has a rail of the same name, and either could be the module's.
    zones = find(root, "sys/devices/virtual/thermal/thermal_zone*") or find(
        root, "sys/class/thermal/thermal_zone*"
    )
    devfreq = gpu_devfreq(root)
    return Sensors(
        rails={name: files for name, files in rails if name in summed},
        zones={name: zone / "temp" for zone in zones if (name := read(zone / "type").strip())},
        gpu_clock=devfreq / "cur_freq" if devfreq else None,
        overcurrent=tuple(file for each in monitors for file in find(each, "oc*_event_cnt")),
    )


def sample(sensors: Sensors) -> Reading:
    zones = _temperatures({n: file for n, file in sensors.zones.items() if is_gpu_zone(n)})
    if Reading(zones_c=zones).gpu_c is None:
        zones = _temperatures(sensors.zones)
    rails = {name: _milliwatts(files) for name, files in sensors.rails.items()}
    hertz = read_int(sensors.gpu_clock) if sensors.gpu_clock else None
    return Reading(
        rails_mw={name: mw for name, mw in rails.items() if mw is not None},
        zones_c=zones,
        gpu_clock_mhz=hertz / 1e6 if hertz and hertz > 0 else None,
    )


def count_overcurrent(sensors: Sensors) -> int | None:
    """Events since boot. With one counter missing, the rest would pass for the whole."""
    counts = [read_int(file) for file in sensors.overcurrent]
    return sum(filter(None, counts)) if counts and None not in counts else None


def _rails(monitor: Path) -> list[tuple[str, tuple[Path, ...]]]:
    if read(monitor / "name").strip() == "ina238":  # One channel, which watches Thor's input.
        label = read(monitor / "label") or read(monitor / "in1_label")
        return [(label.strip() or "VIN", (monitor / "power1_input",))]
    # An INA3221 has three channels; its higher numbers are shunt voltages and their sum.
    channels = [re.sub(r"\D", "", label.name) for label in find(monitor, "in[1-3]_label")]
    return [
        (
            read(monitor / f"in{n}_label").strip(),
            (monitor / f"in{n}_input", monitor / f"curr{n}_input"),
        )
        for n in channels
    ]


def _milliwatts(files: tuple[Path, ...]) -> float | None:
    microwatts = 1
    for file in files:
        factor = read_int(file)
        if factor is None:
            return None
        microwatts *= factor
    return microwatts / 1000


def _temperatures(zones: dict[str, Path]) -> dict[str, float]:
    found = {name: read_int(file) for name, file in zones.items()}
    return {name: milli / 1000 for name, milli in found.items() if milli is not None}
