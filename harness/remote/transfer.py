"""Sends files to a host's cache by content hash, each once, and resumes a broken transfer."""

from __future__ import annotations

import contextlib
import io
import os
import shutil
import threading
import time
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from agents.cache import Bundle, Cache
from agents.eviction import INCOMING
from agents.locks import host_lock
from agents.worker.contract import MODEL_FILE
from harness.cluster.settings import CHUNK_BYTES
from harness.cluster.waits import keeping
from harness.errors import ClusterError
from harness.remote.client import Client
from results.errors import InputError

# A file, or the bytes that one would hold.
Source = Path | bytes


def send_files(
    client: Client,
    sources: Mapping[str, Source],
    tell: Callable[[str], None],
    deadline: float | None = None,
) -> None:
    """See to it that the host has these files, which are keyed by their SHA-256 digests."""

    def call(function: Callable[..., Any], *arguments: Any) -> Any:
        left = None if deadline is None else deadline - time.monotonic()
        return client.call(_between_steps, left, function, *arguments)

    received = call(_lacking, list(sources))
    sizes = {digest: _size(sources[digest]) for digest in received}
    if left := sum(sizes.values()) - sum(received.values()):
        files = "1 file" if len(sizes) == 1 else f"{len(sizes)} files"
        tell(f"Sending {files} to {client.remote}: {left / 1e6:.1f} MB")
    for digest, offset in received.items():
        # If it does not add up, what was there from before may be to blame.
        if not any(_send(call, digest, sources[digest], start) for start in (offset, 0)):
            raise InputError(f"{sources[digest]!s:.300} changed while it was sent. Try again")
    client.call(_let_steps_go_on)


def _size(source: Source) -> int:
    return source.stat().st_size if isinstance(source, Path) else len(source)


def _send(call: Callable[..., Any], digest: str, source: Source, offset: int) -> bool:
    with source.open("rb") if isinstance(source, Path) else io.BytesIO(source) as file:
        file.seek(offset)
        while len(chunk := file.read(CHUNK_BYTES)) == CHUNK_BYTES:
            call(_write, digest, file.tell() - len(chunk), chunk)
        return bool(call(_finish, digest, file.tell() - len(chunk), chunk))


# The rest runs on the host.

# A sender that is silent for this long, as behind a dead link, no longer holds up the host's steps.
_IDLE_S = 60
_holding: list[tuple[contextlib.ExitStack, threading.Timer]] = []


def _between_steps(left: float | None, function: Callable[..., Any], *arguments: Any) -> Any:
    """Call it while no step has the host alone, and keep the lock for the next call.

    Otherwise each chunk would wait for a step of its own, which may take hours on a Jetson.
    """
    if left is not None and left < 0:
        raise ClusterError("the deadline passed while files were sent. Give a later --deadline")
    lock = contextlib.ExitStack()
    with keeping(None if left is None else time.monotonic() + left):
        lock.enter_context(host_lock())
    _let_steps_go_on()
    with lock:
        answer = function(*arguments)
        kept = lock.pop_all()
    _holding.append((kept, timer := threading.Timer(_IDLE_S, kept.close)))
    timer.daemon = True
    timer.start()
    return answer


def _let_steps_go_on() -> None:
    while _holding:
        lock, timer = _holding.pop()
        timer.cancel()
        lock.close()


def cached_path(digest: str) -> Path:
    """Return where a file that was sent lies. It is spared from pruning until the server ends."""
    return Cache().path(_bundle(digest)) / MODEL_FILE


def link(digest: str, target: Path) -> None:
    """Give a file that was sent another name, which outlasts pruning."""
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        target.hardlink_to(cached_path(digest))
    except OSError:  # The cache is on another file system.
        with host_lock():
            shutil.copyfile(cached_path(digest), target)


def _bundle(digest: str) -> Bundle:
    """Name every file as a run names a model, so that the cache holds a model only once."""
    return Bundle({MODEL_FILE: digest})


def _partial(digest: str) -> Path:
    return Cache().scratch / f"{INCOMING}-{digest}" / MODEL_FILE


def _lacking(digests: Collection[str]) -> dict[str, int]:
    """Return each file that the cache lacks, with the bytes of it that have arrived before."""
    cache = Cache()
    partials = {digest: _partial(digest) for digest in digests if not cache.holds(_bundle(digest))}
    return {
        digest: path.stat().st_size if path.exists() else 0 for digest, path in partials.items()
    }


def _write(digest: str, offset: int, chunk: bytes) -> None:
    """Two users may send one file at once. They write the same bytes to the same places."""
    path = _partial(digest)
    try:
        path.parent.mkdir(0o700, exist_ok=True)
        with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
            file.seek(offset)
            file.write(chunk)
    except OSError as error:
        shutil.rmtree(path.parent, ignore_errors=True)  # Leave the disk to the runs that fit.
        raise OSError(error.errno, error.strerror, str(path.parent)) from None


def _finish(digest: str, offset: int, chunk: bytes) -> bool:
    """Add the last chunk, and return whether the cache now holds the file, intact."""
    cache, folder = Cache(), _partial(digest).parent
    _write(digest, offset, chunk)
    with cache.staging() as staged, contextlib.suppress(FileNotFoundError):
        folder.replace(staged)
        if cache.add(staged) == _bundle(digest):
            return True
    return cache.holds(_bundle(digest))  # Another sender may have finished it.
