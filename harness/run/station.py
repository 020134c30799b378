"""One device, as a run uses it: one step at a time, with retries, until it proves broken."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence

from agents import tasks
from agents.cache import Bundle, Cache
from agents.worker.contract import Fault, Job, Outcome, StepError
from harness.campaign.schema import Timeouts
from harness.cluster.agent import Agent, HostGone
from inventory.devices import Device

# How often each fault is tried again. The others would only happen again.
RETRIES = {Fault.LOST: 3, Fault.FILES: 2, Fault.DEVICE: 1, Fault.CRASH: 1, Fault.DISK: 1}
_STRIKES = 3


def _build_memory(model_bytes: int) -> int:
    """An allowance, not a limit: a builder holds the graph, the network and the engine at once."""
    return 2 * 2**30 + 4 * model_bytes


class Station:
    def __init__(self, device: Device, agent: Agent, cache: Cache) -> None:
        self.device, self.agent, self._cache = device, agent, cache
        # First come, first served: the device's jobs take turns, so that drift hits all alike.
        self.turn = asyncio.Lock()
        self.jobs = 0
        self.activity = "waiting"
        self.out_of_service: Outcome | None = None
        self._strikes: set[object] = set()

    async def step(
        self,
        step: str,
        job: Job,
        python: str,
        bundles: Sequence[Bundle],
        timeouts: Timeouts,
        label: str,
        model_bytes: int,
    ) -> Outcome:
        limit = timeouts.build_s if step == "build" else timeouts.step_s
        memory = _build_memory(model_bytes) if step == "build" else 0
        try:
            if not self.out_of_service:  # Files travel while another job has the device.
                await self.agent.deliver(self._cache, bundles, timeouts.rejoin_s)
            async with self.turn:
                if self.out_of_service:
                    return self.out_of_service
                self.activity = label
                try:
                    return await self.agent.call(
                        tasks.run_step,
                        step,
                        job,
                        python,
                        limit,
                        rejoin_s=timeouts.rejoin_s,
                        device=self.device,
                        memory_bytes=memory,
                    )
                finally:
                    self.activity = "waiting"
        except StepError as error:
            outcome = Outcome(error=error.reason, fault=error.fault)
            if isinstance(error, HostGone):
                self.out_of_service = outcome
            return outcome

    def record(self, model: str, failure: Outcome | None) -> None:
        """Note how a job ended. One model that crashes in many jobs counts once."""
        if failure is None:
            self._strikes.clear()
        elif failure.fault in (Fault.CRASH, Fault.TIMEOUT):
            self._strikes.add(model)
        elif failure.fault in RETRIES:
            self._strikes.add(object())
        if failure and len(self._strikes) >= _STRIKES and not self.out_of_service:
            reason = f"{self.device.id} was taken out of the run after {_STRIKES} failures in a row"
            self.out_of_service = Outcome(
                error=f"{reason}; the last: {failure.error}", fault=Fault.DEVICE
            )
