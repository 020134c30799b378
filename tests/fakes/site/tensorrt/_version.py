"""Which TensorRT this is."""

import os

__version__ = os.environ.get("FAKE_TENSORRT", "11.0.0")
if __version__ == "broken":
    raise ImportError("libnvinfer.so.11: cannot open shared object file")
RELEASE = MAJOR, MINOR, _ = tuple(map(int, __version__.partition("-")[0].split(".")[:3]))
