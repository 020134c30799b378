"""A run with no cluster: what it stores, what it addresses, and what it leaves behind."""

import json
import re
import shutil
import signal
import subprocess
import sys

import pandas as pd
import psutil
import pytest

from tests.support import models
from tests.support.commands import (
    BRIEF,
    WHOLE_RAY,
    alive,
    command_lines,
    each_still_there,
    environment,
    finish,
    start,
    trtfleet,
    wait_until,
    write_campaign,
)
from tests.support.forking import forked_workers

PROMISED = """run_id model device device_model backend backend_version precision profile shapes
status reason median_ms median_low_ms median_high_ms p99_ms samples_per_s""".split()  # noqa: SIM905


def shadowing_files(folder):
    for name in ("inventory.py", "agents/__init__.py", "results/__init__.py", "harness.py"):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("raise SystemExit('the user\\'s own module was imported')")


def marked_processes(mark):
    found = []
    for process in psutil.process_iter(["environ", "cwd"]):
        # Ray's workers overwrite their environment with their title, but keep their folder.
        if mark in str(process.info) and alive(process):
            found.append(process)
    return found


def test_the_demo_stores_its_rows_and_addresses_only_loopback(tmp_path):
    shadowing_files(tmp_path)
    traced = shutil.which("strace") and not subprocess.run(["unshare", "-n", "true"]).returncode
    isolate = ["unshare", "-n", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
    trace = [
        "strace",
        "-f",
        "--seccomp-bpf",
        "-e",
        "trace=connect,sendto,sendmsg,sendmmsg,bind",
        "-o",
        "trace",
    ]
    # strace ends only when every process has, so none is left behind.
    result = trtfleet(
        "demo",
        "--devices",
        "kind=cpu",
        "--format",
        "json",
        cwd=tmp_path,
        env={**WHOLE_RAY, "ORT_DISABLE_TELEMETRY": ""},
        prefix=[*isolate, *trace] if traced else [],
    )
    assert result.status == 0, result.err
    rows = result.rows
    assert {(row["precision"], row["profile"], row["status"]) for row in rows} == {
        (precision, profile, "ok")
        for precision in ("fp32", "fp16")
        for profile in ("small", "large")
    }
    store = tmp_path / "trtfleet-store"
    stored, samples = (pd.read_parquet(store / name) for name in ("measurements", "samples"))
    assert set(PROMISED) <= set(stored.columns) & set(rows[0])
    assert len(list((store / "measurements").iterdir())) == 1
    assert len(pd.read_parquet(store / "nodes")) == 9
    for row in rows:
        passes = samples[samples["measurement_id"] == row["measurement_id"]]["samples_ms"]
        medians = [pd.Series(timed).median() for timed in passes]
        assert (len(medians), sum(map(len, passes))) == (row["passes"], row["iterations"])
        assert row["passes"] == 5
        assert min(medians) <= row["median_ms"] <= max(medians)
        assert 0 < row["median_low_ms"] < row["median_ms"] < row["median_high_ms"]
        assert min(row["build_s"], row["engine_bytes"], row["memory_mb"]) > 0
        assert row["precision_share"] == (row["precision"] == "fp32")
    if not traced:
        pytest.skip("tracing needs strace, and root for a network namespace")
    calls = (tmp_path / "trace").read_text().splitlines()
    aimed = {
        ip
        for call in calls
        if "bind(" not in call
        for ip in re.findall(r'(?:inet_addr\(|AF_INET6, )"(.*?)"', call)
    }
    assert "127.0.0.1" in " ".join(aimed)
    assert aimed <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_nothing_outlives_a_run_that_is_stopped(tmp_path, how):
    campaign = write_campaign(
        tmp_path,
        models=[models.endless(tmp_path / "m.onnx")],
        devices="kind=cpu",
        accuracy={"waive": "it never ends"},
    )
    process = start("run", campaign, "--trace", "t.json", cwd=tmp_path, env=WHOLE_RAY)

    def family_with_worker():
        family = psutil.Process(process.pid).children(recursive=True)
        # The command's own probes are workers too, and may run while Ray starts.
        of_ray = each_still_there(
            family, lambda p: p.children(True) if p.name() == "raylet" else []
        )
        return "entry.py" in str(list(map(command_lines, of_ray))) and family

    family = wait_until(family_with_worker)
    folder = next(words[4] for words in command_lines(family) if "harness.cluster.keeper" in words)
    process.send_signal(how)
    assert finish(process).status == (130 if how == signal.SIGINT else -how)
    wait_until(
        lambda: not any(map(alive, family)) and not marked_processes(folder),
        0 if how == signal.SIGINT else 10,
    )
    [row] = trtfleet("show", "--format", "json", cwd=tmp_path).rows
    assert (row["status"], "--resume" in row["reason"]) == ("failed", True)
    if how == signal.SIGINT:
        events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
        assert {"probe", "hash", "prepare", "ray", "build"} <= {e.get("cat") for e in events}


SCRIPT = """
import asyncio, json, shutil, sys
import harness

campaign = {"models": ["m.onnx"], "devices": "kind=cpu", "timing": json.loads(sys.argv[1])}


async def as_in_a_notebook():
    return harness.run_campaign(campaign)


runs = [harness.run_campaign(campaign), asyncio.run(as_in_a_notebook())]
shutil.copyfile("retrained.onnx", "m.onnx")
runs.append(harness.run_campaign(campaign))
cells = harness.compare(harness.load_store(where="status=ok"), by="run")
compared = [bool(same) for same in cells.case == cells.case[0]]
print(json.dumps([[bool(run.engine_cached[0]) for run in runs], compared]))
"""


def test_the_api_reuses_an_engine_until_the_model_changes(tmp_path):
    shadowing_files(tmp_path)
    (tmp_path / "harness.py").unlink()
    models.dense(tmp_path / "m.onnx", 501), models.dense(tmp_path / "retrained.onnx", 502)
    (tmp_path / "script.py").write_text(SCRIPT)
    printed = subprocess.check_output(
        [sys.executable, "script.py", json.dumps(BRIEF)],
        cwd=tmp_path,
        env=environment(forked_workers()),
    )
    assert json.loads(printed) == [[False, True, False], [True, True, False]]
