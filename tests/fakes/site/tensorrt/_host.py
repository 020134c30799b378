"""What the fake takes from its surroundings: injected faults, the GPU and ONNX Runtime."""

import os
import signal
import time
from pathlib import Path

import fake_nvml

from ._callbacks import ILogger, refuse
from ._version import RELEASE


def start(logger):
    """What the constructors of a builder and of a runtime do first."""
    if "FAKE_DRIVER_TOO_OLD" in os.environ:
        severity = ILogger.Severity.WARNING if RELEASE < (8, 6) else ILogger.Severity.ERROR
        logger.log(severity, "CUDA initialization failure with error: 35")
        raise TypeError("pybind11::init(): factory function returned nullptr")


def crash():
    os.kill(os.getpid(), signal.SIGSEGV)


def inject(step, logger):
    """Return whether the step has to report a failure."""
    control = Path(os.environ.get("FAKE_CONTROL", "/nonexistent"))
    for path in sorted(control.glob(f"{step}-*")):
        if path.name.endswith("-once"):
            path.unlink()
        fault = path.name.split("-")[1]
        print(f"injected: {fault}", flush=True)
        if fault == "oom":
            return refuse(logger, "Cuda Runtime (out of memory)", True)
        if fault == "vanish":
            (control / f"vanished-{os.environ['CUDA_VISIBLE_DEVICES']}").touch()
        elif fault == "hang":
            (control / "hanging").write_text(str(os.getpid()))
            time.sleep(600)
        elif fault == "slow":
            with (control / "spans").open("a") as spans:
                began = time.monotonic()
                time.sleep(1)
                print(os.environ["CUDA_VISIBLE_DEVICES"], began, time.monotonic(), file=spans)
        else:
            os.kill(os.getpid(), {"segfault": signal.SIGSEGV, "killed": signal.SIGKILL}[fault])
    return False


def cpu_session(model):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.add_session_config_entry("session.x64quantprecision", "1")
    return onnxruntime.InferenceSession(model, options)


def tf32_override():
    return os.environ.get("NVIDIA_TF32_OVERRIDE", "-1")


def gpu_name():
    visible = os.environ["CUDA_VISIBLE_DEVICES"]
    return next((g["name"] for g in fake_nvml.gpus() if visible in (g["uuid"], "0")), None)
