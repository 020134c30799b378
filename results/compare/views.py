"""Print a comparison, with the candidates side by side, and its summary."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from rich.console import Console
from rich.text import Text

from agents.worker.contract import Status
from results.columns import COLUMNS, MEDIAN_WITH_INTERVAL
from results.compare import summary as summaries
from results.compare.cases import case_columns, describe
from results.compare.cells import RATIO
from results.compare.overview import Overview, models_against_devices
from results.compare.summary import ComparisonSummary, Measure, summarize
from results.output import Format, emit, escaped, half_width, printable
from results.rows import grouped, groups_by
from results.schema import Row
from results.show import Footnotes, import_remarks, optional_columns, short_shapes, styled
from results.statistics import CAPACITY_WITH_INTERVAL
from results.steering import steering_values
from results.tables import table
from results.work import as_asked, is_capacity

_CANDIDATES_ACROSS = 3
_CASES_NAMED = 5
# These name the lines of a table, after the model if there are several. The rest name the table.
_INNER = ("precision", "profile", "shapes")
_OTHER_WORK = (
    "Rows of another file, or with other streams, threads, pauses or caches, or sustained, did "
    "other work and have lines of their own. `--by model` compares two files."
)
_NOTHING_SHARED = (
    "No two candidates ran the same case, so there is no ratio. Their rows differ in: {}. Only the "
    "axis of --by may differ; `--format csv` lists the rest."
)


def show_comparison(cells: Sequence[Row], output: Format) -> None:
    """Print the cells from `compare`, and then their summary."""
    used = optional_columns(cells)
    unused = {"clocks", "concurrency"} - {*used}
    case = [column for column in case_columns(cells[0]["by"]) if column not in unused]
    if any(cell["work"] for cell in cells):
        case.append("work")
    figures = [] if all(map(is_capacity, cells)) else [*MEDIAN_WITH_INTERVAL]
    if any(map(is_capacity, cells)):
        figures += ["request_shapes", *CAPACITY_WITH_INTERVAL]
    shown = [*case, "candidate", *figures, *RATIO, "verdict", "status", "caveats"]
    if "imported_from" in used:
        shown.append("imported_from")
    emit(cells, output, shown, lambda console: _draw_comparisons(console, cells))
    if output is Format.MARKDOWN and ((found := summarize(cells)).means or found.slow_units):
        print()
        show_summary(cells, output)


def show_summary(cells: Sequence[Row], output: Format) -> None:
    """Print each candidate's geometric mean over the cells from `compare`."""
    summary = summarize(cells)
    shared = {
        "left_out": "; ".join(_left_out(summary, None)) or None,
        "slow_units": "; ".join(summary.slow_units) or None,
    }

    def draw(console: Console) -> None:
        _draw_summary(console, summary)
        if not summary.means:
            console.print("No case has both a baseline and a candidate, so there is no mean.")

    emit([mean | shared for mean in summary.means], output, summaries.COLUMNS, draw)
    if output is Format.MARKDOWN:
        for remark in _remarks(summary):
            print(f"\n{escaped(printable(remark))}")


def _draw_comparisons(console: Console, cells: Sequence[Row]) -> None:
    for number, own in enumerate(grouped(cells, is_capacity)):
        if number:
            console.print()
        _draw_comparison(console, own)


def _draw_comparison(console: Console, cells: Sequence[Row]) -> None:
    down = case_columns(cells[0]["by"])
    inner = [column for column in _INNER if column in down]
    headed = [column for column in down if column not in (*inner, "model")]

    def count(column: str) -> int:
        return len({cell[column] for cell in cells})

    several_models = "model" in down and count("model") > 1
    if several_models:
        inner.insert(0, "model")
    elif "model" in down:
        headed.insert(0, "model")
    of_devices = cells[0]["by"] == "device" and count("candidate") > 1
    if several_models and of_devices and not is_capacity(cells[0]):
        overview = models_against_devices(cells)
        _draw_overview(console, overview, inner)
        _draw_legend_and_summary(console, cells)
        if len(overview.lines) < count("case"):
            console.print("\nEvery case", style="bold")
            _draw_cases(console, cells, inner)
    else:
        for own in grouped(cells, lambda cell: tuple(cell[column] for column in headed)):
            parts = [describe(column, own[0][column]) for column in headed if own[0][column]]
            if parts:
                console.print(Text(printable(", ".join(parts)), "bold"))
            _draw_cases(console, own, inner)
        _draw_legend_and_summary(console, cells)
    if count("case") == len(cells) and count("candidate") > 1:
        if differing := [column for column in down if count(column) > 1]:
            console.print(_NOTHING_SHARED.format(", ".join(differing)))
        if count("work") > 1:
            console.print(_OTHER_WORK)


def _draw_overview(console: Console, overview: Overview, inner: list[str]) -> None:
    notes = Footnotes()
    lines = [
        [
            _case_name(list(line.values()), inner),
            *(_cell_text(line[name], notes) if name in line else None for name in overview.devices),
        ]
        for line in overview.lines
    ]
    console.print("Models against devices", style="bold")
    console.print(table([", ".join(inner), *overview.devices], lines))
    notes.print(console)
    console.print()


def _draw_legend_and_summary(console: Console, cells: Sequence[Row]) -> None:
    figure = "Requests a second within the limit" if is_capacity(cells[0]) else "Median ms"
    console.print(f"{figure}, then the ratio to the baseline with its 95% interval.", style="dim")
    if pools := dict.fromkeys(cell["device"] for cell in cells if (cell["units"] or 0) > 1):
        console.print(Text(printable(f"Pooled, unless --no-pool: {'; '.join(pools)}."), "dim"))
    _draw_summary(console, summarize(cells), before="\n")


def _draw_summary(console: Console, summary: ComparisonSummary, before: str = "") -> None:
    for measure, means in groups_by(summary.means, lambda mean: mean["measure"]).items():
        of = " of capacity" if measure == Measure.CAPACITY else ""
        console.print(f"{before}Geometric mean{of} over the cases that all ran", style="bold")
        notes, numbers = Footnotes(), ["cases", "ratio", "±95%"]
        lines = [
            [
                *(mean["candidate"], mean["baseline"], mean["cases"], _times(mean["ratio"])),
                half_width(mean["ratio"], mean["ratio_high"]),
                styled(mean["verdict"] or "no ratio") + notes.mark(_caveats_of(mean)),
            ]
            for mean in means
        ]
        console.print(table(["candidate", "baseline", *numbers, "verdict"], lines, numbers))
        notes.print(console)
    for remark in _remarks(summary):
        console.print(Text(printable(remark)))


def _caveats_of(mean: Row) -> str | None:
    count = mean["cases_with_caveats"]
    return f"the comparison has a caveat in {count} of these cases" if count else None


def _remarks(summary: ComparisonSummary) -> Iterator[str]:
    if summary.means:
        yield from (f"Left out: {cases}." for cases in _left_out(summary, _CASES_NAMED))
    yield from (f"Slow unit, counted in its pool: {unit}." for unit in summary.slow_units)


def _left_out(summary: ComparisonSummary, most: int | None) -> Iterator[str]:
    for why, cases in summary.left_out.items():
        named = cases[:most]
        more = f" and {len(cases) - len(named)} more" if named != cases else ""
        yield f"{', '.join(named)}{more} ({why})"


def _draw_cases(console: Console, cells: Sequence[Row], inner: list[str]) -> None:
    """Draw a line for each case and a column for each candidate, with the baseline first."""
    notes, baselines = Footnotes(), {cell["baseline"] for cell in cells}
    names = sorted(
        groups_by(cells, lambda cell: cell["candidate"]), key=lambda name: name not in baselines
    )
    cases = [
        (_case_name(case, inner), {cell["candidate"]: cell for cell in case})
        for case in grouped(cells, lambda cell: cell["case"])
    ]
    for start in range(0, len(names), _CANDIDATES_ACROSS):
        across = names[start : start + _CANDIDATES_ACROSS]
        lines = [
            [title, *(_cell_text(found[name], notes) if name in found else None for name in across)]
            for title, found in cases
            if any(name in found for name in across)
        ]
        console.print(table([", ".join(inner), *across], lines))
    notes.print(console)
    console.print()


def _case_name(case: Sequence[Row], inner: list[str]) -> str:
    def named(column: str) -> str:
        missing = "unknown precision" if column == "precision" else None
        return "/".join(dict.fromkeys(filter(None, (cell[column] or missing for cell in case))))

    first, shapes = case[0], dict.fromkeys(short_shapes(as_asked(cell)) for cell in case)
    sizes = (
        f"batch {first['batch']}"
        if first["by"] == "model" and len(shapes) > 1 and not is_capacity(first)
        else " / ".join(shapes if is_capacity(first) else list(shapes)[:1])
    )
    lines = [" ".join(map(named, inner[:-1])), sizes, *steering_values(first), first["work"]]
    return "\n".join(filter(None, lines)).strip()


def _cell_text(cell: Row, notes: Footnotes) -> Text:
    latency = (COLUMNS[name].cell(cell) for name in ("median_ms", "median_high_ms"))
    text = Text(_capacity(cell) if is_capacity(cell) else " ".join(latency).strip())
    if cell["status"] != Status.OK:
        text.append("\n" if text else "").append(styled(cell["status"]))
    elif cell["candidate"] == cell["baseline"]:
        text.append("\nbaseline")
    elif cell["ratio"] is not None:
        words = (_times(cell["ratio"]), half_width(cell["ratio"], cell["ratio_high"]))
        text.append(f"\n{' '.join(filter(None, words))} ").append(styled(cell["verdict"]))
    elif cell["verdict"]:
        text.append("\n").append(styled(cell["verdict"]))
    remarks = (cell["reason"], *import_remarks(cell), cell["caveats"], cell["slow_units"])
    return text.append(notes.mark(*remarks))


def _capacity(cell: Row) -> str:
    rate, low, high = (cell[column] for column in CAPACITY_WITH_INTERVAL)
    if not rate:
        return "" if rate is None else "0/s"
    width = half_width(rate, max(high, rate**2 / low)) if low and high else None
    return " ".join(filter(None, (f"{COLUMNS['capacity_per_s'].text(rate)}/s", width)))


def _times(ratio: float | None) -> str | None:
    if ratio is None:
        return None
    return f"{ratio:.0f}x" if ratio >= 99.95 else f"{ratio:#.3g}x"
