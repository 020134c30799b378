"""The `check` command, and the flags that `run --check` shares with it."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from harness.cli import options as o
from results.errors import InputError
from results.output import Format

Baseline = Annotated[
    str | None,
    typer.Option(metavar="SELECTOR|RUN", help="Judge against these rows, not the history."),
]
Candidate = Annotated[str | None, typer.Option(metavar="SELECTOR", help="Judge only these rows.")]
Threshold = Annotated[
    str | None,
    typer.Option(metavar="PERCENT", help="The least slowdown that counts. By default 2%."),
]
Strict = Annotated[
    bool,
    typer.Option("--strict", help="Exit 1 if any verdict is unclear, as `run --check` does."),
]
JUnit = Annotated[Path | None, o.output_file("Write JUnit XML too.")]
Summary = Annotated[Path | None, o.output_file("Add a Markdown summary to this file too.")]


def check(
    baseline: Baseline = None,
    candidate: Candidate = None,
    threshold: Threshold = None,
    strict: Strict = False,
    accept: Annotated[
        str | None, typer.Option(metavar="RUN", help="Make this run, or `latest`, the baseline.")
    ] = None,
    rename: Annotated[
        list[str] | None,
        typer.Option(metavar="OLD=NEW", help="Carry a model's history to its new name, for good."),
    ] = None,
    junit: JUnit = None,
    summary: Summary = None,
    where: o.Where = None,
    run: o.Run = None,
    store: o.StorePath = o.DEFAULT_STORE,
    output: o.Output = Format.TABLE,
) -> None:
    """Judge the latest run against its history, a pinned baseline, or another part of itself.

    Exit status: 3 on a regression; 1 if there was nothing to compare, a series was absent, or
    a large slowdown is unclear.
    """
    from results.check.runs import accept_run, check_store
    from results.check.views import show_acceptance, show_check

    if accept is not None:
        if any((baseline, candidate, threshold, strict, junit, summary, run, rename)):
            raise InputError("--accept judges nothing, and goes only with --where and --store")
        return show_acceptance(accept_run(store, accept, where=where))
    result = check_store(
        store,
        run=run,
        where=where,
        baseline=baseline,
        candidate=candidate,
        threshold=threshold,
        strict=strict,
        rename=rename,
        junit=junit,
        summary=summary,
    )
    show_check(result, output)
    raise typer.Exit(result.outcome.exit_status)
