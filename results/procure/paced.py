"""Decide whether a measurement under paced requests confirms another load, or rules it out."""

from __future__ import annotations

from dataclasses import dataclass

from results.procure.load import Demand
from results.schema import Row

# Steady sources are taken to arrive in the first way, and a bare rate in the second.
STAGGERED, POISSON = "staggered", "poisson"
LOAD = ("paced_sources", "paced_fps", "paced_arrivals")
ROUNDING = 1 + 1e-9  # A figure that equals its limit meets it, despite floating point.
# On an H100, the GPU idles for 12 µs between two slots' batches, and a launch takes the host 8.
_HANDOVER_MS = 0.02


@dataclass(frozen=True)
class PacedRun:
    """A row that was measured under paced requests. Its methods take one server's demand."""

    row: Row
    may_confirm: bool = True  # False if the configuration has become slower since.
    may_rule_out: bool = True  # False if it has become faster.

    @property
    def rate(self) -> float:
        return self.row["paced_sources"] * self.row["paced_fps"]

    @property
    def kept_up(self) -> bool:
        return self.row["paced_kept_up"]

    @property
    def load(self) -> str:
        sources, fps, arrivals = (self.row[column] for column in LOAD)
        return f"{sources} {arrivals} {'source' if sources == 1 else 'sources'} at {fps:.10g} fps"

    def covers(self, demand: Demand) -> bool:
        """Tell whether it kept up with at least that load. Only Poisson covers random arrivals."""
        if demand.sources is None:
            harsher = self.row["paced_arrivals"] == POISSON and demand.rate <= self.rate * ROUNDING
        else:
            harsher = demand.sources <= self.row["paced_sources"]
            harsher &= demand.rate / demand.sources <= self.row["paced_fps"] * ROUNDING
        return self.may_confirm and self.kept_up and harsher

    def confirms(self, demand: Demand, slow_end: bool = False) -> bool:
        """Tell whether it covers the demand within the p99 limit."""
        if not self.covers(demand) or demand.p99_ms is None:
            return self.covers(demand)
        row, p99 = self.row, self.row["paced_p99_ms"]
        if p99 is None:
            return False
        if slow_end and row["paced_median_ms"] and row["paced_median_high_ms"]:
            p99 *= row["paced_median_high_ms"] / row["paced_median_ms"]
        if row["paced_arrivals"] not in (STAGGERED, POISSON) and (row["batch"] or 1) > 1:
            # Frames that come together share a batch. Out of step, one may just miss it.
            p99 += tail_ms(row)
        return p99 <= demand.p99_ms * ROUNDING

    def rules_out(self, demand: Demand) -> str | None:
        """Say how it failed under a load that was no harder, if it did."""
        if not self.may_rule_out or self.rate > demand.rate * ROUNDING:
            return None
        if not self.kept_up:  # A queue that grows has full batches, however the requests arrive.
            return f"it did not keep up with {self.load}"
        if demand.sources is None:
            kinder = self.row["paced_arrivals"] in (STAGGERED, POISSON)
        else:
            kinder = self.row["paced_arrivals"] == STAGGERED
            kinder &= self.row["paced_sources"] <= demand.sources
        name = "p99" if self.row["paced_p99_ms"] else "median"
        ms = self.row[f"paced_{name}_ms"]
        if kinder and ms and demand.p99_ms and ms > demand.p99_ms * ROUNDING:
            return f"its {name} was {ms:.4g} ms with {self.load}"
        return None


def copies_ms(row: Row) -> float:
    """Return the time to copy one batch to the device and back, or 0 if it was not measured."""
    return (row["h2d_ms"] or 0) + (row["d2h_ms"] or 0)


def handover_ms(row: Row) -> float:
    """Return what a served batch takes beyond its copies and a compute that was timed in a loop."""
    return _HANDOVER_MS if copies_ms(row) else 0


def tail_ms(row: Row) -> float:
    """Return the time in which a server answers a slow batch."""
    compute_ms: float = row["p99_ms"] or row["p90_ms"] or row["median_ms"]
    return compute_ms + copies_ms(row) + handover_ms(row)
