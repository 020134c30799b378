"""The classes that a program derives from, and how a failure reaches its logger."""

import enum

from ._version import MAJOR


class ILogger:
    Severity = enum.IntEnum(
        "Severity", ["INTERNAL_ERROR", "ERROR", "WARNING", "INFO", "VERBOSE"], start=0
    )


class IProfiler:
    pass


class IOutputAllocator:
    def __init__(self):
        self.initialized = True


if MAJOR < 11:

    class IInt8EntropyCalibrator2:
        _algorithm = "EntropyCalibration2"

    class IInt8MinMaxCalibrator:
        _algorithm = "MinMaxCalibration"


def refuse(logger, message, result=None):
    logger.log(ILogger.Severity.ERROR, message)
    return result
