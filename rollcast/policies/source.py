"""From whatever the user names as the policy to an object with `act`, on each actor."""

import functools
import inspect
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gymnasium import Space

from rollcast import usercode
from rollcast.core.errors import InputError, explain
from rollcast.policies.builtin import FunctionPolicy, RandomPolicy
from rollcast.policies.interface import Policy
from rollcast.usercode import Portable


@dataclass(frozen=True)
class PolicySource:
    name: str  # as stored in the run folder
    checksum: str
    code: str | Portable  # gives a class, an object with `act`, or a function
    args: Portable

    @classmethod
    def find(cls, policy: Any, args: Mapping[str, Any]) -> "PolicySource":
        sent = Portable(dict(args))
        if isinstance(policy, os.PathLike):
            policy = os.fspath(policy)
        if policy is None or (isinstance(policy, str) and policy == "random"):
            return cls("random", "", Portable(RandomPolicy), sent)
        if not isinstance(policy, str):
            return cls(usercode.name_of(policy), usercode.checksum(policy), Portable(_checked(policy, policy)), sent)
        if not usercode.is_reference(policy):
            raise InputError(
                f"{policy!r} is not a policy that Rollcast can load. Give random, file.py:name or module:name."
            )
        reference = usercode.absolute(policy)
        _checked(usercode.load(reference), policy)
        file = usercode.load_module(reference.rpartition(":")[0]).__file__
        return cls(reference, usercode.checksum(Path(file)) if file else "", reference, sent)

    def build(self, observation_space: Space[Any], action_space: Space[Any]) -> Policy:
        code, args = usercode.resolve(self.code), usercode.located(self.args.value)
        policy: Policy
        if isinstance(code, type):
            self._check_call(code, "Class(observation_space, action_space, **policy_args)", None, None)
            try:
                policy = code(observation_space, action_space, **args)
            except Exception as error:
                raise InputError(f"The policy {self.name} could not be built:\n{explain(error)}") from None
        elif hasattr(code, "act"):
            if args:
                raise InputError("policy_args cannot change a policy that is already built. Pass its class.")
            policy = code
        else:
            self._check_call(code, "function(observation, **policy_args)", None)
            policy = FunctionPolicy(functools.partial(code, **args), observation_space, action_space)
        return policy

    def _check_call(self, code: Any, form: str, *positional: None) -> None:
        try:
            inspect.signature(code).bind(*positional, **self.args.value)
        except TypeError as error:
            raise InputError(f"The policy {self.name} cannot be called as {form}: {error}.") from None
        except ValueError:
            pass  # a built-in that shows no signature


def _checked(code: Any, name: Any) -> Any:
    if not (hasattr(code, "act") or (callable(code) and not inspect.isclass(code))):
        raise InputError(
            f"{name} is not a policy. Give a function of one observation, or a class with act(observations, context)."
        )
    return code
