"""Starts a head or an agent from a script, which is also what runs at boot."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import shlex
import sys
import time
from collections.abc import Sequence

import psutil

from harness.cluster import control
from harness.cluster.credentials import state_folder
from harness.cluster.service import Service
from harness.deploy.boot import RETRY, RETRY_S, SHELL, BootEntry
from harness.deploy.messages import Boot
from harness.errors import ClusterError
from inventory.probe.machine import hardware_id
from results.errors import NothingToDo

# At boot there is no login, so the script keeps what a login sets for trtfleet, CUDA and Ray.
_KEPT = re.compile(
    r"HOME|(LD_LIBRARY_|PYTHON)?PATH|TMPDIR|XDG_(STATE|CACHE|CONFIG)_HOME"
    r"|(TRTFLEET|CUDA|RAY)_(?!AUTH_TOKEN$)\w+"
)
_SAY_ID = "from inventory.probe.machine import hardware_id; print(hardware_id())"
_START_S = 300
# An agent whose head was restarted takes Ray's minute to notice.
_REJOIN_S = 120


class Launcher:
    """The script of the head, or of the agent with this name."""

    def __init__(self, name: str | None) -> None:
        self.name, self._log = name, Service(name).log
        self._script = state_folder() / "boot" / (f"agent-{name}.sh" if name else "head.sh")
        self._pid_file = self._script.with_suffix(".pid")
        # It has a file for each machine that has started a script from this state folder.
        self._machines = self._script.with_name("machines")
        self._boot = BootEntry(name, self._script)

    @property
    def service(self) -> Service:
        """The service that runs under this name, or else the one that would."""
        running = control.running_agents(self.name) if self.name else control.running_heads(None)
        return running[0] if running else Service(self.name)

    def script_for(self, command: Sequence[str], token: str) -> str:
        """Return the script's text. It differs whenever the service would need a restart."""
        kept = sorted(name for name in os.environ if _KEPT.fullmatch(name))
        lines = [
            "# Written by `trtfleet fleet up`, and removed by `trtfleet fleet down`.",
            f"# The token's digest: {hashlib.sha256(token.encode()).hexdigest()[:12]}",
            f'if [ "$1" = {RETRY} ]; then',
            f'  until {SHELL} "$0"; do sleep {RETRY_S}; done',
            "  exit",
            "fi",
            *(f"export {name}={shlex.quote(os.environ[name])}" for name in kept),
            f"cd {shlex.quote(str(self._script.parent))}",
            "# Clones that share a home folder share their units, and systemd takes them for one.",
            f"id=$({shlex.join([sys.executable, '-P', '-c', _SAY_ID])})",
            f'[ "$id" != {hardware_id()} ] && [ -f "{self._machines.name}/$id" ] && exit 0',
            f"mkdir -p -m 700 {shlex.quote(str(self._log.parent))}",
            f"exec >{shlex.quote(str(self._log))} 2>&1",
            f"echo $$ >{self._pid_file.name}",
            f"exec {shlex.join(command)}",
        ]
        return "\n".join(lines) + "\n"

    def running_script(self) -> str | None:
        """Return the text of the script, if the service runs and was started from it."""
        status = self.service.status()
        if status and status["pid"] == self._pid() and self._script.exists():
            return self._script.read_text()
        return None

    def register(self) -> Boot:
        return self._boot.add()

    def start(self, script: str) -> Boot:
        self._script.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
        self._machines.mkdir(exist_ok=True)
        (self._machines / hardware_id()).touch()
        self._pid_file.unlink(missing_ok=True)
        self._script.touch(mode=0o600)
        self._script.write_text(script)
        boot = self.register()
        self._boot.start(boot)
        return boot

    def wait_until_up(self, timeout_s: float) -> str | None:
        """Return the service's warning. One that ends is removed; one that waits goes on trying."""
        began = time.monotonic()
        while True:
            status = self._status()
            if status.get("state") == "running":
                return status["detail"]
            if (pid := self._pid()) and not _is_alive(pid):
                reason = self._last_words()
                self.stop()
                raise ClusterError(f"{self.service.label} did not start: {reason}")
            limit = _REJOIN_S if status.get("state") == "waiting" else _START_S
            if time.monotonic() - began > min(limit, timeout_s):
                reason = status.get("detail") or f"see {self._log}"
                raise ClusterError(f"{self.service.label} is not up, and keeps trying: {reason}")
            time.sleep(0.3)

    def stop(self) -> None:
        """Stop the service, however it was started, and keep it from starting at boot."""
        self._boot.remove()
        started = []
        for process in psutil.process_iter(["cmdline"]):
            if process.info["cmdline"] == [SHELL, str(self._script), RETRY]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.suspend()  # So that it starts nothing after its children are listed.
                    started += process.children()
                    process.kill()
        self.service.stop()
        for process in started:  # One that was still loading is no service yet.
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self._script.unlink(missing_ok=True)

    def _status(self) -> dict[str, str]:
        status = self.service.status() or {}
        if self.name and status.get("state") == "running":
            with contextlib.suppress(NothingToDo):
                return control.agent_records(self.name, None)[0]  # It asks the head.
            return {}
        return status

    def _pid(self) -> int | None:
        with contextlib.suppress(OSError, ValueError):
            return int(self._pid_file.read_text())
        return None

    def _last_words(self) -> str:
        said = self._log.read_text(errors="replace").strip()
        _, error, message = said.rpartition("Error: ")
        return message if error else f"{said[-200:]} See {self._log}"


def _is_alive(pid: int) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False
