"""`EnvBatch`: all that the rest of Rollcast knows about environments."""

import contextlib
import copy
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from rollcast import usercode
from rollcast.data.groups import Group
from rollcast.data.layout import ActionLayout, Layout, Spaces
from rollcast.data.records import Array
from rollcast.envs.group_spec import GroupSpec
from rollcast.envs.installed import supplying_packages
from rollcast.errors import InputError, RunError
from rollcast.standalone.global_generators import GlobalGenerators
from rollcast.standalone.shortcuts import Shortcuts
from rollcast.standalone.states import StateAccess
from rollcast.standalone.variables import own_copy
from rollcast.usercode import Portable

LARGEST_REWARD = 1e50  # so that the statistics of returns stay finite


class EpisodeEnd(NamedTuple):
    """A slot's episode ended in this step. With an `error` the step failed, and the episode is not recorded."""

    slot: int
    terminated: bool
    truncated: bool
    error: Exception | None = None


def possible_ends(width: int) -> list[list[list[EpisodeEnd]]]:
    """By slot, `terminated` and `truncated`. Making a new one takes several times as long as looking one up."""
    return [
        [[EpisodeEnd(slot, one, other) for other in (False, True)] for one in (False, True)] for slot in range(width)
    ]


class EnvBatch(ABC):
    """A fixed number of slots, each of which plays one episode at a time. A batch knows no policy.

    A subclass calls `set_spaces` in its constructor, and builds its environments with the arguments of
    `env_args_for`. After each reset or step of a slot it stores the observation, with
    `observation_layout.put(observations, slot, value)`, and assigns `infos[slot]`. After an episode's last step those
    are the final ones. `rollcast.testing.check_env_batch` checks a subclass against these rules.
    """

    seeds_each_slot = True  # whether the seed given to `reset` decides the episode. If not, nothing is replayed
    default_width = 16  # for small observations
    switches_cases = False  # whether it has `reset_for`
    can_pause_slots = True  # whether a slot's episode stands still while `step` leaves it out

    def __init__(self, spec: GroupSpec, render: bool = False) -> None:
        """`spec.group.width` is the number of slots. It varies within a run: a replay has one, and the probe two."""
        self.group = spec.group  # replaced when the batch goes on to another group with the same environment
        self.source = spec.env
        self.renders = render or bool(self.group.observe)  # whether frames will be asked for
        self.infos: Any = [{}] * self.group.width
        self.policy_infos: Any = self.infos  # they differ only where an engine resets a slot within `step`
        self.wanted_info_keys: set[str] | None = None  # if set, a batch may leave all others out of `infos`
        self.global_generators = GlobalGenerators(spec.may_reseed)
        self.builds, self.build_seconds = 0, 0.0  # the environments built since the last report
        self.reward_sums: dict[int, Array] = {}  # by slot, where rewards are vectors. Its `reset` must remove it
        self.reward_size = 1  # the numbers in a reward, as far as has been seen
        self.given_observations: list[Any] = []  # by slot, before the cast to the space, in a batch that has them
        self.episodes_begun = 0  # since its environments were built, in a batch that can tell one history from another
        self.warnings: list[str] = []  # for the user, who is shown each once
        self._functions: dict[str, Any] = {}  # the user's functions that have been loaded, by reference

    def set_spaces(self, spaces: Spaces) -> None:
        """Takes the observation space and the action space of one slot."""
        self.observation_layout, self.action_layout = Layout(spaces[0]), ActionLayout(spaces[1])
        self.observations = self.observation_layout.blank(self.group.width)

    @property
    def spaces(self) -> Spaces:
        return self.observation_layout.space, self.action_layout.space

    @property
    def has_infos(self) -> bool:
        """False if the last step's infos surely hold nothing that is wanted."""
        return True

    def env_args_for(self, index: int) -> dict[str, Any]:
        """The user's arguments for the environment. They differ between episodes by --vary and `{index}`."""
        arguments: dict[str, Any] = own_copy(usercode.located(self.group.env_args_at(index)))
        return arguments

    def options_for(self, index: int) -> dict[str, Any] | None:
        """The options for an episode's reset."""
        group = self.group
        return None if group.options is None and not group.varied else copy.deepcopy(group.options_at(index))

    def add_reward_vector(self, slot: int, reward: Array) -> float:
        """Adds each part to the episode's sum of it, and gives the step's reward as one number."""
        parts, self.reward_size = reward.astype(np.float64).ravel(), reward.size
        self.reward_sums[slot] = self.reward_sums.get(slot, 0.0) + parts
        return float(parts.sum())

    @abstractmethod
    def reset(self, slot: int, seed: int, index: int) -> None:
        """Begins the group's episode `index` in a slot, with `options_for(index)`, and leaves the other slots alone.

        It is called for one of the `ready_slots`, or for any while no episode is in play. An exception counts against
        this episode alone.
        """

    @abstractmethod
    def step(self, active: Array, actions: Array) -> tuple[Array, list[EpisodeEnd]]:
        """Steps the slots that are true in `active`, which may be none. `actions` has a row for every slot.

        Gives a float64 array with their rewards, which the next step may overwrite, and the episodes that ended. An
        episode is truncated after `group.max_steps` steps. An environment's exception is not raised, but ends its
        episode.
        """

    # The rest is optional.

    def render(self, slot: int, final: bool, args: Mapping[str, object]) -> Any:
        """An image of the slot's state. `final` says that its episode has just ended; `args` are the user's."""
        return None

    def reset_for(self, spec: GroupSpec, slot: int, seed: int, index: int) -> None:
        """Like `reset`, for an episode of another group with the same spaces. It needs `switches_cases`."""
        raise NotImplementedError

    def group_of(self, slot: int) -> Group:
        """That of the slot's latest reset."""
        return self.group

    def close(self) -> None:  # noqa: B027
        """Frees the environments. A later `reset` must still work."""

    def ready_slots(self, freed: Collection[int]) -> Collection[int]:
        """The slots that can begin an episode now. `freed` are those that have become idle since the last call."""
        return freed

    def build(self, slot: int) -> None:  # noqa: B027
        """For a batch that builds its environments on demand: builds the slot's now."""

    def is_built(self, slot: int) -> bool:
        return True

    def env(self, slot: int) -> Any:
        """The slot's environment as an object, for the user's camera functions."""
        return None

    def call_on_env(self, slot: int, code: str | Portable, wants_result: bool = True) -> Any:
        """Calls one of the user's camera functions with the slot's environment."""
        if isinstance(code, str) and code not in self._functions:
            self._functions[code] = usercode.load(code)  # loading reads the file
        return (self._functions[code] if isinstance(code, str) else code.value)(self.env(slot))

    def package_versions(self) -> dict[str, str]:
        """The versions of the packages that supply the environment."""
        return supplying_packages(self.source.name, self.source.load(), self.env(0))

    def step_limit(self) -> int | None:
        """The most steps that an episode can have, if that is known."""
        return self.group.max_steps

    def frame_rate(self, slot: int) -> float | None:
        """The steps in a second of simulated time, if that is known."""
        return None

    def shows_next_episode(self, slot: int) -> bool:
        """Whether the slot's environment has reset itself within the step that ended its episode."""
        return False

    def has_final_state(self, slot: int) -> bool:
        """For a slot whose episode has just ended: whether its simulator still stands there."""
        return not self.shows_next_episode(slot)

    def ask_envs(self, method: str) -> list[Any]:
        """What a method of each slot's environment gives, such as `action_masks`, or None where there is none."""
        return [None] * self.group.width

    def reseed(self, slot: int, seed: int) -> None:
        """Gives the slot's episode in play new randomness from here on."""
        raise InputError(f"{self.group.env} cannot be reseeded within an episode. Leave out --reseed-env.")

    def start_rendering(self) -> None:
        """From each slot's next episode on, frames will be asked for."""
        self.renders = True

    def while_rendering(
        self, slot: int, keeps_draws: bool = False, shortcuts: Shortcuts | None = None
    ) -> contextlib.AbstractContextManager[object]:
        """Entered around each frame, to keep rendering from changing the episode.

        With `keeps_draws`, the random numbers that the frame draws stay drawn, as in a plain loop. There are
        `shortcuts` only for a slot that `draws_in_software`.
        """
        return contextlib.nullcontext()

    def draws_in_software(self, slot: int) -> bool:
        """Whether the slot's last frame was MuJoCo's, and drawn on the CPU."""
        return False

    def state_access(self, slot: int) -> StateAccess | None:
        """For the episode that the slot has just begun, if its simulator can give and take its state."""
        return None

    def shows_only_its_state(self, slot: int) -> bool:
        """Whether that state is known to hold all that a frame shows. If not, each video is checked by one frame."""
        return False

    def reset_camera(self, slot: int) -> None:  # noqa: B027
        """Aims a free camera anew, as at a reset."""


def bad_reward(reward: float) -> RunError:
    return RunError(f"The reward is {reward}. It must be finite, and below 1e50.")


def has_bad_reward(rewards: Array) -> Array:
    is_bad: Array = ~np.isfinite(rewards) if rewards.itemsize < 8 else ~(abs(rewards) < LARGEST_REWARD)
    return is_bad


def with_bad_rewards_failed(rewards: Array, active: Array, ends: list[EpisodeEnd]) -> list[EpisodeEnd]:
    """A step's ends, with an error for any slot whose reward is NaN or beyond LARGEST_REWARD."""
    bad = np.flatnonzero(has_bad_reward(rewards) & active).tolist()
    errors = [EpisodeEnd(slot, False, False, bad_reward(float(rewards[slot]))) for slot in bad]
    return [end for end in ends if end.slot not in bad] + errors
