"""A description of a policy that can be sent to actors. Each builds an object with `act` from it."""

import functools
import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, cast

from gymnasium import Env, Space

from rollcast import usercode
from rollcast.data.training import SavedTraining
from rollcast.errors import InputError, explain
from rollcast.policies.copying import Copier
from rollcast.policies.function import FLAGS_REFUSED, FunctionPolicy, problem_calling, wants_case, wants_info, words_in
from rollcast.policies.interface import Policy
from rollcast.policies.jax_policy import JaxPolicy
from rollcast.policies.kinds import action_method, begins_with_settings, expects_spaces, is_batched, users_part
from rollcast.standalone.objects import walk
from rollcast.standalone.signatures import parameters, with_booleans_read
from rollcast.standalone.variables import own_copy
from rollcast.usercode import Portable


def is_server_address(policy: str) -> bool:
    return policy.startswith(("ws://", "wss://"))


def envs_held_by(root: object) -> list[Env[Any, Any]]:
    """Those that an object or its code can reach, the nearest first."""
    return [value for _, value in walk(root, through_code=True) if isinstance(value, Env)]


@dataclass(frozen=True)
class PolicySource:
    """The user's policy, and how to build it for a batch of slots."""

    name: str  # as stored in the run folder
    checksum: str
    code: str | Portable  # gives a class, an object with `act`, or a function
    args: Portable
    details: dict[str, Any] = field(default_factory=dict)  # worth recording, such as whether it is deterministic
    # How the environment was set up when the policy was trained:
    wrappers: tuple[tuple[str, dict[str, Any]], ...] = ()
    env_args: dict[str, Any] = field(default_factory=dict)
    training: SavedTraining = field(default_factory=SavedTraining)
    for_agents: Mapping[str, "PolicySource"] = field(default_factory=dict)  # those of --policy-for, by pattern
    reads_booleans: bool = True  # whether text for a boolean parameter is read as one
    files: tuple[str, ...] = ()  # those that it reads when it is built
    library: str = ""  # the module that a model file's policy imports when it is built

    def function(self) -> Callable[..., Any] | None:
        """The policy as a function of one observation, if it is one that needs no spaces to be built."""
        code = usercode.resolve(self.code)
        return None if isinstance(code, type) or is_batched(code) else self._bound(code, self.args.value)

    def is_users_class(self) -> bool:
        code = usercode.resolve(self.code)
        return isinstance(code, type) and not code.__module__.startswith("rollcast.")

    def holds(self, env: object) -> bool:
        """Whether it can reach the same environment object as `env`, which is a factory or an environment."""
        played = set(map(id, envs_held_by(env)))
        own = [usercode.resolve(self.code), self.args.value]
        return bool(played) and not played.isdisjoint(map(id, envs_held_by(own)))

    def takes_weights(self) -> bool:
        code = usercode.resolve(self.code)
        return hasattr(code, "set_weights") or hasattr(code, "load_state_dict")

    def build(self, observation_space: Space[Any], action_space: Space[Any]) -> Policy:
        """A policy for one batch of slots. An object that the user gave is copied, and never changed."""
        code: Any = usercode.resolve(self.code)
        function = self.function()
        if isinstance(code, type):
            policy = self._construct(code, observation_space, action_space)
            function = None if is_batched(policy) else self._bound(policy, {})
        elif not function:
            if self.args.value:
                raise InputError("policy_args cannot change a policy that is already built. Pass its class.")
            if isinstance(code, JaxPolicy):
                policy = JaxPolicy(code.function)
                policy.set_weights(code.weights)
            else:
                policy = Copier(code, largest_array=math.inf, share_tensors=not self.takes_weights()).copy()
        if function:
            return FunctionPolicy(
                function,
                observation_space,
                action_space,
                None if "deterministic" in self.args.value else self.details.get("deterministic"),
            )
        if self.details.get("deterministic") is not None and users_part(policy) is policy:
            raise InputError(FLAGS_REFUSED)
        return cast(Policy, policy)

    def _construct(self, kind: type, *spaces: Space[Any]) -> Any:
        args = self._own_arguments(kind, self.args.value)
        by_name = dict(zip(("observation_space", "action_space"), spaces, strict=True))
        named = {name: by_name.get(name) for name in parameters(kind) if name.endswith("_space") and name not in args}
        passes_on = any(each.kind is each.VAR_POSITIONAL for each in parameters(kind).values())
        if passes_on and list(named) == ["observation_space"]:  # its *args take the other
            named = {}
        if named and named.keys() <= by_name.keys() and not problem_calling(kind, **named, **args):
            spaces, args = (), named | args
        elif begins_with_settings(kind) or (
            not problem_calling(kind, **args) and (problem_calling(kind, *spaces, **args) or not expects_spaces(kind))
        ):
            spaces = ()
        self._check_call(kind, "Class(observation_space, action_space, **policy_args)", *spaces, **args)
        try:
            return kind(*spaces, **args)
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"The policy {self.name} could not be built:\n{explain(error)}") from None

    def _bound(self, policy: object, args: Mapping[str, object]) -> Callable[..., Any]:
        """The method that gives an action, with the policy's arguments filled in."""
        method = action_method(policy)
        function = functools.partial(method, **self._own_arguments(method, args)) if args else method
        given = {name: None for name, wants in (("info", wants_info), ("case", wants_case)) if wants(function)}
        self._check_call(method, "function(observation, **policy_args)", None, **args, **given)
        return function

    def _own_arguments(self, code: object, args: Mapping[str, object]) -> dict[str, Any]:
        """A policy that takes weights gets its own networks too: with workers=0, they would be the caller's."""
        own: dict[str, Any] = own_copy(usercode.located(args))
        if self.takes_weights():
            own = Copier(own, largest_array=math.inf, share_tensors=False).copy()
        try:
            return with_booleans_read(code, own) if self.reads_booleans else own
        except InputError as error:
            raise InputError(f"For the policy {self.name}: {error}") from None

    def reads_field(self, name: str) -> bool:
        """Whether the policy may read a case's field: it can get the case, and its code or its arguments name that."""
        if is_server_address(self.name):
            codes = [
                usercode.load(each) if isinstance(each, str) else each
                for each in [self.args.value.get("request")]
                if each
            ]
            if not codes:
                return name == "prompt"
        else:
            codes = [usercode.resolve(self.code)]
        functions = [value for _, value in walk(codes, through_code=True) if inspect.isfunction(value)]
        words = {word for function in functions for word in words_in(function.__code__)}
        words |= {value for value in self.args.value.values() if isinstance(value, str)}
        can_get_case = is_server_address(self.name) or bool(words & {"case", "cases"})
        return can_get_case and name in words

    def _check_call(self, code: object, form: str, /, *positional: object, **keywords: object) -> None:
        if problem := problem_calling(code, *positional, **keywords):
            raise InputError(f"The policy {self.name} cannot be called as {form}: {problem}.")
