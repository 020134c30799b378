"""The messages between a command and its server, over the standard streams of one `ssh`."""

from __future__ import annotations

import io
import pickle
import struct
import sys
from collections.abc import Callable
from dataclasses import is_dataclass
from datetime import datetime
from enum import Enum, StrEnum, auto
from pathlib import Path
from typing import IO, Any

from harness.errors import ClusterError
from inventory.selector import SelectorError
from results.errors import InputError, NothingToDo

# These are raised again on the user's machine, and so give the same exit statuses.
ERRORS = (InputError, SelectorError, NothingToDo, ClusterError)

_LENGTH = struct.Struct("!Q")
_PACKAGES = ("harness", "agents", "inventory", "results")


class Reply(StrEnum):
    """What a server's message holds. One of the first three ends a call."""

    VALUE = auto()
    ERROR = auto()
    OS_ERROR = auto()
    EVENT = auto()
    WARNING = auto()
    STDOUT = auto()
    STDERR = auto()


class Pickler(pickle.Pickler):
    """Pickles paths, times and NumPy's numbers in a form that needs none of their own modules."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Path):
            return _path, (str(value),)
        if isinstance(value, datetime):
            return _time, (value.isoformat(),)
        if isinstance(value, Enum):  # Python 3.11.2 would pickle it as a call of `getattr`.
            return type(value), (value.value,)
        if "numpy" in sys.modules and isinstance(value, sys.modules["numpy"].generic):
            return _plain, (value.item(),)
        return NotImplemented


def _path(text: str) -> Path:
    return Path(text)


def _time(text: str) -> datetime:
    return datetime.fromisoformat(text)


def _plain(value: object) -> object:
    return value


class _DataUnpickler(pickle.Unpickler):
    """Reads only data, so that a rented host cannot run code on the user's machine."""

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] in _PACKAGES:
            found = getattr(sys.modules.get(module), name, None)
            if found in (_path, _time, _plain):
                return found
            if isinstance(found, type) and (is_dataclass(found) or issubclass(found, Enum)):
                return found
        raise ClusterError(f"the host answered with {module}.{name}, which is not data")


def load_data(content: bytes) -> Any:
    return _DataUnpickler(io.BytesIO(content)).load()


def send(stream: IO[bytes], message: Any) -> None:
    buffer = io.BytesIO()
    Pickler(buffer, protocol=5).dump(message)
    unsent = memoryview(_LENGTH.pack(buffer.tell()) + buffer.getvalue())
    while unsent:
        unsent = unsent[stream.write(unsent) :]


def receive(stream: IO[bytes], load: Callable[[bytes], Any] = load_data) -> Any:
    """Return the next message. Raise EOFError if the other end has gone."""
    [length] = _LENGTH.unpack(_read(stream, _LENGTH.size))
    return load(_read(stream, length))


def _read(stream: IO[bytes], length: int) -> bytes:
    content = bytearray()
    while len(content) < length:
        if not (part := stream.read(min(length - len(content), 2**20))):
            raise EOFError
        content += part
    return bytes(content)
