"""Make a campaign of the runs that `procure` finds missing."""

from __future__ import annotations

import logging
from collections.abc import Hashable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from harness.buying.commands import model_entry
from harness.campaign.campaign import Campaign
from harness.campaign.flags import load_campaign
from harness.planning.timed import AUTO
from inventory.selector import parse_selector
from results.errors import InputError, NothingToDo
from results.procure.missing import MissingRun
from results.rows import grouped
from results.schema import Row

log = logging.getLogger("trtfleet")

_NAME = "procure"
_OF_A_SERIES = ("name", "devices", "backends", "runtimes", "precisions", "inputs", "capacity")
_OF_AN_ENGINE = ("builder", "require", "whole_module")


def within_reach(runs: Sequence[MissingRun], devices: Sequence[Row]) -> list[MissingRun]:
    """Leave out, with a warning, the runs whose device or model file is not to be had."""
    possible, obstacles = [], {}
    for run in runs:
        entry = model_entry(run)
        if not any(map(parse_selector(entry["devices"]).matches, devices)):
            obstacles[f"no device here matches {entry['devices']} (--address names a fleet)"] = run
        elif not Path(entry["path"]).exists():
            obstacles[f"{entry['path']} is not there; run {entry['name']} from where it is"] = run
        else:
            possible.append(run)
    if not possible:
        raise NothingToDo(f"nothing can be measured: {'; '.join(obstacles)}")
    for obstacle in obstacles:
        log.warning("Not measured: %s", obstacle)
    return possible


def in_rounds(runs: Sequence[MissingRun]) -> list[list[MissingRun]]:
    """Join the runs that would time the same thing, and group them into campaigns.

    A campaign has one row for each series. So a series that is wanted with other builder or timing
    settings too needs a further campaign.
    """
    joined: list[MissingRun] = []
    for run in runs:
        for twin in [r for r in joined if _series(r) & _series(run) and _setup(r) == _setup(run)]:
            joined.remove(twin)
            run = _as_one(twin, run)
        joined.append(run)
    rounds: list[list[MissingRun]] = []
    for run in joined:
        free = (own for own in rounds if not any(_series(run) & _series(other) for other in own))
        if (own := next(free, None)) is None:
            rounds.append(own := [])
        own.append(run)
    return rounds


def _series(run: MissingRun) -> set[Hashable]:
    """Return a key for each series that the run would have a row of."""
    entry = model_entry(run)
    where = repr([entry.get(key) for key in _OF_A_SERIES])
    if "capacity" in entry:
        return {where}
    cases = [(case["profile"], case["batch"]) for case in run.cases]
    planned = cases or [(AUTO, batch) for batch in run.batches or [run.row["batch"]]]
    return {(where, AUTO if profile == "static" else profile, batch) for profile, batch in planned}


def _setup(run: MissingRun) -> object:
    entry = model_entry(run)
    return [entry.get(key) for key in _OF_AN_ENGINE], entry.get("timing", {}) | {"seconds": 0}


def _as_one(*runs: MissingRun) -> MissingRun:
    """Do all that the runs ask for. An engine for more batch sizes replaces the earlier ones."""
    more = {key: value for run in runs for key, value in run.more.items()}
    timings = [run.more.get("timing", {}) for run in runs]
    timings.sort(key=lambda timing: timing.get("seconds", 0))
    more["timing"] = {key: value for timing in timings for key, value in timing.items()}
    cases = list({case["measurement_id"]: case for run in runs for case in run.cases}.values())
    if not (wider := [run for run in runs if run.batches]):
        return replace(runs[0], more=more, cases=cases)
    batches = {*(case["batch"] for case in cases), *(n for run in wider for n in run.batches)}
    return replace(wider[0], more=more, batches=sorted(batches))


def campaign_of(
    runs: Sequence[MissingRun], samples: Sequence[str], passes: str | None = None
) -> Campaign:
    """Return the campaign. `samples` holds the `[MODEL=]PATH` entries of `--samples`.

    A model has an entry for each of its runs. A campaign file may name it only once, so each entry
    is validated alone.
    """
    parts, split = [], [entry.partition("=") for entry in samples]
    unnamed = [entry for entry in samples if "=" not in entry]
    for entry, run in _entries(runs):
        row = run.row
        paths = [path for name, _, path in split if name == row["model"] and path] or unnamed
        if "samples" in (row["input_data"], row["calibration"]) and not paths:
            # A row on generated inputs would take the place of the one that has proof.
            raise InputError(
                f"{row['model']} was measured on samples. Give them again, as in "
                f"--samples {row['model']}=FOLDER"
            )
        parts.append(
            load_campaign(
                {"name": _NAME, "models": [entry]}, {"--samples": paths, "--passes": passes}
            )
        )
    return replace(parts[0], models=tuple(model for part in parts for model in part.models))


def _entries(runs: Sequence[MissingRun]) -> list[tuple[dict[str, Any], MissingRun]]:
    """Join the runs that differ only in their shapes, so that they share an engine."""
    entries = [(model_entry(run), run) for run in runs]
    joined = []
    for alike in grouped(entries, lambda pair: repr(pair[0] | {"shapes": None})):
        shapes = [shape for entry, _ in alike for shape in entry.get("shapes", ())]
        entry, run = alike[0]
        joined.append((entry | {"shapes": list(dict.fromkeys(shapes))} if shapes else entry, run))
    return joined
