"""Find the model files that a folder or a glob stands for."""

from __future__ import annotations

import fnmatch
import glob
import logging
import os
from collections import deque
from pathlib import Path

from agents.paths import expand_user
from harness.campaign.schema import is_engine_file
from results.errors import InputError

log = logging.getLogger("trtfleet")

_MOST_ENTRIES = 500_000
# A folder that holds one of these sets of names is full of files that are not the user's models.
_FOREIGN = (
    {"jobs.json", "run.py"},  # A folder from `trtfleet export`.
    {"bundles", "memos"},  # Our cache.
    {"pyvenv.cfg"},  # ONNX installs its test models into Python environments.
    {"conda-meta"},
)
_PACKAGES = ("site-packages", "node_modules")

FileId = tuple[int, int] | Path


def absolute(path: Path) -> Path:
    """Links are not followed, as the hub's cache links each model to a file with no name."""
    return Path(os.path.normpath(path.absolute()))


def is_folder(path: Path) -> bool:
    return os.path.isdir(path)  # noqa: PTH112  `Path.is_dir` raises where it may not look.


def is_yaml_file(path: Path) -> bool:
    return path.suffix.lower() in (".yaml", ".yml")


def is_model_file(path: Path) -> bool:
    if is_engine_file(path) or path.suffix.lower() == ".onnx":
        return True
    if is_yaml_file(path) or path.suffix.lower() == ".json" or not path.is_file():
        return False
    with path.open("rb") as file:
        # An ONNX file opens with the tag of its IR version, which no text does.
        return file.read(1) == b"\x08"


def is_search(written: str, base: Path) -> bool:
    """Tell whether this names a folder or a glob. A file that exists is never taken for a glob."""
    path = base / expand_user(written)
    return is_folder(path) or (glob.has_magic(written) and not os.path.lexists(path))


def file_id(path: Path) -> FileId:
    """Return what is equal for all the links to one file."""
    try:
        status = path.stat()
    except (OSError, ValueError):
        return absolute(path)
    return status.st_dev, status.st_ino


def search(written: str, base: Path) -> list[Path]:
    """Return the models in a folder or under a glob, as paths that start the way it was written.

    A folder stands for the ONNX files below it. An engine is found only if a glob matches it.
    """
    root, pattern = Path(), list(expand_user(written).parts)
    while pattern and (not glob.has_magic(pattern[0]) or is_folder(base / root / pattern[0])):
        root /= pattern.pop(0)
    found = _walk(base / root, pattern) if is_folder(base / root) else []
    if not found and pattern:
        raise InputError(f"no model matches {written}. Check the pattern")
    if not found:
        raise InputError(
            f"there is no *.onnx file in {written} or below it. Check the path, or name the file"
        )
    return [root / path for path in sorted(found)]


def _walk(root: Path, pattern: list[str]) -> list[Path]:
    """Visit each folder once. Its state is how many parts of the pattern it may have matched."""
    found: list[Path] = []
    seen, count = set(), 0
    folders, links = deque([(Path(), _onward({0}, pattern))]), deque[tuple[Path, frozenset[int]]]()
    while folders or links:  # Links come last, so that a folder is found under its own name.
        folder, matched = (folders or links).popleft()
        if (key := (file_id(root / folder), matched)) in seen:
            continue
        seen.add(key)
        entries = _entries(root / folder)
        if folder.parts and any(marks <= entries.keys() for marks in _FOREIGN):
            continue
        if (count := count + len(entries)) > _MOST_ENTRIES:
            raise InputError(
                f"{root} holds over {_MOST_ENTRIES:,} files. Name the folders that hold the models"
            )
        for name, entry in entries.items():
            if not (after := _after(name, matched, pattern)):
                continue
            if not (is_folder(Path(entry)) if entry.is_symlink() else entry.is_dir()):
                engine = len(pattern) not in matched and is_engine_file(name)
                if len(pattern) in after and (engine or name.lower().endswith(".onnx")):
                    found.append(folder / name)
            elif not entry.is_symlink():
                folders.append((folder / name, after))
            elif not (root / folder).resolve().is_relative_to(Path(entry).resolve()):
                links.append((folder / name, after))  # A link upwards would lead out of the root.
    return found


def _entries(folder: Path) -> dict[str, os.DirEntry[str]]:
    try:
        with os.scandir(folder) as listing:
            return {entry.name: entry for entry in sorted(listing, key=lambda entry: entry.name)}
    except OSError as error:
        log.warning("cannot look for models in %s: %s", folder, error.strerror)
        return {}


def _after(name: str, matched: frozenset[int], pattern: list[str]) -> frozenset[int]:
    """Return the state of an entry of a folder. It is empty if nothing there can match."""
    hidden, after = name.startswith(".") or name in _PACKAGES, set()
    for count in matched:
        part = pattern[count] if count < len(pattern) else "**"
        if part == "**":
            after |= set() if hidden else {count}
        elif name == part or (fnmatch.fnmatchcase(name, part) and (part[0] == "." or not hidden)):
            after.add(count + 1)
    return _onward(after, pattern)


def _onward(matched: set[int], pattern: list[str]) -> frozenset[int]:
    """`**` also matches no folder at all."""
    for count, part in enumerate(pattern):
        if part == "**" and count in matched:
            matched.add(count + 1)
    return frozenset(matched)
