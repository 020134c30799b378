"""Make a configuration of rows: its speed and its power, or why it cannot be relied on."""

from __future__ import annotations

import math
import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from enum import IntEnum, StrEnum

from agents.worker.contract import Fault, Status
from agents.worker.settings import Budget
from results.procure.load import Claim, is_slice
from results.procure.paced import PacedRun, copies_ms, handover_ms, tail_ms
from results.procure.server import Speed, Steps
from results.rows import is_shared
from results.schema import Row
from results.settings import PLAIN_TIMING, budget_of, comparable, is_sustained, timing_of

STATE = ("power_mode", "clocks", "threads")
_OF_A_SEARCH = ("capacity_limit_ms", "request_shapes")
SETUP = (
    *(*STATE, "concurrency", "backend", "runtime", "precision", "shapes", "batch", "builder"),
    *_OF_A_SEARCH,
)
# A failure of another kind, such as a host that was down, says nothing against older rows.
_LASTING_FAULTS = (Fault.MODEL, Fault.SHAPE, Fault.UNSUPPORTED, Fault.MEMORY)
_NO_RATE = 1e-30  # It stands for a capacity of 0, by which nothing can be divided.
_OUTDATED = "measured before the model's content changed"
# Earlier releases said `passed` beside these notes.
_UNCHECKED_NOTE = re.compile(r"the reference is the \S+ file itself|not comparable, [^;]*")


@dataclass(frozen=True)
class RowCriteria:
    """What a model's rows must have in common to be used."""

    model_hash: str | None
    cold_l2: bool
    allow_unchecked: bool
    earlier_hashes: frozenset[str] = frozenset()  # Of the files that `model_hash` has replaced.


class PowerSource(StrEnum):
    """Where a figure for watts comes from, the most trustworthy first."""

    PACED = "paced load"
    CAPACITY = "capacity load"
    FULL_LOAD = "full load"
    BURSTS = "short bursts"
    GIVEN = "given"
    LIMIT = "power limit"


class Warming(IntEnum):
    """How well a capacity search warmed its device, the least first."""

    UNSETTLED = 0
    HURRIED = 1  # The temperature was watched for only a part of the usual time.
    USUAL = 2
    SUSTAINED = 3


@dataclass(frozen=True)
class Power:
    """A unit's power. `joules` is the energy of one sample at full load, where it is known."""

    watts: float
    source: PowerSource
    joules: float | None = None


@dataclass(frozen=True)
class Contention:
    """What a whole module's rows show: how much its devices slow each other, and its power."""

    factors: tuple[tuple[str, float], ...]  # For each kind of device.
    power: Power | None


@dataclass(frozen=True)
class Configuration:
    """One way to run a model on a product, such as fp16 at batch 8, and what was measured of it."""

    rows: tuple[Row, ...]  # One row, or the rows of a whole Jetson module that ran at once.
    speed: Speed | None = None  # None if it cannot be used; `left_out` then says why.
    spread: tuple[float, float] | None = None  # Factors on its times, at its interval's ends.
    left_out: str | None = None
    only_unchecked: bool = False  # It is left out only because its accuracy is not proven.
    outdated: bool = False  # It is of an earlier version of the model.
    power: Power | None = None  # This and the next may come from its other runs.
    paced_runs: tuple[PacedRun, ...] = ()
    smaller: tuple[Row, ...] = ()  # Its engine's smaller batches, which serve partial ones.
    throttling: float = 1  # The factor by which its times were raised, as the device throttles.
    claim: Claim | None = None  # Its speed is this, and was not measured.
    capacities: tuple[Configuration, ...] = ()  # The clean capacity rows of its family.
    correction: float = 1  # The factor by which its times were raised, to agree with those.
    cores: tuple[str, ...] = ()  # The DLA cores that it can run on.
    contention: Contention | None = None
    split: int = 1  # The DLA cores that share its requests. Each has an engine of its own.

    @property
    def row(self) -> Row:
        return self.rows[0]

    @property
    def capacity_limit_ms(self) -> float | None:
        """The limit of a capacity row. Its speed is then the rate that it held."""
        return self.row["capacity_limit_ms"]

    @property
    def is_unsettled(self) -> bool:
        """Whether its capacity was taken while the device's power or temperature still moved."""
        return self.row["capacity_settled"] is False

    @property
    def warming(self) -> Warming:
        if self.is_unsettled:
            return Warming.UNSETTLED
        if is_sustained(self.row):
            return Warming.SUSTAINED
        hurried = budget_of(self.row).window_of_load_s < Budget().window_of_load_s
        return Warming.HURRIED if hurried else Warming.USUAL

    @property
    def serves_nothing(self) -> bool:
        return self.row["capacity_per_s"] == 0

    @property
    def family(self) -> Hashable:
        """A key that is equal for all that one capacity search chooses among."""
        free = ("shapes", "batch", "streams", "idle_s", "cold_l2")
        return setup_of(self.row, but=(*free, *_OF_A_SEARCH))

    @property
    def has_p99(self) -> bool:
        return all(row["p99_ms"] or row["capacity_per_s"] is not None for row in self.rows)

    @property
    def is_shared(self) -> bool:
        return any(map(is_shared, self.rows))

    @property
    def is_sustained(self) -> bool:
        if self.capacity_limit_ms:  # Without sensors, only a long search is known to be hot.
            least = Warming.USUAL if self.row["capacity_settled"] else Warming.SUSTAINED
            return self.warming >= least
        return is_sustained(self.row)

    @property
    def was_lost(self) -> bool:
        """Whether it has no time for a reason that may pass, such as a deadline."""
        unmeasured = [row for row in self.rows if not has_result(row)]
        return (
            bool(unmeasured)
            and not self.claim
            and all(
                row["status"] in (Status.FAILED, Status.PENDING) or row["fault"]
                for row in unmeasured
            )
            and not self.has_failed
        )

    @property
    def has_failed(self) -> bool:
        """Whether its outputs were wrong, or it failed in a way that would happen again."""
        return not self.outdated and any(
            row["status"] == Status.INACCURATE
            or (row["fault"] in _LASTING_FAULTS and not is_shared(row))
            for row in self.rows
        )

    @property
    def setup(self) -> Hashable:
        return setup_of(self.row)

    @property
    def past_speed(self) -> Speed | None:
        """Its speed with the earlier version of the model, if it is outdated and had one."""
        good = all(row["status"] == Status.OK and _has_rate(row) for row in self.rows)
        usable = self.outdated and good and not timing_of(self.row)["idle_s"]
        return speed_of(self.rows) if usable and not self.was_lost else None

    @property
    def has_copies(self) -> bool:
        """Whether its copies were measured. A CPU makes none."""
        return all(copies_ms(row) or row["kind"] == "cpu" for row in self.rows)

    @property
    def label(self) -> str:
        if self.claim:
            return f"not measured: {self.claim.rate:.10g} samples/s, by {self.claim.source}"
        row, limit = self.row, self.capacity_limit_ms
        streams = row["capacity_streams"] or timing_of(row)["streams"]
        parts = (
            row["precision"] or "unknown precision",
            f"{'batches up to' if limit else 'batch'} {row['batch']}"
            if row["batch"]
            else row["median_ms"] and "counted in inferences",
            streams > 1 and f"{streams} streams",
            timing_of(row)["cold_l2"] and "cold L2",
            self.is_sustained and not limit and "sustained",
            self._part_of_module,
            row["power_mode"],
            row["clocks"] and f"{row['clocks']} clocks",
            row["threads"] and f"{row['threads']} threads",
            " ".join(filter(None, (row["backend"], row["backend_version"]))),
            f"capacity within {limit:g} ms"
            if limit
            else row["profile"] not in (None, "auto") and f"profile {row['profile']}",
        )
        return ", ".join(str(part) for part in parts if part)

    @property
    def _part_of_module(self) -> str | None:
        row = self.row
        if row["concurrency"]:
            return row["concurrency"] if len(self.rows) > 1 else f"{_kind(row)} of a busy module"
        if self.split > 1:
            return f"{self.split} DLA cores, timed apart"
        return f"{_kind(row)} alone" if row["family"] == "jetson" else None


def has_result(row: Row) -> bool:
    return row["capacity_per_s"] is not None if row["capacity_limit_ms"] else bool(row["median_ms"])


def unproven(row: Row) -> str | None:
    """Say why the row's outputs are not known to be right, if they are not."""
    if row["calibration"] == "generated":
        return "calibrated on generated data"
    if row["accuracy"] == "passed":
        note = _UNCHECKED_NOTE.search(row["notes"] or "")
        return f"accuracy not proven: {note[0]}" if note else None
    return f"accuracy {row['accuracy'] or 'not checked'}"


def row_criteria(rows: Sequence[Row], unchecked: bool) -> RowCriteria:
    """Take the criteria from a model's rows: its latest content, and a warm L2 if any has one."""
    timed = [row for row in rows if row["median_ms"]]
    content = next(filter(None, (row["model_hash"] for row in reversed(timed))), None)
    own = [row for row in timed if not row["imported_from"] and row["model_hash"] == content]
    cold_l2 = bool(own) and all(timing_of(row)["cold_l2"] for row in own)
    hashes = [row["model_hash"] for row in rows]
    last = max((i for i, digest in enumerate(hashes) if digest == content), default=0)
    earlier = frozenset(filter(None, hashes[:last])) - {content}
    return RowCriteria(content, cold_l2, unchecked, earlier)


def _kind(row: Row) -> str:
    return (row["kind"] or "device").upper()


def setup_of(row: Row, but: Sequence[str] = ()) -> Hashable:
    """Return a key for the way in which a row ran, apart from some columns or timing settings."""
    timing, columns = timing_of(row), (column for column in SETUP if column not in but)
    kind = None if row["concurrency"] else row["kind"]
    if row["capacity_limit_ms"]:  # The search may choose others each night.
        row = row | {"shapes": None, "batch": None}
    setup = (comparable("builder", row[c]) if c == "builder" else row[c] for c in columns)
    return kind, *setup, *(timing[key] for key in PLAIN_TIMING if key not in but)


def assessed(rows: tuple[Row, ...], criteria: RowCriteria) -> Configuration:
    """Make a configuration of rows that ran at once, with its speed or why it is left out."""
    power, first = _measured_power(rows), rows[0]
    if first["model_hash"] in criteria.earlier_hashes:
        return Configuration(rows, left_out=_OUTDATED, outdated=True, power=power)
    for row in rows:
        if problem := _problem(row, criteria):
            return Configuration(rows, left_out=problem, power=power)
        if not criteria.allow_unchecked and (why := unproven(row)):
            problem = f"{why} (--allow-unchecked takes it)"
            return Configuration(rows, left_out=problem, only_unchecked=True, power=power)
    selected_rate = sum(map(_counted_per_s, rows))
    if first["concurrency"] and not math.isclose(first["module_samples_per_s"], selected_rate):
        problem = "only some of the module's rows are selected"
        return Configuration(rows, left_out=problem, power=power)
    spread = None
    if first["capacity_limit_ms"]:
        ends = first["capacity_high_per_s"], first["capacity_low_per_s"]
        if (rate := first["capacity_per_s"]) and None not in ends:
            spread = rate / max(ends[0], rate), rate / max(ends[1], _NO_RATE)
    elif all(row["median_low_ms"] and row["median_high_ms"] for row in rows):
        spread = (
            min(row["median_low_ms"] / row["median_ms"] for row in rows),
            max(row["median_high_ms"] / row["median_ms"] for row in rows),
        )
    return Configuration(rows, speed_of(rows), spread, power=power)


def speed_of(rows: Sequence[Row]) -> Speed:
    """Return the speed of one row, or of the rows of a whole module that ran at once."""
    batch, streams = rows[0]["batch"] or 1, timing_of(rows[0])["streams"]
    if rows[0]["capacity_limit_ms"]:
        return Speed(batch, rows[0]["capacity_per_s"] or _NO_RATE, rows[0]["capacity_p99_ms"] or 0)
    tail, steps = max(map(tail_ms, rows)), list(map(steps_of, rows))
    rate = sum(own.rate(batch, streams) for own in steps)
    lanes = len(rows) * streams
    return Speed(batch, rate, tail, lanes=lanes, steps=steps[0] if len(rows) == 1 else None)


def _measured_power(rows: Sequence[Row]) -> Power | None:
    """Return the best power reading of one row, or of the rows of a whole Jetson module.

    Each row of a module reads the whole board. A MIG slice reads its whole card while the other
    slices rest, which says nothing about either.
    """
    first = rows[0]
    rate = first["module_samples_per_s"] if first["concurrency"] else _counted_per_s(first)
    if is_slice(first) or any(map(is_shared, rows)):
        return None
    if (watts := first["capacity_power_w"]) and first["capacity_per_s"]:
        return Power(watts, PowerSource.CAPACITY, watts / first["capacity_per_s"])
    if not rate:
        return None
    for column, source in (
        ("load_power_w", PowerSource.FULL_LOAD),
        ("power_w", PowerSource.BURSTS),
    ):
        if watts := max(row[column] or 0 for row in rows):
            counted = column == "load_power_w" and first["energy_mj"] and not first["concurrency"]
            joules = first["energy_mj"] / 1000 / (first["batch"] or 1) if counted else watts / rate
            return Power(watts, source, joules)
    return None


def _counted_per_s(row: Row) -> float:
    """Return the row's samples a second or, if its batch is unknown, its inferences."""
    return row["samples_per_s" if row["batch"] else "queries_per_s"] or 0


def _has_rate(row: Row) -> bool:
    return has_result(row) and bool(row["capacity_limit_ms"] or _counted_per_s(row))


def steps_of(row: Row) -> Steps:
    busy_ms, streams = 1000 * (row["batch"] or 1) / _counted_per_s(row), timing_of(row)["streams"]
    if streams == 1 and not row["concurrency"]:
        # A queue drains at the mean, which slow iterations put above the median.
        busy_ms *= max(1, (row["mean_ms"] or 0) / row["median_ms"])
    compute_ms = busy_ms * streams + handover_ms(row)
    busy_ms += handover_ms(row) if streams == 1 else 0  # Other streams would fill the gap.
    return Steps(row["h2d_ms"] or 0, compute_ms, row["d2h_ms"] or 0, busy_ms)


def _problem(row: Row, criteria: RowCriteria) -> str | None:
    if row["status"] != Status.OK:
        return ": ".join(filter(None, (row["status"], row["reason"])))
    if row["model_hash"] not in (None, criteria.model_hash):
        return _OUTDATED
    if timing_of(row)["cold_l2"] != criteria.cold_l2:
        state = "warm" if criteria.cold_l2 else "cold"
        return f"timed with a {state} L2 cache, unlike the model's other rows"
    if timing_of(row)["idle_s"]:
        return "timed with pauses, so its rate is not one that it kept"
    if not _has_rate(row):
        return "its rate is unknown"
    if row["concurrency"] and not row["module_samples_per_s"]:
        return "the module's throughput was not summed"
    return None
