"""What the batches of Gymnasium environments share: building, seeding, rendering and closing them."""

import contextlib
import functools
import secrets
from collections.abc import Callable, Container, Iterator
from time import perf_counter
from typing import Any

from gymnasium.vector import VectorEnv

from rollcast import usercode
from rollcast.data.groups import EnvTraits
from rollcast.envs.batch import EnvBatch
from rollcast.envs.external.process import ExternalEnv, ExternalGenerator
from rollcast.envs.group_spec import GroupSpec
from rollcast.envs.installed import free_collected_contexts
from rollcast.envs.source import EnvSource
from rollcast.errors import InputError
from rollcast.runtime.watchdog import watchdog
from rollcast.standalone.generators import (
    NP_RANDOM,
    Generator,
    derived_seed,
    instance_generators,
    seed_np_random,
    set_seed,
)
from rollcast.standalone.global_generators import States, preserved, seeded
from rollcast.standalone.rendering import (
    claim_gl_context,
    frame_rate,
    physics_preserved,
    release_gl_context,
    reset_camera,
)
from rollcast.standalone.shortcuts import Shortcuts, draws_in_software, taking_shortcuts
from rollcast.standalone.states import StateAccess, shows_only_its_state, state_access
from rollcast.standalone.variables import SavedVariables, all_variables


def seed_method(env: Any) -> Callable[[int], Any] | None:
    """The `seed()` of the outermost layer that has one."""
    method = env.get_wrapper_attr("seed") if env.has_wrapper_attr("seed") else None
    return method if callable(method) else None


def own_generators(env: Any, shared: Container[Generator], with_unused: bool = True) -> dict[str, Generator]:
    """The generators that this instance alone holds, by their path in it, also in another interpreter."""
    found = instance_generators(env, shared, with_unused)
    return found | env.unwrapped.generators(with_unused) if isinstance(env.unwrapped, ExternalEnv) else found


class Reseeder:
    """Seeds one environment before each reset, in the ways that the probe found it to need."""

    def __init__(self, env: Any, shared: Container[Generator]) -> None:
        self._env, self._shared = env, shared
        self._generators: dict[str, Generator] = {}

    def seed(self, traits: EnvTraits, seed: int) -> None:
        paths = [path for path in traits.reseeded_generators if path != NP_RANDOM]
        if not self._generators.keys() >= set(paths):  # some are made only in the first episode
            self._generators = own_generators(self._env, self._shared)
        for path in self._generators.keys() & paths:
            set_seed(self._generators[path], derived_seed(seed, path))
        if NP_RANDOM in traits.reseeded_generators:
            env = self._env.unwrapped
            if isinstance(env, ExternalEnv):
                ExternalGenerator(env, NP_RANDOM).seed(seed)
            else:
                seed_np_random(env, seed)
        if traits.calls_seed and (method := seed_method(self._env)):
            method(seed)


class GymnasiumBatch(EnvBatch):
    """An environment is built when it is first needed, and kept in `envs` until it fails or the batch is closed."""

    def __init__(self, spec: GroupSpec, render: bool = False) -> None:
        super().__init__(spec, render)
        self.envs: list[Any] = [None] * self.group.width
        self.constructor_draws = False  # whether a build was seen to draw on global generators
        self.global_generators.search("env", self.source.code_of(self.group))
        self.global_generators.isolate("env", self.group.traits.global_generators)
        self.variables = _variables_at_first(self.source)
        if self.group.in_order:  # an episode cannot start again there, so no draw may come as a surprise
            self.global_generators.isolate_all("env", "policy")
        self._has_been_reset = [False] * self.group.width
        self._own_generators: dict[int, list[Generator]] = {}  # by slot
        self.set_spaces(spec.spaces or _spaces_of(self.env(0)))

    def env(self, slot: int, index: int = 0) -> Any:
        if self.envs[slot] is None:
            self.envs[slot] = self._build(index, self.group.build_seed)
        return self.envs[slot]

    def _build(self, index: int, seed: int | None) -> Any:
        began = perf_counter()
        if self.group.in_order:
            self.variables.restore()
        free_collected_contexts()
        with watchdog.watching(False):  # a slow start is no hang
            try:
                return self._make(index, seed)
            except InputError as error:
                if seed is not None and self.constructor_draws:
                    return self._make(index, None)  # it may have drawn a port or a name that another copy holds
                if (alive := sum(env is not None for env in self.envs)) > 1:
                    advice = f"If no more than {alive} copies can exist at once, run with --envs-per-worker {alive}."
                    raise InputError(f"{str(error).rstrip()}\n{advice}") from None
                raise
            finally:
                self.global_generators.refresh()
                self.builds, self.build_seconds = self.builds + 1, self.build_seconds + perf_counter() - began

    def _make(self, index: int, seed: int | None) -> Any:
        """Builds a copy, whose constructor finds the global generators seeded."""
        make = functools.partial(self.source.make, self.group, self.renders, index, seed or 0)
        if not self.global_generators.may_reseed:
            return make()
        preset = {} if seed is None else usercode.generator_states(self.source.code)
        changed: States = {}
        try:
            with (
                self.global_generators.unchanged(),
                seeded(secrets.randbits(32) if seed is None else seed, preset) as changed,
            ):
                return make()
        finally:
            self.constructor_draws |= bool(changed)

    def _start_stream(self, slot: int, seed: int | None) -> None:
        if seed is None:
            self.global_generators.switch("env", slot)
        else:
            self.global_generators.start_stream("env", slot, seed)

    def frame_rate(self, slot: int) -> float | None:
        return frame_rate(self.env(slot), self.group.traits.frame_skip)

    def ask_envs(self, method: str) -> list[Any]:
        found = (env and env.has_wrapper_attr(method) and env.get_wrapper_attr(method) for env in self.envs)
        return [function() if function else None for function in found]

    def own_env(self, slot: int) -> Any:
        """The environment that draws the slot's frames."""
        return self.env(slot)

    @contextlib.contextmanager
    def while_rendering(
        self, slot: int, keeps_draws: bool = False, shortcuts: Shortcuts | None = None
    ) -> Iterator[None]:
        """Puts random generators and MuJoCo's state back afterwards."""
        env = self.own_env(slot)
        claim_gl_context(env)
        with contextlib.ExitStack() as stack:
            if keeps_draws:
                self.global_generators.switch("env", slot)
            else:
                stack.enter_context(self.global_generators.unchanged())
                stack.enter_context(preserved(self._generators_of(slot)))
            stack.enter_context(physics_preserved(env))
            if shortcuts:
                stack.enter_context(taking_shortcuts(env, shortcuts))
            yield

    def _generators_of(self, slot: int) -> list[Generator]:
        if slot not in self._own_generators:
            found = own_generators(self.env(slot), self.global_generators, with_unused=False)
            self._own_generators[slot] = list(found.values())
        return self._own_generators[slot]

    def draws_in_software(self, slot: int) -> bool:
        return draws_in_software(self.own_env(slot))

    def state_access(self, slot: int) -> StateAccess | None:
        return state_access(self.own_env(slot))

    def shows_only_its_state(self, slot: int) -> bool:
        return shows_only_its_state(self.own_env(slot))

    def reset_camera(self, slot: int) -> None:
        reset_camera(self.own_env(slot))

    def release(self, slot: int) -> Any:
        """Gives up the slot's environment, if it has one, without closing it."""
        env, self.envs[slot], self._has_been_reset[slot] = self.envs[slot], None, False
        self._own_generators.pop(slot, None)
        return env

    def discard(self, slot: int) -> None:
        if (env := self.release(slot)) is not None:
            close_quietly(env)

    def close(self) -> None:
        for slot in range(len(self.envs)):
            self.discard(slot)


def close_quietly(env: Any) -> None:
    with contextlib.suppress(Exception):  # it may be broken already, and its episodes are over
        release_gl_context(env)
        env.close()


MOST_REMEMBERED = 64
_first_variables: dict[tuple[str, int], tuple[Any, SavedVariables]] = {}


def _variables_at_first(source: EnvSource) -> SavedVariables:
    """The globals and class attributes of the user's environment, as they were before this run built a copy here."""
    maker = source.constructor()
    if (key := (source.token, id(maker))) not in _first_variables:
        _first_variables[key] = maker, SavedVariables(all_variables(maker))
    found = _first_variables[key][1]
    if len(_first_variables) > MOST_REMEMBERED:
        del _first_variables[next(iter(_first_variables))]
    return found


def _spaces_of(env: Any) -> tuple[Any, Any]:
    if isinstance(env, VectorEnv):
        return env.single_observation_space, env.single_action_space
    return env.observation_space, env.action_space
