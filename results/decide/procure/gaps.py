"""The runs that would measure what an offer had to do without."""

from __future__ import annotations

import json
import math
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

from results.decide.procure import queueing
from results.decide.procure.answer import Offer, serves
from results.decide.procure.configurations import Configuration, timing_of
from results.decide.procure.load import Load
from results.decide.procure.sizing import Pool
from results.schema import Row

# In each of at least three passes: a p99 needs 300 in all.
_ITERATIONS = 200
_HAS_DLA = re.compile(r"AGX Orin|Orin NX|Xavier")
_PRECISIONS = ("fp32", "tf32", "fp16", "bf16", "int8", "fp8", "best", "as-is")
_FLAGS = {"precisions": "--precision", "backends": "--backend", "devices": "--devices"}
_BUILDER = (
    *("workspace_mb", "optimization_level", "tiling_level", "sparsity", "gpu_fallback"),
    *("precision_flags", "layer_precisions", "memory_pools_mb", "input_formats", "output_formats"),
)


@dataclass(frozen=True)
class Gap:
    what: str
    command: str


def gaps(offer: Offer, load: Load, rows: Sequence[Row], store: str) -> list[Gap]:
    """`rows` supply a model's settings where the product has never run it."""
    found = []
    for demand, tried in zip(load.demands, offer.tried, strict=True):
        if tried:
            wanted = list(_of_model(offer, tried))
        else:
            seen = [row for row in rows if row["model"] == demand.model and row["median_ms"]]
            here = {c: offer.product.rows[0][c] for c in ("kind", "device_model", "power_mode")}
            new = dict.fromkeys(("backend", "concurrency", "clocks", "runtime"))
            wanted = [("on this device", _settings(row | here | new)) for row in seen[-1:]]
        found += [Gap(f"{demand.model} {what}", _command(each, store)) for what, each in wanted]
    return found


def _of_model(offer: Offer, tried: Sequence[Pool]) -> Iterator[tuple[str, dict[str, Any]]]:
    demand, usable = tried[0].demands[0], [pool for pool in tried if pool.services]
    if not usable:
        rows = [
            p.chosen[0].row for p in tried if all(r["status"] == "ok" for r in p.chosen[0].rows)
        ]
        yield from (("again, checked and without pauses", _settings(row)) for row in rows[-1:])
        return
    if not any(map(serves, usable)):
        quickest = min(usable, key=lambda pool: pool.services[0].tail_ms)
        batch, row = quickest.services[0].batch, quickest.chosen[0].row
        if demand.p99_ms and batch > 1 and _open_batch(row):
            yield "at smaller batches", _settings(row, sorted({1, max(1, batch // 4), batch // 2}))
        return
    for pool in offer.pools:
        for index, chosen in enumerate(pool.chosen):
            if pool.demands[index] is demand:
                yield from _of_choice(offer, pool, index, [p.chosen[0] for p in tried])
                if demand.p99_ms and not chosen.has_p99:
                    seconds = _ITERATIONS * max(row["median_ms"] for row in chosen.rows) / 1000
                    longer = _settings(chosen.row)
                    longer.setdefault("timing", {})["seconds"] = math.ceil(seconds)
                    yield "for long enough to have a p99", longer


def _of_choice(
    offer: Offer, pool: Pool, index: int, tried: Sequence[Configuration]
) -> Iterator[tuple[str, dict[str, Any]]]:
    """What might save a unit."""
    if pool.binding not in ("throughput", "p99"):
        return
    row, (part, service) = pool.chosen[index].row, pool.work(pool.count)[index]
    measured = {each.row["batch"] for each in tried if each.row["precision"] == row["precision"]}
    batches = [service.batch // 2] * (pool.binding == "p99" and service.batch > 1)
    if queueing.fill_ms(part, 2 * service.batch) + service.tail_ms < (part.p99_ms or math.inf):
        batches.append(2 * service.batch)
    batches = [batch for batch in batches if batch not in measured]
    if batches and _open_batch(row):
        named = " and ".join(map(str, batches))
        yield f"at batch {named}, which might need fewer units", _settings(row, batches)
    with_dla = _HAS_DLA.search(offer.product.name) or any(c.row["kind"] == "dla" for c in tried)
    if with_dla and row["backend"] == "tensorrt" and not any(c.row["concurrency"] for c in tried):
        yield "on the GPU and the DLA cores at once", _settings(row) | {"whole_module": True}


def _open_batch(row: Row) -> bool:
    return bool(_batch_dims(row))


def _batch_dims(row: Row) -> list[str]:
    dims = json.loads(row["dims"] or "{}")
    equal = [name for name, size in dims.items() if size == row["batch"]]
    return [name for name in equal if "batch" in name.lower()] or equal[:1]


def _settings(row: Row, batches: Sequence[int] = ()) -> dict[str, Any]:
    """A campaign's entry for the row's model, with the row's own shapes or at other batches."""
    files, builder = (json.loads(row[column] or "{}") for column in ("model_files", "builder"))
    dims = json.loads(row["dims"] or "{}")
    runtime = row["runtime"] not in (None, "default") and not row["imported_from"]
    timing = {"streams": timing_of(row).get("streams", 1)}
    settings = {
        "path": files.get("engine") or files.get("onnx") or f"{row['model']}.onnx",
        "name": row["model"],
        "precisions": row["precision"] in _PRECISIONS and row["precision"],
        "backends": row["backend"],
        "runtimes": runtime and row["runtime"],
        "devices": f"device_model={row['device_model']}",
        "shapes": not batches and row["shapes"],
        "dims": batches and {n: size for n, size in dims.items() if n not in _batch_dims(row)},
        "batch_sizes": list(batches),
        "plugins": files.get("plugins"),
        "builder": {key: builder[key] for key in _BUILDER if _is_set(builder.get(key))},
        "timing": timing if timing["streams"] > 1 else None,
        "require": {key: row[key] for key in ("power_mode", "clocks") if row[key]},
        "whole_module": bool(row["concurrency"]),
    }
    return {key: value for key, value in settings.items() if value}


def _is_set(value: Any) -> bool:
    """An optimization level of 0 is a setting."""
    return bool(value) or type(value) is int


def _command(settings: dict[str, Any], store: str) -> str:
    """With flags where they can say it all, and else with a campaign."""
    rest = dict(settings)
    words = [rest.pop("path")]
    if rest["name"] == PurePath(words[0]).stem:
        del rest["name"]
    for key, flag in (*_FLAGS.items(), ("shapes", "--shapes")):
        words += [flag, rest.pop(key)] if key in rest else []
    for name, size in rest.pop("dims", {}).items():
        words += ["--dim", f"{name}={size}"]
    if "batch_sizes" in rest:
        words += ["--batch-sizes", ",".join(map(str, rest.pop("batch_sizes")))]
    if list(rest.get("timing", ())) == ["seconds"]:
        words += ["--seconds", str(rest.pop("timing")["seconds"])]
    if not rest:
        return shlex.join(["trtfleet", "run", *words, "--store", store])
    campaign = shlex.join(["printf", "%s", json.dumps({"models": [settings]})])
    run = shlex.join(["trtfleet", "run", "procure-run.yaml", "--store", store])
    return f"{campaign} > procure-run.yaml && {run}"
