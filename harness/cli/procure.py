"""The `procure` command, which says what to buy or rent for a load."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import typer

from harness.cli import options as o
from results.errors import NothingToDo
from results.output import Format


def _option(flag: str, metavar: str, help: str) -> Any:
    return typer.Option(flag, metavar=metavar, help=help, show_default=False)


def _term(flag: str, help: str) -> Any:
    return _option(flag, "[DEVICE=]N", help)


def procure(
    model: Annotated[o.Many, _option("--model", "NAME", "A model to serve. Repeatable.")] = None,
    rate: Annotated[o.Many, _option("--rate", "[MODEL=]N", "Samples a second, in all.")] = None,
    sources: Annotated[
        int | None,
        typer.Option(min=1, max=10**9, metavar="N", help="Cameras or other steady sources."),
    ] = None,
    fps: Annotated[
        o.Many, _option("--fps", "[MODEL=]N", "Samples a second of each source.")
    ] = None,
    p99: Annotated[o.Many, _option("--p99", "[MODEL=]TIME", "The limit, as in 20ms.")] = None,
    frame_p99: Annotated[
        str | None,
        _option("--frame-p99", "TIME", "Run the models as stages, in order, within this limit."),
    ] = None,
    prices: Annotated[
        Path | None, _option("--prices", "FILE", "A CSV file with a row for each device model.")
    ] = None,
    fleet: Annotated[Path | None, _option("--fleet", "FILE", "A fleet file with prices.")] = None,
    price: Annotated[o.Many, _term("--price", "What a unit costs to buy.")] = None,
    price_per_hour: Annotated[o.Many, _term("--price-per-hour", "What it costs to rent.")] = None,
    watts: Annotated[o.Many, _term("--watts", "Its power, where none was measured.")] = None,
    host_price: Annotated[o.Many, _term("--host-price", "A host without its GPUs.")] = None,
    host_watts: Annotated[o.Many, _term("--host-watts", "The power of that host.")] = None,
    devices_per_host: Annotated[o.Many, _term("--devices-per-host", "By default 1.")] = None,
    max_sources: Annotated[o.Many, _term("--max-sources", "The most that a unit takes.")] = None,
    slices: Annotated[o.Many, _term("--slices", "The MIG slices on one card.")] = None,
    electricity: Annotated[str | None, _option("--electricity", "N", "The price of a kWh.")] = None,
    years: Annotated[str, typer.Option(metavar="N", help="How long the load runs.")] = "3",
    headroom: Annotated[
        str, typer.Option(metavar="SHARE", help="The share of each unit that stays free.")
    ] = "20%",
    spares: Annotated[
        int, typer.Option(min=0, max=10**9, metavar="N", help="Units to keep in reserve.")
    ] = 0,
    claimed_rate: Annotated[
        o.Many,
        _option("--claimed-rate", "DEVICE=N", "Samples a second of a device that you do not own."),
    ] = None,
    claimed_by: Annotated[
        o.Many, _option("--claimed-by", "[DEVICE=]TEXT", "Where that figure is from.")
    ] = None,
    details: Annotated[
        bool, typer.Option("--details", help="Give every offer's figures, notes and assumptions.")
    ] = False,
    measure: Annotated[
        bool, typer.Option("--measure", help="First run what is missing for those that could win.")
    ] = False,
    address: o.Address = None,
    runtime: o.Runtimes = None,
    samples: Annotated[
        o.Many, _option("--samples", "[MODEL=]PATH", "Real inputs, for --measure.")
    ] = None,
    passes: o.Passes = None,
    allow_unchecked: Annotated[
        bool, typer.Option("--allow-unchecked", help="Use rows whose accuracy is not proven.")
    ] = False,
    configurations: Annotated[
        bool, typer.Option("--configurations", help="List every configuration, and why it lost.")
    ] = False,
    where: o.Where = None,
    run: o.Run = None,
    store: o.StorePath = o.DEFAULT_STORE,
    output: o.Output = Format.TABLE,
) -> None:
    """Say how many of each device a load needs, and what they cost."""
    from harness.buying.request import PurchaseOptions, recommend
    from harness.purchase import Measuring, measure_missing
    from results.procure.views import show

    options = PurchaseOptions(
        model=model,
        rate=rate,
        sources=sources,
        fps=fps,
        p99=p99,
        frame_p99=frame_p99,
        prices=prices,
        fleet=fleet,
        price=price,
        price_per_hour=price_per_hour,
        watts=watts,
        host_price=host_price,
        host_watts=host_watts,
        devices_per_host=devices_per_host,
        max_sources=max_sources,
        slices=slices,
        electricity=electricity,
        years=years,
        headroom=headroom,
        spares=spares,
        claimed_rate=claimed_rate,
        claimed_by=claimed_by,
    )
    pythons = o.runtime_pythons(runtime)
    how = Measuring(
        measure=measure, address=address, runtimes=pythons, samples=samples, passes=passes
    )
    measure_missing(how, store, options, where, run, allow_unchecked)
    answer = recommend(store, options, where, run, allow_unchecked)
    show(answer, output, configurations, details)
    if answer.failure:
        raise NothingToDo(answer.failure)
