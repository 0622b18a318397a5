"""A batch with one Gymnasium environment in each slot."""

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from rollcast.actors.batches.gymnasium_base import GymnasiumBatch
from rollcast.actors.batches.interface import EpisodeEnd
from rollcast.actors.group_spec import GroupSpec
from rollcast.actors.watchdog import watchdog
from rollcast.core.arrays import as_array
from rollcast.core.errors import InputError
from rollcast.core.jobs import UNLIMITED
from rollcast.core.records import Array
from rollcast.core.seeding import restored_generator
from rollcast.core.templates import uses_index
from rollcast.envs.joint_env import JointEnv
from rollcast.envs.reseeding import Reseeder, own_generators
from rollcast.private.gymnasium import beneath_step_checks, time_limit_of
from rollcast.standalone.generators import derived_seed, set_seed
from rollcast.standalone.objects import is_users_code
from rollcast.standalone.rendering import render_frame, reset_camera

NUMBERS = (float, int, np.number)
_shared_end = functools.cache(EpisodeEnd)  # making a new one takes several times as long


class SingleEnvBatch(GymnasiumBatch):
    """Steps its environments one after another, and seeds each in the ways that the group's traits call for."""

    def __init__(self, spec: GroupSpec, render: bool = False) -> None:
        super().__init__(spec, render)
        group = self.group
        self.built_by_index = (
            uses_index(group.env_args) or group.variation.varies_arguments or bool(self.source.by_slot)
        )
        self._outdated: set[int] = set()  # the slots whose environment is replaced at their next reset
        self._reseeders: dict[int, Reseeder] = {}
        self._last_frames: dict[int, Any] = {}
        # By slot: the layer whose `step` is called, and the steps until its episode is truncated here.
        self._stepped_layers: list[Any] = [None] * group.width
        self._step_limits, self._steps_left = [UNLIMITED] * group.width, [UNLIMITED] * group.width
        self._steps_to_check = 2  # the first steps show whether observations fit; checking all would be slow

    @classmethod
    def accepts(cls, spec: GroupSpec) -> bool:
        return True

    def build(self, slot: int) -> None:
        if not (self.built_by_index or self.group.traits.fresh):  # `reset` builds those
            self.env(slot)

    def is_built(self, slot: int) -> bool:
        return self.envs[slot] is not None

    def is_user_defined(self) -> bool:
        """Whether the environment's class is the user's own, and no package's."""
        env = self.env(0).unwrapped
        return is_users_code(type(getattr(env.env, "unwrapped", env.env) if isinstance(env, JointEnv) else env))

    def step_limit(self) -> int | None:
        env = self.env(0)
        return time_limit_of(env) or (env.step_limit if isinstance(env, JointEnv) else None)

    def reset(self, slot: int, seed: int, index: int) -> bool:
        group = self.group
        if self.built_by_index or group.traits.fresh or slot in self._outdated:
            self.discard(slot)
            self.envs[slot] = self._build(index, seed if group.traits.fresh else group.build_seed)
        is_seeded = group.seeded or not self._has_been_reset[slot]
        self.reset_with(slot, seed if is_seeded else None, self.options_for(index), index)
        return True

    def reset_with(self, slot: int, seed: int | None, options: dict[str, Any] | None, index: int) -> None:
        """Resets the slot's environment with exactly this seed and these options."""
        watchdog.beats += 1
        self.reward_sums.pop(slot, None)
        is_first_reset, self._has_been_reset[slot] = not self._has_been_reset[slot], True
        try:
            env, traits = self.env(slot, index) if is_first_reset else self.envs[slot], self.group.traits
            if self.global_generators.envs_reach_isolated:
                self._start_stream(slot, seed)
            if seed is not None and (traits.calls_seed or traits.reseeded_generators):
                self._reseeders.setdefault(slot, Reseeder(env, self.global_generators)).seed(traits, seed)
            layer = env if is_first_reset else self._stepped_layers[slot]
            if layer is env and options is None:
                result = env.reset(seed=seed)
            else:  # as the wrappers above it would call it
                result = layer.reset(seed=seed, options=options)
            if is_first_reset:
                self._choose_stepped_layer(slot, env)
            self._steps_left[slot] = self._step_limits[slot]
            if type(result) is not tuple or len(result) != 2 or not isinstance(result[1], dict):
                raise InputError(
                    f"reset() gave a {type(result).__name__}. It must return (observation, info), where info is a dict."
                )
            self.infos[slot] = result[1]
            layout = self.observation_layout
            (layout.put_checked if is_first_reset else layout.put)(self.observations, slot, result[0])
            if self.renders:
                self._own_generators.pop(slot, None)  # a reset may replace them
                reset_camera(env)
        except Exception:
            self.discard(slot)
            raise

    def _choose_stepped_layer(self, slot: int, env: Any) -> None:
        """TimeLimit and OrderEnforcing cost 5% of a cheap step, so `step` does their job where nobody looks at them."""
        layer, limit = (env, None) if self.renders else beneath_step_checks(env)
        self._stepped_layers[slot], self._step_limits[slot] = layer, UNLIMITED if limit is None else limit

    def reset_from_generator(self, slot: int, state: Sequence[int], index: int) -> None:
        """Begins an episode that had no seed, from the state that `np_random` had before it."""
        if self.built_by_index:
            self.discard(slot)
        self.env(slot, index).unwrapped.np_random = restored_generator(state)
        self.reset_with(slot, None, None, index)

    def reseed(self, slot: int, seed: int) -> None:
        env = self.env(slot)
        for path, generator in own_generators(env, self.global_generators, with_unused=False).items():
            set_seed(generator, derived_seed(seed, path))
        self._start_stream(slot, seed)
        self._outdated.add(slot)  # `reset` need not seed all of those again

    def step(self, slots: Collection[int], actions: Array) -> tuple[list[float], list[EpisodeEnd]]:
        # This is the hot loop, so it works on local variables.
        envs, steps_left, observations, infos = self._stepped_layers, self._steps_left, self.observations, self.infos
        values = self.action_layout.split(actions)
        convert: Any = self.observation_layout.parts if self.observation_layout.nested else None
        if self._steps_to_check:
            convert, self._steps_to_check = self._checked, self._steps_to_check - 1
        rewards, ends = [0.0] * len(envs), []
        generators, has_streams = self.global_generators, self.global_generators.any_isolated_for_envs
        if generators.envs_reach_isolated and not has_streams:
            generators.switch("env", 0)  # away from the policy's stream
        for slot in slots:
            watchdog.beats += 1
            if has_streams:
                generators.switch("env", slot)
            try:
                observation, reward, terminated, truncated, infos[slot] = envs[slot].step(values[slot])
                observations[slot] = convert(observation) if convert else observation
                rewards[slot] = reward if type(reward) is float else self._as_number(slot, reward)
                steps_left[slot] = left = steps_left[slot] - 1
                if terminated or truncated or left <= 0:
                    ends.append(_shared_end(slot, bool(terminated), bool(truncated) or left <= 0))
            except Exception as error:
                ends.append(EpisodeEnd(slot, False, False, error))
                self.discard(slot)
        return rewards, ends

    def _as_number(self, slot: int, reward: Any) -> float:
        if isinstance(reward, NUMBERS):
            return float(reward)
        array = as_array(reward)
        if not array.size or array.dtype.kind not in "biuf":
            raise InputError(f"step() gave the reward {reward!r}. It must be a number, or a vector of numbers.")
        return self.add_reward_vector(slot, array) if array.size > 1 else float(array.item())

    def _checked(self, observation: Any) -> Any:
        self.observation_layout.put_checked(batch := self.observation_layout.blank(1), 0, observation)
        return batch[0]

    def start_rendering(self) -> None:
        if not self.renders:  # an environment takes its render mode when it is built
            self.renders, self._outdated = True, set(filter(self.is_built, range(len(self.envs))))

    def render(self, slot: int, final: bool, args: Mapping[str, Any]) -> Any:
        env = self.env(slot)
        drawn = render_frame(env, args)
        if isinstance(drawn, list) and str(env.render_mode).endswith("_list"):  # all frames since the last call
            drawn = self._last_frames[slot] = drawn[-1] if drawn else self._last_frames.get(slot)
        return drawn

    def release(self, slot: int) -> Any:
        self._outdated.discard(slot)
        self._stepped_layers[slot] = None
        self._reseeders.pop(slot, None)
        self._last_frames.pop(slot, None)
        return super().release(slot)
