import sys

import pytest

from agents.sequence import attempt
from agents.steps import run_step
from harness.campaign.campaign import Campaign, Source
from harness.run.recorder import RunRecorder
from results.store import Store
from tests.support import models
from tests.support.commands import fake_gpu, with_gpus
from tests.support.forking import fork_workers
from tests.support.jobs import gpu, host, planned, prepared, preparer


@pytest.fixture
def measured(tmp_path, monkeypatch):
    """Returns the rows, and leaves `measured.steps` and `measured.found`."""
    fork_workers(monkeypatch)

    def measure(worker=None, card=None, device=None, path=None, tensorrt="11.0.0", **settings):
        card = card or fake_gpu()
        for item in with_gpus(card, tensorrt=tensorrt).items():
            monkeypatch.setenv(*item)
        where = host(device or gpu(uuid=card["uuid"]), tensorrt=tensorrt)
        [job] = planned(path or models.small_convnet(tmp_path / "m.onnx"), where, **settings)
        run, measure.steps = prepared(job), []
        measure.found = run.found
        steps, outcome = attempt([(run.worker_job(), run.found)]), None
        with pytest.raises(StopIteration) as ended:
            while True:
                measure.steps.append(step := steps.send(outcome))
                outcome = (
                    worker(step) if worker else run_step(step.name, step.job, sys.executable, 120)
                )
        assert ended.value.value is None, ended.value.value
        recorder = RunRecorder(
            Store.create(tmp_path / "trtfleet-store"),
            Campaign("c", (), tmp_path, Source()),
            preparer(),
        )
        recorder.begin([job])
        return recorder.record([run])[0]

    return measure
