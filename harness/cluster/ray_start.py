"""`ray start`, able to join a head that listens on loopback only.

Ray has one switch for both: keeping to loopback forbids a second node, and allowing one swaps
127.0.0.1 for the machine's outward address. The nodes' own processes need only the first half.
"""

import os

from ray._private import ray_constants, services
from ray.scripts import scripts

from agents.worker.lifetime import die_with

if __name__ == "__main__":
    die_with(os.getppid())
    if not ray_constants.ENABLE_RAY_CLUSTER:
        loopback = services.get_node_ip_address()
        services.get_node_ip_address = lambda address=None: loopback
        ray_constants.ENABLE_RAY_CLUSTER = True
    scripts.main()
