"""Give the builder its timing cache: the user's file, or else those that the host has kept."""

from __future__ import annotations

import itertools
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
    contents = filter(None, (path.read_bytes() for path in files))
    for content in itertools.chain(contents, [b""]):
        library.log.errors.clear()
        timings = config.create_timing_cache(content)
        # A configuration takes one cache and refuses a second, so the first to be taken stays.
        if timings is not None and config.set_timing_cache(timings, False):
            break
    else:
        raise library.failure("start a timing cache")
    # TensorRT answers content that it cannot read with an error and an empty cache.
    started_from = seeded if content and not library.log.errors else unseeded
    for content in contents:
        if (more := config.create_timing_cache(content)) is not None:
            timings.combine(more, False)  # It keeps the entries that it has.
    library.log.errors.clear()
    return timings, started_from
