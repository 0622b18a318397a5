"""Runs environments that were written for the old Gym API, or for only a part of Gymnasium's."""

from typing import Any

import gymnasium as gym
from gymnasium import spaces

from rollcast.core.errors import InputError
from rollcast.core.spaces import build_space
from rollcast.standalone.any_api import AnyApiEnv
from rollcast.standalone.errors import UsageError
from rollcast.standalone.signatures import accepts
from rollcast.standalone.spaces import describe_space

SPACES = ("observation_space", "action_space")


def needs_adapter(env: Any) -> bool:
    """Whether its class, its spaces or the signature of `reset` show it. What its methods return is for the probe."""
    layer = _own_layers(env)[-1]
    modern = isinstance(layer, gym.Env) and accepts(layer.reset, "seed") and accepts(layer.reset, "options")
    return not (modern and all(isinstance(getattr(layer, name, None), gym.Space) for name in SPACES))


def adapt(env: Any) -> Any:
    """Puts the adapter beneath the wrappers that Gymnasium defines, since those expect today's API."""
    *wrappers, layer = _own_layers(env)
    if isinstance(layer, FromOldApi):
        return env
    if not wrappers:
        return FromOldApi(layer)
    wrappers[-1].env = FromOldApi(layer)
    return env


def _own_layers(env: Any) -> list[Any]:
    """From the outside down to the first layer whose `reset` or `step` is not Gymnasium's own code."""
    layers = [env]
    while isinstance(layers[-1], gym.Wrapper):
        methods = type(layers[-1]).reset, type(layers[-1]).step
        if not all(method.__module__.startswith("gymnasium.") for method in methods):
            break
        layers.append(layers[-1].env)
    return layers


class FromOldApi(AnyApiEnv, gym.Env[Any, Any]):
    """The adapter as a gymnasium.Env, with Gymnasium's spaces."""

    input_error = InputError

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self.observation_space, self.action_space = (converted_space(getattr(env, name)) for name in SPACES)
        if isinstance(env, gym.Env):
            self.render_mode, self.spec = env.render_mode, env.spec

    def _holds_gym_env(self) -> bool:
        return isinstance(self.env, gym.Env)

    def set_wrapper_attr(self, name: str, value: Any, *, force: bool = True) -> bool:
        if isinstance(self.env, gym.Env):
            return self.env.set_wrapper_attr(name, value, force=force)
        if force or hasattr(self.env, name):
            setattr(self.env, name, value)
        return hasattr(self.env, name)


def converted_space(space: Any) -> spaces.Space[Any]:
    """Gymnasium's space for one of Gym's, or for a stand-in that has the same attributes."""
    if isinstance(space, spaces.Space):
        return space
    try:
        return build_space(describe_space(space))
    except UsageError as error:
        raise InputError(str(error)) from None
