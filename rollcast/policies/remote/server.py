"""Serves any policy in the openpi protocol."""

import asyncio
import contextlib
import copy
import functools
import hmac
import logging
import math
import secrets
from collections import defaultdict
from collections.abc import AsyncIterator, Hashable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Any

from gymnasium import spaces
from websockets.asyncio.server import ServerConnection, serve
from websockets.exceptions import ConnectionClosed
from websockets.http11 import Request, Response

from rollcast.data.arrays import as_array, is_tensor
from rollcast.data.layout import ActionLayout, Spaces, is_misfit, leaves
from rollcast.data.transitions import build_space
from rollcast.errors import InputError, explain
from rollcast.policies.function import EpisodeFunctions, begins_with_the_action, problem_calling, wants_case
from rollcast.policies.interface import Chunk
from rollcast.policies.remote import protocol
from rollcast.policies.remote.batcher import ActionRequest, Batcher, VariablesByClient, error_for_client
from rollcast.policies.sampling import is_distribution, pick
from rollcast.policies.source import PolicySource

MOST_SPACES, SMALL_SPACE = 8, 2**20  # the latter in elements
GATHER_SECONDS = 0.002  # the longest a request waits for others to join its batch
_QUIET = logging.getLogger("rollcast.websockets")
_QUIET.setLevel(logging.CRITICAL)


@dataclass(frozen=True)
class _SpacesKey:
    """A client's observation and action spaces. Clients with equal descriptions share a policy."""

    description: bytes
    spaces: Spaces = field(compare=False)

    @classmethod
    def of(cls, described: Any) -> "_SpacesKey":
        description = protocol.pack(described)
        built = (build_space(described[0]), build_space(described[1]))
        # A few bytes can describe a space, such as a MultiBinary, whose every sample fills the memory.
        if (
            sum(math.prod(leaf.shape or ()) for each in built for _, leaf in leaves(each))
            > len(description) + SMALL_SPACE
        ):
            raise InputError("The spaces are far larger than their description. Start the server with --env.")
        return cls(description, built)

    @functools.cached_property
    def actions(self) -> ActionLayout:
        return ActionLayout(self.spaces[1])


def _with_tuples(space: object, value: object) -> Any:
    """A message holds them as lists."""
    if isinstance(space, spaces.Tuple) and isinstance(value, list) and len(value) == len(space):
        return tuple(map(_with_tuples, space.spaces, value))
    if isinstance(space, spaces.Dict) and isinstance(value, dict):
        return {key: _with_tuples(space.spaces.get(key), part) for key, part in value.items()}
    return value


class PolicyServer:
    """Answers WebSocket clients with one policy. Each client has one open request at most, which bounds the queue."""

    def __init__(
        self,
        source: PolicySource,
        known: Spaces | None,
        rows: int,
        token: str | None,
        metadata: Mapping[str, object] | None = None,
    ) -> None:
        """Where the spaces are not `known`, each client of Rollcast's describes its own."""
        self._greeting = protocol.pack({protocol.EXTENSION: 1, **(metadata or {})})
        self._source, self._rows, self._token = source, rows, token
        function = source.function()  # it needs no spaces, and may return a chunk
        self._wants_case = wants_case(function)
        if function and (problem := problem_calling(function, None, **({"case": None} if self._wants_case else {}))):
            raise InputError(
                f"A server gets only observations, and no info, so it cannot call {source.name}: {problem}."
            )
        if function and source.details:
            raise InputError("On a server, --deterministic and --stochastic are for model files. Use --policy-arg.")
        self._function = EpisodeFunctions(function) if function else None
        self._variables = VariablesByClient(function)
        self._playing: dict[Hashable, Mapping[str, Any]] = {}  # the case of each client with a copy of that function
        self._known = known and _SpacesKey(b"", known)
        self._spaces_of: dict[Hashable, _SpacesKey | None] = {}  # by client
        self._last_working = self._known  # for clients that describe no spaces
        self._batchers: dict[_SpacesKey, Batcher] = {}
        if self._known and not self._function:
            self._batchers[self._known] = Batcher(source.build, *self._known.spaces, rows)
        self._waiting: dict[ActionRequest, asyncio.Future[Any]] = {}
        self._arrived = asyncio.Event()
        self._clients, self._own_clients = 0, set[Hashable]()  # the latter are Rollcast's
        self._thread = ThreadPoolExecutor(1)  # the policy runs off the loop, on one thread

    @contextlib.asynccontextmanager
    async def listening(self, host: str, port: int, most_bytes: int = protocol.MOST_BYTES) -> AsyncIterator[int]:
        if not (self._token or protocol.is_loopback(host)):
            raise InputError(
                f"Listening on {host} lets others use the policy. Set {protocol.KEY_VARIABLE} to a secret first."
            )
        options: dict[str, Any] = {"compression": None, "max_size": most_bytes, "max_queue": 2, "ping_interval": None}
        try:
            # No Origin is allowed: a web page must not reach a server on loopback.
            server = await serve(
                self._serve_client,
                host,
                port,
                process_request=self._check_handshake,
                origins=[None],
                logger=_QUIET,
                **options,
            )
        except OSError as error:
            raise InputError(f"Cannot listen on {host}:{port} ({error.strerror}). Choose another --port.") from None
        answering = asyncio.create_task(self._answer_all())
        try:
            yield next(iter(server.sockets)).getsockname()[1]
        finally:
            answering.cancel()
            server.close()
            self._thread.shutdown(wait=False)

    def _check_handshake(self, connection: ServerConnection, request: Request) -> Response | None:
        if request.path == "/healthz":
            return connection.respond(HTTPStatus.OK, "OK\n")
        offered = "".join(request.headers.get_all("Authorization")).partition(" ")[2]
        if self._token and not hmac.compare_digest(offered.encode(errors="replace"), self._token.encode()):
            return connection.respond(HTTPStatus.UNAUTHORIZED, "Send the header Authorization: Api-Key KEY\n")
        return None

    async def _serve_client(self, connection: ServerConnection) -> None:
        self._clients += 1
        try:
            await connection.send(self._greeting)
            async for message in connection:
                try:
                    reply = protocol.pack(await self._ask(connection.id, message))
                except Exception as error:  # as openpi does: a text frame, then the end
                    if is_misfit(error) and connection.id in self._own_clients:  # it stops their run
                        await connection.send(protocol.pack({"misfit": str(error)}))
                        continue
                    await connection.send(explain(error))
                    return
                await connection.send(reply)
        except ConnectionClosed:
            pass
        finally:
            self._clients -= 1
            self._own_clients.discard(connection.id)
            with contextlib.suppress(RuntimeError):  # the server is closing
                self._thread.submit(self._forget, connection.id)

    def _forget(self, client: Hashable) -> None:
        self._playing.pop(client, None)
        self._variables.forget(client)
        if self._function:
            self._function.forget(client)
        self._spaces_of.pop(client, None)
        for batcher in self._batchers.values():
            batcher.leave(client)

    async def _ask(self, client: Hashable, message: str | bytes) -> Any:
        request = protocol.unpack(message) if isinstance(message, bytes) else None
        if not isinstance(request, dict):
            raise InputError("Send a binary msgpack map, such as {'observation': array}.")
        if protocol.EXTENSION in request:
            self._own_clients.add(client)
        start = request.pop(protocol.EXTENSION, {} if request.pop("reset", False) is True else None)
        if client not in self._spaces_of:
            described = None if self._known else (start or {}).get("spaces")
            self._spaces_of[client] = _SpacesKey.of(described) if described else self._last_working
        key = self._spaces_of[client]
        keyed = isinstance(key.spaces[0], spaces.Dict) if key else request.keys() - {"observation", "prompt"}
        action_request = ActionRequest(
            client, request if keyed else request.get("observation", request), start, request.get("prompt")
        )
        answer = self._waiting[action_request] = asyncio.get_running_loop().create_future()
        self._arrived.set()
        return await answer

    async def _answer_all(self) -> None:
        while await self._arrived.wait():
            if len(self._waiting) < self._clients:
                await asyncio.sleep(GATHER_SECONDS)
            self._arrived.clear()
            waiting, self._waiting = self._waiting, {}
            answers = await asyncio.wrap_future(self._thread.submit(self._answer, list(waiting)))
            for request, future in waiting.items():
                answer = answers[request.client]
                if future.done():
                    continue
                if isinstance(answer, Exception):
                    future.set_exception(answer)
                else:
                    future.set_result(answer)

    def _answer(self, requests: list[ActionRequest]) -> dict[Hashable, Any]:
        if self._function:
            return {request.client: self._call(request) for request in requests}
        by_spaces, answers = defaultdict(list), dict[Hashable, Any]()
        for request in requests:
            by_spaces[self._spaces_of.get(request.client)].append(request)
        for key, same_spaces in by_spaces.items():
            try:
                found = self._batcher_for(key).answer(same_spaces)
            except Exception as error:
                found = {request.client: error for request in same_spaces}
            if not all(isinstance(answer, Exception) for answer in found.values()):
                self._last_working = key
            answers |= found
        return answers

    def _batcher_for(self, key: _SpacesKey | None) -> Batcher:
        if key is None:
            raise InputError("This policy needs its environment's spaces. Start the server with --env.")
        if key not in self._batchers:
            in_use = set(self._spaces_of.copy().values())  # each holds a model, so the others go first
            self._batchers = {other: batcher for other, batcher in self._batchers.items() if other in in_use}
            if len(self._batchers) >= MOST_SPACES:
                raise InputError(f"Clients with {MOST_SPACES} different spaces are connected. Start another server.")
            self._batchers[key] = Batcher(self._source.build, *key.spaces, self._rows)
        return self._batchers[key]

    def _call(self, request: ActionRequest) -> Any:
        assert self._function
        try:
            seed = None
            if request.start is not None or request.client not in self._playing:
                seed = int((request.start or {}).get("seed", secrets.randbits(32)))
                self._playing[request.client] = (request.start or {}).get("case", {})
                self._variables.forget(request.client)
            prompt = {} if request.prompt is None else {"prompt": request.prompt}
            keywords = {"case": {**self._playing[request.client], **prompt}} if self._wants_case else {}
            key = self._spaces_of.get(request.client)
            observation = _with_tuples(key.spaces[0], request.observation) if key else request.observation
            call_again = functools.partial(self._function.call, None, 0, observation, **keywords)  # for no client
            with self._variables.of(request.client, call_again):
                output = self._function.call(request.client, seed, observation, **keywords)
            if isinstance(output, tuple) and (
                begins_with_the_action(output, key.actions) if key else len(output) == 2 and output[1] is None
            ):
                output = output[0]
            output = pick(output, None) if is_distribution(output) else output
            if isinstance(output, Chunk):
                chunk = as_array(output.actions) if is_tensor(output.actions) else output.actions
                actions = (
                    [as_array(each) if is_tensor(each) else each for each in chunk]
                    if isinstance(chunk, list)
                    else chunk
                )
                return {"actions": copy.deepcopy(actions), "is_chunk": True}
            return {"actions": copy.deepcopy(as_array(output) if is_tensor(output) else output)}
        except (Exception, SystemExit) as error:
            return error_for_client(error)
