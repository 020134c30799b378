"""Where a store's files lie. Names are relative to the store, with `/` between their parts."""

from __future__ import annotations

import contextlib
import fcntl
import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import pyarrow as pa


class Place(Protocol):
    """A file that is not there raises FileNotFoundError."""

    def names(self, folder: str, deep: bool = False) -> list[str]:
        """The files in a folder, sorted, less those whose names start with `.` or `_`."""

    def open(self, name: str) -> Any:
        """A file to read parts of."""

    def read(self, name: str) -> bytes: ...

    def write(self, name: str, content: bytes) -> None:
        """The file appears whole or not at all."""

    def remove(self, name: str) -> None: ...

    def exclusive(self) -> AbstractContextManager[None]:
        """Wait for other merges and compactions, which would write the same rows again."""


def write_atomically(path: Path, write: Callable[[Path], object]) -> None:
    """Readers, pandas among them, pass over names that start with a dot."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}")
    try:
        write(partial)
        _sync(partial)
        partial.replace(path)
        with contextlib.suppress(OSError):  # Not every file system can sync a folder.
            _sync(path.parent)
    finally:
        partial.unlink(missing_ok=True)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@dataclass(frozen=True)
class Folder:
    path: Path

    def __str__(self) -> str:
        return str(self.path)

    def names(self, folder: str, deep: bool = False) -> list[str]:
        # A listing made during a compaction can miss both the old files and the new one.
        listed = sorted(self._listing(folder, deep))
        while listed != (again := sorted(self._listing(folder, deep))):
            listed = again
        return listed

    def _listing(self, folder: str, deep: bool) -> Iterator[str]:
        with contextlib.suppress(FileNotFoundError), os.scandir(self.path / folder) as entries:
            for entry in entries:
                if entry.name[0] in "._":
                    continue
                if (not deep and entry.is_symlink()) or entry.is_file(follow_symlinks=False):
                    yield f"{folder}/{entry.name}"
                elif deep and entry.is_dir(follow_symlinks=False):
                    yield from self._listing(f"{folder}/{entry.name}", deep)

    def open(self, name: str) -> Any:
        return pa.OSFile(os.fsencode(self.path / name))

    def read(self, name: str) -> bytes:
        return (self.path / name).read_bytes()

    def write(self, name: str, content: bytes) -> None:
        write_atomically(self.path / name, lambda path: path.write_bytes(content))

    def remove(self, name: str) -> None:
        (self.path / name).unlink(missing_ok=True)

    def move(self, name: str, to: str) -> None:
        if (self.path / name).is_symlink() or (self.path / to).exists():
            raise FileExistsError(to)  # Moving would break the link, or lose the other file.
        (self.path / to).parent.mkdir(parents=True, exist_ok=True)
        (self.path / name).rename(self.path / to)

    @contextlib.contextmanager
    def exclusive(self) -> Iterator[None]:
        with (self.path / ".lock").open("a") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield
