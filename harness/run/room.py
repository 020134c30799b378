"""Decide how much work a host has the cores and the memory to do at once."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from agents.sequence import JOBS_IN_TURN
from harness.memory import free_memory
from inventory.devices import Device
from inventory.probe.cpu import find_cpu
from inventory.probe.files import read

# What each conversion, build or timing worker is given. The last has a sampler beside its loop.
_CORES_EACH = 2


@dataclass(frozen=True)
class Room:
    """How this machine prepares a run's models."""

    lanes: int  # How many models are prepared at once.
    beside_gpus: bool = False  # Whether this machine's GPUs may work meanwhile.
    cpus: tuple[int, ...] = ()  # What preparing then keeps to.


def working_memory(model_bytes: int) -> int:
    """Estimate a build's or a conversion's memory. Each holds several copies of the weights."""
    return 2 * 2**30 + 4 * model_bytes


def steps_at_once(cores: int, devices: int) -> int:
    """Return how many untimed steps each of a host's devices may run side by side."""
    return max(1, min(JOBS_IN_TURN, cores // (_CORES_EACH * devices)))


def room_here(model_bytes: Sequence[int], own: Sequence[Device]) -> Room:
    """Return the room for models of these sizes. `own` are this machine's devices in the run."""
    return room_in(_cores(), free_memory(), model_bytes, own)


def room_in(
    cores: Sequence[int], memory: int, model_bytes: Sequence[int], own: Sequence[Device]
) -> Room:
    """Share out a host's free memory and its `cores`, each of which is named by one of its CPUs."""
    fitting = memory // working_memory(max(model_bytes))

    def lanes(usable: int, memory_for: int) -> int:
        return min(len(model_bytes), max(1, usable // _CORES_EACH), memory_for)

    gpus = sum(device.kind != "cpu" and not device.shares_module for device in own)
    spare = cores[_CORES_EACH * gpus :]
    # With less than half of the cores, preparing would lose more time than the GPUs gain.
    if gpus and 2 * len(spare) >= len(cores):
        builds = gpus * steps_at_once(len(cores), len(own))
        if fitting > builds:
            return Room(lanes(len(spare), fitting - builds), True, tuple(spare))
    return Room(max(1, lanes(len(cores), fitting)))


def _cores() -> list[int]:
    """Return one CPU of each physical core that this process may use, within its quota."""
    topology = "/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    cpus = sorted(os.sched_getaffinity(0))
    cores = {read(Path(topology.format(cpu))) or cpu: cpu for cpu in cpus}
    return sorted(cores.values())[: find_cpu(Path("/"))["threads"]]
