"""How many of our intervals hold the long-run median: 10 shapes, measured 10 times.

    python -m benchmarks.coverage resnet50.onnx --dim height=224 width=224

The long run is passes of its own, after every other measurement, of 0.5 s at each shape and with
nothing overlapped. Its own error counts against us. `--python` names the runtime with TensorRT.
The engine is that of `against_trtexec`, so with one cache it is built once.
"""

from __future__ import annotations

import statistics
import sys
import time
from dataclasses import replace

from agents.sequence import Findings
from agents.worker.contract import TimingPass
from benchmarks import measuring
from results.statistics import reported

BATCHES = (1, 2, 3, 4, 6, 8, 12, 16, 32, 64)


def judge(
    case: str, runs: list[Findings], long_passes: list[dict[str, TimingPass]]
) -> tuple[list[bool], list[float], float]:
    """Return which of a case's intervals hold its long run, their widths, and ours over it."""
    long_run = measuring.median_of([timed[case] for timed in long_passes])
    ours = [reported([timed["median_ms"] for timed in run.passes[case]]) for run in runs]
    held = [low <= long_run <= high for low, high in (latency.interval() for latency in ours)]
    widths = [latency.interval()[1] / latency.value - 1 for latency in ours]
    return held, widths, statistics.geometric_mean(latency.value for latency in ours) / long_run


def main() -> int:
    options = measuring.parse_options(
        __doc__, BATCHES, repeats=10, seconds=0.5, python=sys.executable
    )
    job, python, began = measuring.worker_job(options), options.python, time.monotonic()
    facts = measuring.step("build", job, python).facts
    print(f"the engine was {'cached' if facts['engine_cached'] else 'built'}", flush=True)
    plain = replace(job, engine=facts["engine"], overlapped=False)
    found, runs, long_passes = None, [], []
    for repeat in range(options.repeats):
        runs.append(found := measuring.measure(job, found, python))
        if not repeat % 2:
            long_passes.append(
                measuring.one_pass(plain, python, seconds=options.seconds, transfers=False)
            )
        judged = [judge(case.id, runs, long_passes) for case in job.cases]
        covered = [holds for held, _, _ in judged for holds in held]
        spent_s = time.monotonic() - began
        print(f"after {spent_s:.0f} s, {sum(covered)} of {len(covered)} hold it", flush=True)
    for case, (held, _, ratio) in zip(job.cases, judged, strict=True):
        print(f"batch {case.batch}: ours is {ratio:.4f} of the long run, held by {sum(held)}")
    share = statistics.fmean(covered)
    width = statistics.median(width for _, widths, _ in judged for width in widths)
    counts = [len(passes) for run in runs for passes in run.passes.values()]
    print(f"{min(counts)} to {max(counts)} passes, {statistics.fmean(counts):.1f} on average")
    met = [
        measuring.verdict(
            "at least 90% hold it", f"{sum(covered)} of {len(covered)}", share >= 0.9
        ),
        measuring.verdict("a median half-width of at most 1%", f"{width:.2%}", width <= 0.01),
    ]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
