"""CSV files as spreadsheets save them."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from harness.campaign.text import read_text
from harness.errors import InputError

_TOTAL = re.compile(r"(?i)(grand )?(total|sum):?")
_ERROR = re.compile(r"#(N/A|NV|[A-Z/0]+[!?]|#{3,})")
_CURRENCY = re.compile(r"(?i)^(US\$|[$€£¥]|[A-Z]{3}(?![A-Z]))|([$€£¥]|(?<![A-Z])[A-Z]{3})$")


def column_name(heading: str) -> str:
    return re.sub(r"\W+", "_", re.sub(r"\(.*?\)", "", heading).strip().lower()).strip("_")


@dataclass(frozen=True)
class Sheet:
    """Each column's heading as it was written, and each row's line with its filled cells."""

    headings: dict[str, str]
    rows: list[tuple[int, dict[str, str]]]


def read_sheet(path: Path, what: str, key_columns: Collection[str]) -> Sheet:
    """The heading is the first line that has one of `key_columns`."""
    text = read_text(path, what, fallback="cp1252")
    for delimiter in ",;\t|":
        reader = csv.reader(
            io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True
        )
        try:
            rows = [(reader.line_num, [" ".join(cell.split()) for cell in row]) for row in reader]
        except csv.Error:
            continue
        headings = [
            i for i, (_, row) in enumerate(rows) if set(map(column_name, row)) & set(key_columns)
        ]
        if headings:
            return _records(path, rows[headings[0] :])
    raise InputError(f"{path} needs a heading row with a column called {next(iter(key_columns))}")


def _records(path: Path, rows: list[tuple[int, list[str]]]) -> Sheet:
    (first, heading), records = rows[0], []
    names = list(map(column_name, heading))
    for name in filter(None, names):
        if names.count(name) > 1:
            raise InputError(f"{path}, line {first}: two columns are called '{name}'; keep one")
    for line, row in rows[1:]:
        if any(row[len(names) :]):
            raise InputError(
                f"{path}, line {line}: more values than columns. "
                "Put a value that holds the separator in quotes"
            )
        record = {name: cell for name, cell in zip(names, row, strict=False) if name and cell}
        if not record or row == heading:
            continue
        if _ERROR.fullmatch(row[0]):  # It would pass for a comment.
            raise InputError(f"{path}, line {line}: {row[0]} is a spreadsheet's error. Mend it")
        if not (row[0].startswith(("#", "```")) or any(map(_TOTAL.fullmatch, row))):
            records.append((line, record))
    return Sheet(dict(zip(names, heading, strict=True)), records)


def parse_amount(text: str) -> float:
    """Read `$1,299.00`, `1.299,00 €` or `0,75`. `1,299` could be either, so it raises."""
    digits = re.sub(r"[\s']", "", _CURRENCY.sub("", text.strip()))
    if re.fullmatch(r"\d+([.,]\d+)?[eE][-+]?\d{1,2}", digits):
        return float(digits.replace(",", "."))
    if re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", digits):
        whole = digits.replace(".", "").replace(",", "")
        decimal = digits.replace(",", ".")
        raise ValueError(f"'{text}' could be {whole} or a fraction. Write {whole} or {decimal}0")
    for grouping, point in (",.", ".,"):
        if re.fullmatch(
            rf"(\d+|[1-9]\d{{0,2}}(\{grouping}\d{{3}})+)(\{point}\d+)?|\{point}\d+", digits
        ):
            return float(digits.replace(grouping, "").replace(point, "."))
    raise ValueError(f"'{text}' is not an amount. Write it as in 1299.50")
