"""Take a bundle in, one chunk at a time, so that no file has to fit in memory."""

from __future__ import annotations

import shutil
from pathlib import Path

from agents.cache import Bundle, Cache
from agents.locks import host_lock

# A file's name, an offset in it, and the bytes there.
Chunk = tuple[str, int, bytes]


def missing(bundles: list[Bundle]) -> list[str]:
    cache = Cache()
    with host_lock():
        return [bundle.digest for bundle in bundles if not cache.holds(bundle)]


def write_chunk(transfer: str, name: str, offset: int, content: bytes) -> None:
    folder = _folder(Cache(), transfer)
    path = folder / name
    if not path.resolve().is_relative_to(folder.resolve()):
        raise ValueError(f"'{name}' lies outside its bundle")
    with host_lock():
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
            with path.open("r+b") as file:
                file.seek(offset)
                file.write(content)
        except OSError:
            shutil.rmtree(folder, ignore_errors=True)  # Leave the disk to the jobs that fit.
            raise


def finish(transfer: str, last: Chunk | None) -> str:
    """Return the digest of what arrived. With its last chunk, a small bundle takes one call."""
    if last:
        write_chunk(transfer, *last)
    cache = Cache()
    folder = _folder(cache, transfer)
    try:
        folder.mkdir(exist_ok=True)
        with host_lock():
            return cache.add(folder).digest
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _folder(cache: Cache, transfer: str) -> Path:
    return cache.scratch / f"incoming-{transfer}"
