"""The Ray tasks that an agent runs. Ray retries none of them: that is the submitter's decision."""

from __future__ import annotations

import contextlib
import os
import shutil
import time
from collections.abc import Callable
from typing import Any

import ray

from agents import remote_cache, steps
from agents.cache import Cache
from agents.calls import Ticket, attending
from agents.claims import require_granted
from agents.host import code_version, describe_agent

_GATHER_S = 30


def as_task(function: Callable[..., Any], timed: bool = False) -> Any:
    """Make a task that runs on behalf of a ticket's owner. With `gpu`, Ray must have granted it.

    A `timed` task wraps its result in a `Reply`.
    """

    # Ray rewrites the signature of what it is given, so it gets a stand-in.
    def task(*arguments: Any, ticket: Ticket, gpu: str | None = None) -> Any:
        with attending(ticket) as caller:
            if gpu:
                require_granted(gpu)
            value = function(*arguments)
            return caller.reply(value) if timed else value

    task.__name__ = task.__qualname__ = function.__name__
    return _remote(task)


def _remote(function: Callable[..., Any]) -> Any:
    # Task events feed Ray's dashboard, and cost the head and the submitter CPU.
    return ray.remote(num_cpus=0, max_retries=0, enable_task_events=False)(function)


def _gather(meeting: str, count: int) -> None:
    """Return once `count` of these run on this host at once, each in a Ray worker of its own."""
    deadline = time.monotonic() + _GATHER_S
    with contextlib.suppress(OSError):
        folder = Cache().scratch / meeting
        folder.mkdir(exist_ok=True)
        (folder / str(os.getpid())).touch()
        while len(list(folder.iterdir())) < count and time.monotonic() < deadline:
            time.sleep(0.1)
        shutil.rmtree(folder)  # The others take its absence for the same news.


gather = as_task(_gather)
# It takes no ticket, which a node with another version might not be able to read.
version = _remote(lambda: code_version())
describe = as_task(describe_agent)
run_step = as_task(steps.run_step, timed=True)
missing = as_task(remote_cache.missing)
write_chunk = as_task(remote_cache.write_chunk)
finish_transfer = as_task(remote_cache.finish)
release = as_task(remote_cache.release)
