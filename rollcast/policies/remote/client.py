"""A policy behind one or more `ws://` addresses."""

import queue
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from gymnasium import Space

from rollcast import usercode
from rollcast.data.layout import ActionLayout, Layout, MisfitError
from rollcast.errors import InputError
from rollcast.options.checks import real_number, whole_number
from rollcast.policies.interface import Answer, Chunk, Context, ServedPolicy, ServerSilentError, StateLostError
from rollcast.policies.remote import protocol
from rollcast.policies.remote.dialects import EpisodeStart
from rollcast.policies.remote.replicas import NETWORK_ERRORS, ErrorReplyError, LinkOptions, Replica, Replicas, Request
from rollcast.policies.remote.source import SERVER_KINDS, replica_urls
from rollcast.standalone.signatures import parameters


def plain_reply(reply: Mapping[str, object]) -> Any:
    if "actions" not in reply:
        raise InputError(
            f"The server's reply has {list(reply)} but no 'actions'. Map it with --policy-arg reply=file.py:name."
        )
    return reply["actions"]


class ServerMapping:
    """How observations become requests, and replies become actions."""

    def __init__(
        self,
        request: str | Callable[..., Any] | None = None,
        reply: str | Callable[..., Any] = plain_reply,
        chunk: int | None = None,
    ) -> None:
        self.request = usercode.load(request) if isinstance(request, str) else request
        self.reads_metadata = bool(self.request) and "metadata" in parameters(self.request)
        self.reply = usercode.load(reply) if isinstance(reply, str) else reply
        self.chunk = chunk if chunk is None else whole_number("policy-arg chunk", chunk, 1, 10**6)


class RemotePolicy(ServedPolicy):
    """Asks a server for actions. Each row has its own connection, so one that waits holds up no other."""

    def __init__(
        self,
        observation_space: Space[Any],
        action_space: Space[Any],
        url: str,
        request: str | Callable[..., Any] | None = None,
        reply: str | Callable[..., Any] | None = None,
        chunk: int | None = None,
        timeout: float = 60,
        reconnect: float = 120,
        api_key: str | None = None,
        ignore_metadata: str | list[str] = "",
        proxy: bool = True,
        server_chunk: int = 1,
        servers: Mapping[str, Mapping[str, Any]] = {},
    ) -> None:
        """`servers` is a suite's: `request`, `reply` and `chunk` for each kind of server, where they are not given."""
        given = {"request": request, "reply": reply, "chunk": chunk}
        given = {name: value for name, value in given.items() if value is not None}
        self._mappings = {kind: ServerMapping(**{**servers.get(kind, {}), **given}) for kind in SERVER_KINDS}
        self._timeout = real_number("policy-arg timeout", timeout, low=0.001)
        reconnect_seconds = real_number("policy-arg reconnect", reconnect, low=0)
        options = LinkOptions(api_key, proxy, whole_number("policy-arg server_chunk", server_chunk, 1, 1000))
        ignored = protocol.ignored_keys(ignore_metadata)
        self._replicas = Replicas(replica_urls(url), options, self._timeout, reconnect_seconds, ignored)
        self._observed = Layout(observation_space)
        self._acted = ActionLayout(action_space)
        self._spaces = protocol.describe_spaces((observation_space, action_space))
        self._open: dict[int, Request] = {}  # by row
        self._finished = queue.SimpleQueue[Request]()
        self.warnings: list[str] = []

    def check_ready(self) -> protocol.Metadata:
        self._replicas.expected, self.warnings = self._replicas.read_metadata()
        return self._replicas.expected

    def expect_metadata(self, expected: protocol.Metadata) -> None:
        if expected != self._replicas.expected:
            self.close()
        self._replicas.expected = expected

    def server_warnings(self) -> list[str]:
        return list(self._replicas.warnings)

    def ask(self, row: int, observation: object, context: Context) -> None:
        start, case, replicas = None, context.cases[row], self._replicas
        if context.first[row]:
            start = EpisodeStart(context.rngs.seeds[row], int(context.episodes[row]), case, self._spaces)
            replicas.assign(row, start.episode, context.active.nonzero()[0].tolist())
            context.first[row] = False
        replica = replicas.of_row[row]
        in_flight = 1 + sum(replicas.of_row[other] is replica for other in self._open)
        request = self._open[row] = Request(row, None, start, in_flight)
        try:
            link = replica.links[row]
            if (mapping := self._mappings[link.dialect.name]).request:
                more = {"metadata": link.dialect.greeting} if mapping.reads_metadata else {}
                request.content = mapping.request(observation, case, **more)
            else:
                request.content = link.dialect.default_request(observation, case, self.first_images)
            link.send(request, self._finished)
        except Exception as error:
            request.error = error
            self._finished.put(request)

    def act(self, observations: object, context: Context) -> Chunk:
        """For `rollcast serve` with an address as its policy. A run calls `ask` and `answers` itself."""
        chunks: list[Any] = [None] * len(context.active)
        for row in context.active.nonzero()[0].tolist():
            self.ask(row, self._observed.row(observations, row), context)
        while self._open:
            for answer in self.answers(wait=True):
                if answer.error:
                    self._open.clear()
                    raise answer.error
                chunks[answer.row] = answer.actions
        return Chunk(chunks)

    def cancel(self, row: int, is_over: bool = True) -> None:
        self._open.pop(row, None)
        if is_over:
            self._replicas.of_row.pop(row, None)

    def answers(self, wait: bool) -> list[Answer]:
        found: list[Answer] = []
        while self._open:
            overdue = min(self._open.values(), key=self._deadline) if self._finished.empty() else None
            seconds = max(0.0, self._deadline(overdue) - time.monotonic()) if overdue and wait and not found else 0
            try:
                request = self._finished.get(timeout=seconds)
            except queue.Empty:
                if overdue and self._deadline(overdue) <= time.monotonic():
                    found.append(self._failure(overdue, TimeoutError()))
                elif found or not wait:
                    break
                continue
            if self._open.get(request.row) is request:
                found.append(self._answer(request))
        return found

    def _deadline(self, request: Request) -> float:
        """Each reply of the server restarts the time-out, up to one time-out for each request that was in flight."""
        last_reply = self._replicas.of_row[request.row].last_reply
        return min(max(request.sent, last_reply) + self._timeout, request.sent + self._timeout * request.in_flight)

    def _answer(self, request: Request) -> Answer:
        if request.error:
            return self._failure(request, request.error)
        replica = self._replicas.of_row[request.row]
        kind = replica.links[request.row].dialect.name
        mapping = self._mappings[kind]
        own = request.replies[0] if kind == "rollcast" else {}
        if "misfit" in own:
            return self._failure(request, MisfitError(str(own["misfit"])), is_link_sound=True)
        try:
            chunks = [self._as_chunk(mapping.reply(reply), own.get("is_chunk", False)) for reply in request.replies]
        except Exception as problem:
            return self._failure(request, problem, is_link_sound=True)
        del self._open[request.row]
        actions = [action for chunk in chunks for action in chunk][: mapping.chunk]
        is_bad = self._replicas.are_several and not _is_finite(actions)
        if is_bad and (error := self._replicas.judge_bad_answer(replica, "NaN or infinity")):
            return Answer(request.row, None, {}, 0.0, error)
        replica.note_reply(request.seconds, is_sound=not is_bad)
        return Answer(request.row, actions, own.get("extras", {}), request.seconds)

    def _failure(self, request: Request, error: Exception, is_link_sound: bool = False) -> Answer:
        replica = self._replicas.of_row[request.row]
        del self._open[request.row]
        if not is_link_sound:
            replica.close_link(request.row)
        if not is_link_sound and isinstance(error, NETWORK_ERRORS):
            error = self._loss(replica, error)
        elif isinstance(error, ErrorReplyError):
            error = self._replicas.judge_bad_answer(replica, _in_brief(error)) or error
        return Answer(request.row, None, {}, 0.0, error)

    def _loss(self, replica: Replica, error: Exception) -> StateLostError:
        what = f"gave no answer in {self._timeout:g} s" if isinstance(error, TimeoutError) else "went away"
        self._replicas.note_loss(replica, f"it {what}")
        is_silent = isinstance(error, TimeoutError) and time.monotonic() - replica.last_reply > self._timeout / 2
        if is_silent:
            self._replicas.note_silence(replica)
        kind = ServerSilentError if is_silent else StateLostError
        return kind(f"The policy server at {replica.url} {what}. If it is only slow, raise --policy-arg timeout.")

    def _as_chunk(self, actions: Any, is_chunk: bool) -> list[Any]:
        layout = self._acted
        if is_chunk:
            return list(map(_tupled, actions) if layout.nested else actions)
        if layout.nested:
            return (
                list(actions) if isinstance(actions, list) and isinstance(actions[0], Mapping) else [_tupled(actions)]
            )
        array = np.asarray(actions)
        if array.shape == layout.shape:
            return [array]
        if array.dtype.kind == "f" and not layout.shape and array.shape == (getattr(layout.space, "n", None),):
            raise MisfitError(f"The server gave a number for each choice of {layout.space}. Return their argmax.")
        if array.size and (array.shape[1:] == layout.shape or array.size == len(array) * np.prod(layout.shape)):
            return list(array.reshape(-1, *layout.shape))
        raise MisfitError(
            f"The server's actions have shape {array.shape}, but {layout.space} needs {layout.shape} or a chunk of "
            "those. Is it a policy for another environment? If not, map them with --policy-arg reply=file.py:name."
        )

    def close(self) -> None:
        self._open.clear()
        self._replicas.close()


def _in_brief(error: Exception) -> str:
    return f"an error ({str(error).strip().splitlines()[-1]})"


def _is_finite(value: Any) -> bool:
    if isinstance(value, Mapping | list | tuple):
        return all(map(_is_finite, value.values() if isinstance(value, Mapping) else value))
    return np.asarray(value).dtype.kind != "f" or bool(np.isfinite(value).all())


def _tupled(action: object) -> Any:
    return tuple(action) if isinstance(action, list) else action
