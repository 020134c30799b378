"""The worker's script: it reads a JSON request, does that step, and writes a JSON outcome.

It is copied to the top of the worker's bundle, which puts the bundle on the import path.
"""

from __future__ import annotations

import array
import contextlib
import errno
import faulthandler
import json
import os
import socket
import sys
import traceback
from dataclasses import asdict
from pathlib import Path
from typing import Any

from agents.worker.contract import Fault, Outcome, StepError, StepName, Workspace, job_from_json
from agents.worker.lifetime import die_with

STAND_BY = "--stand-by"
BACKEND = "TRTFLEET_BACKEND"  # The variable that names what a worker imports while it stands by.
_MOST_DESCRIPTORS = 16


def _do(request: dict[str, Any]) -> Outcome:
    # Imported late, so that a runtime that lacks NumPy still gives an outcome.
    if request["step"] == "devices":
        from inventory.probe import find_devices

        return Outcome(probed=find_devices())
    from agents.worker import passes, serving, steps

    if request["step"] == "probe":
        return Outcome(probed=steps.probe_runtime())
    step = {
        StepName.BUILD: steps.build,
        StepName.REFERENCE: steps.write_references,
        StepName.CHECK: steps.check,
        StepName.TIME: passes.timing_pass,
        StepName.ENERGY: passes.energy_pass,
        StepName.PACED: serving.paced_pass,
        StepName.SURVEY: serving.survey,
        StepName.CAPACITY: serving.capacity_pass,
        StepName.LAYERS: steps.profile_layers,
    }[request["step"]]
    workspace = Workspace(**{name: Path(path) for name, path in request["workspace"].items()})
    return step(job_from_json(request["job"]), workspace)


def _answer(request: dict[str, Any]) -> Outcome:
    try:
        return _do(request)
    except StepError as error:
        return Outcome(error=error.reason, fault=error.fault)
    except MemoryError:
        return Outcome(error="out of host memory", fault=Fault.MEMORY)
    except Exception as error:
        traceback.print_exc()
        full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
        reason = f"{type(error).__name__}: {error}"
        return Outcome(error=reason, fault=Fault.DISK if full else Fault.MODEL)


def _stand_by(parent: str, host_lock: str) -> list[str]:
    """Do the imports, and wait for a step's arguments. Its log and its locks come with them."""
    die_with(int(parent))
    with contextlib.suppress(Exception):  # The step will meet it again, and report it.
        from agents.worker import backends, passes  # noqa: F401

        backends.backend(os.environ[BACKEND]).probe()
    os.close(int(host_lock))
    descriptors = array.array("i")
    with socket.socket(fileno=os.dup(0)) as agent:
        room = socket.CMSG_SPACE(_MOST_DESCRIPTORS * descriptors.itemsize)
        message, rights, _, _ = agent.recvmsg(2**16, room)
    if not message:
        os._exit(0)
    descriptors.frombytes(rights[0][2])
    for stream in (sys.stdout, sys.stderr):
        os.dup2(descriptors[0], stream.fileno())
    arguments: list[str] = json.loads(message)
    os.chdir(Path(arguments[0]).parent)
    return arguments


def main() -> None:
    faulthandler.enable()
    arguments = _stand_by(*sys.argv[2:]) if sys.argv[1] == STAND_BY else sys.argv[1:]
    request_file, outcome_file = map(Path, arguments)
    request = json.loads(request_file.read_text())
    die_with(request["parent"])
    outcome_file.write_text(json.dumps(asdict(_answer(request))))
    sys.stdout.flush()
    # GPU runtimes crash or hang in their destructors, after the work is done.
    os._exit(0)


if __name__ == "__main__":
    main()
