"""The contract between an agent and a worker: the job that it sends, and the reports that return.

Both travel as JSON. A file is named by the digest of the bundle (a cache folder) that holds it.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from typing import Any, Dict, Tuple, TypedDict

from agents.worker.settings import Budget, Builder, Pace

Shape = Tuple[int, ...]
# For a shape-tensor input, the entry holds its values.
Shapes = Dict[str, Shape]

LONGEST_LIMIT_MS = 10_000  # The highest p99 limit that a capacity search takes.
MODEL_FILE = "model.onnx"
ENGINE_FILE = "engine.plan"
TENSORS_FILE = "tensors.npz"
TIMING_CACHE_FILE = "timing.cache"
CALIBRATION_CACHE_FILE = "calibration.cache"
SCALES_FILE = "io-scales.json"

# Calibration lets TensorRT leave any layer wider. With fewer than these, it is no int8 engine.
LEAST_CALIBRATED_SHARE = 0.25
# An engine rounds in more places than the run that measures rounding, so it may err this much more.
ROUNDING_SLACK = 5
# An A100's timer ticks every 1.024 µs, and ONNX Runtime's profiler counts whole microseconds.
COARSEST_TICK_MS = 0.0011
# How long a capacity search waits for power and temperature to settle.
LONGEST_WARMING_S = 900
# A sensor reads whole degrees, so a slow rise takes this long to show. A module's heat sink takes
# minutes to warm, and a card's under its fans about one.
RISE_S, _MODULE_RISE_S = 24, 120


class TextEnum(str, Enum):
    """An enum that prints as its value, as StrEnum does from Python 3.11."""

    def __str__(self) -> str:
        return self.value


class Status(TextEnum):
    """How a measurement ended. Before that it is `planned` in a plan, and `pending` in a run."""

    OK = "ok"
    INACCURATE = "inaccurate"
    SKIPPED = "skipped"
    FAILED = "failed"
    PLANNED = "planned"
    PENDING = "pending"


class Fault(TextEnum):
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


class StepName(TextEnum):
    """The steps of a job. Each runs in a new worker process."""

    BUILD = "build"
    REFERENCE = "reference"
    CHECK = "check"
    TIME = "time"
    ENERGY = "energy"
    PACED = "paced"
    SURVEY = "survey"
    CAPACITY = "capacity"
    LAYERS = "layers"


class Disturbance(TextEnum):
    """Why a pass is measured again."""

    SHARED = "shared"  # Another program used the device.
    THROTTLED = "throttled"
    STALLED = "stalled"  # A tenth of the inferences took far longer than the rest.


class TimingCache(TextEnum):
    """Which earlier timings of kernels a build started from."""

    NONE = "none"
    GIVEN = "given"  # The user's own file.
    NEW = "new"  # The host's lacked some or all of its layers.
    REUSED = "reused"  # The host's, which had every layer.


class StepError(Exception):
    """A step cannot go on, for a reason that the row will show."""

    def __init__(self, reason: str, fault: Fault = Fault.MODEL) -> None:
        super().__init__(reason, fault)
        self.reason, self.fault = reason, fault

    def __str__(self) -> str:
        return self.reason


class CaseSkipped(StepError):
    """The engine runs this case, but its latency would not be what the row says it is."""


@dataclass(frozen=True)
class Range:
    """The shapes that an optimization profile allows for one input."""

    min: Shape
    opt: Shape
    max: Shape

    def holds(self, shape: Shape) -> bool:
        return len(shape) == len(self.min) and all(
            low <= size <= high for low, size, high in zip(self.min, shape, self.max)
        )


@dataclass(frozen=True)
class Profile:
    """An optimization profile, with a range for each dynamic input."""

    name: str
    ranges: dict[str, Range]

    def holds(self, shapes: Shapes) -> bool:
        return all(bounds.holds(shapes[name]) for name, bounds in self.ranges.items())


@dataclass(frozen=True)
class Target:
    """The device that a job runs on, in as much detail as a worker needs."""

    kind: str
    model: str
    uuid: str | None = None
    power_mode: str | None = None
    clocks: str | None = None
    threads: int | None = None
    shares_module: bool = False  # A Jetson's devices share memory and power.
    driver: str | None = None


@dataclass(frozen=True)
class Recipe:
    """A recipe holds all that an engine depends on and no more, as it makes the cache key."""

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


@dataclass(frozen=True)
class Case:
    """A case is one set of input shapes to time. Those of one `family` differ only in batch."""

    id: str
    shapes: Shapes
    inputs: str
    reference: str | None = None
    profile_index: int = 0
    batch: int | None = 1
    family: str = ""
    rounding: str | None = None  # How far rounding alone moves each value of the reference.
    repeated: bool = False  # Its files are of one request, which is repeated to fill the shapes.


@dataclass(frozen=True)
class Capacity:
    """A search for the highest rate within a p99 limit. With no axes, the batch is as planned."""

    limit_ms: float
    most_batch: int
    batch_axes: dict[str, int]

    @property
    def limit_s(self) -> float:
        return self.limit_ms / 1000

    def window_s(self, budget: Budget) -> float:
        """Return how long one rate is offered. A queue needs several limits' time to show."""
        return max(budget.window_of_load_s, 10 * self.limit_s)

    def rise_s(self, budget: Budget, target: Target) -> float:
        """Return how long the temperature is watched for a rise. A hurried budget shortens it."""
        whole_s = _MODULE_RISE_S if target.shares_module else RISE_S
        return whole_s * min(1, budget.window_of_load_s)

    def longest_window_s(self, budget: Budget) -> float:
        """A low rate is offered for longer, to have enough requests for a p99."""
        return max(self.window_s(budget), 10 * min(1, budget.seconds or 2 * budget.max_seconds))

    def most_s(self, budget: Budget) -> float:
        return LONGEST_WARMING_S + 200 * self.longest_window_s(budget)


@dataclass(frozen=True)
class Job:
    """A job is one engine to build on one device, and the cases to check and time on it.

    `companions` are timed at the same moments, each on another device of the same Jetson module.
    """

    target: Target
    recipe: Recipe
    cases: tuple[Case, ...] = ()
    budget: Budget = field(default_factory=Budget)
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
    reordered_outputs: tuple[str, ...] = ()  # The data decides the order of their rows.
    # The fp32 engine whose outputs are the reference of the cases that have none.
    reference_recipe: Recipe | None = None
    kept_timings: str | None = None  # The bundle of the host's timing caches, for a build.
    # The samples that this pass owes to each case's 99th percentile.
    tail_samples: dict[str, int] = field(default_factory=dict)
    overlapped: bool = True  # Clear for plain launches, and where a benchmark tests shortcuts.
    capacity: Capacity | None = None


@dataclass(frozen=True)
class Step:
    """One request to a worker. `label` names it in the progress display and in the log."""

    name: StepName
    label: str
    job: Job


@dataclass(frozen=True)
class Workspace:
    """The folders in which a step finds bundles, keeps compiled kernels and writes its files."""

    bundles: Path
    kernels: Path
    output: Path

    def file(self, digest: str | None, name: str) -> Path:
        path = self.bundles / str(digest) / name
        if not path.is_file():
            raise StepError(f"{name} has gone from this host's cache", Fault.FILES)
        return path


class EngineFacts(TypedDict, total=False):
    """What the build and the check tell of an engine as a whole."""

    engine: str  # The digest of its bundle.
    engine_cached: bool
    timing_cache: TimingCache
    build_disturbed: Disturbance | None  # What may have spoilt the builder's timings.
    engine_bytes: int
    build_s: float
    built_with: dict[str, Any]  # The builder settings that were decided during the build.
    dla_subgraphs: int | None
    dla_layers: int | None
    fallback_layers: int
    matrix_types: dict[str, int]  # How many convolutions and matrix products run in each type.
    remark: str


class OutputErrors(TypedDict, total=False):
    """How far one output is from its reference. A metric that does not apply is left out."""

    shape: list[int]
    reference_shape: list[int]
    nonfinite: int
    agreement: float
    max_abs_error: float
    rel_error: float
    cosine: float
    top1_agreement: float
    part_error: float  # Of the worst slice at its own scale, or of the worst class of labels.
    part: str  # Which one that is.
    lost_lead: float  # How clear the top classes were that the engine did not put on top.
    clear_share: float  # Of the labels, those that no near tie decides.
    clear_agreement: float
    tied_class_error: float  # The worst class's error with the near ties counted.
    rows: int  # Of an output whose rows were matched with the reference's.
    unmatched_rows: int
    sorted_error: float  # The relative error of the rows' scores, in sorted order.


class CaseCheck(TypedDict, total=False):
    """What binding and running one case tell: its accuracy, and what only the engine knew."""

    outputs: dict[str, OutputErrors]
    matrix_types: dict[str, int]
    first_inference_ms: float  # From a backend that has to run the model to bind it.
    # From a prebuilt engine, whose shapes the plan cannot know.
    shapes: Shapes
    ranges: dict[str, dict[str, Shape]]
    profiles: int
    batch: int | None


class Pass(TypedDict, total=False):
    """What every kind of pass reports of one case.

    Declared here are the fields that code reads by name. A pass may also hold plain values under
    the names of the store's columns, such as a sensor's readings, which go straight to the row.
    """

    disturbed: Disturbance | None
    throttle_reasons: list[str] | None
    overcurrent_events: int | None
    other_processes: int | None
    other_cores: float | None
    power_w: float | None
    temperature_c: float | None
    telemetry_trouble: str | None
    no_graph_reason: str | None  # Why it ran without a CUDA graph.
    starved: bool  # The GPU may have waited for Python.
    trouble: str  # Why an energy, paced or capacity pass has no numbers.


class TimingPass(Pass, total=False):
    """The latencies of one case, run back to back."""

    samples_ms: list[float]
    median_ms: float
    cuda_graph: bool
    settled: bool  # The latencies were level when warm-up ended.
    drift_pct: float | None
    first_inference_ms: float | None
    load_s: float | None
    kept_per_s: float  # Inferences a second, on the host's clock.
    queries_per_s: float  # The same on the GPU's clock, if several streams or devices ran.
    copies_mean_ms: float
    copies_trouble: str
    tail_s: float  # How much longer it sampled for the 99th percentile's sake.
    spent_s: float  # What the pass cost, which counts against the time limit.


class EnergyPass(Pass, total=False):
    """The device's power, at rest and while it runs one case without a pause."""

    idle_power_w: float
    load_power_w: float
    queries_per_s: float


class PacedPass(Pass, total=False):
    """The latencies from arrival to result, of requests that arrive at an application's pace."""

    sources: int
    fps: float
    arrivals: str
    kept_up: bool
    samples_ms: list[float]  # Only if it kept up.
    samples_per_s: float
    mean_batch: float
    lacks_batches: list[int]  # Smaller batch sizes that failed, so that batches were padded.


class CapacityPass(Pass, total=False):
    """The highest rate that a server held, under the names of the store's columns."""

    capacity_batches: str
    spent_s: float  # With the surveys before it.


class Choice(TypedDict, total=False):
    """The engine and the batch sizes that a capacity search chose."""

    profile: list[int]  # The batches of its range: the least, the optimal and the most.
    batches: list[int]
    facts: EngineFacts
    case: CaseCheck  # The shapes of a full batch, where they are not the planned ones.
    served: CapacityPass


class ProfiledLayer(TypedDict, total=False):
    """One layer of an engine, with its time in each profiled inference."""

    name: str
    operator: str | None
    precision: str | None
    ran_on: str | None
    inspected: str | None  # The engine inspector's entry, as JSON.
    samples_ms: list[float] | None


@dataclass(frozen=True)
class Outcome:
    """How a step ended. The reports and the failures of single cases are keyed by case id."""

    facts: EngineFacts = field(default_factory=lambda: EngineFacts())
    checks: dict[str, CaseCheck] = field(default_factory=dict)
    passes: dict[str, TimingPass] = field(default_factory=dict)
    energy: dict[str, EnergyPass] = field(default_factory=dict)
    paced: dict[str, PacedPass] = field(default_factory=dict)
    capacity: dict[str, CapacityPass] = field(default_factory=dict)
    layers: dict[str, list[ProfiledLayer]] = field(default_factory=dict)
    references: dict[str, str] = field(default_factory=dict)  # The digests of their bundles.
    case_errors: dict[str, str] = field(default_factory=dict)
    case_skips: dict[str, str] = field(default_factory=dict)
    probed: dict[str, Any] = field(default_factory=dict)  # A host's devices, or its backends.
    error: str | None = None  # Why the whole step failed.
    fault: Fault | None = None
    log: str = ""


def outcome_from_json(raw: dict[str, Any]) -> Outcome:
    return Outcome(**{**raw, "fault": raw["fault"] and Fault(raw["fault"])})


def job_from_json(raw: dict[str, Any]) -> Job:
    """Undo `asdict`. Python 3.8 cannot evaluate our annotations, so they cannot drive this."""

    def tupled(fields: dict[str, Any]) -> dict[str, Any]:
        return {k: tuple(v) if isinstance(v, list) else v for k, v in fields.items()}

    def recipe_of(fields: dict[str, Any]) -> Recipe:
        recipe = tupled(fields)
        recipe["builder"] = Builder(**tupled(recipe["builder"]))
        recipe["profiles"] = tuple(
            Profile(profile["name"], {n: Range(**tupled(r)) for n, r in profile["ranges"].items()})
            for profile in recipe["profiles"]
        )
        return Recipe(**recipe)

    job = tupled(raw)
    job["target"] = Target(**raw["target"])
    job["recipe"] = recipe_of(raw["recipe"])
    job["reference_recipe"] = raw.get("reference_recipe") and recipe_of(raw["reference_recipe"])
    job["budget"] = Budget(**raw["budget"])
    job["pace"] = raw["pace"] and Pace(**raw["pace"])
    job["capacity"] = raw.get("capacity") and Capacity(**raw["capacity"])
    job["cases"] = tuple(Case(**{**c, "shapes": tupled(c["shapes"])}) for c in raw["cases"])
    job["companions"] = tuple(map(job_from_json, raw["companions"]))
    return Job(**job)
