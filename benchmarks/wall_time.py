"""The wall time of `trtfleet run` for 12 shapes, against trtexec's protocol on the same backend.

    python -m benchmarks.wall_time resnet50.onnx --dim height=224 width=224

trtexec's protocol is a process for each shape, with 0.2 s of warm-up and 3 s of sampling. Our
worker replays it. That side pays nothing for converting the model, Ray or an accuracy check.
With cold caches it pays for the build, and for one process that compiles every shape's kernels.
"""

from __future__ import annotations

import json
import os
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from agents.worker.contract import Job
from benchmarks import measuring
from tests.clusters import Cluster
from tests.commands import Result, finish

BATCHES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
SHOWN = ("batch", "median_ms", "passes", "stopped_by", "load_s", "first_inference_ms")
TRTEXEC = {"warmup_s": 0.2, "seconds": 3, "min_iterations": 10}


def timed(action: Callable[[], Any]) -> tuple[float, Any]:
    start, result = time.perf_counter(), action()
    return time.perf_counter() - start, result


def as_trtexec(job: Job) -> None:
    for case in job.cases:
        alone = replace(job, cases=(case,))
        measuring.one_pass(alone, **TRTEXEC, transfers=False, telemetry=False)


def ours(cluster: Cluster, campaign: Path) -> list[tuple[float, Result]]:
    """With nothing cached and a Ray of its own; then warm, on a Ray that is up."""
    runs = [timed(lambda: cluster.head.run("run", campaign, "--format", "json"))]
    assert runs[0][1].rows
    cluster.start_head()
    try:
        joined = finish(cluster.join("head"))
        assert not joined.status, joined.err
        runs.append(timed(lambda: cluster.ask("run", campaign)))
    finally:
        cluster.close()
    return runs


def all_narrow(what: str, result: Result) -> bool:
    for row in result.rows:
        print(*(f"{key} {row[key]}" for key in SHOWN))
    narrow = [row["stopped_by"] == "interval" for row in result.rows]
    return measuring.verdict(f"{what}, to ±1%", f"{sum(narrow)} of {len(narrow)}", all(narrow))


def caches_in(folder: Path) -> dict[str, str]:
    """The driver has a cache of kernels too."""
    return {"TRTFLEET_CACHE": str(folder / "cache"), "CUDA_CACHE_PATH": str(folder / "driver")}


def their_seconds(options: Any, caches: Path) -> tuple[float, float]:
    """To fill empty caches, and then for the protocol."""
    os.environ.update(caches_in(caches))
    job = measuring.worker_job(options)
    unchecked = replace(job, cases=tuple(replace(case, reference=None) for case in job.cases))
    filling_s, built = timed(lambda: measuring.built(unchecked))
    return filling_s, timed(lambda: as_trtexec(built))[0]


def compared(ours_s: float, theirs_s: float) -> str:
    return f"{ours_s:.1f} s against {theirs_s:.1f} s, {ours_s / theirs_s:.3f}"


def main() -> int:
    options = measuring.parse_options(__doc__, BATCHES)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        campaign = folder / "campaign.json"
        campaign.write_text(json.dumps(measuring.campaign_of(options)))
        (cold_s, _), (warm_s, warm) = ours(Cluster(folder, env=caches_in(folder)), campaign)
        print(f"ours: {cold_s:.1f} s cold, {warm_s:.1f} s warm", flush=True)
        met = [all_narrow(options.preset, warm)]
        filling_s, theirs_s = their_seconds(options, folder / "theirs")
        figure = compared(warm_s, theirs_s)
        met.append(measuring.verdict("warm, at most 1/3", figure, warm_s <= theirs_s / 3))
        print(f"cold: {compared(cold_s, filling_s + theirs_s)}")
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
