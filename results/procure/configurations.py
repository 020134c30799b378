"""Choose, from a product's history, the current configurations in which it runs a model."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace

from agents.worker.contract import Status
from results.compare.units import named_by_unit
from results.compare.variants import RANGE
from results.procure.assessment import (
    STATE,
    Configuration,
    PowerSource,
    RowCriteria,
    assessed,
    has_result,
    setup_of,
)
from results.procure.paced import LOAD, PacedRun
from results.rows import grouped, groups_by
from results.schema import Row

# Rows whose compute times are further apart than this do not speak for each other.
_AS_FAST = 1.05


def configurations(rows: Sequence[Row], criteria: RowCriteria) -> list[Configuration]:
    """Return the current configurations among one model's rows on one product, oldest first."""
    at_once = grouped(named_by_unit(rows), concurrency_key)
    seen = [assessed(tuple(together), criteria) for together in at_once]
    latest = [_latest(history) for history in grouped(seen, _series)]
    # A longer run that adds the p99 takes the place of the row without, whatever its profile.
    newest_p99 = {
        setup_of(config.row): i
        for i, config in enumerate(seen)
        if config.has_p99 and not config.is_shared
    }
    order = {id(config): i for i, config in enumerate(seen)}
    current = [c for c in latest if c.has_p99 or newest_p99.get(setup_of(c.row), -1) < order[id(c)]]
    runs: dict[Hashable, list[Configuration]] = {}
    for config in seen:
        if config.speed and not config.is_shared:
            runs.setdefault(_software(config.row), []).append(config)
    current = _as_sustained(_without_shared(current), seen)
    typical = map(_median_device, grouped(_with_smaller_batches(current), _peer))
    return [_with_other_runs(config, runs.get(_software(config.row), [])) for config in typical]


def concurrency_key(row: Row) -> Hashable:
    """Return a key that is equal for the rows of a whole module that ran at once."""
    if not row["concurrency"]:
        return row["measurement_id"]
    same = ("run_id", "host", "machine_id", "runtime", "precision", "profile", "shapes")
    return tuple(row[column] for column in same)


def _engine(config: Configuration) -> Hashable:
    """Return a key that is equal for the batch sizes that one server could run in turn."""
    row = config.row
    unhashed = row["measurement_id"] if row["imported_from"] else (row["run_id"], row["profile"])
    return row["device"], setup_of(row, but=("shapes", "batch")), row["engine_hash"] or unhashed


def _with_smaller_batches(found: Sequence[Configuration]) -> list[Configuration]:
    """Give each configuration the smaller batches of its engine that have a p99."""
    engines = groups_by((config for config in found if config.has_p99), _engine)

    def extended(config: Configuration) -> Configuration:
        if not config.speed or config.capacity_limit_ms:
            return config
        by_batch = {
            other.speed.batch: (other.speed, other.row)
            for other in engines.get(_engine(config), ())
            if other.speed and other.speed.batch < config.speed.batch
        }
        sizes = [by_batch[batch] for batch in sorted(by_batch)]
        speed = replace(config.speed, smaller=tuple(speed for speed, _ in sizes))
        return replace(config, speed=speed, smaller=tuple(row for _, row in sizes))

    return list(map(extended, found))


def _software(row: Row) -> Hashable:
    return setup_of(row), row["backend_version"]


def _series(config: Configuration) -> Hashable:
    """Return a key under which a later row replaces an earlier. Imports have no order in time."""
    row = config.row
    unit = row["measurement_id"] if row["imported_from"] else row["device"]
    return unit, setup_of(row), row["profile"]


def _peer(config: Configuration) -> Hashable:
    """Return a key that is equal for the same configuration on like devices."""
    row = config.row
    ranges = () if config.capacity_limit_ms else RANGE  # A search chooses its own.
    same = ("backend_version", "model_hash", "profile", *ranges)
    return setup_of(row), *(row[c] for c in same), bool(row["imported_from"])


def _latest(history: list[Configuration]) -> Configuration:
    """Return the last conclusive row.

    A shared one replaces no clean one of the same model, and a capacity no lower one for which
    the device was warmed better. With a new backend, any settled capacity does.
    """
    conclusive = [c for c in history if all(map(has_result, c.rows)) or c.has_failed]
    last = (conclusive or history)[-1]
    same = [c for c in conclusive if c.row["model_hash"] == last.row["model_hash"]]
    clean = [config for config in same if not config.is_shared]
    if last.has_failed or not clean:
        return last
    last = clean[-1]
    if not (last.speed and last.capacity_limit_ms):
        return last
    standing = [last]
    for config in reversed(clean):
        alike = last.is_unsettled or config.row["backend_version"] == last.row["backend_version"]
        if config.speed and alike and config.warming > standing[0].warming:
            standing.insert(0, config)
    return min(standing, key=lambda config: config.row["capacity_per_s"])


def _without_shared(found: Sequence[Configuration]) -> list[Configuration]:
    """Drop a shared row where a like device has a clean one of the same configuration."""
    clean = {_peer(config) for config in found if config.speed and not config.is_shared}
    return [c for c in found if c.has_failed or not c.is_shared or _peer(c) not in clean]


def _as_sustained(
    found: Sequence[Configuration], seen: Sequence[Configuration]
) -> list[Configuration]:
    """Slow the bursts of a product that throttles by as much as its sustained rows were slower.

    A configuration with a sustained row has its own factor, and the others have the largest.
    A new version of the model does not cool the device, so outdated rows count too.
    """
    timed = (config for config in seen if not config.capacity_limit_ms)
    clean = [c for c in timed if (c.speed or c.past_speed) and not c.is_shared]
    factors: dict[Hashable, dict[Hashable, float]] = {}
    for setup, runs in groups_by(clean, lambda config: setup_of(config.row)).items():
        if not (sustained := [config.row for config in runs if config.is_sustained]):
            continue
        long, same = sustained[-1], ("model_hash", "backend_version", "device", "profile")
        bursts = [config.row for config in reversed(runs) if not config.is_sustained]
        burst = max(bursts, key=lambda row: [row[c] == long[c] for c in same], default=None)
        factor = 1 + (long["drift_pct"] or 0) / 100
        if burst and burst["model_hash"] == long["model_hash"]:
            ratio = long["median_ms"] / burst["median_ms"]
            # A burst of another engine may be slow for reasons of its own.
            factor = ratio if all(burst[c] == long[c] for c in same) else max(factor, ratio)
        factors.setdefault(_state(long), {})[setup] = factor

    def slowed(config: Configuration) -> Configuration:
        known = factors.get(_state(config.row), {})
        factor = known.get(setup_of(config.row), max(known.values(), default=1))
        if not config.speed or config.is_sustained or factor <= _AS_FAST:
            return config
        return replace(config, speed=config.speed.slower_by(factor), throttling=factor)

    return list(map(slowed, found))


def _state(row: Row) -> Hashable:
    return row["kind"], *(row[column] for column in STATE)


def _median_device(peers: list[Configuration]) -> Configuration:
    """Let the median of like devices stand for them all, with a range that covers them all."""
    wrong = [
        config for config in peers if any(row["status"] == Status.INACCURATE for row in config.rows)
    ]
    usable = [(config.speed.rate, config) for config in peers if config.speed]
    if wrong or not usable:
        return (wrong or peers)[-1]
    rate, middle = sorted(usable, key=lambda pair: pair[0])[(len(usable) - 1) // 2]
    ends = [rate / own * end for own, config in usable for end in config.spread or (1,)]
    return replace(middle, spread=middle.spread and (min(ends), max(ends)))


def _with_other_runs(found: Configuration, others: Sequence[Configuration]) -> Configuration:
    """Add the paced runs and the power that its other runs measured, given oldest first.

    A success counts unless the configuration is slower now, and a failure unless it is faster.
    Now, a device that throttles is as slow as it is when hot.
    """
    if not found.speed or found.capacity_limit_ms:
        return found

    def slowdown(since: Configuration) -> float:
        now, then = (max(row["median_ms"] for row in config.rows) for config in (found, since))
        return now * found.throttling / then

    def key(row: Row) -> Hashable:
        # A run that was too short for a p99 does not replace one that had it.
        short = row["paced_kept_up"] and not row["paced_p99_ms"]
        return row["device"], short, *(row[column] for column in LOAD)

    paced = {
        key(config.row): config for config in others if config.row["paced_kept_up"] is not None
    }
    paced_runs = tuple(
        PacedRun(config.row, slowdown(config) <= _AS_FAST, slowdown(config) >= 1 / _AS_FAST)
        for config in paced.values()
    )
    alike = (
        config
        for config in (found, *reversed(others))
        if 1 / _AS_FAST <= slowdown(config) <= _AS_FAST * found.throttling
    )
    loaded = (
        config.power
        for config in alike
        if config.power and config.power.source == PowerSource.FULL_LOAD
    )
    # The headroom is kept below a rate at which it fell behind.
    rate = min(
        [
            found.speed.rate,
            *(run.rate for run in paced_runs if run.may_rule_out and not run.kept_up),
        ]
    )
    speed = found.speed.at_most(rate)
    return replace(found, speed=speed, power=next(loaded, found.power), paced_runs=paced_runs)
