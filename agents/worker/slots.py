"""Load a job's engine into a server's slots, with a launch for each batch size."""

from __future__ import annotations

from dataclasses import replace
from typing import Sequence

from agents.worker.backends import Engine
from agents.worker.contract import Case, Job, Workspace
from agents.worker.steps import bind, open_backend, open_cuda
from agents.worker.timing.lane import Lane
from agents.worker.timing.server import nap, spin
from agents.worker.timing.slot import DeviceSlot


class SlotLoader:
    """The engines that it loads share their weights where they can."""

    def __init__(self, job: Job, workspace: Workspace) -> None:
        self._job, self._workspace, self._backend = job, workspace, open_backend(job)
        self._first: Engine | None = None
        self.pause = nap if job.target.shares_module else spin

    def slots_for(self, streams: int) -> int:
        """One stream needs a second slot to overlap its copies. A CPU has none to overlap."""
        return 1 if self._job.target.kind == "cpu" else max(2, streams)

    def open(self) -> DeviceSlot:
        return DeviceSlot(open_cuda(self._job, metered=True))

    def add(self, slot: DeviceSlot, case: Case, engine: Engine | None = None) -> int:
        """Make the slot serve the case's batch, which is returned."""
        engine = engine or self._load(slot)
        # Where the batch is not known, a request is one inference.
        batch = bind(engine, case, self._workspace).get("batch", case.batch) or 1
        slot.add(batch, Lane(engine, slot.cuda, replace(self._job.budget, cold_l2=False)))
        return batch

    def add_sharing(self, slot: DeviceSlot, cases: Sequence[Case]) -> None:
        """Serve all the cases from one context, as Triton does, if its graphs allow that.

        TensorRT does not promise that a graph outlives a change of shape. So each has to give
        the same bytes after the last change as before it, or else gets a context of its own.
        """
        engine, expected = self._load(slot), {}
        for case in cases:
            batch = self.add(slot, case, engine)
            if not slot.trips[batch].lane.facts["cuda_graph"]:
                break
            expected[batch] = slot.trips[batch].outputs_digest()
        else:
            if all(slot.trips[size].outputs_digest() == want for size, want in expected.items()):
                return
        if len(cases) > 1:
            print("each batch size gets a context of its own")
            slot.clear()
            for case in cases:
                self.add(slot, case)

    def _load(self, slot: DeviceSlot) -> Engine:
        engine = self._backend.load(self._job, self._workspace, slot.cuda, False, self._first)
        self._first = self._first or engine
        return engine
