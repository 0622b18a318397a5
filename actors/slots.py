"""An actor's environments. Slots step any subset of them with given actions, and know no policy."""

import contextlib
import copy
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rollcast.actors.watchdog import watchdog
from rollcast.core.errors import InputError, RunError
from rollcast.core.jobs import Group
from rollcast.core.layout import ActionLayout, Layout
from rollcast.core.records import Array
from rollcast.core.seeding import restored_generator
from rollcast.core.templates import fill, uses_index
from rollcast.envs.headless import release_gl_context, reset_camera
from rollcast.envs.source import OLD_API, EnvSource

LARGEST_REWARD = 1e50  # so that the statistics of returns stay finite


class End(NamedTuple):
    row: int
    terminated: bool
    truncated: bool
    error: Exception | None = None


class Slots:
    """`observations` and `infos` hold each row's latest, until its next step or reset."""

    def __init__(self, source: EnvSource, group: Group, render: bool = False, first: Any = None) -> None:
        self.source, self.group, self.render = source, group, render
        self.envs: list[Any] = [first, *[None] * (group.width - 1)]  # each built when first needed
        self._used = [False] * group.width
        self._steps_to_vet = 2  # the first show whether observations fit; checking all would be slow
        self._varies = uses_index(group.env_args) or bool(source.by_slot)
        observation_space, action_space = self._spaces(self.env(0))
        self.observation_layout, self.action_layout = Layout(observation_space), ActionLayout(action_space)
        self.observations = self.observation_layout.blank(group.width)
        self.infos: Any = [{}] * group.width
        self.info_keys: set[str] | None = None  # if set, the only ones that will be read

    def _spaces(self, env: Any) -> tuple[Any, Any]:
        return env.observation_space, env.action_space

    def env(self, row: int, index: int = 0) -> Any:
        if self.envs[row] is None:
            self.envs[row] = self._build(index)
        return self.envs[row]

    def _build(self, index: int, seed: int = 0) -> Any:
        with watchdog.watching(False):  # a slow start is no hang
            return self.source.make(self.group, self.render, index, seed)

    def ask(self, method: str) -> list[Any]:
        """What a method of each environment gives, or None where it has none."""
        found = (env and env.has_wrapper_attr(method) and env.get_wrapper_attr(method) for env in self.envs)
        return [function() if function else None for function in found]

    def draw(self, row: int, final: bool, args: Mapping[str, Any]) -> Any:
        env = self.env(row)
        if args and hasattr(env.unwrapped, "render_kwargs"):  # Shimmy's dm_control
            return env.unwrapped.physics.render(**env.unwrapped.render_kwargs | args)
        return env.unwrapped.render(**args) if args else env.render()  # wrappers pass no arguments on

    def reset(self, row: int, seed: int, index: int) -> bool:
        """Begin one of the group's episodes. False if the slot must first be stepped again."""
        group, used = self.group, self._used[row]
        if (used and group.capture == "fresh") or self._varies:
            self.discard(row)
        options = None if group.options is None else copy.deepcopy(fill(group.options, index))
        self.start(row, seed if group.seeded or not used else None, options, index)
        return True

    def start(self, row: int, seed: int | None, options: dict[str, Any] | None, index: int) -> None:
        """Reset the row's environment with exactly this seed and these options."""
        watchdog.beats += 1
        used, self._used[row] = self._used[row], True
        try:
            env = self.env(row, index)
            result = env.reset(seed=seed) if options is None else env.reset(seed=seed, options=options)
            if type(result) is not tuple or len(result) != 2 or not isinstance(result[1], dict):
                raise InputError(f"reset() must return (observation, info). {OLD_API}")
            self.infos[row] = result[1]
            layout = self.observation_layout
            (layout.put if used else layout.put_checked)(self.observations, row, result[0])
            if self.render:
                reset_camera(env)
        except Exception:
            self.discard(row)
            raise

    def resume(self, row: int, generator: Sequence[int], index: int) -> None:
        """Begin an episode that had no seed, from the state that `np_random` had before it."""
        if self._varies:
            self.discard(row)
        self.env(row, index).unwrapped.np_random = restored_generator(generator)
        self.start(row, None, None, index)

    def step(self, rows: Collection[int], actions: Array) -> tuple[list[float], list[End]]:
        """Every row's reward, and the rows whose episode ended. This is the hot loop."""
        envs, observations, infos = self.envs, self.observations, self.infos
        values = self.action_layout.split(actions)
        parts: Any = self.observation_layout.parts if self.observation_layout.nested else None
        if self._steps_to_vet:
            parts, self._steps_to_vet = self._vetted, self._steps_to_vet - 1
        rewards, ends = [0.0] * len(envs), []
        for row in rows:
            watchdog.beats += 1
            try:
                observation, reward, terminated, truncated, infos[row] = envs[row].step(values[row])
                observations[row] = parts(observation) if parts else observation
                rewards[row] = reward if type(reward) is float else _number(reward)
                if terminated or truncated:
                    ends.append(End(row, bool(terminated), bool(truncated)))
            except Exception as error:
                old = isinstance(error, ValueError) and "(expected 5, got 4)" in str(error)
                ends.append(End(row, False, False, InputError(OLD_API) if old else error))
                self.discard(row)
        return checked(rewards, ends)

    def _vetted(self, observation: Any) -> Any:
        self.observation_layout.put_checked(batch := self.observation_layout.blank(1), 0, observation)
        return batch[0]

    def discard(self, row: int) -> None:
        env, self.envs[row], self._used[row] = self.envs[row], None, False
        if env is not None:
            with contextlib.suppress(Exception):  # it may be broken already, and its episodes are over
                release_gl_context(env)
                env.close()

    def close(self) -> None:
        for row in range(len(self.envs)):
            self.discard(row)


def _number(reward: Any) -> float:
    if isinstance(reward, int | float | np.number):
        return float(reward)
    array = np.asarray(reward)
    if array.size != 1 or array.dtype.kind not in "biuf":
        raise InputError(f"step() gave the reward {reward!r}. It must be one number.")
    return float(array.item())


def checked(rewards: list[float], ends: list[End]) -> tuple[list[float], list[End]]:
    """The same, with an error in place of any reward that is NaN or all but infinite."""
    if abs(sum(rewards)) < LARGEST_REWARD:
        return rewards, ends
    bad = {row: reward for row, reward in enumerate(rewards) if not abs(reward) < LARGEST_REWARD}
    errors = [
        End(row, False, False, RunError(f"The reward is {bad[row]}. It must be finite, and below 1e50.")) for row in bad
    ]
    return rewards, [end for end in ends if end.row not in bad] + errors
