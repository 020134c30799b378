"""When warm-up ends and when sampling ends."""

from __future__ import annotations

import time
from typing import Callable, Iterator

from agents.worker.contract import Budget


def sample(
    latencies: Iterator[float], budget: Budget, now: Callable[[], float] = time.monotonic
) -> list[float]:
    """Draw from an endless stream of latencies, and keep those that follow the warm-up."""
    warm = now() + budget.warmup_s
    while now() < warm:
        next(latencies)
    end = now() + budget.seconds
    samples: list[float] = []
    while len(samples) < budget.min_iterations or (
        len(samples) < budget.max_iterations and now() < end
    ):
        samples.append(next(latencies))
    return samples
