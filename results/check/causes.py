"""Find what else changed when a series got worse: versions, settings, hardware and layers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from inventory.backends import backend_of
from results.check.findings import Aspect, Cause, Finding, Onset, PossibleCause
from results.compare.units import are_other_units, unit_of
from results.rows import is_throttled
from results.schema import Row
from results.settings import SettingsColumn, differing_settings
from results.store import Store
from results.work import is_capacity

_CLOCK_JITTER = 0.02
_LAYERS_NAMED = 3
# A layer is named if it gained more than this share of the engine's time.
_LEAST_LAYER_GAIN = 0.01

_LayerTimes = dict[str, float]


def add_causes(store: Store, findings: Sequence[Finding]) -> list[Finding]:
    """Fill in `before` and `causes` for each regression and each unclear finding."""
    suspects = {index: finding for index, finding in enumerate(findings) if finding.is_suspect}
    earlier = _rows_around_onsets(store, list(suspects.values()))
    pairs = {}
    for index, finding in suspects.items():
        stored = {run: earlier.get((run, series)) for run, series in finding.stored_as.items()}
        before = finding.before or stored.get(finding.last_good or "")
        # A step is explained by its first night. What drives a drift goes on changing.
        first_slow = stored.get(finding.since or "") if finding.onset is Onset.STEP else None
        if before:
            pairs[index] = before, first_slow or finding.row
    layers = _layer_times(store, [row for pair in pairs.values() for row in pair])
    explained = list(findings)
    for index, (before, after) in pairs.items():
        causes = row_changes(before, after)
        if findings[index].aspect is Aspect.LATENCY:
            causes += _layer_changes(layers.get(_attempt(before)), layers.get(_attempt(after)))
        explained[index] = replace(findings[index], before=before, causes=tuple(causes))
    return explained


def row_changes(before: Row, after: Row) -> list[PossibleCause]:
    """List what differs between two rows and may affect their speed."""
    described = ((cause, _describe(cause, before, after)) for cause in Cause)
    return [PossibleCause(cause, description) for cause, description in described if description]


def _describe(cause: Cause, before: Row, after: Row) -> str | None:
    """Say how one cause differs between two rows. An unknown value is no difference."""
    if cause is Cause.THROTTLING:
        return _describe_throttling(before, after)
    old, new = before[cause.column], after[cause.column]
    if old == new or old is None or new is None:
        return None
    backend = backend_of(after["backend"])
    match cause:
        case Cause.LAYERS:  # `_layer_changes` compares them one by one.
            return None
        case Cause.MACHINE if not are_other_units(before, after):
            return None
        case Cause.MODEL | Cause.UNIT | Cause.MACHINE:  # Their values are digests.
            return cause.label
        case Cause.ENGINE:
            return cause.label if backend.builds_engines else None
        case Cause.BUILDER_SETTINGS | Cause.TIMING_SETTINGS:
            column: SettingsColumn = "builder" if cause is Cause.BUILDER_SETTINGS else "timing"
            keys = differing_settings(before, after, column)
            return f"{cause.label} ({', '.join(keys)})" if keys else None
        case Cause.BACKEND_VERSION:
            same_backend = before["backend"] == after["backend"]
            return f"{backend.title or cause.label} {old} to {new}" if same_backend else None
        case Cause.DEVICE if unit_of(before) and unit_of(before) == unit_of(after):
            return None  # Only its name changed.
        case Cause.BATCH_LIMIT if not is_capacity(after):
            return None
        case Cause.POWER_LIMIT:
            return f"{cause.label} {old:g} to {new:g}"
        case Cause.GPU_CLOCK:
            moved = abs(new - old) > _CLOCK_JITTER * old
            return f"{cause.label} {old:.0f} to {new:.0f}" if moved else None
    return f"{cause.label} {old} to {new}"


def _describe_throttling(before: Row, after: Row) -> str | None:
    if is_throttled(before) == is_throttled(after):
        return None
    if is_throttled(before):
        return "throttling ended"
    reasons = (after["throttle_reasons"] or "").replace(",", ", ")
    return f"throttling began ({reasons})" if reasons else "throttling began"


def _rows_around_onsets(store: Store, findings: list[Finding]) -> dict[tuple[str | None, str], Row]:
    """Read each finding's last good row and its first slow one, keyed by run and series."""
    dated = [finding for finding in findings if finding.last_good]
    wanted = {key for finding in dated for key in finding.stored_as.items()}
    if not wanted:
        return {}
    # The ids are found in Arrow, so that a large fleet's other rows never become dictionaries.
    runs = {run for run, _ in wanted}
    keys = store.table(["run_id", "series_id", "measurement_id"], runs)
    joined = pc.binary_join_element_wise(keys["run_id"], keys["series_id"], " ")
    is_wanted = pc.is_in(joined, pa.array(f"{run} {series}" for run, series in wanted))
    ids = keys["measurement_id"].filter(is_wanted).to_pylist()
    columns = list(dated[0].row)  # The same as of the judged rows.
    rows = store.table(columns, runs, ids=ids).to_pylist()
    return {(row["run_id"], row["series_id"]): row for row in rows}


def _attempt(row: Row) -> tuple[str, int]:
    return row["measurement_id"], row["attempt"]


def _layer_times(store: Store, rows: list[Row]) -> dict[tuple[str, int], _LayerTimes]:
    """Read the mean time of each layer, for those of the rows that were profiled."""
    profiled = [row for row in rows if row["layers_total_ms"]]
    if not profiled:
        return {}
    folder = store.tables["layers"]
    table = folder.read({row["run_id"] for row in profiled}, [*folder.key, "name", "mean_ms"])
    ids = pa.array([row["measurement_id"] for row in profiled])
    times: dict[tuple[str, int], _LayerTimes] = {}
    for layer in table.filter(pc.is_in(table["measurement_id"], ids)).to_pylist():
        own = times.setdefault(_attempt(layer), {})
        own[layer["name"]] = own.get(layer["name"], 0) + (layer["mean_ms"] or 0)
    return times


def _layer_changes(before: _LayerTimes | None, after: _LayerTimes | None) -> list[PossibleCause]:
    """Name the layers that slowed most, matched by name, and count those that came or went."""
    if not (before and after):
        return []
    gains = {name: time - before.get(name, 0) for name, time in after.items()}
    least = sum(before.values()) * _LEAST_LAYER_GAIN
    slower = [name for name, gain in gains.items() if gain > least]
    parts = [
        f"{name}{'' if name in before else ' (new)'} +{gains[name]:.3g} ms"
        for name in sorted(slower, key=gains.__getitem__, reverse=True)[:_LAYERS_NAMED]
    ]
    new, gone = len(after.keys() - before.keys()), len(before.keys() - after.keys())
    if new or gone:
        parts.append(f"{new} new and {gone} gone")
    description = f"{Cause.LAYERS.label}: {', '.join(parts)}"
    return [PossibleCause(Cause.LAYERS, description)] if parts else []
