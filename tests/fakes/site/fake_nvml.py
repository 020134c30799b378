"""FAKE_GPUS is a JSON list of {name, uuid, capability, gb, slices, lost}."""

import json
import os
from types import SimpleNamespace

NVML_ERROR_NOT_SUPPORTED, NVML_ERROR_NOT_FOUND = 3, 6
NVML_ERROR_DRIVER_NOT_LOADED, NVML_ERROR_LIBRARY_NOT_FOUND, NVML_ERROR_GPU_IS_LOST = 9, 12, 15


class NVMLError(Exception):
    def __init__(self, value):
        super().__init__(f"NVML error {value}")
        self.value = value


def gpus():
    return json.loads(os.environ["FAKE_GPUS"])


def nvmlInit():
    if not gpus():
        raise NVMLError(NVML_ERROR_DRIVER_NOT_LOADED)


def nvmlDeviceGetCount():
    return len(gpus())


def nvmlDeviceGetHandleByIndex(index):
    if gpus()[index].get("lost"):
        raise NVMLError(NVML_ERROR_GPU_IS_LOST)
    return gpus()[index]


def nvmlDeviceGetName(gpu):
    return gpu["name"]


def nvmlDeviceGetUUID(gpu):
    return gpu["uuid"]


def nvmlDeviceGetCudaComputeCapability(gpu):
    return gpu.get("capability", (9, 0))


def nvmlSystemGetDriverVersion():
    return "580.00"


def nvmlDeviceGetMemoryInfo(gpu):
    return SimpleNamespace(total=int(gpu.get("gb", 79.6) * 2**30))


def nvmlDeviceGetMigMode(gpu):
    if "slices" not in gpu:
        raise NVMLError(NVML_ERROR_NOT_SUPPORTED)
    return [1, 1]


def nvmlDeviceGetMaxMigDeviceCount(gpu):
    return 7


def nvmlDeviceGetMigDeviceHandleByIndex(gpu, slot):
    if slot >= len(gpu["slices"]):
        raise NVMLError(NVML_ERROR_NOT_FOUND)
    return gpu["slices"][slot]
