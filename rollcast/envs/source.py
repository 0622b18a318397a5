"""From whatever the user names as the environment to as many copies of it as are needed."""

import dataclasses
import functools
import inspect
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import VectorEnv

from rollcast import plugins, usercode
from rollcast.data.groups import FIRST_RULES, Group
from rollcast.envs import engines
from rollcast.envs.engines import find_spec, not_installed, takes_group, with_entry_point
from rollcast.envs.installed import prepare_rendering
from rollcast.envs.joint_env import JointEnv, as_parallel_env, has_several_agents, pettingzoo_factory
from rollcast.envs.other_apis import (
    FromDreamer,
    adapt,
    check_is_single_env,
    is_dreamer_env,
    needs_adapter,
    not_registered,
)
from rollcast.envs.raw_score import check_engine, with_raw_score, with_raw_scores
from rollcast.envs.tensor_envs import lasting_simulator, steps_a_batch
from rollcast.envs.wrappers import find_wrapper, wrap
from rollcast.errors import InputError, explain
from rollcast.private.libraries import time_limit_of
from rollcast.standalone.building import call_maker, turn_rendering_on, with_render_mode
from rollcast.standalone.generators import process_generators
from rollcast.standalone.global_generators import preserved
from rollcast.standalone.instances import LOST, copy_of_env
from rollcast.standalone.objects import walk
from rollcast.standalone.private import id_time_limits, lift_time_limits
from rollcast.standalone.robosuite_env import RobosuiteEnv, is_robosuite_env, with_robosuite_defaults
from rollcast.standalone.signatures import (
    accepts,
    named_parameters,
    parameters,
    with_booleans_read,
    with_switches_guarded,
)
from rollcast.standalone.variables import build_from_own_variables, own_copy
from rollcast.usercode import Portable

MAIN_THREAD = (
    "With workers=0, environments are built outside the main thread while your own code or event loop runs there. "
    "Use workers=1."
)


@dataclass(frozen=True)
class EnvSource:
    """The user's environment in a form that can be sent to actors, which build copies from it."""

    name: str  # as stored in the run folder
    code: str | Portable  # gives an EnvSpec, a factory, or an instance to copy
    by_slot: tuple["EnvSource", ...] = ()  # where each slot has its own; `index` then chooses
    # It is new in each run.
    token: str = dataclasses.field(default_factory=secrets.token_hex, compare=False, repr=False, kw_only=True)

    @functools.cached_property
    def key(self) -> str:
        """Differs between different environments, even where they have the same name."""
        codes = (each.code for each in self.by_slot or [self])
        return usercode.value_key(*(code.value if isinstance(code, Portable) else code for code in codes))

    @classmethod
    def find_each(cls, envs: Sequence[object]) -> "EnvSource":
        if not envs:
            raise InputError("The list of environments is empty. Give at least one.")
        each = tuple(map(cls.find, envs))
        alike = all(isinstance(env, str) for env in envs) and len(set(envs)) == 1
        return each[0] if alike else cls(f"<{len(each)} of {each[0].name.strip('<>')}>", each[0].code, each)

    @classmethod
    def find(cls, env: object) -> "EnvSource":
        prepare_rendering()
        if isinstance(env, EnvSource):
            return env
        if isinstance(env, list | tuple):
            return cls.find_each(env)
        if isinstance(env, EnvSpec):
            return cls(env.id, Portable(with_entry_point(env)))
        if not isinstance(env, str):
            return cls(
                usercode.name_of(env),
                Portable(_checked(env, "The environment given" if hasattr(env, "step") else repr(env))),
            )
        if env.endswith(".py"):
            raise InputError(f"Say what to take from {env}: write {env}:name, with a factory or an Env class.")
        where, _, name = env.rpartition(":")
        if where and not where.endswith(".py") and plugins.exists("envs", where):
            return dataclasses.replace(cls.find(plugins.call("envs", where, env, name)), name=env)
        if where:
            module = usercode.load_module(where, lambda: plugins.names("envs"))
            env = usercode.absolute(env)
            if factory := pettingzoo_factory(module, name):
                return cls(env, factory)
            if usercode.is_reference(env) and hasattr(module, name.partition(".")[0]):
                _checked(usercode.load(env), env)
                return cls(env, env)
            if not any(name in (each, each.rpartition("-v")[0]) for each in gym.registry):
                raise not_registered(module, where, name)
        return cls(env, Portable(with_entry_point(find_spec(name))))

    def load(self) -> Any:
        """What the user named: a class, a factory, an instance or Gymnasium's EnvSpec."""
        return usercode.resolve(self.code)

    def constructor(self) -> Any:
        maker = self.load()
        return maker.entry_point if isinstance(maker, EnvSpec) else maker

    def parameter_names(self) -> list[str]:
        """Those of the constructor or factory."""
        return list(named_parameters(self.constructor()))

    def takes_seed(self) -> bool:
        return "seed" in self.parameter_names()

    def code_of(self, group: Group) -> list[Any]:
        """Everything from the user that all copies are built from."""
        makers = [each.load() for each in self.by_slot or [self]]
        return [makers, group.env_args, [(find_wrapper(name), args) for name, args in group.wrappers]]

    def make(self, group: Group, render: bool = False, index: int = 0, seed: int | None = 0) -> Any:
        """An Env, or a VectorEnv. A factory that takes `num_envs` gets the width, and the seed if it takes that."""
        if self.by_slot:
            return self.by_slot[index % len(self.by_slot)].make(group, render, index, seed)
        prepare_rendering()
        try:
            args = own_copy(usercode.located(group.env_args_at(index)))  # constructors change what they are given
            if group.rules != FIRST_RULES:
                args = with_booleans_read(self.constructor(), args)
                args = with_switches_guarded(args, known=self.parameter_names)
            if group.traits.seed_argument:
                args["seed"] = seed or 0
            return self._make(args, group, render, group.width, seed)
        except InputError:
            raise
        except (ModuleNotFoundError, gym.error.DependencyNotInstalled) as error:
            raise not_installed(error, self.name) from None
        except TypeError as error:
            if "keyword argument" in str(error) or "required" in str(error):
                raise InputError(f"{self.name} could not be built: {error}. Check --env-arg.") from None
            raise InputError(f"{self.name} could not be built:\n{explain(error)}") from None
        except (Exception, SystemExit) as error:
            advice = f"\n{MAIN_THREAD}" if "main thread" in str(error) else ""
            raise InputError(f"{self.name} could not be built:\n{explain(error)}{advice}") from None

    def _make(self, args: dict[str, Any], group: Group, render: bool, num_envs: int, seed: int | None) -> Any:
        maker = self.load()
        max_steps = group.max_steps
        key = (self.token, repr(group.env_args))
        if kept := lasting_simulator.take(key, num_envs, render):
            return kept
        if engines.makes_jax_env(maker):
            raise engines.JaxEnvFoundError
        if isinstance(maker, functools.partial):
            maker = functools.partial(maker.func, *own_copy(maker.args), **own_copy(maker.keywords))
        args = with_robosuite_defaults(maker, args, not group.observe, group.rules == FIRST_RULES)
        if isinstance(maker, VectorEnv):
            raise InputError("Each actor builds its own vector environment. Pass a function that returns one.")
        if _is_built(maker):
            if args:
                raise InputError("env_args cannot change an environment that is already built. Pass a factory.")
            env = copy_of_env(maker)
        elif isinstance(maker, EnvSpec):
            if render and accepts(maker.entry_point, "render_mode"):
                args["render_mode"] = "rgb_array"
            limit = _limit_for_make(maker, group)
            if inspect.isclass(maker.entry_point) and not issubclass(maker.entry_point, gym.Env):
                creator = functools.partial(_make_foreign, maker.entry_point, self.name)
                maker = dataclasses.replace(maker, entry_point=creator)
            env = gym.make(dataclasses.replace(maker, disable_env_checker=True), **limit | args)
        else:
            args = with_render_mode(maker, args, render)
            if "num_envs" in parameters(maker):
                batch = {"num_envs": num_envs, "seed": seed or 0}
                args = {name: value for name, value in batch.items() if name in parameters(maker)} | args
            if takes_group(maker):
                args["group"] = group
            env = build_from_own_variables(maker, lambda: call_maker(maker, args))
        if engines.is_jax_env(env):
            raise engines.JaxEnvFoundError
        if isinstance(env, VectorEnv) or steps_a_batch(env):
            if group.wrappers:
                raise InputError("Wrappers apply to single environments. Wrap a vector one inside its factory.")
            if isinstance(env, gym.wrappers.vector.DictInfoToList):  # each slot's info is read from the dict anyway
                env = env.env
            if group.rules != FIRST_RULES:
                check_engine(env, self.name, group)
            return with_raw_scores(env) if isinstance(env, VectorEnv) else lasting_simulator.wrap(env, key)
        if has_several_agents(env):
            env = JointEnv(
                wrap(as_parallel_env(env, self.name), group.wrappers, group.rules, for_agents=True), group.team
            )
            return gym.wrappers.TimeLimit(env, max_steps) if max_steps else env
        env = _as_gymnasium_env(env, self.name, group.traits.old_api, group.rules == FIRST_RULES)
        if render:
            turn_rendering_on(env)
        own_limits = id_time_limits(env, max_steps) if max_steps and group.rules != FIRST_RULES else []
        env = with_raw_score(wrap(env, group.wrappers, group.rules))
        if isinstance(maker, EnvSpec) and not group.wrappers and time_limit_of(env) == max_steps:
            return env
        lift_time_limits(own_limits)  # under a wrapper that skips frames, steps are counted outside it
        return gym.wrappers.TimeLimit(env, max_steps) if max_steps else env


def _limit_for_make(spec: EnvSpec, group: Group) -> dict[str, Any]:
    """ManiSkill obeys only this keyword. Under wrappers, a higher limit of the id's stays for those that read it."""
    if not group.max_steps or (group.wrappers and group.rules == FIRST_RULES):
        return {}
    return {"max_episode_steps": max(group.max_steps, (spec.max_episode_steps or 0) if group.wrappers else 0)}


def _is_built(maker: object) -> bool:
    return isinstance(maker, gym.Env) or (hasattr(maker, "step") and hasattr(maker, "reset") and not callable(maker))


def _checked(maker: object, name: str) -> Any:
    if isinstance(maker, VectorEnv) or engines.is_jax_env(maker):
        return maker
    if not (callable(maker) or _is_built(maker)):
        raise InputError(f"{name} is not an environment. Give a Gymnasium id, an Env class or a factory function.")
    if _is_built(maker) and not (is_dreamer_env(maker) or is_robosuite_env(maker) or has_several_agents(maker)):
        check_is_single_env(maker, name)
    if _is_built(maker) and any(isinstance(part, gym.utils.EzPickle) for _, part in walk(maker)):
        _check_copy(maker)
    return maker


def _check_copy(env: object) -> None:
    """Here, since an actor would find a loss only while it unpickles."""
    try:
        with preserved(process_generators().values()):
            duplicate = copy_of_env(env)
    except InputError:
        raise
    except Exception:  # the first build explains it
        return
    if isinstance(space := getattr(env, "action_space", None), gym.Space) and duplicate.action_space != space:
        raise InputError(LOST.format(name="action_space"))


def _as_gymnasium_env(env: object, name: str, old_api: bool = False, has_first_rules: bool = False) -> Any:
    if is_dreamer_env(env):
        return FromDreamer(env)
    if is_robosuite_env(env):
        return adapt(RobosuiteEnv(env, has_first_rules))
    check_is_single_env(env, name)
    return adapt(env) if old_api or needs_adapter(env) else env


def _make_foreign(creator: Any, name: str, **args: Any) -> Any:
    """The entry point for an id whose class is no gymnasium.Env, which `gymnasium.make` would refuse."""
    return _as_gymnasium_env(creator(**args), name)
