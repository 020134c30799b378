"""After the submitter, an agent or the head is lost, each measurement has one row."""

import signal
from pathlib import Path

import psutil
import pytest

from tests.support import models
from tests.support.commands import alive, each_still_there, finish, wait_until


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_stopped_submitter_stops_its_workers_and_keeps_what_is_finished(trial, how):
    run = trial(5)  # One more than take turns, so that the last starts after the first has ended.

    def engines():
        memos = each_still_there(run.agent.folder.glob("cache/memos/[!.]*"), Path.read_text)
        return sum("engine_bytes" in memo for memo in memos)

    earlier, process = engines(), run.start()
    wait_until(lambda: engines() == earlier + 4)
    run.agent.inject("build-hang-once")
    worker = run.agent.hanging_worker()
    wait_until(lambda: list(run.store.glob("measurements/[!.]*")))
    assert "is still going" in run.run("--resume").err
    process.send_signal(how)
    assert finish(process).status != 0
    wait_until(lambda: not alive(worker), 20)
    before = {row["measurement_id"]: row for row in run.rows() if row["status"] == "ok"}
    assert 1 <= len(before) < 5

    assert run.run("--resume").status == 0
    after = {row["measurement_id"]: row for row in run.rows()}
    assert {row["status"] for row in after.values()} == {"ok"}
    assert all(after[key] == row for key, row in before.items())


def test_the_deadline_ends_a_run_and_resume_refuses_a_changed_model(trial):
    run = trial()
    run.agent.inject("build-hang")
    assert run.run("--deadline", "10s").status == 1
    assert all("the deadline passed" in row["reason"] for row in run.rows())
    models.dense(run.models[1], seed=9999)
    refused = run.run("--resume")
    assert refused.status == 2
    assert "the model 'm1' has changed" in refused.err


def test_an_agent_killed_mid_job_takes_its_worker_along_and_the_run_goes_on(trial):
    run = trial()
    run.agent.inject("load-hang-once")
    process = run.start()
    worker = run.agent.hanging_worker()
    run.agent.processes()[0].kill()
    wait_until(lambda: not alive(worker), 20)
    assert finish(run.cluster.join("a")).status == 0
    assert finish(process).status == 0
    assert run.statuses() == ["ok", "ok"]


@pytest.mark.parametrize("clean", [True, False])
def test_only_an_agent_that_was_not_stopped_is_reported_dead(trial, clean):
    run = trial(1, timeouts={"rejoin_s": 2})
    run.agent.inject("load-hang-once")
    process = run.start()
    worker = run.agent.hanging_worker()
    if clean:
        assert run.agent.run("agent", "stop").status == 0
        listed = run.cluster.ask("head", "status").rows
    else:
        run.agent.processes()[0].kill()
    result = finish(process)
    assert finish(run.cluster.join("a")).status == 0
    assert not alive(worker)
    assert not clean or [each["node"] for each in listed] == ["head"]
    assert ("marked dead" in result.err) != clean
    [row] = result.rows  # Standard output is JSON alone.
    assert (result.status, row["fault"]) == (1, "lost") and "a left the cluster" in row["reason"]
    assert "trying again after: the agent on a was lost" in run.log(row)


def test_the_head_killed_ends_the_run_and_its_agents_rejoin_the_next(trial):
    run = trial()
    run.agent.inject("load-hang-once")
    process = run.start()
    worker = run.agent.hanging_worker()
    each_still_there(run.cluster.head.processes("head"), psutil.Process.kill)
    assert finish(process, timeout=55).status == 1
    assert all("the head stopped answering" in row["reason"] for row in run.rows())
    run.cluster.start_head()
    assert run.run("--resume", "--wait-for-devices", "3m").status == 0
    assert not alive(worker)
    assert run.statuses() == ["ok", "ok"]
