"""A tegrastats process of our own, for what sysfs does not show to this user."""

from __future__ import annotations

import contextlib
import ctypes
import os
import shutil
import signal
import subprocess
from pathlib import Path

from inventory.probe.readings import Reading
from inventory.probe.tegrastats import parse_line

_INTERVAL_MS = 100
_PIPE_BYTES = 65536
_PR_SET_PDEATHSIG = 1


class Tegrastats:
    """The kernel kills it when the thread that started it ends, however that ends."""

    def __init__(self, root: Path) -> None:
        prctl, parent = ctypes.CDLL(None).prctl, os.getpid()

        def die_with_us() -> None:
            prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            if os.getppid() != parent:
                os._exit(1)

        program = shutil.which(str(root / "usr/bin/tegrastats")) or shutil.which("tegrastats")
        if program is None:
            raise FileNotFoundError("tegrastats")
        self._process = subprocess.Popen(
            [program, "--interval", str(_INTERVAL_MS)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            preexec_fn=die_with_us,
        )
        assert self._process.stdout
        self._pipe = self._process.stdout
        os.set_blocking(self._pipe.fileno(), False)
        self._unfinished = b""

    def readings(self) -> list[Reading]:
        """Those printed since the last call. It does not wait."""
        try:
            text = self._unfinished + os.read(self._pipe.fileno(), _PIPE_BYTES)
        except BlockingIOError:
            return []
        *lines, rest = text.split(b"\n")
        self._unfinished = rest[-_PIPE_BYTES:]
        parsed = (parse_line(line.decode(errors="replace")) for line in lines)
        return [reading for reading in parsed if reading]

    def kill(self) -> None:
        """By its pid: `tegrastats --stop` would end the user's own too."""
        with contextlib.suppress(OSError):
            self._process.kill()

    def close(self) -> None:
        self.kill()
        self._pipe.close()
        self._process.wait()
