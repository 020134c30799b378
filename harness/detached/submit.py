"""Hand a run over to the background, and stay until its input is known to be good."""

from __future__ import annotations

import contextlib
import os
import pickle
import shutil
import sys
import time
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path

from agents.host import code_version
from agents.locks import host_lock
from harness.cluster.waits import keeping
from harness.detached import supervisor
from harness.detached.follow import follow_log
from harness.detached.record import Phase, Record, RunState, runs_folder, this_machine, write_json
from harness.errors import ClusterError
from harness.run.campaign import Detached
from harness.run.recorder import latest_run, new_run
from harness.run.request import RunRequest
from harness.run.snapshot import Snapshot
from harness.ssh.gateway import gateway
from results.errors import InputError
from results.output import say
from results.store import Store


def submit(request: RunRequest) -> str:
    """Start the run, and return its id once its plan is stored, or it waits for devices."""
    if ssh := gateway.get():
        return ssh.submit(request)
    with request.notifying_errors():
        run_id = start_run(request, Snapshot.of(request.campaign), say)
    say(f"The run goes on in the background. Next: trtfleet wait {run_id}")
    return run_id


def start_run(request: RunRequest, snapshot: Snapshot, show: Callable[[str], None]) -> str:
    """Start the run on this machine. `show` gets its log's lines until the id is returned."""
    request = _with_absolute_paths(request)
    name = request.campaign.name
    run = latest_run(Store.open(request.store), name) if request.resume else new_run()
    record = Record(runs_folder() / run[0])
    earlier = record.folder.with_name(f".{record.run_id}")
    if record.exists:  # It is being resumed.
        if not record.read().phase.ended:
            raise InputError(f"run {record.run_id} is still going. Let it end, or cancel it")
        shutil.rmtree(earlier, ignore_errors=True)
        record.folder.rename(earlier)
    try:
        _write(record, request, Detached(run, snapshot))
        _start(record, show)
    except BaseException:
        if not (record.exists and record.read().planned):
            shutil.rmtree(record.folder, ignore_errors=True)
            if earlier.exists():
                earlier.rename(record.folder)
        raise
    shutil.rmtree(earlier, ignore_errors=True)
    return record.run_id


def _with_absolute_paths(request: RunRequest) -> RunRequest:
    if gate := request.gate:
        junit, summary = (path and path.absolute() for path in (gate.junit, gate.summary))
        gate = replace(gate, junit=junit, summary=summary)
    return replace(request, store=request.store.absolute(), gate=gate)


def _write(record: Record, request: RunRequest, detached: Detached) -> None:
    """Keep all that the run needs, so that it depends on none of the user's files."""
    record.folder.mkdir(0o700, parents=True, exist_ok=True)
    record.inputs.mkdir(exist_ok=True)
    with keeping(request.deadline), contextlib.ExitStack() as stack:
        # Files that came over SSH have their digests, and are only linked.
        if not detached.snapshot.digests:
            stack.enter_context(host_lock())  # Copying would disturb a timed CPU or Jetson.
        snapshot = detached.snapshot.copied_to(record.inputs)
        _write_inputs(record, request, replace(detached, snapshot=snapshot))
    record.log.touch()
    now, deadline = time.time(), request.deadline
    state = RunState(
        request.campaign.name,
        str(request.store),
        now,
        this_machine(),
        code_version(),
        address=request.hosts.address,
        deadline=deadline and now + deadline - time.monotonic(),
        gate=asdict(request.gate) if request.gate else None,
    )
    record.write(state)


def _write_inputs(record: Record, request: RunRequest, detached: Detached) -> None:
    record.request.write_bytes(pickle.dumps((replace(request, webhook=None), detached)))
    if request.webhook:  # Apart, so that it can be told even if the request cannot be read.
        record.webhook.write_text(request.webhook.url)
    variables = supervisor.environment_to_keep()
    write_json(record.launch, {"python": sys.executable, "cwd": Path.cwd(), "env": variables})
    for path in record.inputs.iterdir():  # The run is to survive a power cut.
        with path.open("rb") as file:
            os.fsync(file.fileno())


def _start(record: Record, show: Callable[[str], None]) -> None:
    def settled() -> bool:
        return record.observe().phase != Phase.STARTING

    supervisor.revive(record, first=True)
    try:
        follow_log(record, settled, show)
    except KeyboardInterrupt:
        record.webhook.unlink(missing_ok=True)  # The submitter tells of this.
        supervisor.cancel(record)
        raise
    state = record.observe()
    if state.phase == Phase.INTERRUPTED:
        raise ClusterError("the run's process was killed as it started. Run the command again")
    if state.phase == Phase.FAILED and not state.planned:
        raise state.error()
