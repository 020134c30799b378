"""Time `compare` and `check` on a store of a million made-up measurements.

python benchmarks/large_store.py [--store DIR] [--series 1000] [--runs 1000]

A --store that exists is used as it is. Exits 1 if a command takes over 3 s or 1 GB.
"""

import argparse
import contextlib
import hashlib
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from results.schema import MEASUREMENTS, PLANS
from results.store import Store

TARGET_S, TARGET_MB, REPEATS = 3, 1000, 5
START = datetime(2030, 1, 1, tzinfo=UTC)
DEVICES = {  # Each one's model, and its latency against the first.
    "a/gpu0": ("NVIDIA H100 80GB HBM3", 1.0),
    "a/gpu1": ("NVIDIA H100 80GB HBM3", 1.0),
    "b/gpu0": ("NVIDIA A100-SXM4-80GB", 1.8),
    "c/gpu0": ("NVIDIA L4", 4.5),
    "d/gpu0": ("Tesla T4", 8.0),
}
PRECISIONS = {"fp32": 1.0, "fp16": 0.4}
BATCHES = (1, 4, 16, 64)
COMMANDS = (
    ["compare"],
    ["compare", "--by", "precision", "--where", "batch>=16,rack=a"],
    ["check"],
)


def digest(*parts, length=64):
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:length]


def cases(count):
    every = (
        (f"model-{number}", *rest)
        for number in itertools.count()
        for rest in itertools.product(DEVICES, PRECISIONS, BATCHES)
    )
    for model, device, precision, batch in itertools.islice(every, count):
        device_model, slowness = DEVICES[device]
        yield {
            "series_id": digest(model, device, precision, batch, length=16),
            "campaign": "nightly",
            "trtfleet_version": "0.1.0",
            "model": model,
            "model_hash": digest(model),
            "settings_hash": digest(model, "settings", length=16),
            "device": device,
            "host": device[0],
            "kind": "gpu",
            "family": "datacenter",
            "device_model": device_model,
            "device_uuid": f"GPU-{digest(device, length=36)}",
            "memory_gb": 80.0,
            "compute_capability": "9.0",
            "driver_version": "580.95.05",
            "tags": json.dumps({"rack": device[0]}),
            "runtime": "default",
            "backend": "tensorrt",
            "backend_version": "10.13.3",
            "precision": precision,
            "precision_route": f"{precision} graph",
            "profile": "auto",
            "min_shapes": "images:1x3x224x224",
            "opt_shapes": "images:16x3x224x224",
            "max_shapes": "images:64x3x224x224",
            "engine_profiles": 1,
            "shapes": f"images:{batch}x3x224x224",
            "batch": batch,
            "dims": json.dumps({"batch": batch}),
            "builder": json.dumps({"workspace_mb": None, "sparsity": False, "flags": []}),
            "timing": json.dumps({"passes": None, "warmup_s": 0.2, "seconds": 0.5, "streams": 1}),
            "model_files": json.dumps({"onnx": f"/models/{model}.onnx"}),
            "status": "ok",
            "attempt": 1,
            "median_ms": (0.6 + 0.1 * batch) * slowness * PRECISIONS[precision],
            "passes": 3,
            "cuda_graph": True,
            "build_s": 20.0,
            "engine_cached": True,
            "engine_bytes": 50_000_000,
            "engine_hash": digest(model, device, precision),
            "graph_hash": digest(model, precision),
            "memory_mb": 400.0 + 8 * batch,
            "precision_share": 1.0,
            "input_data": "generated",
            "accuracy": "passed",
            "max_abs_error": 0.01,
            "rel_error": 0.001,
            "cosine": 0.99999,
            "nonfinite": 0,
            "output_errors": json.dumps({"logits": {"shape": [batch, 1000], "cosine": 0.99999}}),
        }


def write_store(path, series=1000, runs=1000, noise=0.01, seed=0):
    """A run a night, each written and compacted as a real one is. There are no raw samples."""
    store, random = Store.create(Path(path)), np.random.default_rng(seed)
    base = pa.Table.from_pylist(list(cases(series)), MEASUREMENTS)
    typical, batches = base["median_ms"].to_numpy(), base["batch"].to_numpy()
    for night in range(runs):
        started = START + timedelta(days=night)
        run_id = f"{started:%Y%m%d-%H%M%S}-{digest(seed, night, length=6)}"
        ids = [random.bytes(10).hex() for _ in range(series)]
        median = typical * np.exp(random.normal(0, noise, series))
        # 4.303 is Student's t for three passes.
        spread = np.exp(4.303 * noise * np.sqrt(random.chisquare(2, series) / 2))
        varying = {
            "run_id": [run_id] * series,
            "measurement_id": ids,
            "started_at": [started] * series,
            "finished_at": [started + timedelta(seconds=5 * i) for i in range(series)],
            "median_ms": median,
            "median_low_ms": median / spread,
            "median_high_ms": median * spread,
            "mean_ms": median * 1.003,
            "min_ms": median * 0.98,
            "p90_ms": median * 1.02,
            "p99_ms": median * 1.05,
            "samples_per_s": batches * 1000 / median,
            "queries_per_s": 1000 / median,
            "iterations": (1500 / median).astype(int),
            "log": [f"logs/{run_id}/{measurement}-1.log" for measurement in ids],
        }
        rows = replaced(base, varying)
        with store.running(run_id):
            plan = replaced(rows, {"status": ["planned"] * series}).select(PLANS.names)
            store.tables["plans"].append(run_id, plan)
            # Jobs do not end in the order of the plan.
            store.tables["measurements"].append(run_id, rows.take(random.permutation(series)))


def replaced(table, columns):
    for name, values in columns.items():
        field = table.field(name)
        table = table.set_column(
            table.column_names.index(name), field, pa.array(values, field.type)
        )
    return table


class Cost(NamedTuple):
    status: int
    seconds: float
    cpu_s: float
    peak_mb: float


def timed(command):
    start = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    seconds, cpu_s = time.perf_counter() - start, usage.ru_utime + usage.ru_stime
    return Cost(process.returncode, seconds, cpu_s, usage.ru_maxrss * 1024 / 1e6)


def report(path):
    program, met = str(Path(sys.executable).with_name("trtfleet")), True
    for words in COMMANDS:
        results = [timed([program, *words, "--store", path]) for _ in range(REPEATS)]
        statuses, seconds, cpu_s, peaks = zip(*results, strict=True)
        median = statistics.median(seconds)
        print(
            f"{' '.join(words)}: {median:.2f} s (from {min(seconds):.2f} to {max(seconds):.2f}), "
            f"{statistics.median(cpu_s):.2f} s of CPU, {max(peaks):.0f} MB, "
            f"exit status {max(statuses)}"
        )
        met &= median <= TARGET_S and max(peaks) <= TARGET_MB and not any(statuses)
    return met


@contextlib.contextmanager
def large_store(description):
    """The store that the command line asks for, and a folder for other files."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--store", type=Path)
    parser.add_argument("--series", type=int, default=1000)
    parser.add_argument("--runs", type=int, default=1000)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        path = given.store or Path(scratch) / "store"
        if os.environ.pop("PYTHONDONTWRITEBYTECODE", None):
            # Time the commands as they are installed, not Python compiling pandas each time.
            os.environ.setdefault("PYTHONPYCACHEPREFIX", str(Path(scratch) / "bytecode"))
        if not path.exists():
            # In a process of its own: a child's peak memory starts from its parent's.
            with ProcessPoolExecutor(1) as pool:
                pool.submit(write_store, path, given.series, given.runs).result()
        yield path, Path(scratch)


def main():
    with large_store(__doc__) as (path, _):
        files = list(path.glob("*/*.parquet"))
        rows = sum(pq.read_metadata(f).num_rows for f in files if f.parent.name == "measurements")
        size = sum(file.stat().st_size for file in files) / 1e6
        print(f"{rows:,} measurements; {len(files)} files, {size:.0f} MB")
        sys.exit(0 if report(path) else 1)


if __name__ == "__main__":
    main()
