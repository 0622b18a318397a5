"""Says what something is, when it is no environment that Rollcast can run, and what to give instead."""

import inspect
from types import ModuleType
from typing import Any

import gymnasium as gym

from rollcast.core.errors import InputError, suggest

MOST_LISTED = 5


def check_is_single_env(env: Any, name: str) -> None:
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


def _package_of(entry_point: Any) -> str:
    module = entry_point if isinstance(entry_point, str) else getattr(entry_point, "__module__", "")
    return module.replace(":", ".").partition(".")[0]


def _is_env_class(value: Any, package: str) -> bool:
    return (
        inspect.isclass(value) and hasattr(value, "step") and hasattr(value, "reset") and _package_of(value) == package
    )
