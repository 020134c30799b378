"""The commands that inspect a model, and that plan and run campaigns."""

from __future__ import annotations

import contextlib
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from harness.campaign.options import BY_FLAG, PLAN_OPTIONS, RUN_OPTIONS, Options
from harness.cli import check as c
from harness.cli import options as o
from results.errors import InputError
from results.output import Format, emit, say

if TYPE_CHECKING:
    from harness.cluster.fleet import Where
    from results.schema import Row

_SIZES = ("--dim", "--input", "--shapes", "--samples", "--batch-sizes", "--batch-axis", "--name")


def demo(
    devices: o.Devices = None,
    address: o.Address = None,
    runtime: o.Runtimes = None,
    store: o.StorePath = o.DEFAULT_STORE,
    output: o.Output = Format.TABLE,
) -> None:
    """Time a built-in model at two precisions and in two profiles."""
    from harness.run.commands import demo_campaign, measured_rows, show_run

    with demo_campaign(devices) as campaign:
        rows = measured_rows(campaign, store, where(address, runtime))
    show_run(rows, store, output)
    raise exit_as(rows)


@o.with_options(PLAN_OPTIONS)
def plan(target: o.Targets, options: Options, output: o.Output = Format.TABLE) -> None:
    """List what a run would measure and what it would skip."""
    from harness.campaign.flags import load_campaign
    from harness.run.commands import count_statuses, plan_campaign
    from results.show import show_plan

    rows, engines = plan_campaign(load_campaign(target, options), _hosts(options))
    show_plan(rows, output)
    say(f"{count_statuses(rows)}; engines: {engines}")


@o.with_options(RUN_OPTIONS)
def run(
    target: o.Targets,
    options: Options,
    detach: Annotated[
        bool, typer.Option("--detach", help="Print the run's id, and go on in the background.")
    ] = False,
    trace: Annotated[Path | None, o.output_file("Write the run's timeline, for Perfetto.")] = None,
    check: Annotated[
        bool,
        typer.Option("--check", help="Then judge it as `check` does, measuring suspects again."),
    ] = False,
    baseline: c.Baseline = None,
    candidate: c.Candidate = None,
    threshold: c.Threshold = None,
    strict: c.Strict = False,
    junit: c.JUnit = None,
    summary: c.Summary = None,
    store: o.StorePath = o.DEFAULT_STORE,
    output: o.Output = Format.TABLE,
) -> None:
    """Build, check and time a campaign or some models. Flags overrule the campaign."""
    with contextlib.nullcontext() if detach else _starting_early(options):
        from harness.campaign.flags import load_campaign
        from harness.run import commands
        from harness.run.notify import telling_errors, webhook_of
        from harness.run.request import RunRequest, carry_out, trace_file
        from harness.trace import process_start
        from results.check.options import CheckOptions
        from results.check.views import ci_files_guard

        if not check and any((baseline, candidate, threshold, strict, junit, summary)):
            raise InputError(
                "--baseline, --candidate, --threshold, --strict, --junit and --summary need --check"
            )
        gate = CheckOptions(baseline, candidate, threshold, strict, junit, summary)
        with ci_files_guard(gate):
            webhook = webhook_of(options.get("--notify"))
            with telling_errors(webhook, target[0].stem):  # The campaign has no name yet.
                deadline = commands.deadline_of(options)
                campaign, hosts = load_campaign(target, options), _hosts(options)
                gate.require_baseline_run(store)
                trace = trace_file(trace)
            resume, judged = "--resume" in options, gate if check else None
            request = RunRequest(campaign, store, hosts, resume, deadline, judged, webhook, trace)
            if detach:
                from harness.detached.submit import submit

                return print(submit(request))
            ending = carry_out(request, began=process_start() if trace else None)
            ending.show(store, output)
    raise typer.Exit(ending.exit_status)


def _starting_early(options: Options) -> contextlib.AbstractContextManager[None]:
    """Have Ray start while this process imports what a run needs, if it has that still to do."""
    from harness.cluster.early import starting_early
    from harness.ssh.gateway import gateway

    if "pandas" not in sys.modules and not gateway.get():
        with contextlib.suppress(InputError):  # The run reports it, to its webhook too.
            pythons = o.runtime_pythons(options.get("--runtime"))
            return starting_early(options.get("--address"), pythons)
    return contextlib.nullcontext()


def _hosts(options: Options) -> Where:
    from harness.run.commands import hosts_of

    return hosts_of({**options, "--runtime": o.runtime_pythons(options.get("--runtime"))})


def where(
    address: str | None, runtimes: o.Many, fleet: Path | None = None, wait: str | None = None
) -> Where:
    """Return the hosts that a command's own flags name."""
    return _hosts(
        {"--address": address, "--runtime": runtimes, "--fleet": fleet, "--wait-for-devices": wait}
    )


def exit_as(rows: list[Row]) -> typer.Exit:
    from harness.run.commands import succeeded

    return typer.Exit(0 if succeeded(rows) else 1)


@o.with_options([BY_FLAG[flag] for flag in _SIZES])
def inspect(
    paths: Annotated[
        list[Path],
        typer.Argument(metavar="FILE|FOLDER|GLOB... [CAMPAIGN.yaml]", show_default=False),
    ],
    init: Annotated[
        bool,
        typer.Option("--init", help="Write a starter campaign, by default to NAME.yaml here."),
    ] = False,
    *,
    options: Options,
    output: o.Output = Format.TABLE,
) -> None:
    """List models' inputs. With sizes or samples, min and max are the range that they need."""
    from harness.planning.inspection import inspect_models, split_arguments, write_starter

    models, campaign = split_arguments(paths, init)
    inspection = inspect_models(models, options)
    emit(inspection.inputs, output, inspection.columns)
    say(inspection.summary)
    if init:
        campaign = campaign or Path(f"{inspection.campaign.name}.yaml")
        say(f"Wrote {campaign}. Next: {write_starter(inspection, campaign)}")
    raise typer.Exit(1 if inspection.unusable else 0)
