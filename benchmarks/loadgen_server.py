"""Let MLPerf LoadGen drive the worker's server. `against_loadgen` runs this in the runtime.

LoadGen has a process of its own. In the server's, its Python callbacks would hold up the batches.
"""

from __future__ import annotations

import ctypes
import gc
import itertools
import json
import multiprocessing
import re
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import mlperf_loadgen as loadgen

from agents.worker.bench import DeviceBench
from agents.worker.contract import Workspace, job_from_json
from agents.worker.timing.loop import collector_off
from agents.worker.timing.server import Server

LIBC = ctypes.CDLL(None)
PR_SET_TIMERSLACK = 29
WARM_UP_WINDOWS = 3
RING = 2**16


class Link(ctypes.Structure):
    """What the two processes share: how many requests have come, and the batches that have ended.

    `bell` is a spin lock, which a thread can wait for without the GIL and without going to sleep.
    """

    _fields_ = (
        ("bell", ctypes.c_int),
        ("issued", ctypes.c_long),
        ("ended", ctypes.c_long),
        ("batches", ctypes.c_long * 2 * RING),
    )

    def end(self, first: int, count: int) -> None:
        self.batches[self.ended % RING][:] = first, first + count
        self.ended += 1
        LIBC.pthread_spin_unlock(ctypes.byref(self))

    def batch(self, number: int) -> range:
        """Wait for the batch of that number to end, and return the numbers of its requests."""
        while self.ended <= number:
            LIBC.pthread_spin_lock(ctypes.byref(self))
        return range(*self.batches[number % RING])


def drive(link: Link, rate: float, limit_ms: float, seconds: float, out: Path) -> None:
    """Run LoadGen's test. This is the other process."""
    unanswered: dict[int, Any] = {}

    def issue(ids: list[int], _: list[int]) -> None:
        for number, sample in enumerate(ids, link.issued):
            unanswered[number] = loadgen.QuerySampleResponse(sample, 0, 0)
        link.issued += len(ids)

    def answer() -> None:
        for batch in map(link.batch, itertools.count()):
            loadgen.QuerySamplesComplete([unanswered.pop(number) for number in batch])

    settings, logs = loadgen.TestSettings(), loadgen.LogSettings()
    settings.scenario, settings.mode = loadgen.TestScenario.Server, loadgen.TestMode.PerformanceOnly
    settings.server_target_qps, settings.server_target_latency_ns = rate, int(limit_ms * 1e6)
    settings.server_target_latency_percentile, settings.server_coalesce_queries = 0.99, True
    settings.min_duration_ms, settings.min_query_count = int(1000 * seconds), 1000
    logs.log_output.outdir, logs.enable_trace = str(out), False
    logs.log_mode = loadgen.LoggingMode.EndOfTestOnly
    LIBC.prctl(PR_SET_TIMERSLACK, 1)  # Or LoadGen's every sleep is 50 µs too long.
    gc.disable()
    threading.Thread(target=answer, daemon=True).start()
    system = loadgen.ConstructFastSUT(issue, lambda: None)
    library = loadgen.ConstructQSL(1, 1, lambda _: None, lambda _: None)
    loadgen.StartTestWithLogSettings(system, library, settings, logs)
    loadgen.DestroyQSL(library)
    loadgen.DestroyFastSUT(system)


def serve(server: Server, link: Link, goes_on: Callable[[], bool]) -> None:
    while not link.issued and goes_on():  # A GPU that had rested would start slowly.
        server.send(1, time.perf_counter())
        while not server.finished(time.perf_counter):
            pass
    origin = server.taken
    while server.under_way or goes_on():
        if batch := server.finished(time.perf_counter):
            link.end(batch.first - origin, batch.count)
        now, waiting = time.perf_counter(), link.issued + origin - server.taken
        if now >= server.due(waiting):
            server.send(waiting, now)


def answer_at_once(link: Link, goes_on: Callable[[], bool]) -> None:
    """Stand in for the server, to show the delay of LoadGen and the link alone."""
    answered = 0
    while goes_on():
        if count := link.issued - answered:
            link.end(answered, count)
            answered += count


def run_test(server: Server | None, rate: float, limit_ms: float, seconds: float, out: Path) -> Any:
    out.mkdir(parents=True, exist_ok=True)
    context = multiprocessing.get_context("spawn")
    link = context.RawValue(Link)
    LIBC.pthread_spin_init(ctypes.byref(link), 1)
    driver = context.Process(target=drive, args=(link, rate, limit_ms, seconds, out), daemon=True)
    driver.start()
    with collector_off():
        if server:
            serve(server, link, driver.is_alive)
        else:
            answer_at_once(link, driver.is_alive)
    if driver.exitcode:
        sys.exit(f"LoadGen ended with status {driver.exitcode}")
    summary = (out / "mlperf_log_summary.txt").read_text()
    [verdict] = re.findall(r"Result is : (\w+)", summary)
    [p99_ns] = re.findall(r"99.00 percentile latency \(ns\) *: (\d+)", summary)
    return {"valid": verdict == "VALID", "p99_ms": int(p99_ns) / 1e6}


def main(folder: Path) -> None:
    asked = json.loads((folder / "asked.json").read_text())
    job, streams = job_from_json(asked["job"]), asked["streams"]
    assert job.capacity
    bench = DeviceBench(job, Workspace(Path(asked["bundles"]), Path(asked["kernels"]), folder))
    found, rates = [], asked["rates"]
    for _ in range(WARM_UP_WINDOWS):
        bench.window(streams, rates[0], False)
    for rate in rates:
        test = job.capacity.limit_ms, asked["seconds"], folder / f"{rate:.0f}"
        found.append(run_test(bench.server(streams), rate, *test))
    found.append(run_test(None, rates[0], job.capacity.limit_ms, 1, folder / "no-server"))
    (folder / "found.json").write_text(json.dumps(found))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
