"""Give the builder its timing cache: the user's file, or else those that the host has kept."""

from __future__ import annotations

from typing import Any

from agents.worker.backends.trt.library import Library
from agents.worker.contract import TIMING_CACHE_FILE, Job, TimingCache, Workspace


def start_timings(
    library: Library, config: Any, job: Job, workspace: Workspace
) -> tuple[Any, TimingCache]:
    """Return the cache that the build fills, which has to outlive it, and what it started from."""
    if library.trt.__name__ == "tensorrt_rtx":  # It times no kernels.
        return None, TimingCache.NONE
    if job.recipe.timing_cache:
        files = [workspace.file(job.recipe.timing_cache, TIMING_CACHE_FILE)]
        seeded, unseeded = TimingCache.GIVEN, TimingCache.NONE
    else:
        files = sorted((workspace.bundles / job.kept_timings).glob("*")) if job.kept_timings else []
        seeded = TimingCache.REUSED
        unseeded = TimingCache.NONE if job.recipe.build else TimingCache.NEW
    empty_bytes, timings = size_of(_empty(library, config)), None
    for content in filter(None, (path.read_bytes() for path in files)):
        if timings is None:
            timings = _attached(library, config, content)
            # TensorRT answers content that it cannot read with an empty cache, and may say nothing.
            if timings is not None and size_of(timings) <= empty_bytes:
                timings = None
        elif (more := config.create_timing_cache(content)) is not None:
            timings.combine(more, False)  # It keeps the entries that it has.
    library.log.errors.clear()
    return (_empty(library, config), unseeded) if timings is None else (timings, seeded)


def size_of(timings: Any) -> int:
    return memoryview(timings.serialize()).nbytes


def _empty(library: Library, config: Any) -> Any:
    return library.require(_attached(library, config, b""), "start a timing cache")


def _attached(library: Library, config: Any, content: bytes) -> Any:
    """Return the configuration's new timing cache, or None if TensorRT refuses the content."""
    library.log.errors.clear()
    timings = config.create_timing_cache(content)
    if timings is None or not config.set_timing_cache(timings, False):
        return None
    return None if content and library.log.errors else timings
