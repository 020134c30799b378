"""A run measures what it was asked for: on `--resume`, and if its files change meanwhile."""

import contextlib
from pathlib import Path
from types import SimpleNamespace

import pytest

from agents.cache import Bundle
from harness.cluster.fleet import Where
from harness.errors import RunEnded
from harness.run import campaign as running
from harness.run.progress import Progress
from results.errors import InputError
from results.store import Store
from tests.support import models
from tests.support.jobs import campaign_of, gpu, host

LAB = host(gpu(), gpu("gpu1", "L4", "8.9"))


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Run up to the dispatcher, where the run ends. `run.work` is what got there."""

    def run(hosts=(LAB,), meanwhile=lambda: None, wait_s=0, resume=False, **settings):
        @contextlib.contextmanager
        def open_fleet(_):
            meanwhile()
            yield SimpleNamespace(
                hosts=hosts, start=lambda: None, connect=lambda: None, own_hosts=set
            )

        def dispatch_work(work, *_):
            run.work = work
            raise RunEnded("this is a test")

        monkeypatch.setattr(running, "open_fleet", open_fleet)
        monkeypatch.setattr(running, "dispatch_work", dispatch_work)
        settings = {"devices": ["device=*/gpu0"], "accuracy": {"waive": "no need"}} | settings
        campaign, store = campaign_of(run.model, **settings), tmp_path / "store"
        running.run_campaign(campaign, store, Where(wait_s=wait_s), Progress(), resume)
        return Store.open(store).table(None).to_pylist()

    run.model = Path(models.dense(tmp_path / "m.onnx"))
    return run


@pytest.mark.parametrize(
    ("other", "told"),
    [
        ({"precisions": ["tf32"]}, "it has no tf32 of 'm'"),
        ({"precisions": ["fp32", "tf32"]}, "it has no tf32 of 'm'"),
        ({"devices": ["device=lab/gpu1"]}, "does not measure 'm' on lab/gpu1"),
        ({"devices": ["kind=gpu"]}, "does not measure 'm' on lab/gpu1"),
        ({"backends": ["onnxruntime"]}, "on lab/gpu0 with onnxruntime"),
        ({"hosts": [host(gpu(host="new"))]}, "does not measure 'm' on new/gpu0"),
    ],
)
def test_resume_refuses_what_the_run_never_planned(run, other, told):
    run()
    with pytest.raises(InputError, match=told):
        run(resume=True, **other)


def test_a_host_that_has_joined_since_does_not_stop_a_resume(run, caplog, monkeypatch):
    monkeypatch.setattr(running.log, "propagate", True)
    run()
    [row] = run([LAB, host(gpu(host="new", model="A100"))], resume=True)
    assert (row["device"], row["attempt"]) == ("lab/gpu0", 2)
    assert "began without new" in caplog.text


def test_a_model_replaced_while_the_run_waits_for_devices_is_measured_as_it_was(run):
    before = Bundle.of_files({"model.onnx": run.model})
    [row] = run(meanwhile=lambda: models.small_convnet(run.model), wait_s=60)
    [files] = run.work.values()
    assert (row["model_hash"], files.graph, row["shapes"]) == (before.digest, before, "x:1x64")


@pytest.mark.parametrize("change", [models.small_convnet, Path.unlink])
def test_a_model_that_changes_before_it_is_hashed_is_refused(run, change):
    with pytest.raises(InputError, match=r"m\.onnx changed while the run was starting"):
        run(meanwhile=lambda: change(run.model))
