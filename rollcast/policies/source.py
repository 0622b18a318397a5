"""A policy in a form that travels, and becomes an object with `act` on each actor."""

import functools
import inspect
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, cast

from gymnasium import Space

from rollcast import usercode
from rollcast.core.errors import InputError, explain
from rollcast.policies.builtin import FunctionPolicy
from rollcast.policies.interface import Policy
from rollcast.policies.remote.protocol import KEY_VARIABLE
from rollcast.usercode import Portable


@dataclass(frozen=True)
class PolicySource:
    name: str  # as stored in the run folder
    checksum: str
    code: str | Portable  # gives a class, an object with `act`, or a function
    args: Portable
    details: dict[str, Any] = field(default_factory=dict)  # worth recording, such as whether it is deterministic
    # How the environment was set up when the policy was trained:
    wrappers: tuple[tuple[str, dict[str, Any]], ...] = ()
    env_args: dict[str, Any] = field(default_factory=dict)

    def function(self) -> Callable[[Any], Any] | None:
        """The policy as a function of one observation, if that is what it is."""
        code = usercode.resolve(self.code)
        if hasattr(code, "act"):
            return None
        self._check_call(code, "function(observation, **policy_args)", None)
        return functools.partial(code, **usercode.located(self.args.value))

    def takes_weights(self) -> bool:
        code = usercode.resolve(self.code)
        return hasattr(code, "set_weights") or hasattr(code, "load_state_dict")

    def build(self, observation_space: Space[Any], action_space: Space[Any]) -> Policy:
        code: Any = usercode.resolve(self.code)
        args = usercode.located(self.args.value)
        policy: Policy
        if function := self.function():
            return FunctionPolicy(function, observation_space, action_space)
        if not isinstance(code, type):
            if args:
                raise InputError("policy_args cannot change a policy that is already built. Pass its class.")
            policy = cast(Policy, code)
        else:
            self._check_call(code, "Class(observation_space, action_space, **policy_args)", None, None)
            try:
                policy = cast(Policy, code(observation_space, action_space, **args))
            except InputError:
                raise
            except Exception as error:
                raise InputError(f"The policy {self.name} could not be built:\n{explain(error)}") from None
        return policy

    def _check_call(self, code: Any, form: str, *positional: None) -> None:
        try:
            inspect.signature(code).bind(*positional, **self.args.value)
        except TypeError as error:
            raise InputError(f"The policy {self.name} cannot be called as {form}: {error}.") from None
        except ValueError:
            pass  # a built-in that shows no signature


def remote_source(url: str, args: Mapping[str, Any]) -> PolicySource:
    sent = {"url": url, "api_key": os.environ.get(KEY_VARIABLE), **args}
    return PolicySource(url, "", "rollcast.policies.remote.client:RemotePolicy", Portable(sent))
