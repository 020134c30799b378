"""Find out whether a cost that was not given could reverse the order of two offers."""

from __future__ import annotations

from dataclasses import dataclass

from results.procure.costs import HOURS_A_YEAR, Cost, Payment
from results.procure.load import Load, Product, Terms


@dataclass(frozen=True)
class Bill:
    """An offer's cost, and what it takes to tell which parts of it are missing."""

    product: Product
    terms: Terms
    way: Payment
    cost: Cost

    @property
    def unpriced_hosts(self) -> int:
        return self._hosts if self.terms.host_price is None else 0

    @property
    def unmetered_hosts(self) -> int:
        return self._hosts if self.terms.host_watts is None else 0

    @property
    def _hosts(self) -> int:
        return self.cost.hosts if self.way == Payment.BUY and self.product.needs_host else 0


def break_evens(leader: Bill, rival: Bill, gap: float, load: Load) -> list[str]:
    """Say how high each missing cost must be to close the `gap` by itself, if it can.

    A host that has no price is taken to cost the same for both, and so is a unit's unknown power.
    """
    found, hours = [], load.years * HOURS_A_YEAR

    def over(amount: float, unit: str = "") -> str:
        digits = ",.0f" if amount >= 100 else ".2f" if amount >= 0.1 else ".2g"
        return f"over {amount:{digits}}{unit}" if amount else "anything"

    if (hosts := leader.unpriced_hosts - rival.unpriced_hosts) > 0:
        found.append(f"a host costs {over(gap / hosts)} (--host-price)")
    if load.electricity and (hosts := leader.unmetered_hosts - rival.unmetered_hosts) > 0:
        watts = 1000 * gap / (hosts * hours * load.electricity)
        found.append(f"a host draws {over(watts, ' W')} (--host-watts)")
    if load.electricity is None and leader.way == Payment.BUY:
        ours = leader.cost.watts
        theirs = 0 if rival.way == Payment.RENT else rival.cost.watts
        if ours is not None and theirs is not None:
            if ours > theirs:
                price = 1000 * gap / ((ours - theirs) * hours)
                found.append(f"a kWh costs {over(price)} (--electricity)")
            elif leader.unmetered_hosts > rival.unmetered_hosts:
                found.append(f"electricity adds {over(gap)} (--electricity, --host-watts)")
        elif (
            rival.way == Payment.RENT
            or leader.cost.units > rival.cost.units
            or leader.unmetered_hosts > rival.unmetered_hosts
        ):
            found.append(f"electricity adds {over(gap)} (--electricity)")
    return found
