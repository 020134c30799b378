"""Adds trtexec's runs to a store, once each, and reports on the import.

A row's `provenance` names its parts by digest, and holds what the user said of it. The parts are
kept in the store, so a later import can add an export or a correction to what is there.
"""

from __future__ import annotations

import json
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.text import Text

from agents import __version__
from agents.worker.contract import Status
from results.errors import InputError, unknown
from results.output import Format, emit, printable, say
from results.rows import groups_by
from results.schema import PLANS, Row
from results.show import show_measurements
from results.store import Store, records
from results.trtexec.pairing import TrtexecRun, pair
from results.trtexec.rows import imported
from results.trtexec.sources import Part, PartKind, parts_of, read_paths, read_text
from results.trtexec.transcript import digest

CAMPAIGN = "trtexec import"
_MOST_NAMES = 5
_MOST_ROWS_IN_FULL = 3


@dataclass(frozen=True)
class ImportResult:
    """What an import did. `rows` has the current row of each run in the files, new or not."""

    rows: list[Row]
    new: int
    updated: int
    problems: list[str]
    passed_over: list[Path]

    def raise_problems(self) -> None:
        if len(self.problems) > 1:
            heading = f"{len(self.problems)} files could not be imported:"
            raise InputError("\n  ".join([heading, *self.problems]))
        if self.problems:
            raise InputError(self.problems[0])


def given_columns(options: Mapping[str, str | None], precisions: Sequence[str]) -> dict[str, str]:
    """Check and tidy the columns that the user set, for what the files do not say."""
    given = {
        column: value.strip().encode(errors="replace").decode()
        for column, value in options.items()
        if value is not None
    }
    for column, value in given.items():
        if not value:
            raise InputError(f"--{column.replace('_', '-')} is empty. Give a name, or leave it out")
    if "precision" in given:
        given["precision"] = given["precision"].lower()
        if given["precision"] not in precisions:
            raise InputError(unknown("precision", given["precision"], precisions))
    return given


def import_paths(paths: Sequence[Path], folder: Path, given: Mapping[str, str]) -> ImportResult:
    """Import files and folders into the store at `folder`, creating it if they hold any run."""
    found = read_paths(paths)
    if not found.parts:
        return ImportResult([], 0, 0, found.problems, found.passed_over)
    store, runs = Store.create(folder), pair(found.parts)
    run_id = f"import-{digest(sorted(run.lead.digest for run in runs))[:10]}"
    with store.running("import"):  # Two at once would each think that a row is new.
        importer = _Importer(store, run_id)
        before = {name: row["attempt"] for name, row in importer.rows.items()}
        touched = set()
        for run in runs:
            try:
                touched.add(importer.add(run, given))
            except InputError as error:
                found.problems.append(f"{run.lead.path}: {error}")
        importer.write()
    rows = [row for row in records(store.measurements()) if row["measurement_id"] in touched]
    known = touched & before.keys()
    updated = sum(before[name] != importer.rows[name]["attempt"] for name in known)
    return ImportResult(rows, len(touched - known), updated, found.problems, found.passed_over)


def show_import(result: ImportResult, store: Path, output: Format) -> None:
    """Print the imported rows, and name the options that would fill their gaps."""
    if result.passed_over:
        say(f"Passed over, as not trtexec's: {_some([path.name for path in result.passed_over])}")
    if not result.rows:
        return
    if output is Format.TABLE and len(result.rows) > _MOST_ROWS_IN_FULL:
        emit(result.rows, output, [], lambda console: _draw_in_brief(console, result.rows, store))
    else:
        show_measurements(result.rows, output)
    known = len(result.rows) - result.new - result.updated
    say(f"{result.new} new measurements, {result.updated} updated, {known} already in {store}")
    timed = [row for row in result.rows if row["median_ms"] is not None]
    lacking = {
        "--device-model": any(row["device"].startswith("imported-") for row in timed),
        "--precision": any(row["precision"] is None for row in timed),
        "--power-mode": any(row["family"] == "jetson" and not row["power_mode"] for row in timed),
    }
    if flags := [flag for flag, lacks in lacking.items() if lacks]:
        say(f"To fill in what a file does not say, import it again with {', '.join(flags)}")


def _draw_in_brief(console: Console, rows: Sequence[Row], store: Path) -> None:
    """Name the models, the devices and the files that gave no good row."""
    models = [row["model"] for row in rows]
    devices = [row["device_model"] or "unknown" for row in rows]
    by_status = groups_by(rows, lambda row: row["status"])
    counts = ", ".join(f"{len(own)} {status}" for status, own in by_status.items())
    lines = [
        f"{len(rows)} runs of trtexec: {counts}",
        f"Models: {_some(models)}",
        f"Devices: {_some(devices)}",
    ]
    for status, own in by_status.items():
        if status != Status.OK:
            lines.append(f"{status.capitalize()}: {_some([row['imported_from'] for row in own])}")
    runs = {row["run_id"] for row in rows}
    which = ["--run", *runs] if len(runs) == 1 else ["--all"]
    for line in lines:
        console.print(Text(printable(line)))
    command = shlex.join(["trtfleet", "show", *which, "--store", str(store)])
    console.print(Text(printable(f"Figures and notes: {command}")), soft_wrap=True)


def _some(names: Sequence[str]) -> str:
    names = list(dict.fromkeys(names))
    more = f" and {len(names) - _MOST_NAMES} more" if len(names) > _MOST_NAMES else ""
    return ", ".join(names[:_MOST_NAMES]) + more


class _Importer:
    """Holds the store's imported rows, and the rows that this import will append to its tables."""

    def __init__(self, store: Store, run_id: str) -> None:
        self._store = store
        self._shared = {"run_id": run_id, "campaign": CAMPAIGN, "imported_at": datetime.now(UTC)}
        self.rows: dict[str, Row] = {}  # By measurement id.
        self._holders: dict[str, str] = {}  # The measurement that holds each part, by its digest.
        self._pending: dict[str, dict[str, list[Row]]] = {}  # By table and run id.
        for row in records(store.measurements()):
            if row["provenance"]:
                self._remember(row)

    def add(self, run: TrtexecRun, given: Mapping[str, str]) -> str:
        """Queue a row for the run, unless nothing about it is new. Return its measurement id."""
        earlier, lead = self._earlier(run), run.lead
        record: dict[str, Any] = {"parts": {}, "given": {}, "origin": lead.origin}
        for row in reversed(earlier):
            known = json.loads(row["provenance"])
            record |= {key: record[key] | known[key] for key in ("parts", "given")}
            record["origin"] = known["origin"]
        record["parts"] |= {kind: part.digest for kind, part in run.parts.items()}
        record["given"] |= given
        if len(earlier) == 1 and record == json.loads(earlier[0]["provenance"]):
            return earlier[0]["measurement_id"]

        stored = [self._kept(name) for k, name in record["parts"].items() if k not in run.parts]
        whole = TrtexecRun(run.parts | {part.kind: part for part in stored})
        file = lead.path.name.encode(errors="replace").decode()
        if earlier and whole.lead.digest in _parts(earlier[0]).values():
            file = earlier[0]["imported_from"]
        made = imported(whole, file, record["origin"], record["given"])

        first = earlier[0] if earlier else {**self._shared, "measurement_id": lead.digest}
        key = _next_attempt(first)
        copies = {
            kind: self._store.write_log(key["run_id"], part.digest, part.text)
            for kind, part in whole.parts.items()
        }
        row = {name: first[name] for name in self._shared} | key | made.row
        row["imported_at"] = row["imported_at"] or first["started_at"]  # An older release's row.
        row["started_at"] = (whole.log and whole.log.started_at) or row["imported_at"]
        row |= {"trtfleet_version": __version__, "log": copies.get(PartKind.LOG)}
        self._queue("layers", [key | layer for layer in made.layers])
        if made.samples_ms:
            self._queue("samples", [key | {"pass_index": 0, "samples_ms": made.samples_ms}])
        for other in earlier[1:]:
            self._retire(other, key["measurement_id"])
        self._put(row | {"provenance": json.dumps(record)})
        return key["measurement_id"]

    def write(self) -> None:
        for table in ("samples", "layers", "measurements"):  # The last refers to the others.
            for run_id, rows in self._pending.get(table, {}).items():
                ordered = _by_date_in_series(rows) if table == "measurements" else rows
                self._store.append(table, run_id, ordered)

    def _earlier(self, run: TrtexecRun) -> list[Row]:
        """Find the rows that hold a part of this run, and nothing of another."""
        ours: dict[str, str] = {kind: part.digest for kind, part in run.parts.items()}
        holders = (self._holders.get(ours[kind]) for kind in PartKind if kind in ours)
        found = []
        for row in (self.rows[name] for name in dict.fromkeys(holders) if name):
            theirs = _parts(row)
            in_both = ours.keys() & theirs.keys()
            equal = {kind for kind in in_both if ours[kind] == theirs[kind]}
            # Every run of one engine exports the same layer info, so it proves little.
            proven = equal - {PartKind.LAYER_INFO} or (equal and 1 in (len(ours), len(theirs)))
            if (
                PartKind.LOG in equal
                or row["measurement_id"] == run.lead.digest
                or (proven and equal == in_both)
            ):
                found.append(row)
        return found

    def _kept(self, name: str) -> Part:
        """Read the store's copy of a part that was imported earlier."""
        for path in self._store.path.glob(f"logs/*/{name}.log"):
            return replace(next(parts_of(path, read_text(path))), digest=name)
        raise InputError(
            "it was imported with other files, whose copies are gone from the store's logs folder. "
            "Import them together again"
        )

    def _retire(self, row: Row, into: str) -> None:
        """Withdraw the row of an export that came before its log, which would count twice."""
        ending = {"status": Status.SKIPPED, "reason": f"now part of measurement {into}"}
        record = json.loads(row["provenance"]) | {"parts": {}}
        planned = {name: row.get(name) for name in PLANS.names}
        self._put(planned | _next_attempt(row) | ending | {"provenance": json.dumps(record)})

    def _put(self, row: Row) -> None:
        self._remember(row)
        self._queue("measurements", [row])

    def _remember(self, row: Row) -> None:
        self.rows[row["measurement_id"]] = row
        self._holders.update((name, row["measurement_id"]) for name in _parts(row).values())

    def _queue(self, table: str, rows: list[Row]) -> None:
        for row in rows:
            self._pending.setdefault(table, {}).setdefault(row["run_id"], []).append(row)


def _by_date_in_series(rows: list[Row]) -> list[Row]:
    """A series' last row in a run is its history, so that has to be its newest log."""
    series = groups_by(rows, lambda row: row["series_id"]).values()
    return [row for own in series for row in sorted(own, key=lambda row: row["started_at"])]


def _parts(row: Row) -> dict[str, str]:
    return json.loads(row["provenance"])["parts"]


def _next_attempt(row: Row) -> Row:
    key = {name: row[name] for name in ("run_id", "measurement_id")}
    return key | {"attempt": row.get("attempt", 0) + 1, "finished_at": datetime.now(UTC)}
