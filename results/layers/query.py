"""Answers `trtfleet layers`: picks the rows, and breaks them down or compares them in pairs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import TypeVar

import numpy as np

from results.compare.cases import IDENTITY
from results.compare.query import allowance_of
from results.errors import InputError, NothingToDo, unknown
from results.layers import DEFAULT_DEPTH, GroupBy, Statistic
from results.layers.breakdown import costliest
from results.layers.compare import LayerComparison, are_other_files, compare_layers, differences
from results.layers.graph import Graph
from results.layers.mapping import LayerProfile
from results.layers.reader import ATTEMPT, LayerReader
from results.output import say
from results.rows import groups_by
from results.schema import Row
from results.select import columns_of, mask, no_match
from results.store import Store
from results.store.merged import just_merged
from results.work import SEARCH_COLUMNS, as_asked, is_capacity

# The columns of a measurement that tell a reader which engine a record is about.
CASE = ("model", "device", "backend", "backend_version", "precision", "profile", "shapes")
_HOW_TO_GET_LAYERS = "Measure with `trtfleet run --layers`, or import trtexec's --exportProfile"
_Choice = TypeVar("_Choice", bound=StrEnum)


@dataclass(frozen=True)
class LayerBreakdowns:
    """Where the time goes: each engine of one run, with its rows."""

    by: GroupBy
    engines: list[tuple[LayerProfile, list[Row]]]

    def records(self) -> list[Row]:
        return [
            {**_about(profile), "statistic": profile.statistic and profile.statistic.value, **row}
            for profile, rows in self.engines
            for row in rows
        ]


@dataclass(frozen=True)
class LayerComparisons:
    """Each candidate beside its baseline. `left_out` counts the candidates that have none."""

    pairs: list[LayerComparison]
    left_out: int

    def records(self) -> list[Row]:
        records = []
        for pair in self.pairs:
            about = _about(pair.baseline, "baseline_") | _about(pair.candidate, "candidate_")
            about["statistic"] = str(pair.baseline.statistic)
            records += [about | row for row in pair.rows()]
        return records

    def require_partners(self, strict: bool) -> None:
        """Raise NothingToDo if no chunk has a partner, or with `strict` if any has none."""
        if all(len(pair.unpaired) == len(pair.chunks) for pair in self.pairs):
            raise NothingToDo("no chunk has a partner. Are these two engines of one model?")
        unpaired = [chunk.name for pair in self.pairs for chunk in pair.unpaired]
        if strict and unpaired:
            listed = ", ".join([*unpaired[:3], "..."] if len(unpaired) > 3 else unpaired)
            raise NothingToDo(f"--strict: there are chunks without a partner ({listed})")


@dataclass(frozen=True, kw_only=True)
class LayerQuery:
    """The options of `trtfleet layers`. `graph` is that of the file given as `--onnx`."""

    by: str | None = None
    depth: int | None = None
    top: int | None = None
    baseline: str | None = None
    candidate: str | None = None
    strict: bool = False
    statistic: str | None = None
    graph: Graph | None = None
    where: Sequence[str] = ()
    run: str | None = None

    def __post_init__(self) -> None:
        if self.compares and (self.by or self.depth or self.top is not None):
            raise InputError("a comparison lists every chunk, so leave out --by, --depth and --top")
        if self.strict and not self.compares:
            raise InputError("--strict is for comparisons. Give --baseline too")
        if self.depth and self.by not in (None, GroupBy.MODULE):
            raise InputError("--depth goes with --by module")
        for flag, value, least in (("--depth", self.depth, 1), ("--top", self.top, 0)):
            if value is not None and not (type(value) is int and value >= least):
                raise InputError(f"{flag} is {value!r}. Give a whole number, {least} or more")

    @property
    def compares(self) -> bool:
        return self.baseline is not None or self.candidate is not None


def layer_records(store: Path, query: LayerQuery) -> list[Row]:
    """Return the records of `trtfleet layers --format json`, and print nothing."""
    answer = query_layers(store, query)
    if isinstance(answer, LayerComparisons):
        answer.require_partners(query.strict)
    return answer.records()


def query_layers(
    path: Path, query: LayerQuery, default_top: int | None = None
) -> LayerBreakdowns | LayerComparisons:
    """Answer a query on the store at `path`. `default_top` cuts a breakdown that has no `top`."""
    by = _choice(GroupBy, "--by", query.by) or (GroupBy.MODULE if query.depth else GroupBy.LAYER)
    statistic = _choice(Statistic, "--statistic", query.statistic)
    store = Store.open(path)
    reader = LayerReader(store, graph=query.graph)
    index = _Index(store, reader, query)
    if query.compares:
        baselines, candidates = index.baselines_and_candidates()
        pairs = index.read_whole(_pair_up(baselines, candidates))
        mapped = [reader.profiles(*pair, statistic=statistic) for pair in pairs]
        _require_graph_used(query.graph, [profile for pair in mapped for profile in pair])
        allowance = allowance_of(store, {row["model"] for pair in pairs for row in pair})
        comparisons = [compare_layers(first, second, allowance) for first, second in mapped]
        return LayerComparisons(comparisons, left_out=len(candidates) - len(pairs))
    [rows] = index.read_whole([index.latest_run()])
    profiles = [reader.profiles(row, statistic=statistic)[0] for row in rows]
    _require_graph_used(query.graph, profiles)
    depth, top = query.depth or DEFAULT_DEPTH, default_top if query.top is None else query.top
    engines = [(profile, costliest(profile, by, depth, top)) for profile in profiles]
    return LayerBreakdowns(by, engines)


class _Index:
    """The few columns that pick a query's rows. Only the picked rows are then read whole."""

    def __init__(self, store: Store, reader: LayerReader, query: LayerQuery) -> None:
        self._store, self._reader, self._query = store, reader, query
        columns = [*ATTEMPT, *columns_of([*query.where, query.baseline, query.candidate])]
        if query.compares:
            columns += [*IDENTITY, *SEARCH_COLUMNS, "imported_from", "model_hash"]
        run_id = store.find_run(query.run) if query.run else None
        self._table = store.table(columns, run_id, encoded=True)
        self._selected = mask(self._table, query.where)
        if not self._table.num_rows:
            raise NothingToDo(f"{store.path} has no rows yet")
        if not self._selected.any():
            raise no_match(self._table, query.where)

    def latest_run(self) -> list[Row]:
        """Return the rows with layers of the run that was just merged, or else of the latest."""
        table = self._table.filter(self._selected & self._reader.with_layers(self._table))
        if not table.num_rows:
            raise NothingToDo(f"none of these rows has layers. {_HOW_TO_GET_LAYERS}")
        rows = table.select(["run_id", "measurement_id"]).to_pylist()
        by_run, merged = groups_by(rows, lambda row: row["run_id"]), just_merged(self._store)
        run_id = merged if merged in by_run else rows[-1]["run_id"]
        if merged and not self._query.run:
            say(f"These are the layers of run {run_id}. --run names another")
        return by_run[run_id]

    def baselines_and_candidates(self) -> tuple[list[Row], list[Row]]:
        """Return each side's latest rows with layer times. A side with no selector is the rest."""
        query, timed = self._query, self._reader.with_layers(self._table, timed=True)
        is_candidate = self._matching(query.candidate, timed)
        is_baseline = self._matching(query.baseline, timed)
        if query.baseline is None:
            is_baseline = is_baseline & ~is_candidate
        # Where one selector takes in the other, the narrower one keeps its rows.
        if (is_candidate & ~is_baseline).any():
            is_candidate = is_candidate & ~is_baseline
        else:
            is_baseline = is_baseline & ~is_candidate
        baselines, candidates = (
            _latest(self._table.filter(side & timed).to_pylist(), case)
            for side, case in ((is_baseline, (*IDENTITY, "model_hash")), (is_candidate, IDENTITY))
        )
        if not (baselines and candidates):
            raise NothingToDo(f"no other row has layer times to compare with. {_HOW_TO_GET_LAYERS}")
        return baselines, candidates

    def read_whole(self, groups: Sequence[Sequence[Row]]) -> list[list[Row]]:
        """Return the same groups of rows with every column, in one read of the store."""
        rows = [row for group in groups for row in group]
        runs, ids = ({row[column] for row in rows} for column in ("run_id", "measurement_id"))
        found = self._store.table(None, runs, ids=ids).to_pylist()
        whole = {row["measurement_id"]: row for row in found}
        return [[whole[row["measurement_id"]] for row in group] for group in groups]

    def _matching(self, selector: str | None, timed: np.ndarray) -> np.ndarray:
        if selector is None:
            return self._selected
        found = self._selected & mask(self._table, [selector])
        if not found.any():
            if self._query.run and "run_id" in columns_of([selector]):
                raise NothingToDo(
                    f"'{selector}' is outside --run. Name the other run with --candidate"
                )
            raise no_match(self._table, [selector])
        if not (found & timed).any():
            raise NothingToDo(
                f"no row that matches '{selector}' has layer times. {_HOW_TO_GET_LAYERS}"
            )
        return found


def _latest(rows: Sequence[Row], case: Sequence[str]) -> list[Row]:
    """Keep the last row of each case. Imported rows have no order in time, so all are kept."""
    cases: dict[tuple[object, ...], Row] = {}
    for row in rows:
        key = (*map(as_asked(row).get, case), row["imported_from"] and row["measurement_id"])
        if "model_hash" in case:
            cases.pop(key, None)  # So that the latest file comes last.
        cases[key] = row
    return list(cases.values())


def _pair_up(baselines: Sequence[Row], candidates: Sequence[Row]) -> list[tuple[Row, Row]]:
    """Pair each candidate with the baseline most like it.

    Two models, or two sets of shapes, meet only if no candidate has a baseline with its own.
    """

    def distance(baseline: Row, candidate: Row) -> tuple[bool, bool, int]:
        differing = differences(baseline, candidate)
        mixed = is_capacity(baseline) != is_capacity(candidate)
        return "model" in differing, "shapes" in differing, len(differing) + mixed * len(IDENTITY)

    table = [[distance(baseline, candidate) for baseline in baselines] for candidate in candidates]
    closest = min(map(min, table))[:2]
    pairs = []
    for candidate, distances in zip(candidates, table, strict=True):
        least = min(distances)
        if least[:2] != closest:
            continue
        near = [row for row, far in zip(baselines, distances, strict=True) if far == least]
        # Of several files of one name, take the candidate's own, or else the latest.
        first, *tied = _latest(
            sorted(near, key=lambda row: not are_other_files(row, candidate)), IDENTITY
        )
        if tied:
            column = next(iter(differences(first, tied[0])), "measurement_id")
            values = dict.fromkeys(str(row[column]) for row in (first, *tied))
            raise InputError(
                f"the baseline matches several rows, which differ in {column} "
                f"({'; '.join(values)}). Narrow it to one"
            )
        if any(map(is_capacity, (first, candidate))) and "shapes" in differences(first, candidate):
            raise InputError(
                f"a capacity search chose its own batch, so the layers of {first['shapes']} and "
                f"{candidate['shapes']} cannot be compared. Run both at one shape with --layers"
            )
        pairs.append((first, candidate))
    return pairs


def _require_graph_used(graph: Graph | None, profiles: list[LayerProfile]) -> None:
    if graph is None or any(profile.graph is graph for profile in profiles):
        return
    if not any(profile.row["imported_from"] for profile in profiles):
        raise InputError("--onnx is for imported profiles. The store has these rows' graphs")
    raise InputError(
        "the --onnx file lacks the nodes that these layers name. Give the engine's own source file"
    )


def _choice(choices: type[_Choice], flag: str, word: str | None) -> _Choice | None:
    if word is None:
        return None
    if word not in list(choices):
        raise InputError(f"{flag}: {unknown('value', str(word), choices)}")
    return choices(word)


def _about(profile: LayerProfile, prefix: str = "") -> Row:
    columns = ("run_id", "measurement_id", *CASE, "status", "median_ms")
    about = {column: profile.row[column] for column in columns}
    about["total_ms"] = profile.total_ms if profile.statistic else None
    return {prefix + column: value for column, value in about.items()}
