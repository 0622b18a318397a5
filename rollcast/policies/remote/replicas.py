"""The servers behind a policy's addresses, which one each episode goes to, and each slot's connection."""

import contextlib
import logging
import math
import queue
import socket
import threading
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit
from urllib.request import getproxies

from websockets.exceptions import ConnectionClosed, InvalidMessage, InvalidStatus, WebSocketException
from websockets.protocol import State
from websockets.sync.client import ClientConnection, connect

from rollcast.errors import InputError, brief
from rollcast.policies.interface import PolicyGoneError, ServerSilentError, StateLostError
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
log = logging.getLogger("rollcast")
BUSY_SECONDS = 1  # a server that drops a handshake after holding it this long is alive
DROPPED = (InvalidMessage, ConnectionClosed, ConnectionResetError)
NETWORK_ERRORS = (OSError, WebSocketException)
MOST_AT_ONCE, MOST_WARNINGS, RETRY_SECONDS = 64, 5, 0.25
RECHECK_SECONDS = 2  # between two attempts to reach a lost replica
SET_ASIDE_SECONDS = 30  # for one that answered with an error, since its handshake would still work
STALE_SECONDS = 10  # after which a replica's measured latency no longer counts against it
SMOOTHING = 0.2
TOO_BUSY = (
    "The policy server at {url} is too busy to accept more connections, so this worker waits. "
    "Fewer --workers or --envs-per-worker would play as fast."
)
REPLICA_LOST = "The replica at {url} does not answer ({cause}). The others play its episodes until it is back."
UNKNOWN_MODEL = "The server at {url} was down and is back, and its metadata does not show that it has the same model."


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

    def _explained(self, error: object) -> Any:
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


@dataclass(eq=False)
class Replica:
    """One address, with this process's connections to it. Times are those of `time.monotonic`."""

    url: str
    links: dict[int, Link] = field(default_factory=dict)  # by row
    kind: type[Dialect] | None = None
    is_lost: bool = False
    has_greeted: bool = False
    was_down: bool = False  # it refused a connection after that, so another process may have its address
    is_suspect: bool = False  # it was set aside for an answer, and has given no sound one since
    next_check: float = 0.0
    latency: float = 0.0  # of its recent replies
    last_reply: float = -STALE_SECONDS

    def note_reply(self, seconds: float, is_sound: bool) -> None:
        self.is_suspect &= not is_sound
        self.latency += (seconds - self.latency) * (SMOOTHING if self.latency else 1)
        self.last_reply = time.monotonic()

    def close_link(self, row: int) -> None:
        if link := self.links.pop(row, None):
            link.close()


def least_loaded(latencies: Sequence[float], episodes: Sequence[int], turn: int) -> int:
    """The place of the replica where one more episode would wait least. A latency of 0 is unknown.

    `episodes` are this worker's alone. Other workers' load shows in the latencies. `turn` decides among equals.
    """
    best_known = min(filter(None, latencies), default=1.0)
    count = len(latencies)
    places = [(turn + offset) % count for offset in range(count)]
    return min(places, key=lambda place: (latencies[place] or best_known) * (episodes[place] + 1))


class Replicas:
    """The servers of one policy, one for each address. If all are lost, a worker waits for one to come back."""

    def __init__(
        self, urls: Sequence[str], options: LinkOptions, timeout: float, reconnect_seconds: float, ignored: list[str]
    ) -> None:
        """It waits `timeout` for a reply, and `reconnect_seconds` for a lost server. `ignored` metadata may change."""
        self._all = [Replica(url) for url in urls]
        self._options = options
        self._timeout = timeout
        self._reconnect_seconds = reconnect_seconds
        self._ignored = ignored
        self.expected: protocol.Metadata | None = None  # once it is set, a server with other metadata is refused
        self.of_row: dict[int, Replica] = {}  # for episodes in play
        self.are_several, self.warnings = len(urls) > 1, dict[str, None]()
        self._silent_since = -math.inf  # the first time-out that no reply has followed

    def read_metadata(self) -> tuple[protocol.Metadata, list[str]]:
        """Gives the servers' metadata, and warnings. It is called before a run, so it raises if no server answers."""
        found, causes = {}, {}
        for replica in self._all:
            try:
                found[replica.url] = self._metadata_of(replica)
            except InputError:
                raise
            except (*NETWORK_ERRORS, ValueError) as error:
                causes[replica.url], replica.is_lost = brief(error), True
        if not found:
            tried = ", nor at ".join(f"{url} ({cause})" for url, cause in causes.items())
            raise InputError(f"No policy server answers at {tried}. Start it, or check the address.")
        (first_url, first), *others = found.items()
        for url, other in others:
            if keys := protocol.changed_keys(first, other, self._ignored):
                raise InputError(
                    f"Replicas must serve one model, but {first_url} and {url} differ in {', '.join(keys[:5])}. To "
                    f"compare two models, give --policy for each. {protocol.IF_SAME_MODEL}"
                )
        return first, [REPLICA_LOST.format(url=url, cause=cause) for url, cause in causes.items()]

    def _metadata_of(self, replica: Replica) -> protocol.Metadata:
        greetings = []
        for _ in range(2):
            link = self._connect(replica, self._timeout)
            link.close()
            greetings.append(protocol.storable(link.dialect.greeting))
        varying = protocol.changed_keys(*greetings)  # such as a number for each connection
        return {key: protocol.VARIES if key in varying else value for key, value in greetings[0].items()}

    def _connect(self, replica: Replica, seconds: float) -> Link:
        try:
            link = Link(replica.url, self._options, seconds, replica.kind)
        except Exception as error:
            replica.kind = None  # another kind of server may take its place
            is_known = replica.has_greeted or not self.are_several  # a lone one answered before the run began
            replica.was_down |= isinstance(error, ConnectionRefusedError) and is_known
            raise
        if (
            replica.was_down
            and self.expected is not None
            and not protocol.identifies_model(self.expected, self._ignored)
        ):
            link.close()
            raise PolicyGoneError(f"{UNKNOWN_MODEL.format(url=replica.url)} If it has, continue with --resume.")
        replica.kind, replica.has_greeted = type(link.dialect), True
        return link

    def assign(self, row: int, episode: int, rows_in_play: list[int]) -> None:
        """Chooses the replica for the row's new episode, with an open connection."""
        self.of_row.pop(row, None)
        last_sign_of_life = time.monotonic()
        while True:
            began, error = time.monotonic(), self._open_links(row, rows_in_play)
            if reached := [replica for replica in self._all if row in replica.links and not replica.is_lost]:
                break
            if isinstance(error, DROPPED) and time.monotonic() - began > BUSY_SECONDS:
                log.warning(TOO_BUSY.format(url=self._urls))
                last_sign_of_life = time.monotonic()
            elif error and time.monotonic() - last_sign_of_life > self._reconnect_seconds:
                raise PolicyGoneError(
                    f"The policy server at {self._urls} has been gone for {self._reconnect_seconds:g} s "
                    f"({brief(error)}). "
                    "Start it again, then continue with --resume."
                )
            time.sleep(RETRY_SECONDS)
        now, in_use = time.monotonic(), list(self.of_row.values())
        latencies = [each.latency if now - each.last_reply < STALE_SECONDS else 0.0 for each in reached]
        self.of_row[row] = reached[least_loaded(latencies, list(map(in_use.count, reached)), episode)]

    @property
    def _urls(self) -> str:
        return ", ".join(replica.url for replica in self._all)

    def _open_links(self, row: int, rows: list[int]) -> Exception | None:
        """Gives the error of one that did not open. Lost replicas are waited for only if there is no other."""
        failure = None
        are_all_lost = all(replica.is_lost for replica in self._all)
        for replica in self._all:
            if row in replica.links and not replica.links[row].can_begin_an_episode:
                replica.close_link(row)
            if replica.is_lost and not are_all_lost:
                self._check_in_the_background(replica)
            elif row not in replica.links or replica.is_lost:
                error = self._open_together(replica, dict.fromkeys([row, *rows]))
                if error and row not in replica.links:
                    failure = error
                    self.note_loss(replica, brief(error))
                else:
                    replica.is_lost = False
        return failure

    def _open_together(self, replica: Replica, rows: Iterable[int]) -> Exception | None:
        """Connects the rows before any sends a request, since openpi's server makes handshakes wait behind those."""
        seconds = self._timeout + self._reconnect_seconds if len(self._all) == 1 else self._timeout

        def connect_into(attempt: Future[Link]) -> None:
            try:
                attempt.set_result(self._connect(replica, seconds))
            except Exception as error:
                attempt.set_exception(error)

        lacking = [row for row in rows if row not in replica.links][:MOST_AT_ONCE]
        failure = None
        opened = []
        attempts = {row: Future[Link]() for row in lacking}
        for attempt in attempts.values():  # not a pool, whose threads would keep the program from ending after Ctrl-C
            threading.Thread(target=connect_into, args=[attempt], daemon=True).start()
        for row, attempt in attempts.items():
            try:
                replica.links[row] = attempt.result()
                opened.append(replica.links[row])
            except NETWORK_ERRORS as error:
                failure = error
        if self.expected is not None:
            for link in opened:
                now = protocol.storable(link.dialect.greeting)
                if change := protocol.describe_change(self.expected, now, self._ignored):
                    self.close()
                    raise PolicyGoneError(
                        f"The server at {replica.url} now has another model: {change}. Start the first one again, then "
                        f"continue with --resume. {protocol.IF_SAME_MODEL}"
                    )
        return failure

    def note_loss(self, replica: Replica, cause: str) -> None:
        """It gets no new episodes until it answers again. Those that still have a connection go on."""
        if not replica.is_lost and self._has_another(replica):
            log.warning(REPLICA_LOST.format(url=replica.url, cause=cause))
        self._leave_out(replica, RECHECK_SECONDS)

    def note_silence(self, replica: Replica) -> None:
        """It takes connections, and answers nothing. If all are so for as long as a lost one may be, the run stops."""
        self._leave_out(replica, SET_ASIDE_SECONDS)
        if self._has_waited_enough(replica):
            seconds = time.monotonic() - self._silent_since
            raise PolicyGoneError(
                f"The policy server at {self._urls} has answered nothing for {seconds + self._timeout:.0f} s. Start it "
                "again, then continue with --resume. If it is only slow, raise --policy-arg timeout."
            )

    def _has_waited_enough(self, replica: Replica) -> bool:
        """False while another replica may answer."""
        if self._silent_since < max(each.last_reply for each in self._all):
            self._silent_since = time.monotonic()
            log.warning(f"The policy server at {replica.url} gives no sound answer. Its episodes start again.")
        return time.monotonic() - self._silent_since >= self._reconnect_seconds and not self._has_another(replica)

    def judge_bad_answer(self, replica: Replica, what: str) -> StateLostError | None:
        """It has answered with an error or NaN. None if the episode is the likelier cause."""
        text = f"The replica at {replica.url} answered with {what}"
        if self._has_another(replica):
            if len(self.warnings) < MOST_WARNINGS:
                self.warnings[f"{text}, so it was set aside, and the others played its episodes."] = None
            self._leave_out(replica, SET_ASIDE_SECONDS)
            replica.is_suspect = True
            return StateLostError(text)
        if replica.is_suspect and not all(each.is_suspect for each in self._all):  # the sound ones are lost
            if self._has_waited_enough(replica):
                raise PolicyGoneError(f"{text}, and no other answers. Start them again, then continue with --resume.")
            self._leave_out(replica, SET_ASIDE_SECONDS)
            time.sleep(RETRY_SECONDS)
            return ServerSilentError(text)
        for each in self._all:
            if each.is_suspect:  # they may have been set aside for this episode
                each.next_check = min(each.next_check, time.monotonic())
        return None

    def _has_another(self, replica: Replica) -> bool:
        return any(each is not replica and not each.is_lost for each in self._all)

    def _leave_out(self, replica: Replica, seconds: float) -> None:
        replica.is_lost, replica.next_check = True, time.monotonic() + seconds
        for row in [row for row in replica.links if self.of_row.get(row) is not replica]:
            replica.close_link(row)

    def _check_in_the_background(self, replica: Replica) -> None:
        def check() -> None:
            with contextlib.suppress(Exception):
                try:
                    self._connect(replica, self._timeout).close()
                except PolicyGoneError:
                    self.warnings[f"{UNKNOWN_MODEL.format(url=replica.url)} So it got no more episodes."] = None
                    return
                replica.is_lost = False
            replica.next_check = time.monotonic() + RECHECK_SECONDS

        if time.monotonic() > replica.next_check:
            replica.next_check = float("inf")
            threading.Thread(target=check, daemon=True).start()

    def close(self) -> None:
        self.of_row.clear()
        for replica in self._all:
            for row in list(replica.links):
                replica.close_link(row)
