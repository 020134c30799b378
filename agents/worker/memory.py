"""How much memory the loaded engines take."""

from __future__ import annotations

from pathlib import Path
from typing import Sequence

from agents.worker.timing.cuda import Cuda
from agents.worker.timing.lane import Lane


class MemoryMeter:
    """Made before the engines are loaded.

    Where the GPU shares the host's memory, its free memory moves with the page cache and with every
    other program. There, add up what the backend and this process account for.
    """

    def __init__(self, cuda: Cuda | None) -> None:
        self._cuda, self._shared = cuda, bool(cuda and cuda.shares_host_memory())
        self._before = self._used_bytes()

    def grown_mb(self, lanes: Sequence[Lane]) -> float | None:
        grown = self._used_bytes() - self._before
        for lane in lanes:
            if self._shared and lane.cuda:
                held = lane.engine.held_bytes()
                if held is None:
                    return None
                grown += held + lane.cuda.allocated_bytes()
            grown -= lane.flush_bytes
        return grown / 2**20 if grown > 0 else None

    def _used_bytes(self) -> int:
        if self._cuda and not self._shared:
            return -self._cuda.free_bytes()
        field = "RssAnon:" if self._shared else "VmRSS:"
        return int(Path("/proc/self/status").read_text().split(field)[1].split()[0]) * 1024
