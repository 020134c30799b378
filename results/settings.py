"""How settings are stored, hashed and compared, so that adding a setting changes none of that.

Store format 1 recorded every setting that it knew, at its default too. Those are still recorded
so, which keeps old hashes valid. A later setting is recorded only if it is not at its default.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Mapping
from typing import Any, Literal

from agents.worker.settings import (
    Budget,
    BuilderOptions,
    defaults_of,
    value_if_absent,
    without_defaults,
)
from results.schema import Row

SettingsColumn = Literal["builder", "timing"]

# The timing settings that change what is measured, each with what its absence means.
PLAIN_TIMING = {"streams": 1, "idle_s": 0, "cuda_graph": True, "cold_l2": False}
_SUSTAINED_S = 60  # A pass of this length shows whether a device throttles.
_TOLERANCES = "min_cosine max_rel_error max_abs_error min_top1 min_agreement"
# The keys of each section in format 1, in the order of the stored columns. Never change them.
_FORMAT_1 = {
    "model": "name coverage engines route builder timing accuracy require whole_module build_only "
    "rebuilds energy paced layers seed profiles per_shape shapes dims batch_sizes max_samples "
    "inputs shape_inputs keep_fp32 keep_unquantized",
    "builder": "workspace_mb optimization_level tiling_level sparsity tf32 precision_flags "
    "layer_precisions precision_constraints gpu_fallback memory_pools_mb input_formats "
    "output_formats timing_cache verbose flags",
    "timing": "preset warmup_s seconds min_iterations max_iterations cuda_graph streams idle_s "
    "passes cold_l2 transfers telemetry interval_pct limit_s energy_s lead_in_s window_s "
    "max_warmup_s min_seconds max_seconds wanted_iterations min_passes max_repeats",
    "paced": "sources fps arrivals seconds",
    "require": "power_mode clocks",
    "accuracy": f"{_TOLERANCES} precisions outputs waive",
    "accuracy.precisions": _TOLERANCES,
    "accuracy.outputs": f"{_TOLERANCES} ignore",
    "profiles": "min opt max",
    "inputs": "range value file",
}


def as_recorded(
    section: str, values: Mapping[str, Any], defaults: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the part of a section's settings that is stored and hashed."""
    return without_defaults(section, values, defaults, _FORMAT_1.get(section, "").split())


def column_text(column: SettingsColumn, values: Mapping[str, Any]) -> str:
    """Return the JSON that a row's `builder` or `timing` column holds for these settings."""
    return json.dumps(as_recorded(column, values, _defaults(column)))


@functools.lru_cache(maxsize=4096)
def comparable(column: SettingsColumn, text: str | None) -> str | None:
    """Return a stored column as canonical JSON without defaults, to compare or group rows by.

    Equal settings give equal text, whichever version wrote them. Null, which means unknown, stays
    None. An imported row may lack a setting because its log did not show it: to compare such a row
    with another, use `differing_settings`.
    """
    if text is None:
        return None
    return json.dumps(without_defaults(column, _parsed(text), _defaults(column)), sort_keys=True)


def settings_of(row: Row, column: SettingsColumn) -> dict[str, Any]:
    """Return every setting in the column that is known of a row, at its default too."""
    stored = _parsed(row[column] or "{}")
    if not stored or row.get("imported_from"):
        return stored
    later = _defaults(column).keys() - _FORMAT_1[column].split() - stored.keys()
    return stored | {
        key: value_if_absent(column, key, _defaults(column)[key]) for key in sorted(later)
    }


def timing_of(row: Row) -> dict[str, Any]:
    """Return a row's timing settings. One that it does not name is taken to be plain."""
    return PLAIN_TIMING | settings_of(row, "timing")


def budget_of(row: Row) -> Budget:
    """Return the budget that a row was timed with, in the settings that this release knows."""
    timing = settings_of(row, "timing")
    return Budget(**{key: timing[key] for key in timing.keys() & defaults_of(Budget).keys()})


def is_sustained(row: Row) -> bool:
    """Tell whether the row's passes were long enough for the device to get hot."""
    timing = timing_of(row)
    return timing.get("preset") == "sustained" or (timing.get("seconds") or 0) >= _SUSTAINED_S


def differing_settings(row: Row, other: Row, column: SettingsColumn) -> list[str]:
    """Return the names of the settings that are known of both rows, and differ."""
    ours, theirs = (
        timing_of(side) if column == "timing" else settings_of(side, column)
        for side in (row, other)
    )
    return [key for key in ours if key in theirs and ours[key] != theirs[key]]


def _defaults(column: SettingsColumn) -> dict[str, Any]:
    if column == "builder":
        return defaults_of(BuilderOptions) | {"flags": []}
    return defaults_of(Budget) | {"preset": "default"}


def _parsed(text: str) -> dict[str, Any]:
    """Parse a column so that neither 1.0 against 1 nor the order of builder flags differs."""
    settings = json.loads(text, parse_float=lambda t: int(n) if (n := float(t)).is_integer() else n)
    for key in ("flags", "precision_flags"):
        if settings.get(key):
            settings[key] = sorted(settings[key])
    return dict(settings)
