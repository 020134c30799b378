"""Run one step of a job on this host, with the device to itself."""

from __future__ import annotations

import contextlib
import os
import re
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, cast

from agents.cache import Cache, Facts
from agents.launch import launch
from agents.locks import device_lock, host_lock
from agents.timings import build_with_timings
from agents.worker.contract import ENGINE_FILE, EngineFacts, Fault, Job, Outcome, StepName, Target
from agents.worker.entry import BACKEND
from agents.worker.settings import defaults_of, without_defaults
from agents.worker.timing.stopping import MOST_TAIL_S

# Raise it when a change to the backends would build another engine from the same recipe.
_BUILD_REVISION = 2
CORES_TO_OVERLAP = 4
_TF32 = "NVIDIA_TF32_OVERRIDE"
# An engine runs only under the value that it was built under, and says which; -1 is unset.
_TF32_AT_BUILD = re.compile(rf"{_TF32} env var at build (-?\d+)")
_CALIBRATION_CRASH = (
    "TensorRT's calibration crashes on some graphs, such as an attention mask in 8.6.0. "
    "`route: graph` quantizes the model without it"
)
# These fields are in every engine key, at their defaults too, so that cached engines stay valid.
# Never add to them: a later field counts only where it differs from its default.
_ALWAYS_IN_KEY = {
    "recipe": "profiles builder plugins calibration timing_cache prebuilt build",
    "target": "power_mode threads shares_module",
    "builder": "tf32 weakly_typed precision_flags fp32_nodes unquantized_nodes layer_precisions "
    "precision_constraints workspace_mb memory_pools_mb optimization_level tiling_level sparsity "
    "dla_core gpu_fallback input_formats output_formats",
}


class _BuildFailed(Exception):
    """Keeps a failed build out of the cache."""


def engine_key(job: Job) -> dict[str, Any]:
    """Return everything that the job's engine depends on, which names it in the cache."""

    def part(section: str, value: Any) -> dict[str, Any]:
        keep = _ALWAYS_IN_KEY[section].split()
        return without_defaults(section, asdict(value), defaults_of(type(value)), keep)

    recipe = part("recipe", job.recipe)
    # A new driver may break a build or change its kernels, and only building shows that.
    driver = None if job.target.kind == "cpu" else job.target.driver
    # A profile's name changes no engine, and neither does which of two like GPUs builds it.
    return {
        "engine": _BUILD_REVISION,
        **recipe,
        "profiles": [profile["ranges"] for profile in recipe["profiles"]],
        "builder": part("builder", job.recipe.builder),
        "target": part("target", replace(job.target, uuid=None, clocks=None, driver=driver)),
    }


def run_step(step: str, job: Job, python: str, timeout_s: float) -> Outcome:
    """Run the step in a worker. A fault of the job or of the disk is an outcome, not an error."""
    timeout_s += len(job.cases) * _timed_s(job).get(step, 0)
    timeout_s += MOST_TAIL_S * sum(job.tail_samples.values())
    try:
        cache = Cache()
        cache.pin(_digests(job))
        if step == StepName.BUILD:
            return _build(cache, job, python, timeout_s)
        with cache.staging() as output:
            outcome = _in_worker(cache, step, job, python, timeout_s, output)
            if step != StepName.REFERENCE or outcome.error:
                return outcome
            written = [case.id for case in job.cases if (output / case.id).is_dir()]
            references = {case: cache.add(output / case).digest for case in written}
            cache.pin(list(references.values()))
            return replace(outcome, references=references)
    except OSError as error:
        return Outcome(error=f"the host's cache cannot be written: {error}", fault=Fault.DISK)


def device_environment(target: Target, tf32: bool) -> dict[str, str]:
    """Return the environment variables that show a process this device alone."""
    visible = {"CUDA_VISIBLE_DEVICES": "" if target.kind == "cpu" else target.uuid or "0"}
    # TensorRT-RTX computes in TF32 even with the builder flag cleared, but it obeys this.
    return visible if tf32 else {**visible, _TF32: "0"}


def _timed_s(job: Job) -> dict[str, float]:
    """Return the steps that time the device, and how long each should take at one shape."""
    return {
        StepName.TIME: job.budget.most_s,
        StepName.ENERGY: 2 * job.budget.energy_s,
        StepName.SURVEY: job.budget.most_s,
        StepName.CAPACITY: job.capacity.most_s(job.budget) / len(job.cases) if job.capacity else 0,
        StepName.PACED: 2 * job.pace.duration_s if job.pace else 0,
    }


def _digests(job: Job) -> list[str]:
    """Return the digest of every cached bundle that the job reads."""
    recipe = job.recipe
    per_case = [
        digest for case in job.cases for digest in (case.inputs, case.reference, case.rounding)
    ]
    named = (recipe.model, recipe.calibration, recipe.timing_cache, job.engine, *recipe.plugins)
    others = [digest for companion in job.companions for digest in _digests(companion)]
    return [digest for digest in (*named, *per_case, *others) if digest]


def _build(cache: Cache, job: Job, python: str, timeout_s: float) -> Outcome:
    if job.recipe.prebuilt:
        plan = cache.bundles / job.recipe.model / ENGINE_FILE
        if not plan.is_file():
            return Outcome(error="the engine has gone from this host's cache", fault=Fault.FILES)
        return Outcome({"engine": job.recipe.model, "engine_bytes": plan.stat().st_size})
    outcome = Outcome()

    def make(output: Path) -> Facts:
        nonlocal outcome

        def build(seeded: Job) -> Outcome:
            return _in_worker(cache, StepName.BUILD, seeded, python, timeout_s, output)

        outcome = build_with_timings(cache, job, output, build)
        if outcome.error:
            raise _BuildFailed
        return dict(outcome.facts)

    try:
        memo = cache.memoized(engine_key(job), make)
    except _BuildFailed:
        if job.recipe.calibration and "SIGSEGV" in str(outcome.error):
            return replace(outcome, error=f"{outcome.error}. {_CALIBRATION_CRASH}")
        return outcome
    if job.recipe.build and job.builds == 1:
        # A recheck doubts the cached engine. Kept, an unlucky build would be suspected every night.
        cache.forget(engine_key(replace(job, recipe=replace(job.recipe, build=None))))
    facts = {**memo.facts, "engine": memo.bundle.digest, "engine_cached": memo.reused}
    return replace(outcome, facts=cast(EngineFacts, facts))


def times_the_host(step: str, job: Job) -> bool:
    """Tell whether other work on the host could move what a step on a graphics card measures.

    A card that replays a graph from its own memory needs nothing of the host. Copies do.
    """
    if step != StepName.TIME:
        return step in _timed_s(job) or step == StepName.LAYERS
    budget = job.budget
    replays = budget.cuda_graph and budget.streams == 1 and not job.data_sized_outputs
    return not (job.overlapped and replays) or budget.transfers or bool(budget.idle_s)


def _can_overlap(step: str, job: Job) -> bool:
    """Tell whether the next worker can do its imports during this step, and move no latency."""
    if not job.overlapped or job.target.kind != "gpu" or job.target.shares_module:
        return False
    harmless = step in (StepName.CHECK, StepName.TIME) and not times_the_host(step, job)
    return harmless and len(os.sched_getaffinity(0)) >= CORES_TO_OVERLAP


def _in_worker(
    cache: Cache, step: str, job: Job, python: str, timeout_s: float, output: Path
) -> Outcome:
    target = job.target
    workspace = {"bundles": cache.bundles, "kernels": cache.kernels, "output": output}
    request = {
        "step": step,
        "job": asdict(job),
        "workspace": {name: str(path) for name, path in workspace.items()},
    }
    # A worker that has loaded one backend's CUDA libraries must not lend them to another.
    environment = {
        **device_environment(target, job.recipe.builder.tf32),
        BACKEND: job.recipe.backend,
    }
    # A CPU's inferences take every core, so even its check would disturb a GPU's capacity search.
    alone = target.shares_module or (target.kind == "cpu" and step != StepName.BUILD)
    with contextlib.ExitStack() as stack:
        locks = [
            stack.enter_context(device_lock(target.uuid or target.kind)),
            stack.enter_context(host_lock(alone)),
        ]
        outcome = launch(
            cache, python, request, timeout_s, environment, locks, _can_overlap(step, job)
        )
        built_with = job.recipe.prebuilt and _TF32_AT_BUILD.search(outcome.error or "")
        if not built_with:
            return outcome
        environment.pop(_TF32, None)
        if built_with[1] != "-1":
            environment[_TF32] = built_with[1]
        return launch(cache, python, request, timeout_s, environment, locks)
