"""Start Ray nodes that end with the process that started them, even if it is killed."""

from __future__ import annotations

import os
import secrets
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from agents.host import HostSettings
from harness import trace
from harness.cluster import PRIVATE
from harness.cluster.network import port_arguments
from harness.cluster.settings import (
    LOOPBACK,
    ONLY_LOOPBACK,
    head_arguments,
    node_arguments,
    node_environment,
)
from harness.errors import ClusterError
from inventory.devices import Host

_READY = b"Ray runtime started"

_START_TIMEOUT_S = 120
# It keeps this host's other users from submitting code.
_TOKEN = secrets.token_hex(32)


class KeptNode:
    """A Ray node under a keeper process, which ends it when its owner closes it or dies."""

    def __init__(self, arguments: Callable[[Path], list[str]], environment: dict[str, str]) -> None:
        """`arguments` gives those of `ray start`, for the node's own temporary folder."""
        # Ray keeps Unix sockets in this folder, and their paths may hold only 107 bytes.
        parent = tempfile.gettempdir()
        home = Path(tempfile.mkdtemp(prefix="trtf-", dir=parent if len(parent) < 20 else "/tmp"))
        # Ray opens its folder to all users, so it lies within one that they cannot enter.
        self.folder = home / "ray"
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._keeper = subprocess.Popen(
            [
                sys.executable,
                "-P",
                "-m",
                "harness.cluster.keeper",
                home,
                *arguments(self.folder),
            ],
            env={**node_environment(home), **environment, "PYTHONUNBUFFERED": "1"},
            stdin=subprocess.PIPE,
            stdout=self._log,
            stderr=self._log,
            start_new_session=True,  # Ctrl-C is the owner's to handle: Ray has to last until then.
        )

    @property
    def running(self) -> bool:
        return self._keeper.poll() is None

    @property
    def ready(self) -> bool:
        return _READY in self._printed()

    def processes(self) -> list[psutil.Process]:
        try:
            return psutil.Process(self._keeper.pid).children(recursive=True)
        except psutil.NoSuchProcess:
            return []

    def last_words(self) -> str:
        return "\n".join(self._printed().decode(errors="replace").strip().splitlines()[-6:])

    def close(self, sign_off: bool = False) -> None:
        self._keeper.communicate(b"\n" if sign_off else None)
        self._log.close()

    def _printed(self) -> bytes:
        return os.pread(self._log.fileno(), 2**20, 0)


class PrivateRay:
    """A Ray of this host alone, on loopback. It starts in the background; `address` waits."""

    def __init__(self, host: Host, settings: HostSettings) -> None:
        self.environment = {
            **ONLY_LOOPBACK,
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": _TOKEN,
            "RAY_USE_TLS": "0",
        }
        self._began = time.monotonic()
        self._serves = node_arguments(host, LOOPBACK), settings
        arguments = [*self._serves[0], *port_arguments(None)]
        self._node = KeptNode(
            lambda folder: [*head_arguments(0), f"--temp-dir={folder}", *arguments],
            {
                **self.environment,
                **settings.environment(),
                PRIVATE: "1",
                "RAY_enable_worker_prestart": "1",
            },
        )

    def serves(self, host: Host, settings: HostSettings) -> bool:
        """Tell whether this Ray is the one that would be started for that host."""
        return self._serves == (node_arguments(host, LOOPBACK), settings)

    def address(self) -> str:
        announced = self._node.folder / "ray_current_cluster"
        deadline = time.monotonic() + _START_TIMEOUT_S
        while self._node.running and time.monotonic() < deadline:
            if announced.is_file() and (address := announced.read_text().strip()):
                ready = time.monotonic() - max(0, time.time() - announced.stat().st_mtime)
                trace.add(trace.RAY, "ray", "start Ray", self._began, max(ready, self._began))
                return address
            time.sleep(0.01)
        raise ClusterError(f"Ray did not start on loopback. It said:\n{self._node.last_words()}")

    @trace.span(trace.RAY, "ray", "stop Ray")
    def close(self) -> None:
        self._node.close()
