"""Combine the passes of one case into the measured numbers of its row."""

from __future__ import annotations

from collections.abc import Sequence
from statistics import fmean

from agents.sequence import Findings
from agents.worker.contract import CapacityPass, Disturbance, EnergyPass, PacedPass
from agents.worker.timing.stopping import why_enough
from results.columns import PassKind, combine_passes
from results.schema import Row
from results.settings import budget_of
from results.statistics import latency_columns, spreads


def figures(planned: Row, found: Findings) -> Row:
    """Return the measured columns of a planned row: the passes' own, and the derived ones."""
    series, batch, builds = planned["series_id"], planned["batch"], len(found.builds)
    passes = found.passes[series]
    medians = [timed["median_ms"] for timed in passes]
    row: Row = combine_passes(passes)
    row |= latency_columns([timed["samples_ms"] for timed in passes], 1, builds, medians)
    by_build = [medians[build::builds] for build in range(builds)]
    row["build_spread_pct"], row["pass_spread_pct"] = spreads(by_build)
    if row["h2d_ms"] is not None:
        row["host_median_ms"] = row["h2d_ms"] + row["median_ms"] + row["d2h_ms"]
        copies_ms = [timed["copies_mean_ms"] for timed in passes if "copies_mean_ms" in timed]
        row["host_mean_ms"] = row["mean_ms"] + fmean(copies_ms)
    # Streams and devices that overlap keep a rate that no latency tells.
    rate = row["queries_per_s"] or 1000 / row["median_ms"]
    return row | {
        "queries_per_s": rate,
        "samples_per_s": rate * batch if batch else None,
        "builds": builds,
        "stopped_by": why_enough(passes, budget_of(planned), builds),
        "repeated_passes": found.repeats.get(series, 0),
        **_energy(found.energy.get(series, ())),
        **_paced(found.paced.get(series, ())),
        **(_capacity(found.choice["served"], row) if found.choice else {}),
    }


def _energy(passes: Sequence[EnergyPass]) -> Row:
    if not passes:
        return {}
    [metered] = passes
    # The sensor cannot tell another program's energy from ours.
    if "trouble" in metered or metered["disturbed"] == Disturbance.SHARED:
        return {}
    loaded, idle, rate = metered["load_power_w"], metered["idle_power_w"], metered["queries_per_s"]
    return {
        **combine_passes(passes, PassKind.ENERGY),
        "energy_mj": 1000 * loaded / rate,
        "net_energy_mj": 1000 * (loaded - idle) / rate if loaded > idle else None,
    }


def _paced(passes: Sequence[PacedPass]) -> Row:
    if not passes or any("trouble" in paced for paced in passes):
        return {}
    row = combine_passes(passes, PassKind.PACED)
    if row["paced_kept_up"]:
        latency = latency_columns([paced["samples_ms"] for paced in passes], 1)
        kept = ("median_ms", "median_low_ms", "median_high_ms", "p99_ms")
        row |= {f"paced_{key}": latency[key] for key in kept}
    return row


def _capacity(served: CapacityPass, latency: Row) -> Row:
    row: Row = {key: value for key, value in served.items() if key.startswith("capacity_")}
    # One process served the load. The timing passes tell how much processes differ.
    spread = latency["median_high_ms"] / latency["median_ms"]
    row["capacity_low_per_s"] /= spread
    row["capacity_high_per_s"] *= spread
    return row | {"capacity_search_s": served["spent_s"]}
