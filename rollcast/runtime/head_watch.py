"""Sees that Ray's head is gone before Ray does, which would end this program with no exception."""

import socket
import time
from typing import Any

import ray

CONNECT_SECONDS = 2
PATIENCE_SECONDS = 20  # for a head that is being restarted. Ray ends the program after 60


def _knock(address: tuple[str, int]) -> OSError | None:
    try:
        socket.create_connection(address, CONNECT_SECONDS).close()
    except OSError as error:
        return error
    return None


class HeadWatch:
    """Knocks at the ports of the head, and of this node's own Ray process."""

    def __init__(self) -> None:
        context: Any = ray.get_runtime_context()
        nodes: Any = ray.nodes
        (own,) = (node for node in nodes() if node["NodeID"] == context.get_node_id())
        host, _, port = context.gcs_address.rpartition(":")
        self._head, self._own = (host.strip("[]"), int(port)), (own["NodeManagerAddress"], own["NodeManagerPort"])
        self._silent_since: float | None = None

    def has_lost_own_node(self) -> bool:
        """Any call to Ray would then end the program at once."""
        return isinstance(_knock(self._own), ConnectionRefusedError)

    def head_answers(self) -> bool:
        return _knock(self._head) is None

    def has_lost_head(self) -> bool:
        now = time.monotonic()
        self._silent_since = None if self.head_answers() else self._silent_since or now
        return now - (self._silent_since or now) > PATIENCE_SECONDS or self.has_lost_own_node()
