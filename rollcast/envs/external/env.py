"""A Gymnasium environment that stands for one in another interpreter."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import gymnasium as gym

from rollcast.core.spaces import build_space
from rollcast.envs.external.process import ExternalError, InterpreterDiedError, InterpreterProcess, result_of
from rollcast.envs.raw_score import Step
from rollcast.standalone.building import Recipe
from rollcast.standalone.objects import Opaque
from rollcast.standalone.rendering import HasCameras

VERSION_SUFFIX = " (--python)"  # after the name of a package in the other interpreter


class ExternalEnv(gym.Env[Any, Any], HasCameras, Opaque):
    """Each method is a message to `rollcast.standalone.hosted_env.HostedEnv`."""

    def __init__(self, process: InterpreterProcess, recipe: Recipe) -> None:
        self.process, self._is_open = process, False
        process.users += 1
        try:
            found = process.call("build", dict(zip(Recipe.__annotations__, recipe, strict=True)))
            self.observation_space, self.action_space = map(build_space, found["spaces"])
        except BaseException:
            process.release()
            raise
        self.number, self._is_open = found["number"], True
        self.metadata = {"render_modes": ["rgb_array"], "render_fps": found["frame_rate"]}
        self.render_mode = found["render_mode"] or ("rgb_array" if recipe.render else None)
        self.step_limit: int | None = found["step_limit"]
        self.wrappers_applied: int = found["wrappers_applied"]
        self.constructor_draws: bool = found["constructor_draws"]
        self.is_user_defined: bool = found["is_user_defined"]
        self.normalises_observations: bool = found["normalises_observations"]
        self.versions = {name + VERSION_SUFFIX: version for name, version in found["versions"].items()}
        for name in found["methods"]:
            setattr(self, name, functools.partial(self._call_method, name))
        self.step_reply: dict[str, Any] | Exception | None = None  # to a step that was sent with the others'

    def call(self, method: str, *args: Any) -> Any:
        return self.process.call("call", self.number, method, args)

    def _call_method(self, name: str, *args: Any) -> Any:
        return self.call("call_method", name, args)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)  # for wrappers on this side that draw on `np_random`
        observation, info = self.process.call("reset", self.number, seed, options)
        return observation, info

    def step(self, action: Any) -> Step:
        if self.step_reply is None:
            send_steps([self], [action])
        reply, self.step_reply = self.step_reply, None
        if isinstance(reply, Exception):
            raise reply
        assert reply is not None
        return tuple(result_of(reply))

    def render(self, **args: Any) -> Any:
        try:
            return self.call("render", args)
        except ExternalError as error:
            raise NotImplementedError if error.kind == NotImplementedError.__name__ else error from None

    def draw_camera(self, name: str, size: Sequence[int] | None) -> Any:
        return self.call("draw_camera", name, size)

    @contextlib.contextmanager
    def while_rendering(self, keeps_draws: bool) -> Iterator[None]:
        self.call("begin_frame", keeps_draws)
        try:
            yield
        finally:
            if self.process.is_alive:
                self.call("end_frame")

    def generators(self, with_unused: bool) -> dict[str, "ExternalGenerator"]:
        return {path: ExternalGenerator(self, path) for path in self.call("list_generators", with_unused)}

    def close(self) -> None:
        if self._is_open:
            self._is_open = False
            try:
                if self.process.is_alive:
                    self.process.call("close", self.number)
            finally:
                self.process.release()


@dataclass(frozen=True)
class ExternalGenerator:
    """One of that environment's random generators, with the methods of `random.Random` that save and seed it."""

    env: ExternalEnv
    path: str

    def getstate(self) -> Any:
        return self.env.call("get_state", self.path)

    def setstate(self, state: Any) -> None:
        self.env.call("set_state", self.path, state)

    def seed(self, seed: int) -> None:
        self.env.call("set_seed", self.path, seed)


def send_steps(envs: Sequence[ExternalEnv], actions: Sequence[Any]) -> None:
    """Steps them with one message to each process, all at once. Each one's next `step` then gives its result."""
    by_process = defaultdict[InterpreterProcess, list[int]](list)
    for place, env in enumerate(envs):
        by_process[env.process].append(place)
    for process, places in by_process.items():
        with contextlib.suppress(InterpreterDiedError):  # receiving raises it again
            process.send("step", [envs[place].number for place in places], [actions[place] for place in places])
    for process, places in by_process.items():
        try:
            replies = process.receive()
        except InterpreterDiedError as error:
            replies = [error] * len(places)
        for place, reply in zip(places, replies, strict=True):
            envs[place].step_reply = reply
