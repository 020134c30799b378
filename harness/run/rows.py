"""From what a job's steps reported to rows of the store."""

from __future__ import annotations

import json
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from agents.sequence import Build, Findings
from harness.run.accuracy import Standard, judge
from harness.run.explain import explain
from harness.run.figures import figures
from results.notes import join_notes, split_notes
from results.schema import Row
from results.shapes import format_spec
from results.store import Store

_FP16_ON_A_CPU = "a CPU computes most fp16 operators in fp32, so an overflow would go unseen"
_ENGINE_FACTS = (
    "build_s",
    "engine_bytes",
    "engine_cached",
    "dla_subgraphs",
    "dla_layers",
    "fallback_layers",
)
_ONE_MODULE = ("host", "runtime", "model", "precision", "profile", "shapes")
_ATTEMPT = ("run_id", "measurement_id", "attempt", "finished_at")


@dataclass(frozen=True)
class Basis:
    """What a job's findings are read against. The dictionaries are keyed by series."""

    computes: str
    graph_hash: str
    calibrated_on: str | None
    input_data: dict[str, str]
    standards: dict[str, Standard]


@dataclass(frozen=True)
class Ending:
    """A finished job: its planned rows, each with its attempt, and what was found."""

    planned: list[Row]
    basis: Basis | None
    found: Findings


def write_endings(store: Store, run_id: str, endings: Sequence[Ending]) -> list[list[Row]]:
    """Return each job's rows. A team has to come in one call."""
    jobs, samples, layers = list[list[Row]](), list[Row](), list[Row]()
    for ending in endings:
        found, first, log = ending.found, ending.planned[0], None
        if found.log:
            name = f"{first['measurement_id']}-{first['attempt']}"
            log = store.write_log(run_id, name, "".join(found.log))
        jobs.append([_row(planned, ending) | {"log": log} for planned in ending.planned])
        for row in jobs[-1]:
            series, key = row["series_id"], {column: row[column] for column in _ATTEMPT}
            passes = found.passes[series] if series not in found.verdicts else []
            samples += [
                {**key, "pass_index": i, "samples_ms": p["samples_ms"]}
                for i, p in enumerate(passes)
            ]
            own = [_layer(each) for each in found.layers.get(series, ())]
            layers += [{**key, "position": i, **each} for i, each in enumerate(own)]
            row["layers_total_ms"] = sum(each.get("mean_ms", 0) for each in own) or None
    rows = [row for job in jobs for row in job]
    _sum_modules(rows)
    for table, content in (("samples", samples), ("layers", layers), ("measurements", rows)):
        store.append(table, run_id, content)
    return jobs


def _row(planned: Row, ending: Ending) -> Row:
    series, basis, found = planned["series_id"], ending.basis, ending.found
    first = found.builds[0] if found.builds else Build({})
    engine, checked = first.facts, first.checks.get(series, {})
    row: Row = planned | {key: engine.get(key) for key in _ENGINE_FACTS} | _as_bound(checked)
    row |= {"engine_hash": engine.get("engine"), "graph_hash": basis and basis.graph_hash}
    if built_with := engine.get("built_with"):
        row["built_with"] = json.dumps(built_with)
    if row["backend"] != "tensorrt":  # There is no engine file, so the graph stands for it.
        row["engine_hash"] = row["engine_hash"] and row["graph_hash"]
    notes = [*split_notes(planned["notes"]), *found.notes, engine.get("remark")]
    if verdict := found.verdicts.get(series):
        fault = verdict.fault and verdict.fault.value
        row |= {"status": verdict.status, "reason": verdict.reason, "fault": fault}
        return row | {"notes": join_notes(notes)}

    assert basis
    # Each build is another engine, and any one of them can be wrong.
    judgements = [judge(basis.standards[series], b.checks[series]["outputs"]) for b in found.builds]
    judgement = next((each for each in judgements if each.failure), judgements[0])
    row |= figures(row, found)
    row["conditions"], explanations = explain(row, found)
    types = checked.get("matrix_types") or engine.get("matrix_types", {})
    share, remark = _precision_share(basis.computes, row["kind"], types)
    notes += [*remark, *judgement.notes, *explanations]
    if basis.calibrated_on == "generated":
        notes.append("calibrated on generated data, so good for timing only")
    return row | {
        **judgement.columns,
        "status": "inaccurate" if judgement.failure else "ok",
        "reason": judgement.failure,
        "notes": join_notes(notes),
        "precision_share": share,
        "input_data": basis.input_data[series],
        "calibration": basis.calibrated_on,
    }


def _as_bound(checked: dict[str, Any]) -> Row:
    """What a prebuilt engine told of its shapes."""
    if "shapes" not in checked:
        return {}
    row = {"engine_profiles": checked["profiles"]}
    for end in ("min", "opt", "max"):
        row[f"{end}_shapes"] = (
            format_spec({n: r[end] for n, r in checked["ranges"].items()}) or None
        )
    if "batch" in checked:
        row |= {"shapes": format_spec(checked["shapes"]), "batch": checked["batch"]}
    return row


def _layer(layer: dict[str, Any]) -> Row:
    times = layer["samples_ms"]
    if not times:
        return layer
    summary = {"mean_ms": statistics.fmean(times), "median_ms": statistics.median(times)}
    return layer | summary | {"min_ms": min(times), "max_ms": max(times), "iterations": len(times)}


def _sum_modules(rows: list[Row]) -> None:
    modules: dict[tuple[Any, ...], list[Row]] = {}
    for row in rows:
        if row["concurrency"] and row.get("median_ms"):
            modules.setdefault(tuple(row[key] for key in _ONE_MODULE), []).append(row)
    for members in modules.values():
        wrong = ", ".join(row["device"] for row in members if row["status"] != "ok")
        for row in members:
            if wrong:
                note = f"the module's throughput is not summed, as {wrong} is inaccurate"
                row["notes"] = join_notes([*split_notes(row["notes"]), note])
            else:
                row["module_samples_per_s"] = sum(each["samples_per_s"] for each in members)


def _precision_share(
    asked: str, kind: str, counts: dict[str, int]
) -> tuple[float | None, list[str]]:
    """The share of the convolution and matrix layers that ran at the asked precision."""
    if not counts or "unknown" in counts or asked in ("4-bit", "unknown"):
        if asked in ("int8", "fp8") and kind != "cpu":
            return None, [f"the engine does not tell how much of it computes in {asked}"]
        return None, [_FP16_ON_A_CPU] * (kind == "cpu" and asked == "fp16")
    # Backends tell the type of a layer's tensors, and TF32's are fp32.
    matched = counts.get("fp32" if asked == "tf32" else asked, 0)
    total = sum(counts.values())
    others = ", ".join(f"{count} in {name}" for name, count in counts.items() if name != asked)
    if asked == "tf32" or matched == total:
        return (None if asked == "tf32" else 1.0), []
    if not matched:
        where = "this CPU" if kind == "cpu" else "this engine"
        unseen = ", so an overflow would go unseen" * (asked == "fp16")
        return 0.0, [f"{where} computes {asked} in {' and '.join(counts)}{unseen}"]
    return matched / total, [f"{matched} of {total} matrix layers ran in {asked} ({others})"]
