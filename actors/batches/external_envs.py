"""A batch whose environments run in another interpreter."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium as gym

from rollcast import usercode
from rollcast.actors.batches.interface import EpisodeEnd
from rollcast.actors.batches.single_envs import SingleEnvBatch
from rollcast.core.records import Array
from rollcast.envs.external.env import ExternalEnv, send_steps
from rollcast.envs.raw_score import SCORE_WRAPPERS
from rollcast.envs.wrappers import StackFrames
from rollcast.standalone.objects import layers
from rollcast.usercode import Portable

# The wrappers whose `step` takes exactly one step, with the action that it was given.
PASS_THROUGH_STEPS = {
    wrapper.step
    for wrapper in (
        *(gym.Wrapper, gym.ObservationWrapper, gym.RewardWrapper, StackFrames, *SCORE_WRAPPERS),
        *(gym.wrappers.TimeLimit, gym.wrappers.FrameStackObservation, gym.wrappers.RecordEpisodeStatistics),
    )
}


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
            values = self.action_layout.split(actions)
            send_steps([self.envs[slot].unwrapped for slot in slots], [values[slot] for slot in slots])
        return super().step(active, actions)

    @contextlib.contextmanager
    def while_rendering(self, slot: int, keeps_draws: bool = False) -> Iterator[None]:
        with self._external(slot).while_rendering(keeps_draws):
            yield

    def call_on_env(self, slot: int, code: str | Portable, wants_result: bool = True) -> Any:
        if isinstance(code, Portable):
            return super().call_on_env(slot, code, wants_result)
        return self._external(slot).call("call_function", usercode.located_reference(code), wants_result)
