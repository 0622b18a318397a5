"""The vector environment as Stable-Baselines3 wants it."""

import time
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import VecEnv
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvObs, VecEnvStepReturn

from rollcast.data.records import Array
from rollcast.private.libraries import take_reset_arguments
from rollcast.standalone.any_api import RAW_RETURN
from rollcast.vector.slots import HostedSlots, call_method, set_attribute


class Sb3VecEnv(VecEnv):
    """It does a Monitor's job too: a finished episode's info has `episode`, with its raw score."""

    def __init__(self, envs: Any, slots: HostedSlots) -> None:
        """`envs` is the Gymnasium vector environment on the same slots."""
        self.hosted, self._slots = envs, slots
        super().__init__(envs.num_envs, envs.single_observation_space, envs.single_action_space)
        self.metadata = envs.metadata | self.metadata
        self._returns = np.zeros(self.num_envs)
        self._lengths = np.zeros(self.num_envs, int)
        self._began = time.time()

    def reset(self) -> VecEnvObs:
        seeds, options = take_reset_arguments(self)
        seeds = self._slots.seeds(None if seeds[0] is None else seeds)
        result = self._slots.reset({slot: (seed, options[slot] or None) for slot, seed in enumerate(seeds)})
        self.reset_infos, self._returns[:], self._lengths[:] = result.infos(), 0, 0
        return self._slots.tree(result.observations)  # type: ignore[no-any-return]

    def step_async(self, actions: Array) -> None:
        self.hosted.step_async(actions)

    def step_wait(self) -> VecEnvStepReturn:
        result = self._slots.wait_step()
        (observations, rewards, terminated, truncated, _, finals), infos = result, result.infos()
        self._returns += rewards
        self._lengths += 1
        for row, (final, info) in finals.items():
            self.reset_infos[row], infos[row] = infos[row], info | {"terminal_observation": final}
            if (score := info.get(RAW_RETURN, self._returns[row])) is None:  # only a life has ended
                continue
            seconds = round(time.time() - self._began, 6)
            infos[row].setdefault("episode", {"r": round(float(score), 6), "l": int(self._lengths[row]), "t": seconds})
            self._returns[row] = self._lengths[row] = 0
        for info, cut_short in zip(infos, (truncated & ~terminated).tolist(), strict=True):
            info.pop(RAW_RETURN, None)
            info["TimeLimit.truncated"] = cut_short
        return self._slots.tree(observations), rewards.astype(np.float32), terminated | truncated, infos

    def get_images(self) -> Sequence[Array | None]:
        return self.hosted.render() or [None] * self.num_envs

    def render(self, mode: str | None = None) -> Array | None:
        """A window comes from pygame, since the OpenCV that Rollcast installs has none."""
        image = self.hosted.render(mode="window" if mode == "human" else "tiled")
        return None if mode == "human" else image

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        return self.env_method("get_wrapper_attr", attr_name, indices=indices)

    def has_attr(self, attr_name: str) -> bool:
        return all(self.env_method("has_wrapper_attr", attr_name))

    def set_attr(self, attr_name: str, value: object, indices: VecEnvIndices = None) -> None:
        self._slots.apply(set_attribute, (attr_name, value), indices)

    def env_method(
        self, method_name: str, *args: object, indices: VecEnvIndices = None, **keywords: object
    ) -> list[Any]:
        return self._slots.apply(call_method, (method_name, args, keywords), indices)

    def env_is_wrapped(
        self, wrapper_class: type[gym.Wrapper[Any, Any, Any, Any]], indices: VecEnvIndices = None
    ) -> list[bool]:
        if wrapper_class is Monitor:
            return [True] * len(self._slots.slots_at(indices))
        return self._slots.apply(is_wrapped, wrapper_class, indices)

    def close(self) -> None:
        self.hosted.close()
