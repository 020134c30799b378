"""What a worker is asked, and what it answers. Both travel as JSON.

Files are named by the digest of the bundle (a folder) that holds them.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from enum import Enum
from pathlib import Path
from typing import Any, Dict, Tuple

Shape = Tuple[int, ...]
# For a shape-tensor input, the entry holds its values.
Shapes = Dict[str, Shape]

MODEL_FILE = "model.onnx"
ENGINE_FILE = "engine.plan"
TENSORS_FILE = "tensors.npz"
TIMING_CACHE_FILE = "timing.cache"
CALIBRATION_CACHE_FILE = "calibration.cache"
SCALES_FILE = "io-scales.json"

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
# Calibration lets TensorRT leave any layer wider. With fewer than these, it is no int8 engine.
LEAST_CALIBRATED_SHARE = 0.25


class Fault(str, Enum):
    """Whose fault a failure is, which decides whether it is tried again."""

    MODEL = "model"
    SHAPE = "shape"  # The model's too, but another profile might avoid it.
    UNSUPPORTED = "unsupported"
    MEMORY = "memory"
    CRASH = "crash"
    TIMEOUT = "timeout"
    DEVICE = "device"
    FILES = "files"
    DISK = "disk"
    LOST = "lost"


class StepError(Exception):
    def __init__(self, reason: str, fault: Fault = Fault.MODEL) -> None:
        super().__init__(reason, fault)
        self.reason, self.fault = reason, fault

    def __str__(self) -> str:
        return self.reason


class CaseSkipped(StepError):
    """The engine runs this case, but its latency would not be what the row says it is."""


@dataclass(frozen=True)
class Range:
    min: Shape
    opt: Shape
    max: Shape

    def holds(self, shape: Shape) -> bool:
        return len(shape) == len(self.min) and all(
            low <= size <= high for low, size, high in zip(self.min, shape, self.max)
        )


@dataclass(frozen=True)
class Profile:
    name: str
    ranges: dict[str, Range]

    def holds(self, shapes: Shapes) -> bool:
        return all(bounds.holds(shapes[name]) for name, bounds in self.ranges.items())


@dataclass(frozen=True)
class Target:
    """As much of a device as a worker needs."""

    kind: str
    model: str
    uuid: str | None = None
    power_mode: str | None = None
    clocks: str | None = None
    threads: int | None = None
    shares_module: bool = False  # A Jetson's devices share memory and power.


@dataclass(frozen=True)
class Builder:
    """Settings that shape an engine. Unless it is `weakly_typed`, the graph's types decide."""

    tf32: bool = False
    weakly_typed: bool = False
    precision_flags: tuple[str, ...] = ()
    fp32_nodes: tuple[str, ...] = ()
    unquantized_nodes: tuple[str, ...] = ()
    layer_precisions: dict[str, str] = field(default_factory=dict)
    precision_constraints: str = "obey"
    workspace_mb: int | None = None
    memory_pools_mb: dict[str, float] = field(default_factory=dict)
    optimization_level: int | None = None
    tiling_level: int | None = None
    sparsity: bool = False
    dla_core: int | None = None
    gpu_fallback: bool = False
    input_formats: tuple[str, ...] = ()
    output_formats: tuple[str, ...] = ()


@dataclass(frozen=True)
class Recipe:
    """Everything that an engine depends on, and nothing else: it is the engine's cache key."""

    backend: str
    backend_version: str
    model: str
    precision: str
    profiles: tuple[Profile, ...] = ()
    builder: Builder = field(default_factory=Builder)
    plugins: tuple[str, ...] = ()
    calibration: str | None = None
    timing_cache: str | None = None
    prebuilt: bool = False  # Then `model` holds the engine itself.
    build: str | None = None  # Tells apart several builds of what is otherwise one engine.


# An H100 swings one to four times a second, which can put a short pass this far off.
_SWINGS_S, _SWING_PCT = 1.0, 2


@dataclass(frozen=True)
class Budget:
    """How a shape is timed. `warmup_s`, `seconds` and `passes` adapt unless they are given."""

    warmup_s: float | None = None
    seconds: float | None = None
    min_iterations: int = 5
    max_iterations: int | None = None
    cuda_graph: bool = True
    streams: int = 1
    idle_s: float = 0
    passes: int | None = None
    cold_l2: bool = False
    transfers: bool = True
    telemetry: bool = True
    interval_pct: float = 1
    limit_s: float = 10
    energy_s: float = 4
    lead_in_s: float = 0.25
    window_s: float = 0.03
    max_warmup_s: float = 1
    min_seconds: float = 0.1
    max_seconds: float = 0.5
    wanted_iterations: int = 100  # Three passes of them support a 99th percentile.
    min_passes: int = 3
    max_repeats: int = 2

    @property
    def most_s(self) -> float:
        """The longest that a pass takes at one shape, slow inferences aside."""
        warmup = self.lead_in_s + self.max_warmup_s if self.warmup_s is None else self.warmup_s
        sampling = self.max_seconds if self.seconds is None else self.seconds
        again = self.at_the_power_cap()
        return (
            warmup
            + sampling
            + self.idle_s * (self.min_iterations + 3)
            + (again.most_s if again else 0)
        )

    @property
    def spans_the_swings(self) -> bool:
        """At its power cap, a GPU's clock swings. A pass shorter than that sees a part of it."""
        return (self.min_seconds if self.seconds is None else self.seconds) >= _SWINGS_S

    def at_the_power_cap(self) -> Budget | None:
        """How to sample again, right after a pass that reached the cap. None if the pass stands."""
        fixed = self.seconds is not None or self.max_iterations is not None
        if fixed or self.spans_the_swings or self.interval_pct > _SWING_PCT:
            return None
        return replace(self, warmup_s=self.window_s, seconds=_SWINGS_S)


@dataclass(frozen=True)
class Pace:
    """Requests of one sample each, as an application sends them."""

    sources: int
    fps: float
    arrivals: str = "staggered"
    seconds: float = 5
    seed: int = 0

    @property
    def duration_s(self) -> float:
        """Long enough to see whether a queue grows from frame to frame."""
        return max(self.seconds, 10 / self.fps)


@dataclass(frozen=True)
class Case:
    """One set of shapes to check and time. Cases of one `family` differ in their batch alone."""

    id: str
    shapes: Shapes
    inputs: str
    reference: str | None = None
    profile_index: int = 0
    batch: int = 1
    family: str = ""


@dataclass(frozen=True)
class Job:
    """A pass times `companions` at the same moments, each on its own device of one module."""

    target: Target
    recipe: Recipe
    cases: tuple[Case, ...] = ()
    budget: Budget = Budget()
    shape_inputs: tuple[str, ...] = ()
    data_sized_outputs: tuple[str, ...] = ()
    engine: str | None = None
    device: str = ""
    build_only: bool = False
    builds: int = 1
    layers: bool = False
    energy: bool = False
    pace: Pace | None = None
    verbose: bool = False
    raw_inputs: bool = False  # No ONNX file tells their types, so inputs are bytes, or absent.
    companions: tuple[Job, ...] = ()
    checking: bool = False  # The pass is the accuracy check too.
    matrix_nodes: int = 0  # The graph's convolutions and matrix products.


@dataclass(frozen=True)
class Workspace:
    """Where a step finds bundles, keeps compiled kernels, and writes what it makes."""

    bundles: Path
    kernels: Path
    output: Path

    def file(self, digest: str | None, name: str) -> Path:
        path = self.bundles / str(digest) / name
        if not path.is_file():
            raise StepError(f"{name} has gone from this host's cache", Fault.FILES)
        return path


@dataclass(frozen=True)
class Outcome:
    """`facts` are about the engine; the other dictionaries are keyed by case id."""

    facts: dict[str, Any] = field(default_factory=dict)
    cases: dict[str, dict[str, Any]] = field(default_factory=dict)
    case_errors: dict[str, str] = field(default_factory=dict)
    error: str | None = None
    fault: Fault | None = None
    log: str = ""
    case_skips: dict[str, str] = field(default_factory=dict)


def outcome_from_json(raw: dict[str, Any]) -> Outcome:
    return Outcome(**{**raw, "fault": raw["fault"] and Fault(raw["fault"])})


def job_from_json(raw: dict[str, Any]) -> Job:
    def tupled(fields: dict[str, Any]) -> dict[str, Any]:
        return {k: tuple(v) if isinstance(v, list) else v for k, v in fields.items()}

    recipe = tupled(raw["recipe"])
    recipe["builder"] = Builder(**tupled(recipe["builder"]))
    recipe["profiles"] = tuple(
        Profile(each["name"], {name: Range(**tupled(r)) for name, r in each["ranges"].items()})
        for each in recipe["profiles"]
    )
    job = tupled(raw)
    job["target"] = Target(**raw["target"])
    job["recipe"] = Recipe(**recipe)
    job["budget"] = Budget(**raw["budget"])
    job["pace"] = raw["pace"] and Pace(**raw["pace"])
    job["cases"] = tuple(Case(**{**c, "shapes": tupled(c["shapes"])}) for c in raw["cases"])
    job["companions"] = tuple(map(job_from_json, raw["companions"]))
    return Job(**job)
