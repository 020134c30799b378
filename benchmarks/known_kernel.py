"""Time a kernel of known length with our loop, beside a C++ program; then serve it at a pace.

    python -m benchmarks.known_kernel

Needs a GPU and nvcc.
"""

from __future__ import annotations

import ctypes
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from agents.worker.settings import Budget, Pace
from agents.worker.timing.cuda import Cuda
from agents.worker.timing.lane import Lane
from agents.worker.timing.loop import time_lanes
from agents.worker.timing.paced import serve_paced
from agents.worker.timing.server import Server
from agents.worker.timing.slot import DeviceSlot
from benchmarks.measuring import verdict

LENGTHS_MS = (0.02, 0.05, 0.2, 1, 5, 20)
SERVICE_MS = 5
# What each load should give, in multiples of the kernel's time.
LOADS: list[tuple[Pace, int, Any, float]] = [
    (Pace(10, 12, "staggered", 2), 1, statistics.median, 1),
    (Pace(9, 12, "synchronised", 2), 1, statistics.median, 5),
    (Pace(9, 12, "synchronised", 2), 1, lambda ms: np.percentile(ms, 99), 9),
    (Pace(12, 12, "synchronised", 2), 4, statistics.fmean, 2),
    (Pace(10, 8, "poisson", 30), 1, statistics.fmean, 1 + 0.4 / 2 / (1 - 0.4)),  # M/D/1
]


class Spin:
    """The kernel, as an engine."""

    no_graph_reason = None

    def __init__(self, library: Any, cuda: Cuda, ms: float) -> None:
        self._library, self._cuda, self._done = library, cuda, cuda.allocate(4)
        self._arguments = (
            ctypes.c_void_p(cuda.stream),
            ctypes.c_uint64(round(ms * 1e6)),
            ctypes.c_void_p(self._done),
        )
        self.uploaded: dict[int, Any] = {}

    def enqueue(self) -> None:
        if status := self._library.launch_spin(*self._arguments):
            sys.exit(f"the kernel did not launch ({status})")

    def outputs(self) -> dict[str, Any]:
        return {"done": self._cuda.download(self._done, (1,), np.float32)}

    def output_buffers(self) -> dict[int, int]:
        return {self._done: 4}


def compile_spin(folder: Path) -> tuple[Path, Any]:
    nvcc = ["nvcc", "-O2", "-std=c++17", "-arch=native", Path(__file__).with_name("spin.cu")]
    subprocess.run([*nvcc, "-o", folder / "spin"], check=True)
    subprocess.run([*nvcc, "-shared", "-Xcompiler=-fPIC", "-o", folder / "spin.so"], check=True)
    return folder / "spin", ctypes.CDLL(str(folder / "spin.so"))


def main() -> int:
    with tempfile.TemporaryDirectory() as folder:
        program, library = compile_spin(Path(folder))
        printed = [subprocess.check_output([program, str(ms * 1000)]) for ms in LENGTHS_MS]
    cuda, budget, met = Cuda(), Budget(), []

    def lane(ms: float) -> Lane:
        engine: Any = Spin(library, cuda, ms)
        return Lane(engine, cuda, budget)

    for ms, output in zip(LENGTHS_MS, printed, strict=True):
        reference, back_to_back = map(float, output.split())
        [timed] = time_lanes([lane(ms)], budget)
        ours = statistics.median(timed["samples_ms"])
        figure = (
            f"ours {ours:.5f} ms, C++ {reference:.5f} (back to back {back_to_back:.5f}), "
            f"ratio {ours / reference:.4f}"
        )
        close = abs(ours - reference) <= max(0.01 * reference, 0.002)
        met.append(verdict(f"{ms} ms, within 1% or 2 µs", figure, close and timed["cuda_graph"]))

    def server(limit: int) -> Server:
        slots = [DeviceSlot(Cuda()), DeviceSlot(Cuda())]
        for slot in slots:
            assert slot.cuda
            slot.add(limit, Lane(Spin(library, slot.cuda, SERVICE_MS), slot.cuda, Budget()))
        return Server(slots, {limit: slots[0].times(limit)})

    for pace, limit, statistic, multiple in LOADS:
        served = serve_paced(server(limit), pace)
        ratio = statistic(served.get("samples_ms", [np.nan])) / (multiple * SERVICE_MS)
        load = f"{pace.sources} x {pace.fps} {pace.arrivals}, batches of {limit}, within 5%"
        met.append(verdict(load, f"{ratio:.4f} of the arithmetic", abs(ratio - 1) <= 0.05))
    kept_up = serve_paced(server(1), Pace(18, 12, seconds=2))["kept_up"]
    met.append(verdict("108% of its capacity is too much", f"kept up {kept_up}", not kept_up))
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
