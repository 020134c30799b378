"""Give a device to one run's steps: to one alone, or to several that time nothing."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator


class Turns:
    """First come, first served, so that a device's jobs take turns and drift hits all alike.

    Steps that can share the device join those that have it, up to `width`, past any that wait to
    be alone. A job has few such steps, so nothing waits for long.
    """

    def __init__(self, width: int) -> None:
        self._width = width
        self._holders: list[bool] = []  # Whether each of them shares.
        self._waiting: dict[asyncio.Event, bool] = {}

    @contextlib.asynccontextmanager
    async def take(self, shared: bool) -> AsyncIterator[None]:
        granted = asyncio.Event()
        self._waiting[granted] = shared
        self._grant()
        try:
            await granted.wait()
            yield
        finally:
            if granted.is_set():
                self._holders.remove(shared)
            else:
                del self._waiting[granted]
            self._grant()

    def _grant(self) -> None:
        for granted, shared in list(self._waiting.items()):
            joins = shared and all(self._holders) and len(self._holders) < self._width
            if joins or not self._holders:
                del self._waiting[granted]
                self._holders.append(shared)
                granted.set()
