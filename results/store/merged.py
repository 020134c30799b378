"""Remember which runs the latest merges brought, so that `check` judges them and `show` opens one.

Runs are in the order of their starts. One that comes back late, from another site, or from a board
whose clock is behind, is therefore not the latest run.
"""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Collection

from results.output import say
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
    """Count each run's rows."""
    counts = store.tables["measurements"].scan(None, ["run_id"])["run_id"].value_counts()
    return Counter({run["values"]: run["counts"] for run in counts.to_pylist()})


def note_merged(store: Store, run_ids: Collection[str]) -> None:
    """Note the runs, except imports and those that a later one of them has measured again in full.

    Those of an earlier merge stay noted until there is a newer run.
    """
    ordered = [run["run_id"] for run in store.runs()]
    merged = [run_id for run_id in ordered if run_id in run_ids]
    kept, later = list[str](), set[tuple[object, ...]]()
    for run_id in reversed(merged):
        rows = store.table(["series_id", "device_uuid", "machine_id", "imported_from"], run_id)
        measured = (row for row in rows.to_pylist() if not row["imported_from"])
        if work := {tuple(row.values()) for row in measured} - later:
            kept.append(run_id)
            later |= work
    noted = list(dict.fromkeys([*kept, *merged_behind(store)]))
    mark = {"latest": ordered[-1], "runs": noted, "last": merged[-1:]}
    store.storage.write(_MARK, json.dumps(mark).encode())


def merged_behind(store: Store) -> list[str]:
    """Return the noted runs that began before the latest, until there is a newer."""
    return _noted(store, "runs")


def just_merged(store: Store) -> str | None:
    """Return the last merge's latest run if it began before the store's, until there is a newer."""
    return next(iter(_noted(store, "last")), None)


def announce_merged(store: Store) -> str | None:
    """Return `just_merged`, and tell the user that it is taken in place of the latest run."""
    if run_id := just_merged(store):
        say(f"Run {run_id}, which was just merged. --run names another")
    return run_id


def _noted(store: Store, key: str) -> list[str]:
    try:
        mark = json.loads(store.storage.read(_MARK))
    except FileNotFoundError:
        return []
    runs = [run["run_id"] for run in store.runs()]
    noted = mark.get(key, []) if [mark["latest"]] == runs[-1:] else []
    return [run for run in noted if run in runs[:-1]]
