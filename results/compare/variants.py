"""Tell apart rows of one name and shape: by the work that they did, and by how they were built."""

from __future__ import annotations

import functools
import json
from collections.abc import Hashable, Sequence

from inventory.backends import backend_of
from results.rows import groups_by
from results.schema import Row
from results.settings import comparable
from results.shapes import format_shape, parse_spec
from results.work import Work, is_capacity, work_of

RANGE = ("min_shapes", "opt_shapes", "max_shapes")
_NO_GRAPH = "cuda_graph=false"

# The settings that an engine was built with, as in `optimization_level=5`.
Build = tuple[str, ...]


def with_work(rows: Sequence[Row]) -> list[Row]:
    """Give each row its `load`, and a `file` where its model's name stands for several.

    A capacity search is another load, and so is a CPU's run with fewer threads than it has had.
    A log has no digest, so its row goes with the latest row of that name under the same load.
    """
    digested = groups_by((row for row in rows if row["model_hash"]), lambda row: row["model"])
    known = {
        model: list(dict.fromkeys(map(work_of, reversed(own)))) for model, own in digested.items()
    }
    files = {model: len({work.model_hash for work in works}) for model, works in known.items()}
    devices = groups_by(rows, lambda row: (row["device"], row["device_model"]))
    threads = {key: max(row["threads"] or 0 for row in own) for key, own in devices.items()}
    marked = []
    for row in rows:
        work = work_of(row)
        if not work.model_hash:
            work = _nearest(work, known.get(row["model"], []), bool(row["imported_from"]))
        file = work.model_hash if files.get(row["model"], 0) > 1 else None
        load = work.load
        if is_capacity(row):
            load += (f"p99<={row['capacity_limit_ms']:g}ms",)
        if row["threads"] and row["threads"] < threads[row["device"], row["device_model"]]:
            load += (f"threads={row['threads']}",)
        marked.append(row | {"file": file and f"file {file[:8]}", "load": load})
    return marked


def _nearest(work: Work, known: Sequence[Work], imported: bool) -> Work:
    # trtexec uses no CUDA graph unless told to. Its rows get a caveat for that, and no verdict.
    loose = tuple(setting for setting in work.load if not (imported and setting == _NO_GRAPH))
    alike = (other for load in (work.load, loose) for other in known if other.load == load)
    return next(alike, Work(None, loose))


def builds_of(rows: Sequence[Row], cases: Sequence[Hashable], with_range: bool) -> list[Build]:
    """Return how each row was built. One with no engine of ours goes with its case's latest."""
    own = [_build(row, with_range) for row in rows]
    pairs = list(zip(cases, own, strict=True))
    latest = {case: build for case, build in pairs if build is not None}
    return [latest.get(case, ()) if build is None else build for case, build in pairs]


def telling_settings(build: Build, builds: Sequence[Build]) -> list[str]:
    """Return the settings of a build that not all of `builds` have."""
    return [setting for setting in build if not all(setting in other for other in builds)]


def _build(row: Row, with_range: bool) -> Build | None:
    if row["imported_from"] or not backend_of(row["backend"]).builds_engines:
        return None
    return _words(
        row["builder"], *(row[end] for end in RANGE if with_range and not is_capacity(row))
    )


@functools.lru_cache(maxsize=4096)
def _words(builder: str | None, *ends: str | None) -> Build:
    settings = json.loads(comparable("builder", builder) or "{}")
    words = [f"{key}={json.dumps(value)}" for key, value in settings.items()]
    for end, spec in zip(("min", "opt", "max"), ends, strict=False):
        if shapes := parse_spec(spec or ""):
            sizes = dict.fromkeys(format_shape(shapes[name]) for name in sorted(shapes))
            words.append(f"{end}={','.join(sizes)}")
    return tuple(words)
