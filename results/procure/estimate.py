"""Estimate from ordinary rows the capacity that `run --capacity` would measure."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from agents.worker.bisection import highest
from results.errors import InputError
from results.procure.assessment import speed_of, steps_of
from results.procure.load import Demand
from results.procure.server import Speed
from results.procure.simulation import meets_limits
from results.rows import groups_by
from results.schema import Row
from results.settings import timing_of

_LIGHT = 1e-3  # The share of the throughput below which a load counts as none.


def estimated_capacity(rows: Sequence[Row], limit_ms: float, streams: int = 1) -> float:
    """Return the highest Poisson rate whose simulated p99 is within the limit, with no headroom.

    `rows` are of one engine. The server pads to their batch sizes, and the largest is its limit.
    For several streams, give each size's row on that many and its row on one. Without the first,
    streams take turns to compute; without the second, a batch is as slow alone as beside others.
    """
    usable = [row for row in rows if row["median_ms"] and timing_of(row)["streams"] in (1, streams)]
    if not usable:
        raise InputError(f"no row was timed on 1 or on {streams} streams")
    by_batch = groups_by(usable, lambda row: row["batch"] or 1)
    *smaller, full = (_on_streams(by_batch[batch], streams) for batch in sorted(by_batch))
    speed = replace(full, smaller=tuple(smaller))

    def holds(rate: float) -> bool:
        return meets_limits(((Demand("", rate, None, limit_ms), speed),))

    light = _LIGHT * speed.rate
    return highest(holds, light, speed.rate) if holds(light) else 0.0


def _on_streams(rows: Sequence[Row], streams: int) -> Speed:
    """Take a batch's own time from the row on the fewest streams, and its share from the most."""
    alone, *_ = ordered = sorted(rows, key=lambda row: timing_of(row)["streams"])
    steps = steps_of(alone)._replace(busy_ms=steps_of(ordered[-1]).busy_ms)
    speed = speed_of([alone])
    return replace(speed, rate=steps.rate(speed.batch, streams), lanes=streams, steps=steps)
