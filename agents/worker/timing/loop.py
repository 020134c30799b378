"""The timing loop that every backend shares."""

from __future__ import annotations

import gc
import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Callable, Iterator, Sequence

from agents.worker.backends import Engine
from agents.worker.contract import Budget, StepError
from agents.worker.errors import output_errors
from agents.worker.timing.cuda import Cuda
from agents.worker.timing.stopping import sample

# Enough queued work that the GPU does not wait while Python reads an event.
_QUEUED_MS = 10.0
_MOST_QUEUED = 64
# A replay may differ from a plain run by the order of its atomic additions, and no more.
_REPLAY_TOLERANCE = 0.01


class Lane:
    """An engine whose inputs are bound, on a stream of its own, ready to be timed."""

    def __init__(self, engine: Engine, cuda: Cuda | None, budget: Budget) -> None:
        # Kernels are compiled and memory is laid out in the first runs, which no graph can hold.
        for _ in range(3 if cuda else 1):
            engine.enqueue()
        self.cuda, self.launch = cuda, engine.enqueue
        self.facts: dict[str, Any] = {"cuda_graph": False}
        if cuda and budget.cuda_graph:
            try:
                self.launch, self.facts["cuda_graph"] = _checked_graph(engine, cuda), True
            except StepError as error:
                self.facts["no_graph_reason"] = error.reason

    def latencies(self, idle_s: float, ends_ms: list[float] | None = None) -> Iterator[float]:
        if self.cuda is None:
            return _host_latencies(self.launch, idle_s)
        return _gpu_latencies(self.launch, self.cuda, idle_s, ends_ms)


def time_lanes(lanes: Sequence[Lane], budget: Budget) -> list[dict[str, Any]]:
    """Several lanes run at once, and each then reports the rate that it kept."""
    gc.disable()
    try:
        if len(lanes) == 1:
            timed = [{"samples_ms": sample(lanes[0].latencies(budget.idle_s), budget)}]
        else:
            timed = _at_once(lanes, budget)
    finally:
        gc.enable()
    return [{**lane.facts, **each} for lane, each in zip(lanes, timed)]


def _at_once(lanes: Sequence[Lane], budget: Budget) -> list[dict[str, Any]]:
    sampling, running = set(lanes), threading.Barrier(len(lanes))

    def run(lane: Lane) -> dict[str, Any]:
        ends_ms = [0.0]
        try:
            assert lane.cuda
            lane.cuda.use_on_this_thread()
            latencies = lane.latencies(budget.idle_s, ends_ms)
            next(latencies)
            running.wait()
            samples = sample(latencies, budget)
        except BaseException:
            running.abort()
            raise
        finally:
            sampling.discard(lane)
        rate = 1000 * len(samples) / (ends_ms[-1] - ends_ms[-1 - len(samples)])
        while sampling:  # The others' last samples have to meet the same load as their first.
            next(latencies)
        return {"samples_ms": samples, "queries_per_s": rate}

    with ThreadPoolExecutor(len(lanes)) as pool:
        futures = [pool.submit(run, lane) for lane in lanes]
    for error in (future.exception() for future in futures):
        if error and not isinstance(error, threading.BrokenBarrierError):
            raise error
    return [future.result() for future in futures]


def _checked_graph(engine: Engine, cuda: Cuda) -> Callable[[], None]:
    """A graph that misses work would time well, so it has to reproduce the outputs."""
    if engine.no_graph_reason:
        raise StepError(engine.no_graph_reason)
    expected = engine.outputs()
    engine.enqueue()
    repeatable = _agree(engine.outputs(), expected)
    replay = cuda.capture(engine.enqueue)
    engine.clear_outputs()
    replay()
    replayed = engine.outputs()
    if repeatable:
        faithful = _agree(replayed, expected)
    else:
        faithful = any(output.any() for output in replayed.values())
    if not faithful:
        raise StepError("the captured graph does not reproduce the outputs")
    return replay


def _agree(outputs: dict[str, Any], expected: dict[str, Any]) -> bool:
    errors = [output_errors(outputs[name], expected[name]) for name in expected]
    return all(
        not each["nonfinite"]
        and each.get("rel_error", 1 - each.get("agreement", 1)) <= _REPLAY_TOLERANCE
        for each in errors
    )


def _host_latencies(run: Callable[[], None], idle_s: float) -> Iterator[float]:
    while True:
        if idle_s:
            time.sleep(idle_s)
        start = time.perf_counter_ns()
        run()
        yield (time.perf_counter_ns() - start) / 1e6


def _gpu_latencies(
    launch: Callable[[], None], cuda: Cuda, idle_s: float, ends_ms: list[float] | None
) -> Iterator[float]:
    """`ends_ms` receives the time, on the GPU's clock, at which each inference ended."""

    def enqueue(start: Any, end: Any) -> None:
        if idle_s:
            time.sleep(idle_s)
        cuda.record(start)
        launch()
        cuda.record(end)

    origin, ring = cuda.new_event(), [(cuda.new_event(), cuda.new_event())]
    cuda.record(origin)
    if not idle_s:
        enqueue(*ring[0])
        depth = int(_QUEUED_MS / max(cuda.elapsed_ms(*ring[0]), 1e-3))
        ring += [(cuda.new_event(), cuda.new_event()) for _ in range(min(depth + 1, _MOST_QUEUED))]
        launch()  # Untimed, so that the first start event does not wait on an idle GPU.
    for events in ring:
        enqueue(*events)
    for events in itertools.cycle(ring):
        elapsed = cuda.elapsed_ms(*events)
        if ends_ms is not None:
            ends_ms.append(cuda.elapsed_ms(origin, events[1]))
        enqueue(*events)
        yield elapsed
