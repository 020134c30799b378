"""Start the next worker early, so that it does its imports while the last one has the device.

A process keeps one such worker at most. It opens no CUDA context until it is given a step.
"""

from __future__ import annotations

import array
import contextlib
import json
import os
import socket
import subprocess
import threading
from collections.abc import Sequence

from agents.worker.entry import STAND_BY

# How long it waits for a step once the last has ended.
LINGER_S = 5.0


class _Standby:
    """A worker that waits for its step on a socket. It holds the host's lock while it imports."""

    def __init__(self, program: list[str], environment: dict[str, str], host_lock: int) -> None:
        self.fits = program, environment
        self.socket, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                [*program, STAND_BY, str(os.getpid()), str(host_lock)],
                cwd="/",
                env=environment,
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[host_lock],
                start_new_session=True,
            )

    def end(self) -> None:
        self.socket.close()
        self.process.kill()
        self.process.wait()


_waiting: list[_Standby] = []
_guard = threading.Lock()


def start(program: list[str], environment: dict[str, str], host_lock: int) -> None:
    with _guard, contextlib.suppress(OSError):  # Then the next step starts its own.
        if not _waiting:
            _waiting.append(_Standby(program, environment, host_lock))


def end_soon() -> None:
    """End the waiting worker, unless a step comes for it first."""

    def end(standby: _Standby) -> None:
        with _guard:
            if standby in _waiting:
                _waiting.pop().end()

    for standby in _waiting[:]:
        timer = threading.Timer(LINGER_S, end, [standby])
        timer.daemon = True
        timer.start()


def hand_over(
    command: list[str], environment: dict[str, str], descriptors: Sequence[int]
) -> subprocess.Popen[bytes] | None:
    """Have the waiting worker run the command, with a log and locks. None if there is none fit."""
    with _guard:
        if not _waiting:
            return None
        standby = _waiting.pop()
    if standby.fits == (command[:2], environment):
        rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", descriptors)
        with contextlib.suppress(OSError), standby.socket:  # It may have died.
            standby.socket.sendmsg([json.dumps(command[2:]).encode()], [rights])
            return standby.process
    standby.end()
    return None
