"""The steps of a job, and the probe that describes a runtime."""

from __future__ import annotations

import platform
from pathlib import Path
from typing import Any, Callable

from agents.worker import backends, tensors
from agents.worker.backends.trt import count_dla_cores
from agents.worker.contract import TENSORS_FILE, Case, Fault, Job, Outcome, StepError, Workspace
from agents.worker.errors import output_errors
from agents.worker.timing.cuda import Cuda
from agents.worker.timing.loop import Lane, time_lanes
from inventory.probe import board_state, is_jetson, watch_board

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
    return Outcome(_backend(job).build(job, workspace))


def check(job: Job, workspace: Workspace) -> Outcome:
    """Run each case, and measure its outputs against the reference."""
    cuda = _cuda(job)
    engine = _backend(job).load(job, workspace, cuda, True)

    def compare(case: Case) -> dict[str, Any]:
        bound = _bind(engine, case, workspace)
        for _ in range(2):  # The first run may set things up; the second is of the kind timed.
            engine.enqueue()
            outputs = engine.outputs()
        if case.reference is None:
            return {**bound, "outputs": {}}
        reference = tensors.load(workspace.file(case.reference, TENSORS_FILE))
        missing = sorted(set(reference) - set(outputs))
        if missing:
            raise StepError(f"the engine lacks the reference's output '{missing[0]}'")
        errors = {name: output_errors(outputs[name], want) for name, want in reference.items()}
        return {**bound, "outputs": errors}

    outcome = _each_case(job, [cuda], lambda i: {job.cases[i].id: compare(job.cases[i])})
    outcome.facts.update(engine.finish_check())
    return outcome


def time_pass(job: Job, workspace: Workspace) -> Outcome:
    """Load each engine once, and time it at each case, on all its streams and devices at once."""
    team, streams = (job, *job.companions), job.budget.streams
    cudas = [_cuda(job) for _ in range(len(team) * streams)]
    owners = [member for member in team for _ in range(streams)]
    backend, gpu = _backend(job), cudas[0]
    used_bytes = (lambda: -gpu.free_bytes()) if gpu else _resident_bytes
    before = used_bytes()
    engines: list[backends.Engine] = []
    for index, (owner, cuda) in enumerate(zip(owners, cudas)):
        twin = engines[-1] if index % streams else None
        engines.append(backend.load(owner, workspace, cuda, False, twin))

    def measure(index: int) -> dict[str, dict[str, Any]]:
        lanes = []
        for owner, engine, cuda in zip(owners, engines, cudas):
            _bind(engine, owner.cases[index], workspace)
            lanes.append(Lane(engine, cuda, job.budget))
        with watch_board() as board:
            timed = time_lanes(lanes, job.budget)
        grown = used_bytes() - before
        shared = {"memory_mb": grown / 2**20 if grown > 0 else None, **board.summary()}
        return {
            member.cases[index].id: {**_pooled(timed[i * streams :][:streams]), **shared}
            for i, member in enumerate(team)
        }

    outcome = _each_case(job, cudas, measure)
    _require_planned_state(job)
    return outcome


def profile_layers(job: Job, workspace: Workspace) -> Outcome:
    """A pass of its own, since a profiler slows what it watches."""
    cuda, backend = _cuda(job), _backend(job)

    def profile(index: int) -> dict[str, dict[str, Any]]:
        case, engine = job.cases[index], backend.load(job, workspace, cuda, True)
        if job.build_only:
            return {case.id: {"layers": engine.profile_layers(0, 0)}}
        _bind(engine, case, workspace)
        return {case.id: {"layers": engine.profile_layers(_LAYER_WARMUP, _LAYER_ITERATIONS)}}

    return _each_case(job, [cuda], profile)


STEPS = {"build": build, "check": check, "time": time_pass, "layers": profile_layers}


def _pooled(streams: list[dict[str, Any]]) -> dict[str, Any]:
    pooled = {key: value for stream in streams for key, value in stream.items()}
    pooled["samples_ms"] = [ms for stream in streams for ms in stream["samples_ms"]]
    pooled["cuda_graph"] = all(stream["cuda_graph"] for stream in streams)
    if "queries_per_s" in pooled:
        pooled["queries_per_s"] = sum(stream["queries_per_s"] for stream in streams)
    return pooled


def _backend(job: Job) -> backends.Backend:
    backend = backends.backend(job.recipe.backend)
    version = (backend.probe() or {}).get("version")
    if version != job.recipe.backend_version:
        # The rows and the engine's key would name a version that did not do the work.
        raise StepError(
            f"{job.recipe.backend} changed from {job.recipe.backend_version} to {version} "
            "during the run; run it again",
            Fault.DEVICE,
        )
    _require_planned_state(job)
    return backend


def _require_planned_state(job: Job) -> None:
    for key, now in board_state().items() if job.target.shares_module else ():
        planned = getattr(job.target, key)
        if now != planned:
            what = key.replace("_", " ")
            raise StepError(f"the board's {what} went from {planned} to {now}", Fault.DEVICE)


def _bind(engine: backends.Engine, case: Case, workspace: Workspace) -> dict[str, Any]:
    return engine.bind(case, tensors.load(workspace.file(case.inputs, TENSORS_FILE)))


def _cuda(job: Job) -> Cuda | None:
    return None if job.target.kind == "cpu" else Cuda()


def _each_case(
    job: Job, cudas: list[Cuda | None], action: Callable[[int], dict[str, dict[str, Any]]]
) -> Outcome:
    outcome = Outcome()
    for index, case in enumerate(job.cases):
        try:
            outcome.cases.update(action(index))
        except StepError as error:
            if error.fault not in (Fault.MODEL, Fault.SHAPE, Fault.MEMORY):
                raise
            outcome.case_errors[case.id] = error.reason
        for cuda in filter(None, cudas):
            cuda.free_buffers()
    return outcome


def _resident_bytes() -> int:
    status = Path("/proc/self/status").read_text()
    return int(status.split("VmRSS:")[1].split()[0]) * 1024
