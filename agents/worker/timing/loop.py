"""Warm lanes up and sample them: one alone, or several at once."""

from __future__ import annotations

import contextlib
import gc
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Iterator, Sequence

from agents.worker.contract import TimingPass
from agents.worker.settings import Budget
from agents.worker.timing.lane import Lane
from agents.worker.timing.stopping import NO_SAMPLES, Sampled, has_fixed_length, sample, warm_up


@contextlib.contextmanager
def collector_off() -> Iterator[None]:
    """Keep Python's garbage collector from pausing what is timed."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def time_lanes(
    lanes: Sequence[Lane],
    budget: Budget,
    unbroken: bool = False,
    rested_s: float = 0,
    least: int = 0,
    keeps_level: bool = False,
) -> list[TimingPass]:
    """Time the lanes. Several run at once, and then also report their rate on the GPU's clock.

    Each owes `least` samples to a percentile. With `keeps_level`, a graph that is level from the
    start of its warm-up has most of that counted as sampling.
    """
    with collector_off():
        if len(lanes) == 1:
            latencies = lanes[0].latencies(unbroken)
            level = warm_up(latencies, budget, rested_s=rested_s)
            counts = keeps_level and lanes[0].facts["cuda_graph"] and not has_fixed_length(budget)
            head = level if level and counts else NO_SAMPLES
            timed = [_described(level, sample(latencies, budget, head=head, least=least))]
        else:
            timed = _at_once(lanes, budget, rested_s, least)
    return [{**lane.facts, **sampled} for lane, sampled in zip(lanes, timed)]


def _described(level: Sampled | None, sampled: Sampled) -> TimingPass:
    return {
        "samples_ms": sampled.samples_ms,
        "settled": level is not None,
        "tail_s": sampled.tail_s,
        "drift_pct": sampled.drift_pct,
        "kept_per_s": sampled.drawn / sampled.seconds,
    }


def _at_once(
    lanes: Sequence[Lane], budget: Budget, rested_s: float, least: int
) -> list[TimingPass]:
    sampling, running = set(lanes), threading.Barrier(len(lanes))

    def run(lane: Lane) -> TimingPass:
        try:
            assert lane.cuda
            lane.cuda.use_on_this_thread()
            latencies = lane.latencies(unbroken=True, lanes=len(lanes))
            next(latencies)
            running.wait()
            level = warm_up(latencies, budget, rested_s=rested_s)
            start_ms = lane.end_ms
            sampled = sample(latencies, budget, least=least)
        except BaseException:
            running.abort()
            raise
        finally:
            sampling.discard(lane)
        rate = 1000 * sampled.drawn / (lane.end_ms - start_ms)
        while sampling:  # The others' last samples have to meet the same load as their first.
            next(latencies)
        return {**_described(level, sampled), "queries_per_s": rate}

    with ThreadPoolExecutor(len(lanes)) as pool:
        futures = [pool.submit(run, lane) for lane in lanes]
    for error in (future.exception() for future in futures):
        if error and not isinstance(error, threading.BrokenBarrierError):
            raise error
    return [future.result() for future in futures]
