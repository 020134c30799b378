"""Decide which earlier rows are a row's history.

A series goes by its device's name. But two boards can have one name, and a pod or a Slurm job
has another each night, on the same card or on a like one.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from results.check.builds import Counts, Mask
from results.compare.units import CASE, UNIT, case_of, name_in_host, unit_of
from results.rows import groups_by, names_no_model
from results.schema import Row

# With this many good nights of its own, a unit needs none of the units that went before it.
OWN_NIGHTS = 5
COLUMNS = (
    *("series_id", "campaign", "settings_hash", "model_hash", *UNIT, *CASE),
    *("power_mode", "power_limit_w", "clocks", "threads"),
)


class Accepted(NamedTuple):
    """A night that was made a baseline. The latest acceptance holds, even of an earlier night."""

    order: int
    time: int


NEVER = Accepted(-1, 0)


@dataclass(frozen=True, eq=False)
class Track:
    """The rows of a table that agree in all of `COLUMNS`."""

    row: Row
    positions: Counts
    times: list[int]  # The position of each row's run among all runs.
    good: list[int]  # The times at which it could be a baseline.
    accepted: list[Accepted]

    def before(self, time: int) -> Track:
        count = sum(own < time for own in self.times)
        good = [own for own in self.good if own < time]
        return replace(self, positions=self.positions[:count], times=self.times[:count], good=good)


class Kin(Enum):
    """Whose nights a track holds, as seen from a judged row."""

    OWN = auto()
    NAMESAKE = auto()  # Another unit with the same name.
    PREDECESSOR = auto()  # A like unit, whose place the judged one has taken.


@dataclass(frozen=True)
class Link:
    """A track that is part of a row's history."""

    track: Track
    kin: Kin
    other_limit: bool  # It ran under another power limit.


@dataclass(frozen=True)
class Lineage:
    """A row's history. Where two links have the same night, the later link counts."""

    links: list[Link]
    since: Accepted
    # Its own nights after those of the units whose place it took, once it no longer borrows theirs.
    inherited: Lineage | None = None


def with_foreign_hashes(table: pa.Table, campaign: str | None, pinned: bool) -> pa.Table:
    """Keep the model's hash only where it tells another model of the same name.

    Within the campaign, or in a baseline that the user chose, another hash is another version.
    """
    names = table["campaign"].cast(pa.string()).fill_null("")
    foreign = pc.and_(pc.not_equal(names, campaign or ""), not pinned)
    hashes = pc.if_else(foreign, table["model_hash"].cast(pa.string()), None)
    return table.set_column(table.schema.get_field_index("model_hash"), "model_hash", hashes)


def tracks_of(
    table: pa.Table, times: Counts, good: Mask, accepted: Counts, offset: int
) -> Iterator[Track]:
    """Group rows, which are counted from `offset`. `accepted` has each one's order, or -1."""
    keys = table.select(COLUMNS).unify_dictionaries()
    keys = keys.append_column("row", [np.arange(table.num_rows)])
    found = keys.group_by(list(COLUMNS), use_threads=False).aggregate([("row", "list")])
    for row, listed in zip(found.select(COLUMNS).to_pylist(), found["row_list"], strict=True):
        own = listed.values.to_numpy()
        baselines = [Accepted(accepted[at], times[at]) for at in own[accepted[own] >= 0]]
        good_times = times[own[good[own]]].tolist()
        yield Track(row, own + offset, times[own].tolist(), good_times, baselines)


def lineages(
    rows: Sequence[Row], tracks: Sequence[Track], renames: Mapping[str, str]
) -> list[Lineage]:
    tracks = sorted(tracks, key=_first_time)
    by_series = groups_by(tracks, lambda track: track.row["series_id"])
    renames = _in_force(renames, rows)
    moved = [replace(t, row=_renamed(t.row, renames)) for t in tracks if t.row["model"] in renames]
    by_place = groups_by(moved, lambda track: _place(track.row))
    tracks = [*(track for track in tracks if track.row["model"] not in renames), *moved]
    planned = {row["series_id"] for row in rows}
    left = (t for t in tracks if t.row["series_id"] not in planned and _is_described(t.row))
    by_case = groups_by(left, lambda track: case_of(track.row))
    by_unit = groups_by(tracks, lambda track: (unit_of(track.row), case_of(track.row)))
    found = []
    for row in rows:
        carried = by_place.get(_place(row), []) if moved else []
        related = list(_in_series(row, [*carried, *by_series.get(row["series_id"], [])]))
        if _is_described(row):
            # Its earlier name may now be another's, as when two pods swap their nodes.
            same_unit = by_unit.get((unit_of(row), case_of(row)), [])
            named = (track for track in same_unit if track.row["series_id"] != row["series_id"])
            others = [track for track in named if track.row["series_id"] in planned]
            others += (track for track in by_case.get(case_of(row), []) if track not in carried)
            related += _under_other_names(row, others)
        found.append(_chosen(row, related))
    return found


def replaced(
    last_rows: Sequence[Row], earlier: Sequence[Row], now: Sequence[Row], renames: Mapping[str, str]
) -> set[str]:
    """Return those of the missing series whose work other names do now, on no fewer devices.

    `last_rows` has each missing series' last row, and `earlier` every row of their runs.
    """
    renames, places = _in_force(renames, now), set(map(_place, now))
    moved = (row for row in last_rows if row["model"] in renames)
    carried = {row["series_id"] for row in moved if _place(_renamed(row, renames)) in places}
    last_rows, earlier = ([_renamed(row, renames) for row in rows] for rows in (last_rows, earlier))

    def keys(row: Row) -> list[Hashable]:
        """Its work on any device, on one in the same state, and on its own unit."""
        return [(case_of(row), place) for place in ("any", _state(row), unit_of(row))]

    before = Counter((row["run_id"], key) for row in earlier for key in keys(row))
    after = Counter(key for row in now if unit_of(row) for key in keys(row))

    taken = {(row["run_id"], row["device"]) for row in earlier}
    names = {unit_of(row): row["device"] for row in now}

    def goes_on(row: Row) -> bool:
        as_many, alike, own = (after[key] >= before[row["run_id"], key] for key in keys(row))
        # If its unit took the name of one that has left, only this series shows the loss.
        took_a_name = (row["run_id"], names.get(unit_of(row))) in taken
        return alike or (own and (as_many or not took_a_name))

    return carried | {row["series_id"] for row in last_rows if _is_described(row) and goes_on(row)}


def _in_force(renames: Mapping[str, str], rows: Sequence[Row]) -> dict[str, str]:
    """A model that is measured under its old name has its history under that name."""
    present = {row["model"] for row in rows}
    return {old: new for old, new in renames.items() if old not in present}


def _renamed(row: Row, renames: Mapping[str, str]) -> Row:
    """The user has said that it is the same model, so no hash says otherwise."""
    if row["model"] not in renames:
        return row
    return row | {"model": renames[row["model"]], "model_hash": None, "settings_hash": None}


def _place(row: Row) -> Hashable:
    return row["device"], case_of(row)


def _first_time(track: Track) -> int:
    return track.times[0]


def _is_described(row: Row) -> bool:
    return not (row["imported_from"] or names_no_model(row["device_model"]))


def _state(row: Row) -> Hashable:
    """A card's power mode is its limit, which older rows lack, and which `_chosen` weighs."""
    return None if row["power_limit_w"] else row["power_mode"], row["clocks"], row["threads"]


def _is_same_work(row: Row, other: Row) -> bool:
    """Another campaign may have another model of the same name, or time it in another way."""
    if row["campaign"] is not None and row["campaign"] == other["campaign"]:
        return True
    return all(len({row[key], other[key]} - {None}) < 2 for key in ("settings_hash", "model_hash"))


def _in_series(row: Row, tracks: list[Track]) -> Iterator[tuple[Track, Kin]]:
    """Nights of an unknown unit go with the first unit that is known to have had their name."""
    ours = unit_of(row)
    known = (track.row for track in reversed(tracks) if unit_of(track.row))
    first_units = {other["device"]: unit_of(other) for other in known}
    for track in tracks:
        other = track.row
        if not _is_same_work(row, other):
            continue
        theirs = unit_of(other) or first_units.get(other["device"])
        if not (ours and theirs) or ours == theirs:
            yield track, Kin.OWN
        elif other["device"] != row.get("stored_device", row["device"]):
            yield track, Kin.PREDECESSOR  # Like devices share the series of `one-per-model`.
        elif other["campaign"] == row["campaign"] or not _is_other_product(row, other):
            yield track, Kin.NAMESAKE


def _is_other_product(row: Row, other: Row) -> bool:
    machines = {row["machine_id"], other["machine_id"]} - {None}
    return other["device_model"] != row["device_model"] and len(machines) > 1


def _under_other_names(row: Row, tracks: list[Track]) -> Iterator[tuple[Track, Kin]]:
    ours = unit_of(row)
    for track in tracks:
        other = track.row
        if ours and ours == unit_of(other):
            if _is_same_work(row, other):
                yield track, Kin.OWN
        elif ours and other["campaign"] == row["campaign"] and _state(other) == _state(row):
            yield track, Kin.PREDECESSOR


def _chosen(row: Row, related: list[tuple[Track, Kin]]) -> Lineage:
    """Prefer the unit's own nights. Those with no recorded limit had the first that is recorded."""
    limit = row["power_limit_w"]
    own = sorted((track for track, kin in related if kin is Kin.OWN), key=_first_time)
    first_limit = next(filter(None, (track.row["power_limit_w"] for track in own)), limit)
    links = []
    for track, kin in related:
        theirs = track.row["power_limit_w"] or (first_limit if kin is Kin.OWN else limit)
        links.append(Link(track, kin, bool(limit) and theirs != limit))
    # What was accepted on a predecessor holds for this unit too, unless it ran that night itself.
    inherited = [a for track, kin in related if kin is Kin.PREDECESSOR for a in track.accepted]
    accepted = [night for night in inherited if all(night.time not in t.times for t in own)]
    since = max([NEVER, *accepted, *(night for track in own for night in track.accepted)])
    usable = (link.track for link in links if link.kin is Kin.OWN and not link.other_limit)
    good = [time for track in usable for time in track.good]
    nights = sum(time >= since.time for time in good) if since.time else len(good)
    wanted = {Kin.OWN: True, Kin.PREDECESSOR: nights < OWN_NIGHTS, Kin.NAMESAKE: not nights}

    def closeness(link: Link) -> tuple[bool, ...]:
        other = link.track.row
        alike = (other["series_id"] == row["series_id"], name_in_host(other) == name_in_host(row))
        return link.kin is Kin.OWN, not link.other_limit, bool(link.track.good), *alike

    def lineage_of(links: list[Link]) -> Lineage:
        namesakes = (link.track for link in links if link.kin is Kin.NAMESAKE)
        accepted = (night for track in namesakes for night in track.accepted)
        return Lineage(sorted(links, key=closeness), max([since, *accepted]))

    chosen = lineage_of([link for link in links if wanted[link.kin]])
    forerunners = _before([link for link in links if not wanted[link.kin]], min(good, default=0))
    if not any(time >= since.time for link in forerunners for time in link.track.good):
        return chosen
    return replace(chosen, inherited=lineage_of([*chosen.links, *forerunners]))


def _before(links: list[Link], arrival: int) -> list[Link]:
    """Keep other units' nights before a unit's arrival. A namesake that stayed was not replaced."""
    namesakes = (link.track for link in links if link.kin is Kin.NAMESAKE)
    stayed = {unit_of(track.row) for track in namesakes if track.times[-1] >= arrival}
    return [
        replace(link, track=link.track.before(arrival))
        for link in links
        if link.track.times[0] < arrival and unit_of(link.track.row) not in stayed
    ]
