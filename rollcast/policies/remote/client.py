"""A policy behind a `ws://` address, in the openpi protocol."""

import contextlib
import time
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium import Space
from websockets.exceptions import InvalidStatus, WebSocketException
from websockets.sync.client import ClientConnection, connect

from rollcast import usercode
from rollcast.core.arrays import widened
from rollcast.core.checks import real_number, whole_number
from rollcast.core.errors import InputError, brief
from rollcast.core.layout import ActionLayout, Layout, MisfitError
from rollcast.policies.interface import Context, Decision, PolicyGoneError, StateLostError
from rollcast.policies.remote import protocol


def plain_request(observation: Any, case: Mapping[str, Any]) -> dict[str, Any]:
    request = dict(observation) if isinstance(observation, Mapping) else {"observation": observation}
    return request | ({"prompt": case["prompt"]} if "prompt" in case else {})


def plain_reply(reply: Mapping[str, Any]) -> Any:
    if "actions" not in reply:
        raise InputError(
            f"The server's reply has {list(reply)} but no 'actions'. Map it with --policy-arg reply=file.py:name."
        )
    return reply["actions"]


class RemotePolicy:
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
    ) -> None:
        self._url, self._headers = url, {"Authorization": f"Api-Key {api_key}"} if api_key else {}
        self._request, self._reply = (usercode.load(f) if isinstance(f, str) else f for f in (request, reply))
        self._chunk = chunk if chunk is None else whole_number("policy-arg chunk", chunk, 1, 10**6)
        self._timeout = real_number("policy-arg timeout", timeout, low=0.001)
        self._patience = real_number("policy-arg reconnect", reconnect, low=0)
        self._observed, self._acted = Layout(observation_space), ActionLayout(action_space)
        self._padding = self._acted.split(self._acted.blank(1))[0]
        self._links: dict[int, ClientConnection] = {}
        self._plans: dict[int, deque[Any]] = {}
        self._extended = False  # whether the server is Rollcast's
        self._introduced = False
        self._extras: dict[str, Any] = {}
        self.warnings: list[str] = []  # from the server

    def check_ready(self) -> None:
        """Called once before a run, when a dead address is bad input and no passing fault."""
        try:
            self._open().close()
        except InputError:
            raise
        except (OSError, ValueError, WebSocketException) as error:
            raise InputError(
                f"No policy server answers at {self._url} ({brief(error)}). Start it, or check the address."
            ) from None

    def _open(self) -> ClientConnection:
        options: dict[str, Any] = {"compression": None, "max_size": protocol.MOST_BYTES, "ping_interval": None}
        try:
            link: ClientConnection = connect(
                self._url, additional_headers=self._headers, close_timeout=0.1, **options
            ).__enter__()
        except InvalidStatus as error:
            if error.response.status_code in (401, 403):
                raise InputError(
                    f"{self._url} refused the API key. Set {protocol.KEY_VARIABLE} to the server's."
                ) from None
            raise
        try:
            self._extended = protocol.EXTENSION in self._receive(link, time.monotonic() + self._timeout)
        except BaseException:
            link.close()
            raise
        self._introduced = False
        return link

    def _link(self, row: int) -> ClientConnection:
        deadline = time.monotonic() + self._patience
        while row not in self._links:
            try:
                self._links[row] = self._open()
            except (OSError, WebSocketException) as error:
                if time.monotonic() > deadline:
                    raise PolicyGoneError(
                        f"The policy server at {self._url} has been gone for {self._patience:g} s ({brief(error)}). "
                        "Start it again, then continue with --resume."
                    ) from None
                time.sleep(0.25)
        return self._links[row]

    def _receive(self, link: ClientConnection, deadline: float) -> Any:
        message = link.recv(max(0.0, deadline - time.monotonic()))
        if isinstance(message, str):
            raise InputError(f"The policy server at {self._url} answered with an error:\n{message}")
        return protocol.unpack(message)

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
        for row in rows:
            link = self._link(row)
            request = self._request(self._observed.row(observations, row), context.cases[row])
            if self._extended and context.first[row]:
                start = {"seed": context.rngs.seeds[row], "episode": context.episodes[row], "case": context.cases[row]}
                if not self._introduced:
                    start["spaces"] = [protocol.describe_space(each.space) for each in (self._observed, self._acted)]
                request = {**request, protocol.EXTENSION: start}
            link.send(protocol.pack(request))
        self._introduced |= bool(rows)
        for row in rows:
            reply = self._receive(self._links[row], time.monotonic() + self._timeout)
            self._plans[row] = deque(self._as_chunk(self._reply(reply))[: self._chunk])
            if self._extended and "warning" in reply:
                self.warnings.append(str(reply["warning"]))
            for name, value in reply.get("extras", {}).items() if self._extended else ():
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
        while self._links:
            with contextlib.suppress(OSError):
                self._links.popitem()[1].close()


def _tupled(action: Any) -> Any:
    return tuple(action) if isinstance(action, list) else action
