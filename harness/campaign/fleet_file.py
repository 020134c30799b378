"""The list of hosts that a fleet should have, from YAML or CSV."""

from __future__ import annotations

import difflib
import re
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from harness.campaign.campaign import Source, validated
from harness.campaign.fields import Section, check_tags
from harness.campaign.prices_file import heading_currencies
from harness.campaign.sheets import parse_amount, read_sheet
from harness.campaign.text import read_yaml
from harness.errors import InputError, Location
from inventory.fleet import ExpectedHost

_NAME_COLUMNS = ("host", "hostname", "host_name", "name")
_SYNONYMS = {"device": "devices", "hourly_price": "price_per_hour", "price_hour": "price_per_hour"}


def _device_names(given: Any) -> list[str]:
    words = given if isinstance(given, list) else re.findall(r"[^\s,;+]+", str(given))
    names = [str(word).lower() for word in words]
    for name in names:
        if not re.fullmatch(r"cpu|dla\d+|gpu\d+(-mig\d+)?", name):
            raise ValueError(
                f"'{name}' is not a device's name, as gpu0, gpu0-mig1, dla0 and cpu are"
            )
    return list(dict.fromkeys(names))


def _tags(given: Any) -> Any:
    if not isinstance(given, str):
        return given
    pairs = [
        entry.split("=", 1) for entry in re.split(r"[,;]|\s(?=[\w.-]+\s*=)", given) if entry.strip()
    ]
    if any(len(pair) < 2 for pair in pairs):
        raise ValueError(f"write tags as in rack=a; site=lab, not '{given}'")
    return {key.strip(): value.strip() for key, value in pairs}


Amount = Annotated[float, BeforeValidator(lambda value: parse_amount(str(value)))]


class _Host(Section):
    name: Annotated[str, Field(min_length=1)]
    devices: Annotated[list[str], BeforeValidator(_device_names)] = Field(default_factory=list)
    device_model: str | None = None
    tags: Annotated[dict[str, str], BeforeValidator(_tags), AfterValidator(check_tags)] = Field(
        default_factory=dict
    )
    price: Amount | None = None
    price_per_hour: Amount | None = None


class _Fleet(Section):
    hosts: Annotated[list[_Host], Field(min_length=1)]


def read_fleet(path: Path) -> list[ExpectedHost]:
    raw, lines = (
        _from_yaml(path) if path.suffix.lower() in (".yaml", ".yml", ".json") else _from_csv(path)
    )
    source = Source({(): str(path), **{at: f"{path}, line {line}" for at, line in lines.items()}})
    hosts = validated(_Fleet, raw, source).hosts
    seen = set()
    for index, host in enumerate(hosts):
        if host.name.lower() in seen:
            raise source.error(
                f"'{host.name}' is listed twice; give each host one entry", ("hosts", index)
            )
        seen.add(host.name.lower())
    return [ExpectedHost(**{**host.model_dump(), "devices": tuple(host.devices)}) for host in hosts]


def _from_yaml(path: Path) -> tuple[Any, dict[Location, int]]:
    raw, lines = read_yaml(path, "fleet file")
    if isinstance(raw, dict) and isinstance(raw.get("hosts"), list):
        raw["hosts"] = [{"name": each} if isinstance(each, str) else each for each in raw["hosts"]]
    return raw, lines


def _from_csv(path: Path) -> tuple[Any, dict[Location, int]]:
    """A column that we do not know is a tag."""
    hosts, lines = [], dict[Location, int]()
    sheet = read_sheet(path, "fleet file", _NAME_COLUMNS)
    meanings = {column: _SYNONYMS.get(column, column) for column in sheet.headings}
    heading_currencies(path, sheet, {c: m for c, m in meanings.items() if m.startswith("price")})
    for index, (line, record) in enumerate(sheet.rows):
        named = next((column for column in _NAME_COLUMNS if column in record), None)
        record = {
            "name" if c == named else _SYNONYMS.get(c, c): v
            for c, v in record.items()
            if c != "name" or c == named
        }
        host: dict[str, Any] = {key: record.pop(key) for key in _Host.model_fields if key in record}
        try:
            for column in record:
                if near := difflib.get_close_matches(column, _Host.model_fields, 1, 0.8):
                    raise ValueError(
                        f"the column '{column}' would be a tag. Did you mean '{near[0]}'?"
                    )
            host["tags"] = {**_tags(host.get("tags", "")), **record}
        except ValueError as error:
            raise InputError(f"{path}, line {line}: {error}") from None
        hosts.append(host)
        lines["hosts", index] = line
    return {"hosts": hosts}, lines
