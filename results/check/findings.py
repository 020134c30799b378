"""The types in which a check states what it found."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum, StrEnum
from typing import Any

import numpy as np

from results.schema import Row
from results.statistics import is_rebuilt

# `run --check` measures each suspect this many more times, in up to so many rounds.
RECHECKS, ROUNDS = 3, 3
# A finding's record starts with these columns of its row.
CASE_COLUMNS = (
    *("run_id", "series_id", "model", "device", "device_model", "concurrency", "runtime"),
    *("backend", "backend_version", "precision", "profile", "shapes"),
)


class Verdict(StrEnum):
    """What a check concludes about one series. The gravest comes first."""

    REGRESSION = "regression"
    ABSENT = "absent"
    UNCLEAR = "unclear"
    FASTER = "faster"
    STEADY = "steady"
    ACCEPTED = "accepted"
    UNJUDGED = "unjudged"


class Aspect(StrEnum):
    """The property of a series that a finding is about."""

    LATENCY = "latency"
    CAPACITY = "capacity"
    P99 = "p99"
    COPIES = "copies"
    PACED = "paced load"
    MEMORY = "memory"
    ACCURACY = "accuracy"
    STATUS = "status"
    BACKEND = "backend"


@dataclass(frozen=True)
class Metric:
    """A column of numbers that the gate watches."""

    aspect: Aspect
    column: str
    threshold: float  # A rise counts if it exceeds this fraction of the baseline...
    least_rise: float = 0  # ...and this amount.
    prior_noise: float = 0.02  # The noise to assume until the history shows it.
    false_alarm_rate: float = 0.002  # Its part of the 5% of nights that may raise a false alarm.
    raised_by_sharing: bool = True  # Another program on the device can make it worse.
    follows_latency: bool = False  # It is not told beside a regression in latency.
    more_is_better: bool = False  # Then its reciprocal is judged.

    @property
    def is_speed(self) -> bool:
        """Whether rows are chiefly judged by it, with its interval and a build's luck."""
        return self.aspect in (Aspect.LATENCY, Aspect.CAPACITY)

    def cost(self, value: Any) -> Any:
        """Turn numbers into ones of which more is worse, or back."""
        return 1 / np.maximum(value, 1e-300) if self.more_is_better else value


class Onset(StrEnum):
    """How a change began: at once, or a little more each night."""

    STEP = "step"
    DRIFT = "drift"


class Reason(Enum):
    """Why a finding has its verdict, where its numbers do not tell.

    Each value is a template, filled from the finding's `detail` and the columns of its row.
    """

    LOST = ""  # The finding's `error` tells it all.
    DEVICE_GONE = "the device is not in this run. If that is meant, `check --accept` the run"
    NOT_PLANNED = "no longer planned, and last good in run {detail}"
    NOT_COMPARABLE = "its accuracy passed, and is now not comparable"
    FELL_BEHIND = "it kept up with its paced load, and no longer does"
    STOPPED_WORKING = "was ok, and is now {status}"
    BACKEND_CHANGED = "ran on {detail}, and now runs on {backend}"
    NO_CAPACITY = "its capacity was not measured"
    NO_RATE = "no load is served within {capacity_limit_ms:g} ms"
    HAD_NO_RATE = "before, no load was served within {capacity_limit_ms:g} ms"
    STILL_BUILDS = "it still builds"
    # These leave a series unjudged.
    NEVER_WORKED = "{status}, and not ok before"
    NO_HISTORY = "no earlier night to compare with"
    HISTORY_SHARED = "on the earlier nights, the device was shared"
    HISTORY_WITHOUT_MEDIAN = "on the earlier nights, there is no median"
    NO_MEDIAN = "no median to compare"
    NO_BASELINE = "no row to compare with matches '{detail}'"
    NOT_IN_BASELINE = "the baseline lacks this case"
    BASELINE_NOT_OK = "the baseline is {detail}"
    OLDER_LOG = "its log is older than those that were imported before it; give it as --baseline"
    NO_RATIO = "{detail}"
    # These qualify a verdict on a number.
    IMPORTED = "imported, so without an interval"
    NO_INTERVAL = "a side has no interval"
    SHARED_DEVICE = "another program used the device meanwhile, which may be the cause"
    SHARED_BASELINE = "another program used the baseline's device, which may hide a slowdown"
    OTHER_UNIT = "compared with another unit of this hardware, and units differ by a few percent"
    OTHER_LOAD = "the baseline was timed with other streams, pauses, caches or lengths of pass"
    OTHER_CAMPAIGN = "it did better in another campaign, with other files or settings"
    ONE_SLOW_CPU_NIGHT = (
        "a CPU can be slow for a night with no cause of yours; it counts if it lasts"
    )
    ONE_BUILD_OF_EACH_SIDE = "one build of each side; `run --check` builds both again"
    ONE_BUILD_OF_A_SIDE = "one build of a side; `--rebuilds` gives each several"


class Cause(Enum):
    """Something whose change may explain a slowdown: the column that records it, and its name."""

    THROTTLING = "conditions", "throttling"
    DRIVER = "driver_version", "the driver"
    JETPACK = "jetpack_version", "JetPack"
    BACKEND = "backend", "the backend"
    BACKEND_VERSION = "backend_version", "the backend's version"
    MODEL = "model_hash", "the model"
    PRECISION_ROUTE = "precision_route", "the precision's route"
    BUILDER_SETTINGS = "builder", "the builder settings"
    TIMING_SETTINGS = "timing", "the timing settings"
    DEVICE = "device", "the device"
    DEVICE_MODEL = "device_model", "the device's model"
    UNIT = "device_uuid", "the unit"
    MACHINE = "machine_id", "the machine"
    THREADS = "threads", "the thread count"
    POWER_MODE = "power_mode", "the power mode"
    POWER_LIMIT = "power_limit_w", "the power limit in W"
    CLOCKS = "clocks", "the clocks"
    GPU_CLOCK = "gpu_clock_mhz", "the GPU's clock in MHz"
    CUDA_GRAPH = "cuda_graph", "the use of a CUDA graph"
    BATCH_LIMIT = "batch", "the server's batch limit"
    ENGINE = "engine_hash", "the engine"
    TRTFLEET = "trtfleet_version", "trtfleet"
    LAYERS = "layers_total_ms", "the layers"

    def __init__(self, column: str, label: str) -> None:
        self.column, self.label = column, label


@dataclass(frozen=True)
class PossibleCause:
    """One thing that changed together with a series, described as in "the driver 550 to 580"."""

    cause: Cause
    description: str


@dataclass(frozen=True)
class Finding:
    """The verdict on one aspect of one measurement, with the evidence for it."""

    row: Row
    verdict: Verdict
    aspect: Aspect
    reason: Reason | None = None
    detail: str | None = None  # It fills the reason's template.
    error: str | None = None  # Why the measurement failed, as the store has it.
    metric: Metric | None = None  # What the numbers are of.
    value: float | None = None
    baseline: float | None = None
    noise: float | None = None  # A standard deviation, as a fraction of the value.
    nights: int | None = None  # The number of earlier runs behind the baseline.
    rechecks: int = 0
    onset: Onset | None = None
    since: str | None = None  # The run in which the change was first seen.
    last_good: str | None = None
    unseen: int = 0  # The nights between those two runs, which tell nothing of the series.
    stored_as: dict[str, str] = field(default_factory=dict)  # The series' id in those two runs.
    other_units: bool = False  # Other units of the same hardware are in the baseline.
    other_builds: bool = False  # The luck of a build is in the difference.
    before: Row | None = None  # The baseline's row, or that of the last good run.
    causes: tuple[PossibleCause, ...] | None = None  # None if they were not looked for.

    @property
    def ratio(self) -> float | None:
        return self.value / self.baseline if self.value is not None and self.baseline else None

    @property
    def rise(self) -> float | None:
        """The factor by which it got worse, whether more of the metric is better or not."""
        return (
            float(self.metric.cost(self.ratio)) if self.metric and self.ratio is not None else None
        )

    @property
    def is_speed(self) -> bool:
        return bool(self.metric and self.metric.is_speed)

    @property
    def key(self) -> tuple[str, Aspect, Metric | None]:
        return self.row["measurement_id"], self.aspect, self.metric

    @property
    def is_suspect(self) -> bool:
        return self.verdict in (Verdict.REGRESSION, Verdict.UNCLEAR)

    @property
    def lacks_history(self) -> bool:
        return self.reason in (Reason.NO_HISTORY, Reason.NEVER_WORKED)

    def reason_text(self, with_error: bool = True) -> str | None:
        own = self.reason.value.format(detail=self.detail, **self.row) if self.reason else None
        return ": ".join(filter(None, (own, self.error if with_error else None))) or None

    def causes_text(self) -> str | None:
        if self.causes is None:
            return None
        return "; ".join(cause.description for cause in self.causes) or "nothing that is recorded"

    def record(self) -> Row:
        """Return the flat record that `--format json` and `--format csv` print."""
        return {column: self.row[column] for column in CASE_COLUMNS} | {
            "verdict": self.verdict.value,
            "check": self.aspect.value,
            "column": self.metric.column if self.metric else None,
            "reason": self.reason_text(),
            "value": self.value,
            "baseline": self.baseline,
            "noise": self.noise,
            "nights": self.nights,
            "rechecks": self.rechecks,
            "onset": self.onset.value if self.onset else None,
            "since": self.since,
            "last_good": self.last_good,
            "changed": self.causes_text(),
            "unseen": self.unseen,
            "ratio": self.ratio,
        }


class CheckOutcome(StrEnum):
    """What a check concludes about the run as a whole."""

    REGRESSION = "regression"
    INCOMPLETE = "incomplete"  # A series was absent, or there was nothing to compare.
    # What is unclear is large, was measured again already, or the check is strict.
    UNCLEAR_STRICT = "unclear, which fails the check"
    UNCLEAR = "unclear"
    NO_REGRESSION = "no regression"

    @property
    def exit_status(self) -> int:
        if self is CheckOutcome.REGRESSION:
            return 3
        return 1 if self in (CheckOutcome.INCOMPLETE, CheckOutcome.UNCLEAR_STRICT) else 0


@dataclass(frozen=True)
class CheckResult:
    """Everything that a check found about one run."""

    run_id: str
    against: str  # "its history", or the baseline's selector.
    outcome: CheckOutcome
    findings: list[Finding]  # The gravest comes first.
    # If the latest run is an import, the user may have meant this one.
    last_measured_run: str | None

    @property
    def dropped(self) -> list[Row]:
        """The last good row of each series that the run no longer plans."""
        return [f.before for f in self.findings if f.reason is Reason.NOT_PLANNED and f.before]

    @property
    def records(self) -> list[Row]:
        """The findings as `--format json` prints them."""
        return [finding.record() for finding in self.findings]


@dataclass(frozen=True)
class Acceptance:
    """The result of making a run the baseline."""

    run_id: str
    series: int  # The number of series whose history now begins at the run.
    lost: list[Row]  # The run did not measure these, so they keep their old baseline.


def gravest_first(findings: Iterable[Finding]) -> list[Finding]:
    """Sort by verdict, and then by the size of the change."""
    rank = {verdict: position for position, verdict in enumerate(Verdict)}
    return sorted(findings, key=lambda f: (rank[f.verdict], -abs(math.log(f.ratio or 1e9))))


def covers_builds(*rows: Row) -> bool:
    """Return whether each row has several builds, so that its interval allows for a lucky one."""
    return all(is_rebuilt(row) for row in rows)
