"""The source and the batch for --python, whose environments are loaded only in that interpreter."""

import contextlib
import functools
import importlib.util
import itertools
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import gymnasium as gym

from rollcast import plugins, usercode
from rollcast.data.groups import FIRST_RULES, Group
from rollcast.data.records import Array
from rollcast.envs.batch import EpisodeEnd
from rollcast.envs.external.process import ExternalEnv, ExternalError, ExternalState, InterpreterProcess, send_steps
from rollcast.envs.raw_score import SCORE_WRAPPERS, with_raw_score
from rollcast.envs.single_batch import SingleEnvBatch
from rollcast.envs.source import EnvSource
from rollcast.envs.wrappers import StackFrames, find_wrapper, is_named_code, wrap
from rollcast.errors import InputError
from rollcast.options.settings import EnvConfig
from rollcast.standalone.building import Recipe
from rollcast.standalone.objects import layers
from rollcast.standalone.shortcuts import Shortcuts
from rollcast.standalone.states import StateAccess
from rollcast.usercode import Portable

ADAPTERS = "rollcast.suites."
# The wrappers whose `step` takes exactly one step, with the action that it was given.
PASS_THROUGH_STEPS = {
    wrapper.step
    for wrapper in (
        *(gym.Wrapper, gym.ObservationWrapper, gym.RewardWrapper, StackFrames, *SCORE_WRAPPERS),
        *(gym.wrappers.TimeLimit, gym.wrappers.FrameStackObservation, gym.wrappers.RecordEpisodeStatistics),
    )
}


def find_env(env: object, config: EnvConfig, folder: str | None = None) -> EnvSource:
    """The environment, in the interpreter that the config names, if it names one. `folder` may hold its modules."""
    if isinstance(env, str) and env.startswith(plugins.SUITE):
        raise InputError(f"{env} has several cases. Give it alone to `rollcast run`, or name one environment here.")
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

    @property
    def _reference(self) -> str:
        """The other interpreter has no Rollcast, so it loads a suite's adapter from this node's file."""
        where, _, name = self.name.rpartition(":")
        if where.startswith(ADAPTERS) and (module := importlib.util.find_spec(where)):
            return f"{module.origin}:{name}"
        return usercode.located_reference(self.name)

    def load(self) -> Any:
        return None

    def parameter_names(self) -> list[str]:
        process = InterpreterProcess.shared(self.python)
        process.users += 1
        try:
            return list(process.call("parameter_names", self._reference))
        except ExternalError:  # its module is in a folder that only a build adds to the path
            return []
        finally:
            process.release()

    def code_of(self, group: Group) -> list[Any]:
        return [(find_wrapper(name), args) for name, args in group.wrappers if not is_named_code(name)]

    def _make(self, args: dict[str, Any], group: Group, render: bool, num_envs: int, seed: int | None) -> Any:
        own_wrappers = itertools.takewhile(lambda wrapper: is_named_code(wrapper[0]), group.wrappers)
        recipe = Recipe(
            self._reference,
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


class ExternalEnvBatch(SingleEnvBatch):
    """The batch for --python. One message steps all slots, unless a local wrapper changes or repeats actions."""

    _steps_together: bool | None = None  # known once a copy has been built

    def _external(self, slot: int) -> ExternalEnv:
        env: ExternalEnv = self.env(slot).unwrapped
        return env

    def _make(self, index: int, seed: int | None) -> Any:
        """The other interpreter seeds its own global generators."""
        env = self.source.make(self.group, self.renders, index, seed)
        self.constructor_draws |= env.unwrapped.constructor_draws
        return env

    def step_limit(self) -> int | None:
        return super().step_limit() or self._external(0).step_limit

    def is_user_defined(self) -> bool:
        return self._external(0).is_user_defined

    def normalises_observations(self) -> bool:
        return super().normalises_observations() or self._external(0).normalises_observations

    @contextlib.contextmanager
    def counting_steps(self) -> Iterator[Callable[[], int]]:
        yield functools.partial(self._external(0).call, "count_steps")

    def package_versions(self) -> dict[str, str]:
        return self._external(0).versions

    def reset(self, slot: int, seed: int, index: int) -> None:
        if self.is_built(slot) and not self._external(slot).process.is_alive:
            self.discard(slot)
        super().reset(slot, seed, index)

    def reseed(self, slot: int, seed: int) -> None:
        super().reseed(slot, seed)
        self._external(slot).call("start_stream", seed)

    def step(self, active: Array, actions: Array) -> tuple[Array, list[EpisodeEnd]]:
        slots = active.nonzero()[0].tolist()
        if self._steps_together is None and slots:
            wrappers = layers(self.envs[slots[0]])[:-1]
            self._steps_together = all(type(wrapper).step in PASS_THROUGH_STEPS for wrapper in wrappers)
        if self._steps_together:
            values = self._action_values(actions)
            send_steps([self.envs[slot].unwrapped for slot in slots], [values[slot] for slot in slots])
        return super().step(active, actions)

    @contextlib.contextmanager
    def while_rendering(
        self, slot: int, keeps_draws: bool = False, shortcuts: Shortcuts | None = None
    ) -> Iterator[None]:
        with self._external(slot).while_rendering(keeps_draws, shortcuts):
            yield

    def draws_in_software(self, slot: int) -> bool:
        return bool(self._external(slot).call("draws_in_software"))

    def state_access(self, slot: int) -> StateAccess | None:
        return ExternalState(self._external(slot)) if self._external(slot).call("access_state") else None

    def shows_only_its_state(self, slot: int) -> bool:
        return bool(self._external(slot).call("shows_only_its_state"))

    def reset_camera(self, slot: int) -> None:
        self._external(slot).call("reset_camera")

    def call_on_env(self, slot: int, code: str | Portable, wants_result: bool = True) -> Any:
        if isinstance(code, Portable):
            return super().call_on_env(slot, code, wants_result)
        return self._external(slot).call("call_function", usercode.located_reference(code), wants_result)
