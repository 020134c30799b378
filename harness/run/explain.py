"""Name the conditions that a measured row was taken under, and write the notes that explain it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from enum import StrEnum

from agents.sequence import Findings
from agents.worker.contract import Disturbance, EnergyPass, PacedPass, Pass, TimingPass
from agents.worker.timing.stopping import StoppedBy
from agents.worker.timing.telemetry import POWER_CAP
from results.schema import Row
from results.settings import budget_of
from results.statistics import NARROWEST_PCT

# trtexec warns at the same share.
_ENQUEUE_SHARE = 0.8
# With a fixed number of passes no width was promised, so only this much is called noisy.
_NOISY_PCT = 10
_NOISY_CAPACITY = 1.3  # The high end of a capacity's interval, over the rate that was held.


class Condition(StrEnum):
    """Something that limited or disturbed a measurement: the words of `conditions`."""

    ENQUEUE_BOUND = "enqueue-bound"
    TRANSFER_BOUND = "transfer-bound"
    THROTTLED = "throttled"
    NOISY = "noisy"
    SHARED = "shared"


_Explained = Iterator[tuple[Condition, str]]


def explain(row: Row, found: Findings) -> tuple[str | None, list[str]]:
    """Return the row's `conditions` column, and its notes."""
    series = row["series_id"]
    passes = found.passes[series]
    energy, paced = found.energy.get(series, []), found.paced.get(series, [])
    served = [found.choice["served"]] if found.choice else []
    conditions = [
        *_bounds(row, passes, energy, served),
        *_throttling(row, [*energy, *paced, *served]),
        *_noise(row, passes),
        *_spells(row),
        *_sharing(row, [*passes, *paced, *served]),
    ]
    notes = [f"{condition}: {sentence}" for condition, sentence in conditions]
    names = ",".join(dict.fromkeys(condition for condition, _ in conditions))
    notes += [*_timing_gaps(row, passes), *_extra_gaps(row, energy, paced), *_capacity_gaps(row)]
    return names or None, notes


def _bounds(
    row: Row, passes: Sequence[Pass], energy: Sequence[Pass], served: Sequence[Pass]
) -> _Explained:
    spoiled = ((passes, "its latency and rate"), (energy, "its energy"), (served, "its capacity"))
    for reports, figures in spoiled:
        if any(report.get("starved") for report in reports):
            yield (
                Condition.ENQUEUE_BOUND,
                f"the GPU may have waited for Python, which spoils {figures}",
            )
    if row["enqueue_ms"] and row["enqueue_ms"] >= _ENQUEUE_SHARE * row["median_ms"]:
        cure = "a larger batch" if row["cuda_graph"] else "a CUDA graph or a larger batch"
        yield (
            Condition.ENQUEUE_BOUND,
            "the host takes about as long to launch an inference as the device to run it, so "
            f"{cure} would serve more",
        )
    if row["h2d_ms"] is not None and row["h2d_ms"] + row["d2h_ms"] > row["median_ms"]:
        side = "inputs" if row["h2d_ms"] > row["d2h_ms"] else "outputs"
        yield (
            Condition.TRANSFER_BOUND,
            f"the copies take longer than the inference, so smaller {side} would gain more than a "
            "faster device",
        )


def _throttling(row: Row, extra: Sequence[Pass]) -> _Explained:
    if row["overcurrent_events"]:
        yield Condition.THROTTLED, f"the board had {row['overcurrent_events']} over-current events"
    if reasons := row["throttle_reasons"]:
        yield Condition.THROTTLED, f"the GPU lowered its clocks ({reasons.replace(',', ', ')})"
        budget = budget_of(row)
        if POWER_CAP in reasons and not (budget.spans_a_clock_cycle or budget.at_the_power_cap()):
            yield (
                Condition.THROTTLED,
                "at the power cap, short passes can be 2% off whatever their interval says, so "
                "try the default preset, with no fixed --seconds",
            )
    elif any(
        report.get("throttle_reasons") or report.get("overcurrent_events") for report in extra
    ):
        yield Condition.THROTTLED, "the device lowered its clocks under the longer loads"


def _noise(row: Row, passes: Sequence[TimingPass]) -> _Explained:
    budget, width = budget_of(row), 100 * (row["median_high_ms"] / row["median_ms"] - 1)
    if row["stopped_by"] == StoppedBy.TIME_LIMIT:
        yield (
            Condition.NOISY,
            f"the time limit of {budget.limit_s:g} s came before the asked "
            f"±{budget.interval_pct:g}%, so quiet the host or raise timing.limit_s",
        )
    elif row["builds"] > 1 and width > max(budget.interval_pct, NARROWEST_PCT + 1e-9):
        yield (
            Condition.NOISY,
            f"{row['builds']} builds do not reach the asked ±{budget.interval_pct:g}%, so raise "
            "--rebuilds",
        )
    elif row["stopped_by"] != StoppedBy.INTERVAL and width > _NOISY_PCT:
        yield Condition.NOISY, "the passes disagree, so quiet the host or raise --passes"
    if any(timed.get("disturbed") == Disturbance.STALLED for timed in passes):
        yield (
            Condition.NOISY,
            "a tenth of the inferences stalled, as when an unseen program has the GPU too",
        )
    if 2 * sum(not timed.get("settled", True) for timed in passes) > len(passes):
        yield (
            Condition.NOISY,
            "the timings still moved when warm-up ended, so try --preset sustained",
        )


def _spells(row: Row) -> _Explained:
    if (held := row.get("capacity_per_s")) and row["capacity_high_per_s"] > _NOISY_CAPACITY * held:
        yield Condition.NOISY, "far higher rates passed at times, so a quiet host may serve more"


def _sharing(row: Row, passes: Sequence[Pass]) -> _Explained:
    if any(report.get("disturbed") == Disturbance.SHARED for report in passes):
        device = "CPU" if row["kind"] == "cpu" else "GPU"
        where = f"{device} or its host" if row.get("capacity_per_s") == 0 else device
        yield Condition.SHARED, f"another program was on the {where}, so it may be faster alone"


def _timing_gaps(row: Row, passes: Sequence[TimingPass]) -> Iterator[str]:
    """Say what the timing passes could not measure as they were asked to."""
    if budget_of(row).interval_pct < NARROWEST_PCT:
        yield f"no interval is narrower than ±{NARROWEST_PCT}%, since passes drift together"
    if reason := _first(timed.get("no_graph_reason") for timed in passes):
        yield f"timed without a CUDA graph, so launch overhead is included: {reason}"
    if trouble := _first(timed.get("telemetry_trouble") for timed in passes):
        yield f"telemetry: {trouble}"
    trouble = _first(timed.get("copies_trouble") for timed in passes)
    if trouble and row["h2d_ms"] is None:
        yield f"copies were not timed: {trouble}"


def _extra_gaps(
    row: Row, energy: Sequence[EnergyPass], paced: Sequence[PacedPass]
) -> Iterator[str]:
    """Say what the energy and paced passes could not measure as they were asked to."""
    if energy and "energy_mj" not in row:
        yield f"no energy: {energy[0].get('trouble', 'another program was on the device')}"
    if trouble := _first(report.get("trouble") for report in paced):
        yield f"not paced: {trouble}"
    reason = _first(report.get("no_graph_reason") for report in paced)
    if reason and row["cuda_graph"]:
        yield f"paced without a CUDA graph: {reason}"
    if lacking := sorted({batch for report in paced for batch in report.get("lacks_batches", ())}):
        yield f"paced without batches of {', '.join(map(str, lacking))}, so padded further"


def _capacity_gaps(row: Row) -> Iterator[str]:
    if row.get("capacity_per_s") == 0:
        yield f"even a light load missed a p99 of {row['capacity_limit_ms']:g} ms"
    elif row.get("capacity_settled") is False:
        yield "power or temperature still moved at the end, so the capacity may fall further"


def _first(reasons: Iterable[str | None]) -> str | None:
    return next(filter(None, reasons), None)
