"""Read what a store's earlier runs say about a run's series: values, rechecks and acceptances."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial
from operator import methodcaller

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from agents.worker.contract import Fault, Status, TimingCache
from results.check import lineage, rules
from results.check.builds import Counts, Mask, Numbers
from results.check.lineage import NEVER, Accepted, Kin, Lineage, Link, Track
from results.check.rules import CONDITIONS, METRICS, VERSION_COLUMNS, WORKED, Rechecks
from results.columns import COLUMNS
from results.compare.units import unit_of
from results.procure.paced import LOAD
from results.rows import DISTURBANCE, SHARED
from results.schema import Row
from results.select import distinct
from results.statistics import NEW_TIMINGS, OLD_TIMINGS
from results.store import Store
from results.work import is_capacity, work_of

_WATCHED = [metric.column for metric in METRICS]
STATE = ["run_id", "series_id", "status", "fault", "engine_bytes"]


@dataclass(frozen=True)
class History:
    """The earlier nights of some series, as arrays with a row a series and a column a run."""

    runs: list[str]
    # Each metric's column as the gate judged it, which for a rechecked night is the rechecks'
    # median. It is NaN where another program on the device may have raised it.
    values: dict[str, Numbers]
    held: dict[str, Mask]  # For each condition's column, the nights on which it was good.
    # Nights with the same number ran one engine, and 0 is that of the judged row. A night that was
    # judged by its rebuilds has a number of its own.
    engine: Counts
    # As `engine`, with a last column for the judged row, but equal for engines of one timing cache.
    kernels: Counts
    backend: Counts  # An index into `backends`, or -1 where the series did not work.
    backends: list[str | None]
    measured: Mask  # The series was in the run, and its device was not lost.
    shared: Mask  # Another program used the device.
    shared_speed: Numbers  # The latency, or a capacity row's capacity, on the shared nights.
    outdated: Mask  # The model or the backend's version was not that of the judged row.
    source: Counts  # An index into `tracks`, or -1 where there is no row.
    tracks: list[Track]
    borrowed: Mask  # Another unit of the same hardware measured it.
    other_terms: Mask  # The card's power limit, or the timing's load, was not the judged row's.
    since_accepted: Mask  # No later night was accepted as the baseline.
    # The position of each run, and of the judged one, counting old runs that were not read.
    times: Counts
    # The same, led by the nights of the units that were replaced, if any row has such nights.
    inherited: History | None = None

    def series_on(self, index: int, night: int) -> str:
        """Return the series that a night of a row's history is stored under."""
        return self.tracks[self.source[index, night]].row["series_id"]

    def units_on(self, index: int, nights: Mask) -> int:
        return len({unit_of(self.tracks[track].row) for track in self.source[index, nights]})


def read_history(
    store: Store,
    rows: Sequence[Row],
    earlier: list[str],
    baselines: Collection[str] = (),
    pinned: bool = False,
    renames: Mapping[str, str] | None = None,
) -> History:
    """Read the rows' nights from the latest `earlier` runs that hold any, and from `baselines`.

    If those are `pinned`, a unit's own nights in other runs do not replace them. `renames` has the
    present name of each model that had another.
    """
    accepted = store.tables["baselines"].read(earlier).sort_by("accepted_at")
    related = partial(lineage.lineages, rows, renames=renames or {})
    campaign = rows[0]["campaign"] if rows else None
    table, tracks, times = _read_nights(
        store, campaign, related, earlier, baselines, pinned, accepted
    )
    lineages = related(tracks)
    arranged = partial(_arranged, store, rows, earlier, accepted, table, times)
    if pinned or not any(own.inherited for own in lineages):
        return arranged(lineages)
    inherited = arranged([own.inherited or own for own in lineages])
    return replace(arranged(lineages), inherited=inherited)


def _arranged(
    store: Store,
    rows: Sequence[Row],
    earlier: list[str],
    accepted: pa.Table,
    table: pa.Table,
    times: Counts,
    lineages: Sequence[Lineage],
) -> History:
    """Put the nights of each row's lineage, which are rows of `table`, into arrays."""
    links = [(index, link) for index, found in enumerate(lineages) for link in found.links]
    tracks = list(dict.fromkeys(link.track for _, link in links))
    sizes = [len(link.track.positions) for _, link in links]
    positions = np.concatenate([np.zeros(0, int), *(link.track.positions for _, link in links)])
    used, night = np.unique(times[positions], return_inverse=True)
    runs = [earlier[time] for time in used]
    of_row = np.repeat(np.array([index for index, _ in links], int), sizes)
    # Each cell's row of `table`, and its link. Where there is none, -1 picks the filler.
    cells, link_of = np.full((2, len(rows), len(runs)), -1)
    cells[of_row, night], link_of[of_row, night] = positions, np.repeat(range(len(links)), sizes)

    def as_matrix(values: np.ndarray, fill: object) -> np.ndarray:
        return np.append(values, np.array([fill], values.dtype))[cells]

    def of_links(read: Callable[[Link], object], fill: object) -> np.ndarray:
        return np.array([*(read(link) for _, link in links), fill])[link_of]

    numbers = {track: number for number, track in enumerate(tracks)}
    source = of_links(lambda link: numbers[link.track], -1)
    names = {name: n for n, name in enumerate({track.row["series_id"] for track in tracks})}
    series = of_links(lambda link: names[link.track.row["series_id"]], -1)
    loads, own_loads = _numbered_loads(table, rows)
    other_terms = (cells >= 0) & (as_matrix(loads, -1) != own_loads[:, None])
    other_terms |= of_links(lambda link: link.other_limit, False)
    ok = as_matrix(_equals(table["status"], Status.OK), False)
    shared = pc.match_substring(table["conditions"], SHARED).fill_null(False).to_numpy()
    shared = as_matrix(shared, False)
    values = {name: as_matrix(table[name].to_numpy(), np.nan) for name in _WATCHED}
    values = {name: np.where(ok, matrix, np.nan) for name, matrix in values.items()}
    searched = np.array([*map(is_capacity, rows)], bool)[:, None]
    speed = np.where(searched, values[rules.CAPACITY.column], values[rules.LATENCY.column])
    shared_speed = np.where(shared, speed, np.nan)
    paced = {name: as_matrix(table[name].to_numpy().astype(object), None) for name in LOAD}
    paced_now = {name: np.array([row[name] for row in rows], object)[:, None] for name in LOAD}
    held = {
        c.column: as_matrix(_equals(table[c.column], c.good), False)
        & rules.bears_on(c, paced, paced_now)
        for c in CONDITIONS
    }
    for metric in METRICS:
        values[metric.column][shared & metric.raised_by_sharing] = np.nan
    hashes = table["engine_hash"].unique()
    engine = as_matrix(1 + pc.index_in(table["engine_hash"], hashes).to_numpy(), 0)
    own_engine = pc.index_in(pa.array([row["engine_hash"] for row in rows], pa.string()), hashes)
    engine[engine == 1 + own_engine.fill_null(-1).to_numpy()[:, None]] = 0
    cache = as_matrix(table["timing_cache"].to_numpy(), None)
    for column, name, run, median, rebuilt in _recheck_medians(store, runs):
        at = runs.index(run)
        own = ok[:, at] & (series[:, at] == names.get(name, -2))
        values[column][own, at] = median
        if rebuilt:
            engine[own, at] = 1 + len(hashes) + at
            cache[own, at] = NEW_TIMINGS  # The rechecks' timings overrule the cached ones.
    for metric in METRICS:
        usable = rules.bears_on(metric, paced, paced_now)
        values[metric.column] = np.where(usable, values[metric.column], np.nan)
    cache = np.column_stack([cache, np.array([row.get("timing_cache") for row in rows], object)])
    if (cache == TimingCache.REUSED).any():
        retimed = _retimed(store, earlier, hashes)
        for words, found in zip(cache, lineages, strict=True):
            ids = {link.track.row["series_id"] for link in found.links}
            _begin_timings(words, used, [time for name in ids for time in retimed.get(name, ())])
    backends = table["backend"].unique()
    backend = np.where(_worked(table), pc.index_in(table["backend"], backends).to_numpy(), -1)
    outdated = np.zeros(cells.shape, bool)
    for column in VERSION_COLUMNS:  # An unknown value agrees with any.
        judged = pa.array([row[column] for row in rows], pa.string())
        differs = pc.not_equal(table[column].take(positions), judged.take(of_row))
        counted = positions == cells[of_row, night]
        outdated[of_row[counted], night[counted]] |= differs.fill_null(False).to_numpy()[counted]
    ends = np.append(used, len(earlier))
    unread = ends - np.searchsorted(np.unique(times), ends)
    since = _baseline_starts(rows, lineages, accepted, table, earlier)
    return History(
        runs=runs,
        values=values,
        held=held,
        engine=engine,
        kernels=kernels_of(engine, cache),
        backend=as_matrix(backend, -1),
        backends=backends.to_pylist(),
        measured=as_matrix(~unmeasured(table), False),
        shared=shared,
        shared_speed=shared_speed,
        outdated=outdated,
        source=source,
        tracks=tracks,
        borrowed=of_links(lambda link: link.kin is not Kin.OWN, False),
        other_terms=other_terms,
        since_accepted=used >= since[:, None],
        times=np.arange(len(runs) + 1) + unread,
    )


def _numbered_loads(table: pa.Table, rows: Sequence[Row]) -> tuple[Counts, Counts]:
    """Give the table's rows, and `rows`, equal numbers where they were timed under one load."""
    texts, of_night = distinct(table["timing"])
    loads = [repr(work_of(row).load) for row in (*({"timing": text} for text in texts), *rows)]
    numbers = np.unique(loads, return_inverse=True)[1]
    return numbers[of_night], numbers[len(texts) :]


def kernels_of(engine: Counts, cache: np.ndarray) -> Counts:
    """Give an engine that reused timings the number of the last that began a timing cache.

    `cache` holds each night's `timing_cache`, and then that of the judged row.
    """
    engine = np.pad(engine, ((0, 0), (0, 1)))
    began = np.where(cache == NEW_TIMINGS, np.arange(engine.shape[1]), -1)
    began = np.maximum.accumulate(began, axis=1)
    first = np.where(began < 0, engine.max(initial=0) + 1, np.take_along_axis(engine, began, 1))
    return np.where(np.logical_or.reduce([cache == word for word in OLD_TIMINGS]), first, engine)


def _retimed(store: Store, earlier: list[str], known: pa.Array) -> dict[str, list[int]]:
    """Return when each series' kernels were timed anew, for an engine that is not a `known` one.

    That was in a recheck, or on a night that was not read. Unseen, its luck would pass for a drift.
    """
    times, found = {run: time for time, run in enumerate(earlier)}, defaultdict(list)
    columns = ["run_id", "series_id", "engine_hash", "timing_cache"]
    for name, word in (("measurements", TimingCache.NEW), ("rechecks", TimingCache.NONE)):
        unseen = (pc.field("timing_cache") == word) & ~pc.field("engine_hash").isin(known)
        table = store.tables[name].scan(earlier, columns, True, methodcaller("filter", unseen))
        for row in table.select(columns[:2]).to_pylist():
            found[row["series_id"]].append(times[row["run_id"]])
    return found


def _begin_timings(cache: np.ndarray, times: Counts, retimed: list[int]) -> None:
    """Mark as new the first night of a series that used the host's timings after each `retimed`."""
    nights = np.flatnonzero((cache == TimingCache.NEW) | (cache == TimingCache.REUSED))
    after = np.searchsorted(np.append(times, np.inf)[nights], retimed, "right")
    cache[nights[after[after < len(nights)]]] = NEW_TIMINGS


def _read_nights(
    store: Store,
    campaign: str | None,
    related: Callable[[Sequence[Track]], list[Lineage]],
    earlier: list[str],
    baselines: Collection[str],
    pinned: bool,
    accepted: pa.Table,
) -> tuple[pa.Table, list[Track], Counts]:
    """Return the rows that may be history, their tracks, and each row's index into `earlier`."""
    kept = [*STATE, "backend", "conditions", "engine_hash", *_WATCHED, *VERSION_COLUMNS]
    kept += [*(condition.column for condition in CONDITIONS), "timing_cache", "timing", *LOAD]
    schema = pa.schema({name: COLUMNS[name].type for name in kept})
    tables, tracks, times = list[pa.Table](), list[Track](), np.zeros(0, int)

    def read(runs: list[str]) -> list[Track]:
        nonlocal times
        table = store.table(list(dict.fromkeys([*kept, *lineage.COLUMNS])), runs, encoded=True)
        tables.append(table.select(kept).cast(schema))
        when = pc.index_in(tables[-1]["run_id"], pa.array(earlier, pa.string())).to_numpy()
        eligible = np.array([run in baselines or not pinned for run in earlier], bool)[when]
        good = eligible & _equals(tables[-1]["status"], Status.OK)
        table = lineage.with_foreign_hashes(table, campaign, pinned)
        new = list(lineage.tracks_of(table, when, good, _last_in(tables[-1], accepted), len(times)))
        times = np.append(times, when)
        tracks.extend(new)
        return new

    found, unread = 0, earlier
    while unread and (missing := rules.HISTORY_NIGHTS - found) > 0:
        unread, batch = unread[:-missing], unread[-missing:]
        lineages = related(read(batch))
        found += len({t for own in lineages for link in own.links for t in link.track.times})
    read([run for run in unread if run in baselines])
    return pa.concat_tables(tables), tracks, times


def _baseline_starts(
    rows: Sequence[Row],
    lineages: Sequence[Lineage],
    accepted: pa.Table,
    nights: pa.Table,
    earlier: list[str],
) -> Counts:
    """Return the time from which each row's nights count.

    Accepting a run that lacks a series forgets the series, whichever unit measured it.
    """
    lacking = np.flatnonzero(_last_in(accepted, nights) < 0)
    times = {run: time for time, run in enumerate(earlier)}
    forgotten = {
        row["series_id"]: Accepted(order, times[row["run_id"]])
        for order, row in zip(lacking.tolist(), accepted.take(lacking).to_pylist(), strict=True)
    }
    pairs = zip(rows, lineages, strict=True)
    return np.array([max(own.since, forgotten.get(r["series_id"], NEVER)).time for r, own in pairs])


def _last_in(table: pa.Table, other: pa.Table) -> Counts:
    """Return the last position in `other` of each row's `run_id` and `series_id`, or -1."""

    def keys(rows: pa.Table) -> pa.Array:
        return pc.binary_join_element_wise(rows["run_id"], rows["series_id"], " ").combine_chunks()

    if not (table.num_rows and other.num_rows):
        return np.full(table.num_rows, -1)
    from_end = pc.index_in(keys(table), keys(other)[::-1]).fill_null(other.num_rows)
    return other.num_rows - 1 - from_end.to_numpy()


def _equals(column: pa.ChunkedArray, value: object) -> Mask:
    return pc.equal(column, value).fill_null(False).to_numpy()


def unmeasured(table: pa.Table) -> Mask:
    return _equals(table["fault"], Fault.LOST) | _equals(table["status"], Status.PENDING)


def _worked(table: pa.Table) -> Mask:
    positions = np.arange(table.num_rows)
    numbered = table.select(["status", "fault", "engine_bytes"]).append_column("row", [positions])
    return np.isin(positions, numbered.filter(WORKED)["row"].to_numpy())


def nights_in(table: pa.Table, history: History) -> Mask:
    """Return, for each night of each row, whether `table` has its `series_id` and `run_id`."""
    series = [track.row["series_id"] for track in history.tracks]
    rows, nights = np.nonzero(history.source >= 0)
    cells = {
        "run_id": pa.array(history.runs, pa.string()).take(nights),
        "series_id": pa.array(series, pa.string()).take(history.source[rows, nights]),
    }
    mask = np.zeros(history.source.shape, bool)
    mask[rows, nights] = _last_in(pa.table(cells), table) >= 0
    return mask


def read_rechecks(store: Store, runs: list[str], columns: list[str] | None = None) -> Rechecks:
    table = store.tables["rechecks"].read(runs, columns).sort_by("finished_at")
    found: dict[str, list[Row]] = {}
    for row in table.to_pylist():
        found.setdefault(row["measurement_id"], []).append(row)
    return found


def _recheck_medians(store: Store, runs: list[str]) -> Iterator[tuple[str, str, str, float, bool]]:
    """Yield each undisturbed set's column, series, run and median, and whether it was rebuilt."""
    keys = ["run_id", "series_id", "measurement_id", "finished_at", "engine_hash"]
    rechecks = read_rechecks(store, runs, [*keys, *DISTURBANCE, *_WATCHED])
    for row, *_ in rechecks.values():
        for metric in METRICS:
            repeats = rules.rechecks_of(row, rechecks, metric)
            if repeats and not rules.is_disturbed(row, rechecks, metric):
                median = statistics.median(repeat[metric.column] for repeat in repeats)
                rebuilt = len({repeat["engine_hash"] for repeat in repeats}) > 1
                yield metric.column, row["series_id"], row["run_id"], median, rebuilt


def record_acceptance(store: Store, run_id: str, series: Iterable[str]) -> None:
    """Make the history of these series begin at this run."""
    about = {"run_id": run_id, "accepted_at": datetime.now(UTC)}
    store.append("baselines", run_id, [about | {"series_id": name} for name in series])


def accepted_runs(store: Store, runs: list[str]) -> dict[str, str]:
    """Return, for each series that has one among `runs`, the run that was last accepted."""
    table = store.tables["baselines"].read(runs).sort_by("accepted_at")
    return dict(zip(table["series_id"].to_pylist(), table["run_id"].to_pylist(), strict=True))
