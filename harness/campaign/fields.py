"""The types of value that a campaign holds, each with the spellings that it accepts."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Mapping
from types import GenericAlias, UnionType
from typing import (
    TYPE_CHECKING,
    Annotated,
    Any,
    Literal,
    Union,
    get_args,
    get_origin,
    get_type_hints,
)

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    create_model,
    model_validator,
)

from agents.worker.contract import LONGEST_LIMIT_MS
from agents.worker.settings import IO_LAYOUTS, IO_TYPES, PRESETS, ArrivalPattern, defaults_of
from harness.campaign.quantities import limit_in_ms
from inventory.backends import BACKENDS
from inventory.selector import KEY, parse_selector
from results.errors import InputError, unknown
from results.output import in_full
from results.shapes import parse_shape, parse_spec


class Section(BaseModel):
    """A mapping in a user's file. An unknown key is an error, and null counts as left out."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        for key in given:
            if key not in cls.model_fields:
                raise InputError(unknown("key", str(key), cls.model_fields), (key,))
        return {key: value for key, value in given.items() if value is not None}


def check_tags(tags: dict[str, str]) -> dict[str, str]:
    """Return the tags, if a selector could tell each of their names from a column's."""
    from results.schema import MEASUREMENTS

    for key in tags:
        if not re.fullmatch(KEY, key):
            raise InputError(f"a tag cannot be called '{key}'. Use letters, digits, _ and -")
        if key in MEASUREMENTS.names:
            raise InputError(f"a tag cannot be called '{key}', as a column is. Rename it")
    return tags


def _one_of(noun: str, literal: Any, spellings: dict[str, str] | None = None) -> BeforeValidator:
    """Accept the literal's words in any case, and suggest the nearest one for any other word."""

    def check(value: Any) -> str:
        choice = str(value).strip().lower()
        choice = (spellings or {}).get(choice, choice)
        if choice not in get_args(literal):
            raise ValueError(unknown(noun, str(value), get_args(literal)))
        return choice

    return BeforeValidator(check)


def _shape(value: Any) -> Any:
    if isinstance(value, list | tuple):
        value = f"[{','.join(map(str, value))}]"
    return parse_shape(str(value))


def _capacity_limit(given: object) -> str:
    # Under this name, a bare number could be taken for a rate.
    if (ms := limit_in_ms(str(given), needs_unit=True)) > LONGEST_LIMIT_MS:
        raise ValueError(f"a search takes a p99 limit of {LONGEST_LIMIT_MS // 1000}s at most")
    return f"{in_full(ms)}ms"


def _selector(text: str) -> str:
    parse_selector(text)
    return text


def _io_format(text: str) -> str:
    """Check trtexec's `TYPE:LAYOUT+LAYOUT`, in which the type may be left out."""
    kind, _, layouts = text.strip().lower().rpartition(":")
    if kind and kind not in IO_TYPES:
        raise ValueError(unknown("type", kind, IO_TYPES))
    for layout in layouts.split("+"):
        if layout not in IO_LAYOUTS:
            raise ValueError(
                f"{unknown('layout', layout, IO_LAYOUTS)}. Write TYPE:LAYOUT, as in fp16:chw16"
            )
    return f"{kind}:{layouts}".lstrip(":")


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _split(value: Any) -> Any:
    if isinstance(value, str) and re.search(r"\d,0\d", value):
        raise ValueError(f"'{value}' would be read as a list. Write no thousands separator")
    return [part.strip() for part in value.split(",")] if isinstance(value, str) else _listed(value)


def _truth(value: Any) -> Any:
    return {"true": 1, "false": 0}.get(value.lower(), value) if isinstance(value, str) else value


# One value may stand for a list of one; for words and numbers, `a,b` is a list too.
OneOrMany, Commas = BeforeValidator(_listed), BeforeValidator(_split)

PROFILE_MODES = ("auto", "per-shape")

_Precision = Literal["fp32", "tf32", "fp16", "bf16", "int8", "fp8", "best", "as-is"]
_Engines = Literal["per-profile", "multi-profile"]
_Route = Literal["auto", "graph"]
_Coverage = Literal["every-device", "one-per-model"]
_Clocks = Literal["locked", "dynamic"]
if TYPE_CHECKING:  # mypy cannot follow a literal that is made at run time.
    _Backend = str
    _Preset = str
else:
    _Backend, _Preset = Literal[*BACKENDS], Literal[*PRESETS]

Precision = Annotated[_Precision, _one_of("precision", _Precision)]
Backend = Annotated[_Backend, _one_of("backend", _Backend)]
Engines = Annotated[_Engines, _one_of("engine layout", _Engines)]
RouteChoice = Annotated[_Route, _one_of("route", _Route)]
Coverage = Annotated[_Coverage, _one_of("coverage", _Coverage)]
Clocks = Annotated[_Clocks, _one_of("state of the clocks", _Clocks)]
Preset = Annotated[_Preset, _one_of("preset", _Preset)]
Arrivals = Annotated[
    ArrivalPattern, _one_of("kind of arrivals", ArrivalPattern, {"synchronized": "synchronised"})
]

Shape = Annotated[tuple[int, ...], BeforeValidator(_shape)]
Shapes = Annotated[
    dict[str, Shape], BeforeValidator(lambda v: parse_spec(v) if isinstance(v, str) else v)
]
InputValue = Annotated[float, BeforeValidator(_truth)]
SelectorText = Annotated[str, AfterValidator(_selector)]
Percent = Annotated[
    float, BeforeValidator(lambda given: given.strip("±% ") if isinstance(given, str) else given)
]
Limit = Annotated[str, BeforeValidator(_capacity_limit)]
IoFormats = Annotated[list[Annotated[str, AfterValidator(_io_format)]], Commas]


def section_of(kind: type[Any], unset: Mapping[str, str], **types: Any) -> type[Section]:
    """Return a section with a key for each `setting` of a dataclass in `agents.worker.settings`.

    The keys in `unset`, like those with no default, are None unless given; each maps to a sentence
    to add to its description. `types` gives the type of a key that has a syntax of its own.
    """
    hints, defaults = get_type_hints(kind), defaults_of(kind)
    keys: dict[str, Any] = {}
    for field in (field for field in dataclasses.fields(kind) if field.metadata):
        name = field.name
        written = _as_written(types.get(name, hints[name]), field.metadata)
        default = None if name in unset else defaults.get(name)
        description = f"{field.metadata['description']} {unset.get(name, '')}".strip()
        keys[name] = (
            written | None if default is None else written,
            Field(
                list(default) if isinstance(default, tuple) else default, description=description
            ),
        )
    return create_model(kind.__name__, __base__=Section, **keys)


def _as_written(hint: Any, setting: Mapping[str, Any]) -> Any:
    """Return the campaign's type for a worker's: with its limits, and its looser spellings."""
    origin, inner = get_origin(hint), get_args(hint)
    if origin in (Union, UnionType):  # It may be None.
        return _as_written(inner[0], setting)
    if origin is Literal:
        return Annotated[hint, _one_of(setting["noun"], hint)]
    if origin is tuple:
        return Annotated[GenericAlias(list, _as_written(inner[0], setting)), Commas]
    if origin is dict:
        key = _as_written(inner[0], {**setting, "limits": {}})
        return GenericAlias(dict, (key, _as_written(inner[1], setting)))
    limits = Field(**setting["limits"])
    # The limits go before a type's own validator, which is where the JSON Schema shows them.
    return (
        Annotated[inner[0], limits, *inner[1:]] if origin is Annotated else Annotated[hint, limits]
    )
