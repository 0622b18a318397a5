"""What a client says on one connection: in openpi's protocol, which Rollcast's own server extends, or in vla-eval's."""

import contextlib
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import msgpack
import numpy as np
from websockets.sync.client import ClientConnection

from rollcast.data.layout import MisfitError
from rollcast.errors import InputError
from rollcast.policies.remote import protocol

# The parts of an observation that are a robot's state, in the order of preference.
STATE_NAMES = ("states", "state", "observation", "agent_pos", "robot0_proprio-state", "proprio")
OWN_REQUEST = "or build the request yourself with --policy-arg request=file.py:name"
GREETING_SECONDS = 0.25  # openpi's server speaks first, and vla-eval's waits for the client
VLA_EVAL_VERSION = 1


def vla_eval_request(
    hello: object, observation: object, case: Mapping[str, object], first_images: Sequence[str]
) -> dict[str, Any]:
    """Raises MisfitError if it lacks something that the server's hello asks for."""
    parts = dict(observation) if isinstance(observation, Mapping) else {"observation": observation}
    images = {name: parts[name] for name in first_images} | dict(_images(parts))
    request = {name: part for name, part in parts.items() if not _holds_only_images(part)}
    if images:
        request["images"] = images
    state = next(
        (
            parts[name]
            for name in STATE_NAMES
            if isinstance(parts.get(name), np.ndarray | np.generic) and name not in images
        ),
        None,
    )
    if state is not None:
        request.setdefault("state", state)
    if case.get("prompt") not in (None, ""):
        request["task_description"] = case["prompt"]
    if lacking := list(_lacking(hello, request, state)):
        raise MisfitError(f"The server asks for {'; and for '.join(lacking)}; {OWN_REQUEST}.")
    return request


class Wanted(NamedTuple):
    """What a vla-eval server asks for in its hello."""

    images: int
    state: bool
    spec: Mapping[str, Any]
    params: Mapping[str, Any]


def wanted_by(hello: object) -> Wanted:
    spec, params = (
        hello.get(key) or {} if isinstance(hello, Mapping) else {} for key in ("observation_spec", "observation_params")
    )
    images = max(sum(each.get("name") == "image" for each in spec.values()), 2 * bool(params.get("send_wrist_image")))
    return Wanted(images, "state" in spec or bool(params.get("send_state")), spec, params)


def _lacking(hello: Any, request: Mapping[str, Any], state: Any) -> Iterator[str]:
    wanted, images = wanted_by(hello), request.get("images", {})
    if len(images) < wanted.images:
        yield f"{wanted.images} image(s), and the observation has {len(images)}: add each with --observe NAME=SOURCE"
    if wanted.state:
        size = wanted.spec.get("state", {}).get("dims")
        if state is None:
            yield f"a state, and the observation has no part named {' or '.join(STATE_NAMES)}: add one with a wrapper"
        elif size and np.size(state) != size:
            form = wanted.spec["state"].get("format")
            yield f"a state of {size} numbers ({form}), not {np.size(state)}: convert it in a wrapper"
    if "language" in wanted.spec and "task_description" not in request:
        yield "a prompt: give --cases with a column prompt"


def _images(parts: Mapping[str, object]) -> Iterator[tuple[str, Any]]:
    """Also those in nested dicts. They keep their own names where those are unique."""
    found = list(_nested_images(parts, ()))
    names = [path[-1] for path, _ in found]
    return ((path[-1] if names.count(path[-1]) == 1 else "/".join(path), image) for path, image in found)


def _nested_images(parts: Mapping[str, object], path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    for name, part in parts.items():
        if isinstance(part, Mapping):
            yield from _nested_images(part, (*path, name))
        elif _is_image(part):
            yield (*path, name), part


def _holds_only_images(part: object) -> bool:
    return all(map(_holds_only_images, part.values())) if isinstance(part, Mapping) and part else _is_image(part)


def _is_image(value: object) -> bool:
    return isinstance(value, np.ndarray) and value.dtype == np.uint8 and value.ndim == 3 and value.shape[2] in (1, 3, 4)


@dataclass(frozen=True)
class EpisodeStart:
    """What a server is told with an episode's first request."""

    seed: int
    episode: int
    case: Mapping[str, Any]
    spaces: list[Any]


class ServerError(Exception):
    """The server answered with an error."""


class Dialect(Protocol):
    """One connection's state in a protocol. `exchange` blocks."""

    name: str  # of the kind of server
    greeting: Any
    marks_episodes: bool  # whether the server is told when an episode begins

    def default_request(
        self, observation: object, case: Mapping[str, object], first_images: Sequence[str]
    ) -> dict[str, Any]: ...
    def exchange(self, request: object, start: EpisodeStart | None) -> list[Any]: ...


class OpenPi:
    """A request is a map, and so is its reply. A text frame is an error."""

    def __init__(self, connection: ClientConnection, first_message: str | bytes) -> None:
        self._connection, self.greeting = connection, self._read(first_message)
        self.is_rollcast = isinstance(self.greeting, dict) and protocol.EXTENSION in self.greeting
        self._has_sent_spaces, self.marks_episodes = False, self.is_rollcast
        self.name = "rollcast" if self.is_rollcast else "openpi"

    @staticmethod
    def _read(message: str | bytes) -> Any:
        if isinstance(message, str):
            raise ServerError(message)
        return protocol.unpack(message)

    def default_request(
        self, observation: object, case: Mapping[str, object], first_images: Sequence[str]
    ) -> dict[str, Any]:
        request = dict(observation) if isinstance(observation, Mapping) else {"observation": observation}
        return request | ({"prompt": case["prompt"]} if "prompt" in case else {})

    def exchange(self, request: Any, start: EpisodeStart | None) -> list[Any]:
        if start and self.is_rollcast:
            facts = {"seed": start.seed, "episode": start.episode, "case": start.case}
            request = {
                **request,
                protocol.EXTENSION: facts if self._has_sent_spaces else facts | {"spaces": start.spaces},
            }
            self._has_sent_spaces = True
        self._connection.send(protocol.pack(request))
        return [self._read(self._connection.recv())]


class VlaEval:
    """Each message is {type, payload, seq, timestamp}. The server is told where episodes begin and end."""

    name = "vla-eval"

    def __init__(self, connection: ClientConnection, server_chunk: int, seconds: float) -> None:
        """A server that keeps a chunk of `server_chunk` actions gives out one for each observation, unseen."""
        self._connection, self._server_chunk = connection, server_chunk
        self._sequence, self._in_episode, self.marks_episodes = 0, False, True
        self._send("hello", {"harness_version": "rollcast", "protocol_version": VLA_EVAL_VERSION})
        self.greeting = self._receive("hello", seconds)

    def default_request(
        self, observation: object, case: Mapping[str, object], first_images: Sequence[str]
    ) -> dict[str, Any]:
        return vla_eval_request(self.greeting, observation, case, first_images)

    def exchange(self, request: object, start: EpisodeStart | None) -> list[Any]:
        if start:
            if self._in_episode:
                self._send("episode_end", {})
            task = {**start.case, "episode_idx": start.case.get("index", start.episode), "seed": start.seed}
            self._send("episode_start", {"task": task})
            self._in_episode = True
        for payload in (request, *[None] * (self._server_chunk - 1)):
            self._send("observation", payload)
        return [self._receive("action") for _ in range(self._server_chunk)]

    def _send(self, kind: str, payload: object) -> None:
        self._sequence += 1
        message = {"type": kind, "payload": payload, "seq": self._sequence, "timestamp": time.time()}
        self._connection.send(msgpack.packb(message, default=_encode))

    def _receive(self, kind: str, seconds: float | None = None) -> Any:
        data = self._connection.recv(seconds)
        message = protocol.unpack(data, _decode) if isinstance(data, bytes) else None
        found = message.get("type") if isinstance(message, dict) else None
        if kind == "hello" and found != kind:
            raise SpokeFirstError
        if not (isinstance(message, dict) and found == kind):
            payload = message.get("payload") if isinstance(message, dict) else data
            hint = "\nIs server_chunk the server's chunk_size?" if self._server_chunk > 1 else ""
            raise ServerError(f"{payload.get('error', payload) if isinstance(payload, dict) else payload!s}{hint}")
        return message["payload"]


def check_chunk_is_known(greeting: object, policy_args: Mapping[str, object], latency: int) -> None:
    """A vla-eval server hides where its chunks end, and these options act on whole chunks."""
    is_vla_eval = isinstance(greeting, Mapping) and {"model_server", "protocol_version"} <= greeting.keys()
    if is_vla_eval and "server_chunk" not in policy_args and (latency or policy_args.get("chunk")):
        raise InputError(
            f"{'--latency' if latency else '--policy-arg chunk'} acts on whole chunks, and a vla-eval server gives "
            "them out one action at a time. Add --policy-arg server_chunk=N with the server's chunk_size, or 1 if it "
            "has none."
        )


class SpokeFirstError(Exception):
    """The server was only slow to send openpi's greeting."""


def _encode(value: object) -> Any:
    if isinstance(value, np.generic) or (isinstance(value, np.ndarray) and value.dtype.kind in "SU"):
        return value.tolist()
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return {"__ndarray__": True, "data": value.tobytes(), "dtype": value.dtype.str, "shape": value.shape}
    raise InputError(f"A {type(value).__name__} cannot be sent. Use numbers, text, lists, dicts and numeric arrays.")


def _decode(value: dict[Any, Any]) -> Any:
    return protocol.array_from(value["data"], value["dtype"], value["shape"]) if "__ndarray__" in value else value


def first_message(connection: ClientConnection, seconds: float) -> str | bytes | None:
    """None if the server says nothing, though it is not too busy to answer a ping."""
    for wait in (GREETING_SECONDS, GREETING_SECONDS / 5):
        with contextlib.suppress(TimeoutError):
            return connection.recv(wait)
        if not connection.ping().wait(seconds):
            raise TimeoutError("timed out waiting for its first message")
    return None
