"""The lines that tegrastats prints, from L4T 32 to 39."""

from __future__ import annotations

import re

from inventory.probe.readings import Reading

_RAM = re.compile(r"(?<![A-Z])RAM +(\d+)/\d+MB")
# The load, the clock or both; a GPU of several clusters has a clock for each.
_GPU = re.compile(r"\bGR3D(?:_FREQ)? +(?:(\d+)%)?(?:@(\[[\d, ]+\]|\d+(?=\s)))?")
_ZONE = re.compile(r"(?<!\S)([A-Za-z][\w-]*)@(-?\d+(?:\.\d+)?)C\b")
# The present figure comes first; an average and a peak may follow. L4T 32 prints no unit.
_RAIL = re.compile(r"(?<!\S)(?!I?RAM |SWAP )([A-Za-z]\w*) +(\d+)(?: ?mW\b|(?:/\d+)+(?!\S))")


def parse_line(line: str) -> Reading | None:
    """None for a line that is no sample. Whatever precedes `RAM` is a time stamp."""
    ram = _RAM.search(line)
    if ram is None:
        return None
    # Two samples share a line when a writer was killed in the middle of the first.
    fields = _RAM.split(line[ram.end() :])[0]
    gpu = _GPU.search(fields)
    load, clocks = gpu.groups("") if gpu else ("", "")
    return Reading(
        rails_mw=_first_of_each(_RAIL.findall(fields)),
        zones_c=_first_of_each(_ZONE.findall(fields)),
        # A cluster that is powered down says 0.
        gpu_clock_mhz=max(map(float, re.findall(r"\d+", clocks)), default=0) or None,
        gpu_load_pct=int(load) if load else None,
        ram_used_mb=int(ram[1]),
    )


def _first_of_each(pairs: list[tuple[str, str]]) -> dict[str, float]:
    found: dict[str, float] = {}
    for name, value in pairs:
        found.setdefault(name, float(value))
    return found
