"""Tell which physical device, or unit, measured a row. Names repeat, and names change."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence

from results.rows import groups_by
from results.schema import Row
from results.work import SEARCH_COLUMNS, asked_shapes

# All that `unit_of` reads.
UNIT = ("device", "device_uuid", "machine_id", "imported_from")
# Rows that agree in these did the same work on the same hardware, whatever it was called.
CASE = (
    *("model", "precision", "profile", "shapes", "input_values", "concurrency"),
    *("kind", "device_model", "runtime", "backend", *SEARCH_COLUMNS),
)


def unit_of(row: Row) -> str | None:
    """Return None if the row does not tell, as an older release's rows of a Jetson do not."""
    if row["imported_from"]:
        return None
    return row["device_uuid"] or (row["machine_id"] and f"{row['machine_id']}/{name_in_host(row)}")


def are_other_units(row: Row, other: Row) -> bool:
    ours, theirs = unit_of(row), unit_of(other)
    return bool(ours and theirs and ours != theirs)


def mark_of(unit: str) -> str:
    """Return what follows `@` in the name of a unit that has a namesake."""
    return unit.partition("/")[0].removeprefix("GPU-").removeprefix("MIG-")[:8]


def name_in_host(row: Row) -> str:
    return (row["device"] or "").rpartition("/")[2]


def case_of(row: Row) -> tuple[Hashable, ...]:
    return tuple(asked_shapes(row) if name == "shapes" else row.get(name) for name in CASE)


def named_by_unit(rows: Sequence[Row], follow_renames: bool = True) -> list[Row]:
    """Give each unit one `device` name of its own in these rows, which are oldest first.

    That is its latest name. Where units share one, each is a `namesake`, and is called as in
    `ubuntu@3fa9c2d1/gpu0`. The row's own name stays in `stored_device`.
    """
    if not any(row["machine_id"] for row in rows):
        return list(rows)
    units = _units(rows)
    in_a_run = {(unit, row["run_id"], row["device"]) for unit, row in zip(units, rows, strict=True)}
    counts = Counter((unit, run) for unit, run, _ in in_a_run)
    # A machine with several agents has several names at once, and each keeps its own.
    at_once = {unit for (unit, _), count in counts.items() if count > 1}
    keys = [
        (unit, None if unit and follow_renames and unit not in at_once else row["device"])
        for unit, row in zip(units, rows, strict=True)
    ]
    latest = {key: row["device"] for key, row in zip(keys, rows, strict=True)}
    sharing = Counter(name for (unit, _), name in latest.items() if unit)
    named = []
    for key, row in zip(keys, rows, strict=True):
        unit, name = key[0], latest[key]
        own: Row = {"device": name, "stored_device": row.get("stored_device", row["device"])}
        if unit and sharing[name] > 1:
            host, _, device = name.rpartition("/")
            own |= {"device": f"{host}@{mark_of(unit)}/{device}", "namesake": True}
        named.append(row | own)
    return named


def _units(rows: Sequence[Row]) -> list[str | None]:
    """A row with no machine goes with its UUID, or else with the unit that then had its name."""
    units = [row["machine_id"] and unit_of(row) for row in rows]
    known = set(units)
    for positions in groups_by(range(len(rows)), lambda i: rows[i]["device"]).values():
        current = next((units[position] for position in positions if units[position]), None)
        for position in positions:
            row = rows[position]
            current = units[position] or current
            if not (units[position] or row["imported_from"]):
                uuid = row["device_uuid"]
                units[position] = uuid if uuid and uuid in known else current
    return units
