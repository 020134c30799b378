"""Write the `trtfleet run` command for a run that `procure` finds missing."""

from __future__ import annotations

import json
import shlex
from pathlib import PurePath
from typing import Any, get_args

from harness.campaign.fields import Precision
from harness.campaign.schema import BuilderSettings
from results.procure.missing import MissingRun, batch_dims
from results.schema import Row
from results.settings import PLAIN_TIMING, timing_of
from results.shapes import format_shape, format_spec, parse_spec
from results.steering import input_values

_FLAGS = {
    "precisions": "--precision",
    "backends": "--backend",
    "devices": "--devices",
    "batch_axis": "--batch-axis",
    "capacity": "--capacity",
}
_ENDS = ("min", "opt", "max")


def command(run: MissingRun, store: str) -> tuple[str, ...]:
    """Return the command's words, quoted for a shell. What flags cannot say goes in a campaign."""
    settings, first = model_entry(run), []
    if not (words := _as_flags(dict(settings))):
        words = ["procure-run.yaml"]
        first = ["printf", "%s", shlex.quote(json.dumps({"models": [settings]})), ">", *words, "&&"]
    return *first, *map(shlex.quote, ["trtfleet", "run", *words, "--store", store])


def model_entry(run: MissingRun) -> dict[str, Any]:
    """Return the run as an entry in a campaign's `models`."""
    row, timed = run.row, timing_of(run.row) | {"idle_s": 0}
    files, builder, dims = (json.loads(row[c] or "{}") for c in ("model_files", "builder", "dims"))
    runtime = row["runtime"] not in (None, "default") and not row["imported_from"]
    timing = {key: timed[key] for key in PLAIN_TIMING} | run.more.get("timing", {})
    defaults = BuilderSettings().model_dump(exclude={"timing_cache", "verbose"})
    settings = {
        "path": files.get("engine") or files.get("onnx") or f"{row['model']}.onnx",
        "name": row["model"],
        # An import may have a precision that no campaign has, such as int4.
        "precisions": row["precision"] in get_args(get_args(Precision)[0]) and row["precision"],
        "backends": row["backend"],
        "runtimes": runtime and row["runtime"],
        "devices": _devices(row),
        "profiles": not files.get("engine")
        and {name: ranges for case in run.cases for name, ranges in _profile(case).items()},
        "engines": len({case["profile"] for case in run.cases}) > 1 and "multi-profile",
        "shapes": not run.batches
        and [case["shapes"] for case in run.cases or [row] if case["shapes"]],
        "dims": run.batches and {n: size for n, size in dims.items() if n not in batch_dims(row)},
        "batch_sizes": list(run.batches),
        "batch_axis": row["batch_axis"],
        "inputs": {name: {"value": values} for name, values in input_values(row).items()},
        "plugins": files.get("plugins"),
        "builder": {
            k: builder[k] for k, plain in defaults.items() if builder.get(k, plain) != plain
        },
        "require": row["family"] == "jetson"
        and {key: row[key] for key in ("power_mode", "clocks") if row[key]},
        "whole_module": bool(row["concurrency"]),
        **run.more,
        "timing": {key: value for key, value in timing.items() if value != PLAIN_TIMING.get(key)},
    }
    return {key: value for key, value in settings.items() if value}


def _devices(row: Row) -> str:
    """Select the row's hardware. A capped card goes by its power mode too."""
    capped = row["power_limit_w"] and row["power_mode"]
    return f"device_model={row['device_model']}" + (f",power_mode={capped}" if capped else "")


def _profile(row: Row) -> dict[str, Any]:
    """Return the row's own optimization profile, since another would give another engine."""
    ends = {end: parse_spec(row[f"{end}_shapes"] or "") for end in _ENDS}
    ranges = {name: {e: format_shape(ends[e][name]) for e in _ENDS} for name in ends["opt"]}
    return {row["profile"] or "custom": ranges} if ranges else {}


def _as_flags(rest: dict[str, Any]) -> list[str] | None:
    """Move the settings from `rest` into flags, and return None if some have no flag."""
    words = [rest.pop("path")]
    if rest["name"] == PurePath(words[0]).stem:
        del rest["name"]
    for key, flag in _FLAGS.items():
        words += [flag, rest.pop(key)] if key in rest else []
    for ranges in rest.pop("profiles", {}).values():
        for end in _ENDS:
            words += [f"--{end}-shapes", format_spec({n: (r[end],) for n, r in ranges.items()})]
    for shapes in rest.pop("shapes", ()):
        words += ["--shapes", shapes]
    for name, size in rest.pop("dims", {}).items():
        words += ["--dim", f"{name}={size}"]
    for name, given in rest.pop("inputs", {}).items():
        words += ["--input", f"{name}={','.join(map(json.dumps, given['value']))}"]
    if "batch_sizes" in rest:
        words += ["--batch-sizes", ",".join(map(str, rest.pop("batch_sizes")))]
    if list(rest.get("timing", ())) == ["seconds"]:
        words += ["--seconds", str(rest.pop("timing")["seconds"])]
    if "paced" in rest and "seconds" not in rest["paced"]:
        paced = rest.pop("paced")
        words += ["--sources", str(paced["sources"]), "--fps", f"{paced['fps']:.15g}"]
        words += ["--arrivals", paced["arrivals"]]
    if rest.pop("energy", False):
        words.append("--energy")
    return None if rest else words
