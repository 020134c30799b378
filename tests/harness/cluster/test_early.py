"""What a command begins before its imports. A stand-in takes the place of Ray's process."""

from dataclasses import replace

import pytest

from agents.host import HostSettings
from agents.locks import host_lock
from harness.cluster import early, nodes
from harness.errors import ClusterError
from tests.support.jobs import CPU, gpu, host

BEFORE = host(gpu(), CPU)


@pytest.fixture
def running(monkeypatch):
    """The nodes that have been started and not closed."""
    running = []

    class Node:
        def __init__(self, *_):
            running.append(self)

        def close(self):
            running.remove(self)

    monkeypatch.setattr(nodes, "KeptNode", Node)
    monkeypatch.setattr(early, "last_description", lambda _: BEFORE)
    monkeypatch.setattr(early, "_probe_if_free", lambda _: None)
    return running


@pytest.mark.parametrize(("now", "kept"), [(BEFORE, 1), (replace(BEFORE, devices=(CPU,)), 0)])
def test_an_early_ray_is_used_only_if_the_devices_are_still_the_same(running, now, kept):
    with early.starting_early(None, {}):
        assert len(running) == 1
        assert bool(early.early_ray(now, HostSettings())) == kept
    assert len(running) == kept


def test_an_early_ray_ends_with_a_command_that_never_needed_it(running):
    with early.starting_early(None, {}):
        assert running
    assert not running


def test_no_ray_starts_beside_a_step_that_has_the_host(running):
    with host_lock(alone=True), early.starting_early(None, {}):
        assert not running


def test_a_head_that_refuses_is_reported_where_the_run_joins_it(monkeypatch):
    asked = []

    def refuse(address):
        asked.append(address)
        raise ClusterError("no token")

    monkeypatch.setattr(early, "reach_head", refuse)
    with early.starting_early("head:1", {}), pytest.raises(ClusterError, match="no token"):
        early.head_at("head:1")
    assert asked == ["head:1"]
