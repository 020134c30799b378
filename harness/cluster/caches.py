"""Reach the cache of this host or of each host of a cluster, to list, prune and copy from it."""

from __future__ import annotations

import contextlib
import shutil
import socket
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from agents import remote_cache
from agents.cache import Bundle
from agents.paths import naming_full_disk
from agents.trtexec import time_engine
from agents.worker.backends.trt.engine import DIGEST_BYTES
from harness.cluster.connection import agent_nodes, gpus_to_claim, joined, on_nodes
from harness.cluster.settings import CHUNK_BYTES
from harness.errors import ClusterError
from harness.ssh.gateway import gateway
from results.errors import InputError, NothingToDo
from results.schema import Row
from results.select import mask
from results.store import Store

# Runs a function of `agents` on one host.
Call = Callable[..., Any]

_ENGINE_COLUMNS = ("model", "device", "runtime", "backend", "precision", "profile")


@contextlib.contextmanager
def open_caches(address: str | None) -> Iterator[dict[str, Call]]:
    if ssh := gateway.get():
        with ssh.open_caches() as caches:
            yield caches
        return
    if address is None:
        yield {socket.gethostname(): here}
        return
    with joined(address) as watch:
        from agents.tasks import as_task

        def call_on(node: Any) -> Call:
            def call(function: Callable[..., Any], *arguments: Any) -> Any:
                gpus = gpus_to_claim(node) if function is time_engine else 0
                answers = on_nodes(watch, [node], as_task(function), *arguments, gpus=gpus)
                if node not in answers:
                    raise ClusterError(f"{node.name} did not answer. Try again")
                return answers[node]

            return call

        yield {node.name: call_on(node) for node in agent_nodes(watch)}


def here(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)


def export_bundle(calls: list[Call], digest: str, target: Path) -> list[Path] | None:
    """Copy the bundle from the first cache that has it intact. None if none has."""
    for call in calls:
        sizes = call(remote_cache.files_of, digest)
        if sizes is None:
            continue
        with naming_full_disk(target), tempfile.TemporaryDirectory(dir=target, prefix=".") as name:
            staged = Path(name)
            for relative, size in sizes.items():
                path = staged / relative
                if not path.resolve().is_relative_to(staged.resolve()):
                    raise ClusterError(f"a host offered '{relative}', which is not in its cache")
                path.parent.mkdir(parents=True, exist_ok=True)
                with path.open("wb") as file:
                    for offset in range(0, size, CHUNK_BYTES):
                        file.write(call(remote_cache.read_chunk, relative, offset, CHUNK_BYTES))
            folder = staged / "bundles" / digest
            bundle = Bundle.of(folder)
            if bundle.digest != digest:
                continue
            written = [target / name for name in bundle.files]
            if bundle.files:
                shutil.copytree(folder, target, dirs_exist_ok=True, copy_function=shutil.move)
            for kernels in staged.glob("kernels/*"):
                written.append(target / "runtime.cache")
                written[-1].write_bytes(kernels.read_bytes()[DIGEST_BYTES:])
            return written
    return None


def list_entries(address: str | None) -> list[Row]:
    """Return a record of each cached bundle: host by host, the least recently used first."""
    with open_caches(address) as caches:
        entries = [
            {"host": host, **entry}
            for host, call in caches.items()
            for entry in call(remote_cache.list_cache)
        ]
    for entry in entries:
        idle_hours = round(entry.pop("idle_s") / 3600, 2)
        entry |= {"id": entry["digest"][:12], "mb": entry["bytes"] / 1e6, "idle_hours": idle_hours}
    return entries


def prune_caches(address: str | None, limit_bytes: int) -> list[Row]:
    """Shrink each host's cache to the limit, and return a record of what that freed."""
    with open_caches(address) as caches:
        return [
            {"host": host, **call(remote_cache.prune, limit_bytes)} for host, call in caches.items()
        ]


def cache_limits(address: str | None, change: bool, limit_bytes: int | None) -> list[Row]:
    """Return each host's limit and size. With `change`, set the limit first."""
    with open_caches(address) as caches:
        return [
            {"host": host, **call(remote_cache.limit, change, limit_bytes)}
            for host, call in caches.items()
        ]


@dataclass(frozen=True)
class EngineExport:
    """The files that were copied out. `problem` says what no cache holds, and what to do."""

    paths: list[Path]
    problem: str | None


def export_engine(
    store: Path, run: str | None, where: Sequence[str], address: str | None, out: Path
) -> EngineExport:
    """Copy the one engine of the selected rows, with its model and its caches, to `out`."""
    row = _engine_row(Store.open(store), run, where)
    if out.exists() and any(out.iterdir()):
        raise InputError(f"{out} is not empty. Name a new folder with --out")
    out.mkdir(parents=True, exist_ok=True)
    digests = {"model": row["graph_hash"], "engine": row["engine_hash"]}
    with open_caches(address) as caches:
        copied = {what: copy_bundle(caches, row, digest, out) for what, digest in digests.items()}
    absent = " and the ".join(what for what, paths in copied.items() if paths is None)
    fix = f"If {row['host']} is another machine, add --address"
    problem = f"no cache holds the {absent}. {'Run the campaign again' if address else fix}"
    paths = [path for paths in copied.values() for path in paths or ()]
    return EngineExport(paths, problem if absent else None)


def copy_bundle(caches: dict[str, Call], row: Row, digest: str, out: Path) -> list[Path] | None:
    """Copy a bundle from this host's cache, or else from that of the host that measured the row."""
    measuring_host = (call for host, call in caches.items() if host == row["host"])
    return export_bundle([here, *measuring_host], digest, out)


def _engine_row(store: Store, run: str | None, where: Sequence[str]) -> Row:
    table = store.table(None, store.find_run(run or store.last_ended_run()))
    rows = table.filter(mask(table, where)).to_pylist()
    engines = {(row["engine_hash"], row["graph_hash"]): row for row in rows if row["engine_hash"]}
    if not engines:
        raise NothingToDo("no row with an engine matches. `trtfleet show` lists the run's rows")
    if len(engines) > 1:
        selectors = (
            ",".join(f"{column}={row[column]}" for column in _ENGINE_COLUMNS)
            for row in engines.values()
        )
        problem = f"these rows have {len(engines)} engines. Pick one with --where:"
        raise InputError("\n  ".join([problem, *selectors]))
    return next(iter(engines.values()))
