"""What the steps share: opening the backend and the device, and binding and checking a case."""

from __future__ import annotations

import contextlib
from typing import Any, Callable, Iterator, Sequence

from agents.worker import backends, tensors
from agents.worker.contract import (
    TENSORS_FILE,
    Case,
    CaseSkipped,
    Fault,
    Job,
    Outcome,
    StepError,
    Workspace,
)
from agents.worker.errors import output_errors
from agents.worker.timing.cuda import Cuda
from inventory.probe import board_state


def open_backend(job: Job) -> backends.Backend:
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
    for key, now in board_state().items() if job.target.shares_module else ():
        planned = getattr(job.target, key)
        if now != planned:
            what = key.replace("_", " ")
            raise StepError(f"the board's {what} went from {planned} to {now}", Fault.DEVICE)


def open_cuda(job: Job, metered: bool = False) -> Cuda | None:
    """A module's meter covers its CPU too, so it would count a core that spins."""
    return None if job.target.kind == "cpu" else Cuda(sleeps=metered and job.target.shares_module)


def bind(engine: backends.Engine, case: Case, workspace: Workspace) -> dict[str, Any]:
    return engine.bind(case, tensors.load(workspace.file(case.inputs, TENSORS_FILE)))


def against_reference(outputs: tensors.Tensors, case: Case, workspace: Workspace) -> dict[str, Any]:
    """Each output's errors; none, if the case has no reference."""
    if case.reference is None:
        return {}
    reference = tensors.load(workspace.file(case.reference, TENSORS_FILE))
    missing = sorted(set(reference) - set(outputs))
    if missing:
        raise StepError(f"the engine lacks the reference's output '{missing[0]}'")
    return {name: output_errors(outputs[name], want) for name, want in reference.items()}


@contextlib.contextmanager
def failing_alone(case: Case, outcome: Outcome) -> Iterator[None]:
    """An error that is this case's own leaves the others to be done."""
    try:
        yield
    except CaseSkipped as skip:
        outcome.case_skips[case.id] = skip.reason
    except StepError as error:
        if error.fault not in (Fault.MODEL, Fault.SHAPE, Fault.MEMORY):
            raise
        outcome.case_errors[case.id] = error.reason


def each_case(
    job: Job, cudas: Sequence[Cuda | None], action: Callable[[int], dict[str, dict[str, Any]]]
) -> Outcome:
    outcome = Outcome()
    for index, case in enumerate(job.cases):
        with failing_alone(case, outcome):
            outcome.cases.update(action(index))
        for cuda in filter(None, cudas):
            cuda.free_buffers()
    return outcome
