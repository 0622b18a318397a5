"""Batched simulators that work on PyTorch tensors, as ManiSkill and Isaac Lab do."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import Env
from gymnasium.vector import AutoresetMode, VectorEnv

from rollcast.data.agents import each_array
from rollcast.data.arrays import as_array
from rollcast.errors import InputError

FINAL_KEYS = ("final_obs", "final_observation")
SPACES = ("single_observation_space", "single_action_space")


def device_of(observations: Any) -> str:
    """Where the first PyTorch tensor in them lies, or nothing if there is none."""
    devices: list[str] = []
    each_array(lambda part: devices.append(str(part.device)) if hasattr(part, "detach") else None, observations)
    return devices[0] if devices else ""


def as_arrays(tree: Any) -> Any:
    """Copies each tensor into an array, since such simulators write each step into the same tensors."""
    return each_array(lambda part: as_array(part).copy() if hasattr(part, "detach") else part, tree)


class FromTensors:
    """Takes and gives NumPy arrays for a vector environment that works on tensors."""

    def __init__(self, env: Any, device: str) -> None:
        import torch

        self._env, self._as_tensor = env, lambda array: torch.as_tensor(array, device=device)

    def reset(self, **keywords: Any) -> Any:
        return as_arrays(self._env.reset(**keywords))

    def step(self, actions: Any) -> Any:
        observations, rewards, *ends, info = as_arrays(self._env.step(each_array(self._as_tensor, actions)))
        return observations, rewards, *map(np.ravel, ends), info

    def render(self, **args: Any) -> Any:
        frames = as_arrays(self._env.render(**args))
        if getattr(frames, "ndim", None) == 3 and frames.shape[-1] in (3, 4):
            raise InputError(
                "render() gives one image for the whole batch. Choose each slot's with --picture obs:PATH."
            )
        return frames


def _attribute(env: Any, name: str) -> Any:
    return getattr(env, name, getattr(getattr(env, "unwrapped", env), name, None))


def steps_a_batch(env: Any) -> bool:
    """Whether this is a vector environment in all but its class."""
    if isinstance(env, VectorEnv) or any(_attribute(env, name) is None for name in ("num_envs", *SPACES)):
        return False
    return bool(getattr(env, "action_space", None) != _attribute(env, "single_action_space"))


class AsVectorEnv(VectorEnv[Any, Any, Any]):
    """Wraps an environment that steps a batch, but is not a VectorEnv, as one."""

    def __init__(self, env: Any) -> None:
        self.env, metadata = env, _attribute(env, "metadata")
        self.metadata = dict(metadata) if metadata and metadata is not Env.metadata else {}
        for name in ("num_envs", *SPACES):
            setattr(self, name, _attribute(env, name))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        return self.env.reset(seed=seed, options=options) if options else self.env.reset(seed=seed)

    def step(self, actions: Any) -> Any:
        return self.env.step(actions)

    def render(self, **args: Any) -> Any:
        return self.env.render(**args)

    def close_extras(self, **keywords: Any) -> None:
        self.env.close()


def autoreset_mode(env: Any, info: Mapping[str, Any]) -> AutoresetMode:
    """`info` is of a step in which an episode ended.

    What it shows counts for more than the metadata, which is often a dict that all environments share.
    """
    is_isaac_lab = isinstance(env, AsVectorEnv) and _attribute(env.env, "is_vector_env")
    if is_isaac_lab or any(key in info for key in FINAL_KEYS):
        return AutoresetMode.SAME_STEP
    if declared := env.metadata.get("autoreset_mode"):
        return AutoresetMode(declared)
    if not isinstance(env, AsVectorEnv):
        return AutoresetMode.NEXT_STEP
    raise InputError(
        "The environment steps a batch, and does not show when it resets a slot. If it does so within step(), set "
        'metadata["autoreset_mode"] = gymnasium.vector.AutoresetMode.SAME_STEP. If it never does, as ManiSkill\'s do '
        "not, return it in its library's vector wrapper."
    )
