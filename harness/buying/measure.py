"""Make one campaign of the runs that `procure` finds missing."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from harness.buying.commands import model_entry
from harness.campaign.campaign import Campaign
from harness.campaign.flags import load_campaign
from inventory.selector import parse_selector
from results.errors import InputError, NothingToDo
from results.procure.missing import MissingRun
from results.rows import grouped
from results.schema import Row

log = logging.getLogger("trtfleet")

_NAME = "procure"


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
