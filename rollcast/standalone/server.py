"""Answers a worker's messages, each of which is a list: a method of `Server`, and its arguments."""

from __future__ import annotations

import contextlib
import secrets
import socket
import sys
import traceback
from collections.abc import Sequence
from typing import Any

from . import building, rendering, wire
from .any_api import RAW_RETURN, AnyApiEnv, insert_reward_sum
from .errors import InputError
from .generators import NP_RANDOM, Generator, get_state, instance_generators, seed_np_random, set_seed, set_state
from .global_generators import GlobalGenerators, preserved, seeded
from .objects import is_users_code, layers
from .private import own_step_limit
from .rendering import physics_preserved
from .shortcuts import Shortcuts, draws_in_software, taking_shortcuts
from .signatures import named_parameters
from .states import StateAccess, shows_only_its_state, state_access
from .variables import normalises_observations
from .wire import describe_space

OFFERED_METHODS = ("seed", "action_masks")  # that Rollcast calls if an environment has them


class HostedEnv:
    """One environment, with its own state of every global generator, so that it plays as it would alone."""

    def __init__(self, number: int, recipe: building.Recipe, global_generators: GlobalGenerators) -> None:
        self._number, self._global_generators, self._renders = number, global_generators, recipe.render
        if recipe.folder not in sys.path:
            sys.path.append(recipe.folder)
        maker = building.find_maker(recipe.name)
        wrappers = building.find_wrappers(recipe)
        global_generators.search("env", [maker, wrappers])
        preset = {} if recipe.seed is None else building.generator_states(recipe.name)
        seed = secrets.randbits(32) if recipe.seed is None else recipe.seed
        with global_generators.unchanged(), seeded(seed, preset) as changed:
            env = building.build(maker, wrappers, recipe)
        global_generators.isolate_all("env")
        self._env, self._constructor_draws, self._wrappers_applied = AnyApiEnv(env), bool(changed), len(wrappers)
        self._reward_sum = insert_reward_sum(env)
        self._resets = rendering.CallCounter(layers(env)[-1], "reset") if recipe.render else None
        self._steps: rendering.CallCounter | None = None
        self._generators: dict[str, Generator] | None = None  # its own, as they were last listed
        self._frame = contextlib.ExitStack()
        self._state_access: StateAccess | None = None

    def describe(self) -> dict[str, Any]:
        env, innermost = self._env, layers(self._env)[-1]
        limits = [limit for limit in map(own_step_limit, layers(env)) if limit and limit < 2**31 - 1]
        if hasattr(innermost, "horizon") and hasattr(innermost, "ignore_done") and not innermost.ignore_done:
            limits.append(innermost.horizon)  # robosuite's
        return {
            "spaces": [describe_space(env.observation_space), describe_space(env.action_space)],
            "frame_rate": rendering.frame_rate(env),
            "render_mode": getattr(env, "render_mode", None),
            "step_limit": min(limits, default=None),
            "methods": [name for name in OFFERED_METHODS if callable(getattr(env, name, None))],
            "wrappers_applied": self._wrappers_applied,
            "constructor_draws": self._constructor_draws,
            "is_user_defined": is_users_code(type(innermost)),
            "normalises_observations": normalises_observations(env),
            "versions": building.package_versions(env),
        }

    def reset(self, seed: int | None, options: dict[str, Any] | None) -> tuple[Any, dict[str, Any]]:
        if seed is None:
            self._global_generators.switch("env", self._number)
        else:
            self.start_stream(seed)
        result = self._env.reset(seed=seed, options=options)
        self._generators = None  # a reset may replace them
        if self._renders:
            rendering.reset_camera(self._env)
        return result

    def start_stream(self, seed: int) -> None:
        self._global_generators.start_stream("env", self._number, seed)

    def step(self, action: object) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        self._global_generators.switch("env", self._number)
        resets = self._resets and self._resets.calls
        observation, reward, terminated, truncated, info = self._env.step(action)
        if self._resets and self._resets.calls != resets:
            info = {**info, rendering.WAS_RESET: True}
        if self._reward_sum:
            info = {**info, RAW_RETURN: self._reward_sum.total}
        return observation, reward, bool(terminated), bool(truncated), info

    def count_steps(self) -> int:
        """The simulator's own steps since the first call."""
        self._steps = self._steps or rendering.CallCounter(layers(self._env)[-1], "step")
        return self._steps.calls

    def call_method(self, name: str, args: Sequence[object]) -> Any:
        self._global_generators.switch("env", self._number)
        result = getattr(self._env, name)(*args)
        return None if name == "seed" else result

    def list_generators(self, with_unused: bool) -> list[str]:
        self._generators = instance_generators(self._env, self._global_generators, with_unused)
        return list(self._generators)

    def _generator(self, path: str) -> Generator:
        if self._generators is None or path not in self._generators:
            self.list_generators(with_unused=True)
        return (self._generators or {})[path]

    def get_state(self, path: str) -> Any:
        return get_state(self._generator(path))

    def set_state(self, path: str, state: object) -> None:
        set_state(self._generator(path), state)

    def set_seed(self, path: str, seed: int) -> None:
        if path == NP_RANDOM:
            seed_np_random(self._env.unwrapped, seed)
        else:
            set_seed(self._generator(path), seed)

    def begin_frame(self, keeps_draws: bool, shortcuts: Sequence[Any] | None) -> None:
        """Until `end_frame`, no change to MuJoCo's state lasts, nor one to a generator without `keeps_draws`."""
        self._global_generators.switch("env", self._number)
        rendering.claim_gl_context(self._env)
        if self._generators is None:
            self.list_generators(with_unused=False)
        if not keeps_draws:
            self._frame.enter_context(self._global_generators.unchanged())
            self._frame.enter_context(preserved((self._generators or {}).values()))
        self._frame.enter_context(physics_preserved(self._env))
        if shortcuts:
            self._frame.enter_context(taking_shortcuts(self._env, Shortcuts(*shortcuts)))

    def end_frame(self) -> None:
        self._frame.close()

    def draws_in_software(self) -> bool:
        return draws_in_software(self._env)

    def access_state(self) -> bool:
        """Prepares the next two methods for this episode, if the simulator can give and take its state."""
        self._state_access = state_access(self._env)
        return self._state_access is not None

    def shows_only_its_state(self) -> bool:
        return shows_only_its_state(self._env)

    def save_state(self) -> bytes:
        assert self._state_access
        return self._state_access.save()

    def load_state(self, state: bytes) -> None:
        assert self._state_access
        self._state_access.load(state)

    def reset_camera(self) -> None:
        rendering.reset_camera(self._env)

    def _check_gl(self) -> None:
        if rendering.lacks_gl(self._env):
            raise InputError(rendering.GL_ADVICE)

    def render(self, args: dict[str, Any]) -> Any:
        self._check_gl()
        return rendering.render_frame(self._env, args)

    def draw_camera(self, name: str, size: Sequence[int] | None) -> Any:
        self._check_gl()
        return rendering.draw_camera(self._env, name, size)

    def call_function(self, reference: str, wants_result: bool) -> Any:
        if not rendering.lacks_gl(self._env):
            rendering.open_viewer(self._env)
        result = building.load(reference)(self._env)
        return result if wants_result else None

    def close(self) -> None:
        rendering.release_gl_context(self._env)
        self._env.close()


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

    def step(self, numbers: Sequence[int], actions: Sequence[object]) -> Any:
        return [self._reply(self._step_one, number, action) for number, action in zip(numbers, actions)]

    def _step_one(self, number: int, action: object) -> Any:
        observation, reward, terminated, truncated, info = self._envs[number].step(action)
        encode = self._encoder.encode
        return [encode(observation), encode(reward), terminated, truncated, encode(info, lenient=True)]

    def call(self, number: int, method: str, args: Sequence[object]) -> Any:
        """Any other method of a HostedEnv."""
        return self._encoder.encode(getattr(self._envs[number], method)(*args))

    def close(self, number: int) -> None:
        self._envs.pop(number).close()


def _describe(error: Exception) -> dict[str, str]:
    """The error's class, its last line, and its traceback from the first frame of the user's code."""
    frames = error.__traceback__
    skipped_packages = (__name__.partition(".")[0], "importlib")
    while frames and frames.tb_frame.f_globals.get("__name__", "").startswith(skipped_packages):
        frames = frames.tb_next
    is_usage = isinstance(error, InputError)
    brief = str(error) if is_usage else f"{type(error).__name__}: {error}"
    text = brief
    if frames and not is_usage:
        text = "".join(traceback.format_exception(type(error), error, frames)).rstrip()
    return {"kind": type(error).__name__, "brief": brief, "text": text}
