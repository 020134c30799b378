"""A strict TensorRT 8.5 to 11 (FAKE_TENSORRT) that computes with ONNX Runtime on the CPU.

One inference takes 1 ms, and 1 microsecond more for each element of its first input; a DLA takes
three times as long, and has only the operators in `_ON_A_DLA`.
A file in FAKE_CONTROL called `STEP-FAULT` or `STEP-FAULT-once` injects that fault.
Where the real one kills its process, so does this.
"""

# ruff: noqa: F401

from . import _version
from ._builder import Builder
from ._callbacks import ILogger, IOutputAllocator, IProfiler
from ._enums import (
    BuilderFlag,
    DataType,
    DeviceType,
    LayerInformationFormat,
    LayerType,
    MemoryPoolType,
    NetworkDefinitionCreationFlag,
    ProfilingVerbosity,
    TensorFormat,
    TensorIOMode,
    TensorLocation,
    float16,
    float32,
    int32,
)
from ._network import OnnxParser
from ._plugins import get_plugin_registry, init_libnvinfer_plugins
from ._runtime import ICudaEngine, Runtime
from ._version import __version__

if _version.RELEASE > (8, 6, 0):
    from ._enums import OnnxParserFlag
if _version.MAJOR < 11:
    from ._callbacks import IInt8EntropyCalibrator2, IInt8MinMaxCalibrator
