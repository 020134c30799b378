"""Print measurements and plans: a table for each model and device, with footnotes."""

from __future__ import annotations

import shlex
from collections.abc import Iterator, Sequence

from rich.console import Console
from rich.text import Text

from agents.worker.contract import Status
from inventory.backends import backend_of
from results.columns import COLUMNS, EXTRA_GROUPS, LATENCY, MEDIAN_WITH_INTERVAL, Column, Group
from results.errors import NothingToDo
from results.output import Format, Record, cell, emit, printable, say
from results.rows import groups_by, split_notes
from results.schema import Row
from results.select import columns_of, mask, no_match
from results.store import Store
from results.streaming import print_csv, print_json
from results.tables import table
from results.work import short_sizes

_CASE = ["model", "device", "backend", "backend_version", "precision", "profile", "shapes"]
_CASE_HEADINGS = [COLUMNS[name].heading for name in ("precision", "profile", "shapes")]
_STREAMED = {Format.CSV: print_csv, Format.JSON: print_json}
_STYLES = {
    Status.OK: "green",
    Status.FAILED: "red",
    Status.INACCURATE: "yellow",
    Status.PENDING: "dim",
    "faster": "green",
    "slower": "red",
}

_READINGS = {
    "power_w": "{:.1f} W",
    "temperature_c": "{:.0f} °C",
    "gpu_clock_mhz": "GPU at {:.0f} MHz",
}


class Footnotes:
    """The numbered notes under a table. Cells with the same note share its number."""

    def __init__(self) -> None:
        self._numbers: dict[str, int] = {}

    def mark(self, *texts: str | None) -> str:
        """Add these notes, and return the mark that refers to them, such as ` [1,2]`."""
        numbers = [self._numbers.setdefault(text, len(self._numbers) + 1) for text in texts if text]
        return f" [{','.join(map(str, numbers))}]" if numbers else ""

    def print(self, console: Console) -> None:
        for text, number in self._numbers.items():
            console.print(Text(printable(f"[{number}] {text}"), "dim"))


def show_store(
    store: Store,
    run_id: str | None,
    where: Sequence[str],
    output: Format,
    *,
    details: bool = False,
    reproduce: bool = False,
) -> None:
    """Print the selected rows of one run or of all, or else their trtexec commands."""
    newer = store.tables["measurements"].newer_columns(run_id)
    picking = ["run_id", "measurement_id", "status", *columns_of(where), *newer]
    stored = store.table(picking, run_id, encoded=True, pending=True)
    chosen = stored.filter(mask(stored, where))
    if not chosen.num_rows:
        show_measurements([], output, details)
        raise no_match(stored, where, f"{store.path} has no rows yet")
    blocks = store.in_blocks([*COLUMNS, *newer], chosen)
    if output in _STREAMED and not reproduce:
        _STREAMED[output](blocks)
    else:
        rows = [row for block in blocks for row in block.to_pylist()]
        if reproduce:
            every = store.table(None, run_id, encoded=True, pending=True).to_pylist()
            _show_commands(rows, every, store, output)
            return
        show_measurements(rows, output, details)
    if run_id and Status.PENDING in chosen["status"].unique().to_pylist():
        say(f"Run {run_id} is still going. `trtfleet show --all` has earlier runs too")


def show_measurements(rows: Sequence[Record], output: Format, details: bool = False) -> None:
    """Print each device's latencies, then a table for each other group of columns that it has."""
    extras = [group for group in EXTRA_GROUPS if details or not group.details]
    shown = [
        *_CASE,
        *dict.fromkeys([*MEDIAN_WITH_INTERVAL, *(column.name for column in LATENCY.columns)]),
        *("status", "reason", "notes"),
        *optional_columns(rows),
    ]
    for group in extras:
        if any(map(group.title_for, rows)):
            for name in (column.name for column in group.columns):
                # A terminal shows both ends of an interval in the high end's cell.
                shown += dict.fromkeys([name.replace("_high_", "_low_"), name])
    emit(rows, output, shown, lambda console: _draw(console, rows, LATENCY.columns, extras))


def show_plan(rows: Sequence[Record], output: Format) -> None:
    """Print what a campaign would measure on each device, and by which route."""
    shown = [*_CASE, "precision_route", "status", "reason"]
    emit(rows, output, shown, lambda console: _draw(console, rows, [COLUMNS["precision_route"]]))


def optional_columns(rows: Sequence[Record]) -> list[str]:
    """Return those of the columns that tell rows apart, but are usually empty, that are in use."""
    columns = ("power_mode", "clocks", "concurrency", "imported_from")
    return [column for column in columns if any(row[column] for row in rows)]


def short_shapes(row: Record) -> str:
    """Write a row's shapes in few words, or say what else is known of their size."""
    if row["shapes"] is None:
        return f"batch {row['batch']}" if row["batch"] else "unknown"
    return short_sizes(row)


def styled(word: str) -> Text:
    """Colour a status or a verdict."""
    return Text.assemble((word, _STYLES.get(word, "")))


def _draw(
    console: Console, rows: Sequence[Record], columns: list[Column], extras: Sequence[Group] = ()
) -> None:
    several_runs = len({row.get("run_id") for row in rows}) > 1
    headings = [*_CASE_HEADINGS, *(column.heading for column in columns), "status"]
    numbers = [column.heading for column in columns if column.is_number]
    for title, of_device in groups_by(rows, lambda row: heading(row, several_runs)).items():
        notes = Footnotes()
        lines = [
            [
                *_cells(row, columns),
                styled(row["status"]) + notes.mark(row["reason"], *remarks(row)),
            ]
            for row in of_device
        ]
        console.print(Text(printable(title), "bold"))
        console.print(table(headings, lines, numbers))
        notes.print(console)
        console.print()
        for group in extras:
            _draw_group(console, of_device, group)


def _draw_group(console: Console, rows: Sequence[Record], group: Group) -> None:
    headings = [column.heading for column in group.columns]
    for title, listed in groups_by(rows, group.title_for).items():
        if title:
            lines = [_cells(row, group.columns) for row in listed]
            console.print(Text(printable(title), "italic"))
            console.print(table([*_CASE_HEADINGS, *headings], lines, headings))
            console.print()


def _cells(row: Record, columns: Sequence[Column]) -> list[str]:
    case = [row["precision"] or "unknown", row["profile"], short_shapes(row)]
    return [*case, *(column.cell(row) for column in columns)]


def _show_commands(rows: list[Row], stored: list[Row], store: Store, output: Format) -> None:
    """Print each row's trtexec command. In a terminal, the output is a shell script."""
    from results.trtexec.reproduce import reproduce

    commands = [
        (row, reproduce(row, stored, str(store.path)))
        for row in rows
        if backend_of(row["backend"]).has_trtexec
    ]

    def draw(_: Console) -> None:
        for row, command in commands:
            case = ", ".join(filter(None, (heading(row, False), row["precision"], row["shapes"])))
            for remark in (case, *command.remarks):
                print("#", printable(remark).replace("\n", " "))
            if command.words:
                print(printable(shlex.join(command.words)))
            print()

    listed = [
        {
            **{column: row[column] for column in ("measurement_id", *_CASE)},
            "command": shlex.join(command.words) or None,
            "remarks": "\n".join(command.remarks) or None,
        }
        for row, command in commands
    ]
    emit(listed, output, [*_CASE, "command", "remarks"], draw)
    if not any(command.words for _, command in commands):
        raise NothingToDo("no row has a trtexec command: only TensorRT rows that ran do")


def heading(row: Record, with_run: bool) -> str:
    """Name the row's model, its device and that device's state, and its backend."""
    clocks = row.get("clocks") and f"{row['clocks']} clocks"
    state = (row["device_model"], row["power_mode"], clocks, row.get("concurrency"))
    model = ", ".join(filter(None, state))
    device = f"{row['device'] or 'any'} ({model})" if model else row["device"]
    runtime = "" if row["runtime"] in ("default", None) else f" in {row['runtime']}"
    backend = " ".join(filter(None, (row["backend"], row["backend_version"]))) + runtime
    return f"{row['model']} on {device}, {backend}" + (f", run {row['run_id']}" if with_run else "")


def remarks(row: Record) -> Iterator[str]:
    """Yield the footnotes of a row, which may be a planned one without the measured columns."""
    yield from import_remarks(row) if row.get("imported_from") else split_notes(row.get("notes"))
    if (total := row.get("module_samples_per_s")) is not None:
        yield f"the whole module: {cell(total)} samples/s"
    if row.get("dla_subgraphs") is not None or row.get("dla_layers") is not None:
        counts = (_count(row["dla_layers"], "layer"), _count(row["dla_subgraphs"], "subgraph"))
        fallen = _count(row["fallback_layers"], "layer")
        on_dla = f"on the DLA: {' in '.join(filter(None, counts))}"
        yield f"{on_dla}, and {fallen} fell back to the GPU" if fallen else on_dla
    read = [form.format(row[name]) for name, form in _READINGS.items() if row.get(name) is not None]
    if read and (row["family"] == "jetson" or row["throttle_reasons"]):
        yield f"while timed: {', '.join(read)}"
    if row["status"] == Status.FAILED and row.get("log"):
        yield f"log, in the store: {row['log']}"


def import_remarks(row: Record) -> Iterator[str]:
    """Yield an imported row's source and notes, and nothing for a row that trtfleet measured."""
    if row["imported_from"]:
        lacking = ": no interval, no accuracy check" if row["status"] == Status.OK else ""
        yield f"imported from {row['imported_from']}{lacking}"
        yield from split_notes(row.get("notes"))


def _count(number: int | None, noun: str) -> str | None:
    return None if number is None else f"{number} {noun}{'' if number == 1 else 's'}"
