"""Serve requests at an application's pace, and time each from arrival to result."""

from __future__ import annotations

import math
import time
from typing import TYPE_CHECKING, Any, Callable

import numpy as np

from agents.worker.contract import PacedPass
from agents.worker.settings import Pace
from agents.worker.timing.server import Pause, Server, serve, spin

if TYPE_CHECKING:
    from numpy.typing import NDArray

_MOST_KEPT = 20_000


def poisson_arrivals(count: int, rate: float, seed: int) -> NDArray[Any]:
    """Given their count, Poisson arrivals are uniform; so every pass offers the asked rate."""
    return np.sort(np.random.default_rng(seed).uniform(0, count / rate, count))


def arrival_times(pace: Pace) -> NDArray[Any]:
    frames = math.ceil(pace.duration_s * pace.fps)
    count, rate = frames * pace.sources, pace.sources * pace.fps
    if pace.arrivals == "synchronised":
        return np.repeat(np.arange(frames) / pace.fps, pace.sources)
    if pace.arrivals == "poisson":
        return poisson_arrivals(count, rate, pace.seed)
    return np.arange(count) / rate


def thinned(latencies_ms: NDArray[Any]) -> list[float]:
    """Return evenly spaced quantiles of many latencies, which is all that a report needs."""
    stride = max(1, math.ceil(len(latencies_ms) / _MOST_KEPT))
    return list(np.sort(latencies_ms)[stride // 2 :: stride].tolist())


def serve_paced(
    server: Server, pace: Pace, now: Callable[[], float] = time.perf_counter, pause: Pause = spin
) -> PacedPass:
    arrivals = arrival_times(pace)
    span_s = len(arrivals) / (pace.sources * pace.fps)
    served = serve(server, arrivals, span_s, now=now, pause=pause)
    found: PacedPass = {
        "sources": pace.sources,
        "fps": pace.fps,
        "arrivals": pace.arrivals,
        "kept_up": served.kept_up,
        "mean_batch": served.mean_batch,
        "samples_per_s": len(arrivals) / span_s if served.kept_up else served.throughput,
    }
    return {**found, "samples_ms": thinned(served.latencies_ms)} if served.kept_up else found
