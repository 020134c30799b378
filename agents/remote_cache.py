"""What a submitter asks of a host's cache: to take bundles in, list, prune and read them.

Files travel in chunks, so that none has to fit in memory.
"""

from __future__ import annotations

import contextlib
import shutil
from dataclasses import asdict
from pathlib import Path
from typing import Any

from agents.cache import Bundle, Cache
from agents.eviction import INCOMING
from agents.locks import host_lock
from agents.paths import naming_full_disk
from inventory.backends import backend_of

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
    with host_lock(), naming_full_disk(path):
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
    return cache.scratch / f"{INCOMING}-{transfer}"


def list_cache() -> list[dict[str, Any]]:
    """Describe each bundle, least recently used first."""
    cache = Cache()
    recipes = {digest: recipe for _, digest, recipe in cache.memo_files()}
    listed = []
    for entry in cache.eviction.entries():
        with contextlib.suppress(FileNotFoundError):  # Another process is pruning.
            kind = _kind(cache.bundles / entry.digest, recipes.get(entry.digest, {}))
            listed.append({**asdict(entry), "kind": kind})
    return listed


def prune(limit_bytes: int) -> dict[str, int]:
    """Remove the least recently used bundles that no run is using, until the rest fits."""
    return Cache().eviction.prune(limit_bytes)


def limit(change: bool = False, limit_bytes: int | None = None) -> dict[str, Any]:
    """Return the cache's limit and size. With `change`, first set it, or reset it by None."""
    cache = Cache()
    if change:
        cache.eviction.set_limit(limit_bytes)
    used = sum(entry.bytes for entry in cache.eviction.entries())
    return {"folder": str(cache.root), "limit_bytes": cache.eviction.limit(), "used_bytes": used}


def release() -> None:
    """Give up what the calling command has used here."""
    Cache().unpin()


def files_of(digest: str) -> dict[str, int] | None:
    """Return the size of each file of a bundle, by its path in the cache."""
    cache = Cache()
    folder = cache.bundles / digest
    if not digest.isalnum() or not folder.is_dir():
        return None
    # An engine has kernels for each driver and rebuild, of which the newest go.
    kernels = sorted(cache.kernels.glob(f"{digest}*"), key=lambda path: path.stat().st_mtime)
    paths = [path for path in (*folder.rglob("*"), *kernels[-1:]) if path.is_file()]
    return {path.relative_to(cache.root).as_posix(): path.stat().st_size for path in paths}


def read_chunk(name: str, offset: int, size: int) -> bytes:
    root = Cache().root.resolve()
    if not (root / name).resolve().is_relative_to(root):
        raise ValueError(f"'{name}' lies outside the cache")
    with (root / name).open("rb") as file:
        file.seek(offset)
        return file.read(size)


def _kind(folder: Path, recipe: dict[str, Any]) -> str:
    if "engine" in recipe:
        return (
            f"{recipe['precision']} engine"
            if backend_of(recipe["backend"]).builds_engines
            else "session"
        )
    if "timings" in recipe:
        return "timing cache"
    if "conversion" in recipe:
        return f"{recipe['precision']} model"
    names = {path.name for path in folder.iterdir()}
    kinds = {
        "model.onnx": "model",
        "tensors.npz": "inputs",
        "0000.npz": "calibration data",
        "entry.py": "worker",
    }
    return (
        "reference" if recipe else next((kinds[name] for name in kinds if name in names), "other")
    )
