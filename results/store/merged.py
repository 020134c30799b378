"""Remember which runs the latest merges of exported folders brought, so that `check` judges them.

Runs are in the order of their starts. A folder that comes back late, or from a board whose clock
is behind, is therefore not the latest run.
"""

from __future__ import annotations

import json
from collections.abc import Collection

from results.store.store import Store

_MARK = ".merged"


def note_merged(store: Store, run_ids: Collection[str]) -> list[str]:
    """Note the runs, except those that a later one of them has measured again in full.

    Those of an earlier merge stay noted until there is a newer run.
    """
    ordered = [run["run_id"] for run in store.runs()]
    kept, later = list[str](), set[tuple[object, ...]]()
    for run_id in reversed([run_id for run_id in ordered if run_id in run_ids]):
        rows = store.table(["series_id", "device_uuid", "machine_id"], run_id).to_pylist()
        if work := {tuple(row.values()) for row in rows} - later:
            kept.append(run_id)
            later |= work
    noted = list(dict.fromkeys([*kept, *merged_behind(store)]))
    store.storage.write(_MARK, json.dumps({"latest": ordered[-1], "runs": noted}).encode())
    return [run_id for run_id in kept if run_id != ordered[-1]]


def merged_behind(store: Store) -> list[str]:
    """Return the noted runs that began before the latest, until there is a newer."""
    try:
        mark = json.loads(store.storage.read(_MARK))
    except FileNotFoundError:
        return []
    *earlier, latest = [run["run_id"] for run in store.runs()]
    return [run for run in mark["runs"] if run in earlier] if mark["latest"] == latest else []
