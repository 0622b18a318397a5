"""Tells a batched policy from a function of one observation."""

import inspect
from collections.abc import Callable
from typing import Any

from rollcast.policies.function import FunctionPolicy
from rollcast.policies.signatures import problem_calling

METHODS = ("get_action", "select_action", "predict")  # other libraries' names for `act`


def is_batched(policy: Any) -> bool:
    """Whether it has an `act` that accepts two positional arguments: the observations and the context."""
    return callable(act := getattr(policy, "act", None)) and not problem_calling(act, None, None)


def lacks_forward(module: Any) -> bool:
    """Whether this is a PyTorch module that cannot be called."""
    return getattr(getattr(module, "forward", None), "__name__", "") == "_forward_unimplemented"


def has_action_method(policy: Any) -> bool:
    """Whether an object, or a class's instances, can be asked for an action."""
    is_callable = any(
        "__call__" in vars(kind) for kind in (policy if inspect.isclass(policy) else type(policy)).__mro__
    )
    return any(hasattr(policy, name) for name in ("act", *METHODS)) or (is_callable and not lacks_forward(policy))


def action_method(policy: Any) -> Callable[..., Any]:
    """What to call with one observation, for a policy that is not batched."""
    if not hasattr(policy, "act") and callable(policy) and not lacks_forward(policy):
        return policy  # type: ignore[no-any-return]
    return next(getattr(policy, name) for name in ("act", *METHODS) if hasattr(policy, name))  # type: ignore[no-any-return]


def users_part(policy: Any) -> Any:
    """The user's own object in a policy that was built, or None if it is all Rollcast's."""
    return getattr(policy, "users_code", None) if type(policy).__module__.startswith("rollcast.") else policy


def is_users_batched_code(policy: Any) -> bool:
    return users_part(policy) is not None and not isinstance(policy, FunctionPolicy)


def batched_call_advice(policy: Any) -> str:
    """For after a failure, if this `act` looks as if it was written for one observation."""
    if users_part(policy) is not policy:
        return ""
    names = list(inspect.signature(policy.act).parameters)
    if len(names) < 2 or names[1].strip("_") in ("context", "ctx", "c", ""):
        return ""
    return (
        f"{type(policy).__name__}.act takes two arguments, so it was called as act(observations, context), with a "
        f"whole batch, and `{names[1]}` got the context. If it takes one observation, give the method itself as the "
        f"policy: agent.act, or --policy file.py:agent.act. Set `{names[1]}` with --policy-arg."
    )
