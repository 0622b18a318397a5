"""A policy behind a `ws://` address, in the openpi protocol."""

from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium import Space
from websockets.exceptions import WebSocketException

from rollcast import usercode
from rollcast.core.arrays import widened
from rollcast.core.checks import real_number, whole_number
from rollcast.core.errors import InputError
from rollcast.core.layout import ActionLayout, Layout, MisfitError
from rollcast.policies.interface import Context, Decision, ServedPolicy, StateLostError
from rollcast.policies.remote import metadata, protocol
from rollcast.policies.remote.connections import Connections


def plain_request(observation: Any, case: Mapping[str, Any]) -> dict[str, Any]:
    request = dict(observation) if isinstance(observation, Mapping) else {"observation": observation}
    return request | ({"prompt": case["prompt"]} if "prompt" in case else {})


def plain_reply(reply: Mapping[str, Any]) -> Any:
    if "actions" not in reply:
        raise InputError(
            f"The server's reply has {list(reply)} but no 'actions'. Map it with --policy-arg reply=file.py:name."
        )
    return reply["actions"]


class RemotePolicy(ServedPolicy):
    """Each slot has its own connection. All requests go out before any reply is awaited, so the waits overlap."""

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        url: str,
        request: str | Callable[..., Any] = plain_request,
        reply: str | Callable[..., Any] = plain_reply,
        chunk: int | None = None,
        timeout: float = 60,
        reconnect: float = 120,
        api_key: str | None = None,
        ignore_metadata: str | list[str] = "",
        proxy: bool = True,
    ) -> None:
        self._url = url
        self._request, self._reply = (usercode.load(f) if isinstance(f, str) else f for f in (request, reply))
        self._chunk = chunk if chunk is None else whole_number("policy-arg chunk", chunk, 1, 10**6)
        self._timeout = real_number("policy-arg timeout", timeout, low=0.001)
        patience = real_number("policy-arg reconnect", reconnect, low=0)
        self._links = Connections(url, api_key, self._timeout, patience, proxy, metadata.ignored_keys(ignore_metadata))
        self._observed, self._acted = Layout(observation_space), ActionLayout(action_space)
        self._padding = self._acted.split(self._acted.blank(1))[0]
        self._plans: dict[int, deque[Any]] = {}
        self._extras: dict[str, Any] = {}
        self.warnings: list[str] = []  # from the server

    def check_ready(self) -> metadata.Metadata:
        self._links.expected = self._links.read_metadata()
        return self._links.expected

    def expect_metadata(self, expected: metadata.Metadata) -> None:
        if expected != self._links.expected:
            self.close()
        self._links.expected = expected

    def act(self, observations: Any, context: Context) -> Any:
        rows = context.active.nonzero()[0].tolist()
        asking = [row for row in rows if context.first[row] or not self._plans[row]]
        try:
            self._exchange(asking, observations, context)
        except BaseException as error:
            self.close()  # replies still on their way belong to no request
            if isinstance(error, OSError | WebSocketException):
                what = f"gave no answer in {self._timeout:g} s" if isinstance(error, TimeoutError) else "went away"
                raise StateLostError(f"The policy server at {self._url} {what}. See --policy-arg timeout.") from None
            raise
        actions = [self._plans[row].popleft() if active else self._padding for row, active in enumerate(context.active)]
        return Decision(actions, self._extras) if self._extras else actions

    def _exchange(self, rows: list[int], observations: Any, context: Context) -> None:
        links = self._links
        new = {row for row in rows if row not in links}
        links.open(rows)
        for row in rows:
            request = self._request(self._observed.row(observations, row), context.cases[row])
            if links.is_rollcast and context.first[row]:
                start = {"seed": context.rngs.seeds[row], "episode": context.episodes[row], "case": context.cases[row]}
                if row in new:
                    start["spaces"] = [protocol.describe_space(each.space) for each in (self._observed, self._acted)]
                request = {**request, protocol.EXTENSION: start}
            links[row].send(protocol.pack(request))
        for row in rows:
            reply = links.receive(links[row], self._timeout)
            self._plans[row] = deque(self._as_chunk(self._reply(reply))[: self._chunk])
            if links.is_rollcast and "warning" in reply:
                self.warnings.append(str(reply["warning"]))
            for name, value in reply.get("extras", {}).items() if links.is_rollcast else ():
                if name not in self._extras:
                    self._extras[name] = np.zeros((len(context.active), *np.shape(value)), np.asarray(value).dtype)
                self._extras[name] = widened(self._extras[name], np.asarray(value))
                self._extras[name][row] = value

    def _as_chunk(self, actions: Any) -> list[Any]:
        layout = self._acted
        if layout.nested:
            return (
                list(actions) if isinstance(actions, list) and isinstance(actions[0], Mapping) else [_tupled(actions)]
            )
        array = np.asarray(actions)
        if array.shape == layout.shape:
            return [array]
        if array.size and (array.shape[1:] == layout.shape or array.size == len(array) * np.prod(layout.shape)):
            return list(array.reshape(-1, *layout.shape))
        raise MisfitError(
            f"The server's actions have shape {array.shape}, but {layout.space} needs {layout.shape} or a chunk of "
            "those. Is it a policy for another environment? If not, map them with --policy-arg reply=file.py:name."
        )

    def close(self) -> None:
        self._links.close()


def _tupled(action: Any) -> Any:
    return tuple(action) if isinstance(action, list) else action
