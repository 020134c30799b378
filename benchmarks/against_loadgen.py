"""Our capacity against MLPerf LoadGen's verdict, and against the estimate from ordinary rows.

    python -m benchmarks.against_loadgen resnet18.onnx --dim height=224 width=224 --limits 1ms,10ms

LoadGen's Server scenario drives the configuration that the search chose. The runtime's Python
needs `mlcommons-loadgen`. `--keep` names a folder for the store and LoadGen's logs. A search
that is in that store already is not made again.
"""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from agents import capacity
from agents.cache import Cache
from agents.host import HostSettings, describe_host
from agents.launch import worker_sources
from agents.steps import device_environment
from agents.worker.contract import Job
from benchmarks import measuring
from harness.campaign.campaign import validate
from harness.planning.jobs import plan_jobs
from harness.planning.resolve import resolve_models
from harness.run.job_run import JobRun
from harness.run.prepare import Preparer
from results.procure.estimate import estimated_capacity
from results.schema import Row
from results.shapes import parse_spec
from results.store import Store, records
from tests.support.commands import finish, start

SHARES = (0.95, 1.15)
ENDS = ("min", "opt", "max")


class Trial:
    """One model, and the campaigns that are run on it."""

    def __init__(self, options: Any, folder: Path) -> None:
        self.options, self.folder = options, folder
        self.runtimes = {"other": options.python} if options.python else {}

    def campaign(self, batches: list[int] | None = None, **settings: Any) -> dict[str, Any]:
        campaign = measuring.campaign_of(self.options)
        [model] = campaign["models"]
        model["dims"].pop("batch")
        model.update(settings, batch_sizes=batches)
        return campaign | {"runtimes": list(self.runtimes) or ["default"]}

    def run(self, campaign: dict[str, Any]) -> list[Row]:
        file, store = self.folder / "campaign.json", self.folder / "store"
        file.write_text(json.dumps(campaign))
        runtimes = [f"--runtime={name}={python}" for name, python in self.runtimes.items()]
        result = finish(start("run", file, *runtimes, "--store", store), 4 * measuring.PATIENCE_S)
        print(result.out, flush=True)
        if result.status:
            sys.exit(result.err)
        stored = Store.open(store)
        return records(stored.measurements(stored.find_run(None)))

    def searched(self, limit: str) -> list[Row]:
        store, wanted = Store.create(self.folder / "store"), (self.options.model.stem, limit)
        rows = records(store.measurements(None))
        return [r for r in rows if (r["model"], r["profile"].split()[-1]) == wanted][-1:]

    def chosen_job(self, row: Row, campaign: dict[str, Any]) -> Job:
        """Return the job of the row's server, on the very engine that the row names."""
        valid, host = validate(campaign, Path.cwd(), {}), HostSettings(runtimes=self.runtimes)
        [planned] = plan_jobs(valid, resolve_models(valid), [describe_host(host)])
        with contextlib.closing(Preparer(Cache(), lambda _: None)) as preparer:
            job = JobRun(planned, preparer.files(planned), planned.places[0]).worker_job()
        ends = [planned.model.facts.batch(parse_spec(row[f"{end}_shapes"])) or 1 for end in ENDS]
        job = capacity.serving(job, {"profile": ends, "batches": batches_of(row)})
        return replace(job, engine=row["engine_hash"])

    def loadgen(self, row: Row, job: Job) -> list[dict[str, Any]]:
        cache, folder = Cache(), self.folder / f"{row['model']}-{row['capacity_limit_ms']:g}ms"
        asked = {
            "job": asdict(job),
            "streams": row["capacity_streams"],
            "rates": [share * row["capacity_per_s"] for share in SHARES],
            "seconds": self.options.seconds,
            "bundles": str(cache.bundles),
            "kernels": str(cache.kernels),
        }
        folder.mkdir(exist_ok=True)
        (folder / "asked.json").write_text(json.dumps(asked))
        environment = os.environ | device_environment(job.target, job.recipe.builder.tf32)
        inherited = [] if self.runtimes else [environment.get("PYTHONPATH", "")]
        worker = cache.path(cache.add_files(worker_sources()))
        environment["PYTHONPATH"] = os.pathsep.join([str(worker), *inherited])
        script = Path(__file__).with_name("loadgen_server.py")
        python = self.options.python or sys.executable
        subprocess.run([python, script, folder], env=environment, check=True)
        return json.loads((folder / "found.json").read_text())

    def estimate(self, row: Row) -> float:
        """Time the chosen engine as an ordinary run does, and estimate its capacity from that."""
        ends = {end: parse_spec(row[f"{end}_shapes"]) for end in ENDS}
        ranges = {name: {end: ends[end][name] for end in ENDS} for name in ends["min"]}
        rows = []
        for streams in sorted({1, row["capacity_streams"]}):
            timing = {"streams": streams, "passes": 3}
            rows += self.run(self.campaign(batches_of(row), profiles={"p": ranges}, timing=timing))
        assert {timed["engine_hash"] for timed in rows} == {row["engine_hash"]}
        return estimated_capacity(rows, row["capacity_limit_ms"], row["capacity_streams"])


def batches_of(row: Row) -> list[int]:
    return [int(size) for size in row["capacity_batches"].split(",")]


def judge(trial: Trial, limit: str) -> list[bool]:
    campaign = trial.campaign(capacity=limit)
    [row] = trial.searched(limit) or trial.run(campaign)
    rate, seconds = row["capacity_per_s"], row["capacity_search_s"]
    what = f"{row['model']} at {limit}"
    met = [measuring.verdict(f"{what}, search within 90 s", f"{seconds:.0f} s", seconds <= 90)]
    if not rate:
        return [measuring.verdict(f"{what}, a capacity", "none", False)]
    *tests, alone = trial.loadgen(row, trial.chosen_job(row, campaign))
    print(f"{what}: with no server, LoadGen's own p99 is {alone['p99_ms']:.3f} ms")
    for share, test in zip(SHARES, tests, strict=True):
        figure = f"{'valid' if test['valid'] else 'invalid'}, p99 {test['p99_ms']:.3f} ms"
        asked = f"{what}, LoadGen at {share:.0%} of {rate:.0f}/s"
        met.append(measuring.verdict(asked, figure, test["valid"] == (share < 1)))
    ratio = trial.estimate(row) / rate
    return [*met, measuring.verdict(f"{what}, estimate", f"{ratio:.3f}", abs(ratio - 1) <= 0.15)]


def main() -> int:
    options = measuring.parse_options(__doc__, (), limits="10ms", seconds=10.0, python="", keep="")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(options.keep or name).absolute()
        folder.mkdir(parents=True, exist_ok=True)
        trial = Trial(options, folder)
        met = [met for limit in options.limits.split(",") for met in judge(trial, limit)]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
