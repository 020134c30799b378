"""How layers and their comparisons look in a terminal of 80 columns."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from rich.console import Console
from rich.text import Text

from harness.cli.options import Format
from harness.cli.output import cell, emit, printable, say, table
from harness.cli.remarks import heading
from results.layers import breakdown
from results.layers.breakdown import UNATTRIBUTED
from results.layers.compare import Comparison, campaign_lines
from results.layers.mapping import Profile
from results.schema import Row

_CASE = ("model", "device", "backend", "backend_version", "precision", "profile", "shapes")
_IDS = ("run_id", "measurement_id")
_COLUMNS = {
    "layer": ["name", "layer_precision", "ran_on", "ms", "percent"],
    "node": ["name", "operator", "match", "ms", "percent"],
    "operator": ["name", "layers", "match", "ms", "percent"],
    "module": ["name", "layers", "match", "ms", "percent"],
}
_HEADERS = {"layer_precision": "precision", "ran_on": "on", "percent": "%"}
_STYLES = {"faster": "green", "slower": "red"}
_NAME_WIDTH = 120
_NAMED = 10


def show_breakdowns(
    profiles: Sequence[Profile], by: str, depth: int, top: int | None, output: Format
) -> None:
    tables = [_cut(_breakdown(each, by, depth), top if each.statistic else 0) for each in profiles]

    def draw(console: Console) -> None:
        for profile, rows in zip(profiles, tables, strict=True):
            console.print(Text(printable(_title(profile.row)), "bold"))
            shown = [c for c in _COLUMNS[by] if any(row[c] is not None for row in rows)]
            lines = [[_shown(row, column) for column in shown] for row in rows]
            headers = [by if column == "name" else _HEADERS.get(column, column) for column in shown]
            console.print(table(headers, lines, ["layers", "ms", "%"]))
            for line in _summary(profile):
                console.print(Text(printable(line)))
            console.print()

    listed = [
        {**_about(profile), "statistic": profile.statistic, **row}
        for profile, rows in zip(profiles, tables, strict=True)
        for row in rows
    ]
    emit(listed, output, [*_varying(listed, _CASE), *_COLUMNS[by]], draw)
    if output is not Format.TABLE:
        for profile in profiles:
            say("\n".join([_title(profile.row), *_summary(profile)]))


def show_comparisons(comparisons: Sequence[Comparison], output: Format) -> None:
    def draw(console: Console) -> None:
        for each in comparisons:
            console.print(Text(printable("\n".join(_titles(each))), "bold"))
            headers = ["#", "chunk", "baseline", "candidate", "speed-up", "verdict"]
            lines = [_chunk_line(chunk) for chunk in each.chunks]
            console.print(table(headers, lines, ["#", *headers[2:5]]))
            for line in _findings(each):
                console.print(Text(printable(line)))
            for line in campaign_lines(each):
                print(printable(line))  # Never wrapped: they are for pasting.
            console.print()

    listed = [
        {
            **_about(each.baseline, "baseline_"),
            **_about(each.candidate, "candidate_"),
            "statistic": each.baseline.statistic,
            **chunk,
        }
        for each in comparisons
        for chunk in each.chunks
    ]
    case = _varying(listed, [f"candidate_{column}" for column in _CASE])
    times = ["baseline_ms", "candidate_ms", "speedup", "verdict"]
    reformats = ["baseline_reformat_ms", "candidate_reformat_ms"]
    emit(listed, output, [*case, "chunk", "name", *times, *reformats], draw)
    if output is not Format.TABLE:
        for each in comparisons:
            say("\n".join([*_titles(each), *_findings(each), *campaign_lines(each)]))


def _breakdown(profile: Profile, by: str, depth: int) -> list[Row]:
    if by == "module":
        return breakdown.by_module(profile, depth)
    views = {"layer": breakdown.by_layer, "node": breakdown.by_node}
    return views.get(by, breakdown.by_operator)(profile)


def _cut(rows: list[Row], top: int | None) -> list[Row]:
    """What is cut becomes one row, so that the table still adds up."""
    remainder = [row for row in rows[-1:] if row["name"] == UNATTRIBUTED]
    rest = rows[top : len(rows) - len(remainder)]
    if not (top and rest):
        return rows
    sums = {c: math.fsum(row[c] or 0 for row in rest) for c in ("ms", "percent")}
    others = dict.fromkeys(rows[0]) | {"name": f"({len(rest)} more)", **sums}
    return [*rows[:top], others, *remainder]


def _shown(row: Row, column: str) -> object:
    value = row[column]
    if column == "percent" and value is not None:
        return f"{value:.1f}"
    if column != "name":
        return value
    nodes = row.get("nodes")
    if nodes and nodes.split(" + ")[0] not in value:  # The layer's name does not tell them.
        return Text.assemble(_short(value), "\n", (f"  in {_short(nodes)}", "dim"))
    return _short(value)


def _short(name: str) -> str:
    half = _NAME_WIDTH // 2
    return printable(name if len(name) <= _NAME_WIDTH else f"{name[:half]}…{name[1 - half :]}")


def _about(profile: Profile, prefix: str = "") -> Row:
    about = {column: profile.row[column] for column in (*_IDS, *_CASE)}
    about |= {
        "median_ms": profile.row["median_ms"],
        "total_ms": profile.total_ms if profile.statistic else None,
    }
    return {prefix + column: value for column, value in about.items()}


def _varying(rows: Sequence[Row], columns: Sequence[str]) -> list[str]:
    return [column for column in columns if len({row[column] for row in rows}) > 1]


def _title(row: Row, with_run: bool = False) -> str:
    profile = None if row["profile"] in (None, "auto") else f"profile {row['profile']}"
    source = row["imported_from"] and f"from {row['imported_from']}"
    parts = (heading(row, with_run), row["precision"], profile, row["shapes"], source)
    return ", ".join(filter(None, parts))


def _titles(comparison: Comparison) -> list[str]:
    ours, theirs = comparison.baseline.row, comparison.candidate.row
    runs = ours["run_id"] != theirs["run_id"] and not ours["imported_from"]
    return [f"baseline:  {_title(ours, runs)}", f"candidate: {_title(theirs, runs)}"]


def _summary(profile: Profile) -> Iterator[str]:
    if total := profile.total_ms:
        latency = profile.row["median_ms"]
        yield (
            f"{len(profile.layers)} layers, whose {profile.statistic}s add up to {cell(total)} ms"
            + (f"; the latency is {cell(latency)} ms." if latency else ".")
        )
        split = breakdown.coverage(profile)
        parts = {
            "maps to nodes": split.direct_ms,
            "converts their inputs": split.conversion_ms,
            "joins the layer before it": split.joined_ms,
            "is in ranges": split.unresolved_ms,
        }
        shares = [f"{ms / total:.1%} {words}" for words, ms in parts.items() if ms]
        shares.append(f"{split.unattributed_ms / total:.1%} is unattributed")
        yield f"Of that, {', '.join(shares)}."
        yield f"Reformats take {cell(profile.reformat_ms)} ms ({profile.reformat_ms / total:.1%})."
    yield from (f"Note: {caution}." for caution in breakdown.cautions(profile))


def _chunk_line(chunk: Row) -> list[object]:
    more = (chunk["node_count"] or 1) - 1
    return [
        chunk["chunk"],
        _short(chunk["name"]) + f" +{more}" * bool(more),
        chunk["baseline_ms"],
        chunk["candidate_ms"],
        chunk["speedup"] and f"{chunk['speedup']:.2f}x",
        Text((chunk["verdict"] or "").replace(" ", "\n"), _STYLES.get(chunk["verdict"], "")),
    ]


def _findings(comparison: Comparison) -> Iterator[str]:
    ours, theirs = comparison.baseline, comparison.candidate
    yield _change(f"Sum of the layers' {ours.statistic}s", ours.total_ms, theirs.total_ms)
    if ours.row["median_ms"] and theirs.row["median_ms"]:
        yield _change("Latency", ours.row["median_ms"], theirs.row["median_ms"])
    yield (
        f"Reformats, casts and Q/DQ, counted in their chunks: {cell(ours.reformat_ms)} to "
        f"{cell(theirs.reformat_ms)} ms."
    )
    if unpaired := comparison.unpaired:
        ms = [math.fsum(c[f"{s}_ms"] or 0 for c in unpaired) for s in ("baseline", "candidate")]
        yield (
            f"Without a partner: {len(unpaired)} of {len(comparison.chunks) - 1} chunks, with "
            f"{cell(ms[0])} ms of the baseline and {cell(ms[1])} ms of the candidate."
        )
    yield from (f"Note: {note}." for note in comparison.notes)
    if comparison.quantized:
        yield from _slowed(comparison)


def _slowed(comparison: Comparison) -> Iterator[str]:
    def loss(chunk: Row) -> float:
        return float(abs(chunk["candidate_ms"] - chunk["baseline_ms"]))

    slowed = sorted(comparison.slowed, key=loss, reverse=True)
    if not slowed:
        yield f"{comparison.quantized} makes no chunk clearly slower."
        return
    yield (
        f"{comparison.quantized} makes {len(slowed)} of {len(comparison.chunks) - 1} chunks "
        f"slower, by {cell(math.fsum(map(loss, slowed)))} ms in all:"
    )
    for chunk in slowed[:_NAMED]:
        narrow = max(("baseline", "candidate"), key=lambda side: chunk[f"{side}_ms"])
        moved = chunk[f"{narrow}_reformat_ms"]
        reformats = f" (its reformats take {cell(moved)} ms)" if moved else ""
        yield f"  #{chunk['chunk']} {_short(chunk['name'])}: +{cell(loss(chunk))} ms{reformats}"
    if len(slowed) > _NAMED:
        yield f"  and {len(slowed) - _NAMED} more"
    if comparison.keep_unquantized:
        yield "To measure them unquantized, add this to the model's entry in the campaign:"
    else:
        yield "None of them holds a node that a campaign quantizes."


def _change(what: str, before: float, after: float) -> str:
    speedup = f", a speed-up of {before / after:.2f}x" if before and after else ""
    return f"{what}: {cell(before)} to {cell(after)} ms{speedup}."
