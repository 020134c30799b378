"""A Ray of this host alone, on loopback, that ends with the process that started it."""

from __future__ import annotations

import secrets
import time

from agents.host import HostSettings
from harness.cluster.kept import KeptNode
from harness.cluster.network import port_arguments
from harness.cluster.settings import LOOPBACK, ONLY_LOOPBACK, head_arguments, node_arguments
from harness.errors import ClusterError
from inventory.devices import Host

_START_TIMEOUT_S = 120
# It keeps this host's other users from submitting code.
_TOKEN = secrets.token_hex(32)


class PrivateRay:
    """It starts in the background; `address` waits for it."""

    def __init__(self, host: Host, settings: HostSettings) -> None:
        self.environment = {
            **ONLY_LOOPBACK,
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": _TOKEN,
            "RAY_USE_TLS": "0",
        }
        arguments = [*node_arguments(host, LOOPBACK), *port_arguments(None)]
        self._node = KeptNode(
            lambda folder: [*head_arguments(0), f"--temp-dir={folder}", *arguments],
            {**self.environment, **settings.environment()},
        )

    def address(self) -> str:
        announced = self._node.folder / "ray_current_cluster"
        deadline = time.monotonic() + _START_TIMEOUT_S
        while self._node.running and time.monotonic() < deadline:
            if announced.is_file() and (address := announced.read_text().strip()):
                return address
            time.sleep(0.03)
        raise ClusterError(f"Ray did not start on loopback. It said:\n{self._node.last_words()}")

    def close(self) -> None:
        self._node.close()
