"""Batched simulators that work on PyTorch tensors, as ManiSkill and Isaac Lab do."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from gymnasium import Env
from gymnasium.vector import AutoresetMode, VectorEnv

from rollcast.data.agents import each_array
from rollcast.data.arrays import as_array
from rollcast.errors import InputError
from rollcast.standalone.building import turn_rendering_on

FINAL_KEYS = ("final_obs", "final_observation", "terminal_observation")
SPACES = ("single_observation_space", "single_action_space")


def device_of(observations: object) -> str:
    """Where the first PyTorch tensor in them lies, or nothing if there is none."""
    devices: list[str] = []
    each_array(lambda part: devices.append(str(part.device)) if hasattr(part, "detach") else None, observations)
    return devices[0] if devices else ""


def as_arrays(tree: object) -> Any:
    """Copies each tensor into an array, since such simulators write each step into the same tensors."""
    return each_array(lambda part: as_array(part).copy() if hasattr(part, "detach") else part, tree)


class FromTensors:
    """Takes and gives NumPy arrays for a vector environment that works on tensors."""

    def __init__(self, env: Any, device: str) -> None:
        import torch

        self._env = env
        self._as_tensor = lambda array: torch.as_tensor(array, device=device)

    def reset(self, **keywords: object) -> Any:
        return as_arrays(self._env.reset(**keywords))

    def step(self, actions: object) -> Any:
        observations, rewards, *ends, info = as_arrays(self._env.step(each_array(self._as_tensor, actions)))
        return observations, rewards, *map(np.ravel, ends), info

    def render(self, **args: object) -> Any:
        frames = as_arrays(self._env.render(**args))
        if getattr(frames, "ndim", None) == 3 and frames.shape[-1] in (3, 4):
            raise InputError(
                "render() gives one image for the whole batch. Choose each slot's with --picture obs:PATH."
            )
        return frames


def _attribute(env: object, name: str) -> Any:
    return getattr(env, name, getattr(getattr(env, "unwrapped", env), name, None))


def steps_a_batch(env: object) -> bool:
    """Whether this is a vector environment in all but its class."""
    if isinstance(env, VectorEnv) or any(_attribute(env, name) is None for name in ("num_envs", *SPACES)):
        return False
    return bool(getattr(env, "action_space", None) != _attribute(env, "single_action_space"))


class AsVectorEnv(VectorEnv[Any, Any, Any]):
    """Wraps an environment that steps a batch, but is not a VectorEnv, as one."""

    def __init__(self, env: Any, close: Callable[[], None] | None = None) -> None:
        """`close` stands in for the environment's own."""
        self._close = close
        self.env, metadata = env, _attribute(env, "metadata")
        self.metadata = dict(metadata) if metadata and metadata is not Env.metadata else {}
        for name in ("num_envs", *SPACES):
            setattr(self, name, _attribute(env, name))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        return self.env.reset(seed=seed, options=options) if options else self.env.reset(seed=seed)

    def step(self, actions: object) -> Any:
        return self.env.step(actions)

    def render(self, **args: object) -> Any:
        return self.env.render(**args)

    def close_extras(self, **keywords: object) -> None:
        (self._close or self.env.close)()


def is_isaac_lab(env: object) -> bool:
    """For one that is no VectorEnv."""
    return bool(_attribute(env, "is_vector_env"))


class LastingSimulator:
    """Isaac Lab hangs at a second build in one process, so an actor's probe and its play share the first."""

    def __init__(self) -> None:
        self._actors, self._is_in_use = 0, False
        self._env: Any = None
        self._key: object = None

    @contextlib.contextmanager
    def kept(self) -> Iterator[None]:
        """For as long as an actor lives."""
        self._actors += 1
        try:
            yield
        finally:
            self._actors -= 1
            self._close_if_idle()

    def _close_if_idle(self) -> None:
        if self._env is not None and not self._is_in_use:
            env, self._env = self._env, None
            with contextlib.suppress(Exception):  # its episodes are over
                env.close()

    def take(self, key: object, num_envs: int, render: bool) -> AsVectorEnv | None:
        """The kept environment, if it is free and was built alike."""
        if self._env is None or self._is_in_use:
            return None
        if (key, num_envs) != (self._key, _attribute(self._env, "num_envs")):
            self._close_if_idle()
            return None
        if render:
            turn_rendering_on(self._env)
        return self._lent()

    def wrap(self, env: object, key: object) -> AsVectorEnv:
        if not (self._actors and self._env is None and is_isaac_lab(env)):
            return AsVectorEnv(env)
        self._env, self._key = env, key
        return self._lent()

    def _lent(self) -> AsVectorEnv:
        self._is_in_use = True
        return AsVectorEnv(self._env, lambda: setattr(self, "_is_in_use", False))


lasting_simulator = LastingSimulator()


def autoreset_mode(env: Any, info: Mapping[str, Any]) -> AutoresetMode:
    """`info` is of a step in which an episode ended.

    What it shows counts for more than the metadata, which is often a dict that all environments share.
    """
    if (isinstance(env, AsVectorEnv) and is_isaac_lab(env.env)) or any(key in info for key in FINAL_KEYS):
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
