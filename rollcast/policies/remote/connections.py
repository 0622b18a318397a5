"""Opens a client's connections to a policy server, waits for a lost one, and checks that it has the same model."""

import contextlib
import logging
import threading
import time
from collections.abc import Iterable
from concurrent.futures import Future
from typing import Any
from urllib.parse import urlsplit
from urllib.request import getproxies

from websockets.exceptions import ConnectionClosed, InvalidMessage, InvalidStatus, WebSocketException
from websockets.sync.client import ClientConnection, connect

from rollcast.core.errors import InputError, brief
from rollcast.policies.interface import PolicyGoneError
from rollcast.policies.remote import metadata, protocol

log = logging.getLogger("rollcast")
CONNECT_SECONDS = 10  # for TCP alone, which even a busy server's system answers
BUSY_SECONDS = 1  # a server that drops a handshake after holding it this long is alive
DROPPED = (InvalidMessage, ConnectionClosed, ConnectionResetError)
MOST_AT_ONCE = 64
TOO_BUSY = (
    "The policy server at {url} is too busy to accept more connections, so this worker waits. "
    "Fewer --workers or --envs-per-worker would play as fast."
)


class Connections(dict[int, ClientConnection]):
    """One for each slot."""

    def __init__(
        self, url: str, api_key: str | None, timeout: float, patience: float, proxy: bool, ignored: list[str]
    ) -> None:
        """`timeout` is for a reply, and `patience` for a lost server. The metadata's `ignored` keys may change."""
        self._url, self._timeout, self._patience, self._ignored = url, timeout, patience, ignored
        self._headers = {"Authorization": f"Api-Key {api_key}"} if api_key else {}
        self._may_use_proxy = proxy
        self.expected: metadata.Metadata | None = None  # once it is set, a server with other metadata is refused
        self.is_rollcast = False

    def read_metadata(self) -> metadata.Metadata:
        """Called before a run, when a dead address is bad input and no passing fault."""
        try:
            greetings = []
            for _ in range(2):
                link, greeting = self._connect(self._timeout)
                link.close()
                greetings.append(greeting)
        except InputError:
            raise
        except (OSError, ValueError, WebSocketException) as error:
            raise InputError(
                f"No policy server answers at {self._url} ({brief(error)}). Start it, or check the address."
            ) from None
        varying = metadata.changed_keys(*greetings)  # such as a number for each connection
        return {key: metadata.VARIES if key in varying else value for key, value in greetings[0].items()}

    def _connect(self, seconds: float) -> tuple[ClientConnection, metadata.Metadata]:
        host = urlsplit(self._url).hostname or ""
        uses_proxy = self._may_use_proxy and not (protocol.is_loopback(host) or host == "0.0.0.0")
        options: dict[str, Any] = {"compression": None, "max_size": protocol.MOST_BYTES, "ping_interval": None}
        options |= {"proxy": True} if uses_proxy and getproxies() else {"proxy": None, "timeout": CONNECT_SECONDS}
        try:
            link: ClientConnection = connect(
                self._url, additional_headers=self._headers, open_timeout=seconds, close_timeout=0.1, **options
            ).__enter__()
        except InvalidStatus as error:
            if error.response.status_code in (401, 403):
                raise InputError(
                    f"{self._url} refused the API key. Set {protocol.KEY_VARIABLE} to the server's."
                ) from None
            raise
        try:
            greeting = self.receive(link, seconds)
        except BaseException:
            link.close()
            raise
        self.is_rollcast = isinstance(greeting, dict) and protocol.EXTENSION in greeting
        return link, metadata.storable(greeting)

    def open(self, rows: Iterable[int]) -> None:
        """All at once and before any request, since openpi's server makes each handshake wait behind its requests."""
        lacking, last_sign_of_life = [row for row in rows if row not in self], time.monotonic()
        while lacking:
            began, error = time.monotonic(), self._try_opening(lacking)
            still_lacking = [row for row in lacking if row not in self]
            is_busy = isinstance(error, DROPPED) and time.monotonic() - began > BUSY_SECONDS
            if is_busy:
                log.warning(TOO_BUSY.format(url=self._url))
            if is_busy or still_lacking != lacking:
                last_sign_of_life = time.monotonic()
            elif error and time.monotonic() - last_sign_of_life > self._patience:
                raise PolicyGoneError(
                    f"The policy server at {self._url} has been gone for {self._patience:g} s ({brief(error)}). "
                    "Start it again, then continue with --resume."
                )
            if lacking := still_lacking:
                time.sleep(0.25)

    def _try_opening(self, rows: list[int]) -> Exception | None:
        """Gives the error of one that did not open."""

        def connect_into(attempt: Future[Any]) -> None:
            try:
                attempt.set_result(self._connect(self._timeout + self._patience))
            except Exception as error:
                attempt.set_exception(error)

        attempts, failure, greetings = [Future[Any]() for _ in rows[:MOST_AT_ONCE]], None, []
        for attempt in attempts:  # not a pool, whose threads would keep the program from ending after Ctrl-C
            threading.Thread(target=connect_into, args=[attempt], daemon=True).start()
        for row, attempt in zip(rows, attempts, strict=False):
            try:
                self[row], greeting = attempt.result()
                greetings.append(greeting)
            except (OSError, WebSocketException) as error:
                failure = error
        for greeting in greetings if self.expected is not None else ():
            if change := metadata.describe_change(self.expected or {}, greeting, self._ignored):
                raise PolicyGoneError(
                    f"The server at {self._url} now has another model: {change}. Start the first one again, then "
                    f"continue with --resume. {metadata.IF_SAME_MODEL}"
                )
        return failure

    def receive(self, link: ClientConnection, seconds: float) -> Any:
        message = link.recv(seconds)
        if isinstance(message, str):
            raise InputError(f"The policy server at {self._url} answered with an error:\n{message}")
        return protocol.unpack(message)

    def close(self) -> None:
        while self:
            with contextlib.suppress(OSError):
                self.popitem()[1].close()
