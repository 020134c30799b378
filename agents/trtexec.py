"""Have this host's trtexec time an engine from the cache, with the device to itself."""

from __future__ import annotations

import os
import shutil
import subprocess
from collections.abc import Sequence

from agents.cache import Cache
from agents.locks import device_lock, host_lock
from agents.paths import expand_user
from agents.steps import device_environment
from agents.worker.contract import ENGINE_FILE, Target

_JETPACK = "/usr/src/tensorrt/bin/trtexec"
_LIMIT_S = 120


def find_trtexec(given: str | None) -> str | None:
    wanted = [str(expand_user(given).absolute())] if given else ["trtexec", _JETPACK]
    return next(filter(None, map(shutil.which, wanted)), None)


def time_engine(
    program: str, engine: str, arguments: Sequence[str], target: Target, tf32: bool
) -> str:
    """Return all that trtexec printed."""
    command = [program, f"--loadEngine={Cache().bundles / engine / ENGINE_FILE}", *arguments]
    environment = {k: v for k, v in os.environ.items() if k != "NVIDIA_TF32_OVERRIDE"}
    with device_lock(target.uuid or target.kind), host_lock(target.shares_module):
        try:
            return subprocess.run(
                command,
                env={**environment, **device_environment(target, tf32)},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                errors="replace",
                timeout=_LIMIT_S,
            ).stdout
        except (OSError, subprocess.TimeoutExpired) as error:
            return str(error)
