"""Runs are submitted over SSH by a machine that is no node, and has no token."""

import json
import shlex
import signal
from datetime import timedelta
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import yaml

import harness
from agents.locks import locked
from harness.campaign.flags import load_campaign
from harness.cluster.fleet import Where
from harness.remote import runs
from harness.remote.gateway import through
from harness.remote.parcel import pack
from harness.remote.transfer import send_files
from harness.run.progress import Progress
from harness.run.request import RunRequest
from results.store import Store, records
from tests.support import models
from tests.support.clusters import assert_one_row_each, cluster_with_a_gpu
from tests.support.commands import (
    alive,
    fake_gpu,
    finish,
    start,
    wait_until,
    with_gpus,
    write_campaign,
)
from tests.support.forking import forked_workers

EXAMPLE = Path(__file__).parents[3] / "examples" / "nightly" / "github-actions.yml"
THERE, JSON = ("--address", "ssh://lab-head"), ("--format", "json")
STORE = Path("trtfleet-store")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with cluster_with_a_gpu(tmp_path_factory.mktemp("lab"), forked_workers()) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def head(site, laptop, cluster):
    return site.host("lab-head", trtfleet=True, env=cluster.head.env, hide=[laptop])


@pytest.fixture
def agent(head, cluster):
    yield cluster.machines["a"]
    cluster.machines["a"].mend()


def one_job(folder):
    return write_campaign(folder, models=[models.dense(folder / "m.onnx")])


def test_all_files_travel_once_and_the_rows_are_a_local_submissions(cli, tmp_path, head, cluster):
    (tmp_path / "samples").mkdir()
    for number in range(3):
        np.save(tmp_path / "samples" / f"{number}.npy", models.weights(32, 64, seed=number))
    models.weights(1, 64).tofile(tmp_path / "x.raw")
    (tmp_path / "seed.cache").write_bytes(b"timings")
    models.dense(tmp_path / "big.onnx", 1, external=True)
    models.dense(tmp_path / "raw.onnx", 2)
    big = {"path": "big.onnx", "samples": "samples/*.npy", "dims": {"batch": [2]}}
    raw = {"path": "raw.onnx", "inputs": {"x": {"file": "x.raw"}}}
    campaign = write_campaign(tmp_path, models=[big, raw], builder={"timing_cache": "seed.cache"})

    logins, first = head.logins, cli("run", campaign, *THERE, *JSON)
    assert first.status == 0, first.err
    assert "Sending " in first.err and head.logins == logins + 1
    assert first.rows == assert_one_row_each(STORE, 2)
    assert Store.open(STORE).tables["samples"].read().num_rows == 4
    assert str(campaign.parent) not in head.commands and "campaign" not in head.commands
    state = cluster.head.folder / "state"
    assert not [*state.glob("runs/*"), *state.glob("stores/*")]

    local = cluster.ask("run", campaign, "--store", tmp_path / "local")
    same = ("series_id", "model_hash", "settings_hash", "graph_hash", "engine_hash", "model_files")
    same += ("builder", "timing", "input_data", "campaign", "accuracy")
    assert [[row[key] for key in same] for row in first.rows] == [
        [row[key] for key in same] for row in local.rows
    ]
    assert json.loads(first.rows[0]["model_files"])["onnx"] == str(tmp_path / "big.onnx")

    with through(head.address, install=False) as client:
        request = RunRequest(load_campaign(campaign), STORE, Where())
        send_files(client, pack(request)[1], pytest.fail)  # It says so if it sends anything.
    exported = cli("cache", "export", "--where", "model=big", "--out", "out", *THERE)
    assert exported.status == 0 and Path("out/model.onnx").exists(), exported.err
    pruned = cli("cache", "prune", "--max-size", "0", *THERE, *JSON).rows
    assert len(pruned) == 2 and not list(cluster.head.folder.glob("cache/bundles/*"))


def test_the_nightly_example_judges_against_the_runners_history(cli, tmp_path, head, cluster):
    campaign = one_job(tmp_path).rename("nightly.yaml")
    Path("fleet.yaml").write_text("hosts: [{name: a}]")
    cluster.ask("run", tmp_path / campaign, "--store", tmp_path / "first")
    [row] = records(Store.open(Path("first")).measurements())
    store = Store.create(STORE)
    for night in range(1, 7):
        earlier = {"run_id": f"night{night}", "measurement_id": f"m{night}"}
        earlier["started_at"] = row["started_at"] - timedelta(days=night)
        quick = {
            key: row[key] / (100 + night) for key in row if key.startswith("median_") and row[key]
        }
        store.append("measurements", earlier["run_id"], [row | earlier | quick])

    [line] = [
        step["run"]
        for step in yaml.safe_load(EXAMPLE.read_text())["jobs"]["gate"]["steps"]
        if step.get("name") == "Measure and judge"
    ]
    result = cli(*shlex.split(line.replace("$GITHUB_STEP_SUMMARY", "summary.md"))[1:])
    assert result.status == 3, result.err
    assert "6 earlier runs, measured 3 more times" in " ".join(result.out.split())
    assert ElementTree.parse("trtfleet-junit.xml").find("testsuite").get("failures") == "1"
    assert Path("summary.md").read_text().count("### trtfleet check: regression") == 1
    assert cli("check").out == result.out


def test_a_run_outlasts_a_cut_link_and_ctrl_c_cancels_it(cli, tmp_path, head, agent, monkeypatch):
    agent.inject("load-hang-once")
    process = start("run", campaign := one_job(tmp_path), *THERE, cwd=tmp_path)
    worker = agent.hanging_worker()
    head.cut()
    lost = next(line for line in process.stderr if "lost the link" in line)
    [run] = Store.open(STORE).runs()
    assert f"trtfleet wait {run['run_id']} --address ssh://lab-head" in lost
    head.start()
    next(line for line in process.stderr if "is back" in line)
    assert alive(worker)

    process.send_signal(signal.SIGINT)
    assert finish(process).status == 130
    wait_until(lambda: not alive(worker))
    assert "cancelled" in assert_one_row_each(STORE, 1)[0]["reason"]

    # Resumed and detached, it is pending here, and `wait` finds this store from any folder.
    with locked(agent.folder / "locks" / "trtfleet-host.lock"):  # So that it cannot end yet.
        detached = cli("run", campaign, "--resume", "--detach", *THERE)
    assert (detached.status, detached.out) == (0, f"{run['run_id']}\n"), detached.err
    assert Store.open(STORE).marks.under_way().keys() == {run["run_id"]}
    assert [row["status"] for row in cli("show", *JSON).rows] == ["pending"]
    monkeypatch.chdir(tmp_path.parent)
    waited = cli("wait", run["run_id"][-6:], *THERE, *JSON)
    assert waited.rows == assert_one_row_each(tmp_path / STORE, 1), waited.err
    assert (waited.rows[0]["attempt"], waited.rows[0]["status"], waited.status) == (2, "ok", 0)


def test_commands_about_the_host_run_there_and_keep_their_statuses(cli, head):
    assert {row["node"] for row in cli("head", "status", *THERE, *JSON).rows} == {"head", "a"}
    assert cli("agent", "status", *THERE).status == 1
    unknown = cli("logs", "nothing", *THERE)
    assert unknown.status == 2 and "no detached run matches 'nothing'" in unknown.err


def test_a_link_that_stays_down_ends_in_advice(monkeypatch, site):
    site.host("gone").cut()
    monkeypatch.setattr(runs, "PATIENCE_S", 0)
    monkeypatch.setattr(runs, "_PAUSE_S", 0)
    with through("ssh://gone", False) as client:
        run = runs._Run(client, Progress())
        run.run_id = "7"
        with pytest.raises(harness.ClusterError, match="trtfleet wait 7 --address ssh://gone"):
            run.follow()


def test_a_host_with_no_head_runs_privately(tmp_path, site, laptop, capsys):
    site.host("rented", trtfleet=True, env=with_gpus(fake_gpu("NVIDIA L4")), hide=[laptop])
    rows = harness.run_campaign(one_job(tmp_path), tmp_path / "store", address="ssh://rented")
    assert "No head runs on ssh://rented" in capsys.readouterr().err
    assert rows[["device_model", "status"]].to_numpy().tolist() == [["NVIDIA L4", "ok"]]
    wait_until(lambda: not site.hosts["rented"].processes())
