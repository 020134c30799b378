"""Read a JSON request, do its step, and write a JSON outcome."""

from __future__ import annotations

import errno
import faulthandler
import json
import os
import sys
import traceback
from dataclasses import asdict
from pathlib import Path
from typing import Any

from agents.worker.contract import Fault, Outcome, StepError, Workspace, job_from_json
from agents.worker.lifetime import die_with


def answer(request: dict[str, Any]) -> Outcome:
    try:
        if request["step"] == "devices":
            from inventory.probe import find_devices

            return Outcome(find_devices())
        from agents.worker import steps

        if request["step"] == "probe":
            return steps.probe()
        workspace = Workspace(**{name: Path(path) for name, path in request["workspace"].items()})
        return steps.STEPS[request["step"]](job_from_json(request["job"]), workspace)
    except StepError as error:
        return Outcome(error=error.reason, fault=error.fault)
    except MemoryError:
        return Outcome(error="out of host memory", fault=Fault.MEMORY)
    except Exception as error:
        traceback.print_exc()
        full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
        reason = f"{type(error).__name__}: {error}"
        return Outcome(error=reason, fault=Fault.DISK if full else Fault.MODEL)


def main() -> None:
    faulthandler.enable()
    request_file, outcome_file = map(Path, sys.argv[1:])
    request = json.loads(request_file.read_text())
    die_with(request["parent"])
    outcome_file.write_text(json.dumps(asdict(answer(request))))
    sys.stdout.flush()
    # GPU runtimes crash or hang in their destructors, after the work is done.
    os._exit(0)
