"""The store's tables. A number that is missing is null, never 0."""

from __future__ import annotations

from typing import Any

import pyarrow as pa

Row = dict[str, Any]

_TEXT, _NUMBER, _COUNT, _FLAG = pa.string(), pa.float64(), pa.int64(), pa.bool_()
_TIME = pa.timestamp("us", "UTC")

_PLANNED = {
    "run_id": _TEXT,
    "measurement_id": _TEXT,
    "series_id": _TEXT,
    "campaign": _TEXT,
    "started_at": _TIME,
    "trtfleet_version": _TEXT,
    "imported_from": _TEXT,
    "provenance": _TEXT,
    "model": _TEXT,
    "model_hash": _TEXT,
    "settings_hash": _TEXT,
    "device": _TEXT,
    "host": _TEXT,
    "kind": _TEXT,
    "family": _TEXT,
    "device_model": _TEXT,
    "device_uuid": _TEXT,
    "memory_gb": _NUMBER,
    "compute_capability": _TEXT,
    "driver_version": _TEXT,
    "jetpack_version": _TEXT,
    "power_mode": _TEXT,
    "clocks": _TEXT,
    "concurrency": _TEXT,
    "threads": _COUNT,
    "tags": _TEXT,
    "runtime": _TEXT,
    "backend": _TEXT,
    "backend_version": _TEXT,
    "precision": _TEXT,
    "precision_route": _TEXT,
    "profile": _TEXT,
    "min_shapes": _TEXT,
    "opt_shapes": _TEXT,
    "max_shapes": _TEXT,
    "engine_profiles": _COUNT,
    "shapes": _TEXT,
    "batch": _COUNT,
    "dims": _TEXT,
    "builder": _TEXT,
    "timing": _TEXT,
    "model_files": _TEXT,
    "command": _TEXT,
    "status": _TEXT,
    "reason": _TEXT,
    "notes": _TEXT,
}
_MEASURED = {
    "fault": _TEXT,
    "attempt": _COUNT,
    "finished_at": _TIME,
    "median_ms": _NUMBER,
    "median_low_ms": _NUMBER,
    "median_high_ms": _NUMBER,
    "mean_ms": _NUMBER,
    "min_ms": _NUMBER,
    "p90_ms": _NUMBER,
    "p99_ms": _NUMBER,
    "samples_per_s": _NUMBER,
    "module_samples_per_s": _NUMBER,
    "queries_per_s": _NUMBER,
    "host_median_ms": _NUMBER,
    "host_mean_ms": _NUMBER,
    "h2d_ms": _NUMBER,
    "d2h_ms": _NUMBER,
    "enqueue_ms": _NUMBER,
    "end_to_end_ms": _NUMBER,
    "first_inference_ms": _NUMBER,
    "load_s": _NUMBER,
    "layers_total_ms": _NUMBER,
    "passes": _COUNT,
    "iterations": _COUNT,
    "stopped_by": _TEXT,
    "repeated_passes": _COUNT,
    "builds": _COUNT,
    "build_spread_pct": _NUMBER,
    "pass_spread_pct": _NUMBER,
    "drift_pct": _NUMBER,
    "conditions": _TEXT,
    "cuda_graph": _FLAG,
    "build_s": _NUMBER,
    "engine_cached": _FLAG,
    "engine_bytes": _COUNT,
    "engine_hash": _TEXT,
    "graph_hash": _TEXT,
    "memory_mb": _NUMBER,
    "precision_share": _NUMBER,
    "dla_subgraphs": _COUNT,
    "dla_layers": _COUNT,
    "fallback_layers": _COUNT,
    "power_w": _NUMBER,
    "temperature_c": _NUMBER,
    "gpu_clock_mhz": _NUMBER,
    "memory_clock_mhz": _NUMBER,
    "gpu_memory_mb": _NUMBER,
    "throttle_reasons": _TEXT,
    "overcurrent_events": _COUNT,
    "other_processes": _COUNT,
    "energy_mj": _NUMBER,
    "net_energy_mj": _NUMBER,
    "load_power_w": _NUMBER,
    "idle_power_w": _NUMBER,
    "paced_sources": _COUNT,
    "paced_fps": _NUMBER,
    "paced_arrivals": _TEXT,
    "paced_kept_up": _FLAG,
    "paced_median_ms": _NUMBER,
    "paced_median_low_ms": _NUMBER,
    "paced_median_high_ms": _NUMBER,
    "paced_p99_ms": _NUMBER,
    "paced_samples_per_s": _NUMBER,
    "paced_mean_batch": _NUMBER,
    "paced_power_w": _NUMBER,
    "input_data": _TEXT,
    "calibration": _TEXT,
    "accuracy": _TEXT,
    "max_abs_error": _NUMBER,
    "rel_error": _NUMBER,
    "cosine": _NUMBER,
    "top1_agreement": _NUMBER,
    "nonfinite": _COUNT,
    "output_errors": _TEXT,
    "log": _TEXT,
}

PLANS = pa.schema(_PLANNED)
MEASUREMENTS = pa.schema({**_PLANNED, **_MEASURED})
_ATTEMPT = {"run_id": _TEXT, "measurement_id": _TEXT, "attempt": _COUNT, "finished_at": _TIME}
_SAMPLES_MS = pa.list_(pa.float32())
SAMPLES = pa.schema({**_ATTEMPT, "pass_index": _COUNT, "samples_ms": _SAMPLES_MS})
LAYERS = pa.schema(
    {
        **_ATTEMPT,
        "position": _COUNT,
        "name": _TEXT,
        "operator": _TEXT,
        "precision": _TEXT,
        "ran_on": _TEXT,
        "mean_ms": _NUMBER,
        "median_ms": _NUMBER,
        "min_ms": _NUMBER,
        "max_ms": _NUMBER,
        "iterations": _COUNT,
        "samples_ms": _SAMPLES_MS,
        "inspected": _TEXT,
    }
)
NODES = pa.schema(
    {
        "run_id": _TEXT,
        "model_hash": _TEXT,
        "position": _COUNT,
        "name": _TEXT,
        "operator": _TEXT,
        "inputs": pa.list_(_TEXT),
        "outputs": pa.list_(_TEXT),
    }
)
BASELINES = pa.schema({"run_id": _TEXT, "series_id": _TEXT, "accepted_at": _TIME})

# Each table's folder, its schema, and the columns that identify one of its rows.
TABLES: dict[str, tuple[pa.Schema, list[str]]] = {
    "plans": (PLANS, ["measurement_id"]),
    "nodes": (NODES, ["run_id", "model_hash", "position"]),
    "samples": (SAMPLES, ["measurement_id", "attempt", "finished_at", "pass_index"]),
    "layers": (LAYERS, ["measurement_id", "attempt", "finished_at", "position"]),
    "baselines": (BASELINES, ["run_id", "series_id", "accepted_at"]),
    "rechecks": (MEASUREMENTS, ["measurement_id", "attempt", "finished_at"]),
    "measurements": (MEASUREMENTS, ["measurement_id", "attempt", "finished_at"]),
}
