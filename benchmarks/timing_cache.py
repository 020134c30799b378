"""A second build of a model with new weights, against the first: its time and its latency.

    python -m benchmarks.timing_cache resnet18.onnx --dim height=224 width=224 --python PYTHON

It starts from an empty cache, and needs full TensorRT, whose Python `--python` names. The two
engines take turns at being timed.
"""

from __future__ import annotations

import os
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from agents.worker.contract import EngineFacts, Job, TimingCache
from benchmarks import measuring

BUILD_TIME, LATENCY, PASSES = 0.25, 0.005, 3


def retrain(source: Path, target: Path) -> None:
    """Move every weight by a few percent, as fine-tuning does."""
    model, chance = onnx.load(source), np.random.default_rng(0)
    for tensor in model.graph.initializer:
        weights = onnx.numpy_helper.to_array(tensor)
        if weights.dtype == np.float32 and weights.size > 8:  # Smaller ones may be resize scales.
            moved = weights * chance.normal(1, 0.05, weights.shape).astype(np.float32)
            tensor.CopyFrom(onnx.numpy_helper.from_array(moved, tensor.name))
    onnx.save(model, target)


def build(title: str, options: Any) -> tuple[Job, EngineFacts]:
    job = measuring.worker_job(options)
    began, facts = time.monotonic(), measuring.step("build", job, options.python).facts
    step = f"{time.monotonic() - began:.1f} s with its process"
    print(f"{title}: {facts['build_s']:.1f} s, {step}, timings {facts['timing_cache']}", flush=True)
    if facts["build_disturbed"]:
        sys.exit(f"the GPU was {facts['build_disturbed']}, so the build's timings were not kept")
    return replace(job, engine=facts["engine"]), facts


def main() -> int:
    options = measuring.parse_options(__doc__, (8,), python=sys.executable)
    with tempfile.TemporaryDirectory() as name:
        os.environ["TRTFLEET_CACHE"], retrained = f"{name}/cache", Path(name, "retrained.onnx")
        retrain(options.model, retrained)
        first_job, first = build("first build", options)
        options.model = retrained
        second_job, second = build("with new weights", options)
        assert first["engine"] != second["engine"], "the model has no weights to change"
        ratio = second["build_s"] / first["build_s"]
        quick = ratio <= BUILD_TIME and second["timing_cache"] == TimingCache.REUSED
        met = [measuring.verdict(f"build time, at most {BUILD_TIME}", f"{ratio:.3f}", quick)]
        jobs = first_job, second_job
        turns = [
            [measuring.one_pass(job, options.python, transfers=False) for job in jobs]
            for _ in range(PASSES)
        ]
    for index, case in enumerate(first_job.cases):
        before, after = (
            measuring.median_of([turn[side][job.cases[index].id] for turn in turns])
            for side, job in enumerate(jobs)
        )
        figure = f"{after:.4f} ms against {before:.4f}, {after / before:.4f}"
        alike = abs(after / before - 1) <= LATENCY
        met.append(measuring.verdict(f"batch {case.batch}, within {LATENCY:.1%}", figure, alike))
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
