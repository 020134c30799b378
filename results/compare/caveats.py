"""Why a ratio between two rows may mean less than it seems, or nothing."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, get_args

from agents.worker.settings import Builder, BuilderOptions, defaults_of
from inventory.backends import backend_of
from results.compare.variants import RANGE
from results.rows import DISTURBANCE, disturbance
from results.schema import Row
from results.settings import SettingsColumn, comparable, settings_of, timing_of
from results.shapes import Shape, parse_spec
from results.work import asked_shapes, has_figure, is_capacity

_DIFFERENCES = {
    "model_hash": "the model's content differs",
    "precision_route": "the precision's route differs",
    **dict.fromkeys(RANGE, "the profile's range differs"),
    "builder": "the builder settings differ",
    "timing": "the timing settings differ",
    "cuda_graph": "only one ran as a CUDA graph",
}
COLUMNS = (*_DIFFERENCES, "kind", "family", "precision_share", "capacity_settled", *DISTURBANCE)
_FOLLOWS_AXIS = {
    "precision": ("precision_route",),
    "profile": RANGE,
    "model": ("model_hash", "precision_route", *RANGE),
}
# How our own loop times, in the keys that an imported row has for it.
_OUR_TIMING = {"data_transfers": False, "spin_wait": True, "profiler": False}
# Settings whose absence from an imported row means TensorRT's default.
_DEFAULTED = [
    key
    for key, default in defaults_of(Builder).items()
    if default is None and key in defaults_of(BuilderOptions)
]


def unknowns(row: Row, baseline: Row, by: str) -> str | None:
    """Say why no ratio can be taken, if none can. Two unknowns are not known to be equal."""
    if not (has_figure(row) and has_figure(baseline)):
        side = "the baseline" if has_figure(row) else "this row"
        return f"no ratio: {side} has no {'capacity' if is_capacity(row) else 'median'}"
    if row["shapes"] is None and row["batch"] is None:
        return "no ratio: the shapes are unknown"
    if row["precision"] is None and by != "precision":
        return "no ratio: the precisions are unknown (import again with --precision)"
    return None


def differences(row: Row, other: Row) -> list[str]:
    """List the reasons why two rows of identical devices cannot be pooled."""
    telling = _DIFFERENCES | {"threads": "the number of threads differs"}
    found = (text for key, text in telling.items() if _differs(row, other, key))
    return list(dict.fromkeys([*found, *_other_limit(row, other)]))


def _other_limit(row: Row, other: Row) -> list[str]:
    """A cap is a power mode. But makers also sell one model with different default limits."""
    limits = {side["power_limit_w"] for side in (row, other)} - {None}
    return ["the power limit differs"] if len(limits) > 1 else []


def caveats(row: Row, baseline: Row, by: str) -> list[str]:
    """List all that qualifies the ratio of two rows: disturbances, and then mismatches."""
    sides = (("the candidate", disturbance(row)), ("the baseline", disturbance(baseline)))
    return [*(f"{side} was {what}" for side, what in sides if what), *mismatches(row, baseline, by)]


def mismatches(row: Row, baseline: Row, by: str) -> list[str]:
    """List the ways in which two rows differ besides the axis `by`, or are not what they seem."""
    both = (row, baseline)
    found: list[str] = []
    if row["imported_from"] or baseline["imported_from"]:
        found += _import_mismatches(row, baseline, by)
    expected = _expected_to_differ(row, baseline, by)
    unexpected = (key for key in _DIFFERENCES if key not in expected)
    found += [_DIFFERENCES[key] for key in unexpected if _differs(row, baseline, key)]
    if by == "model" and _sizes(row) != _sizes(baseline):
        found.append("the inputs' shapes differ")
    if timing_of(row)["cold_l2"] != timing_of(baseline)["cold_l2"]:
        found.append("only one was timed with a cold L2 cache")
    if any(side.get("capacity_settled") is False for side in both):
        found.append("a rate was held before power and temperature had settled")
    unused = (side["precision"] for side in both if side["precision_share"] == 0)
    found += [f"no matrix layer of the {name} row ran in {name}" for name in unused]
    for side in both:
        if (side["kind"], side["precision"], side["precision_share"]) == ("cpu", "fp16", None):
            found.append("a CPU computes most fp16 operators in fp32")
    return list(dict.fromkeys(found))


def _sizes(row: Row) -> list[Shape]:
    return sorted(parse_spec(asked_shapes(row) or "").values())


def _differs(row: Row, other: Row, column: str) -> bool:
    if column == "builder" or column == "timing":
        return comparable(column, row[column]) != comparable(column, other[column])
    if column in RANGE and is_capacity(row) and is_capacity(other):
        return False  # Each search chose its own.
    return row[column] != other[column]


def _expected_to_differ(row: Row, baseline: Row, by: str) -> set[str]:
    expected = {*_FOLLOWS_AXIS.get(by, ())}
    if row["kind"] != baseline["kind"]:
        expected.add("cuda_graph")
    if not all(backend_of(side["backend"]).builds_engines for side in (row, baseline)):
        expected.update(RANGE)  # Only an engine has profiles.
    if row["imported_from"] or baseline["imported_from"]:
        expected |= {"builder", "timing"}  # They are compared key by key.
        expected |= {key for key in _DIFFERENCES if None in (row[key], baseline[key])}
    return expected


def _import_mismatches(row: Row, baseline: Row, by: str) -> Iterator[str]:
    both = (row, baseline)
    yield "an imported row has no interval, and its model is matched by name alone"
    if row["shapes"] is None:
        yield "only the batch is known of the shapes"
    if any(side["family"] == "jetson" and not side["power_mode"] for side in both):
        yield "a power mode is unknown"
    for column in get_args(SettingsColumn):
        ours, theirs = (_settings_beside_import(side, column, by) for side in both)
        if not (ours and theirs):
            yield f"the {column} settings of one are unknown"
        elif keys := [key for key in ours if key in theirs and ours[key] != theirs[key]]:
            yield f"{_DIFFERENCES[column]} ({', '.join(keys)})"


def _settings_beside_import(row: Row, column: SettingsColumn, by: str) -> dict[str, Any]:
    """Read a row's builder or timing settings, in terms that trtexec's and ours have in common."""
    settings = settings_of(row, column)
    if settings and column == "timing" and not row["imported_from"]:
        settings.update(_OUR_TIMING)
    if settings and column == "builder":
        settings.update({key: settings.get(key) for key in _DEFAULTED})
        settings["flags"] = None if by == "precision" else sorted(settings.get("flags") or ())
        settings.pop("tf32", None)  # The precision's name tells it.
    return settings
