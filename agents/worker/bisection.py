"""Bisect a rate or a factor, for the capacity search and for `procure`'s simulation."""

from __future__ import annotations

import math
from typing import Callable


def highest(
    holds: Callable[[float], bool], low: float, high: float, within: float = 1.005
) -> float:
    """Return the highest value between the two that holds, to a factor of `within`.

    `low` is taken to hold.
    """
    while high > within * low:
        middle = math.sqrt(low * high)
        low, high = (middle, high) if holds(middle) else (low, middle)
    return low
