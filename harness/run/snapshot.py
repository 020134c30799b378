"""A campaign's models as they were when the run was asked for, whatever happens to their files."""

from __future__ import annotations

import shutil
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from agents.cache import Bundle, file_digest
from harness import trace
from harness.campaign.campaign import Campaign
from harness.planning.model import Model
from harness.planning.resolve import resolve_models
from results.errors import InputError

# A file's inode, size and time of modification.
_Stamp = tuple[int, int, int]


@dataclass(frozen=True)
class Snapshot:
    """The models, and what ties their facts to the bytes that are hashed and measured later.

    A file that has a copy is read from there. Any other is refused if it has changed.
    """

    models: list[Model] = field(default_factory=list)
    stamps: dict[Path, _Stamp | None] = field(default_factory=dict)
    copies: dict[Path, Path] = field(default_factory=dict)
    digests: dict[Path, str] = field(default_factory=dict)

    @classmethod
    @trace.span(trace.COMMAND, "read", "read the models")
    def of(cls, campaign: Campaign) -> Snapshot:
        began = time.time()
        models = resolve_models(campaign)
        stamps = {path: _stamp(path) for model in models for path in _files_of(model)}
        for path, stamp in stamps.items():
            if stamp is None or began < path.stat().st_mtime <= time.time():
                raise _changed(path)
        return cls(models, stamps)

    def copied_to(self, folder: Path) -> Snapshot:
        """Return a snapshot that no longer needs the user's files."""
        folder.mkdir(exist_ok=True)
        copies = {path: folder / str(number) for number, path in enumerate(self.stamps)}
        for path, copy in copies.items():
            shutil.copyfile(path, copy)
            self._require_unchanged(path)
        digests = {path: file_digest(copy) for path, copy in copies.items()}
        return replace(self, copies=copies, digests=digests)

    def sources(self, files: dict[str, Path]) -> dict[str, Path]:
        """Return where to read each of these files."""
        return {name: self.copies.get(path, path) for name, path in files.items()}

    def hashed(self, files: dict[str, Path]) -> Bundle:
        if self.copies or not files:
            return Bundle({name: self.digests[path] for name, path in files.items()})
        try:
            with trace.span(trace.COMMAND, "hash", f"hash {next(iter(files.values())).name}"):
                return Bundle.of_files(files)
        finally:  # A file that has gone has changed too.
            for path in self.stamps.keys() & files.values():
                self._require_unchanged(path)

    def require_unchanged(self) -> None:
        """Raise if a file that has no copy has changed since it was read."""
        for path in self.stamps.keys() - self.copies.keys():
            self._require_unchanged(path)

    def _require_unchanged(self, path: Path) -> None:
        if _stamp(path) != self.stamps[path]:
            raise _changed(path)


def _files_of(model: Model) -> Iterator[Path]:
    graphs = (facts.files for facts in (model.facts, *model.own_files.values()))
    for files in (*graphs, *model.extra_files().values(), model.input_files):
        yield from files.values()


def _stamp(path: Path) -> _Stamp | None:
    try:
        status = path.stat()
    except FileNotFoundError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def _changed(path: Path) -> InputError:
    return InputError(f"{path} changed while the run was starting. Run the command again")
