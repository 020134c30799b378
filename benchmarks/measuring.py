"""What the timing benchmarks share: one model on one device, measured by real workers."""

from __future__ import annotations

import argparse
import contextlib
import os
import statistics
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from agents.cache import Cache
from agents.host import HostSettings, describe_host
from agents.sequence import Findings, attempt
from agents.steps import run_step
from agents.worker.contract import Job, TimingPass, Workspace
from agents.worker.settings import Budget
from agents.worker.steps import bind, open_backend
from agents.worker.timing.cuda import Cuda
from agents.worker.timing.lane import Lane
from harness.campaign.campaign import validate
from harness.planning.jobs import plan_jobs
from harness.planning.resolve import resolve_models
from harness.run.job_run import JobRun
from harness.run.prepare import Preparer

PATIENCE_S = 900


def parse_options(description: str | None, batches: Sequence[int], **more: float | str) -> Any:
    """The defaults are those of the stated figures. The options allow a trial on a CPU."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("model", type=Path)
    parser.add_argument("--batches", type=int, nargs="+", default=list(batches))
    parser.add_argument("--dim", nargs="*", default=[], metavar="NAME=SIZE")
    parser.add_argument("--precision", default="fp16")
    parser.add_argument("--device", default="gpu0")
    parser.add_argument("--exact", action="store_true", help="one engine, a profile for each shape")
    parser.add_argument("--preset", default="default", help="its interval is always set to 1%%")
    for name, default in more.items():
        if default is False:
            parser.add_argument(f"--{name}", action="store_true")
        else:
            parser.add_argument(f"--{name}", type=type(default), default=default)
    return parser.parse_args()


def runtime_of(options: Any) -> dict[str, str]:
    """The runtime that `--python` names, in a benchmark that has that option."""
    python = getattr(options, "python", sys.executable)
    return {} if python == sys.executable else {"full": python}


def campaign_of(options: Any) -> dict[str, Any]:
    dims = {"batch": options.batches, **dict(entry.split("=") for entry in options.dim)}
    model = {"path": str(options.model.absolute()), "dims": dims}
    exact = {"profiles": "per-shape", "engines": "multi-profile"} if options.exact else {}
    return {
        "name": "benchmark",
        "runtimes": list(runtime_of(options)) or ["default"],
        "models": [model | exact],
        "timing": {"preset": options.preset, "interval_pct": 1, "limit_s": 10},
        "precisions": [options.precision],
        "devices": [f"device=*/{options.device}"],
    }


def worker_job(options: Any) -> Job:
    campaign = validate(campaign_of(options), Path.cwd(), {})
    host = describe_host(HostSettings(runtimes=runtime_of(options)))
    [job] = plan_jobs(campaign, resolve_models(campaign), [host])
    if verdict := job.measurements[0].verdict:
        sys.exit(verdict.reason)
    with contextlib.closing(Preparer(Cache(), lambda _: None)) as preparer:
        return JobRun(job, preparer.files(job), job.places[0]).worker_job()


def step(name: str, job: Job, python: str = sys.executable) -> Any:
    outcome = run_step(name, job, python, PATIENCE_S)
    if outcome.error or outcome.case_errors:
        sys.exit(f"{outcome.log}\n{outcome.error or outcome.case_errors}")
    return outcome


def built(job: Job, python: str = sys.executable) -> Job:
    """Checked too, since that is what fills TensorRT-RTX's cache of kernels."""
    job = replace(job, engine=step("build", job, python).facts["engine"])
    step("check", job, python)
    return job


def one_pass(job: Job, python: str = sys.executable, /, **budget: Any) -> dict[str, TimingPass]:
    return step("time", replace(job, budget=Budget(**budget)), python).passes


def measure(job: Job, earlier: Findings | None = None, python: str = sys.executable) -> Findings:
    """A whole measurement, as a run makes it. An `earlier` one spares it the check."""
    found = Findings(builds=earlier.builds if earlier else [])
    steps = attempt([(job, found)])
    with contextlib.suppress(StopIteration):
        due = next(steps)
        while True:
            due = steps.send(step(due.name, due.job, python))
    return found


def median_of(passes: Sequence[TimingPass]) -> float:
    return statistics.geometric_mean(timed["median_ms"] for timed in passes)


def lane_here(job: Job) -> Any:
    """The job's first case, loaded into this process, for a benchmark's own loop."""
    os.environ["CUDA_VISIBLE_DEVICES"] = job.target.uuid or "0"
    if not job.recipe.builder.tf32:
        os.environ["NVIDIA_TF32_OVERRIDE"] = "0"
    cache, cuda = Cache(), Cuda()
    workspace = Workspace(cache.bundles, cache.kernels, cache.scratch)
    engine = open_backend(job).load(job, workspace, cuda, False)
    bind(engine, job.cases[0], workspace)
    return Lane(engine, cuda, job.budget)


def verdict(what: str, figure: str, met: bool) -> bool:
    print(f"{what}: {figure}: {'met' if met else 'MISSED'}", flush=True)
    return met
