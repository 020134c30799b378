"""The command that writes the HTML report."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from harness.cli import options as o


def _cost(flag: str, metavar: str, help: str, **more: Any) -> Any:
    return Option(flag, metavar=metavar, help=f"Cost: {help}", show_default=False, **more)


def report(
    out: Annotated[Path, Option(metavar="FILE", help="The file to write.")] = Path("report.html"),
    where: o.Where = None,
    run: o.Run = None,
    allow_unchecked: Annotated[
        bool, Option("--allow-unchecked", help="Rank rows whose accuracy is not proven.")
    ] = False,
    model: Annotated[o.Many, _cost("--model", "NAME", "a model to serve.")] = None,
    rate: Annotated[o.Many, _cost("--rate", "[MODEL=]N", "samples a second, in all.")] = None,
    sources: Annotated[
        int | None, _cost("--sources", "N", "cameras or other steady sources.", min=1, max=10**9)
    ] = None,
    fps: Annotated[o.Many, _cost("--fps", "[MODEL=]N", "samples a second of each source.")] = None,
    p99: Annotated[o.Many, _cost("--p99", "[MODEL=]TIME", "the limit, as in 20ms.")] = None,
    frame_p99: Annotated[str | None, _cost("--frame-p99", "TIME", "a pipeline's limit.")] = None,
    prices: Annotated[Path | None, _cost("--prices", "FILE", "a CSV file of prices.")] = None,
    fleet: Annotated[Path | None, _cost("--fleet", "FILE", "a fleet file with prices.")] = None,
    electricity: Annotated[str | None, _cost("--electricity", "N", "the price of a kWh.")] = None,
    years: Annotated[str | None, _cost("--years", "N", "how long; by default 3.")] = None,
    headroom: Annotated[str | None, _cost("--headroom", "SHARE", "by default 20%.")] = None,
    spares: Annotated[
        int | None, _cost("--spares", "N", "units to add as spares.", min=0, max=10**9)
    ] = None,
    store: o.StorePath = o.DEFAULT_STORE,
) -> None:
    """Write one HTML file, which works offline, about the latest measurement of each case.

    The flags for cost mean what they do in `procure`.
    """
    from harness.buying.request import PurchaseOptions, report_with_costs
    from results.output import say

    cost = PurchaseOptions(
        model=model,
        rate=rate,
        sources=sources,
        fps=fps,
        p99=p99,
        frame_p99=frame_p99,
        prices=prices,
        fleet=fleet,
        electricity=electricity,
        years=years,
        headroom=headroom,
        spares=spares,
    )
    written = report_with_costs(store, out, cost, where, run, allow_unchecked)
    if written.left_out:
        say(f"Warning: {written.left_out:,} more cases did not fit. Choose with --where or --run")
    say(f"Wrote {out}: {written.shown:,} measurements, {written.size / 1e6:.1f} MB")
