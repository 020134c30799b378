"""What a check is asked to do, and which rows of a store that selects."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from inventory.selector import parse_selector
from results.check.rules import DEFAULT_THRESHOLD, JUDGED_COLUMNS
from results.errors import InputError, NothingToDo
from results.schema import Row
from results.select import NESTED_COLUMNS, columns_of, mask, predicate
from results.store import Store


@dataclass(frozen=True)
class CheckOptions:
    """The options of `check`. A mistake in them raises here, before anything is measured."""

    baseline: str | None = None  # A selector, or a run's id. With none, the history is used.
    candidate: str | None = None
    threshold: float | str | None = None  # A fraction, or a percentage with its sign.
    strict: bool = False
    junit: Path | None = None
    summary: Path | None = None
    where: tuple[str, ...] = ()
    run: str | None = None

    def __post_init__(self) -> None:
        for text in filter(None, (self.baseline, self.candidate)):
            if not _names_a_run(text):
                parse_selector(text)
        _as_fraction(self.threshold)
        for flag, path in (("--junit", self.junit), ("--summary", self.summary)):
            if path and path.is_dir():
                raise InputError(f"{flag} {path} is a folder. Name a file")

    @property
    def threshold_fraction(self) -> float:
        return _as_fraction(self.threshold)

    def require_baseline_run(self, store: Path) -> None:
        """Raise before a run starts if the baseline names a run that the store lacks."""
        if self.baseline and _names_a_run(self.baseline):
            Store.open(store).find_run(self.baseline)


def options_to_wait_with(
    stored: Mapping[str, Any] | None, run_id: str, junit: Path | None, summary: Path | None
) -> CheckOptions:
    """Return a detached run's options of `--check`, with the files that `wait` is to write."""
    if stored is None and (junit or summary):
        raise InputError(
            "--junit and --summary need a run that was started with --check. "
            f"Leave them out, and then use `trtfleet check --run {run_id}`"
        )
    keys = ("baseline", "candidate", "threshold", "strict")
    judging = {key: stored[key] for key in keys} if stored else {}
    return CheckOptions(**judging, junit=junit, summary=summary)


def _names_a_run(text: str) -> bool:
    return not re.search("[=<>]", text)


def _as_fraction(threshold: float | str | None) -> float:
    if threshold is None:
        return DEFAULT_THRESHOLD
    if isinstance(threshold, str):
        found = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*%\s*", threshold)
        if not found or not math.isfinite(float(found[1])):
            raise InputError(f"--threshold {threshold}: write a percentage with its sign, as in 5%")
        return float(found[1]) / 100
    if not 0 <= threshold < 1:  # Taking 5 for 500% would let almost every regression pass.
        raise InputError(f"threshold={threshold}: give a fraction, as in 0.05, or text, as in '5%'")
    return float(threshold)


class CheckScope:
    """A check's selectors, resolved against one store."""

    def __init__(self, store: Store, options: CheckOptions) -> None:
        self.store, self.options, self.where = store, options, options.where
        self.baseline, self.candidate = map(self._selector, (options.baseline, options.candidate))
        selectors = list(filter(None, (self.baseline, self.candidate, *self.where)))
        self._columns = list(dict.fromkeys([*JUDGED_COLUMNS, *columns_of(selectors)]))
        tagged = self._distinct_tags() if _name_a_tag(selectors) else []
        self._tests: dict[str, Callable[[Row], bool]] = {
            text: predicate(text, tagged) for text in selectors
        }

    def _selector(self, text: str | None) -> str | None:
        if text and _names_a_run(text):
            return f"run_id={self.store.find_run(text)}"
        return text or None

    def _distinct_tags(self) -> list[Row]:
        table = self.store.table(NESTED_COLUMNS, encoded=True, pending=True).unify_dictionaries()
        return list(table.group_by(list(NESTED_COLUMNS)).aggregate([]).to_pylist())

    def rows(self, run_id: str, ids: list[str] | None = None) -> list[Row]:
        """Read a run's rows that match any `where`, or only those with these measurement ids."""
        rows: list[Row] = self.store.table(self._columns, run_id, ids=ids).to_pylist()
        tests = [self._tests[text] for text in self.where]
        return [row for row in rows if not tests or any(test(row) for test in tests)]

    def is_candidate(self, row: Row) -> bool:
        return self.candidate is None or self._tests[self.candidate](row)

    def is_baseline(self, row: Row) -> bool:
        return self.baseline is not None and self._tests[self.baseline](row)

    @cached_property
    def imports(self) -> list[str]:
        """The runs that `import` made."""
        table = self.store.tables["measurements"].scan(None, ["run_id", "imported_from"], True)
        runs = table["run_id"].filter(table["imported_from"].is_valid()).cast(pa.string())
        return list(runs.unique().to_pylist())

    def baseline_series(self, runs: list[str]) -> pa.Table:
        """Return the `run_id` and `series_id` of the rows of these runs that match the baseline."""
        assert self.baseline
        if columns_of([self.baseline]) == ["run_id"]:  # The other runs need not be read.
            chosen = mask(pa.table({"run_id": pa.array(runs, pa.string())}), [self.baseline])
            runs = [run for run, matches in zip(runs, chosen, strict=True) if matches]
        return self._matching(runs, [self.baseline])

    def runs_up_to(self, given: str | None) -> list[Row]:
        """Return the store's runs, ending with the one to judge: `given`, or else the latest."""
        runs = self.store.runs()
        if not runs:
            raise NothingToDo(f"{self.store.path} has no rows yet")
        ids = [run["run_id"] for run in runs]
        if given is None:
            given = self._latest_run(ids)
        return runs[: ids.index(given if given in ids else self.store.find_run(given)) + 1]

    def _latest_run(self, runs: list[str]) -> str:
        """Only a selector of runs or campaigns reaches back: an old pass must not hide a gap."""
        runs = self._before_imported_baseline(runs) if self.baseline else runs
        candidate = [self.candidate] if self.candidate else []
        if not {"run_id", "campaign"} & set(columns_of([*self.where, *candidate])):
            return runs[-1]
        for batch in (runs[-1:], runs[:-1]):
            if found := self._matching(batch, self.where, candidate)["run_id"].unique().to_pylist():
                return str(max(found, key=runs.index))
        texts = " and ".join(f"'{text}'" for text in (*self.where, *candidate))
        raise NothingToDo(f"no row matches {texts}. `trtfleet show --all` lists them")

    def _before_imported_baseline(self, runs: list[str]) -> list[str]:
        """Leave out a baseline of logs that was imported after the run that it is to judge."""
        for count in range(len(runs), 0, -1):
            if not all(map(self.is_baseline, self.rows(runs[count - 1]))):
                return runs[:count]
            if runs[count - 1] not in self.imports:
                break
        return runs

    def _matching(self, runs: list[str], *choices: Sequence[str]) -> pa.Table:
        """Return the run and series of the rows that match a selector from each of `choices`."""
        selectors = [text for choice in choices for text in choice]
        keys = ["run_id", "series_id"]
        columns = list(dict.fromkeys([*keys, *columns_of(selectors)]))
        # `mask` takes a tag that its table lacks for a misspelling, so it gets every run's tags.
        table = self.store.table(
            columns, None if _name_a_tag(selectors) else runs, encoded=True, pending=True
        )
        chosen = np.logical_and.reduce([mask(table, choice) for choice in choices])
        table = table.select(keys).filter(chosen).cast(pa.schema(dict.fromkeys(keys, pa.string())))
        return table.filter(pc.is_in(table["run_id"], pa.array(runs, pa.string())))


def _name_a_tag(selectors: Sequence[str]) -> bool:
    """Return whether a key is no column of the store: a tag, a dimension or a misspelling."""
    return "tags" in columns_of(selectors)
