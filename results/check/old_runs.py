"""Find the few old runs that a check needs beside the latest: where series began, and ended."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from agents.worker.contract import Status
from results.check import rules
from results.rows import SHARED, groups_by
from results.schema import Row
from results.store import Store
from results.work import SEARCH_COLUMNS, as_asked

_WORK = ("model", "precision", "shapes", "runtime", "device_model", *SEARCH_COLUMNS)
_KEYS = ("campaign", "series_id", "machine_id", "power_limit_w", *_WORK)


class OldRuns:
    """The runs in which each series was ok and undisturbed. A short store needs none."""

    def __init__(self, store: Store, runs: Sequence[Row], renames: Mapping[str, str]) -> None:
        self._runs, self._campaign = [run["run_id"] for run in runs], runs[-1]["campaign"]
        self._renames, self._groups = renames, list[Row]()
        if len(runs) <= rules.HISTORY_NIGHTS + 1:
            return
        columns = [*_KEYS, "run_id", "status", "conditions"]
        table = store.tables["measurements"].scan(None, columns, True).unify_dictionaries()
        times = pc.index_in(table["run_id"], pa.array(self._runs, pa.string()))
        shared = pc.match_substring(table["conditions"].cast(pa.string()), SHARED).fill_null(False)
        good = pc.and_(pc.is_in(table["status"], pa.array([Status.OK])), pc.invert(shared))
        table = table.select(_KEYS).append_column("time", times)
        table = table.filter(pc.and_(good, times.is_valid()))
        found = table.group_by(list(_KEYS), use_threads=False).aggregate([("time", "list")])
        for row, listed in zip(found.select(_KEYS).to_pylist(), found["time_list"], strict=True):
            self._groups.append(row | {"times": listed.values.to_numpy()})

    def first(self, rows: Sequence[Row], accepted: Mapping[str, str]) -> set[str]:
        """Return the runs that hold the rows' first nights, also since acceptance, and a sample.

        A row's history may begin with its work under other names, its series, or its own unit.
        """
        order = {run: time for time, run in enumerate(self._runs)}
        found, held = set[int](), np.zeros(len(self._runs), bool)
        wanted: dict[tuple[int, ...], list[Row]] = {}  # Most keys name the same groups.
        for key in (self._work, _series, _unit):
            groups = groups_by(self._groups, key)
            for group in filter(None, map(groups.get, set(map(key, rows)))):
                wanted[tuple(map(id, group))] = group
        for group in wanted.values():
            good = np.zeros(len(self._runs), bool)
            good[np.concatenate([own["times"] for own in group])] = True
            held |= good
            for start in {order.get(accepted.get(own["series_id"], ""), 0) for own in group}:
                found.update(earliest((start + np.flatnonzero(good[start:])).tolist()))
        found.update(sampled(np.flatnonzero(held).tolist()))
        return {self._runs[time] for time in found}

    def last(self) -> set[str]:
        """Return the run in which the campaign last did each piece of its work."""
        own = (group for group in self._groups if group["campaign"] == self._campaign)
        works = groups_by(own, self._work).values()
        return {self._runs[max(group["times"].max() for group in work)] for work in works}

    def _work(self, row: Row) -> Hashable:
        row = as_asked(row) | {"model": self._renames.get(row["model"], row["model"])}
        return tuple(row[column] for column in _WORK)


def earliest(nights: Sequence[int]) -> list[int]:
    """Pick the nights that show a series' first level. The very first may all be of one build."""
    first = rules.FIRST_NIGHTS
    return [*nights[:first], *nights[first : rules.HISTORY_NIGHTS : rules.SAMPLED_EVERY]]


def sampled(nights: Sequence[int]) -> Sequence[int]:
    """Pick evenly among the nights just before the latest. Older ones would open every file."""
    return nights[-3 * rules.HISTORY_NIGHTS : -rules.HISTORY_NIGHTS : rules.SAMPLED_EVERY]


def _series(row: Row) -> Hashable:
    return row["series_id"]


def _unit(row: Row) -> Hashable:
    return row["campaign"], row["series_id"], row["machine_id"], row["power_limit_w"]
