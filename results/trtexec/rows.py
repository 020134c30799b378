"""From the parts of one run to its row."""

from __future__ import annotations

import json
import re
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath

from results.chips import names_no_model
from results.notes import join_notes
from results.schema import Row
from results.shapes import format_spec
from results.statistics import latency_columns, supports_percentile
from results.trtexec import settings
from results.trtexec.exports import Query
from results.trtexec.layers import dla_columns, layer_rows
from results.trtexec.log import Log
from results.trtexec.notes import notes_of
from results.trtexec.outcome import inference_error, outcome
from results.trtexec.pairing import Bundle, stem, timed_queries
from results.trtexec.text import digest

_JETSON = re.compile(r"(?i)orin|xavier|thor|tegra|jetson")


@dataclass(frozen=True)
class Imported:
    row: Row
    layers: list[Row]
    samples_ms: list[float]


def imported(bundle: Bundle, file: str, origin: str, given: Mapping[str, str]) -> Imported:
    """`given` holds the columns that the user set; `origin` stands for a device with no name."""
    log, layers = bundle.log, layer_rows(bundle)
    row: Row = {"imported_from": file, "backend": "tensorrt", **dla_columns(bundle, layers)}
    row |= _case(bundle)
    if log:
        row |= _of_log(log)
    else:
        timed = bundle.times or bundle.profile
        reason = None if timed else "built only: a layer-info export holds no times"
        row |= {"status": "ok" if timed else "skipped", "reason": reason}
    queries = timed_queries(bundle.times, log) if bundle.times else []
    samples = [query.compute_ms for query in queries]
    if log and not inference_error(log):
        row |= _latency(log, row["batch"])
    elif not log and samples and statistics.median(samples) > 0:
        row |= latency_columns([samples], row["batch"] or 1)
        row["samples_per_s"] = row["batch"] and row["samples_per_s"]
        if host := [query.host_ms for query in queries if query.host_ms]:
            row |= {
                "host_median_ms": statistics.median(host),
                "host_mean_ms": statistics.mean(host),
            }
    if row.get("median_ms"):
        row |= _overheads(log, queries)
    row["layers_total_ms"] = bundle.profile.total_ms if bundle.profile else None
    row["model"] = row.get("model") or stem(Path(file)) or f"unnamed-{origin[:6]}"

    stated = dict(row)
    row |= _believable(given, row.get("device_model"))
    row |= _device(row, log, origin)
    row["notes"] = join_notes(notes_of(bundle, row, stated, given))
    series = ("model", "device", "device_model", "power_mode", "precision", "shapes", "batch")
    vague = bundle.lead.digest if None in (row["shapes"], row.get("precision")) else ""
    row["series_id"] = digest([json.dumps([row.get(key) for key in series]), vague])
    return Imported(row, layers, samples)


def _believable(given: Mapping[str, str], device: str | None) -> dict[str, str]:
    """One import may hold logs of many devices. A name may narrow the log's, never replace it."""
    ours, theirs = (
        set(re.findall(r"[a-z0-9]+", (name or "").lower())) - {"nvidia", "tesla", "geforce"}
        for name in (given.get("device_model"), device)
    )
    # A Tegra's modules go by other names.
    tegra = "tegra" in theirs and bool(ours & {"nano", "tx1", "tx2"}) and "orin" not in ours
    if not (theirs <= ours or ours <= theirs or tegra):
        dropped = {"device_model", "power_mode"}
    else:
        dropped = {"power_mode"} if device and not _JETSON.search(device) else set()
    return {column: value for column, value in given.items() if column not in dropped}


def _case(bundle: Bundle) -> Row:
    log, info = bundle.log, bundle.info
    source = log if log and (log.inputs or not info) else info
    inputs, outputs = (source.inputs, source.outputs) if source else ({}, {})
    batch = settings.batch_of(inputs, outputs)
    if log and (implicit := settings.implicit_batch(log)):
        batch, inputs = implicit, {name: (implicit, *shape) for name, shape in log.inputs.items()}
    elif log and settings.query_weight(log) > 1 and all(len(s) != 4 for s in inputs.values()):
        # Unless a shape shows its batch, the log does not tell whether the engine heeded --batch.
        batch, inputs = None, {}
    return {"shapes": format_spec(inputs) or None, "batch": batch}


def _of_log(log: Log) -> Row:
    status, reason = outcome(log)
    timing, builder = settings.timing_of(log), settings.builder_of(log)
    model = log.engine or log.setting("Prototxt", "deploy") or log.setting("Model", "onnx", "uff")
    memory = log.number("Device Global Memory")
    built = log.find(r"^Engine built in (\d{1,9}(?:\.\d+)?) sec")
    size = log.find(r"^Created engine with size: (\d{1,9}(?:\.\d+)?) MiB")
    ranges = log.ranges.get(log.count("Optimization Profile Index", "useProfile") or 0, {})
    ranges = {name: ranges[name] for name in (*log.inputs, *ranges) if name in ranges}
    ends = {
        f"{end}_shapes": format_spec({name: each[index] for name, each in ranges.items()}) or None
        for index, end in enumerate(("min", "opt", "max"))
    }
    return {
        "status": status,
        "reason": reason,
        "command": log.command,
        "model": model and PureWindowsPath(model).stem.removesuffix(".onnx"),
        "device_model": log.fields.get("Selected Device") or None,
        "device_uuid": log.fields.get("Selected Device UUID") or None,
        "memory_gb": round(memory / 1024) if memory else None,
        "compute_capability": log.fields.get("Compute Capability") or None,
        "backend_version": log.version,
        "precision": settings.precision_of(log),
        "precision_route": "builder flags" if builder.get("flags") else None,
        **({} if log.engine else {**ends, "engine_profiles": len(log.ranges) or None}),
        "builder": json.dumps(builder) if builder else None,
        "timing": json.dumps(timing) if timing else None,
        "cuda_graph": timing.get("cuda_graph") if status == "ok" else None,
        "build_s": float(built[1]) if built else None,
        "engine_bytes": round(float(size[1]) * 2**20) if size else None,
    }


def _latency(log: Log, batch: int | None) -> Row:
    summary, iterations = log.summary, settings.iterations_of(log)
    figures = {name: summary.compute.get(name) or None for name in ("median", "mean", "min")}
    for rank in (90, 99):
        if iterations is None or supports_percentile(iterations, rank):
            figures[f"p{rank}"] = summary.compute.get(f"p{rank}") or None
    median = figures["median"]
    per_second = median and 1000 / median
    if settings.timing_of(log).get("streams", 1) > 1:  # Their inferences overlap.
        per_second = summary.throughput and summary.throughput / settings.query_weight(log)
    return {
        **{f"{name}_ms": value for name, value in figures.items()},
        "host_median_ms": summary.host.get("median") or None,
        "host_mean_ms": summary.host.get("mean") or None,
        "queries_per_s": summary.throughput,
        "samples_per_s": batch * per_second if batch and per_second else None,
        "passes": median and 1,
        "iterations": iterations,
    }


def _overheads(log: Log | None, queries: Sequence[Query]) -> Row:
    """With transfers off, trtexec prints 0. TensorRT 7 has the copies only in its export."""
    found = {}
    for column in ("h2d_ms", "d2h_ms", "enqueue_ms"):
        times = [ms for query in queries if (ms := getattr(query, column)) is not None]
        printed = log.summary.overheads.get(column) if log else None
        found[column] = printed or (statistics.median(times) if times else None) or None
    if log and settings.timing_of(log).get("data_transfers") is False:
        found |= {"h2d_ms": None, "d2h_ms": None}  # Whatever it printed was no copy.
    return found


def _device(row: Row, log: Log | None, origin: str) -> Row:
    name = (row.get("device_model") or "").lower()
    core = log.dla_core if log else None
    if row.get("dla_subgraphs") == 0 or (log and core is None and not row.get("dla_subgraphs")):
        told = log and (log.command or "DLACore" in log.fields or not names_no_model(name))
        kind = "gpu" if told else None
    else:
        kind = "dla" if core is not None or row.get("dla_subgraphs") else None
    index = core if kind == "dla" else log and log.count("Device", "device")
    # Rows share a device only if its model is known.
    host = f"imported-{origin[:6]}" if names_no_model(name) else "imported"
    jetson = kind == "dla" or _JETSON.search(name)
    return {
        "device": f"{host}/{kind}{index or 0}" if kind else host,
        "kind": kind,
        "family": "jetson" if jetson else None,
    }
