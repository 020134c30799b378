"""Our medians and our wall time for 12 shapes, against a real trtexec on the same engine.

    python -m benchmarks.against_trtexec resnet50.onnx --dim height=224 width=224 --trtexec PATH

trtexec times one shape in each process, for its default 3 s. It has no accuracy check and no
interval. Our medians are also held against a run with nothing overlapped.

--python PYTHON      the runtime that has trtexec's TensorRT
--baseline CHECKOUT  the worker of an older trtfleet times the engine too
--reproduce          last, trtexec builds and times the command of `show --reproduce`
--keep FOLDER        gets the stores, the traces and trtexec's logs

Set TRTFLEET_CACHE to keep the engine for the next time.
"""

from __future__ import annotations

import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from agents.worker.contract import Job
from benchmarks import measuring
from harness.cluster.caches import here
from harness.doctor.referee import ask_trtexec
from results.schema import Row
from results.trtexec.log import read_log
from results.trtexec.transcript import split_runs
from tests.support.clusters import Cluster
from tests.support.commands import BRIEF, COMMAND, WHOLE_RAY, finish

BATCHES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
# It runs in the other checkout, whose contract may lack some of a job's fields.
_OLDER_WORKER = """
import dataclasses, json, os, sys
from agents import steps
from agents.worker import contract

assert steps.__file__.startswith(os.getcwd()), "this is no checkout of trtfleet"

def known(kind, values):
    names = [field.name for field in dataclasses.fields(getattr(contract, kind))]
    return {name: values[name] for name in names if name in values}

job, python, patience_s = json.loads(sys.argv[1])
job["recipe"]["builder"] = known("Builder", job["recipe"]["builder"])
job.update({part: known(part.title(), job[part]) for part in ("target", "recipe", "budget")})
job["cases"] = [known("Case", case) for case in job["cases"]]
job = contract.job_from_json(known("Job", job))
passes = []
for _ in range(3):
    outcome = steps.run_step("time", job, python, patience_s)
    assert not outcome.error, outcome.error
    passes.append(getattr(outcome, "passes", None) or outcome.cases)
print(json.dumps(passes))
"""


def timed(action: Callable[[], Any]) -> tuple[float, Any]:
    began, result = time.perf_counter(), action()
    return time.perf_counter() - began, result


def trtfleet(*arguments: object, env: dict[str, str] | None = None) -> list[Row]:
    """Run the command as users do, with none of the tests' shortcuts. Its log passes through."""
    command, variables = [*COMMAND, *map(str, arguments), "--format", "json"], env or {}
    done = subprocess.run(command, env=os.environ | variables, stdout=subprocess.PIPE)
    return json.loads(done.stdout or sys.exit(f"trtfleet ended with status {done.returncode}"))


def with_ray_up(campaign: Path, runtime: list[str], folder: Path, kept: Path) -> float:
    cluster = Cluster(folder, env={"TRTFLEET_CACHE": os.environ["TRTFLEET_CACHE"], **WHOLE_RAY})
    try:
        for started in ("head", "start"), ("agent", "start", *runtime):
            result = finish(cluster.head.start(*started, "--address", cluster.address))
            assert not result.status, result.err
        run = ("run", campaign, "--address", cluster.address, "--store", kept / "with-ray-up")
        trace = ("--trace", kept / "with-ray-up.json")
        seconds, rows = timed(lambda: trtfleet(*run, *trace, env=cluster.head.env))
        assert all(row["engine_cached"] and row["status"] == "ok" for row in rows)
        print(f"with Ray up: {seconds:.1f} s, {passes_of(rows)}", flush=True)
        return seconds
    finally:
        cluster.close()


def passes_of(rows: list[Row]) -> str:
    return f"passes {' '.join(str(row['passes']) for row in rows)}"


def medians_by(checkout: Path, job: Job, python: str) -> list[float]:
    """Have another checkout's worker time the job's engine, from this cache and without Ray."""
    request = json.dumps([asdict(job), python, measuring.PATIENCE_S])
    done = subprocess.run(
        [sys.executable, "-c", _OLDER_WORKER, request], cwd=checkout, stdout=subprocess.PIPE
    )
    passes = json.loads(done.stdout or sys.exit(f"the worker of {checkout} failed"))
    return [measuring.median_of([timed[case.id] for timed in passes]) for case in job.cases]


def agree(whose: str, rows: list[Row], medians: list[float]) -> bool:
    ratios = [row["median_ms"] / median for row, median in zip(rows, medians, strict=True)]
    print(" ".join(f"{row['batch']}:{r:.4f}" for row, r in zip(rows, ratios, strict=True)))
    spread, within = f"{min(ratios):.4f} to {max(ratios):.4f}", max(abs(r - 1) for r in ratios)
    return measuring.verdict(f"medians over {whose}, within 1%", spread, within <= 0.01)


def their_medians(rows: list[Row], trtexec: str, logs: Path) -> list[float]:
    medians = []
    for row in rows:
        opinion = ask_trtexec(here, trtexec, row)
        (logs / f"{row['model']}-{row['batch']}.log").write_text(opinion.log)
        medians.append(opinion.median_ms or sys.exit(opinion.reason))
    return medians


def reproduced(row: Row, trtexec: str, store: Path, logs: Path) -> bool:
    where = ("--store", store, "--where", f"measurement_id={row['measurement_id']}")
    [found] = trtfleet("show", "--reproduce", *where)
    command = [trtexec, *shlex.split(found["command"])[1:]]
    text = subprocess.run(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ).stdout
    (logs / f"{row['model']}-reproduced.log").write_text(text)
    log = read_log(split_runs(text)[-1])
    figure = f"{log.summary.compute.get('median')} ms against our {row['median_ms']:.4f}"
    return measuring.verdict(f"it accepts {found['command']}", figure, bool(log.passed))


def wall_time(what: str, ours_s: float, theirs_s: float, target: float) -> bool:
    figure = f"{ours_s:.1f} s against {theirs_s:.1f} s, {ours_s / theirs_s:.3f}"
    return measuring.verdict(f"{what}, at most {target:.2f}", figure, ours_s <= target * theirs_s)


def main() -> int:
    more = {"trtexec": "trtexec", "python": sys.executable, "baseline": "", "keep": ""}
    options = measuring.parse_options(__doc__, BATCHES, reproduce=False, **more)
    runtime = [f"--runtime={name}={path}" for name, path in measuring.runtime_of(options).items()]
    with tempfile.TemporaryDirectory() as name:
        folder, kept = Path(name), Path(options.keep or name).absolute()
        os.environ.setdefault("TRTFLEET_CACHE", str(folder / "cache"))
        campaign, store = folder / "campaign.json", kept / "store"
        settings = measuring.campaign_of(options)
        campaign.write_text(json.dumps(settings | {"timing": BRIEF}))
        trtfleet("run", campaign, *runtime, "--store", folder / "filling-the-caches")
        campaign.write_text(json.dumps(settings))
        run = ("run", campaign, *runtime, "--store", store, "--trace", kept / "whole.json")
        whole_s, rows = timed(lambda: trtfleet(*run))
        print(f"the whole command: {whole_s:.1f} s, {passes_of(rows)}")
        print(" ".join(f"{row['batch']}:{row['median_ms']:.4f}" for row in rows), "ms", flush=True)
        ray_up_s = with_ray_up(campaign, runtime, folder, kept)
        theirs_s, medians = timed(lambda: their_medians(rows, options.trtexec, kept))
        narrow = sum(row["stopped_by"] == "interval" for row in rows)
        met = [
            agree("trtexec's", rows, medians),
            measuring.verdict("intervals of ±1%", f"{narrow} of {len(rows)}", narrow == len(rows)),
            wall_time("the whole command", whole_s, theirs_s, 0.45),
            wall_time("with Ray up", ray_up_s, theirs_s, 1 / 3),
        ]
        job = replace(measuring.worker_job(options), engine=rows[0]["engine_hash"])
        assert [case.id for case in job.cases] == [row["series_id"] for row in rows]
        plain = measuring.measure(replace(job, overlapped=False), python=options.python)
        assert plain.builds[0].facts["engine"] == job.engine
        medians = [measuring.median_of(plain.passes[case.id]) for case in job.cases]
        met.append(agree("those with nothing overlapped", rows, medians))
        if options.baseline:
            medians = medians_by(Path(options.baseline), job, options.python)
            met.append(agree("the baseline's", rows, medians))
        if options.reproduce:
            met.append(reproduced(rows[-1], options.trtexec, store, kept))
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
