"""The nightly gate: `check`, and what `run --check` does once it has measured."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from harness.cli import options as o
from harness.errors import InputError, NothingToDo

if TYPE_CHECKING:
    from harness.campaign.campaign import Campaign
    from harness.cluster.fleet import Where
    from harness.run.recheck import Suspects
    from results.decide.check.history import Selection
    from results.decide.check.runs import Checked, Question
    from results.schema import Row
    from results.store import Store

Baseline = Annotated[
    str | None,
    typer.Option(metavar="SELECTOR|RUN", help="Judge against these rows, not the history."),
]
Candidate = Annotated[str | None, typer.Option(metavar="SELECTOR", help="Judge only these rows.")]
Threshold = Annotated[
    str | None,
    typer.Option(metavar="PERCENT", help="The least slowdown that counts. By default 2%."),
]
Strict = Annotated[bool, typer.Option("--strict", help="Exit 1 if a verdict is unclear.")]
JUnit = Annotated[Path | None, typer.Option(metavar="FILE", help="Write JUnit XML too.")]
Summary = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Add a Markdown summary to this file too.")
]


@dataclass(frozen=True)
class Gate:
    """A check's flags. A mistake in them is found on construction, before anything is measured."""

    baseline: str | None
    candidate: str | None
    threshold: str | None
    strict: bool
    junit: Path | None
    summary: Path | None
    where: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        from inventory.selector import parse_selector

        for text in filter(None, (self.baseline, self.candidate)):
            if not _names_a_run(text):
                parse_selector(text)
        if self.threshold is not None:
            _fraction(self.threshold)
        for flag, path in (("--junit", self.junit), ("--summary", self.summary)):
            if path and path.is_dir():
                raise InputError(f"{flag} {path} is a folder. Name a file")

    def try_on(self, store: Path) -> None:
        """Before a run: a baseline that is named by its run has to be there already."""
        from results.store import Store

        if self.baseline and _names_a_run(self.baseline):
            Store.open(store).find_run(self.baseline)

    def question(self, store: Store) -> Question:
        from results.decide.check.findings import DEFAULT_THRESHOLD
        from results.decide.check.runs import Question

        baseline, candidate = (
            _selection(f"run_id={store.find_run(text)}" if _names_a_run(text) else text, store)
            if text
            else None
            for text in (self.baseline, self.candidate)
        )
        where = tuple(_selection(text, store) for text in self.where)
        threshold = DEFAULT_THRESHOLD if self.threshold is None else _fraction(self.threshold)
        return Question(where, baseline, candidate, threshold)


def check(
    baseline: Baseline = None,
    candidate: Candidate = None,
    threshold: Threshold = None,
    strict: Strict = False,
    accept: Annotated[
        str | None, typer.Option(metavar="RUN", help="Make this run, or `latest`, the baseline.")
    ] = None,
    junit: JUnit = None,
    summary: Summary = None,
    where: o.Where = None,
    run: o.Run = None,
    store: o.StorePath = o.DEFAULT_STORE,
    output: o.Output = o.Format.TABLE,
) -> None:
    """Judge the latest run against its history, a pinned baseline, or another part of itself.

    Exit status: 3 on a regression; 1 if there was nothing to compare, or a device was absent.
    """
    from harness.cli.output import say
    from results.decide.check.runs import accept_run, check_run
    from results.store import Store

    gate = Gate(baseline, candidate, threshold, strict, junit, summary, tuple(where or ()))
    if accept is not None and any((baseline, candidate, threshold, strict, junit, summary, run)):
        raise InputError("--accept judges nothing, and goes only with --where and --store")
    opened = Store.open(store)
    question = gate.question(opened)
    runs = _runs_up_to(opened, run if accept in (None, "latest") else accept, question)
    if accept is None:
        raise typer.Exit(_conclude(check_run(opened, runs, question), gate, output))
    if not (count := accept_run(opened, runs, question)):
        raise NothingToDo(f"run {runs[-1]['run_id']} has no measurement to accept")
    say(f"Run {runs[-1]['run_id']} is now the baseline of {count} series")


def measure_again(
    campaign: Campaign, hosts: Where, deadline: float | None, store: Store, suspects: Suspects
) -> None:
    from harness.cli.live import live_progress
    from harness.run.recheck import recheck

    with live_progress() as progress:
        recheck(campaign, store, suspects, hosts, progress, deadline)


def check_measured(
    path: Path,
    run_id: str,
    gate: Gate,
    output: o.Format,
    again: Callable[[Store, Suspects], None],
) -> int:
    """Judge a run that has just ended, and return the exit status."""
    from harness.cli.output import say
    from harness.run.recheck import suspects_among
    from results.decide.check.runs import check_run
    from results.store import Store

    store = Store.open(path)
    question = gate.question(store)
    runs = _runs_up_to(store, run_id, question)
    checked = check_run(store, runs, question)
    if suspects := suspects_among(checked.findings):
        rebuilt = sum(anew for _, anew in suspects.values())
        say(f"Suspects to measure again: {len(suspects)}, {rebuilt} of them on new engines")
        again(store, suspects)
        checked = check_run(store, runs, question)
    return _conclude(checked, gate, output)


def _conclude(checked: Checked, gate: Gate, output: o.Format) -> int:
    from harness.cli.check_views import junit_xml, markdown, show_check
    from results.decide.check.findings import exit_status

    show_check(checked, output)
    if gate.junit:
        gate.junit.parent.mkdir(parents=True, exist_ok=True)
        gate.junit.write_bytes(junit_xml(checked, gate.strict))
    if gate.summary:
        gate.summary.parent.mkdir(parents=True, exist_ok=True)
        with gate.summary.open("a", encoding="utf-8") as file:
            file.write(markdown(checked) + "\n")
    return exit_status(checked.findings, gate.strict)


def _runs_up_to(store: Store, given: str | None, question: Question) -> list[Row]:
    """Up to the one that is to be judged."""
    runs = store.runs()
    if not runs:
        raise NothingToDo(f"{store.path} has no rows yet")
    ids = [run["run_id"] for run in runs]
    if given is not None:
        return runs[: ids.index(given if given in ids else store.find_run(given)) + 1]
    last = question.latest_run(store, ids)
    if last is None:
        texts = " and ".join(
            f"'{each.text}'" for each in (*question.where, question.candidate) if each
        )
        raise NothingToDo(f"no row matches {texts}. `trtfleet show --all` lists them")
    return runs[: ids.index(last) + 1]


def _names_a_run(text: str) -> bool:
    return not re.search("[=<>]", text)


def _selection(text: str, store: Store) -> Selection:
    from harness.selection import columns_of, predicate
    from results.decide.check.history import Selection

    columns, nested = columns_of([text]), ["dims", "tags"]
    named: list[Row] = []
    if "tags" in columns:  # It names a tag or a dimension, or a key is misspelt.
        table = store.table(nested, encoded=True).unify_dictionaries()
        named = table.group_by(nested).aggregate([]).to_pylist()
    matches = predicate(text, named)
    return Selection(text, columns, lambda row: matches({"dims": None, "tags": None, **row}))


def _fraction(text: str) -> float:
    found = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*%\s*", text)
    if not found or not math.isfinite(float(found[1])):
        raise InputError(f"--threshold {text}: write a percentage with its sign, as in 5%")
    return float(found[1]) / 100
