"""An actor's environments. Slots step any subset of them with given actions, and know no policy."""

import contextlib
import copy
import functools
import secrets
from collections.abc import Collection, Iterator, Mapping, Sequence
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector import VectorEnv

from rollcast import usercode
from rollcast.actors.group_spec import GroupSpec
from rollcast.actors.watchdog import watchdog
from rollcast.core.arrays import as_array
from rollcast.core.errors import InputError, RunError
from rollcast.core.generators import Generator
from rollcast.core.global_generators import GlobalGenerators, States, preserved, seeded
from rollcast.core.layout import ActionLayout, Layout
from rollcast.core.records import Array
from rollcast.core.seeding import restored_generator
from rollcast.core.templates import fill, uses_index
from rollcast.envs.headless import release_gl_context, reset_camera
from rollcast.envs.reseeding import Reseeder, own_generators
from rollcast.envs.side_effects import physics_preserved
from rollcast.envs.signatures import render_keywords

LARGEST_REWARD = 1e50  # so that the statistics of returns stay finite


class EpisodeEnd(NamedTuple):
    row: int
    terminated: bool
    truncated: bool
    error: Exception | None = None


class SingleEnvBatch:
    """`observations` and `infos` hold each row's latest, until its next step or reset.

    An environment is built when its row first needs one. `first` is one that exists already, for row 0.
    """

    def __init__(self, spec: GroupSpec, render: bool = False, first: Any = None) -> None:
        self.source, self.group, self.render = spec.env, spec.group, render
        width = self.group.width
        self.envs: list[Any] = [first, *[None] * (width - 1)]
        self.builds, self.build_seconds = 0, 0.0
        self.constructor_draws = False  # whether a build was seen to draw on global generators
        self.varies = uses_index(self.group.env_args) or bool(self.source.by_slot)
        self.global_generators = GlobalGenerators(spec.may_reseed)
        self.global_generators.search("env", self.source.code_of(self.group))
        self.global_generators.isolate("env", self.group.global_generators)
        self._used = [False] * width
        self._outdated: set[int] = set()  # rows whose environment is replaced at their next reset
        self._reseeders: dict[int, Reseeder] = {}
        self._own_generators: dict[int, list[Generator]] = {}
        self._last_frames: dict[int, Any] = {}
        self._steps_to_vet = 2  # the first show whether observations fit; checking all would be slow
        observation_space, action_space = spec.spaces or self._spaces(self.env(0))
        self.observation_layout, self.action_layout = Layout(observation_space), ActionLayout(action_space)
        self.observations = self.observation_layout.blank(width)
        self.infos: Any = [{}] * width
        self.current_infos: Any = self.infos  # for the policy. They differ where an engine resets within a step
        self.info_keys: set[str] | None = None  # if set, the only ones that will be read from `infos`

    def _spaces(self, env: Any) -> tuple[Any, Any]:
        if isinstance(env, VectorEnv):
            return env.single_observation_space, env.single_action_space
        return env.observation_space, env.action_space

    def env(self, row: int, index: int = 0) -> Any:
        if self.envs[row] is None:
            self.envs[row] = self._build(index, self.group.build_seed)
        return self.envs[row]

    def _build(self, index: int, seed: int | None) -> Any:
        began = perf_counter()
        with watchdog.watching(False):  # a slow start is no hang
            try:
                return self._make(index, seed)
            except InputError as error:
                if seed is not None and self.constructor_draws:
                    return self._make(index, None)  # it may have drawn a port or a name that another copy holds
                if (alive := sum(env is not None for env in self.envs)) > 1:
                    advice = f"If no more than {alive} copies can exist at once, run with --envs-per-worker {alive}."
                    raise InputError(f"{str(error).rstrip()}\n{advice}") from None
                raise
            finally:
                self.global_generators.refresh()
                self.builds, self.build_seconds = self.builds + 1, self.build_seconds + perf_counter() - began

    def _make(self, index: int, seed: int | None) -> Any:
        """Builds a copy, whose constructor finds the global generators seeded."""
        make = functools.partial(self.source.make, self.group, self.render, index, seed or 0)
        if not self.global_generators.may_reseed:
            return make()
        preset = {} if seed is None else usercode.generator_states(self.source.code)
        changed: States = {}
        try:
            with (
                self.global_generators.unchanged(),
                seeded(secrets.randbits(32) if seed is None else seed, preset) as changed,
            ):
                return make()
        finally:
            self.constructor_draws |= bool(changed)

    def start_rendering(self) -> None:
        """From each row's next episode on, its environment can draw frames."""
        if not self.render:
            self.render, self._outdated = True, {row for row, env in enumerate(self.envs) if env is not None}

    def ask(self, method: str) -> list[Any]:
        """What a method of each environment gives, or None where it has none."""
        found = (env and env.has_wrapper_attr(method) and env.get_wrapper_attr(method) for env in self.envs)
        return [function() if function else None for function in found]

    def draw(self, row: int, final: bool, args: Mapping[str, Any]) -> Any:
        env = self.env(row)
        if args and hasattr(env.unwrapped, "render_kwargs"):  # Shimmy's dm_control
            return env.unwrapped.physics.render(**env.unwrapped.render_kwargs | args)
        args = render_keywords(env) | dict(args)
        drawn = env.unwrapped.render(**args) if args else env.render()  # wrappers pass no arguments on
        if isinstance(drawn, list) and str(env.render_mode).endswith("_list"):  # all frames since the last call
            drawn = self._last_frames[row] = drawn[-1] if drawn else self._last_frames.get(row)
        return drawn

    @contextlib.contextmanager
    def undisturbed(self, row: int) -> Iterator[None]:
        """Whatever is drawn from random generators inside, or done to MuJoCo's state, does not alter the episode."""
        env = self.env(row)
        if row not in self._own_generators:
            self._own_generators[row] = list(own_generators(env, self.global_generators, with_unused=False).values())
        with self.global_generators.unchanged(), preserved(self._own_generators[row]), physics_preserved(env):
            yield

    def reset(self, row: int, seed: int, index: int) -> bool:
        """Begin one of the group's episodes. False if the slot must first be stepped again."""
        group = self.group
        if self.varies or group.builds_each_episode or row in self._outdated:
            self.discard(row)
            self.envs[row] = self._build(index, seed if group.builds_each_episode else group.build_seed)
        options = None if group.options is None else copy.deepcopy(fill(group.options, index))
        self.start(row, seed if group.seeded or not self._used[row] else None, options, index)
        return True

    def start(self, row: int, seed: int | None, options: dict[str, Any] | None, index: int) -> None:
        """Reset the row's environment with exactly this seed and these options."""
        watchdog.beats += 1
        used, self._used[row] = self._used[row], True
        try:
            env, group = self.env(row, index), self.group
            if self.global_generators.any_isolated:
                self._start_stream(row, seed)
            if seed is not None and (group.calls_seed or group.reseeded_generators):
                self._reseeders.setdefault(row, Reseeder(env, self.global_generators)).seed(group, seed)
            result = env.reset(seed=seed) if options is None else env.reset(seed=seed, options=options)
            if type(result) is not tuple or len(result) != 2 or not isinstance(result[1], dict):
                raise InputError("reset() must return (observation, info).")
            self.infos[row] = result[1]
            layout = self.observation_layout
            (layout.put if used else layout.put_checked)(self.observations, row, result[0])
            if self.render:
                self._own_generators.pop(row, None)  # a reset may replace them
                reset_camera(env)
        except Exception:
            self.discard(row)
            raise

    def _start_stream(self, row: int, seed: int | None) -> None:
        if seed is None:
            self.global_generators.switch("env", row)
        else:
            self.global_generators.start_stream("env", row, seed)

    def resume(self, row: int, generator: Sequence[int], index: int) -> None:
        """Begin an episode that had no seed, from the state that `np_random` had before it."""
        if self.varies:
            self.discard(row)
        self.env(row, index).unwrapped.np_random = restored_generator(generator)
        self.start(row, None, None, index)

    def step(self, rows: Collection[int], actions: Array) -> tuple[list[float], list[EpisodeEnd]]:
        """Every row's reward, and the rows whose episode ended. This is the hot loop."""
        envs, observations, infos = self.envs, self.observations, self.infos
        values = self.action_layout.split(actions)
        parts: Any = self.observation_layout.parts if self.observation_layout.nested else None
        if self._steps_to_vet:
            parts, self._steps_to_vet = self._vetted, self._steps_to_vet - 1
        rewards, ends = [0.0] * len(envs), []
        generators, has_streams = self.global_generators, self.global_generators.any_isolated_for_envs
        if generators.any_isolated and not has_streams:
            generators.switch("env", 0)  # away from the policy's stream
        for row in rows:
            watchdog.beats += 1
            if has_streams:
                generators.switch("env", row)
            try:
                observation, reward, terminated, truncated, infos[row] = envs[row].step(values[row])
                observations[row] = parts(observation) if parts else observation
                rewards[row] = reward if type(reward) is float else _number(reward)
                if terminated or truncated:
                    ends.append(EpisodeEnd(row, bool(terminated), bool(truncated)))
            except Exception as error:
                ends.append(EpisodeEnd(row, False, False, error))
                self.discard(row)
        return checked(rewards, ends)

    def _vetted(self, observation: Any) -> Any:
        self.observation_layout.put_checked(batch := self.observation_layout.blank(1), 0, observation)
        return batch[0]

    def release(self, row: int) -> Any:
        """Gives up the row's environment, if it has one, without closing it."""
        env, self.envs[row], self._used[row] = self.envs[row], None, False
        self._outdated.discard(row)
        for by_row in (self._reseeders, self._own_generators, self._last_frames):
            by_row.pop(row, None)
        return env

    def discard(self, row: int) -> None:
        if (env := self.release(row)) is not None:
            with contextlib.suppress(Exception):  # it may be broken already, and its episodes are over
                release_gl_context(env)
                env.close()

    def close(self) -> None:
        for row in range(len(self.envs)):
            self.discard(row)


def _number(reward: Any) -> float:
    if isinstance(reward, int | float | np.number):
        return float(reward)
    array = as_array(reward)
    if array.size > 1:
        raise InputError(
            f"step() gave a reward of {array.size} numbers, and a return needs one. Combine them in step(), or wrap a "
            "gymnasium.Env as gymnasium.wrappers.TransformReward(env, sum) in a function that builds it."
        )
    if array.size != 1 or array.dtype.kind not in "biuf":
        raise InputError(f"step() gave the reward {reward!r}. It must be one number.")
    return float(array.item())


def checked(rewards: list[float], ends: list[EpisodeEnd]) -> tuple[list[float], list[EpisodeEnd]]:
    """The same, with an error in place of any reward that is NaN or all but infinite."""
    if abs(sum(rewards)) < LARGEST_REWARD:
        return rewards, ends
    bad = {row: reward for row, reward in enumerate(rewards) if not abs(reward) < LARGEST_REWARD}
    errors = [
        EpisodeEnd(row, False, False, RunError(f"The reward is {bad[row]}. It must be finite, and below 1e50."))
        for row in bad
    ]
    return rewards, [end for end in ends if end.row not in bad] + errors
