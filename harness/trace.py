"""Keep a timeline of a run, and write it in the Chrome trace format, which Perfetto opens."""

from __future__ import annotations

import contextlib
import contextvars
import json
import logging
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from agents.paths import expand_user
from results.errors import InputError

log = logging.getLogger("trtfleet")

# The tracks that are no device's and no model's.
COMMAND, RAY = "command", "Ray"


@dataclass(frozen=True)
class Span:
    """One stage of a run on one track. `began` and `ended` are readings of `time.monotonic`."""

    track: str
    category: str
    name: str
    began: float
    ended: float


_spans: contextvars.ContextVar[list[Span] | None] = contextvars.ContextVar("spans", default=None)


def add(track: str, category: str, name: str, began: float, ended: float | None = None) -> None:
    """Record a stage that has ended, by default just now, if a trace is being kept."""
    if (spans := _spans.get()) is not None:
        spans.append(Span(track, category, name, began, ended or time.monotonic()))


@contextlib.contextmanager
def span(track: str, category: str, name: str | None = None) -> Iterator[None]:
    """Record a block, however it ends."""
    began = time.monotonic()
    try:
        yield
    finally:
        add(track, category, name or category, began)


def process_start() -> float:
    """Return when this process began, as a reading of `time.monotonic`."""
    ticks = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[19])
    age = time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")
    return time.monotonic() - age


def writable(path: str | os.PathLike[str] | None) -> Path | None:
    """Return a trace's absolute path, or refuse it now rather than after the run."""
    if path is None:
        return None
    file = expand_user(os.fspath(path)).absolute()
    if file.is_dir():
        raise InputError(f"--trace takes a file, and {file} is a folder. Try {file / 'trace.json'}")
    nearest = next(place for place in (file, *file.parents) if place.exists())
    if not os.access(nearest, os.W_OK) or not (nearest == file or nearest.is_dir()):
        raise InputError(f"--trace cannot write {file}. Name a file in a folder of your own")
    return file


@contextlib.contextmanager
def tracing(path: Path | None) -> Iterator[None]:
    """Keep a trace of a block, and write it however the block ends."""
    if path is None:
        yield
        return
    spans: list[Span] = []
    token = _spans.set(spans)
    try:
        yield
    finally:
        _spans.reset(token)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps({"traceEvents": _events(spans)}))
        except OSError as error:  # The run's own outcome matters more.
            log.warning("The trace was not written to %s: %s", path, error.strerror)


def _events(spans: list[Span]) -> list[dict[str, Any]]:
    """Make each track a process, with as many threads as it has stages at once."""
    spans = sorted(spans, key=lambda stage: stage.began)
    events: list[dict[str, Any]] = []
    # For each track: its process id, and the end of the last stage on each of its threads.
    tracks: dict[str, tuple[int, dict[int, int]]] = {}
    thread_count = 0

    def label(kind: str, name: str, **ids: int) -> None:
        events.append({"ph": "M", "name": kind, "args": {"name": name}, **ids})

    for stage in spans:
        began, ended = (round((t - spans[0].began) * 1e6) for t in (stage.began, stage.ended))
        if stage.track not in tracks:
            tracks[stage.track] = thread_count + 1, {}
            label("process_name", stage.track, pid=thread_count + 1)
        pid, threads = tracks[stage.track]
        tid = next((tid for tid, busy_until in threads.items() if busy_until <= began), None)
        if tid is None:
            tid = thread_count = thread_count + 1
            label("thread_name", stage.track, pid=pid, tid=tid)
        threads[tid] = ended
        timing = {"ts": began, "dur": ended - began, "pid": pid, "tid": tid}
        events.append({"ph": "X", "name": stage.name, "cat": stage.category, **timing})
    return events
