"""Remember which runs the latest merges brought, so that `check` judges them.

Runs are in the order of their starts. One that comes back late, from another site, or from a board
whose clock is behind, is therefore not the latest run.
"""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Collection

from results.store.store import BaseStore, Store

_MARK = ".merged"


def merge_store(target: BaseStore, source: BaseStore) -> tuple[int, list[str]]:
    """Merge a store. Return its new measurements' count, and each campaign's last run with any.

    The nights before that one are its history.
    """
    if not isinstance(target, Store):
        return target.merge(source), []
    before = _measured(target)
    count = target.merge(source)
    grown = _measured(target) - before
    last = {run["campaign"]: run["run_id"] for run in target.runs() if run["run_id"] in grown}
    return count, list(last.values())


def _measured(store: Store) -> Counter[str]:
    """Count each run's rows. Imports are left out, as they have no order in time."""
    table = store.tables["measurements"].scan(None, ["run_id", "imported_from"])
    counts = table["run_id"].filter(table["imported_from"].is_null()).value_counts()
    return Counter({run["values"]: run["counts"] for run in counts.to_pylist()})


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
