"""One environment in this interpreter, with the methods that the worker calls on it."""

from __future__ import annotations

import contextlib
import secrets
import sys
from collections.abc import Sequence
from typing import Any

from . import building, rendering
from .any_api import AnyApiEnv
from .errors import UsageError
from .generators import Generator, get_state, set_seed, set_state
from .global_generators import GlobalGenerators, preserved, seeded
from .instance_generators import NP_RANDOM, instance_generators, seed_np_random
from .objects import is_users_code, layers
from .private import own_step_limit
from .raw_score import RAW_RETURN, insert_reward_sum
from .side_effects import physics_preserved
from .spaces import describe_space
from .variables import normalises_observations

OFFERED_METHODS = ("seed", "action_masks")  # that Rollcast calls if an environment has them


class HostedEnv:
    """One environment, with its own state of every global generator, so that it plays as it would alone."""

    def __init__(self, number: int, recipe: building.Recipe, global_generators: GlobalGenerators) -> None:
        self._number, self._global_generators, self._renders = number, global_generators, recipe.render
        if recipe.folder not in sys.path:
            sys.path.append(recipe.folder)
        maker, wrappers = building.find_maker(recipe.name), building.find_wrappers(recipe)
        global_generators.search("env", [maker, wrappers])
        preset = {} if recipe.seed is None else building.generator_states(recipe.name)
        seed = secrets.randbits(32) if recipe.seed is None else recipe.seed
        with global_generators.unchanged(), seeded(seed, preset) as changed:
            env = building.build(maker, wrappers, recipe)
        global_generators.isolate("env", [name for name, _ in global_generators.all()])
        self._env, self._constructor_draws, self._wrappers_applied = AnyApiEnv(env), bool(changed), len(wrappers)
        self._reward_sum = insert_reward_sum(env)
        self._resets = rendering.CallCounter(layers(env)[-1], "reset") if recipe.render else None
        self._steps: rendering.CallCounter | None = None
        self._generators: dict[str, Generator] | None = None  # its own, as they were last listed
        self._frame = contextlib.ExitStack()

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

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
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

    def call_method(self, name: str, args: Sequence[Any]) -> Any:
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

    def set_state(self, path: str, state: Any) -> None:
        set_state(self._generator(path), state)

    def set_seed(self, path: str, seed: int) -> None:
        if path == NP_RANDOM:
            seed_np_random(self._env.unwrapped, seed)
        else:
            set_seed(self._generator(path), seed)

    def begin_frame(self, keeps_draws: bool) -> None:
        """Until `end_frame`, no change to MuJoCo's state lasts, nor one to a generator without `keeps_draws`."""
        self._global_generators.switch("env", self._number)
        rendering.claim_gl_context(self._env)
        if self._generators is None:
            self.list_generators(with_unused=False)
        if not keeps_draws:
            self._frame.enter_context(self._global_generators.unchanged())
            self._frame.enter_context(preserved((self._generators or {}).values()))
        self._frame.enter_context(physics_preserved(self._env))

    def end_frame(self) -> None:
        self._frame.close()

    def _check_gl(self) -> None:
        if rendering.lacks_gl(self._env):
            raise UsageError(rendering.GL_ADVICE)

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
