"""An environment that is loaded only in the interpreter that --python names."""

import functools
import itertools
import os
from dataclasses import dataclass
from typing import Any

import gymnasium as gym

from rollcast import plugins, usercode
from rollcast.core.errors import InputError
from rollcast.core.groups import FIRST_RULES, Group
from rollcast.envs.external.env import ExternalEnv
from rollcast.envs.external.process import ExternalError, InterpreterProcess
from rollcast.envs.raw_score import with_raw_score
from rollcast.envs.source import EnvSource
from rollcast.envs.wrapping import find_wrapper, is_named_code, wrap
from rollcast.options.settings import EnvConfig
from rollcast.standalone.building import Recipe


def find_env(env: Any, config: EnvConfig, folder: str | None = None) -> EnvSource:
    """The environment, in the interpreter that the config names, if it names one. `folder` may hold its modules."""
    if config.python is None:
        return EnvSource.find(env)
    if not isinstance(env, str):
        raise InputError("With --python, the environment is loaded there by name. Give an id, or file.py:name.")
    if env.endswith(".py"):
        raise InputError(f"Say what to take from {env}: write {env}:name, with a factory or an Env class.")
    if env.rpartition(":")[0] in plugins.built_in("envs"):
        raise InputError(f"{env} steps several environments. With --python, give one: Rollcast builds copies.")
    if plugins.exists("envs", env.rpartition(":")[0]):
        raise InputError(f"The plug-in for {env} runs in this interpreter. Leave out --python.")
    name = usercode.absolute(env)
    return ExternalEnvSource(name, name, (), os.fspath(config.python), config.process_per_slot, folder or os.getcwd())


@dataclass(frozen=True)
class ExternalEnvSource(EnvSource):
    """The EnvSource for --python. It builds ExternalEnvs, and adds the wrappers that run in this interpreter."""

    python: str = ""
    process_per_slot: bool = False
    folder: str = ""

    @functools.cached_property
    def key(self) -> str:
        return usercode.value_key(self.name, self.python)

    def load(self) -> Any:
        return None

    def parameter_names(self) -> list[str]:
        process = InterpreterProcess.shared(self.python)
        process.users += 1
        try:
            return list(process.call("parameter_names", usercode.located_reference(self.name)))
        except ExternalError:  # its module is in a folder that only a build adds to the path
            return []
        finally:
            process.release()

    def code_of(self, group: Group) -> list[Any]:
        return [(find_wrapper(name), args) for name, args in group.wrappers if not is_named_code(name)]

    def _make(self, args: dict[str, Any], group: Group, render: bool, num_envs: int, seed: int | None) -> Any:
        own_wrappers = itertools.takewhile(lambda wrapper: is_named_code(wrapper[0]), group.wrappers)
        recipe = Recipe(
            usercode.located_reference(self.name),
            args,
            [(usercode.located_reference(name), keywords) for name, keywords in own_wrappers],
            render,
            None if group.wrappers and group.rules == FIRST_RULES else group.max_steps,
            not group.observe,
            seed,
            group.rules == FIRST_RULES,
            str(usercode.locate(self.folder)),
        )
        process = InterpreterProcess(self.python) if self.process_per_slot else InterpreterProcess.shared(self.python)
        try:
            inner = ExternalEnv(process, recipe)
        except ExternalError as error:
            raise InputError(self._explain(error)) from None
        try:
            env = with_raw_score(wrap(inner, group.wrappers[inner.wrappers_applied :], group.rules))
        except BaseException:
            inner.close()
            raise
        return gym.wrappers.TimeLimit(env, group.max_steps) if group.max_steps else env

    def _explain(self, error: ExternalError) -> str:
        start = f"{self.name} could not be built in {self.python}:"
        if error.kind in ("ModuleNotFoundError", "DependencyNotInstalled"):
            return f"{start} {error.brief}\nInstall that package for this interpreter, or give another --python."
        if error.kind == "TypeError" and ("keyword argument" in error.brief or "required" in error.brief):
            return f"{start} {error.brief}. Check --env-arg."
        return f"{start}\n{error}"
