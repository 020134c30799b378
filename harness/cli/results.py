"""The commands that read and merge stores."""

from __future__ import annotations

from typing import Annotated

import typer

from harness.cli import options as o
from harness.cli.completion import completer
from results.errors import InputError
from results.output import Format, say


def show(
    run: o.Run = None,
    everything: Annotated[bool, typer.Option("--all", help="Every run.")] = False,
    where: o.Where = None,
    reproduce: Annotated[
        bool, typer.Option("--reproduce", help="Print each TensorRT row's trtexec command.")
    ] = False,
    details: Annotated[
        bool, typer.Option("--details", help="Print copies, start-up times and sensors too.")
    ] = False,
    store: o.StorePath = o.DEFAULT_STORE,
    output: o.Output = Format.TABLE,
) -> None:
    """Print the measurements of the latest run, or of the one that was just merged."""
    from results.show import show_store
    from results.store import Store
    from results.store.merged import announce_merged

    if run and everything:
        raise InputError("give either --run or --all")
    opened = Store.open(store)
    run_id = None if everything else opened.find_run(run or announce_merged(opened))
    show_store(opened, run_id, where or [], output, details=details, reproduce=reproduce)


def compare(
    by: Annotated[
        str | None,
        typer.Option(
            metavar="AXIS",
            autocompletion=completer("--by", "AXIS"),
            help="One of device (or device_model), backend, version, power_mode, precision, "
            "profile, run and model. By default, the first up to run in which the rows differ.",
        ),
    ] = None,
    baseline: Annotated[
        str | None, typer.Option(metavar="SELECTOR", help="What ratios are taken against.")
    ] = None,
    candidate: Annotated[
        str | None, typer.Option(metavar="SELECTOR", help="Only these, beside the baseline.")
    ] = None,
    pool: Annotated[bool, typer.Option(help="Count identical devices as one.")] = True,
    summary: Annotated[
        bool, typer.Option("--summary", help="Print only each candidate's geometric mean.")
    ] = False,
    where: o.Where = None,
    run: o.Run = None,
    store: o.StorePath = o.DEFAULT_STORE,
    output: o.Output = Format.TABLE,
) -> None:
    """Compare the latest measurement of each case, side by side."""
    from results.compare.query import CompareOptions, compare_store
    from results.compare.views import show_comparison, show_summary
    from results.store import Store

    opened, asked = Store.open(store), CompareOptions(by, where or (), baseline, candidate, pool)
    cells = compare_store(opened, asked, opened.find_run(run) if run else None)
    (show_summary if summary else show_comparison)(cells, output)


def merge(
    sources: Annotated[list[str], typer.Argument(metavar="STORE...", show_default=False)],
    store: Annotated[
        str,
        typer.Option(envvar="TRTFLEET_STORE", metavar="DIR|URL", help="The store to add to."),
    ] = str(o.DEFAULT_STORE),
) -> None:
    """Add the rows of other stores, or of exported folders, to --store. Merging twice adds nothing.

    A store on either side may be s3://BUCKET/FOLDER.
    """
    from harness.run.folder import merge_into

    for source, count in merge_into(store, sources):
        say(f"{source}: {count} new measurements")
