"""The steps that time a device: back to back, and on an energy meter."""

from __future__ import annotations

import math
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, Callable, Sequence, cast

from agents.worker.backends import Engine
from agents.worker.contract import (
    Case,
    CaseCheck,
    Disturbance,
    Job,
    Outcome,
    StepError,
    TimingPass,
    Workspace,
)
from agents.worker.settings import Budget
from agents.worker.steps import (
    against_reference,
    bind,
    for_each_case,
    inputs_of,
    open_backend,
    open_cuda,
    require_planned_state,
)
from agents.worker.tensors import Tensors
from agents.worker.timing.copies import time_copies
from agents.worker.timing.lane import Lane
from agents.worker.timing.loop import time_lanes
from agents.worker.timing.stopping import pass_median
from agents.worker.timing.telemetry import MemoryMeter, disturbance, is_capped, metered, watched

# A Jetson's governor raises the clocks in steps, and a step would pass for a settled timing.
_GOVERNOR_WINDOW_S, _GOVERNOR_WARMUP_S = 0.15, 2.0
_READ_AHEAD_BYTES = 2**28
# Binding a case again runs it several times. Above this latency, a lead-in costs less.
_BIND_AGAIN_MS = 10


class _LoadedEngines:
    """The engines of a job and of its companions, each loaded once for each stream."""

    def __init__(
        self, job: Job, workspace: Workspace, metered: bool = False, read_ahead: bool = False
    ) -> None:
        self._workspace, streams = workspace, job.budget.streams
        self._owners = [owner for owner in (job, *job.companions) for _ in range(streams)]
        with ThreadPoolExecutor(1) as pool:  # The inputs are read while CUDA starts.
            reading = pool.submit(_read_inputs, job.cases, workspace) if read_ahead else None
            self.cudas = [open_cuda(job, metered) for _ in self._owners]
            backend = open_backend(job)
        self._inputs = reading.result() if reading else {}
        self._first_ms: dict[int, float] = {}
        self.memory = MemoryMeter(self.cudas[0])
        self.engines: list[Engine] = []
        self._loads_s: list[float] = []
        for index, (owner, cuda) in enumerate(zip(self._owners, self.cudas)):
            twin, start = self.engines[-1] if index % streams else None, time.perf_counter()
            self.engines.append(backend.load(owner, workspace, cuda, False, twin))
            self._loads_s.append(time.perf_counter() - start)

    def compile(self, index: int) -> None:
        """Run the case once on every engine, which has TensorRT-RTX compile its kernels."""
        for owner, engine, cuda in zip(self._owners, self.engines, self.cudas):
            assert cuda
            self._bind(engine, owner.cases[index])
            start = time.perf_counter()
            engine.enqueue()
            cuda.synchronize()
            self._first_ms.setdefault(index, (time.perf_counter() - start) * 1000)

    def lanes(self, index: int, budget: Budget) -> list[Lane]:
        """Bind every engine to its job's case of that index."""
        lanes = []
        for owner, engine, cuda, load_s in zip(
            self._owners, self.engines, self.cudas, self._loads_s
        ):
            bound = self._bind(engine, owner.cases[index])
            lane = Lane(engine, cuda, budget)
            lane.facts["load_s"] = load_s
            # The backend may have had to run the model to bind it.
            if first_ms := bound.get("first_inference_ms", self._first_ms.get(index)):
                lane.facts["first_inference_ms"] = first_ms
            lanes.append(lane)
        return lanes

    def _bind(self, engine: Engine, case: Case) -> CaseCheck:
        if case.id in self._inputs:
            return engine.bind(case, self._inputs[case.id])
        return bind(engine, case, self._workspace)


def _read_inputs(cases: Sequence[Case], workspace: Workspace) -> dict[str, Tensors]:
    """Read the first cases' inputs, until they take too much memory."""
    read, size = {}, 0
    for case in cases:
        if size < _READ_AHEAD_BYTES:
            read[case.id] = inputs_of(case, workspace)
            size += sum(array.nbytes for array in read[case.id].values())
    return read


class _TimingPass:
    """One pass over a job's cases.

    A GPU that rests has to be led in again. So on a card, what can be done for all cases before or
    after the timing is not done between them.
    """

    def __init__(self, job: Job, workspace: Workspace) -> None:
        began, budget = time.monotonic(), job.budget
        if job.target.clocks == "dynamic":
            budget = replace(
                budget,
                window_s=max(budget.window_s, _GOVERNOR_WINDOW_S),
                max_warmup_s=max(budget.max_warmup_s, _GOVERNOR_WARMUP_S),
            )
        self._job, self._workspace, self._budget = job, workspace, budget
        self._no_rests = (
            job.overlapped and job.target.kind == "gpu" and not job.target.shares_module
        )
        self._loaded = _LoadedEngines(job, workspace, read_ahead=self._no_rests)
        self._outcome, self._last_busy = Outcome(), -math.inf
        self._put_off: set[int] = set()
        if self._no_rests and len(job.cases) > 1 and job.recipe.backend_version.endswith("-rtx"):
            self._for_sound_cases(self._loaded.compile)
        self._start_share_s = (time.monotonic() - began) / len(job.cases)

    def run(self) -> Outcome:
        def catch_up(index: int) -> None:
            if index in self._put_off:
                lanes = self._loaded.lanes(index, self._budget)
                lanes[0].launch()  # The outputs must be from the kind of launch that was timed.
                self._copy_and_check(index, lanes)

        self._for_sound_cases(self._measure)
        self._for_sound_cases(catch_up)
        if self._job.checking:
            self._outcome.facts.update(self._loaded.engines[0].finish_check())
        require_planned_state(self._job)
        return self._outcome

    def _for_sound_cases(self, action: Callable[[int], None]) -> None:
        """Call `action` for each case that has not failed. One that fails now loses its pass."""
        job, outcome = self._job, self._outcome

        def if_sound(index: int) -> None:
            if job.cases[index].id not in {**outcome.case_errors, **outcome.case_skips}:
                action(index)

        for_each_case(job, self._loaded.cudas, outcome, if_sound)
        for index, case in enumerate(job.cases):
            if case.id in {**outcome.case_errors, **outcome.case_skips}:
                for owner in (job, *job.companions):
                    outcome.passes.pop(owner.cases[index].id, None)

    def _measure(self, index: int) -> None:
        job, budget, loaded = self._job, self._budget, self._loaded
        start, lanes = time.monotonic(), loaded.lanes(index, budget)
        least = job.tail_samples.get(job.cases[index].id, 0)
        with watched(job) as readings:
            rested_s = time.monotonic() - self._last_busy if loaded.cudas[0] else 0
            timed = time_lanes(lanes, budget, False, rested_s, least, keeps_level=self._no_rests)
        longer = budget.at_the_power_cap() if is_capped(readings) else None
        if longer and timed[0]["tail_s"] < (longer.seconds or 0):
            with watched(job) as readings:
                timed = time_lanes(lanes, longer, least=least)
        self._last_busy = time.monotonic()
        alone = len(lanes) == 1 and timed[0]["cuda_graph"] and not budget.idle_s
        # A value that is named after a column needs no field in the contract to reach the row.
        columns: dict[str, Any] = {"memory_mb": loaded.memory.grown_mb(lanes)}
        common: TimingPass = {
            **cast(TimingPass, columns),
            **readings,
            "disturbed": disturbance(readings, timed[0]["samples_ms"] if alone else ()),
            # The time limit is for the interval, which the tail's samples must not cut short.
            "spent_s": self._start_share_s + time.monotonic() - start - timed[0]["tail_s"],
        }
        if job.checking:  # This pass may have compiled kernels that the others find in the cache.
            common["load_s"] = common["first_inference_ms"] = None
        for number, owner in enumerate((job, *job.companions)):
            streams = timed[number * budget.streams : (number + 1) * budget.streams]
            self._outcome.passes[owner.cases[index].id] = {**_pooled(streams), **common}
        quick = self._outcome.passes[job.cases[index].id]["median_ms"] < _BIND_AGAIN_MS
        if not (self._no_rests and quick and index + 1 < len(job.cases)):
            self._copy_and_check(index, lanes)
        elif budget.transfers or job.checking:
            self._put_off.add(index)

    def _copy_and_check(self, index: int, lanes: Sequence[Lane]) -> None:
        job, outcome = self._job, self._outcome
        if job.budget.transfers:
            for owner, lane in zip((job, *job.companions), lanes[:: job.budget.streams]):
                outcome.passes[owner.cases[index].id].update(time_copies(lane))
        if job.checking:
            case, engine = job.cases[index], lanes[0].engine
            outputs = engine.outputs()
            errors = against_reference(outputs, case, self._workspace, job.reordered_outputs)
            outcome.checks[case.id] = {**engine.check_case(), "outputs": errors}


def timing_pass(job: Job, workspace: Workspace) -> Outcome:
    """Load each engine once, and time it at each case, on all its streams and devices at once."""
    return _TimingPass(job, workspace).run()


def energy_pass(job: Job, workspace: Workspace) -> Outcome:
    """Measure power over a window of seconds, since a sensor sees nothing of one inference."""
    loaded, outcome = _LoadedEngines(job, workspace, metered=True), Outcome()
    window_s = job.budget.energy_s
    time.sleep(window_s / 4)
    with metered(job) as idle:
        time.sleep(window_s / 2)
    idle_w = idle.get("power_w")
    if idle_w is None:
        raise StepError(idle.get("telemetry_trouble") or "the device has no power sensor")
    shared_at_rest = disturbance(idle) == Disturbance.SHARED
    flat_out = replace(job.budget, warmup_s=0.05, idle_s=0, cold_l2=False, max_iterations=None)

    def measure(index: int) -> None:
        lanes = loaded.lanes(index, flat_out)
        time_lanes(lanes, replace(flat_out, seconds=window_s / 4), unbroken=True)
        with metered(job) as busy:
            timed = time_lanes(lanes, replace(flat_out, seconds=window_s), unbroken=True)
        busy_w = busy.get("power_w")
        if busy_w is None:
            raise StepError(busy.get("telemetry_trouble") or "the power sensor fell silent")
        outcome.energy[job.cases[index].id] = {
            **busy,
            "starved": any(stream.get("starved") for stream in timed),
            "load_power_w": busy_w,
            "idle_power_w": idle_w,
            "queries_per_s": sum(stream["kept_per_s"] for stream in timed),
            "disturbed": Disturbance.SHARED if shared_at_rest else disturbance(busy),
        }

    for_each_case(job, loaded.cudas, outcome, measure)
    require_planned_state(job)
    return outcome


def _pooled(streams: list[TimingPass]) -> TimingPass:
    """Join the passes of one engine's streams. Of a plain value, the first stream's is kept."""
    pooled: TimingPass = {}
    for stream in reversed(streams):
        pooled.update(stream)
    pooled["samples_ms"] = [ms for stream in streams for ms in stream["samples_ms"]]
    pooled["median_ms"] = pass_median(pooled["samples_ms"])
    pooled["cuda_graph"] = all(stream["cuda_graph"] for stream in streams)
    pooled["settled"] = all(stream["settled"] for stream in streams)
    if "queries_per_s" in pooled:
        pooled["queries_per_s"] = sum(stream["queries_per_s"] for stream in streams)
    return pooled
