"""The worker that is started early: real processes, on the fake GPU."""

import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from agents import standby, steps
from agents.locks import host_is_taken, host_lock
from agents.worker.contract import Job, Outcome, Recipe, Target
from agents.worker.settings import Budget
from tests.support import models
from tests.support.commands import alive, fake_gpu, wait_until, with_gpus
from tests.support.jobs import for_worker, gpu, host


@pytest.fixture(autouse=True)
def spare_cores(monkeypatch, tmp_path):
    monkeypatch.setattr(steps, "CORES_TO_OVERLAP", 1)
    monkeypatch.setattr(standby, "LINGER_S", 600)
    monkeypatch.setenv("TRTFLEET_LOCKS", str(tmp_path / "locks"))
    yield
    while standby._waiting:
        standby._waiting.pop().end()


def host_is_free():
    try:
        with host_lock(alone=True, wait=False):
            return True
    except BlockingIOError:
        return False


def test_it_takes_the_next_step_with_its_log_and_locks_and_then_none_lingers(monkeypatch, tmp_path):
    card, control = fake_gpu(), tmp_path / "control"
    control.mkdir()
    for item in {**with_gpus(card), "FAKE_CONTROL": str(control)}.items():
        monkeypatch.setenv(*item)
    job = for_worker(models.small_convnet(tmp_path / "m.onnx"), host(gpu(uuid=card["uuid"])))
    job = replace(job, budget=replace(job.budget, transfers=False))
    job = replace(job, engine=steps.run_step("build", job, sys.executable, 60).facts["engine"])
    assert not standby._waiting
    assert steps.run_step("check", job, sys.executable, 60).checks
    [early] = standby._waiting
    wait_until(host_is_free)  # Its imports are done.

    held, wait = [], os.waitid

    def note_locks(*arguments):
        wait_until(lambda: (control / "hanging").exists())
        held.extend(path.readlink().name for path in Path(f"/proc/{arguments[1]}/fd").iterdir())
        early.process.kill()
        return wait(*arguments)

    (control / "load-hang-once").touch()
    monkeypatch.setattr(os, "waitid", note_locks)
    ended = steps.run_step("time", job, sys.executable, 60)
    monkeypatch.setattr(os, "waitid", wait)
    assert (ended.fault, "injected: hang" in ended.log) == ("crash", True)
    assert {"trtfleet-host.lock", f"trtfleet-{card['uuid']}.lock"} <= set(held)

    [second] = standby._waiting
    assert steps.run_step("time", job, sys.executable, 60).passes
    assert second.process.returncode == 0
    [last] = standby._waiting
    monkeypatch.setattr(standby, "LINGER_S", 0)
    standby.end_soon()
    wait_until(lambda: last.process.returncode is not None)


@pytest.mark.parametrize("trouble", ["another device", "dead"])
def test_one_that_does_not_fit_is_not_used(trouble):
    program = [sys.executable, "-cimport time; time.sleep(600)"]
    with host_lock() as lock:
        standby.start(program, {"GPU": "0"}, lock)
    assert not host_is_free()
    [early] = standby._waiting
    if trouble == "dead":
        early.process.kill()
        early.process.wait()
    environment = {"GPU": "0" if trouble == "dead" else "1"}
    assert standby.hand_over([*program, "request", "outcome"], environment, [1]) is None
    assert host_is_free()


def test_a_worker_of_one_backend_does_not_fit_another(monkeypatch):
    seen = []
    monkeypatch.setattr(steps, "launch", lambda *order: seen.append(order[4]) or Outcome())
    for backend in ("tensorrt", "onnxruntime"):
        job = Job(Target("gpu", "H100"), Recipe(backend, "1", "m", "fp16"))
        steps.run_step("check", job, sys.executable, 60)
    assert seen[0] != seen[1]


@pytest.mark.parametrize(("step", "alone"), [("build", False), ("check", True), ("layers", True)])
def test_a_cpu_that_runs_the_model_has_the_host_to_itself(monkeypatch, step, alone):
    seen = []
    monkeypatch.setattr(steps, "launch", lambda *_: seen.append(host_is_taken()) or Outcome())
    job = Job(Target("cpu", "Xeon"), Recipe("onnxruntime", "1", "m", "fp32"))
    steps.run_step(step, job, sys.executable, 60)
    assert seen == [alone]


def test_it_dies_with_its_parent():
    script = (
        "import os, sys; from agents import standby; from agents.worker import entry; "
        "lock = os.open(os.devnull, 0); "
        "standby.start([sys.executable, '-m' + entry.__name__], dict(os.environ), lock); "
        "print(standby._waiting[0].process.pid)"
    )
    root = {**os.environ, "PYTHONPATH": str(Path(steps.__file__).parents[1])}
    pid = int(subprocess.check_output([sys.executable, "-c", script], env=root))
    wait_until(lambda: not alive(pid))


def test_none_starts_where_it_could_move_a_latency(monkeypatch):
    job = Job(Target("gpu", "H100"), Recipe("tensorrt", "8.6.0", "m", "fp16"))
    assert not steps._can_overlap("time", job)  # It times the copies.
    job = replace(job, budget=Budget(transfers=False))
    assert steps._can_overlap("time", job)
    assert not any(steps._can_overlap(step, job) for step in ("build", "energy", "paced", "layers"))
    for change in (
        {"target": Target("cpu", "Xeon")},
        {"target": Target("gpu", "Orin", shares_module=True)},
        {"budget": replace(job.budget, cuda_graph=False)},
        {"budget": replace(job.budget, streams=2)},
        {"budget": replace(job.budget, idle_s=0.1)},
        {"overlapped": False},
    ):
        assert not steps._can_overlap("time", replace(job, **change))
    monkeypatch.setattr(steps, "CORES_TO_OVERLAP", os.cpu_count() + 1)
    assert not steps._can_overlap("time", job)
