"""Tell the user what a command is waiting for, here or on an agent, and keep its deadline."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from dataclasses import replace

from agents.holders import Wait
from agents.locks import Caller, acting_as, current_caller
from harness import trace
from harness.errors import ClusterError, RunEnded

# Ray may take this long to start a worker on a slow board. A longer silence is worth a warning.
SLOW_S = 20


class _TooLate(RunEnded):
    """The deadline passed during a wait."""


class _Hurried(Caller):
    """A command that stops waiting at its deadline, which is a reading of `time.monotonic`."""

    def __init__(self, deadline: float | None) -> None:
        super().__init__()
        self.deadline = deadline

    def waiting(self, wait: Wait | None) -> None:
        super().waiting(wait)
        if wait and self.deadline is not None and time.monotonic() > self.deadline:
            raise _TooLate(f"the deadline passed while {wait}")

    def waited(self, what: str, began: float) -> None:
        trace.add(trace.COMMAND, "wait", f"wait for {what}", began)


@contextlib.contextmanager
def keeping(deadline: float | None) -> Iterator[None]:
    """Have every wait within a block raise RunEnded at the deadline."""
    try:
        with acting_as(_Hurried(deadline)):
            yield
    except _TooLate as ending:  # No plan is stored yet, so no row can give the reason.
        raise ClusterError(f"{ending}. Try again later, or with a later --deadline") from None


def name_run(run_id: str) -> None:
    """Name the run to those who wait for it, until the block of `keeping` ends."""
    caller = current_caller()
    caller.owner = replace(caller.owner, run=run_id)


def seconds_left() -> float:
    caller = current_caller()
    deadline = caller.deadline if isinstance(caller, _Hurried) else None
    return float("inf") if deadline is None else deadline - time.monotonic()


def on_host(wait: Wait, host: str) -> Wait:
    """Say where an agent's wait is."""
    return replace(wait, what=f"{wait.what} ({host})")
