"""With this folder on PYTHONPATH, a process sees the GPUs that FAKE_GPUS describes."""

import ctypes
import os
import sys

if "FAKE_JETSON" in os.environ and sys.argv[0].endswith("entry.py"):
    from pathlib import Path

    sys.path.insert(0, str(Path(sys.argv[0]).parent))
    import inventory.probe

    inventory.probe.ROOT = Path(os.environ["FAKE_JETSON"])

if "SLEEP_S" in os.environ:
    import sleeping_steps  # noqa: F401

if "FAKE_CLOCK_OFFSET" in os.environ:
    import time

    true_time = time.time
    time.time = lambda: true_time() + float(os.environ["FAKE_CLOCK_OFFSET"])

if "FAKE_GPUS" in os.environ:
    import fake_nvml

    sys.modules["pynvml"] = fake_nvml

    class Library(ctypes.CDLL):
        def __new__(cls, name, *arguments, **options):
            if name != "libcuda.so.1":
                return super().__new__(cls)
            import fake_cuda

            return fake_cuda.driver

    ctypes.CDLL = Library
