"""Prepare a run's models side by side in the background, and hand over each job that is ready."""

from __future__ import annotations

import contextlib
import contextvars
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeVar

from agents.worker.contract import Fault, StepError
from harness.errors import RunEnded
from harness.models.sandbox import Sandbox
from harness.planning.jobs import PlannedJob, timed_together
from harness.planning.model import Model
from harness.run.files import JobFiles
from harness.run.job_run import JobRun, prepare_jobs
from harness.run.prepare import Preparer
from harness.run.progress import Progress
from harness.run.room import room_here
from inventory.devices import Device

T = TypeVar("T")
_HASHING_THREADS = 4
_STOP_S = 1.0
# One model's jobs, grouped as they are timed.
_Groups = deque[list[PlannedJob]]


class _Crowded(Exception):
    """A model's process failed in a way that the other models' processes may have caused."""


class _LaneSandbox(Sandbox):
    """The sandbox of one thread, which another thread can stop."""

    def __init__(self, deadline: float | None, crowded: bool) -> None:
        super().__init__(deadline)
        self._crowded, self._stopped = crowded, False

    def call(self, timeout_s: float, function: Callable[..., T], *arguments: Any) -> T:
        try:
            if not self._stopped:
                return super().call(timeout_s, function, *arguments)
        except StepError as error:
            if not self._stopped:
                if self._crowded and error.fault in (Fault.CRASH, Fault.MEMORY, Fault.TIMEOUT):
                    raise _Crowded from None
                raise
        raise RunEnded("the run has ended")

    def stop(self) -> None:
        self._stopped = True
        if child := self._child:
            child[0].kill()


class Preparation:
    """Makes the files of these jobs, from when it is entered until it is left.

    `own_hosts` names the hosts that are this machine, whose devices its work could disturb.
    """

    def __init__(
        self,
        jobs: Sequence[PlannedJob],
        preparer: Preparer,
        own_hosts: Collection[str],
        progress: Progress,
        deadline: float | None,
    ) -> None:
        self._preparer, self._progress, self._deadline = preparer, progress, deadline
        self._own_hosts = own_hosts
        by_model: dict[Model, _Groups] = {}
        for group in timed_together(jobs):
            by_model.setdefault(group[0].model, deque()).append(group)
        sizes = {model: preparer.size_of(model) for model in by_model}
        # The jobs that `take` has yet to return, each with the size of its model.
        self.awaited = {job: sizes[job.model] for job in jobs}
        devices = {place.device.id: place.device for job in jobs for place in job.places}
        own = [device for device in devices.values() if device.host in own_hosts]
        self._room = room_here(list(sizes.values()), own)
        # Side by side, the largest is the last to end, so it is the first to start.
        order = (
            sorted(sizes, key=sizes.__getitem__, reverse=True) if self._room.lanes > 1 else sizes
        )
        self._waiting = deque(by_model[model] for model in order)
        self._put_off: deque[_Groups] = deque()
        self._sandboxes: list[_LaneSandbox] = []
        self._news = threading.Condition()
        self._ready: dict[PlannedJob, JobFiles] = {}
        self._failed: list[JobRun] = []
        self._error: BaseException | None = None
        self._announce = progress.announce
        self._stopped = self.ended = False

    def __enter__(self) -> Preparation:
        self._thread = _in_background(self._prepare_all)
        return self

    def __exit__(self, *_: object) -> None:
        self._stopped = True
        for sandbox in self._sandboxes:
            sandbox.stop()
        self._thread.join(_STOP_S)  # It may be waiting for a lock.

    def is_beside(self, device: Device) -> bool:
        """Tell whether models are still being prepared on the device's host."""
        return not self.ended and device.host in self._own_hosts

    def holds_back(self, device: Device) -> bool:
        """Tell whether the device must not start yet, as preparing would move all its latencies."""
        spared = device.kind != "cpu" and not device.shares_module and self._room.beside_gpus
        return self.is_beside(device) and not spared

    def wait_for_work(self, timeout_s: float | None = None) -> bool:
        """Wait until a job can start, or none is left to prepare. Return False if it timed out."""

        def has_work() -> bool:
            devices = (place.device for job in self._ready for place in job.places)
            return self.ended or bool(self._error) or not all(map(self.holds_back, devices))

        began = time.monotonic()
        with self._news:
            while not self._news.wait_for(has_work, 0.2):  # A signal may wake another thread.
                if timeout_s is not None and time.monotonic() - began > timeout_s:
                    return False
        return True

    def take(self) -> tuple[dict[PlannedJob, JobFiles], list[JobRun]]:
        """Return the jobs that have got their files since the last call, and those that cannot."""
        with self._news:
            if self._error and not self._failed:
                raise self._error
            ready, failed, self._ready, self._failed = self._ready, self._failed, {}, []
        for job in (*ready, *(run.job for run in failed)):
            del self.awaited[job]
        return ready, failed

    def leave_the_display(self) -> None:
        """From now on the devices' progress is on show, and announcements must not replace it."""
        with self._news:
            self._announce = self._progress.meanwhile

    def _prepare_all(self) -> None:
        try:
            if self._room.cpus:  # This thread's alone, and that of all that it starts.
                with contextlib.suppress(OSError):
                    os.sched_setaffinity(0, self._room.cpus)
            crowded = self._room.lanes > 1
            lanes = [
                _in_background(self._serve, self._waiting, crowded) for _ in range(self._room.lanes)
            ]
            for lane in lanes:
                lane.join()
            self._serve(self._put_off, crowded=False)
        finally:
            with self._news:
                self.ended = True
                self._news.notify_all()

    def _serve(self, queue: deque[_Groups], crowded: bool) -> None:
        """Prepare models from the queue, one after another, with one sandbox."""
        sandbox = _LaneSandbox(self._deadline, crowded)
        self._sandboxes.append(sandbox)
        preparer = self._preparer.with_sandbox(sandbox, self._tell)
        try:
            while groups := _next_of(queue):
                try:
                    while groups and not (self._stopped or self._error):
                        self._prepare(groups[0], preparer)
                        groups.popleft()
                except _Crowded:
                    self._put_off.append(groups)
        except BaseException as error:  # It is raised again where the run can end on it.
            with self._news:
                self._error = self._error or error
                self._news.notify_all()
        finally:
            sandbox.close()

    def _prepare(self, group: list[PlannedJob], preparer: Preparer) -> None:
        failed: list[JobRun] = []
        ready = prepare_jobs(group, preparer, failed.extend)
        with self._news:
            self._ready |= ready
            self._failed += failed
            self._news.notify_all()

    def _tell(self, activity: str) -> None:
        with self._news:
            if not self._stopped:
                self._announce(activity)


def hash_ahead(models: Sequence[Model], preparer: Preparer) -> None:
    """Begin to hash the models. Whoever needs a digest waits for it, and meets any error then."""
    queue = deque(models)

    def hash_all() -> None:
        with contextlib.suppress(Exception):
            while model := _next_of(queue):
                preparer.identity(model.facts.files)

    for _ in models[:_HASHING_THREADS]:
        _in_background(hash_all)


def _next_of(queue: deque[T]) -> T | None:
    try:
        return queue.popleft()
    except IndexError:
        return None


def _in_background(function: Callable[..., None], *arguments: Any) -> threading.Thread:
    """Start a thread that acts for this command. A pool's would hold up Ctrl-C behind a lock."""
    context = contextvars.copy_context()
    thread = threading.Thread(target=context.run, args=(function, *arguments), daemon=True)
    thread.start()
    return thread
