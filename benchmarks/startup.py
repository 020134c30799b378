"""Time `trtfleet --help` and `trtfleet demo`, with an empty cache and then with a warm one.

python benchmarks/startup.py
"""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import tempfile
import time


def seconds(folder: str, *command: str) -> float:
    start, environment = time.perf_counter(), {**os.environ, "TRTFLEET_CACHE": f"{folder}/cache"}
    subprocess.run(command, cwd=folder, env=environment, check=True, capture_output=True)
    return time.perf_counter() - start


def main() -> int:
    demo = ("trtfleet", "demo", "--devices", "kind=cpu")
    with tempfile.TemporaryDirectory() as folder:
        imports = seconds(folder, sys.executable, "-c", "import ray, pandas, onnx")
        helps = [seconds(folder, "trtfleet", "--help") for _ in range(9)]
        figures = [
            ("--help", statistics.median(helps), 0.4),
            ("demo, first", seconds(folder, *demo), 45),
            ("demo, again", seconds(folder, *demo), 30),
        ]
    for what, taken, target in figures:
        print(f"{what}: {taken:.2f} s, {taken / target:.2f} of the {target} s allowed", end="; ")
        print(f"{taken / imports:.2f} times the import of Ray, pandas and ONNX")
    return int(any(taken > target for _, taken, target in figures))


if __name__ == "__main__":
    sys.exit(main())
