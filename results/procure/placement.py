"""Place the models of a load on a Jetson's GPU and DLA cores, which run at the same time."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from results.compare.units import name_in_host
from results.procure.assessment import Configuration, Contention, speed_of
from results.schema import Row

_MODE = ("power_mode", "clocks")


@dataclass(frozen=True)
class Place:
    """Where on a module a model runs."""

    name: str  # As in `dla0`.
    device: str  # The device at which it takes its turn.
    slowdown: float = 1  # By the work of the other devices.


def for_placing(found: Sequence[Configuration], rows: Sequence[Row]) -> list[Configuration]:
    """Add to one model's configurations what it takes to place them. `rows` are the product's.

    A device that was timed only in a busy module gets a configuration of that row.
    """
    cores = tuple(sorted({name_in_host(row) for row in rows if row["kind"] == "dla"}))
    usable = [c for c in found if c.speed and not c.capacity_limit_ms]
    alone = {_case(c.row): c.row for c in usable if len(c.rows) == 1 and not c.is_shared}
    modules = [config for config in usable if len(config.rows) > 1]
    slowest = {
        _case(row): replace(
            module, rows=(row,), speed=speed_of([row]).slower_by(module.throttling), smaller=()
        )
        for module in modules
        for row in sorted(module.rows, key=lambda row: row["median_ms"])
        if _case(row) not in alone
    }

    def contention(config: Configuration) -> Contention | None:
        alike = [m for m in modules if all(m.row[c] == config.row[c] for c in _MODE)]
        factors = tuple(
            (row["kind"], row["median_ms"] / alone[_case(row)]["median_ms"])
            for module in alike
            for row in module.rows
            if _case(row) in alone and not module.is_shared
        )
        power = max(filter(None, (m.power for m in alike)), key=lambda p: p.watts, default=None)
        return Contention(factors, power) if factors or config.row["concurrency"] else None

    return [replace(c, cores=cores, contention=contention(c)) for c in (*found, *slowest.values())]


def over_all_cores(found: Sequence[Configuration]) -> Iterator[Configuration]:
    """Yield each good configuration of one DLA core again, with all cores sharing its requests."""
    for config in found:
        count = len(config.cores)
        on_a_core = len(config.rows) == 1 and config.row["kind"] == "dla" and count > 1
        unfit = config.capacity_limit_ms or config.is_shared or leans_on_the_gpu(config)
        if on_a_core and config.speed and config.has_p99 and not unfit:
            yield replace(
                config,
                split=count,
                speed=config.speed.on_devices(count),
                paced_runs=tuple(replace(run, may_confirm=False) for run in config.paced_runs),
            )


def placements(chosen: Sequence[Configuration]) -> list[tuple[Place, ...]]:
    """List the different ways to place the models. An empty one has them take turns on the unit."""
    if any(config.row["family"] != "jetson" or len(config.rows) > 1 for config in chosen):
        return [()]
    if len({config.split for config in chosen if config.row["kind"] == "dla"}) > 1:
        return []  # Models share all of the cores, or have one each.
    choices = map(_possible_places, chosen)
    different: dict[tuple[int, ...], tuple[str, ...]] = {}
    for names in itertools.product(*choices):  # The cores are alike.
        different.setdefault(tuple(map(names.index, names)), names)
    return [_placed(chosen, names) for names in different.values()]


def _possible_places(config: Configuration) -> Sequence[str]:
    if config.row["kind"] != "dla":
        return [name_in_host(config.row)]
    return ["+".join(config.cores)] if config.split > 1 else config.cores


def leans_on_the_gpu(config: Configuration) -> bool:
    """Tell whether layers of it fall back to the GPU, at a cost that no whole module has shown."""
    return bool(config.row["fallback_layers"]) and not config.contention


def _placed(chosen: Sequence[Configuration], names: Sequence[str]) -> tuple[Place, ...]:
    """Each is slowed by the most that a busy module slowed its kind of device, with any model."""
    devices = [
        "gpu" if config.row["kind"] == "gpu" or leans_on_the_gpu(config) else name
        for config, name in zip(chosen, names, strict=True)
    ]
    seen = [pair for config in chosen if config.contention for pair in config.contention.factors]

    def slowdown(row: Row) -> float:
        if (len(set(devices)) == 1 and chosen[0].split == 1) or row["concurrency"]:
            return 1
        return max([1, *(factor for kind, factor in seen if kind == row["kind"])])

    return tuple(map(Place, names, devices, (slowdown(config.row) for config in chosen)))


def _case(row: Row) -> tuple[object, ...]:
    return tuple(row[c] for c in ("kind", *_MODE, "backend", "precision", "shapes"))
