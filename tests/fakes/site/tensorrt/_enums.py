"""The enumerations, with the members that each version has."""

import enum

import numpy as np

from ._version import MAJOR, RELEASE

NetworkDefinitionCreationFlag = enum.IntEnum(
    "NetworkDefinitionCreationFlag",
    {
        8: {"EXPLICIT_BATCH": 0},
        9: {"EXPLICIT_BATCH": 0, "STRONGLY_TYPED": 2},
        10: {"EXPLICIT_BATCH": 0, "STRONGLY_TYPED": 1},
        11: {"STRONGLY_TYPED": 0},
    }[MAJOR],
)
_WEAK = ["FP16", "INT8", "OBEY_PRECISION_CONSTRAINTS", "PREFER_PRECISION_CONSTRAINTS"]
_WEAK += ["FP8"] * (RELEASE >= (8, 6)) + ["BF16"] * (MAJOR > 8)
BuilderFlag = enum.Enum(
    "BuilderFlag", ["TF32", "SPARSE_WEIGHTS", "GPU_FALLBACK", "DIRECT_IO", *_WEAK * (MAJOR < 11)]
)
_NUMPY = {
    "FLOAT": "f4",
    "HALF": "f2",
    "INT8": "i1",
    "UINT8": "u1",
    "INT32": "i4",
    "INT64": "i8",
    "BOOL": "?",
}
DataType = enum.Enum(
    "DataType",
    {name: np.dtype(code) for name, code in _NUMPY.items() if MAJOR > 8 or name != "INT64"},
)
float32, float16, int32 = DataType.FLOAT, DataType.HALF, DataType.INT32
DeviceType = enum.Enum("DeviceType", ["GPU", "DLA"])
OnnxParserFlag = enum.Enum(
    "OnnxParserFlag", ["NATIVE_INSTANCENORM", *["ADJUST_FOR_DLA"] * (MAJOR == 11)]
)
MemoryPoolType = enum.Enum(
    "MemoryPoolType", ["WORKSPACE", "DLA_MANAGED_SRAM", "DLA_LOCAL_DRAM", "DLA_GLOBAL_DRAM"]
)
TensorFormat = enum.IntEnum(
    "TensorFormat", {"LINEAR": 0, "HWC8": 2, "CHW16": 4, "CHW32": 5, "HWC": 8, "DLA_HWC4": 10}
)
LayerType = enum.Enum("LayerType", ["CONSTANT", "IDENTITY"])
ProfilingVerbosity = enum.Enum("ProfilingVerbosity", ["LAYER_NAMES_ONLY", "DETAILED"])
TensorIOMode = enum.Enum("TensorIOMode", ["INPUT", "OUTPUT"])
TensorLocation = enum.Enum("TensorLocation", ["DEVICE", "HOST"])
LayerInformationFormat = enum.Enum("LayerInformationFormat", ["JSON"])
