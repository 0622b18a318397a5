"""One slot's connection to one server, with a thread that sends its requests and waits for their replies."""

import contextlib
import queue
import socket
import threading
import time
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit
from urllib.request import getproxies

from websockets.exceptions import InvalidStatus
from websockets.protocol import State
from websockets.sync.client import ClientConnection, connect

from rollcast.core.errors import InputError
from rollcast.policies.remote import protocol
from rollcast.policies.remote.dialects import (
    Dialect,
    EpisodeStart,
    OpenPi,
    ServerError,
    SpokeFirstError,
    VlaEval,
    first_message,
)

CONNECT_SECONDS = 10  # for TCP alone, which even a busy server's system answers


class ErrorReplyError(InputError):
    """A server's own error, with its address."""


@dataclass(frozen=True)
class LinkOptions:
    """How to connect, from the user's --policy-arg."""

    api_key: str | None
    may_use_proxy: bool
    server_chunk: int


@dataclass(eq=False)
class Request:
    """A request, and then its replies or its error, which the link's thread fills in."""

    row: int
    content: Any
    start: EpisodeStart | None
    in_flight: int  # at its server, from this process, counting itself
    sent: float = field(default_factory=time.monotonic)
    seconds: float = 0.0
    replies: list[Any] = field(default_factory=list)
    error: Exception | None = None


class Link:
    """One connection. It holds two requests at most: a cancelled one, and one of the next episode."""

    def __init__(self, url: str, options: LinkOptions, seconds: float, kind: type[Dialect] | None) -> None:
        """Blocks until the server has greeted. Where the `kind` of server is not known, it is found out."""
        self._url, self._options = url, options
        try:
            self.dialect = self._open(seconds, kind)
        except SpokeFirstError:
            self.dialect = self._open(seconds, OpenPi)
        self._requests = queue.SimpleQueue[tuple[Request, queue.SimpleQueue[Request]] | None]()
        self._unanswered: list[Request] = []
        self._has_been_used = False
        threading.Thread(target=self._exchange_all, daemon=True).start()

    def _open(self, seconds: float, kind: type[Dialect] | None) -> Dialect:
        connection = self._connection = self._connect(seconds)
        try:
            if kind is OpenPi:
                return OpenPi(connection, connection.recv(seconds))
            if kind is None and (greeting := first_message(connection, seconds)) is not None:
                return OpenPi(connection, greeting)
            return VlaEval(connection, self._options.server_chunk, seconds)
        except BaseException as error:
            connection.close()
            raise self._explained(error) from None

    def _connect(self, seconds: float) -> ClientConnection:
        host, key = urlsplit(self._url).hostname or "", self._options.api_key
        uses_proxy = self._options.may_use_proxy and not (protocol.is_loopback(host) or host == "0.0.0.0")
        options: dict[str, Any] = {"compression": None, "max_size": protocol.MOST_BYTES, "ping_interval": None}
        options |= {"proxy": True} if uses_proxy and getproxies() else {"proxy": None, "timeout": CONNECT_SECONDS}
        options |= {"additional_headers": {"Authorization": f"Api-Key {key}"} if key else {}}
        try:
            connection: ClientConnection = connect(
                self._url, open_timeout=seconds, close_timeout=0.1, **options
            ).__enter__()
        except InvalidStatus as error:
            if error.response.status_code in (401, 403):
                raise InputError(
                    f"{self._url} refused the API key. Set {protocol.KEY_VARIABLE} to the server's."
                ) from None
            raise
        return connection

    def _explained(self, error: Any) -> Any:
        if isinstance(error, ServerError):
            return ErrorReplyError(f"The policy server at {self._url} answered with an error:\n{error}")
        return error

    @property
    def is_open(self) -> bool:
        return self._connection.protocol.state is State.OPEN

    @property
    def can_begin_an_episode(self) -> bool:
        """A server may keep state for each connection, and openpi's protocol has no way to say that it is over."""
        return self.is_open and (self.dialect.marks_episodes or not self._has_been_used)

    def send(self, request: Request, finished: queue.SimpleQueue[Request]) -> None:
        """The request is put into `finished` once it has its replies or its error."""
        self._unanswered.append(request)
        self._has_been_used = True
        self._requests.put((request, finished))

    def _exchange_all(self) -> None:
        while waiting := self._requests.get():
            request, finished = waiting
            began = time.monotonic()
            try:
                request.replies = self.dialect.exchange(request.content, request.start)
            except Exception as error:
                request.error = self._explained(error)
            request.seconds, request.content = time.monotonic() - began, None
            self._unanswered.remove(request)
            finished.put(request)
        self._connection.close()

    def close(self) -> None:
        with contextlib.suppress(OSError):
            if self._unanswered:  # an orderly close would wait behind a send that the server does not take
                self._connection.socket.shutdown(socket.SHUT_RDWR)
            else:
                self._connection.close()
        self._requests.put(None)
