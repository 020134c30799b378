"""What `run` is asked to do, and the one way in which every run ends."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from harness import trace as timeline
from harness.campaign.campaign import Campaign
from harness.campaign.flags import CampaignSource, load_campaign
from harness.campaign.options import RUN_OPTIONS, from_keywords
from harness.cluster.fleet import Where
from harness.run import campaign as running
from harness.run import recheck
from harness.run.campaign import Detached
from harness.run.commands import deadline_of, hosts_of, run_summary, show_run, succeeded
from harness.run.notify import Webhook, telling_errors, webhook_of
from harness.run.outcome import outcome_message
from harness.run.progress import Progress, live_progress
from harness.run.recheck import Suspects
from harness.ssh.gateway import gateway
from results.check.findings import CheckResult
from results.check.options import CheckOptions
from results.check.views import show_check
from results.errors import InputError
from results.output import Format, say
from results.schema import Row
from results.store import Store, records


@dataclass(frozen=True)
class RunRequest:
    """A validated `run`. `gate` holds the options of `--check`, if that was given."""

    campaign: Campaign
    store: Path
    hosts: Where
    resume: bool = False
    deadline: float | None = None  # A reading of `time.monotonic`.
    gate: CheckOptions | None = None
    webhook: Webhook | None = None
    trace: Path | None = None

    def notifying_errors(self) -> contextlib.AbstractContextManager[None]:
        return telling_errors(self.webhook, self.campaign.name)


@dataclass(frozen=True)
class Ending:
    """How a run ended: its rows, and the gate's result if it was checked."""

    run_id: str
    rows: list[Row]
    check: CheckResult | None = None
    cancelled: bool = False

    @property
    def exit_status(self) -> int:
        gate = self.check.outcome.exit_status if self.check else 0
        return gate or (0 if succeeded(self.rows) and not self.cancelled else 1)

    def show(self, store: Path, output: Format) -> None:
        if self.check:
            say(run_summary(self.rows, store))
            show_check(self.check, output)
        else:
            show_run(self.rows, store, output)


def trace_file(given: str | os.PathLike[str] | None) -> Path | None:
    """Return the file of `--trace`, which the process that carries the run out will write."""
    if given is not None and gateway.get():
        raise InputError(
            "--trace cannot follow a run at an ssh:// address, which the host carries out. "
            "Run the command on the host, or leave --trace out"
        )
    return timeline.writable(given)


def run(source: CampaignSource, store: Path, **keywords: Any) -> pd.DataFrame:
    """Run a campaign, and return its rows. A job that fails is a row, not an exception.

    The keywords are the options of `trtfleet run`, as in `passes=3, deadline="6h"`. Progress shows
    in a notebook or a terminal, and nowhere else.
    """
    trace = keywords.pop("trace", None)
    options = from_keywords(keywords, RUN_OPTIONS)
    webhook, resume = webhook_of(options.get("--notify")), bool(options.get("--resume"))
    with telling_errors(webhook, Path(source).stem if isinstance(source, str | Path) else "A run"):
        deadline, campaign = deadline_of(options), load_campaign(source, options)
        hosts, trace = hosts_of(options), trace_file(trace)
        request = RunRequest(campaign, store, hosts, resume, deadline, None, webhook, trace)
    with live_progress(log_lines=False) as progress:
        ending = carry_out(request, progress)
    return Store.open(store).measurements(ending.run_id)


def carry_out(
    request: RunRequest,
    progress: Progress | None = None,
    detached: Detached | None = None,
    began: float | None = None,
) -> Ending:
    """Measure and end the run. With no `progress`, it shows on standard error.

    `began` is when the command started, as a reading of `time.monotonic`, for the trace.
    """
    if ssh := gateway.get():  # The host's detached run is the one that passes through `end_run`.
        return ssh.carry_out(request, progress)
    campaign, hosts, deadline = request.campaign, request.hosts, request.deadline

    def remeasure(store: Store, suspects: Suspects) -> None:
        with live_progress(instead=progress) as shown:
            recheck.recheck(campaign, store, suspects, hosts, shown, deadline, detached)

    # A detached run's record has its webhook instead.
    with request.notifying_errors(), timeline.tracing(request.trace):
        if began:
            timeline.add(timeline.COMMAND, "start", "start Python and read the campaign", began)
        with live_progress(instead=progress) as shown:
            run_id = running.run_campaign(
                campaign, request.store, hosts, shown, request.resume, deadline, detached
            )
        with timeline.span(timeline.COMMAND, "end", "read and judge the rows"):
            return end_run(request, run_id, remeasure)


def end_run(
    request: RunRequest,
    run_id: str,
    remeasure: Callable[[Store, Suspects], None] | None = None,
    cancelled: bool = False,
) -> Ending:
    """Judge a run whose every measurement has its row. Foreground and detached runs end here."""
    check = None
    if request.gate:
        check = recheck.check_with_rechecks(request.store, run_id, request.gate, remeasure)
    rows = records(Store.open(request.store).measurements(run_id))
    ending = Ending(run_id, rows, check, cancelled)
    if request.webhook:
        request.webhook.post(outcome_message(rows, check, ending.exit_status))
    return ending
