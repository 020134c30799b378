"""Keep Ray's listening sockets to the node's one address.

Unless that address is 127.0.0.1, Ray's C++ servers bind every interface, and no setting changes
that. A socket cannot be bound again, so each gets a filter, by which the kernel drops whatever is
sent to another address. Newer kernels keep filters for root; there it is tied to the address's
interface instead.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import ipaddress
import os
import socket
import stat
import struct
from collections.abc import Iterator
from pathlib import Path

from harness.cluster.network import interface_of
from harness.cluster.settings import LEAN_WORKER, LOOPBACK, PRELOAD

VARIABLE = "TRTFLEET_LISTEN_ON"
_SO_ATTACH_FILTER, _PIDFD_OPEN, _PIDFD_GETFD = 26, 434, 438
# Classic BPF, from linux/filter.h.
_LOAD_WORD, _LOAD_BYTE, _SHIFT_RIGHT, _IF_EQUAL, _RETURN = 0x20, 0x30, 0x74, 0x15, 0x06
_NAME_BYTES = 16
_IP_HEADER = 2**32 - 0x100000


def worker_environment(ip: str | None) -> dict[str, str]:
    """Return the variables by which each of a node's workers confines itself as it starts."""
    if ip in (None, LOOPBACK):
        return {}
    return {VARIABLE: str(ip), PRELOAD: f"harness.cluster.confine_worker,{LEAN_WORKER}"}


def confine(pid: int, ip: str) -> str | None:
    """Let this process, or one under it, take connections only at `ip`.

    Return the interface, if it had to be tied to one. Raise OSError if the system allows neither.
    """
    interface = None
    for held in _sockets(pid):
        if (
            held.family in (socket.AF_INET, socket.AF_INET6)
            and held.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
            and ipaddress.ip_address(held.getsockname()[0]).is_unspecified
            and not held.getsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, _NAME_BYTES)
        ):
            try:
                _attach_filter(held, ip)
            except PermissionError:
                if not (interface := interface_of(ip)):
                    raise
                held.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, interface.encode())
    return interface


def confine_self(ip: str) -> None:
    """Confine a worker or a driver. If the system forbids that, its node has said so."""
    with contextlib.suppress(OSError):
        confine(os.getpid(), ip)


def _attach_filter(listener: socket.socket, ip: str) -> None:
    program = [  # An operation, how many to skip if true and if false, and an operand.
        (_LOAD_BYTE, 0, 0, _IP_HEADER),
        (_SHIFT_RIGHT, 0, 0, 4),
        (_IF_EQUAL, 0, 5, 4),  # IPv4.
        (_LOAD_WORD, 0, 0, _IP_HEADER + 16),  # The destination.
        (_IF_EQUAL, 2, 0, int(ipaddress.IPv4Address(ip))),
        (_SHIFT_RIGHT, 0, 0, 24),
        (_IF_EQUAL, 0, 1, 127),  # Loopback.
        (_RETURN, 0, 0, 2**32 - 1),
        (_RETURN, 0, 0, 0),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in program))
    described = struct.pack("HP", len(program), ctypes.addressof(code))
    listener.setsockopt(socket.SOL_SOCKET, _SO_ATTACH_FILTER, described)


def _sockets(pid: int) -> Iterator[socket.socket]:
    """Yield a copy of each socket that the process has open."""
    for entry in Path(f"/proc/{pid}/fd").glob("*"):
        try:
            if not entry.is_socket():
                continue
            copy = _copy_descriptor(pid, int(entry.name))
        except OSError as error:
            if error.errno in (errno.EBADF, errno.ESRCH):  # It has been closed since.
                continue
            raise
        if not stat.S_ISSOCK(os.fstat(copy).st_mode):  # Its number has passed to a file.
            os.close(copy)
            continue
        with socket.socket(fileno=copy) as held:
            yield held


def _copy_descriptor(pid: int, number: int) -> int:
    if pid == os.getpid():
        return os.dup(number)
    libc = ctypes.CDLL(None, use_errno=True)

    def call(*arguments: int) -> int:
        if (result := libc.syscall(*map(ctypes.c_long, arguments))) < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        return int(result)

    process = call(_PIDFD_OPEN, pid, 0)  # Some builds of Python lack os.pidfd_open.
    try:
        return call(_PIDFD_GETFD, process, number, 0)
    finally:
        os.close(process)
