"""What a run does side by side, and what never. Its agent only records the steps that it gets."""

import asyncio
import contextlib
import os
import threading
from dataclasses import replace
from types import SimpleNamespace

import pytest

from agents.cache import Cache
from agents.calls import Reply
from agents.steps import times_the_host
from agents.worker.contract import Fault, Job, Outcome, Recipe, StepError, Target
from agents.worker.settings import Budget
from harness import trace
from harness.campaign.campaign import validate
from harness.errors import RunEnded
from harness.models.sandbox import Sandbox
from harness.planning.jobs import plan_jobs
from harness.planning.resolve import resolve_models
from harness.run import preparation
from harness.run.dispatch import Dispatcher
from harness.run.preparation import Preparation
from harness.run.prepare import Preparer
from harness.run.progress import Progress
from harness.run.room import Room
from inventory.devices import Installed
from tests.support import models
from tests.support.commands import BRIEF, wait_until
from tests.support.jobs import CPU, gpu, host

RTX = Installed("1.6.1-rtx", ("strongly_typed",))
ROOMY = Room(3, True)
WATCH = SimpleNamespace(head_is_silent=False)
PASS = {"samples_ms": [1.0] * 9, "median_ms": 1.0, "spent_s": 1.0, "cuda_graph": True}


class Agent:
    """`company` has, for each step as it starts, the names of all that then have the device."""

    cores, node = 16, SimpleNamespace(ours=True)

    def __init__(self, answer=lambda step, shared: None):
        self.company, self._running, self._answer = [], [], answer

    async def warm_up(self, _):
        pass

    async def deliver(self, *_):
        pass

    def wait_of(self, _):
        return None

    async def call(self, task, step, job, *_, share, **__):
        self._running.append(step)
        self.company.append(tuple(self._running))
        for _ in range(10):  # Any step that may start beside this one gets its chance.
            await asyncio.sleep(0)
        self._running.remove(step)
        ids = [case.id for case in job.cases]
        checks, passes = {case: {"outputs": {}} for case in ids}, dict.fromkeys(ids, PASS)
        usual = Outcome({"engine": "e"}, checks, passes)
        return Reply(self._answer(step, share < 1) or usual, 0, [])


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Run three models on one device. `before(name)` is called as each is to be prepared."""

    def run(machine, agent, before=lambda *_: None, room=ROOMY, own=("lab",), **timing):
        paths = [str(models.dense(tmp_path / f"m{i}.onnx", i)) for i in range(3)]
        raw = {"name": "t", "models": paths, "accuracy": {"waive": "no need"}}
        campaign = validate({**raw, "timing": BRIEF | timing}, tmp_path, {})
        jobs, files = plan_jobs(campaign, resolve_models(campaign), [machine]), Preparer.files

        def files_later(preparer, job):
            before(job.model.spec.name, preparer)
            return files(preparer, job)

        monkeypatch.setattr(Preparer, "files", files_later)
        monkeypatch.setattr(preparation, "room_here", lambda *_: room)
        with Preparation(jobs, Preparer(Cache(), print), own, Progress(), None) as coming:
            if not run.at_once:
                wait_until(lambda: coming.ended)
            dispatcher = Dispatcher(
                {}, {"lab": agent}, Cache(), run.done.extend, Progress(), coming
            )
            asyncio.run(dispatcher.run(WATCH, None))
        return {done.job.model.spec.name: done.found.verdicts for done in run.done}

    run.done, run.at_once = [], False
    return run


ALL_MEASURED = {"m0": {}, "m1": {}, "m2": {}}


@pytest.mark.parametrize(
    ("machine", "shared"),
    [
        (host(gpu(), tensorrt=RTX), {"build", "check"}),
        (host(gpu(), tensorrt="10.3.0"), {"check"}),
        (host(gpu(), tensorrt=None, cuda=True), {"build", "check"}),
        (host(CPU), {"build"}),
        (host(gpu(family="jetson"), tensorrt=None, cuda=True), set()),
    ],
)
def test_only_steps_that_time_nothing_share_a_device(run, machine, shared):
    assert run(machine, agent := Agent()) == ALL_MEASURED
    assert {step for steps in agent.company if len(steps) > 1 for step in steps} == shared
    assert max(map(len, agent.company)) == (3 if shared else 1)
    assert agent.company.count(("time",)) == 6


def test_a_step_that_fails_on_a_shared_gpu_is_tried_alone(run):
    full = Outcome(error="out of memory", fault=Fault.MEMORY)
    agent = Agent(lambda step, shared: full if step == "check" and shared else None)
    assert run(host(gpu(), tensorrt=RTX), agent) == ALL_MEASURED


@pytest.mark.parametrize(("machine", "own"), [(host(gpu()), ["lab"]), (host(CPU), [])])
def test_a_job_ends_while_another_model_is_still_being_prepared(run, machine, own):
    def before(name, _):
        if name == "m2":
            wait_until(lambda: len(run.done) == 2)

    run.at_once = True
    assert run(machine, Agent(), before, own=own, transfers=not own) == ALL_MEASURED


@pytest.mark.parametrize(
    ("machine", "room"),
    [
        (host(CPU), Room(3, True)),
        (host(gpu(family="jetson"), tensorrt="10.3.0"), Room(3, True)),
        (host(gpu()), Room(3)),
    ],
)
def test_a_device_that_preparing_would_disturb_waits_for_its_end(run, machine, room, monkeypatch):
    agent, queued, start = Agent(), threading.Event(), Dispatcher._start_serving
    steps_before_the_end = []

    def start_and_tell(dispatcher):
        start(dispatcher)
        if sum(map(len, dispatcher._queues.values())) == 2:
            asyncio.get_running_loop().call_soon(queued.set)  # After any task that it has started.

    def before(name, _):
        if name == "m2":
            assert queued.wait(60)
            steps_before_the_end.append(len(agent.company))

    run.at_once = True
    monkeypatch.setattr(Dispatcher, "_start_serving", start_and_tell)
    assert run(machine, agent, before, room) == ALL_MEASURED
    assert steps_before_the_end == [0]


@pytest.mark.parametrize(
    ("timing", "captured", "passes"),
    [
        ({"passes": 3}, True, 2),  # The third times the copies.
        ({"cuda_graph": False, "transfers": False}, False, 0),
        ({"idle_s": 0.1, "transfers": False}, True, 0),
        ({"passes": 3, "transfers": False}, False, 1),  # The first shows that there is no graph.
    ],
)
def test_a_pass_with_the_host_in_its_loop_waits_until_all_is_prepared(
    run, monkeypatch, timing, captured, passes
):
    agent, waiting, beside = Agent(), threading.Semaphore(0), []

    def span(track, category, name):
        if category == "wait":
            waiting.release()
        return contextlib.nullcontext()

    def before(name, _):
        if name == "m2":
            assert waiting.acquire(timeout=60) and waiting.acquire(timeout=60)
            beside.append(agent.company.count(("time",)))

    run.at_once = True
    monkeypatch.setattr(trace, "span", span)
    monkeypatch.setitem(PASS, "cuda_graph", captured)
    assert run(host(gpu()), agent, before, **timing) == ALL_MEASURED
    assert beside == [2 * passes]


@pytest.mark.parametrize("step", ["survey", "capacity", "paced", "energy", "layers"])
def test_serving_and_profiling_have_the_host_in_their_loop(step):
    job = Job(Target("gpu", "H100"), Recipe("tensorrt", "8.6.0", "m", "fp16"))
    assert times_the_host(step, replace(job, budget=Budget(transfers=False)))


def test_models_are_prepared_side_by_side_on_the_cores_that_they_are_given(run):
    allowed, meeting, seen = os.sched_getaffinity(0), threading.Barrier(3), []

    def before(*_):
        meeting.wait(60)
        seen.append(os.sched_getaffinity(0))

    assert run(host(gpu()), Agent(), before, Room(3, True, (max(allowed),))) == ALL_MEASURED
    assert (seen, os.sched_getaffinity(0)) == ([{max(allowed)}] * 3, allowed)


@pytest.mark.parametrize("crashes", [1, 2])
def test_a_model_that_crashes_beside_others_is_prepared_again_alone(run, monkeypatch, crashes):
    calls = []

    def call(*_):
        calls.append(1)
        if len(calls) <= crashes:
            raise StepError("it crashed (SIGKILL)", Fault.CRASH)

    def before(name, preparer):
        if name == "m1":
            preparer._sandbox.call(1, print)

    monkeypatch.setattr(Sandbox, "call", call)
    verdicts = run(host(gpu()), Agent(), before)
    assert (len(calls), verdicts["m0"], verdicts["m2"]) == (2, {}, {})
    assert [verdict.fault for verdict in verdicts["m1"].values()] == [Fault.CRASH] * (crashes - 1)


def test_a_deadline_that_passes_while_preparing_ends_the_run_and_keeps_its_rows(run):
    def before(name, _):
        if name == "m2":
            wait_until(lambda: len(run.done) == 2)
            raise RunEnded("the deadline passed")

    run.at_once = True
    with pytest.raises(RunEnded, match="deadline"):
        run(host(gpu()), Agent(), before, transfers=False)
    assert len(run.done) == 2
