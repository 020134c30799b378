"""Someone else's Ray cluster, where a job of theirs has a GPU."""

import contextlib
import sys
from functools import partial

import pytest

from harness.cluster.network import port_arguments
from harness.cluster.nodes import KeptNode
from harness.cluster.settings import LOOPBACK, ONLY_LOOPBACK, QUIET, head_arguments
from tests.support import models
from tests.support.clusters import Cluster
from tests.support.commands import (
    environment,
    fake_gpu,
    finish,
    start,
    wait_until,
    with_gpus,
    write_campaign,
)
from tests.support.driver import seen_by_cuda

THEIR_JOB = """
import os, signal, sys, ray

@ray.remote(num_gpus=1, num_cpus=0)
class Trainer:
    def gpu(self):
        return os.environ["CUDA_VISIBLE_DEVICES"]

ray.init(sys.argv[1], _node_ip_address="127.0.0.1", log_to_driver=False)
trainer = Trainer.remote()
print(ray.get(trainer.gpu.remote()), flush=True)
signal.pause()
"""
# The command, which tells of a wait after 4 s.
HASTY = "import harness.cluster.waits as w; w.SLOW_S = 4; import harness.cli.main as m; m.main()"
# What `doctor --trtexec` does on a cluster. It tells of a wait after 4 s here.
DOCTORS_CALL = """
import sys
from agents.trtexec import time_engine
from agents.worker.contract import Target
from harness.cluster import caches, connection

address, program, uuid = sys.argv[1:]
with caches.open_caches(address) as hosts:
    [call] = hosts.values()
    connection.SLOW_S = 4
    print(call(time_engine, program, "none", [], Target("gpu", "any", uuid), True), end="")
"""


@contextlib.contextmanager
def their_ray(cluster, host, gpus):
    """Yield the process of a job that has one of the GPUs, and that GPU's number."""
    (cluster.folder / "token").write_text("of another cluster")
    arguments = [*head_arguments(cluster.address.split(":")[1]), *port_arguments(None), "--block"]
    arguments += [f"--node-ip-address={LOOPBACK}", f"--num-gpus={gpus}", "--num-cpus=2"]
    arguments += ["--object-store-memory=99000000"]
    settings = {**ONLY_LOOPBACK, **QUIET, "RAY_AUTH_MODE": "disabled"}
    variables = {**host.env, **settings, "PYTHONPATH": environment(host.env)["PYTHONPATH"]}
    with contextlib.ExitStack() as stack:
        node = KeptNode(lambda folder: [*arguments, f"--temp-dir={folder}"], variables)
        stack.callback(node.close)
        wait_until(lambda: node.ready or not node.running)
        assert node.ready, node.last_words()
        their_job = start(cluster.address, env=settings, command=[sys.executable, "-c", THEIR_JOB])
        stack.callback(their_job.communicate)
        stack.callback(their_job.kill)
        number = their_job.stdout.readline().strip()
        assert number, their_job.stderr.read()
        yield their_job, number


def said_until(process, *texts):
    seen = ""
    while not all(text in seen for text in texts):
        seen += (line := process.stderr.readline())
        assert line, seen
    return seen


def test_a_step_waits_for_the_gpu_that_their_job_has(tmp_path):
    cluster = Cluster(tmp_path)
    host = cluster.machine("theirs", with_gpus(fake_gpu(), fake_gpu()))
    campaign = write_campaign(tmp_path, models=[models.dense(tmp_path / "m.onnx")])
    with their_ray(cluster, host, 2) as (their_job, number), contextlib.ExitStack() as stack:
        # The fake CUDA numbers the GPUs in the reverse of NVML's order.
        free, taken = ("gpu0", "gpu1")[:: 1 if number == "0" else -1]
        ours = cluster.submit("run", campaign, "--devices", "kind=gpu")
        stack.callback(ours.kill)
        seen = said_until(ours, ": 1 ok", "other jobs free enough GPUs")
        assert f"/{free}: m " in seen and f"/{taken}: m " not in seen and f"/{taken}, until" in seen
        their_job.kill()
        assert [row["status"] for row in finish(ours).rows] == ["ok", "ok"]


@pytest.mark.hardware
def test_a_run_and_trtexec_wait_for_a_real_gpu_that_their_job_has(tmp_path):
    cluster, trtexec = Cluster(tmp_path), tmp_path / "trtexec"
    host = cluster.machine("theirs")
    trtexec.write_text('#!/bin/sh\necho "$CUDA_VISIBLE_DEVICES"\n')
    trtexec.chmod(0o755)
    model = {"path": models.dense(tmp_path / "m.onnx"), "batch_sizes": 2, "precisions": "fp32"}
    campaign = write_campaign(tmp_path, models=[model], devices="kind=gpu", backends="tensorrt")
    with their_ray(cluster, host, 1) as (their_job, number), contextlib.ExitStack() as stack:
        [uuid] = seen_by_cuda(number)
        python = partial(start, env=cluster.head.env, cwd=tmp_path, command=[sys.executable, "-c"])
        ours = python(HASTY, "run", campaign, "--address", cluster.address, "--format", "json")
        stack.callback(ours.kill)
        said_until(ours, "other jobs free enough GPUs")
        doctor = python(DOCTORS_CALL, cluster.address, trtexec, uuid)
        stack.callback(doctor.kill)
        said_until(doctor, "waiting for Ray's GPUs")
        first_use = host.folder / "locks" / f"trtfleet-{uuid}.lock"
        assert not first_use.exists()

        their_job.kill()
        assert finish(doctor).out == f"{uuid}\n"
        [row] = finish(ours).rows
        assert (row["status"], row["backend"], row["device_uuid"]) == ("ok", "tensorrt", uuid), row
        assert first_use.exists()
