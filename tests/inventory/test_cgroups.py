import os

import pytest

from harness.cluster.settings import node_arguments
from inventory import probe
from inventory.probe.cpu import find_cpu

SYSTEMS = {
    "a container on version 2": ("0::/", {"cpu.max": "250000 100000", "memory.max": "1000"}),
    "a container on version 1": (
        "5:memory:/docker/ab\n4:cpu,cpuacct:/docker/ab\n0::/",
        {
            "cpu/cpu.cfs_quota_us": "250000",
            "cpu/cpu.cfs_period_us": "100000",
            "memory/memory.limit_in_bytes": "1000",
        },
    ),
    "a service in a limited slice": (
        "0::/lab.slice/agent.service",
        {
            "lab.slice/cpu.max": "250000 100000",
            "lab.slice/memory.max": "max",
            "lab.slice/agent.service/cpu.max": "max 100000",
            "lab.slice/agent.service/memory.max": "1000",
        },
    ),
}


@pytest.fixture
def system(tmp_path, monkeypatch):
    def write(groups, limits):
        files = {f"sys/fs/cgroup/{name}": text for name, text in limits.items()}
        for name, text in {"proc/self/cgroup": groups, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        return tmp_path

    monkeypatch.setattr(probe, "ROOT", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    return write


@pytest.mark.parametrize("name", SYSTEMS)
def test_threads_and_builds_stay_within_the_limits(system, name):
    assert find_cpu(system(*SYSTEMS[name]))["threads"] == 2
    assert "--memory=800" in node_arguments(None, "127.0.0.1")


def test_version_1_has_numbers_for_no_limit(system):
    unlimited = node_arguments(None, "127.0.0.1")
    limits = {
        "cpu/cpu.cfs_quota_us": "-1",
        "cpu/cpu.cfs_period_us": "100000",
        "memory/memory.limit_in_bytes": str(2**63 - 4096),
    }
    assert find_cpu(system("5:memory:/\n4:cpu,cpuacct:/", limits))["threads"] == 8
    assert node_arguments(None, "127.0.0.1") == unlimited
