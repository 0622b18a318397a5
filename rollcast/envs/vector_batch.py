"""A batch on an environment that steps all its slots at once: a Gymnasium VectorEnv in any autoreset mode, or EnvPool.

Such an environment starts its slots' episodes by itself. A slot joins the run only at an episode's start, so neither a
reset step nor half an episode is ever recorded.
"""

import contextlib
import copy
import itertools
import warnings
from collections.abc import Collection, Iterable, Mapping
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorWrapper

from rollcast.data.agents import each_array
from rollcast.data.groups import FIRST_RULES
from rollcast.data.layout import MisfitError
from rollcast.data.records import Array
from rollcast.envs.batch import EpisodeEnd, possible_ends
from rollcast.envs.group_spec import GroupSpec
from rollcast.envs.gymnasium_batch import GymnasiumBatch
from rollcast.envs.raw_score import RawScores, envpool_config
from rollcast.envs.tensor_envs import FINAL_KEYS, FromTensors, as_arrays, autoreset_mode, device_of
from rollcast.runtime.watchdog import watchdog
from rollcast.standalone import wire
from rollcast.standalone.any_api import RAW_RETURN
from rollcast.standalone.generators import derived_seed, find_generators, set_seed
from rollcast.standalone.objects import layers
from rollcast.standalone.rendering import release_gl_context, render_frame
from rollcast.standalone.states import StateAccess, merged, with_own_state

NO_FINAL_OBSERVATION = (
    "{env} resets a slot within step(), and puts no final_observation in info. The observation before an episode's "
    "last step stands in for it. Returns are right, but a learner that bootstraps from it is slightly off."
)
NO_AUTORESET_MODE = (
    "{env} gives a reward or an end in the step after an episode's last, so it seems to reset within step(). Say so: "
    'set metadata["autoreset_mode"] to gymnasium.vector.AutoresetMode.SAME_STEP, or else to NEXT_STEP.'
)


class _InfosBySlot:
    """A batched `info`, read by slot. With `final`, a slot that was reset within the step gives its last episode's."""

    def __init__(self, info: Mapping[str, object], width: int, final: bool) -> None:
        self._info, self._width, self._final = info, width, final

    def __len__(self) -> int:
        return self._width

    def __getitem__(self, slot: int) -> dict[str, Any]:
        values = _info_of(self._info, range(self._width)[slot], self._width)
        if not (self._final and "final_info" in values):
            return values
        return ({RAW_RETURN: values[RAW_RETURN]} if RAW_RETURN in values else {}) | dict(values["final_info"])


def _info_of(info: Mapping[str, Any], slot: int, width: int) -> dict[str, Any]:
    """An entry that has no value for each slot is the same for all."""
    values: dict[str, Any] = {}
    for key, value in info.items():
        if str(key).startswith("_") or key == "final_observation" or (f"_{key}" in info and not info[f"_{key}"][slot]):
            continue
        is_batched = (isinstance(value, list | tuple) or np.ndim(value) > 0) and len(value) == width
        values[key] = (
            _info_of(value, slot, width) if isinstance(value, Mapping) else value[slot] if is_batched else value
        )
    return values


class VectorEnvBatch(GymnasiumBatch):
    """All slots share one vector environment, `envs[0]`. It is seeded once, when it is first reset."""

    seeds_each_slot = can_pause_slots = False

    def __init__(self, spec: GroupSpec, render: bool = False) -> None:
        super().__init__(spec, render)
        self._all_slots = range(self.group.width)
        self._engine: Any = None  # the environment, or an adapter that converts its tensors
        self._mode: AutoresetMode | None = None  # known once an episode has ended
        self._needs_resets = self._resets_in_next_step = False  # as that mode says, but quicker to read
        self._checks_reset_steps = False  # where that mode is only Gymnasium's default
        self.tensor_device = ""
        self._idle_actions = self.action_layout.blank(self.group.width)
        self._no_rewards = np.zeros(self.group.width)
        self._action_axes = (slice(None), *(None for _ in self.action_layout.shape))
        self._ends = possible_ends(self.group.width)
        self._latest, self._empty_infos = self.observations.copy(), self.infos
        self._at_start: Collection[int] = ()  # the slots that the environment has just reset
        self._ended: Collection[int] = ()  # the slots whose episode ended in the last step
        self._batch_steps = 0
        self._last_allowed_steps = np.zeros(self.group.width, int)
        self._frames: Any = None
        self._frames_are_stale = True
        self._last_frames: dict[int, Any] = {}  # by slot
        self._state: Any = None

    def env(self, slot: int, index: int = 0) -> Any:
        return super().env(0)

    def _store(self, observations: Any, info: Mapping[str, object]) -> None:
        layout = self.observation_layout
        if layout.nested:
            layout.put_all(self._latest, observations)
        else:
            self._latest = observations
        if getattr(observations, "dtype", None) is not layout.dtype and self.group.rules != FIRST_RULES:
            layout.check_batch_cast(observations)
        keys, self._frames_are_stale, self._state = self.wanted_info_keys, True, None
        self.infos = self.policy_infos = self._empty_infos
        if info:
            self.policy_infos = _InfosBySlot(info, len(self._all_slots), final=False)
            names = info if keys is None else (*keys, "final_info", RAW_RETURN)
            if wanted := {key: info[key] for name in names for key in (name, f"_{name}") if key in info}:
                self.infos = _InfosBySlot(wanted, len(self._all_slots), final=True)

    @property
    def has_infos(self) -> bool:
        return self.infos is not self._empty_infos

    def ready_slots(self, freed: Collection[int]) -> Collection[int]:
        """Those that the environment has just reset. Their first observations are put in place."""
        if self._needs_resets:
            with contextlib.suppress(Exception):  # `step` tries again, and fails the episodes in play
                self._reset_ended()
        if self._at_start:
            self.observations[...] = self._latest
        return self._at_start

    def reset(self, slot: int, seed: int, index: int) -> None:
        if slot not in self._at_start:
            self.observations[:] = self.reset_all(seed)
        if self.reward_sums:
            self.reward_sums.pop(slot, None)
        if self.group.max_steps:
            self._last_allowed_steps[slot] = self._batch_steps + self.group.max_steps

    def reset_all(self, seed: int) -> Array:
        """Gives every slot's first observation. The seed is used only the first time after a build."""
        watchdog.beats += 1
        is_first = not self._has_been_reset[0]
        if is_first and hasattr(self.env(0), "all_env_ids"):  # EnvPool takes its seed only when it is built
            self.discard(0)
            self.envs[0] = self._build(0, seed)
        if is_first:
            self._engine, self._mode = self.env(0), None
            if envpool_config(self._engine).get("reward_clip") and self.group.rules != FIRST_RULES:
                self._engine = RawScores(self._engine, reward_key="reward")
            # Each slot adds its number to the seed.
            seed %= 2**31 - len(self._all_slots) if self.group.traits.seed_bits == 31 else 2**32
            for path, generator in find_generators(self.env(0), with_unused=False):  # in case it ignores the seed
                if generator not in self.global_generators:
                    set_seed(generator, derived_seed(seed, path))
        self._start_stream(0, seed if is_first else None)
        options = {} if self.group.options is None else {"options": copy.deepcopy(self.group.options)}
        with warnings.catch_warnings(action="ignore"):
            result = self._engine.reset(seed=seed if is_first else None, **options)
        if is_first and (device := device_of(result[0])):
            self._engine, self.tensor_device, result = FromTensors(self._engine, device), device, as_arrays(result)
        self._store(*result)
        self._has_been_reset[0], self._at_start, self._ended = True, self._all_slots, ()
        return np.asarray(self._latest)

    def _reset_ended(self) -> None:
        if self._ended:
            self.global_generators.switch("env", 0)
            mask = np.isin(np.arange(len(self._all_slots)), list(self._ended))
            before = self.policy_infos
            self._store(*self._engine.reset(options={**(self.group.options or {}), "reset_mask": mask}))
            self.policy_infos = [(self.policy_infos if reset else before)[slot] for slot, reset in enumerate(mask)]
            self._at_start, self._ended = self._ended, ()

    def _note_autoreset_mode(self, info: Mapping[str, object]) -> None:
        self._mode = autoreset_mode(self.envs[0], info)
        self._needs_resets = self._mode is AutoresetMode.DISABLED
        self._resets_in_next_step = self._mode is AutoresetMode.NEXT_STEP
        is_known = self.envs[0].metadata.get("autoreset_mode") or hasattr(self.envs[0], "all_env_ids")
        self._checks_reset_steps = self._resets_in_next_step and not is_known

    def _take_finals(self, ended: Collection[int], info: Mapping[str, object]) -> None:
        """The engine has reset these slots within the step."""
        finals = [self._final_observation(slot, info) for slot in ended]
        self.observations[:], self._at_start = self._latest, ended
        for slot, final in zip(ended, finals, strict=True):
            self.observation_layout.put(self.observations, slot, final)

    def _final_observation(self, slot: int, info: Mapping[str, Any]) -> Any:
        layout = self.observation_layout
        finals = next((info[key] for key in FINAL_KEYS if key in info), None)
        if finals is None:
            self.warnings = [NO_FINAL_OBSERVATION.format(env=self.group.env)]
            return layout.split(self.observations[slot : slot + 1])[0]
        return layout.row(finals, slot) if isinstance(finals, Mapping | tuple) else finals[slot]

    def step(self, active: Array, actions: Array) -> tuple[Array, list[EpisodeEnd]]:
        if True not in (is_active := active.tobytes()):
            return self._no_rewards, []
        own_actions = np.where(active[self._action_axes] if actions.ndim > 1 else active, actions, self._idle_actions)
        try:
            if self._needs_resets:
                self._reset_ended()
            if self.global_generators.envs_reach_isolated:
                self.global_generators.switch("env", 0)
            observations, rewards, terminated, truncated, info = self._engine.step(self.action_layout.tree(own_actions))
            self._store(observations, info)
            terminated, truncated = np.asarray(terminated, bool), np.asarray(truncated, bool)
            over = dict.fromkeys((terminated | truncated).nonzero()[0].tolist())  # a set that keeps its order
            if self._checks_reset_steps and any(slot in over or np.any(rewards[slot]) for slot in self._ended):
                raise MisfitError(NO_AUTORESET_MODE.format(env=self.group.env))
            if over and not self._mode:
                self._note_autoreset_mode(info)
            if over and not (self._resets_in_next_step or self._needs_resets):
                self._take_finals(over, info)
            else:
                self.observations[...] = self._latest
                self._at_start = self._ended if self._resets_in_next_step else ()
            self._ended, rewards = over, np.asarray(rewards, np.float64)
            if rewards.ndim != 1:
                rewards = self._one_for_each_slot(rewards)
        except Exception as error:
            self.discard(0)
            return self._no_rewards, [EpisodeEnd(slot, False, False, error) for slot in active.nonzero()[0].tolist()]
        ended: Iterable[int] = self._ended
        if self.group.max_steps:
            self._batch_steps += 1
            truncated = truncated.ravel() | ((self._last_allowed_steps == self._batch_steps) & ~terminated.ravel())
            ended = (terminated.ravel() | truncated).nonzero()[0].tolist()
        ends = self._ends
        is_terminated = terminated.tobytes()
        is_truncated = truncated.tobytes()
        return rewards, [ends[slot][is_terminated[slot]][is_truncated[slot]] for slot in ended if is_active[slot]]

    def _one_for_each_slot(self, rewards: Array) -> Array:
        if rewards.size == len(self._all_slots):
            return rewards.ravel()
        return np.array(list(itertools.starmap(self.add_reward_vector, enumerate(rewards))))

    def own_env(self, slot: int) -> Any:
        """Where the engine only loops over single environments, the slot's own, so that it alone is drawn."""
        engine = self.env(0)
        drawn_by = {type(each).render for each in layers(engine)} - {VectorWrapper.render}
        return engine.unwrapped.envs[slot] if drawn_by == {SyncVectorEnv.render} else engine

    def has_final_state(self, slot: int) -> bool:
        return not (self._mode is AutoresetMode.SAME_STEP and slot in self._ended)

    def render(self, slot: int, final: bool, args: Mapping[str, object]) -> Any:
        if hasattr(env := self.env(0), "all_env_ids"):
            return env.render(env_ids=[slot], **args)[0]
        # A slot may be reset before its final state can be rendered. Its last frame then stands in.
        if not final or self.has_final_state(slot) or slot not in self._last_frames:
            self._last_frames[slot] = self._draw(slot, args)
        return self._last_frames[slot]

    def _draw(self, slot: int, args: Mapping[str, object]) -> Any:
        if (own := self.own_env(slot)) is not self.env(0):
            return render_frame(own, args)
        if self._frames_are_stale:
            self._frames = self._engine.render(**args)
            self._frames_are_stale = False
        return None if self._frames is None else self._frames[slot]

    def state_access(self, slot: int) -> StateAccess | None:
        engine = self.env(0)
        if self.own_env(slot) is not engine:
            return super().state_access(slot)
        return None if with_own_state(engine) is None else _RowOfState(self, slot)

    def whole_state(self) -> Any:
        """The engine's, with arrays for its tensors. It is asked once in a step."""
        if self._state is None:
            self._state = as_arrays(with_own_state(self.env(0)).get_state())
        return self._state

    def set_row(self, slot: int, row: object) -> None:
        def with_row(rows: Array, value: Array) -> Array:
            (rows := np.array(rows))[slot] = value
            return rows

        simulator = with_own_state(self.env(0))
        simulator.set_state(merged(simulator.get_state(), row, with_row))
        self._frames_are_stale = True

    def release(self, slot: int) -> Any:
        self._at_start, self._ended = (), ()
        if slot == 0 and self.envs[0] is not None:
            with contextlib.suppress(Exception):  # it may be broken already
                for each in self._all_slots:
                    release_gl_context(self.own_env(each))
        return super().release(slot)


class _RowOfState(NamedTuple):
    """One slot of an engine whose state has a row for each, as ManiSkill's does."""

    batch: VectorEnvBatch
    slot: int

    def save(self) -> bytes:
        return wire.to_bytes(each_array(itemgetter(self.slot), self.batch.whole_state()))

    def load(self, state: bytes) -> None:
        self.batch.set_row(self.slot, wire.from_bytes(state))
