"""Keep TensorRT's timings of kernels between builds, so that a retrained model builds quickly.

Only TensorRT can merge two timing caches. So a host keeps a list of them in one bundle, in which
the first to have timed a layer wins. A build merges the list, and its result replaces what it read.
"""

from __future__ import annotations

import contextlib
import shutil
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from agents.cache import Bundle, Cache, Memo
from agents.worker.contract import TIMING_CACHE_FILE, Fault, Job, Outcome
from agents.worker.settings import Builder, defaults_of, without_defaults

# These only set the types of a model's own layers, which TensorRT tells apart by itself.
_OF_THE_MODEL: dict[str, Any] = {"fp32_nodes": (), "unquantized_nodes": (), "layer_precisions": {}}


def timings_key(job: Job) -> dict[str, Any]:
    """Return what builds must have in common to share timings.

    The builder's settings count, as the best of the few kernels that a low optimization level or a
    small workspace allows would be taken for the best of all.
    """
    recipe, builder = job.recipe, {**asdict(job.recipe.builder), **_OF_THE_MODEL}
    return {
        "timings": [recipe.backend, recipe.backend_version],
        "target": asdict(replace(job.target, uuid=None)),
        "builder": without_defaults("builder", builder, defaults_of(Builder)),
        "plugins": recipe.plugins,
    }


def build_with_timings(
    cache: Cache, job: Job, output: Path, build: Callable[[Job], Outcome]
) -> Outcome:
    """Have `build` write the engine to `output`, from the host's timings where they apply."""
    if job.recipe.timing_cache or (job.recipe.build and job.builds > 1):
        return build(job)
    key, recheck = timings_key(job), bool(job.recipe.build)
    kept = None if recheck else cache.recall(key)
    outcome = _build_from(cache, kept.bundle, job, build) if kept else build(job)
    own = output / TIMING_CACHE_FILE
    if outcome.error or not own.is_file():
        return outcome
    with contextlib.suppress(OSError):  # The engine is good without them.
        if not outcome.facts.get("build_disturbed"):
            # A recheck doubts the timings that built the cached engine, so its own overrule them.
            _keep(cache, key, own, kept.bundle if kept else Bundle({}), first=recheck)
        elif recheck:
            cache.forget(key)
    return outcome


def _build_from(cache: Cache, kept: Bundle, job: Job, build: Callable[[Job], Outcome]) -> Outcome:
    """TensorRT may take a timing cache and then trip over it, so a failure is tried without."""
    crashed = {**timings_key(job), "crashed": asdict(job.recipe)}
    if cache.recall(crashed):
        cache.forget(crashed)
        return build(job)
    outcome = build(replace(job, kept_timings=kept.digest))
    if outcome.fault == Fault.CRASH:  # The caller tries again, and this mark tells that try.
        cache.revise(crashed, lambda *_: None)
    elif outcome.fault == Fault.SHAPE:
        log = f"{outcome.log}{outcome.error}\n=== building again, without the timing cache\n"
        outcome = build(job)
        return replace(outcome, log=log + outcome.log)
    return outcome


def _keep(cache: Cache, key: dict[str, Any], own: Path, read: Bundle, first: bool) -> None:
    """Put `own` in place of the files that its build read, and spare those added since."""

    def write(now: Memo | None, folder: Path) -> None:
        listed = _listed(cache, now.bundle, read, own) if now else []
        for rank, path in enumerate(dict.fromkeys([own, *listed] if first else [*listed, own])):
            shutil.copyfile(path, folder / f"{rank:04}.cache")

    cache.revise(key, write)


def _listed(cache: Cache, now: Bundle, read: Bundle, own: Path) -> Sequence[Path]:
    return [
        own if digest in read.files.values() else cache.path(now) / name
        for name, digest in sorted(now.files.items())
    ]
