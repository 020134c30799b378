"""The timings that a round of advice needs: from the store, or from campaigns run for them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from harness.advise.estimates import Timings, Wanted
from harness.advise.sets import Box
from harness.advise.subject import Subject, Target
from harness.advise.traffic import Point
from results.schema import Row
from results.shapes import format_spec
from results.store import Store

_ENDS = ("min", "opt", "max")


@dataclass
class Rounds:
    """`run` runs a campaign's file and returns its rows. `known` starts as `stored_rows`."""

    subject: Subject
    name: str
    folder: Path
    run: Callable[[Path], list[Row]]
    known: list[Row]
    reused: dict[str, Row] = field(default_factory=dict)
    _new: set[str] = field(default_factory=set)

    def survey(self, stage: str, wanted: dict[Target, Wanted]) -> dict[Target, Timings]:
        """Run only what no earlier survey of the same model and settings has timed."""
        for path in self.propose(stage, wanted):
            rows = self.run(path)
            self.known += rows
            self._new |= {row["measurement_id"] for row in rows}
        found = {target: self._find(self._usable(), target, wanted[target]) for target in wanted}
        rows = [row for each in found.values() for own in each.values() for row in own.values()]
        self.reused |= {
            r["measurement_id"]: r for r in rows if r["measurement_id"] not in self._new
        }
        return found

    def propose(self, stage: str, wanted: dict[Target, Wanted]) -> list[Path]:
        """Write the campaigns for what the store lacks."""
        lacking: dict[Target, Wanted] = {}
        for target, boxes in wanted.items():
            found = self._find(self._usable(), target, boxes)
            lacking[target] = {b: p for b, p in boxes.items() if not _complete(found[b], p)}
        return self._write(stage, self.name, lacking)

    def confirm(self, wanted: dict[Target, Wanted]) -> dict[Target, Timings]:
        """Always a new run, under another name, so that no prediction is made from its rows."""
        paths = self._write("confirm", f"{self.name}-confirm", wanted)
        rows = [row for path in paths for row in self.run(path)]
        return {target: self._find(rows, target, wanted[target]) for target in wanted}

    def _usable(self) -> list[Row]:
        """What failed in an earlier run is tried again."""
        return [r for r in self.known if r["status"] == "ok" or r["measurement_id"] in self._new]

    def _write(self, stage: str, name: str, wanted: dict[Target, Wanted]) -> list[Path]:
        together: dict[Any, list[Target]] = {}
        for target, boxes in wanted.items():
            if boxes:
                alike = (target.columns[key] for key in ("runtime", "backend", "precision"))
                together.setdefault((*alike, *boxes.items()), []).append(target)
        return [
            write_campaign(
                self.folder / f"{stage}-{number}.yaml",
                self.subject.campaign(name, wanted[targets[0]], targets),
            )
            for number, targets in enumerate(together.values(), 1)
        ]

    def _find(self, rows: Sequence[Row], target: Target, wanted: Wanted) -> Timings:
        ends = [f"{end}_shapes" for end in _ENDS] * target.has_profiles
        latest = {
            (row["shapes"], *(row[end] for end in ends)): row
            for row in rows
            if target.made(row) and not row["concurrency"] and row["engine_profiles"] == 1
        }

        def row_of(box: Box, point: Point) -> Row | None:
            ranges = map(format_spec, self.subject.ends(box).values()) if ends else ()
            return latest.get((format_spec(self.subject.traffic.shapes(point)), *ranges))

        return {
            box: {point: row for point in points if (row := row_of(box, point))}
            for box, points in wanted.items()
        }


def stored_rows(path: Path, campaign: str) -> list[Row]:
    if not (path / "measurements").is_dir():
        return []
    store = Store.open(path)
    runs = [run["run_id"] for run in store.runs() if run["campaign"] == campaign]
    return store.table(None, runs).to_pylist() if runs else []


def write_campaign(path: Path, campaign: dict[str, Any], comment: str = "") -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(comment + yaml.safe_dump(campaign, sort_keys=False, width=1000), "utf-8")
    return path


def _complete(rows: dict[Point, Row], points: Sequence[Point]) -> bool:
    """Rows of two builds are not those of one engine."""
    return len(rows) == len(points) and len({row["engine_hash"] for row in rows.values()}) == 1
