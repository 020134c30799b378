"""A run's events of progress, and how a terminal, a notebook or a log shows them."""

from __future__ import annotations

import contextlib
import importlib
import math
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from results.output import console, printable, say
from results.schema import Row

_LONG_STEP_S, _REMINDER_S = 10, 60


@dataclass(frozen=True)
class DeviceProgress:
    """How many of a device's jobs are done, and what it is doing now."""

    device: str
    done: int
    total: int
    activity: str
    seconds_left: float | None = None


class Progress:
    """Receives a run's events. This base class ignores them."""

    def announce(self, activity: str) -> None:
        """The submitter has begun something slow."""

    def meanwhile(self, activity: str) -> None:
        """The submitter has begun something slow while devices work. Any thread may call this."""

    def planned(self, hosts: Collection[str], rejoin_s: float) -> None:
        """The plan is in the store. It needs these hosts, which may be away for `rejoin_s`."""

    def update(self, devices: Sequence[DeviceProgress], seconds_left: float | None) -> None:
        """Called about twice a second while jobs run."""

    def finished(self, rows: Sequence[Row]) -> None:
        """A job's rows are in the store."""


class _StepClock:
    """Tells for how long each device has been at its present step."""

    def __init__(self) -> None:
        self._began: dict[str, tuple[str, float]] = {}

    def seconds(self, state: DeviceProgress) -> float:
        now = time.monotonic()
        activity, since = self._began.get(state.device, (None, now))
        since = since if activity == state.activity else now
        self._began[state.device] = state.activity, since
        return now - since

    def with_minutes(self, state: DeviceProgress) -> str:
        minutes = self.seconds(state) // 60
        so_far = f" ({minutes:.0f} min so far)" if minutes and state.done < state.total else ""
        return state.activity + so_far


class ProgressLines(Progress):
    """Prints a line on standard error as each job ends, and now and then during long steps."""

    def __init__(self) -> None:
        self._left: float | None = None
        self._clock = _StepClock()
        self._told, self._told_at = set[tuple[str, str]](), -math.inf

    def announce(self, activity: str) -> None:
        say(activity)

    def meanwhile(self, activity: str) -> None:
        say(activity)

    def update(self, devices: Sequence[DeviceProgress], seconds_left: float | None) -> None:
        """Name the newest long step, in one line however large the fleet is."""
        self._left, seconds = seconds_left, self._clock.seconds
        long = [d for d in devices if seconds(d) >= _LONG_STEP_S and d.done < d.total]
        steps = {(state.device, state.activity) for state in long}
        pause_s = _LONG_STEP_S if steps - self._told else _REMINDER_S
        if long and time.monotonic() - self._told_at >= pause_s:
            newest = min(long, key=seconds)
            others = f"; long steps on other devices: {len(long) - 1}" if len(long) > 1 else ""
            say(f"{newest.device}: {self._clock.with_minutes(newest)}{others}")
            self._told, self._told_at = steps, time.monotonic()

    def finished(self, rows: Sequence[Row]) -> None:
        first, counts = rows[0], Counter(row["status"] for row in rows)
        outcome = ", ".join(f"{count} {status}" for status, count in counts.items())
        job = " ".join(first[key] for key in ("model", "backend", "precision", "profile"))
        left = f" ({time_left(self._left)})" if self._left else ""
        say(f"{first['device'] or first['device_model']}: {job}: {outcome}{left}")


class _ProgressTable(Progress):
    """Keeps a bar for each device up to date. `draw` replaces what was drawn before."""

    def __init__(self, draw: Callable[[Text | Table], object]) -> None:
        self._draw, self._shown, self._clock = draw, object(), _StepClock()

    def announce(self, activity: str) -> None:
        self._draw(Text(printable(activity), "dim"))
        self._shown = None

    def update(self, devices: Sequence[DeviceProgress], seconds_left: float | None) -> None:
        caption = time_left(seconds_left) if seconds_left else None
        devices = [
            replace(d, activity=self._clock.with_minutes(d), seconds_left=None) for d in devices
        ]
        drawn = devices, caption
        if drawn == self._shown:
            return  # Drawing takes CPU time, and the CPU may be what is being timed.
        self._shown = drawn
        grid = Table.grid(padding=(0, 2))
        for state in devices:
            bar = ProgressBar(state.total or 1, state.done, width=16)
            activity = Text(printable(state.activity), overflow="ellipsis", no_wrap=True)
            grid.add_row(
                Text(printable(state.device)), bar, f"{state.done}/{state.total}", activity
            )
        grid.caption, grid.caption_justify = caption, "left"
        self._draw(grid)


@contextlib.contextmanager
def live_progress(log_lines: bool = True, instead: Progress | None = None) -> Iterator[Progress]:
    """Yield the display that suits where this process runs, unless one is given `instead`.

    Outside a terminal or a notebook, that is `ProgressLines`, or nothing without `log_lines`.
    """
    errors = console(stderr=True)
    if instead:
        yield instead
    elif errors.is_jupyter:
        # rich's Live would need ipywidgets here. Every notebook can update a display.
        ipython = importlib.import_module("IPython.display")
        output = ipython.display(Text(), display_id=True)
        try:
            yield _ProgressTable(output.update)
        finally:
            output.update(Text())
    elif errors.is_interactive:
        live = Live(console=errors, auto_refresh=False, transient=True, redirect_stdout=False)
        with live:
            yield _ProgressTable(partial(live.update, refresh=True))
    else:
        yield ProgressLines() if log_lines else Progress()


def time_left(seconds: float) -> str:
    amount = f"{seconds / 60:.0f} min" if seconds > 90 else f"{5 * round(seconds / 5) or 5} s"
    return f"about {amount} left"
