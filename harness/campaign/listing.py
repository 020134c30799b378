"""Replace the folders and globs among a campaign's models with the models that they hold."""

from __future__ import annotations

import logging
import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from agents.paths import expand_user
from harness.campaign.campaign import Source
from harness.campaign.names import families, model_names, split_tags
from harness.campaign.search import (
    FileId,
    absolute,
    file_id,
    is_folder,
    is_model_file,
    is_search,
    is_yaml_file,
    search,
)
from harness.campaign.text import require_file
from results.errors import InputError, Location

log = logging.getLogger("trtfleet")


@dataclass(frozen=True)
class Arguments:
    """The files, folders and globs of one command line, which are searched as one."""

    paths: Sequence[str]


@dataclass
class Listed:
    """One model, not yet validated. `entry` is the position of what stood for it in `models`."""

    entry: int
    settings: Any
    found: bool = False
    siblings: list[Path] = field(default_factory=list)


def list_models(entries: Sequence[Any], base: Path, source: Source) -> list[Listed]:
    """Return the entries' models in order. A file reached twice goes to the narrower entry."""
    entries = [{"path": e} if isinstance(e, str | Path | Arguments) else e for e in entries]
    models: list[Listed] = []
    searched, owners = {}, dict[FileId, tuple[Path, Listed]]()
    for index, entry in enumerate(entries):
        try:
            files = _files_of(entry.get("path") if isinstance(entry, dict) else None, base)
        except InputError as error:
            raise source.error(str(error), ("models", index, "path")) from None
        if files:
            searched[index] = files
            continue
        models.append(Listed(index, entry))
        owners |= {file_id(base / path): (path, models[-1]) for path in _named_files(entry)}
    for index in sorted(searched, key=lambda index: len(searched[index])):
        entry = entries[index]
        # An entry with a name is a model of its own, whichever others have the same file.
        found = _new_models(index, entry, searched[index], base, {} if "name" in entry else owners)
        if not found and len(entry) > 1:
            message = "other entries hold all these models. Give this one its own `name`"
            raise source.error(message, ("models", index))
        for key in ("name", "engine", "files"):
            if entry.get(key) and len(found) > 1:
                message = f"`{key}` is about one model, and {entry['path']} holds {len(found)}"
                raise source.error(f"{message}. List that model by itself", ("models", index, key))
        models += found
    models.sort(key=lambda model: model.entry)
    _name(models, base)
    return models


def moved_places(places: dict[Location, str], models: Sequence[Listed]) -> dict[Location, str]:
    """Return the places, with each entry's lines laid to every model that came of it."""
    positions = defaultdict(list)
    for position, model in enumerate(models):
        positions[model.entry].append(position)
    moved: dict[Location, str] = {}
    for at, place in places.items():
        if at[:1] == ("models",) and at[1:] and isinstance(at[1], int):
            moved |= {("models", position, *at[2:]): place for position in positions[at[1]]}
        else:
            moved[at] = place
    return moved


def _files_of(written: Any, base: Path) -> list[Path]:
    """Return the files that a folder, a glob or a command line stands for. A file gives none."""
    if written and isinstance(written, str | Path):
        return search(str(written), base) if is_search(str(written), base) else []
    if not isinstance(written, Arguments):
        return []
    files, others = [], []
    for argument in written.paths:
        path = expand_user(argument)
        if is_search(argument, base):
            try:
                files += search(argument, base)
            except InputError:
                if len(written.paths) == 1 or not is_folder(base / path):
                    raise
                others.append(argument)
            continue
        if is_yaml_file(path):
            raise InputError(f"{path} is a campaign. Give it alone, or give only models")
        if not os.path.lexists(base / path):
            require_file(base / path, "model")
        if is_model_file(base / path):
            files.append(path)
        else:
            others.append(argument)  # A shell's `models/*` brings the weights and the README along.
    if not files:
        raise InputError(f"there is no model among {', '.join(others)}. Check the paths")
    if others:
        log.warning("these hold no model: %s", ", ".join(others))
    return files


def _named_files(entry: Any) -> list[Path]:
    if not isinstance(entry, dict):
        return []
    own = entry["files"].values() if isinstance(entry.get("files"), dict) else ()
    paths = (entry.get("path"), entry.get("engine"), *own)
    return [expand_user(str(path)) for path in paths if isinstance(path, str | Path)]


def _new_models(
    index: int,
    entry: dict[str, Any],
    files: list[Path],
    base: Path,
    owners: dict[FileId, tuple[Path, Listed]],
) -> list[Listed]:
    """Return the models whose files have no owner yet, and note them as those files' owners."""
    grouped, models = families(files, base), {}
    # A file goes by its own name, and not by that of a link such as `latest.onnx`.
    for number in sorted(range(len(grouped)), key=lambda n: (base / grouped[n][0]).is_symlink()):
        model = Listed(index, {**entry, "path": str(grouped[number][0])}, found=True)
        for position, path in enumerate(grouped[number]):
            identity = file_id(base / path)
            if identity in owners:
                first, owner = owners[identity]
                if absolute(base / first) != absolute(base / path):
                    log.warning("%s is the same file as %s, so it is measured once", path, first)
                model = model if position else owner
                continue
            owners[identity] = path, model
            if position:
                model.siblings.append(path)
            else:
                models[number] = model
    return [models[number] for number in sorted(models)]


def _name(models: list[Listed], base: Path) -> None:
    """Name the models that were found, and the listed files whose stems are the same."""
    entries = [model for model in models if isinstance(model.settings, dict)]
    taken = {str(model.settings["name"]) for model in entries if model.settings.get("name")}
    paths = [
        (model, base / expand_user(str(path)))
        for model in entries
        if isinstance(path := model.settings.get("path"), str | Path)
        and not model.settings.get("name")
    ]
    listed = {absolute(path) for model, path in paths if not model.found}
    stems = Counter(path.stem for path in listed)
    taken |= {stem for stem, count in stems.items() if count == 1}
    unnamed = [(model, path) for model, path in paths if model.found or stems[path.stem] > 1]
    files = [(path, split_tags(path)[0] if m.siblings else path.stem) for m, path in unnamed]
    for (model, _), name in zip(unnamed, model_names(files, taken), strict=True):
        model.settings = {**model.settings, "name": name}
