"""Turn what a job's steps reported into rows, and write them to the store."""

from __future__ import annotations

import json
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from agents.sequence import Build, Findings
from agents.worker.contract import CaseCheck, ProfiledLayer, Status
from harness.run.accuracy import judge_builds
from harness.run.explain import explain
from harness.run.figures import figures
from harness.run.job_run import RowContext
from inventory.backends import backend_of
from results.rows import join_notes, split_notes
from results.schema import Row
from results.shapes import format_spec
from results.store import Store

_FP16_ON_A_CPU = "a CPU computes most fp16 operators in fp32, so an overflow would go unseen"
# The facts of an engine that are columns too.
_ENGINE_COLUMNS = (
    "build_s",
    "engine_bytes",
    "engine_cached",
    "timing_cache",
    "dla_subgraphs",
    "dla_layers",
    "fallback_layers",
)
_ONE_MODULE = ("host", "runtime", "model", "precision", "profile", "shapes")
_ATTEMPT = ("run_id", "measurement_id", "attempt", "finished_at")


def write_rows(
    store: Store,
    run_id: str,
    finished: Sequence[tuple[RowContext, Findings]],
    placed: Mapping[str, Row] | None = None,
) -> list[list[Row]]:
    """Store the jobs' rows, samples, layers and logs, and return each job's rows.

    Jobs that were timed together have to come in one call. `placed` has columns that replace the
    planned ones, by measurement id.
    """
    jobs, samples, layers = list[list[Row]](), list[Row](), list[Row]()
    for context, found in finished:
        first, log = context.planned[0], None
        if found.log:
            name = f"{first['measurement_id']}-{first['attempt']}"
            log = store.write_log(run_id, name, "".join(found.log))
        jobs.append([_row(planned, context, found) | {"log": log} for planned in context.planned])
        for row in jobs[-1]:
            series = row["series_id"]
            row |= placed[row["measurement_id"]] if placed else {}
            key = {column: row[column] for column in _ATTEMPT}
            passes = found.passes[series] if series not in found.verdicts else []
            samples += [
                {**key, "pass_index": index, "samples_ms": timed["samples_ms"]}
                for index, timed in enumerate(passes)
            ]
            own = [_layer_row(layer) for layer in found.layers.get(series, ())]
            layers += [{**key, "position": index, **layer} for index, layer in enumerate(own)]
            row["layers_total_ms"] = sum(layer.get("mean_ms", 0) for layer in own) or None
    rows = [row for job in jobs for row in job]
    _sum_modules(rows)
    for table, content in (("samples", samples), ("layers", layers), ("measurements", rows)):
        store.append(table, run_id, content)
    return jobs


def _row(planned: Row, context: RowContext, found: Findings) -> Row:
    series = planned["series_id"]
    first = found.builds[0] if found.builds else Build({})
    choice = found.choice or {}  # A search built its engine, which was then found in the cache.
    engine, checked = first.facts | choice.get("facts", {}), first.checks.get(series, {})
    row: Row = planned | {key: engine.get(key) for key in _ENGINE_COLUMNS}
    row |= _unplanned_shapes(choice.get("case", checked))
    row |= {"engine_hash": engine.get("engine"), "graph_hash": context.graph_hash}
    if built_with := engine.get("built_with"):
        row["built_with"] = json.dumps(built_with)
    if row["engine_hash"] and not backend_of(row["backend"]).builds_engines:
        row["engine_hash"] = row["graph_hash"]  # With no engine file, the graph stands for it.
    notes = [*split_notes(planned["notes"]), *found.notes, engine.get("remark")]
    if kept := context.kept_nodes:
        row["kept_nodes"] = json.dumps(kept)
        nodes = "1 node was" if len(kept) == 1 else f"{len(kept)} nodes were"
        notes.append(f"{nodes} kept in higher precision for accuracy (see kept_nodes)")
    if verdict := found.verdicts.get(series):
        row |= {"status": verdict.status, "reason": verdict.reason, "fault": verdict.fault}
        return row | {"notes": join_notes(notes)}

    if series in found.references:
        notes.append("the reference is TensorRT's own fp32 engine, as the CPU cannot run the model")
    judgement = judge_builds(context.standards[series], found, series)
    row |= figures(row, found)
    row["conditions"], explanations = explain(row, found)
    types = checked.get("matrix_types") or engine.get("matrix_types", {})
    share, remark = _precision_share(context.computes, row["kind"], types)
    notes += [remark, *judgement.notes, *explanations]
    if judgement.failure and "case" in choice and row["batch"] > 1:
        notes.append(
            "the reference is of one request alone. A model that mixes the requests of a batch "
            "cannot serve them together, and needs --batch-sizes 1"
        )
    if context.calibrated_on == "generated":
        notes.append("calibrated on generated data, so good for timing only")
    return row | {
        **judgement.columns,
        "status": Status.INACCURATE if judgement.failure else Status.OK,
        "reason": judgement.failure,
        "notes": join_notes(notes),
        "precision_share": share,
        "input_data": context.input_data[series],
        "calibration": context.calibrated_on,
    }


def _unplanned_shapes(checked: CaseCheck) -> Row:
    """Return the columns that a prebuilt engine told or a capacity search chose."""
    if "shapes" not in checked:
        return {}
    row: Row = {"engine_profiles": checked["profiles"]}
    for end in ("min", "opt", "max"):
        shapes = {name: bounds[end] for name, bounds in checked["ranges"].items()}
        row[f"{end}_shapes"] = format_spec(shapes) or None
    if "batch" in checked:
        row |= {"shapes": format_spec(checked["shapes"]), "batch": checked["batch"]}
    return row


def _layer_row(layer: ProfiledLayer) -> Row:
    row: Row = dict(layer)
    if times := layer["samples_ms"]:
        row |= {"mean_ms": statistics.fmean(times), "median_ms": statistics.median(times)}
        row |= {"min_ms": min(times), "max_ms": max(times), "iterations": len(times)}
    return row


def _sum_modules(rows: list[Row]) -> None:
    """Add up the throughput of the devices that were timed together on a Jetson module."""
    modules: dict[tuple[Any, ...], list[Row]] = {}
    for row in rows:
        if row["concurrency"] and row.get("median_ms"):
            modules.setdefault(tuple(row[key] for key in _ONE_MODULE), []).append(row)
    for module in modules.values():
        wrong = ", ".join(row["device"] for row in module if row["status"] != Status.OK)
        for row in module:
            if wrong:
                note = f"the module's throughput is not summed, as {wrong} is inaccurate"
                row["notes"] = join_notes([*split_notes(row["notes"]), note])
            elif row["batch"]:
                row["module_samples_per_s"] = sum(other["samples_per_s"] for other in module)


def _precision_share(
    asked: str, kind: str, counts: dict[str, int]
) -> tuple[float | None, str | None]:
    """Return the share of the matrix layers that ran at the asked precision, and a note on it."""
    # Of a DLA's engine, the inspector lists only the layers that fell back.
    if not counts or "unknown" in counts or asked in ("4-bit", "unknown") or kind == "dla":
        if asked in ("int8", "fp8") and kind != "cpu":
            return None, f"the engine does not tell how much of it computes in {asked}"
        return None, _FP16_ON_A_CPU if kind == "cpu" and asked == "fp16" else None
    if asked == "tf32":  # Backends tell the type of a layer's tensors, and TF32's are fp32.
        return None, None
    matched, total = counts.get(asked, 0), sum(counts.values())
    if matched == total:
        return 1.0, None
    if not matched:
        where = "this CPU" if kind == "cpu" else "this engine"
        unseen = ", so an overflow would go unseen" if asked == "fp16" else ""
        return 0.0, f"{where} computes {asked} in {' and '.join(counts)}{unseen}"
    others = ", ".join(f"{count} in {name}" for name, count in counts.items() if name != asked)
    return matched / total, f"{matched} of {total} matrix layers ran in {asked} ({others})"
