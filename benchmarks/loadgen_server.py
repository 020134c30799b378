"""Let MLPerf LoadGen drive the worker's server. `against_loadgen` runs this in the runtime.

The server is polled inside LoadGen's own callback, so that no two threads fight for the GIL
during a test.
"""

from __future__ import annotations

import ctypes
import gc
import json
import re
import sys
import threading
import time
from pathlib import Path
from typing import Any

import mlperf_loadgen as loadgen

from agents.worker.bench import DeviceBench
from agents.worker.contract import Job, Workspace, job_from_json
from agents.worker.steps import open_cuda
from agents.worker.timing.server import Server

# A callback lasts for so many mean gaps between requests. LoadGen then has the next ones ready,
# and seldom goes to sleep over a batch that is about to end.
LEAST_GAPS, MOST_GAPS = 1.5, 3
PR_SET_TIMERSLACK = 29
WARM_UP_WINDOWS = 3


class SystemUnderTest:
    """LoadGen's callbacks. With no server they answer at once, which shows LoadGen's own delay."""

    def __init__(self, job: Job, server: Server | None, rate: float) -> None:
        self._server, self._gap_s = server, 1 / rate
        self._waiting: list[int] = []
        self._answers: dict[int, list[Any]] = {}
        self._warming = bool(server)
        self._warmer = threading.Thread(target=self._keep_warm, args=[job, server], daemon=True)
        self._warmer.start()

    def _keep_warm(self, job: Job, server: Server) -> None:
        """LoadGen first draws its timetable. A GPU that rested meanwhile would start slowly."""
        open_cuda(job)  # For this thread.
        while self._warming:
            server.send(1, time.perf_counter())
            while not server.finished(time.perf_counter):
                pass

    def issue(self, ids: list[int], _: list[int]) -> None:
        server, start = self._server, time.perf_counter()
        if server is None:
            loadgen.QuerySamplesComplete([loadgen.QuerySampleResponse(i, 0, 0) for i in ids])
            return
        if self._warming:
            self._warming = False
            self._warmer.join()
        self._waiting += ids
        self._poll(server)
        while (gaps := (time.perf_counter() - start) / self._gap_s) < MOST_GAPS:
            if not self._poll(server, may_send=gaps < LEAST_GAPS):
                return

    def flush(self) -> None:
        while self._server and (self._waiting or self._server.under_way):
            self._poll(self._server)

    def _poll(self, server: Server, may_send: bool = True) -> bool:
        """Return False if a batch is due and was not sent."""
        if batch := server.finished(time.perf_counter):
            loadgen.QuerySamplesComplete(self._answers.pop(batch.first))
        now, first = time.perf_counter(), server.taken
        if now < server.due(len(self._waiting)):
            return True
        if may_send:
            server.send(len(self._waiting), now)
            taken = self._waiting[: server.taken - first]
            del self._waiting[: len(taken)]
            self._answers[first] = [loadgen.QuerySampleResponse(i, 0, 0) for i in taken]
        return may_send


def run_test(job: Job, server: Server | None, rate: float, seconds: float, out: Path) -> Any:
    assert job.capacity
    limit_ms = job.capacity.limit_ms
    settings, logs = loadgen.TestSettings(), loadgen.LogSettings()
    settings.scenario, settings.mode = loadgen.TestScenario.Server, loadgen.TestMode.PerformanceOnly
    settings.server_target_qps, settings.server_target_latency_ns = rate, int(limit_ms * 1e6)
    settings.server_target_latency_percentile, settings.server_coalesce_queries = 0.99, True
    settings.min_duration_ms, settings.min_query_count = int(1000 * seconds), 1000
    out.mkdir(parents=True, exist_ok=True)
    logs.log_output.outdir, logs.enable_trace = str(out), False
    logs.log_mode = loadgen.LoggingMode.EndOfTestOnly
    system = SystemUnderTest(job, server, rate)
    sut = loadgen.ConstructFastSUT(system.issue, system.flush)
    library = loadgen.ConstructQSL(1, 1, lambda _: None, lambda _: None)
    gc.disable()
    loadgen.StartTestWithLogSettings(sut, library, settings, logs)
    gc.enable()
    loadgen.DestroyQSL(library)
    loadgen.DestroyFastSUT(sut)
    summary = (out / "mlperf_log_summary.txt").read_text()
    [verdict] = re.findall(r"Result is : (\w+)", summary)
    [p99_ns] = re.findall(r"99.00 percentile latency \(ns\) *: (\d+)", summary)
    return {"valid": verdict == "VALID", "p99_ms": int(p99_ns) / 1e6}


def main(folder: Path) -> None:
    asked = json.loads((folder / "asked.json").read_text())
    job, streams = job_from_json(asked["job"]), asked["streams"]
    bench = DeviceBench(job, Workspace(Path(asked["bundles"]), Path(asked["kernels"]), folder))
    ctypes.CDLL(None).prctl(PR_SET_TIMERSLACK, 1)  # Or LoadGen's every sleep is 50 µs too long.
    found, rates = [], asked["rates"]
    for _ in range(WARM_UP_WINDOWS):
        bench.window(streams, rates[0], False)
    for rate in rates:
        out = folder / f"{rate:.0f}"
        found.append(run_test(job, bench.server(streams), rate, asked["seconds"], out))
    found.append(run_test(job, None, rates[0], 1, folder / "no-server"))
    (folder / "found.json").write_text(json.dumps(found))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
