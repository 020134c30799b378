"""A host's cache of models, inputs and engines.

A bundle is a folder named by the digest of its files. It appears by one rename, so it is whole or
absent, and it is hashed again before a run relies on it. A memo names the bundle that a recipe
gave.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Dict

from agents.eviction import IN_USE, LIMIT_FILE, Eviction
from agents.locks import host_is_taken, locked
from agents.paths import expand_user, naming_full_disk
from agents.pins import Pins

Facts = Dict[str, Any]

_FOLDERS = ("bundles", "memos", "kernels", "scratch", "locks", "pins", "hosts")
_BEING_MADE = "a file of the cache that is being made"


def digest_of(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def file_digest(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(2**20):
            digest.update(chunk)
    return digest.hexdigest()


@dataclass(frozen=True)
class Bundle:
    """A set of files that is cached and sent as a whole. `files` maps names to SHA-256 digests."""

    files: dict[str, str]

    @property
    def digest(self) -> str:
        return digest_of(self.files)

    @classmethod
    def of(cls, folder: Path) -> Bundle:
        paths = sorted(path for path in folder.rglob("*") if path.is_file())
        return cls.of_files({path.relative_to(folder).as_posix(): path for path in paths})

    @classmethod
    def of_files(cls, sources: dict[str, Path]) -> Bundle:
        return cls({name: file_digest(path) for name, path in sources.items()})


@dataclass(frozen=True)
class Memo:
    """The files and facts that a recipe gave, and whether they came from the cache."""

    bundle: Bundle
    facts: Facts
    reused: bool


def default_root() -> Path:
    if given := os.environ.get("TRTFLEET_CACHE"):
        return expand_user(given).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "trtfleet"


class Cache:
    """One user's cache folder, which several processes and machines may use at once."""

    def __init__(self, root: Path | None = None) -> None:
        self.root = root or default_root()
        self.bundles = self.root / "bundles"
        self.memos = self.root / "memos"
        self.kernels = self.root / "kernels"
        self.scratch = self.root / "scratch"
        self.locks = self.root / "locks"
        self.hosts = self.root / "hosts"
        self.pins = Pins(self.root / "pins", self.locks / "pins")
        self.eviction = Eviction(self)
        # An exported folder changes hands, and its cache holds the only copy of its jobs' files.
        beside = self.root.parent
        self._exported = (beside / "run.py").exists() and (beside / "code" / "agents").exists()
        for name in _FOLDERS:
            (self.root / name).mkdir(0o777 if self._exported else 0o700, True, exist_ok=True)
        if not self._exported:
            self._make_private()

    def _make_private(self) -> None:
        """Close the folders to other users, and the root too unless it holds other things."""
        folders = [self.root / name for name in _FOLDERS]
        if set(self.root.iterdir()) <= {*folders, self.root / LIMIT_FILE}:
            folders.append(self.root)
        for folder in folders:
            found = folder.stat()
            if found.st_mode & 0o077 and found.st_uid == os.geteuid():
                with contextlib.suppress(OSError):  # Some file systems have no modes.
                    folder.chmod(0o700)

    def path(self, bundle: Bundle) -> Path:
        return self.bundles / bundle.digest

    def holds(self, bundle: Bundle) -> bool:
        """Whether the bundle is here and intact. A damaged one is removed."""
        self.pin([bundle.digest])
        folder = self.path(bundle)
        if not folder.is_dir():
            return False
        with contextlib.suppress(OSError):
            if all(file_digest(folder / name) == sha for name, sha in bundle.files.items()):
                os.utime(folder)
                return True
        self.discard(folder)
        return False

    def pin(self, digests: Iterable[str]) -> None:
        """Spare these bundles from removal for as long as the current command needs them."""
        with contextlib.suppress(OSError):  # What is here is of use on a full disk too.
            self.pins.add(digests)

    def unpin(self) -> None:
        """Give up the current command's bundles, and come back within the limit."""
        self.pins.release()
        if not (self._exported or host_is_taken()):
            self.eviction.keep_to_limit()

    def discard(self, folder: Path) -> None:
        trash = self.scratch / f"discarded-{uuid.uuid4().hex}"
        with contextlib.suppress(FileNotFoundError):
            folder.rename(trash)  # At once, so that nobody finds half of it.
            shutil.rmtree(trash)

    @contextlib.contextmanager
    def staging(self) -> Iterator[Path]:
        """An empty folder on the cache's file system, locked for as long as it is in use."""
        holder = Path(tempfile.mkdtemp(prefix="trtfleet-staging-", dir=self.scratch))
        try:
            with naming_full_disk(self.root), locked(holder / IN_USE):
                (holder / "files").mkdir()
                yield holder / "files"
        finally:
            shutil.rmtree(holder, ignore_errors=True)

    def add(self, folder: Path) -> Bundle:
        """Move a finished folder in, under the digest of what it holds."""
        bundle = Bundle.of(folder)
        if not self.holds(bundle):
            try:
                os.utime(folder)
                folder.rename(self.path(bundle))
            except OSError:
                if not self.path(bundle).is_dir():  # Else another process added the same bytes.
                    raise
            if not self._exported:
                self.eviction.make_room_for(self.path(bundle))
        return bundle

    def add_files(self, sources: dict[str, Path], hashed: Bundle | None = None) -> Bundle:
        """Copy files in. A link would follow later changes to the original."""
        bundle = hashed or Bundle.of_files(sources)
        if self.holds(bundle):
            return bundle
        with self.staging() as folder:
            for name, path in sources.items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, folder / name)
            return self.add(folder)

    def memoized(self, recipe: Any, make: Callable[[Path], Facts]) -> Memo:
        """Return what `make` wrote and returned for this recipe. It runs once among all callers."""
        key = digest_of(recipe)
        with locked(self.locks / key, what=_BEING_MADE):
            if memo := self._recall(key):
                return memo
            with self.staging() as folder:
                facts = make(folder)
                return Memo(self._remember(recipe, folder, facts), facts, reused=False)

    def recall(self, recipe: Any) -> Memo | None:
        """Return what the recipe last gave, if that is here and intact."""
        return self._recall(digest_of(recipe))

    def revise(self, recipe: Any, write: Callable[[Memo | None, Path], None]) -> None:
        """Have `write` make the recipe's files from its present ones, one caller at a time."""
        key = digest_of(recipe)
        with locked(self.locks / key, what=_BEING_MADE), self.staging() as folder:
            write(self._recall(key), folder)
            self._remember(recipe, folder, {})

    def _remember(self, recipe: Any, folder: Path, facts: Facts) -> Bundle:
        bundle = self.add(folder)
        content = {"recipe": recipe, "bundle": asdict(bundle), "facts": facts}
        written = folder.with_name("memo")
        written.write_text(json.dumps({**content, "check": digest_of(content)}))
        written.replace(self.memos / digest_of(recipe))
        return bundle

    def forget(self, recipe: Any) -> None:
        """Have the recipe made anew next time, with new kernels. Its bundle ages out as usual."""
        key = digest_of(recipe)
        with locked(self.locks / key, what=_BEING_MADE):
            if memo := self._recall(key):
                for path in (self.memos / key, *self.kernels.glob(f"{memo.bundle.digest}*")):
                    path.unlink(missing_ok=True)

    def memo_files(self) -> list[tuple[Path, str, Any]]:
        """List each memo's file, with the digest of its bundle and its recipe."""
        found = []
        for path in self.memos.iterdir():
            with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
                memo = json.loads(path.read_text())
                found.append((path, Bundle(**memo["bundle"]).digest, memo["recipe"]))
        return found

    def _recall(self, key: str) -> Memo | None:
        try:
            content = json.loads((self.memos / key).read_text())
            if content.pop("check") != digest_of(content) or digest_of(content["recipe"]) != key:
                return None
            bundle = Bundle(**content["bundle"])
        except (OSError, ValueError, KeyError, TypeError, AttributeError):
            return None
        return Memo(bundle, content["facts"], reused=True) if self.holds(bundle) else None
