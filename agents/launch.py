"""Start one worker under a runtime's Python, and turn however it ends into an outcome."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import agents
import inventory
from agents import standby
from agents.cache import Bundle, Cache
from agents.worker.contract import Fault, Outcome, outcome_from_json

LOG_LIMIT = 256 * 1024
_ENTRY = Path(__file__).with_name("worker") / "entry.py"


def launch(
    cache: Cache,
    python: str,
    request: dict[str, Any],
    timeout_s: float,
    environment: dict[str, str] | None = None,
    locks: Sequence[int] = (),
    start_next: bool = False,
) -> Outcome:
    """Run a worker on the request. It inherits the `locks`, which are file descriptors.

    With `start_next`, the next worker does its imports meanwhile, under the last of the locks.
    """
    program = cache.path(_worker_bundle(cache)) / _ENTRY.name
    with cache.staging() as folder:
        request_file, outcome_file = folder / "request", folder / "outcome"
        request_file.write_text(json.dumps({**request, "parent": os.getpid()}))
        command = [python, str(program), str(request_file), str(outcome_file)]
        variables = {**_environment(python), **(environment or {})}
        (folder / "log").touch()  # So that a full disk is not taken for a missing Python.
        try:
            status, timed_out = run_worker(
                command, variables, folder / "log", timeout_s, locks, start_next
            )
        except OSError as error:
            return Outcome(error=f"{python} does not start: {error.strerror}", fault=Fault.DEVICE)
        text = _capped(folder / "log")
        if status == 0 and outcome_file.is_file():
            outcome = outcome_from_json({**json.loads(outcome_file.read_text()), "log": text})
            return _with_path(outcome, cache)
    if timed_out:
        reason = f"the {request['step']} step did not end within {timeout_s:g} s, and was stopped"
        return Outcome(error=reason, fault=Fault.TIMEOUT, log=text)
    return _with_path(_died(request["step"], status, text), cache)


def _with_path(outcome: Outcome, cache: Cache) -> Outcome:
    """Say where the disk is full. A worker writes only to the cache."""
    if outcome.fault != Fault.DISK:
        return outcome
    return replace(outcome, error=f"{outcome.error}, in the host's cache {cache.root}")


def run_worker(
    command: list[str],
    environment: dict[str, str],
    log_file: Path,
    timeout_s: float,
    locks: Sequence[int],
    start_next: bool = False,
) -> tuple[int, bool]:
    """Run the command in its log's folder. Return its exit status, and whether it timed out."""
    with log_file.open("wb") as log:
        early = standby.hand_over(command, environment, [log.fileno(), *locks])
        process = early or subprocess.Popen(
            command,
            cwd=log_file.parent,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=locks,
            start_new_session=True,
        )
        try:
            if start_next:
                standby.start(command[:2], environment, locks[-1])
            timed_out = _wait(process, timeout_s)
        finally:
            standby.end_soon()
    return process.returncode, timed_out


def _wait(process: subprocess.Popen[bytes], timeout_s: float) -> bool:
    """Wait without polling, which would add to every step and disturb a timed CPU."""

    def kill() -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)

    expired = threading.Event()

    def expire() -> None:
        expired.set()
        kill()

    timer = threading.Timer(timeout_s, expire)
    timer.start()
    try:
        # Not reaped yet, so the group's id is still ours when its leftovers are killed.
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
    finally:
        timer.cancel()
        kill()
        process.wait()
    return expired.is_set()


def _died(step: str, status: int, log: str) -> Outcome:
    if status == -signal.SIGKILL:
        reason = (
            f"the worker was killed in the {step} step (SIGKILL), most likely for lack of memory"
        )
        return Outcome(error=reason, fault=Fault.CRASH, log=log)
    if status < 0:
        how = signal.Signals(-status).name
    else:
        how = ": ".join([f"exit status {status}", *log.strip().splitlines()[-1:]])
    full = "No space left on device" in log
    reason = f"the worker crashed in the {step} step ({how})"
    return Outcome(error=reason, fault=Fault.DISK if full else Fault.CRASH, log=log)


def _environment(python: str) -> dict[str, str]:
    environment = {k: v for k, v in os.environ.items() if not k.startswith("RAY_")}
    # Ray's processes have a private HOME; a runtime may keep packages under the real one.
    if home := environment.pop("TRTFLEET_USER_HOME", None):
        environment["HOME"] = home
    if python != sys.executable:
        for ours in ("PYTHONPATH", "PYTHONHOME", "VIRTUAL_ENV"):
            environment.pop(ours, None)
    environment.pop("PYTHONSAFEPATH", None)  # The bundle is found beside its entry script.
    environment.pop("NVIDIA_TF32_OVERRIDE", None)  # It would overrule the asked precision.
    # NumPy's idle BLAS threads spin, beside the threads that are being timed.
    return {**environment, "OPENBLAS_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"}


def _capped(path: Path) -> str:
    size = path.stat().st_size
    with path.open("rb") as file:
        if size <= LOG_LIMIT:
            return file.read().decode(errors="replace")
        head = file.read(LOG_LIMIT // 4)
        file.seek(-LOG_LIMIT * 3 // 4, os.SEEK_END)
        cut = f"\n[{size - LOG_LIMIT} bytes left out]\n".encode()
        return (head + cut + file.read()).decode(errors="replace")


_bundles: dict[Path, Bundle] = {}


def _worker_bundle(cache: Cache) -> Bundle:
    """Cache only our pure-Python code: another Python must not see this one's packages."""
    bundle = _bundles.get(cache.root)
    if bundle is None or not cache.holds(bundle):
        bundle = _bundles[cache.root] = cache.add_files(worker_sources())
    return bundle


@functools.lru_cache
def worker_sources() -> dict[str, Path]:
    nvml = importlib.util.find_spec("pynvml")
    assert nvml and nvml.origin
    sources = {_ENTRY.name: _ENTRY, "pynvml.py": Path(nvml.origin)}
    for package, part in ((agents, "worker"), (inventory, "probe")):
        folder = Path(package.__path__[0])
        for path in [folder / "__init__.py", *(folder / part).rglob("*.py")]:
            sources[path.relative_to(folder.parent).as_posix()] = path
    return sources
