"""The one definition of the builder and timing settings.

A field made by `setting` is a key of the campaign file too. The campaign's validation and JSON
Schema, the worker's JSON, the engine's cache key and the stored columns all derive from these
classes. A new builder option is one field of `_SharedBuilderOptions`, which
`backends/trt/configure.py` applies. Its default has to mean what happened before it existed.
"""

# ruff: noqa: RUF009  (`setting` returns a dataclass field.)
from __future__ import annotations

import json
import math
from collections.abc import Collection, Mapping
from dataclasses import MISSING, asdict, dataclass, field, fields, replace
from typing import Any, Literal

# trtexec's names for the types and layouts of inputs and outputs, and TensorRT's.
IO_TYPES = {
    "fp32": "FLOAT",
    "fp16": "HALF",
    "int8": "INT8",
    "uint8": "UINT8",
    "int32": "INT32",
    "int64": "INT64",
    "bool": "BOOL",
}
IO_LAYOUTS = {
    "chw": "LINEAR",
    "chw2": "CHW2",
    "chw4": "CHW4",
    "chw16": "CHW16",
    "chw32": "CHW32",
    "hwc": "HWC",
    "hwc8": "HWC8",
    "hwc16": "HWC16",
    "dhwc": "DHWC",
    "dhwc8": "DHWC8",
    "cdhw32": "CDHW32",
    "dla_linear": "DLA_LINEAR",
    "dla_hwc4": "DLA_HWC4",
}


LayerType = Literal["fp32", "fp16", "bf16", "int8", "int32"]
MemoryPool = Literal[
    "dla_sram", "dla_local_dram", "dla_global_dram", "tactic_dram", "tactic_shared"
]
MONTH_S = 30 * 86400


def setting(default: Any, description: str, noun: str = "value", **limits: float) -> Any:
    """Declare a field that a campaign may set.

    `limits` are pydantic's (`gt`, `ge`, `le`, `min_length`). An error about a word that is not
    among the field's choices calls it an "unknown `noun`".
    """
    metadata = {"description": description, "noun": noun, "limits": limits}
    if isinstance(default, dict):
        return field(default_factory=default.copy, metadata=metadata)
    return field(default=default, metadata=metadata)


@dataclass(frozen=True)
class _SharedBuilderOptions:
    """The builder options that reach the worker exactly as the campaign gives them."""

    workspace_mb: int | None = setting(None, "The limit on the builder's workspace, in MiB.", gt=0)
    memory_pools_mb: dict[MemoryPool, float] = setting(
        {}, "Limits on the other memory pools, in MiB.", noun="memory pool", gt=0
    )
    optimization_level: int | None = setting(
        None, "How hard the builder searches for fast kernels (TensorRT 8.6 or later).", ge=0, le=5
    )
    tiling_level: int | None = setting(
        None, "How hard the builder searches for a tiling that fits the L2 cache.", ge=0, le=3
    )
    max_aux_streams: int | None = setting(
        None, "The most auxiliary streams that an engine may use (TensorRT 8.6 or later).", ge=0
    )
    sparsity: bool = setting(False, "Use sparse kernels for weights that are sparse already.")
    layer_precisions: dict[str, LayerType] = setting(
        {},
        "With precision flags, the type of each layer whose name or `*` pattern is given; the "
        "longest match wins.",
        noun="layer precision",
    )
    precision_constraints: Literal["none", "prefer", "obey"] = setting(
        "obey", "How strictly the builder holds to the layers' types.", noun="kind of constraints"
    )
    gpu_fallback: bool = setting(False, "Let the GPU run the layers that a DLA cannot.")
    input_formats: tuple[str, ...] = setting(
        (), "`TYPE:LAYOUT` or `LAYOUT` as in trtexec, one for each input or one for all."
    )
    output_formats: tuple[str, ...] = setting(
        (), "`TYPE:LAYOUT` or `LAYOUT` as in trtexec, one for each output or one for all."
    )


@dataclass(frozen=True)
class BuilderOptions(_SharedBuilderOptions):
    """A campaign's `builder` section. The planner interprets the options that this class adds."""

    tf32: bool = setting(True, "False keeps TF32 off at every precision, and not only at `fp32`.")
    precision_flags: tuple[Literal["fp16", "bf16", "int8", "fp8"], ...] | None = setting(
        None,
        "On TensorRT 8 and 10, the builder flags to set in place of the precision's own; `[]` "
        "builds weakly typed with none.",
        noun="precision flag",
    )
    timing_cache: str | None = setting(None, "A timing cache that seeds the build.", min_length=1)
    verbose: bool = setting(False, "Put TensorRT's verbose log in the job's log.")


@dataclass(frozen=True)
class Builder(_SharedBuilderOptions):
    """How a worker builds one engine: the campaign's options, and what the planner decided."""

    tf32: bool = False
    weakly_typed: bool = False  # Otherwise the types in the graph decide the precision.
    precision_flags: tuple[str, ...] = ()  # Members of TensorRT's BuilderFlag.
    fp32_nodes: tuple[str, ...] = ()
    unquantized_nodes: tuple[str, ...] = ()
    dla_core: int | None = None

    @classmethod
    def of(cls, options: BuilderOptions, **decided: Any) -> Builder:
        """Return the shared ones of a campaign's options, joined with the planner's decisions."""
        shared: dict[str, Any] = {}
        for entry in fields(_SharedBuilderOptions):
            value = getattr(options, entry.name)
            shared[entry.name] = tuple(value) if isinstance(value, list) else value
        return cls(**shared, **decided)


# At its power cap, an H100's clock rises and falls one to four times a second. A pass that is
# shorter than such a cycle can be this many percent off.
_CLOCK_CYCLE_S, _CLOCK_CYCLE_PCT = 1.0, 2


@dataclass(frozen=True)
class Budget:
    """How one shape is timed. These defaults are the `default` preset."""

    warmup_s: float | None = setting(
        None, "A fixed warm-up time; by default it lasts until latency is level.", ge=0, le=MONTH_S
    )
    seconds: float | None = setting(
        None, "A fixed sampling time for each pass at a shape.", ge=0, le=MONTH_S
    )
    min_iterations: int = setting(5, "The fewest samples in a pass, however long they take.", gt=0)
    max_iterations: int | None = setting(None, "The most samples in a pass.", gt=0)
    cuda_graph: bool = setting(True, "Replay a CUDA graph; false times plain launches.")
    streams: int = setting(
        1, "Inferences under way at once, each with its own stream and context.", ge=1, le=64
    )
    idle_s: float = setting(0, "A pause before each inference.", ge=0, le=3600)
    passes: int | None = setting(
        None, "A fixed number of passes, each of which is a fresh process.", ge=2, le=1000
    )
    cold_l2: bool = setting(False, "Flush the GPU's L2 cache before each timed inference.")
    transfers: bool = setting(True, "Time the copies to and from the GPU too, on their own.")
    telemetry: bool = setting(True, "Read the device's sensors while timing.")
    interval_pct: float = setting(
        1, "Add passes until the 95% interval is within this percentage either way.", gt=0, le=100
    )
    limit_s: float = setting(
        10, "Add no further pass once a shape has taken this long.", ge=0, le=MONTH_S
    )
    energy_s: float = setting(4, "How long one measurement of energy lasts.", ge=1, le=3600)
    lead_in_s: float = 0.25  # The longest that a rested GPU runs before the warm-up.
    window_s: float = 0.03  # The first of the windows whose medians the warm-up compares.
    max_warmup_s: float = 1
    min_seconds: float = 0.1
    max_seconds: float = 0.5
    wanted_iterations: int = 100  # Three passes of them support a 99th percentile.
    min_passes: int = 3
    max_repeats: int = setting(
        2, "How many disturbed passes are measured again, for each shape.", ge=0, le=100
    )

    @property
    def most_s(self) -> float:
        """The longest that a pass takes at one shape, unless one inference is slow."""
        warmup = self.lead_in_s + self.max_warmup_s if self.warmup_s is None else self.warmup_s
        sampling = self.max_seconds if self.seconds is None else self.seconds
        pauses = self.idle_s * (self.min_iterations + 3)
        again = self.at_the_power_cap()
        return warmup + sampling + pauses + (again.most_s if again else 0)

    @property
    def window_of_load_s(self) -> float:
        """How long a capacity search offers one rate, at the least."""
        return min(2 * self.max_seconds, self.seconds or math.inf)

    @property
    def spans_a_clock_cycle(self) -> bool:
        """Whether a pass lasts for a whole cycle of the clock of a GPU at its power cap."""
        return (self.min_seconds if self.seconds is None else self.seconds) >= _CLOCK_CYCLE_S

    def at_the_power_cap(self) -> Budget | None:
        """Return how to sample again after a pass that hit the power cap, or None if it stands."""
        fixed = self.seconds is not None or self.max_iterations is not None
        if fixed or self.spans_a_clock_cycle or self.interval_pct > _CLOCK_CYCLE_PCT:
            return None
        return replace(self, warmup_s=self.window_s, seconds=_CLOCK_CYCLE_S)


# What each value of `timing.preset` changes in `Budget`.
PRESETS: dict[str, dict[str, Any]] = {
    "quick": {
        "interval_pct": 3,
        "limit_s": 3,
        "energy_s": 2,
        "window_s": 0.01,
        "max_warmup_s": 0.3,
        "min_seconds": 0.03,
        "max_seconds": 0.15,
        "wanted_iterations": 10,
    },
    "default": {},
    "thorough": {
        "interval_pct": 0.3,
        "limit_s": 90,
        "energy_s": 10,
        "window_s": 0.2,
        "max_warmup_s": 5,
        "min_seconds": 1,
        "max_seconds": 4,
        "min_passes": 5,
    },
    # Throttling is what it looks for, so no pass is thrown away for that.
    "sustained": {"seconds": 120, "limit_s": 0, "energy_s": 30, "max_repeats": 0},
}

ArrivalPattern = Literal["staggered", "synchronised", "poisson"]


@dataclass(frozen=True)
class Pace:
    """A load of requests of one sample each, which arrive as an application would send them."""

    sources: int = setting(MISSING, "How many sources send requests.", ge=1, le=100_000)
    fps: float = setting(MISSING, "Requests a second from each source.", ge=0.01, le=1e6)
    arrivals: ArrivalPattern = setting("staggered", "How the sources' requests fall in time.")
    seconds: float = setting(5, "How long each paced pass lasts.", gt=0, le=3600)
    seed: int = 0

    @property
    def duration_s(self) -> float:
        """The length of a pass: ten frames at least, to see whether a queue grows."""
        return max(self.seconds, 10 / self.fps)


# Stored data leaves out a setting that is at its default. So whoever changes a released default
# enters the first one here, as in "builder.workspace_mb": None. Otherwise work at the new default
# would pass for work at the old one.
FIRST_DEFAULTS: dict[str, Any] = {}


def value_if_absent(section: str, key: str, default: Any) -> Any:
    """Return the value that a setting has where stored data leaves it out, as JSON holds it."""
    return _as_json(FIRST_DEFAULTS.get(f"{section}.{key}", default))


def without_defaults(
    section: str, values: Mapping[str, Any], defaults: Mapping[str, Any], keep: Collection[str] = ()
) -> dict[str, Any]:
    """Return the settings that differ from their defaults, after those named in `keep`.

    Every hash, cache key and comparison of settings goes through this, so that a new setting
    changes none of them until someone sets it.
    """
    kept = {key: values[key] for key in keep if key in values}
    for key, value in values.items():
        if key not in defaults or _as_json(value) != value_if_absent(section, key, defaults[key]):
            kept[key] = value
    return kept


def defaults_of(kind: type[Any]) -> dict[str, Any]:
    """Return the default of each field of a dataclass that has one."""
    return {
        entry.name: entry.default if entry.default_factory is MISSING else entry.default_factory()
        for entry in fields(kind)
        if entry.default is not MISSING or entry.default_factory is not MISSING
    }


def _as_json(value: Any) -> Any:
    return json.loads(json.dumps(value, default=asdict))
