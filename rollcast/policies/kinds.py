"""Tells a batched policy from a function of one observation."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from rollcast.policies.function import FunctionPolicy, problem_calling
from rollcast.policies.interface import CopiedForEpisodes
from rollcast.private.libraries import lacks_forward
from rollcast.standalone.signatures import parameters

METHODS = ("get_action", "select_action", "predict")  # other libraries' names for `act`
CONTEXT_NAMES = ("context", "ctx", "c", "")


def is_batched(policy: object) -> bool:
    """Whether an object, or a class's instances, have an `act` for two arguments: the observations and the context.

    An optional second parameter with another name, as in `act(state, explore=False)`, is a setting.
    """
    act: Any = getattr(policy, "act", None)
    if inspect.isclass(policy) and inspect.isfunction(inspect.getattr_static(policy, "act", None)):
        act = functools.partial(act, None)
    if not callable(act) or problem_calling(act, None, None):
        return False
    second = _other_second_parameter(act)
    return second is None or second.default is second.empty


def _other_second_parameter(act: object) -> inspect.Parameter | None:
    """Unless its name or annotation says that it is the context."""
    second = [*parameters(act).values(), None, None][1]
    if second is None or "Context" in str(second.annotation):
        return None
    has_setting = second.default is not second.empty and second.default is not None
    return None if second.name.strip("_") in CONTEXT_NAMES and not has_setting else second


def begins_with_settings(kind: type) -> bool:
    """Whether one of a constructor's first two parameters has a default that no space could stand in for."""
    first_two = list(inspect.signature(kind).parameters.values())[:2]
    return any(isinstance(each.default, int | float | str) for each in first_two)


def expects_spaces(kind: type) -> bool:
    """False for a class of one observation whose first parameter is a setting with a default, such as a gain."""
    first = next(iter(inspect.signature(kind).parameters.values()), None)
    return is_batched(kind) or first is None or first.default is first.empty or "space" in first.name


def has_action_method(policy: object) -> bool:
    """Whether an object, or a class's instances, can be asked for an action."""
    is_callable = any(
        "__call__" in vars(kind) for kind in (policy if inspect.isclass(policy) else type(policy)).__mro__
    )
    return any(hasattr(policy, name) for name in ("act", *METHODS)) or (is_callable and not lacks_forward(policy))


def is_called_directly(policy: object) -> bool:
    """Whether calling the object itself gives an action. A Stable-Baselines3 policy gives one from `predict`."""
    is_sb3_policy = any(kind.__module__.startswith("stable_baselines3.") for kind in type(policy).__mro__)
    is_sb3_policy = is_sb3_policy and hasattr(policy, "predict")
    return callable(policy) and not (hasattr(policy, "act") or is_sb3_policy or lacks_forward(policy))


def action_method(policy: Any) -> Callable[..., Any]:
    """What to call with one observation, for a policy that is not batched."""
    if is_called_directly(policy):
        return policy  # type: ignore[no-any-return]
    return next(getattr(policy, name) for name in ("act", *METHODS) if hasattr(policy, name))  # type: ignore[no-any-return]


def users_part(policy: object) -> Any:
    """The user's own object in a policy that was built, or None if it is all Rollcast's."""
    return getattr(policy, "users_code", None) if type(policy).__module__.startswith("rollcast.") else policy


def _parts(policy: object) -> list[Any]:
    """The policy itself, or its agents' policies."""
    return getattr(policy, "policies", [policy]) if users_part(policy) is not policy else [policy]


def function_parts(policy: object) -> list[FunctionPolicy]:
    """Those of a policy's parts that are called with one observation at a time."""
    return [part for part in _parts(policy) if isinstance(part, FunctionPolicy)]


def copied_parts(policy: object) -> list[CopiedForEpisodes]:
    return [part for part in _parts(policy) if isinstance(part, CopiedForEpisodes)]


def is_function(policy: object) -> bool:
    """Whether the user's code in a policy that was built is called with one observation at a time."""
    return all(isinstance(part, FunctionPolicy) for part in _parts(policy) if users_part(part) is not None)


def is_users_batched_code(policy: object) -> bool:
    return users_part(policy) is not None and not is_function(policy)


def batched_call_advice(policy: object) -> str:
    """For an `act` that looks as if it was written for one observation, because of its second parameter."""
    if users_part(policy) is not policy:
        return ""
    if (second := _other_second_parameter(policy.act)) is None:
        return ""
    then = "It then gets the latest `info`." if second.name == "info" else f"Set `{second.name}` with --policy-arg."
    return (
        f"{type(policy).__name__}.act takes two arguments, so it was called as act(observations, context), with a "
        f"whole batch, and `{second.name}` got the context. If it takes one observation, build the object and give the "
        f"method itself as the policy: agent.act, or --policy file.py:agent.act. {then}"
    )
