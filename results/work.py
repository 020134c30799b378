"""What work a row timed: its model's file, its load and its sizes."""

from __future__ import annotations

import functools
import json
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

from agents.worker.contract import Fault, Status
from inventory import ABSENT
from results.rows import is_shared
from results.schema import Row
from results.settings import PLAIN_TIMING, is_sustained, timing_of
from results.shapes import format_shape, parse_spec

SEARCH_COLUMNS = ("capacity_limit_ms", "request_shapes")
_CHOSEN = ("batch", "dims", "min_shapes", "opt_shapes", "max_shapes")
_FEW = 4  # Up to so many shapes or dimensions are listed one by one.
_FORMULA = re.compile(r"[+*/(]| - ")


class Work(NamedTuple):
    """What rows of one model's name and shapes must share, to be compared or replace each other."""

    model_hash: str | None
    load: tuple[str, ...]  # The timing settings that change what is measured, as in `streams=4`.


# All that `work_of`, `is_unmeasured` and `asked_shapes` read.
WORK_COLUMNS = ("model_hash", "timing", "status", "fault", "reason", *SEARCH_COLUMNS)


def is_capacity(row: Mapping[str, Any]) -> bool:
    """Tell whether the row is a capacity search's, whose latency is of a batch that it chose."""
    return row.get("capacity_limit_ms") is not None


def has_figure(row: Mapping[str, Any]) -> bool:
    """Tell whether the row has what it is compared by. A capacity of 0 is a result."""
    return row["capacity_per_s"] is not None if is_capacity(row) else bool(row["median_ms"])


def asked_shapes(row: Mapping[str, Any]) -> str | None:
    """Return the shapes that name the row's case. Those that a search chose do not."""
    return row.get("request_shapes") or row.get("shapes")


def as_asked(row: Row) -> Row:
    """Return the row without what a capacity search chose, which differs between its runs."""
    if not is_capacity(row):
        return row
    return row | dict.fromkeys(_CHOSEN) | {"shapes": asked_shapes(row)}


def work_of(row: Mapping[str, Any]) -> Work:
    return Work(row.get("model_hash"), _load(row.get("timing")))


@functools.lru_cache(maxsize=4096)
def _load(text: str | None) -> tuple[str, ...]:
    row = {"timing": text}
    timing = timing_of(row)
    unusual = (key for key, plain in PLAIN_TIMING.items() if timing[key] not in (plain, None))
    words = tuple(f"{key}={json.dumps(timing[key])}" for key in unusual)
    return (*words, "sustained") if is_sustained(row) else words


def is_unmeasured(row: Mapping[str, Any]) -> bool:
    """Tell whether the row's case was never tried, as in a killed run. It replaces no other row.

    A failure is a result, and so is the absence of a device that the fleet file lists.
    """
    if row.get("fault") == Fault.LOST:
        return not (row["reason"] or "").startswith(ABSENT)
    return row["status"] in (Status.SKIPPED, Status.PENDING, Status.PLANNED)


def replaces(row: Row, earlier: Row) -> bool:
    """An untried row replaces no result, and a shared device's time replaces no clean one."""
    if all(side["status"] == Status.OK and has_figure(side) for side in (row, earlier)):
        return is_shared(earlier) or not is_shared(row)
    return is_unmeasured(earlier) or not is_unmeasured(row)


def has_many_shapes(row: Mapping[str, Any]) -> bool:
    shapes = parse_spec(row["shapes"] or "").values()
    return len(shapes) > _FEW and len(set(shapes)) > 1


def short_sizes(row: Mapping[str, Any]) -> str:
    """List a row's shapes without their names. Many are told by their dimensions, or counted."""
    shapes = list(map(format_shape, parse_spec(row["shapes"]).values()))
    if not has_many_shapes(row):
        return ", ".join(shapes[:1] if len(set(shapes)) == 1 else shapes)
    dims = json.loads(row.get("dims") or "{}")
    named = [f"{name}={size}" for name, size in dims.items() if not _FORMULA.search(name)]
    if 0 < len(named) <= _FEW + 1:
        return " ".join(named)
    return ", ".join(f"{n} of {shape}" if n > 1 else shape for shape, n in Counter(shapes).items())
