"""The numbers in a log: the performance summary and the table of --dumpProfile."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from results.trtexec.transcript import Line

NUMBER = r"\d{1,15}(?:\.\d{1,20})?(?:e[-+]?\d{1,2})?"
# The unit has to follow: a line that is cut short would otherwise give part of a number.
_FIGURE = re.compile(rf"\b(min|mean|median|percentile\([\d.]+%\)) ?= ?({NUMBER}) ms")
_OLD_FIGURE = re.compile(rf"(min|mean|median|percentile): ({NUMBER}) ms(?: at ([\d.]+)%)?")
_METRIC = re.compile(r"([\w -]{1,30}): (?=min ?=)")
_CONTINUED = ("max =", "mean =", "median =", "percentile(")
_OLD_HEADINGS = {
    "host latency": "Latency",
    "gpu compute": "GPU Compute Time",
    "enqueue time": "Enqueue Time",
}
_OVERHEADS = {"h2d_ms": "H2D Latency", "d2h_ms": "D2H Latency", "enqueue_ms": "Enqueue Time"}
_PROFILE = re.compile(r"=== Profile \((\d{1,12}) iterations")


@dataclass(frozen=True)
class Summary:
    """`compute` and `host` map min, mean, median and percentiles, such as p99, to milliseconds.

    `overheads` has the medians of the copies and of the launch, by their columns.
    """

    compute: dict[str, float] = field(default_factory=dict)
    host: dict[str, float] = field(default_factory=dict)
    throughput: float | None = None
    queries: int | None = None
    overheads: dict[str, float | None] = field(default_factory=dict)


@dataclass(frozen=True)
class LayerTime:
    name: str
    mean_ms: float
    median_ms: float | None


@dataclass(frozen=True)
class Profile:
    iterations: int | None
    layers: tuple[LayerTime, ...]
    total_ms: float | None


def read_summary(lines: Sequence[Line]) -> Summary:
    metrics: dict[str, dict[str, float]] = {}
    current: dict[str, float] = {}
    throughput = queries = None
    for line in lines:
        text = " ".join(line.text[:2000].split())
        if named := _METRIC.match(text):
            current = metrics.setdefault(named[1].replace("Host Latency", "Latency"), {})
        elif text.lower() in _OLD_HEADINGS:  # TensorRT 7 gives each figure a line.
            current = metrics.setdefault(_OLD_HEADINGS[text.lower()], {})
        if named or (not line.level and text.startswith(_CONTINUED)):
            for name, value in _FIGURE.findall(text):
                current.setdefault(re.sub(r"ercentile\(|%\)", "", name), float(value))
        elif old := _OLD_FIGURE.match(text):
            current.setdefault(f"p{old[3]}" if old[3] else old[1], float(old[2]))
        elif found := re.match(rf"[Tt]hroughput: ({NUMBER}) qps", text):
            throughput = float(found[1])
        elif found := re.match(r"Timing trace has (\d{1,15}) queries", text):
            queries = int(found[1])
    compute, host = (metrics.get(name, {}) for name in ("GPU Compute Time", "Latency"))
    overheads = {key: metrics.get(name, {}).get("median") for key, name in _OVERHEADS.items()}
    return Summary(compute, host, throughput or None, queries, overheads)


def read_profile(lines: Sequence[Line]) -> Profile | None:
    start = next((i for i, line in enumerate(lines) if _PROFILE.match(line.text)), None)
    if start is None:
        return None
    heading, *rest = (
        line.text for line in lines[start:] if line.level != "W" or line is lines[start]
    )
    header = rest[0] if rest else ""
    # The name moved from the first column to the last, and older tables have no median.
    name_first, count = header.startswith("Layer"), 3 + ("Median" in header)
    layers, total = [], None
    for text in rest[1:]:
        cells = text.rsplit(None, count) if name_first else text.split(None, count)
        if len(cells) <= count:
            continue
        name = cells.pop(0 if name_first else -1)
        if not all(re.fullmatch(NUMBER, cell) for cell in cells[:-1]):
            continue
        if name == "Total":
            total = float(cells[1])
            break
        layers.append(LayerTime(name, float(cells[1]), float(cells[2]) if count == 4 else None))
    iterations = int(re.findall(r"\d+", heading)[0])
    return Profile(iterations, tuple(layers), total) if layers else None


def agree(one: float | None, other: float | None) -> bool:
    """Whether two times are one, within the digits that trtexec prints."""
    if one is None or other is None:
        return False
    return math.isclose(one, other, rel_tol=1e-4, abs_tol=6e-5)
