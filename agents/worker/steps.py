"""The steps that build, check and profile an engine, and the means that all steps share."""

from __future__ import annotations

import contextlib
import platform
from typing import Any, Callable, Iterator, Sequence

import numpy as np

from agents.worker import backends, tensors
from agents.worker.comparison import compare_outputs
from agents.worker.contract import (
    TENSORS_FILE,
    Case,
    CaseCheck,
    CaseSkipped,
    Fault,
    Job,
    Outcome,
    OutputErrors,
    Shape,
    StepError,
    Workspace,
)
from agents.worker.timing.cuda import Cuda
from inventory.probe import board_state, is_jetson

_LAYER_WARMUP, _LAYER_ITERATIONS = 10, 100


def probe_runtime() -> dict[str, Any]:
    """Describe this Python, and each backend that is installed for it."""
    found: dict[str, Any] = {}
    for name in backends.NAMES:
        try:
            backend = backends.backend(name)
            described = backend.probe()
            if described and is_jetson():
                described["dla_cores"] = backend.count_dla_cores()
        except Exception as error:  # A broken install can raise anything as it is imported.
            described = {"error": f"{type(error).__name__}: {error}"}
        if described:
            found[name] = described
    return {"python_version": platform.python_version(), "backends": found}


def build(job: Job, workspace: Workspace) -> Outcome:
    return Outcome(open_backend(job).build(job, workspace))


def check(job: Job, workspace: Workspace) -> Outcome:
    """Run each case, and compare its outputs with the reference."""
    cuda, outcome = open_cuda(job), Outcome()
    engine = open_backend(job).load(job, workspace, cuda, True)

    def compare(index: int) -> None:
        case = job.cases[index]
        bound = bind(engine, case, workspace)
        for _ in range(2):  # The first run may set things up; the second is of the kind timed.
            engine.enqueue()
            outputs = engine.outputs()
        errors = against_reference(outputs, case, workspace, job.reordered_outputs)
        outcome.checks[case.id] = {**bound, **engine.check_case(), "outputs": errors}

    for_each_case(job, [cuda], outcome, compare)
    outcome.facts.update(engine.finish_check())
    return outcome


def write_references(job: Job, workspace: Workspace) -> Outcome:
    """Run each case, and write its outputs to a folder that is named after the case."""
    cuda, outcome = open_cuda(job), Outcome()
    engine = open_backend(job).load(job, workspace, cuda, True)

    def write(index: int) -> None:
        case = job.cases[index]
        bind(engine, case, workspace)
        engine.enqueue()
        outputs = engine.outputs()
        for name, output in outputs.items():
            if tensors.nan_count(output)["nonfinite"]:  # It would excuse the same NaN in others.
                raise StepError(f"its '{name}' has NaN values")
        (workspace.output / case.id).mkdir()
        tensors.save(workspace.output / case.id / TENSORS_FILE, outputs)

    for_each_case(job, [cuda], outcome, write)
    return outcome


def profile_layers(job: Job, workspace: Workspace) -> Outcome:
    """Time each layer. This is a step of its own, since a profiler slows what it watches."""
    cuda, backend, outcome = open_cuda(job), open_backend(job), Outcome()

    def profile(index: int) -> None:
        case, engine = job.cases[index], backend.load(job, workspace, cuda, True)
        if job.build_only:
            outcome.layers[case.id] = engine.profile_layers(0, 0)
        else:
            bind(engine, case, workspace)
            outcome.layers[case.id] = engine.profile_layers(_LAYER_WARMUP, _LAYER_ITERATIONS)

    for_each_case(job, [cuda], outcome, profile)
    return outcome


def open_backend(job: Job) -> backends.BackendModule:
    """Import the job's backend, unless it or the board has changed since the job was planned."""
    backend = backends.backend(job.recipe.backend)
    version = (backend.probe() or {}).get("version")
    if version != job.recipe.backend_version:
        # The rows and the engine's key would name a version that did not do the work.
        raise StepError(
            f"{job.recipe.backend} changed from {job.recipe.backend_version} to {version} "
            "during the run; run it again",
            Fault.DEVICE,
        )
    require_planned_state(job)
    return backend


def require_planned_state(job: Job) -> None:
    """Raise if the power mode or the clocks are no longer those that the rows will name."""
    state: dict[str, Any] = {}
    if job.target.shares_module:
        state = board_state()
    elif job.target.uuid:
        from inventory.probe.nvml import card_state

        state = card_state(job.target.uuid)
    for key, now in state.items():
        planned = getattr(job.target, key)
        if now != planned:
            unset = "unknown" if job.target.shares_module else "the default"
            change = f"{key.replace('_', ' ')} went from {planned or unset} to {now or unset}"
            raise StepError(f"the board's {change}", Fault.DEVICE)


def open_cuda(job: Job, metered: bool = False) -> Cuda | None:
    """Open a stream. A Jetson's power meter would count a spinning core, so there waits sleep."""
    return None if job.target.kind == "cpu" else Cuda(sleeps=metered and job.target.shares_module)


def bind(engine: backends.Engine, case: Case, workspace: Workspace) -> CaseCheck:
    return engine.bind(case, inputs_of(case, workspace))


def inputs_of(case: Case, workspace: Workspace) -> tensors.Tensors:
    inputs = tensors.load(workspace.file(case.inputs, TENSORS_FILE))
    if case.repeated:
        inputs = {name: tensors.fit(array, case.shapes[name]) for name, array in inputs.items()}
    return inputs


def against_reference(
    outputs: tensors.Tensors, case: Case, workspace: Workspace, reordered: Sequence[str] = ()
) -> dict[str, OutputErrors]:
    """Return each output's errors. With no reference, only NaN is known to be one."""
    if case.reference is None:
        return {name: tensors.nan_count(output) for name, output in outputs.items()}
    reference = tensors.load(workspace.file(case.reference, TENSORS_FILE))
    missing = sorted(set(reference) - set(outputs))
    if missing:
        raise StepError(f"the engine lacks the reference's output '{missing[0]}'")
    noise = tensors.load(workspace.file(case.rounding, TENSORS_FILE)) if case.rounding else None
    if not case.repeated:
        return compare_outputs(outputs, reference, noise, reordered, case.batch)
    worst = {n: _worst_request(outputs[n], w) for n, w in reference.items() if n not in reordered}
    first = {n: _first_request(worst.get(n, outputs[n]), w.shape) for n, w in reference.items()}
    return compare_outputs(first, reference, noise, reordered)


def _worst_request(output: Any, want: Any) -> Any:
    """Keep the request that is furthest off. Integers may count the requests, so they stay."""
    axes = [axis for axis, (ours, one) in enumerate(zip(output.shape, want.shape)) if ours != one]
    has_a_batch_axis = output.ndim == want.ndim and [want.shape[axis] for axis in axes] == [1]
    if not (has_a_batch_axis and output.size and want.dtype.kind == "f"):
        return output
    with np.errstate(invalid="ignore"):  # A NaN counts as furthest, unless it is the reference's.
        off = np.where(np.isfinite(want), np.abs(output - want), 0)
    return output.take([np.unravel_index(off.argmax(), off.shape)[axes[0]]], axes[0])


def _first_request(output: Any, shape: Shape) -> Any:
    """Cut a batch's output to the shape of one request's, which may have lost its batch axis."""
    if output.ndim == len(shape) + 1:
        output = output[0]
    return output[tuple(map(slice, shape))] if shape and output.ndim == len(shape) else output


@contextlib.contextmanager
def failing_alone(case: Case, outcome: Outcome) -> Iterator[None]:
    """Record an error that concerns only this case, so that the other cases still run."""
    try:
        yield
    except CaseSkipped as skip:
        outcome.case_skips[case.id] = skip.reason
    except StepError as error:
        if error.fault not in (Fault.MODEL, Fault.SHAPE, Fault.MEMORY):
            raise
        outcome.case_errors[case.id] = error.reason


def for_each_case(
    job: Job, cudas: Sequence[Cuda | None], outcome: Outcome, action: Callable[[int], None]
) -> None:
    """Call `action` with the index of each case, and free the GPU's buffers after each."""
    for index, case in enumerate(job.cases):
        with failing_alone(case, outcome):
            action(index)
        for cuda in filter(None, cudas):
            cuda.free_buffers()
