"""Submits a run to a host, follows it through broken links, and brings its rows home."""

from __future__ import annotations

import json
import logging
import re
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from harness.cluster.credentials import state_folder
from harness.detached.record import Phase, write_json
from harness.errors import ClusterError
from harness.remote import hosted
from harness.remote.client import Client
from harness.remote.parcel import pack
from harness.remote.stores import add_run_files
from harness.remote.transfer import send_files
from harness.run.progress import DeviceProgress, Progress, ProgressLines, live_progress
from harness.run.recorder import reopen
from harness.run.request import Ending, RunRequest
from harness.ssh.connection import Unreachable
from results.check.options import CheckOptions, options_to_wait_with
from results.check.views import ci_files_guard, write_ci_files
from results.errors import InputError
from results.output import Format, say
from results.store import Store, records

log = logging.getLogger("trtfleet")

_Value = TypeVar("_Value")
# How long a lost link is tried again, and the pause between the tries.
PATIENCE_S, _PAUSE_S = 600, 3
_WARNING = "Warning: "


@dataclass(frozen=True)
class _Destination:
    """Where on this machine a run's results are to go. It is kept for a later `wait`."""

    store: str
    junit: str | None = None
    summary: str | None = None

    @staticmethod
    def file(run_id: str) -> Path:
        return state_folder() / "submitted" / f"{run_id}.json"

    @classmethod
    def of(cls, run_id: str) -> _Destination | None:
        path = cls.file(run_id)
        return cls(**json.loads(path.read_text())) if path.exists() else None

    def save(self, run_id: str) -> None:
        self.file(run_id).parent.mkdir(0o700, parents=True, exist_ok=True)
        write_json(self.file(run_id), asdict(self))


class _Run:
    """One run on a host. `run_id` is empty until it has been started or found."""

    def __init__(self, client: Client, progress: Progress) -> None:
        self._client, self.progress = client, progress
        self.run_id, self._lines = "", 0

    def command(self, name: str) -> str:
        return f"trtfleet {name} {self.run_id} --address {self._client.remote}"

    def start(self, request: RunRequest) -> None:
        with request.notifying_errors():  # Once the run has started, its host does that.
            self._start(request)

    def _start(self, request: RunRequest) -> None:
        parcel, sources = pack(request)
        send_files(self._client, sources, self.progress.announce, request.deadline)
        left = None if request.deadline is None else request.deadline - time.monotonic()
        remote = str(self._client.remote)
        try:
            self._adopt(self._client.call(hosted.start, parcel, left, remote, on_event=self._show))
        except Unreachable as error:
            listing = f"`trtfleet runs --address {remote}` lists it"
            raise Unreachable(f"{error}. If the run has started, {listing}") from None
        self.progress.announce(f"Run {self.run_id} has started on {remote}")

    def find(self, given: str) -> dict[str, Any] | None:
        """Adopt the run that `given` names, and return its options of `--check`."""
        run_id, state = self._client.call(hosted.find, given)
        self._adopt(run_id)
        return state.gate

    def expect(self, request: RunRequest) -> None:
        """Have the user's store show the run's rows as pending, and note it for `wait`."""
        gate = request.gate or CheckOptions()
        files = (str(path.absolute()) if path else None for path in (gate.junit, gate.summary))
        _Destination(str(request.store.absolute()), *files).save(self.run_id)
        store = Store.open(request.store)
        store.marks.detach(self.run_id)
        if request.resume:
            reopen(store, self.run_id)
        add_run_files(store, self.run_id, self._call(hosted.rows))

    def follow(self) -> None:
        call = partial(self._client.call, hosted.follow, self.run_id, on_event=self._show)
        self._persist(lambda: call(self._lines))

    def cancel(self, store: Store) -> None:
        try:
            self.progress.announce(f"Cancelling run {self.run_id}")
            self._client.call(hosted.cancel, self.run_id)
            self.bring([store], self._client.call(hosted.rows, self.run_id))
            self._client.call(hosted.forget, self.run_id)
        except (Unreachable, KeyboardInterrupt):
            log.warning("The run may still be going. To end it: %s", self.command("cancel"))
            return
        _Destination.file(self.run_id).unlink(missing_ok=True)
        log.warning("Interrupted. What was finished is in %s; --resume does the rest", store.path)

    def end(self, stores: list[Store], gate: CheckOptions) -> Ending:
        """Bring the rows of the run, which has ended, into the stores, and write the CI files."""
        _, state = self._call(hosted.find)
        judged = state.gate and state.planned and not state.note
        check = self._call(hosted.verdict, gate) if judged else None
        self.bring(stores, self._call(hosted.rows) if state.planned else {})
        if state.note or not state.planned:
            raise state.error()
        rows = records(stores[0].measurements(self.run_id))
        if not rows:
            raise InputError(f"{self._client.remote} no longer has the rows of run {self.run_id}")
        if check:
            write_ci_files(check, gate)
        return Ending(self.run_id, rows, check, state.phase == Phase.CANCELLED)

    def forget(self) -> None:
        self._call(hosted.forget)
        _Destination.file(self.run_id).unlink(missing_ok=True)

    def _adopt(self, run_id: str) -> None:
        if not re.fullmatch(r"\w[\w-]*", run_id):  # It names files here.
            raise ClusterError(f"{self._client.remote} answered with '{run_id}', which is no run")
        self.run_id = run_id

    def bring(self, stores: list[Store], files: dict[str, bytes]) -> None:
        for store in stores:
            add_run_files(store, self.run_id, files)
            store.marks.release(self.run_id)

    def _show(self, event: str | dict[str, Any]) -> None:
        """Show a line of the run's log, or where its devices stand."""
        if isinstance(event, str):
            self._lines += 1
            if event.startswith(_WARNING):
                log.warning("%s", event.removeprefix(_WARNING))
            else:
                self.progress.announce(event)
        elif (devices := event.get("devices")) and not isinstance(self.progress, ProgressLines):
            # Only a table needs these. The run's own log has the lines about long steps.
            fields = ({key: device[key] for key in device.keys() - {"since"}} for device in devices)
            self.progress.update([DeviceProgress(**own) for own in fields], event["seconds_left"])

    def _call(self, function: Callable[..., _Value], *arguments: Any) -> _Value:
        return self._persist(partial(self._client.call, function, self.run_id, *arguments))

    def _persist(self, call: Callable[[], _Value]) -> _Value:
        """Make the call, and again each time that a lost link comes back."""
        while True:
            try:
                return call()
            except Unreachable as error:
                log.warning(
                    "%s. The run goes on there. If you stop here, get its results with: %s",
                    *(error, self.command("wait")),
                )
            self._reconnect()

    def _reconnect(self) -> None:
        give_up = time.monotonic() + PATIENCE_S
        while True:
            time.sleep(_PAUSE_S)
            try:
                self._client.call(hosted.find, self.run_id)
                return self.progress.announce(f"The link to {self._client.remote} is back")
            except Unreachable as error:
                if time.monotonic() > give_up:
                    later = f"The run goes on there. Get its results with: {self.command('wait')}"
                    raise Unreachable(f"{error}. {later}") from None


def detach(client: Client, request: RunRequest) -> str:
    """Start the run on the host, and return its id."""
    with live_progress() as progress:
        run = _Run(client, progress)
        run.start(request)
        run.expect(request)
    say(f"The run goes on in the background. Next: {run.command('wait')}")
    return run.run_id


def carry_out(client: Client, request: RunRequest, progress: Progress | None) -> Ending:
    """Run on the host as in the foreground. It is detached there, and so outlasts the link."""
    with live_progress(instead=progress) as shown:
        run = _Run(client, shown)
        try:
            run.start(request)
            run.expect(request)
            run.follow()
        except KeyboardInterrupt:
            if run.run_id:
                run.cancel(Store.open(request.store))
            raise
        ending = run.end([Store.open(request.store)], request.gate or CheckOptions())
        if not ending.cancelled:  # Whoever cancelled it is still looking at it.
            run.forget()
    return ending


def wait(
    client: Client,
    given: str,
    store: Path | None,
    fallback: Path,
    files: tuple[Path | None, Path | None],
    output: Format,
) -> int:
    """Wait for a host's run, bring its rows here, and print and exit as `run` would have.

    The rows go to `store`, and to the store that the run was submitted with from this machine.
    With neither, they go to `fallback`. `files` are those of `--junit` and `--summary`.
    """
    run = _Run(client, Progress())
    with ci_files_guard(CheckOptions(junit=files[0], summary=files[1])):
        options, noted = run.find(given), _Destination.of(run.run_id)
    own = [Path(noted.store)] if noted and Path(noted.store).is_dir() else []
    paths = [store, *own] if store else own or [fallback]
    noted_files = (noted.junit, noted.summary) if noted else (None, None)
    junit, summary = (
        path or (Path(name) if name else None)
        for path, name in zip(files, noted_files, strict=True)
    )
    gate = options_to_wait_with(options, run.run_id, junit, summary)
    with ci_files_guard(gate), live_progress() as run.progress:
        stores = [Store.create(path) for path in paths]  # A bad path is refused before the wait.
        run.follow()
        ending = run.end(stores, gate)
    if noted:
        replace(noted, summary=None).save(run.run_id)  # It is added to, and once is enough.
    ending.show(paths[0], output)
    return ending.exit_status


def cancel(client: Client, given: str) -> None:
    """End a host's run, and bring what it finished to the store that it was submitted with."""
    run = _Run(client, Progress())
    run.find(given)
    client.call(hosted.cancel, run.run_id)
    _, state = client.call(hosted.find, run.run_id)
    ended = (
        "is cancelled" if state.phase == Phase.CANCELLED else f"had already ended: {state.phase}"
    )
    noted = _Destination.of(run.run_id)
    if noted and Path(noted.store).is_dir():
        run.bring([Store.open(Path(noted.store))], client.call(hosted.rows, run.run_id))
        say(f"Run {run.run_id} {ended}. What was finished is in {noted.store}")
    else:
        say(f"Run {run.run_id} {ended}. To get what was finished: {run.command('wait')}")
