from dataclasses import replace

import pytest

from harness.run.room import Room, room_in, steps_at_once
from tests.support.jobs import CPU, gpu

GIB = 2**30
SMALL = [GIB // 4] * 4  # Each is allowed 3 GiB.


@pytest.mark.parametrize(
    ("cores", "free_gib", "sizes", "own", "room"),
    [
        (16, 128, SMALL, [gpu()], Room(4, True, tuple(range(2, 16)))),
        (16, 128, SMALL, [gpu(), gpu("gpu1")], Room(4, True, tuple(range(4, 16)))),
        (16, 128, SMALL, [gpu(f"gpu{i}") for i in range(8)], Room(4)),
        (16, 18, SMALL, [gpu()], Room(2, True, tuple(range(2, 16)))),  # Four builds come first.
        (16, 12, SMALL, [gpu()], Room(4)),
        (16, 128, [40 * GIB, *SMALL], [gpu()], Room(1)),
        (16, 128, SMALL, [CPU], Room(4)),
        (12, 64, SMALL, [replace(gpu(), family="jetson")], Room(4)),
        (2, 128, SMALL, [gpu()], Room(1)),
    ],
)
def test_preparing_keeps_to_the_memory_and_off_the_cores_that_time(
    cores, free_gib, sizes, own, room
):
    assert room_in(range(cores), free_gib * GIB, sizes, own) == room


def test_a_hosts_devices_share_its_cores_for_their_builds():
    assert [steps_at_once(16, devices) for devices in (1, 2, 4, 16)] == [4, 4, 2, 1]
