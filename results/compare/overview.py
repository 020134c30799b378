"""Models against devices: a line for each model, from the cells of a comparison by device."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from agents.worker.contract import Status
from results.rows import grouped
from results.schema import Row


@dataclass(frozen=True)
class Overview:
    """Each line holds the cells of one case, by candidate, for the devices that have one."""

    devices: list[str]  # The candidates' names, with the baseline first.
    lines: list[dict[str, Row]]


def models_against_devices(cells: Sequence[Row]) -> Overview:
    """Choose a case for each model: the one that most devices ran, at the least batch, the fastest.

    It is of the file that ran last. A device that did not run that case gets a further line, so
    that none is missing for a model.
    """
    lines = []
    for of_model in grouped(cells, lambda cell: cell["model"]):
        cases = [{c["candidate"]: c for c in own} for own in grouped(of_model, lambda c: c["case"])]
        shown: set[str] = set()
        dated = (cell for cell in of_model if _has_time(cell) and cell["model_hash"])
        by_age = sorted(dated, key=lambda cell: cell["started_at"])
        newest = by_age[-1]["model_hash"] if by_age else None
        cases.sort(
            key=lambda case: (newest not in (c["model_hash"] for c in case.values()), _rank(case))
        )
        for number, case in enumerate(cases):
            if not number or _measured(case).keys() - shown:
                lines.append(case)
                shown.update(_measured(case))
    baselines = {cell["baseline"] for cell in cells}
    names = dict.fromkeys(cell["candidate"] for cell in cells)
    return Overview(sorted(names, key=lambda name: name not in baselines), lines)


def _measured(case: dict[str, Row]) -> dict[str, float]:
    return {cell["candidate"]: cell["median_ms"] for cell in case.values() if _has_time(cell)}


def _has_time(cell: Row) -> bool:
    return cell["status"] == Status.OK and bool(cell["median_ms"])


def _rank(case: dict[str, Row]) -> tuple[float, ...]:
    cell, times = next(iter(case.values())), _measured(case)
    # Among cases that tie, one without special settings comes first.
    special = len((cell["work"] or "").split())
    return -len(times), special, cell["batch"] or math.inf, math.prod(times.values())
