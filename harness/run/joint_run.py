"""Make one run of the hosts that ran one export, as `trtfleet run` makes one of a fleet's."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from datetime import timedelta

import pyarrow as pa
import pyarrow.compute as pc

from agents.cache import digest_of
from inventory import NAMESAKE
from results.compare.units import CASE, UNIT, case_of, mark_of, unit_of
from results.rows import grouped
from results.schema import Row
from results.store.store import BaseStore

# A host that is merged later joins a run only if it began about then: it may be the next night's.
_SAME_NIGHT = timedelta(hours=12)
_PLACE = ("run_id", "started_at", "host", "device", "series_id")


class JointRuns:
    """The runs that a store has of some exports, and those that one merge adds."""

    def __init__(self, store: BaseStore, exports: Sequence[str]) -> None:
        columns = list(dict.fromkeys(["measurement_id", "export_id", *_PLACE, *UNIT, *CASE]))
        wanted = pc.field("export_id").isin(pa.array(exports, pa.string()))
        plans = store.tables["plans"].scan(None, columns, False, lambda table: table.filter(wanted))
        self._rows: list[Row] = plans.to_pylist()
        self._added_to: set[str] = set()
        hosts = store.tables["plans"].scan(None, ["host"])["host"]
        self._hosts: set[str] = set(hosts.unique().to_pylist())

    def place(self, plans: list[Row]) -> dict[str, Row]:
        """Return the run and the name under which to store a host's rows, by measurement id."""
        stored = {row["measurement_id"]: row for row in self._rows}
        if plans[0]["measurement_id"] in stored:
            placed = [stored.get(row["measurement_id"], row) for row in plans]
        else:
            placed = self._joined(plans)
            self._rows += placed
            self._hosts.update(row["host"] for row in placed)
            self._added_to.add(placed[0]["run_id"])
        return {row["measurement_id"]: {key: row[key] for key in _PLACE} for row in placed}

    def _joined(self, plans: list[Row]) -> list[Row]:
        own = plans[0]
        same_export = (row for row in self._rows if row["export_id"] == own["export_id"])
        open_runs = [
            run
            for run in grouped(same_export, lambda row: row["run_id"])
            if run[0]["run_id"] in self._added_to
            or abs(run[0]["started_at"] - own["started_at"]) < _SAME_NIGHT
        ]
        run = max(open_runs, key=lambda run: run[0]["started_at"], default=[])
        done = set(map(_work, run))
        new = [row for row in plans if unit_of(row) and _work(row) not in done]
        named = self._as_before(plans)
        if not run or (not new and any(map(unit_of, plans))):  # Or its devices are measured again.
            return named
        taken = {row["series_id"] for row in run}
        if any(row["series_id"] in taken for row in named):
            mark = mark_of(unit_of(new[0]) or "") if new else own["run_id"][-6:]
            named = [_renamed(row, mark) for row in plans]
        return [row | {key: run[0][key] for key in ("run_id", "started_at")} for row in named]

    def _as_before(self, plans: list[Row]) -> list[Row]:
        """Keep a mark once given, or this host would take the name of a namesake that is absent."""
        for row in plans:
            mark = mark_of(unit_of(row) or "")
            if f"{row['host']}{NAMESAKE}{mark}" in self._hosts:
                return [_renamed(row, mark) for row in plans]
        return plans


def _work(row: Row) -> Hashable:
    return unit_of(row), case_of(row)


def _renamed(row: Row, mark: str) -> Row:
    host = f"{row['host']}{NAMESAKE}{mark}"
    return row | {
        "host": host,
        "device": row["device"] and f"{host}/{row['device'].rpartition('/')[2]}",
        "series_id": digest_of([row["series_id"], mark])[: len(row["series_id"])],
    }
