"""Text and YAML files as people save them, with the line of every setting."""

from __future__ import annotations

import codecs
from pathlib import Path
from typing import Any

import yaml

from harness.errors import InputError, Location

_LARGEST_FILE = 4 * 2**20
_MOST_VALUES = 200_000
_DEEPEST = 32
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def require_file(path: Path, what: str, at: Location = ()) -> None:
    if path.is_dir():
        raise InputError(f"{path} is a folder; name the {what} itself", at)
    if not path.is_file():
        raise InputError(f"the {what} {path} does not exist. Check the path", at)


def read_text(path: Path, what: str, fallback: str | None = None) -> str:
    require_file(path, what)
    if path.stat().st_size > _LARGEST_FILE:
        raise InputError(f"{path} is over {_LARGEST_FILE >> 20} MiB, too large for a {what}")
    raw = path.read_bytes()
    encoding = next((name for mark, name in _MARKS if raw.startswith(mark)), "utf-8-sig")
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        if fallback and encoding == "utf-8-sig":
            return raw.decode(fallback, errors="replace")
        line = raw.count(b"\n", 0, error.start) + 1
        raise InputError(f"{path}, line {line}: this is not UTF-8 text. Save it as UTF-8") from None
    if "\0" in text:
        raise InputError(f"{path} is not a text file, or is UTF-16 with no mark. Save it as UTF-8")
    return text


def read_yaml(path: Path, what: str) -> tuple[Any, dict[Location, int]]:
    """Scalars stay text for the schema to convert: YAML would read the shape 0x64 as 100."""
    try:
        root = yaml.compose(read_text(path, what), yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = ", ".join(filter(None, (error.context, error.problem)))
        hint = ". Put a value that starts with * in quotes" if "alias" in problem else ""
        hint = ". Indent with spaces, not tabs" if r"'\t'" in problem else hint
        raise InputError(f"{path}, line {line}: not valid YAML: {problem}{hint}") from None
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    except RecursionError:
        raise InputError(f"{path} is nested more than {_DEEPEST} deep") from None
    if root is None:
        raise InputError(f"{path} is empty")
    reader = _Reader(path)
    return reader.value(root, (), 0), reader.lines


class _Reader:
    def __init__(self, path: Path) -> None:
        self.path, self.count = path, 0
        self.lines: dict[Location, int] = {}

    def value(self, node: yaml.Node, at: Location, depth: int) -> Any:
        self.count += 1
        if self.count > _MOST_VALUES or depth > _DEEPEST:
            raise self.error(
                node, f"its aliases expand past {_MOST_VALUES} values or {_DEEPEST} levels"
            )
        self.lines.setdefault(at, node.start_mark.line + 1)
        if isinstance(node, yaml.SequenceNode):
            return [self.value(item, (*at, i), depth + 1) for i, item in enumerate(node.value)]
        if isinstance(node, yaml.MappingNode):
            return self.mapping(node, at, depth + 1)
        return None if node.tag.endswith(":null") else node.value

    def mapping(self, node: yaml.MappingNode, at: Location, depth: int) -> dict[str, Any]:
        inherited: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key, child in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise self.error(key, "a key has to be plain text; put it in quotes")
            if key.tag.endswith(":merge"):
                for source in child.value if isinstance(child, yaml.SequenceNode) else [child]:
                    if not isinstance(source, yaml.MappingNode):
                        raise self.error(key, "`<<` takes mappings only")
                    inherited = {**self.value(source, at, depth), **inherited}
            elif key.value in own:
                first = self.lines[(*at, key.value)]
                raise self.error(key, f"'{key.value}' is already set on line {first}; keep one")
            else:
                self.lines[(*at, key.value)] = key.start_mark.line + 1
                own[key.value] = self.value(child, (*at, key.value), depth)
        return {**inherited, **own}

    def error(self, node: yaml.Node, message: str) -> InputError:
        return InputError(f"{self.path}, line {node.start_mark.line + 1}: {message}")
