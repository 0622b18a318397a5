"""Environments that are not Gymnasium's: adapters for the old API and for Dreamer's, and messages for all else."""

import inspect
from collections.abc import Mapping
from types import ModuleType
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from rollcast.data.success import SUCCESS_KEYS
from rollcast.data.transitions import build_space
from rollcast.envs.raw_score import Step
from rollcast.errors import InputError, suggest
from rollcast.standalone.any_api import AnyApiEnv
from rollcast.standalone.signatures import accepts
from rollcast.standalone.wire import describe_space, space_holding

MOST_LISTED = 5
SPACES = ("observation_space", "action_space")


def check_is_single_env(env: object, name: str) -> None:
    """Raises InputError unless this is one environment with one agent, of today's API or the old one."""
    kind = type(env).__name__
    if hasattr(type(env), "step_async"):
        raise InputError(
            f"{name} is a {kind}, which steps several environments. Rollcast builds its own copies, so give it the "
            'id, or a function that returns one environment, such as lambda: gymnasium.make("CartPole-v1").'
        )
    if not isinstance(env, gym.Env) and hasattr(env, "possible_agents"):
        raise InputError(
            f"{name} has several agents, so it cannot be given as a Gymnasium id. "
            "Name its class or factory: file.py:name."
        )
    if not (hasattr(env, "step") and hasattr(env, "reset")):
        raise InputError(f"{name} gave a {kind}, which has no reset() and step(). Return an environment.")
    for space in ("observation_space", "action_space"):
        if getattr(env, space, None) is None:
            raise InputError(f"{name} has no {space}. Set it to a gymnasium.Space in the constructor, or in a wrapper.")


def not_registered(module: ModuleType, where: str, name: str) -> InputError:
    """For `package:Id`, where the package neither registers nor defines that name."""
    package = module.__name__.partition(".")[0]
    ids = [spec.id for spec in gym.registry.values() if _package_of(spec.entry_point) == package]
    classes = [key for key, value in vars(module).items() if _is_env_class(value, package)]
    longer = [each for each in gym.registry if each.endswith(f"/{name}")]
    hint = suggest(longer[0] if longer else name, longer or [*ids, *classes])
    if ids:
        listed = ", ".join(ids[:MOST_LISTED]) + (", and more" if len(ids) > MOST_LISTED else "")
        return InputError(f"{where} registers no environment {name!r}.{hint or f' It registers {listed}.'}")
    hint = hint or suggest(name, [key for key in vars(module) if not key.startswith("_")])
    example = f"{where}:{classes[0]}" if classes else "file.py:name"
    return InputError(
        f"{where} defines no {name!r}, and importing it registers no environment with Gymnasium.{hint} "
        f"Name an environment's class, or a function that builds one, as in {example}."
    )


def _package_of(entry_point: object) -> str:
    module = entry_point if isinstance(entry_point, str) else getattr(entry_point, "__module__", "")
    return module.replace(":", ".").partition(".")[0]


def _is_env_class(value: object, package: str) -> bool:
    return (
        inspect.isclass(value) and hasattr(value, "step") and hasattr(value, "reset") and _package_of(value) == package
    )


def needs_adapter(env: object) -> bool:
    """Whether its class, its spaces or the signature of `reset` show it. What its methods return is for the probe."""
    layer = _own_layers(env)[-1]
    modern = isinstance(layer, gym.Env) and accepts(layer.reset, "seed") and accepts(layer.reset, "options")
    return not (modern and all(isinstance(getattr(layer, name, None), gym.Space) for name in SPACES))


def adapt(env: object) -> Any:
    """Puts the adapter beneath the wrappers that Gymnasium defines, since those expect today's API."""
    *wrappers, layer = _own_layers(env)
    if isinstance(layer, FromOldApi):
        return env
    if not wrappers:
        return FromOldApi(layer)
    wrappers[-1].env = FromOldApi(layer)
    return env


def _own_layers(env: object) -> list[Any]:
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

    def __init__(self, env: object) -> None:
        super().__init__(env)
        self.observation_space, self.action_space = (converted_space(getattr(env, name)) for name in SPACES)
        if isinstance(env, gym.Env):
            self.render_mode, self.spec = env.render_mode, env.spec

    def _holds_gym_env(self) -> bool:
        return isinstance(self.env, gym.Env)

    def set_wrapper_attr(self, name: str, value: object, *, force: bool = True) -> bool:
        if isinstance(self.env, gym.Env):
            return self.env.set_wrapper_attr(name, value, force=force)
        if force or hasattr(self.env, name):
            setattr(self.env, name, value)
        return hasattr(self.env, name)


def converted_space(space: object) -> spaces.Space[Any]:
    """Gymnasium's space for one of Gym's, or for a stand-in that has the same attributes."""
    if isinstance(space, spaces.Space):
        return space
    return build_space(describe_space(space))


def is_dreamer_env(env: object) -> bool:
    return isinstance(getattr(env, "act_space", None), Mapping) and hasattr(env, "step")


def resolved(observation: object) -> Any:
    """Dreamer's environments may answer with a function that gives the observation."""
    return observation() if callable(observation) else observation


class FromDreamer(gym.Env[Any, Any]):
    """Adapts a Dreamer environment, which takes no seed. Observations keep all their keys."""

    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012

    def __init__(self, env: Any) -> None:
        self.source, self.render_mode = env, "rgb_array"
        self._latest, self._unused = resolved(env.reset()), True  # it shows the spaces, and begins the first episode
        self.observation_space = spaces.Dict({key: _holding(key, value) for key, value in self._latest.items()})
        self.action_space = spaces.Dict({key: converted_space(space) for key, space in env.act_space.items()})

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if not self._unused:
            self._latest = resolved(self.source.reset())
        self._unused = False
        return self._latest, {}

    def step(self, action: Any) -> Step:
        seen = self._latest = resolved(self.source.step({key: np.asarray(value) for key, value in action.items()}))
        terminated = bool(seen["is_last"] and seen.get("is_terminal", True))
        info = {key: seen[key] for key in SUCCESS_KEYS if key in seen}
        return seen, seen.get("reward", 0.0), terminated, bool(seen["is_last"]) and not terminated, info

    def render(self) -> Any:
        return self.source.render() if hasattr(self.source, "render") else self._latest.get("image")

    def close(self) -> None:
        if hasattr(self.source, "close"):
            self.source.close()


def _holding(key: str, value: object) -> spaces.Space[Any]:
    is_reward = key == "reward"  # it may begin as 0, and go on as 0.5
    return converted_space(space_holding(np.asarray(value, np.float64) if is_reward else value))
