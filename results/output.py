"""Print records as JSON, CSV, Markdown or a terminal table. Names stay text in each."""

from __future__ import annotations

import contextlib
import csv
import json
import logging
import math
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from enum import StrEnum
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rich.console import Console

Record = Mapping[str, Any]
_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")
as_json = json.JSONEncoder(indent=2, default=lambda time: time.isoformat()).encode


class Format(StrEnum):
    TABLE = "table"
    JSON = "json"
    CSV = "csv"
    MARKDOWN = "markdown"


def console(stderr: bool = False) -> Console:
    from rich.console import Console  # `--help` imports this module, and should start at once.

    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def say(message: str) -> None:
    """Print a message on standard error, which keeps standard output for the answer."""
    with contextlib.suppress(OSError, ValueError):  # Nobody reads it any more, which stops no run.
        print(f"{printable(message)}\n", end="", file=sys.stderr)  # One write: threads call this.


class _Warnings(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(f"Warning: {record.getMessage()}")


def print_warnings() -> None:
    """Have the package's warnings printed on standard error from now on."""
    logger = logging.getLogger("trtfleet")
    logger.handlers, logger.propagate = [_Warnings()], False


def printable(text: str) -> str:
    """Blank out control characters, with which a name could drive the terminal."""
    return _CONTROL.sub(" ", text)


def in_full(number: float) -> str:
    """Write a number as a flag takes it: to six decimals, with no exponent or trailing zeros."""
    return f"{number:f}".rstrip("0").removesuffix(".")


def cell(value: Any) -> str:
    """Write a value for people to read: a float with four digits, and None as nothing."""
    if value is None:
        return ""
    if isinstance(value, float):
        if value == 0 or not math.isfinite(value) or abs(value) < 1e-4:
            return f"{value:.3g}"
        return f"{value:.{max(0, 3 - math.floor(math.log10(abs(value))))}f}"
    return printable(str(value))


def emit(
    records: Sequence[Record],
    output: Format,
    columns: Sequence[str],
    draw: Callable[[Console], None] | None = None,
) -> None:
    """Print records: whole as JSON or CSV, or else their `columns`. `draw` replaces the table."""
    if output is Format.JSON:
        print(as_json(records))
    elif output is Format.CSV:
        writer = csv.DictWriter(
            sys.stdout, list(records[0] if records else columns), lineterminator="\n"
        )
        writer.writeheader()
        writer.writerows({key: inert(value) for key, value in row.items()} for row in records)
    elif output is Format.MARKDOWN:
        lines = [columns, ["---"] * len(columns)]
        lines += [[escaped(cell(row[column])) for column in columns] for row in records]
        print("\n".join(f"| {' | '.join(line)} |" for line in lines))
    elif draw:
        draw(console())
    else:
        from results.tables import table

        shown = [name for name in columns if any(row[name] is not None for row in records)]
        shown = shown or list(columns)
        console().print(table(shown, ([row[column] for column in shown] for row in records)))


def inert(value: Any) -> Any:
    """Quote text that starts like a formula, which a spreadsheet would run."""
    return f"'{value}" if isinstance(value, str) and value.startswith(tuple("=+-@\t\r")) else value


def escaped(text: str) -> str:
    """Escape text for a Markdown table, so that it is neither markup nor HTML."""
    text = re.sub(r"([\\`*\[\]|~]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", text.replace("\n", " "))
    return text.replace("&", "&amp;").replace("<", "&lt;")


def half_width(value: float | None, high: float | None) -> str | None:
    """Write the interval that reaches from `value` up to `high`, as in `±2.4%`."""
    if not (value and high):
        return None
    factor = high / value
    if factor >= 1.5:  # The interval is one of ratios, which a wide ± would misstate.
        return f"\N{MULTIPLICATION SIGN}/÷{factor:.{1 if factor < 10 else 0}f}"
    percent = max((factor - 1) * 100, 0.01)  # Less would print as no interval at all.
    # With one decimal, the narrowest interval that we report would look narrower still.
    return f"±{percent:.{2 if percent < 0.995 else 1 if percent < 9.95 else 0}f}%"
