"""Ask CUDA's driver itself, with none of trtfleet's code."""

import os
import subprocess
import sys

_LIST = """
import ctypes, uuid

cuda, count, raw = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.create_string_buffer(16)
status = cuda.cuInit(0)
assert status in (0, 100, 101), status  # Success, no device, or an invalid one.
assert status or cuda.cuDeviceGetCount(ctypes.byref(count)) == 0
for ordinal in range(count.value):
    assert cuda.cuDeviceGetUuid_v2(raw, ordinal) == 0
    print(f"GPU-{uuid.UUID(bytes=raw.raw)}")
"""


def seen_by_cuda(visible):
    """The UUIDs of the GPUs that a process has under this CUDA_VISIBLE_DEVICES."""
    env = {**os.environ, "CUDA_VISIBLE_DEVICES": visible}
    return subprocess.check_output([sys.executable, "-c", _LIST], env=env, text=True).split()
