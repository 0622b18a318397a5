"""When one episode asks its policy, and which action it plays at each step. It counts steps, and knows no clock."""

from collections import deque
from typing import Any

from rollcast.core.records import Requests


class ActionPlan:
    """A reply takes effect `latency` steps after its request, and the last chunk is played meanwhile.

    The next request goes out as late as it can for its reply to follow on from that chunk. If the chunk is too short
    for that, its last action is repeated. An episode's first reply is not delayed, since there is no chunk yet.
    """

    def __init__(self, latency: int) -> None:
        self._latency, self.step = latency, 0
        self._actions: deque[Any] = deque()
        self._last_action: Any = None
        self._asked_at = -1
        self._due_at: int | None = None  # the step at which the open request's reply takes effect
        self._reply: tuple[Any, Any] | None = None
        self.extras: Any = None  # the policy's extras that came with the current chunk
        self._requests, self._replies, self._seconds = 0, 0, 0.0

    @property
    def wants_request(self) -> bool:
        return self._due_at is None and self._asked_at != self.step and len(self._actions) <= self._latency

    @property
    def is_waiting(self) -> bool:
        """Whether it cannot step until a reply comes."""
        return self._due_at is not None and self._due_at <= self.step

    @property
    def requests(self) -> Requests:
        return Requests(self._requests, self._seconds / max(1, self._replies))

    def note_request(self) -> None:
        self._asked_at, self._requests = self.step, self._requests + 1
        self._due_at = self.step + (0 if self._last_action is None else self._latency)

    def note_reply(self, actions: Any, extras: Any, seconds: float) -> None:
        self._reply, self._replies, self._seconds = (actions, extras), self._replies + 1, self._seconds + seconds
        self._adopt_reply()

    def _adopt_reply(self) -> None:
        if self._reply and self.is_waiting:
            self._actions, self.extras = deque(self._reply[0]), self._reply[1]
            self._reply = self._due_at = None

    def take_action(self) -> tuple[Any, Any]:
        """The action for this step, and its extras."""
        self._last_action, extras = self._actions.popleft() if self._actions else self._last_action, self.extras
        self.step += 1
        self._adopt_reply()
        return self._last_action, extras

    def discard(self) -> None:
        """Forgets what earlier weights chose. The next request is like an episode's first."""
        self._actions.clear()
        self._asked_at, self._last_action, self._reply, self._due_at = -1, None, None, None
