"""Optimization profiles and the builder's configuration."""

import json
import os

from ._callbacks import refuse
from ._enums import (
    BuilderFlag,
    DeviceType,
)
from ._version import MAJOR, MINOR


class _Profile:
    def __init__(self):
        self.shapes, self.values = {}, {}

    def set_shape(self, input, min, opt, max):
        self.shapes[input] = min, opt, max

    def set_shape_input(self, input, min, opt, max):
        self.values[input] = min, opt, max


class _TimingCache:
    """It holds the kernel that was picked for each operator."""

    def __init__(self, content):
        self._foreign = content == b"of another device"
        self._picks = json.loads(content[7:] or "{}") if content.startswith(b"timings") else {}

    def combine(self, input_cache, ignore_mismatch):
        self._picks = {**input_cache._picks, **self._picks}
        return not input_cache._foreign

    def serialize(self):
        return b"timings" + json.dumps(self._picks, sort_keys=True).encode()

    def _pick(self, operators):
        """Time the operators that it lacks. FAKE_LUCK says which kernel then wins."""
        luck = os.environ.get("FAKE_LUCK", "usual")
        return {name: self._picks.setdefault(name, luck) for name in sorted(operators)}


class _Config:
    __slots__ = (
        "DLA_core",
        "_flags",
        "_logger",
        "_pools",
        "_profiles",
        "_timings",
        "default_device_type",
        "profiling_verbosity",
    )
    __slots__ += ("_calibration_profile", "int8_calibrator") if MAJOR < 11 else ()
    __slots__ += (
        ("builder_optimization_level", "max_aux_streams") if (MAJOR, MINOR) > (8, 5) else ()
    )

    def __init__(self, logger):
        self._logger = logger
        self._flags, self._profiles, self._pools = {BuilderFlag.TF32}, [], {}
        self._timings = None
        self.default_device_type, self.DLA_core = DeviceType.GPU, -1
        if "builder_optimization_level" in self.__slots__:
            self.builder_optimization_level, self.max_aux_streams = 3, -1

    def set_flag(self, flag):
        self._flags.add(flag)

    def clear_flag(self, flag):
        self._flags.discard(flag)

    def set_memory_pool_limit(self, pool, pool_size):
        assert not pool.name.startswith("DLA") or (
            pool_size >= 4096 and bin(pool_size).count("1") == 1
        )
        self._pools[pool.name] = pool_size

    def add_optimization_profile(self, profile):
        self._profiles.append(profile)
        return len(self._profiles) - 1

    def create_timing_cache(self, serialized_timing_cache):
        cache = _TimingCache(serialized_timing_cache)
        if serialized_timing_cache[:7] in (b"", b"timings") or cache._foreign:
            return cache
        return refuse(self._logger, "The timing cache will not be used!", cache)

    def set_timing_cache(self, cache, ignore_mismatch):
        if self._timings is not None:  # 8.6.0 gives no reason.
            return False
        if cache._foreign:
            return refuse(self._logger, "Timing cache header mismatch", False)
        self._timings = cache
        return True

    def get_timing_cache(self):
        return self._timings

    if MAJOR < 11:

        def set_calibration_profile(self, profile):
            profile.shapes = {name: (ends[1],) * 3 for name, ends in profile.shapes.items()}
            self._calibration_profile = profile
            return True
