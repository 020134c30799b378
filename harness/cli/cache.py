"""The commands that list, prune and export from caches."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from harness.cli import options as o
from results.errors import NothingToDo
from results.output import Format, emit, say

cache = typer.Typer(no_args_is_help=True, help="Look after the cache of models and engines.")


@cache.command("list")
def list_cache(address: o.Address = None, output: o.Output = Format.TABLE) -> None:
    """List what is cached here, or on each agent, least recently used first."""
    from harness.cluster.caches import list_entries

    entries = list_entries(address)
    emit(entries, output, ["host", "id", "kind", "mb", "idle_hours", "in_use"])
    say(f"{sum(entry['mb'] for entry in entries):.1f} MB in all")


@cache.command()
def prune(
    max_size: Annotated[
        str, typer.Option(metavar="SIZE", help="What may stay on a host, as in 20GB.")
    ],
    address: o.Address = None,
    output: o.Output = Format.TABLE,
) -> None:
    """Remove what was used longest ago, sparing what a run is using."""
    from harness.campaign.quantities import size_in_bytes
    from harness.cluster.caches import prune_caches

    pruned = prune_caches(address, size_in_bytes("--max-size", max_size))
    emit(pruned, output, ["host", "freed_bytes", "kept_bytes", "in_use_bytes"])


@cache.command()
def limit(
    size: Annotated[
        str | None,
        typer.Argument(metavar="[SIZE]", help="The new limit, as in 200GB, or `default`."),
    ] = None,
    address: o.Address = None,
    output: o.Output = Format.TABLE,
) -> None:
    """Show or set the size that the cache keeps to, here or on each agent."""
    from harness.campaign.quantities import size_in_bytes
    from harness.cluster.caches import cache_limits

    limit_bytes = None if size in (None, "default") else size_in_bytes("cache limit", str(size))
    limits = cache_limits(address, size is not None, limit_bytes)
    emit(limits, output, ["host", "folder", "limit_bytes", "used_bytes"])


@cache.command()
def export(
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new or empty folder for the files.")],
    where: o.Where = None,
    run: o.Run = None,
    address: o.Address = None,
    store: o.StorePath = o.DEFAULT_STORE,
) -> None:
    """Copy out a row's engine, model, and timing and calibration caches."""
    from harness.cluster.caches import export_engine
    from results.store import Store
    from results.store.merged import announce_merged

    run = run or announce_merged(Store.open(store))
    exported = export_engine(store, run, where or (), address, out)
    print("\n".join(map(str, exported.paths)))
    if exported.problem:
        raise NothingToDo(exported.problem)
