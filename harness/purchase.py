"""`procure --measure`, which runs what an answer lacks, for the command and the Python API."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from harness.buying import request
from harness.buying.request import Names, PurchaseOptions, recommend
from results.errors import InputError
from results.output import say
from results.procure.missing import MissingRun
from results.schema import Row


@dataclass(frozen=True, kw_only=True)
class Measuring:
    """The flags that say whether, where and how to measure. `runtimes` has the Python of each."""

    measure: bool = False
    address: str | None = None
    runtimes: Mapping[str, str] | None = None
    samples: Names | Mapping[str, str] = None
    passes: int | str | None = None


def procure(store: Path, **options: Any) -> list[Row]:
    """Return the records of `procure --format json`. It also takes the fields of `Measuring`."""
    how = Measuring(**{f.name: options.pop(f.name) for f in fields(Measuring) if f.name in options})
    asked = PurchaseOptions(**{f.name: options.get(f.name) for f in fields(PurchaseOptions)})
    chosen = options.get("where"), options.get("run"), options.get("allow_unchecked", False)
    measure_missing(how, store, asked, *chosen)
    return request.procure(store, **options)


def measure_missing(
    how: Measuring,
    store: Path,
    options: PurchaseOptions,
    where: Names,
    run: str | None,
    allow_unchecked: bool,
) -> None:
    """If asked to, add to the store what the devices that could still win lack."""
    if not how.measure:
        if any(vars(how).values()):
            raise InputError("--address, --runtime, --samples and --passes need --measure")
        return
    if run:
        raise InputError("--run would leave out what --measure adds. Choose rows with --where")
    if runs := recommend(store, options, where, run, allow_unchecked).to_measure:
        _make_runs(runs, store, how)
    else:
        say("Nothing is missing for the devices that could still win.")


def _make_runs(runs: Sequence[MissingRun], store: Path, how: Measuring) -> None:
    # An answer from stored rows needs none of these, which are slow to import.
    from harness.buying.measure import campaign_of, in_rounds, within_reach
    from harness.cluster.fleet import open_fleet
    from harness.run.commands import hosts_of, run_summary
    from harness.run.request import RunRequest, carry_out

    hosts = hosts_of({"--address": how.address, "--runtime": how.runtimes})
    with open_fleet(hosts) as fleet:
        devices = [device.record() for host in fleet.hosts for device in host.devices]
    runs, passes = within_reach(runs, devices), None if how.passes is None else str(how.passes)
    campaigns = [campaign_of(own, request.entries(how.samples), passes) for own in in_rounds(runs)]
    say("\n".join(dict.fromkeys(f"Measuring {run.label}." for run in runs)))
    for campaign in campaigns:
        say(run_summary(carry_out(RunRequest(campaign, store, hosts)).rows, store))
