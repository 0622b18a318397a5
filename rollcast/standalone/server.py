"""Answers a worker's messages, each of which is a list: a method of `Server`, and its arguments."""

from __future__ import annotations

import socket
import traceback
from collections.abc import Sequence
from typing import Any

from . import building, wire
from .errors import UsageError
from .global_generators import GlobalGenerators
from .hosted_env import HostedEnv
from .signatures import named_parameters


class Server:
    """Holds the environments, by number. A reply has a "result" or an "error". `step` gives a list of replies."""

    def __init__(self) -> None:
        self._envs: dict[int, HostedEnv] = {}
        self._global_generators = GlobalGenerators(may_reseed=True)
        self._encoder = wire.Encoder()

    def serve(self, connection: socket.socket) -> None:
        """Until the worker closes the connection."""
        wire.send(connection, {"result": "ready"})
        while True:
            try:
                method, *args = wire.receive(connection)
            except (EOFError, ConnectionError):
                return
            self._encoder = wire.Encoder()
            self._encoder.send(connection, self._reply(getattr(self, method), *args))

    def _reply(self, method: Any, *args: Any) -> dict[str, Any]:
        try:
            return {"result": method(*args)}
        except Exception as error:
            return {"error": _describe(error)}

    def parameter_names(self, name: str) -> list[str]:
        return list(named_parameters(building.constructor_of(building.find_maker(name))))

    def build(self, recipe: dict[str, Any]) -> Any:
        number = min(set(range(len(self._envs) + 1)) - self._envs.keys())
        try:
            env = HostedEnv(number, building.Recipe(**recipe), self._global_generators)
        except SystemExit as error:
            raise RuntimeError(f"It called exit({error.code!r}).") from error
        description = self._encoder.encode({"number": number, **env.describe()})
        self._envs[number] = env
        return description

    def reset(self, number: int, seed: int | None, options: dict[str, Any] | None) -> Any:
        observation, info = self._envs[number].reset(seed, options)
        return [self._encoder.encode(observation), self._encoder.encode(info, lenient=True)]

    def step(self, numbers: Sequence[int], actions: Sequence[Any]) -> Any:
        return [self._reply(self._step_one, number, action) for number, action in zip(numbers, actions)]

    def _step_one(self, number: int, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self._envs[number].step(action)
        encode = self._encoder.encode
        return [encode(observation), encode(reward), terminated, truncated, encode(info, lenient=True)]

    def call(self, number: int, method: str, args: Sequence[Any]) -> Any:
        """Any other method of a HostedEnv."""
        return self._encoder.encode(getattr(self._envs[number], method)(*args))

    def close(self, number: int) -> None:
        self._envs.pop(number).close()


def _describe(error: Exception) -> dict[str, str]:
    """The error's class, its last line, and its traceback from the first frame of the user's code."""
    frames, skipped_packages = error.__traceback__, (__name__.partition(".")[0], "importlib")
    while frames and frames.tb_frame.f_globals.get("__name__", "").startswith(skipped_packages):
        frames = frames.tb_next
    is_usage = isinstance(error, UsageError)
    brief = str(error) if is_usage else f"{type(error).__name__}: {error}"
    text = brief
    if frames and not is_usage:
        text = "".join(traceback.format_exception(type(error), error, frames)).rstrip()
    return {"kind": type(error).__name__, "brief": brief, "text": text}
