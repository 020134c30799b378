"""The steps of a job, and the probe that describes a runtime."""

from __future__ import annotations

import platform
from typing import Any

from agents.worker import backends, passes
from agents.worker.backends.trt import count_dla_cores
from agents.worker.cases import against_reference, bind, each_case, open_backend, open_cuda
from agents.worker.contract import Case, Job, Outcome, Workspace
from inventory.probe import is_jetson

_LAYER_WARMUP, _LAYER_ITERATIONS = 10, 100


def probe() -> Outcome:
    found: dict[str, Any] = {}
    for name in backends.NAMES:
        try:
            described = backends.backend(name).probe()
            if described and name == "tensorrt" and is_jetson():
                described["dla_cores"] = count_dla_cores()
        except Exception as error:  # A broken install can raise anything as it is imported.
            described = {"error": f"{type(error).__name__}: {error}"}
        if described:
            found[name] = described
    return Outcome({"python_version": platform.python_version(), "backends": found})


def build(job: Job, workspace: Workspace) -> Outcome:
    return Outcome(open_backend(job).build(job, workspace))


def check(job: Job, workspace: Workspace) -> Outcome:
    """Run each case, and measure its outputs against the reference."""
    cuda = open_cuda(job)
    engine = open_backend(job).load(job, workspace, cuda, True)

    def compare(case: Case) -> dict[str, Any]:
        bound = bind(engine, case, workspace)
        for _ in range(2):  # The first run may set things up; the second is of the kind timed.
            engine.enqueue()
            outputs = engine.outputs()
        errors = against_reference(outputs, case, workspace)
        return {**bound, **engine.check_case(), "outputs": errors}

    outcome = each_case(job, [cuda], lambda i: {job.cases[i].id: compare(job.cases[i])})
    outcome.facts.update(engine.finish_check())
    return outcome


def profile_layers(job: Job, workspace: Workspace) -> Outcome:
    """A pass of its own, since a profiler slows what it watches."""
    cuda, backend = open_cuda(job), open_backend(job)

    def profile(index: int) -> dict[str, dict[str, Any]]:
        case, engine = job.cases[index], backend.load(job, workspace, cuda, True)
        if job.build_only:
            return {case.id: {"layers": engine.profile_layers(0, 0)}}
        bind(engine, case, workspace)
        return {case.id: {"layers": engine.profile_layers(_LAYER_WARMUP, _LAYER_ITERATIONS)}}

    return each_case(job, [cuda], profile)


STEPS = {
    "build": build,
    "check": check,
    "time": passes.time_pass,
    "energy": passes.energy_pass,
    "paced": passes.paced_pass,
    "layers": profile_layers,
}
