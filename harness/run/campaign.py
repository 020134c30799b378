"""Run a campaign: plan it, prepare its files, dispatch its jobs, and store its rows."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import queue
from collections.abc import Coroutine, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

from agents.cache import Cache
from harness import trace
from harness.campaign.campaign import Campaign
from harness.cluster.fleet import Fleet, Where, open_fleet
from harness.cluster.waits import keeping, name_run
from harness.errors import ClusterError, HeadLost, RunEnded
from harness.planning.jobs import PlannedJob, plan_jobs
from harness.run.files import JobFiles
from harness.run.job_run import JobRun, Record, split_settled
from harness.run.preparation import Preparation, hash_ahead
from harness.run.prepare import Preparer
from harness.run.progress import Progress
from harness.run.recorder import RunRecorder, close_run, latest_run
from harness.run.snapshot import Snapshot
from harness.ssh.gateway import gateway
from results.store import Store

log = logging.getLogger("trtfleet")

# If preparing takes longer than this, Ray is joined meanwhile.
_JOIN_AFTER_S = 0.5


@dataclass(frozen=True)
class Detached:
    """A detached run's id and start, and its own copy of its models.

    When it is interrupted or loses its head, its rows stay pending: it may yet go on.
    """

    run: tuple[str, datetime]
    snapshot: Snapshot
    again: bool = False  # This very request has stored its plan before.


def run_campaign(
    campaign: Campaign,
    store_path: Path,
    where: Where,
    progress: Progress,
    resume: bool = False,
    deadline: float | None = None,
    detached: Detached | None = None,
) -> str:
    """Run the campaign to its end, and return the run's id.

    `deadline` is a reading of `time.monotonic`. However the run ends, each measurement gets a row.
    """
    if ssh := gateway.get():
        return ssh.run_campaign(campaign, store_path, where, progress, resume, deadline)
    snapshot = detached.snapshot if detached else Snapshot.of(campaign)
    models, again = snapshot.models, bool(detached and detached.again)
    cache = Cache()
    with contextlib.ExitStack() as stack:
        stack.callback(cache.unpin)
        stack.enter_context(keeping(deadline))
        if where.wait_s and not detached:
            snapshot = snapshot.copied_to(stack.enter_context(cache.staging()))
        preparer = stack.enter_context(
            contextlib.closing(Preparer(cache, progress.announce, deadline, snapshot))
        )
        hash_ahead(models, preparer)
        fleet = stack.enter_context(open_fleet(where))
        snapshot.require_unchanged()
        with trace.span(trace.COMMAND, "plan"):
            jobs = plan_jobs(campaign, models, fleet.hosts)
        store = (Store.open if resume else Store.create)(store_path.absolute())
        run = detached.run if detached else latest_run(store, campaign.name) if resume else None
        recorder = RunRecorder(store, campaign, preparer, run)
        stack.enter_context(store.running(recorder.run_id))
        name_run(recorder.run_id)
        jobs = recorder.remaining(jobs, again) if resume or again else jobs
        settled, runnable = split_settled(jobs)
        if runnable and not detached:  # This may wait for the host, and so would its submitter.
            fleet.start()
        if not (resume or again):
            with trace.span(trace.COMMAND, "store", "store the plan"):
                recorder.begin(jobs)

        @trace.span(trace.COMMAND, "store", "store rows")
        def record(finished: Sequence[JobRun]) -> None:
            for rows in recorder.record(finished):
                progress.finished(rows)

        try:
            if detached:
                store.marks.detach(recorder.run_id)
            progress.planned(
                {place.device.host for job in runnable for place in job.places},
                max(model.spec.timeouts.rejoin_s for model in models),
            )
            record(settled)
            if runnable:
                fleet.start()
                own_hosts = fleet.own_hosts()
                with Preparation(runnable, preparer, own_hosts, progress, deadline) as coming:
                    _dispatch_when_ready(coming, fleet, cache, record, progress, deadline)
        except (RunEnded, ClusterError) as ending:
            if detached and isinstance(ending, HeadLost):
                raise
            log.warning("The run ends here: %s", ending)
            recorder.abandon(str(ending))
        except KeyboardInterrupt:
            if detached:
                raise
            recorder.abandon("the run was interrupted")
            log.warning(
                "Interrupted. What was finished is in %s; --resume does the rest", store_path
            )
            raise
        except OSError as error:
            raise OSError(
                error.errno,
                f"cannot write to {store_path} ({error.strerror or error}). What was finished is "
                "there; make room, and finish the run with --resume",
            ) from None
        if again:
            close_run(store, recorder.run_id, "its device was not there when the run went on")
    return recorder.run_id


def _dispatch_when_ready(
    coming: Preparation,
    fleet: Fleet,
    cache: Cache,
    record: Record,
    progress: Progress,
    deadline: float | None,
) -> None:
    """Dispatch from when the first job can start. The others join as they get their files."""
    if not coming.wait_for_work(_JOIN_AFTER_S):
        fleet.connect()
        coming.wait_for_work()
    work, failed = coming.take()
    record(failed)
    if work or coming.awaited:
        coming.leave_the_display()
        progress.announce("Starting Ray's workers")
        dispatch_work(work, fleet, cache, record, progress, deadline, coming)


def dispatch_work(
    work: dict[PlannedJob, JobFiles],
    fleet: Fleet,
    cache: Cache,
    record: Record,
    progress: Progress,
    deadline: float | None,
    coming: Preparation | None = None,
) -> None:
    """Run the prepared jobs and any `coming` ones, and pass each finished one to `record`."""
    watch, nodes = fleet.connect()
    # Only now: these import Ray, which reads its settings as it is imported.
    from harness.cluster.agent import Agent
    from harness.run.dispatch import Dispatcher

    cores = {d.host: d.threads for host in fleet.hosts for d in host.devices if d.kind == "cpu"}
    agents = {
        name: Agent(node, watch, cores.get(name) or 1, fleet.is_private)
        for name, node in nodes.items()
    }
    _run_to_end(Dispatcher(work, agents, cache, record, progress, coming).run(watch, deadline))


def _run_to_end(dispatching: Coroutine[Any, Any, None]) -> None:
    """Run the coroutine on a thread of its own, since a notebook has a loop running on this one."""
    with contextlib.closing(asyncio.new_event_loop()) as loop, ThreadPoolExecutor(1) as thread:
        task = loop.create_task(dispatching)
        try:
            ended = thread.submit(loop.run_until_complete, task)
            # Ctrl-C can break a wait on a Condition, and a signal may wake another thread.
            done = queue.SimpleQueue[object]()
            ended.add_done_callback(done.put)
            while True:
                with contextlib.suppress(queue.Empty):
                    done.get(timeout=0.2)
                    break
            ended.result()
        except KeyboardInterrupt:
            loop.call_soon_threadsafe(task.cancel)
            raise
