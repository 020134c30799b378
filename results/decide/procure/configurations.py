"""The ways in which a product was seen to run a model, and why some cannot be bought on."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from results.decide.procure.queueing import Service
from results.schema import Row

_Item = TypeVar("_Item")

_STATE = ("power_mode", "clocks", "threads")
_SETUP = (*_STATE, "concurrency", "backend", "runtime", "precision", "shapes", "batch", "builder")
_RANGE = ("min_shapes", "opt_shapes", "max_shapes")
_TELLING_TIMING = ("streams", "idle_s", "cuda_graph")
# A failure of another kind, such as a host that was down, says nothing against older rows.
_LASTING_FAULTS = ("model", "shape", "unsupported", "memory")


@dataclass(frozen=True)
class Configuration:
    """`rows` ran at once: one row, or a whole module's. `spread` holds the factors on its times
    at the ends of their intervals. Without `service`, `left_out` says why."""

    rows: tuple[Row, ...]
    service: Service | None = None
    spread: tuple[float, float] | None = None
    left_out: str | None = None

    @property
    def row(self) -> Row:
        return self.rows[0]

    @property
    def has_p99(self) -> bool:
        return all(row["p99_ms"] for row in self.rows)

    @property
    def power_w(self) -> float | None:
        """Each row of a module reads the whole board."""
        return max((row["power_w"] for row in self.rows if row["power_w"]), default=None)

    @property
    def label(self) -> str:
        row, streams = self.row, timing_of(self.row).get("streams", 1)
        parts = (
            row["precision"] or "unknown precision",
            row["batch"] and f"batch {row['batch']}",
            streams > 1 and f"{streams} streams",
            row["concurrency"] or (row["family"] == "jetson" and f"{_kind(row)} alone"),
            row["power_mode"],
            row["clocks"] and f"{row['clocks']} clocks",
            row["threads"] and f"{row['threads']} threads",
            " ".join(filter(None, (row["backend"], row["backend_version"]))),
            row["profile"] not in (None, "auto") and f"profile {row['profile']}",
        )
        return ", ".join(str(part) for part in parts if part)


def timing_of(row: Row) -> dict[str, Any]:
    return json.loads(row["timing"] or "{}")


def grouped(items: Iterable[_Item], key: Callable[[_Item], Hashable]) -> list[list[_Item]]:
    groups: dict[Hashable, list[_Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def unproven(row: Row) -> str | None:
    """Why the row's outputs are not known to be right."""
    if row["calibration"] == "generated":
        return "calibrated on generated data"
    if row["accuracy"] == "passed":
        return None
    return f"accuracy {row['accuracy'] or 'not checked'}"


def configurations(
    rows: Sequence[Row], model_hash: str | None, unchecked: bool
) -> list[Configuration]:
    """`rows` are one model's on one product, oldest first."""
    seen = [_judged(tuple(team), model_hash, unchecked) for team in grouped(rows, _team)]
    latest = [_latest(history) for history in grouped(seen, _series)]
    # A longer run that adds the p99 takes the place of the row without, whatever its profile.
    newest_p99 = {_setup(each.row): i for i, each in enumerate(seen) if each.has_p99}
    order = {id(each): i for i, each in enumerate(seen)}
    current = [c for c in latest if c.has_p99 or newest_p99.get(_setup(c.row), -1) < order[id(c)]]
    return [_pooled(peers) for peers in grouped(current, _peer)]


def _kind(row: Row) -> str:
    return (row["kind"] or "device").upper()


def _team(row: Row) -> Hashable:
    if not row["concurrency"]:
        return row["measurement_id"]
    return tuple(row[c] for c in ("run_id", "host", "runtime", "precision", "profile", "shapes"))


def _setup(row: Row) -> Hashable:
    timing = timing_of(row)
    kind = None if row["concurrency"] else row["kind"]
    return kind, *(row[c] for c in _SETUP), *(timing.get(key) for key in _TELLING_TIMING)


def _series(each: Configuration) -> Hashable:
    """Imported rows have no order in time, so none replaces another."""
    row = each.row
    unit = row["measurement_id"] if row["imported_from"] else row["device"]
    return unit, _setup(row), row["profile"]


def _peer(each: Configuration) -> Hashable:
    row = each.row
    same = ("backend_version", "model_hash", "profile", *_RANGE)
    return _setup(row), *(row[c] for c in same), bool(row["imported_from"])


def _latest(history: list[Configuration]) -> Configuration:
    telling = [
        each
        for each in history
        if all(row["median_ms"] for row in each.rows)
        or any(row["fault"] in _LASTING_FAULTS for row in each.rows)
    ]
    return (telling or history)[-1]


def _judged(rows: tuple[Row, ...], model_hash: str | None, unchecked: bool) -> Configuration:
    problems = (_problem(row, model_hash, unchecked) for row in rows)
    if problem := next(filter(None, problems), None):
        return Configuration(rows, left_out=problem)
    first = rows[0]
    rate = first["module_samples_per_s"] if first["concurrency"] else first["samples_per_s"]
    if not math.isclose(rate, sum(row["samples_per_s"] for row in rows)):
        return Configuration(rows, left_out="only some of the module's rows are selected")
    if not first["concurrency"] and timing_of(first).get("streams", 1) == 1:
        # A queue drains at the mean, which slow iterations put above the median.
        rate *= min(1, first["median_ms"] / (first["mean_ms"] or first["median_ms"]))
    tail = max(row["p99_ms"] or row["p90_ms"] or row["median_ms"] for row in rows)
    spread = None
    if all(row["median_low_ms"] and row["median_high_ms"] for row in rows):
        spread = (
            min(row["median_low_ms"] / row["median_ms"] for row in rows),
            max(row["median_high_ms"] / row["median_ms"] for row in rows),
        )
    return Configuration(rows, Service(first["batch"], rate, tail), spread)


def _problem(row: Row, model_hash: str | None, unchecked: bool) -> str | None:
    if row["status"] != "ok":
        return ": ".join(filter(None, (row["status"], row["reason"])))
    if row["model_hash"] not in (None, model_hash):
        return "measured before the model's content changed"
    if timing_of(row).get("idle_s"):
        return "timed with pauses, so its rate is not one that it kept"
    if not (row["median_ms"] and row["batch"] and row["samples_per_s"]):
        return "its batch or its rate is unknown"
    if row["concurrency"] and not row["module_samples_per_s"]:
        return "the module's throughput was not summed"
    if not unchecked and (why := unproven(row)):
        return f"{why} (--allow-unchecked takes it)"
    return None


def _pooled(peers: list[Configuration]) -> Configuration:
    """Like devices: the middle one stands for all, and the range covers them all."""
    wrong = [each for each in peers if any(row["status"] == "inaccurate" for row in each.rows)]
    usable = [(each.service.rate, each) for each in peers if each.service]
    if wrong or not usable:
        return (wrong or peers)[-1]
    rate, middle = sorted(usable, key=lambda pair: pair[0])[(len(usable) - 1) // 2]
    ends = [rate / own * end for own, each in usable for end in each.spread or (1,)]
    return replace(middle, spread=middle.spread and (min(ends), max(ends)))
