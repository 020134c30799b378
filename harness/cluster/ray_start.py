"""`ray start`, able to join a head that listens on loopback only, and quicker for a private Ray.

Ray has one switch for both: keeping to loopback forbids a second node, and allowing one swaps
127.0.0.1 for the machine's outward address. The nodes' own processes need only the first half.
"""

import os
import time

from ray._private import ray_constants, services
from ray._private.node import Node
from ray.scripts import scripts

from agents.worker.lifetime import die_with
from harness.cluster import PRIVATE

_RAYLET_S = 30


def hurry() -> None:
    """Leave out the dashboard's server, which Ray starts even with no dashboard, and poll often."""
    start_raylet = Node.start_ray_processes

    def start_and_wait(node: Node) -> None:
        start_raylet(node)
        deadline = time.monotonic() + _RAYLET_S
        # Ray would ask for the node once a second.
        while time.monotonic() < deadline and not node.dead_processes():
            if node.get_gcs_client().get_all_node_info(timeout=_RAYLET_S):
                return
            time.sleep(0.02)

    Node.start_api_server = lambda *_, **__: None
    Node.start_ray_processes = start_and_wait


if __name__ == "__main__":
    die_with(os.getppid())
    if not ray_constants.ENABLE_RAY_CLUSTER:
        loopback = services.get_node_ip_address()
        services.get_node_ip_address = lambda address=None: loopback
        ray_constants.ENABLE_RAY_CLUSTER = True
    if os.environ.get(PRIVATE):
        hurry()
    scripts.main()
