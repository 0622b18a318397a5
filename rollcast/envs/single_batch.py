"""A batch with one Gymnasium environment in each slot."""

import contextlib
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import compress
from typing import Any

import numpy as np
from gymnasium import spaces

from rollcast.data.arrays import as_array
from rollcast.data.groups import FIRST_RULES, Group, restored_generator
from rollcast.data.records import UNLIMITED, Array
from rollcast.data.success import SUCCESS_KEYS
from rollcast.envs.batch import EpisodeEnd, possible_ends
from rollcast.envs.group_spec import GroupSpec
from rollcast.envs.gymnasium_batch import GymnasiumBatch, Reseeder, close_quietly, own_generators
from rollcast.envs.joint_env import JointEnv
from rollcast.envs.tensor_envs import FINAL_KEYS
from rollcast.errors import InputError
from rollcast.private.libraries import beneath_step_checks, time_limit_of
from rollcast.runtime.watchdog import watchdog
from rollcast.standalone.generators import derived_seed, set_seed
from rollcast.standalone.objects import is_users_code, layers
from rollcast.standalone.rendering import WAS_RESET, CallCounter, render_frame, reset_camera
from rollcast.standalone.signatures import with_switches_guarded
from rollcast.standalone.variables import normalises_observations

SPARES_PER_SLOT = 3
NUMBERS = (float, int, np.number)
AUTORESET_KEYS = frozenset((*FINAL_KEYS, "final_info", WAS_RESET))


def _as_tuples(space: object, action: Any) -> Any:
    """For a MultiDiscrete space, or one for each agent."""
    if isinstance(space, spaces.Dict):
        return {agent: _as_tuples(space[agent], own) for agent, own in action.items()}
    return tuple(action.tolist()) if isinstance(space, spaces.MultiDiscrete) else action


def _as_info(info: object) -> Any:
    if info is not None and not isinstance(info, Mapping):
        raise InputError(f"step() gave the info {info!r:.60}. It must be a dict.")
    return {} if info is None else info


class SingleEnvBatch(GymnasiumBatch):
    """Steps its environments one after another, and seeds each in the ways that the group's traits call for."""

    switches_cases = True

    def __init__(self, spec: GroupSpec, render: bool = False) -> None:
        super().__init__(spec, render)
        group = self.group
        self.built_by_index = spec.is_built_by_index
        # In a stream over cases: each slot's latest, the environments that wait for theirs, and the kinds seen so far.
        self._specs = [spec] * group.width
        self._spare = deque[tuple[str, Any]]()
        self._families = set[str]()
        self._outdated: set[int] = set()  # the slots whose environment is replaced at their next reset
        self._reseeders: dict[int, Reseeder] = {}
        self._last_frames: dict[int, Any] = {}
        # By slot: the layer whose `step` is called, its step limit, and the batch step that truncates its episode.
        self._stepped_layers: list[Any] = [None] * group.width
        self._step_limits = [UNLIMITED] * group.width
        self._last_steps = [UNLIMITED] * group.width
        self._now = 0
        self._slots = list(range(group.width))
        self._ends = possible_ends(group.width)
        self._rewards = np.zeros(group.width)
        self._reward_items: Any = self._rewards.data  # setting an item of a view takes half as long
        self._steps_to_check = 2  # the first steps show whether observations fit; checking all would be slow
        self.given_observations = [None] * group.width
        self._has_first_rules = group.rules == FIRST_RULES
        self._casts_may_lose = self.observation_layout.has_whole_numbers and not self._has_first_rules
        self._resets: dict[int, tuple[CallCounter, int]] = {}  # by slot: with their count when its episode began

    def build(self, slot: int) -> None:
        if not (self.built_by_index or self.group.traits.fresh):  # `reset` builds those
            self.env(slot)

    def is_built(self, slot: int) -> bool:
        return self.envs[slot] is not None

    @property
    def has_infos(self) -> bool:
        return any(self.infos)

    def is_user_defined(self) -> bool:
        """Whether the environment's class is the user's own, and no package's."""
        env = self.env(0).unwrapped
        return is_users_code(type(getattr(env.env, "unwrapped", env.env) if isinstance(env, JointEnv) else env))

    def normalises_observations(self) -> bool:
        return normalises_observations(self.env(0))

    @contextlib.contextmanager
    def counting_steps(self) -> Iterator[Callable[[], int]]:
        """Gives a function that counts the simulator's own steps in slot 0."""
        counter = CallCounter(layers(self.env(0))[-1], "step")
        yield lambda: counter.calls
        counter.remove()

    def shows_next_episode(self, slot: int) -> bool:
        counter, calls = self._resets.get(slot, (None, 0))
        return bool(counter and counter.calls > calls) or not AUTORESET_KEYS.isdisjoint(self.infos[slot])

    def step_limit(self) -> int | None:
        env = self.env(0)
        return time_limit_of(env) or (env.step_limit if isinstance(env, JointEnv) else None)

    def reset(self, slot: int, seed: int, index: int) -> None:
        group = self.group
        if self.built_by_index or group.traits.fresh or (slot in self._outdated and not group.in_order):
            self.discard(slot)
            self.envs[slot] = self._build(index, seed if group.traits.fresh else group.build_seed)
        is_seeded = group.seeded or not self._has_been_reset[slot]
        self.episodes_begun += 1
        options = self.options_for(index)
        options = with_switches_guarded(options) if options and not self._has_first_rules else options
        self.reset_with(slot, seed if is_seeded else None, options, index)

    def reset_for(self, spec: GroupSpec, slot: int, seed: int, index: int) -> None:
        if spec.env_key != self._specs[slot].env_key:
            self._exchange(slot, spec)
        self._specs[slot], own = spec, (self.group, self.source, self.built_by_index)
        self.group, self.source, self.built_by_index = spec.group, spec.env, spec.is_built_by_index
        try:
            self.reset(slot, seed, index)
        finally:
            self.group, self.source, self.built_by_index = own

    def _exchange(self, slot: int, spec: GroupSpec) -> None:
        """Sets the slot's environment aside, since a build may cost many episodes, and takes one that fits."""
        if spec.env_family not in self._families:
            self._families.add(spec.env_family)
            self.global_generators.search("env", spec.env.code_of(spec.group))
            self.global_generators.isolate("env", spec.group.traits.global_generators)
        if slot in self._outdated or len(self.envs) == 1 or self._specs[slot].is_built_by_index:
            self.discard(slot)
        elif (env := self.release(slot)) is not None:
            self._spare.append((self._specs[slot].env_key, env))
        if (place := next((n for n, (key, _) in enumerate(self._spare) if key == spec.env_key), None)) is not None:
            self.envs[slot] = self._spare[place][1]
            del self._spare[place]
        self._close_spares(keeping=SPARES_PER_SLOT * len(self.envs))

    def _close_spares(self, keeping: int = 0) -> None:
        while len(self._spare) > keeping:
            close_quietly(self._spare.popleft()[1])

    def group_of(self, slot: int) -> Group:
        return self._specs[slot].group if self._specs[slot].group.is_mixed else self.group

    def close(self) -> None:
        self._close_spares()
        super().close()

    def reset_with(self, slot: int, seed: int | None, options: dict[str, Any] | None, index: int) -> None:
        """Resets the slot's environment with exactly this seed and these options."""
        watchdog.beats += 1
        self.reward_sums.pop(slot, None)
        is_first_reset, self._has_been_reset[slot] = not self._has_been_reset[slot], True
        try:
            env, traits = self.env(slot, index) if is_first_reset else self.envs[slot], self.group.traits
            if self.global_generators.envs_reach_isolated:
                self._start_stream(slot, seed)
            if seed is not None and (traits.calls_seed or traits.reseeded_generators) and not self.group.in_order:
                self._reseeders.setdefault(slot, Reseeder(env, self.global_generators)).seed(traits, seed)
            layer = env if is_first_reset else self._stepped_layers[slot]
            if layer is env and options is None:
                result = env.reset(seed=seed)
            else:  # as the wrappers above it would call it
                result = layer.reset(seed=seed, options=options)
            if is_first_reset:
                self._choose_stepped_layer(slot, env)
            self._last_steps[slot] = self._now + self._step_limits[slot]
            if type(result) is not tuple or len(result) != 2 or not isinstance(result[1], dict):
                raise InputError(
                    f"reset() gave a {type(result).__name__}. It must return (observation, info), where info is a dict."
                )
            self.given_observations[slot], self.infos[slot] = result
            layout = self.observation_layout
            (layout.put_checked if is_first_reset else layout.put)(self.observations, slot, result[0])
            if is_first_reset:
                self._note_types(result[0])
            if self._casts_may_lose:
                for error in layout.lossy_rows(self.given_observations, self.observations, (slot,)).values():
                    raise error
            if self.renders:
                self._own_generators.pop(slot, None)  # a reset may replace them
                reset_camera(env)
                self._count_resets(slot, env)
        except Exception:
            self._give_up(slot)
            raise

    def _give_up(self, slot: int) -> None:
        """After an error. A run in order goes on with its one copy, as a loop that catches the error would."""
        if not self.group.in_order:
            self.discard(slot)
        elif self._stepped_layers[slot] is None:
            self._has_been_reset[slot] = False

    def _note_types(self, observation: object) -> None:
        if not (self._casts_may_lose or self._has_first_rules or self.observation_layout.has_types_of(observation)):
            self._casts_may_lose = True

    def _count_resets(self, slot: int, env: object) -> None:
        counter = self._resets[slot][0] if slot in self._resets else CallCounter(layers(env)[-1], "reset")
        self._resets[slot] = counter, counter.calls

    def _choose_stepped_layer(self, slot: int, env: object) -> None:
        """TimeLimit and OrderEnforcing cost 5% of a cheap step, so `step` does their job where nobody looks at them."""
        layer, limit = (env, None) if self.renders else beneath_step_checks(env)
        self._stepped_layers[slot] = layer
        self._step_limits[slot] = UNLIMITED if limit is None else limit

    def reset_from_generator(self, slot: int, state: Sequence[int], index: int) -> None:
        """Begins an episode that had no seed, from the state that `np_random` had before it."""
        if self.built_by_index:
            self.discard(slot)
        self.env(slot, index).unwrapped.np_random = restored_generator(state)
        self.reset_with(slot, None, None, index)

    def reseed(self, slot: int, seed: int) -> None:
        env = self.env(slot)
        for path, generator in own_generators(env, self.global_generators, with_unused=False).items():
            set_seed(generator, derived_seed(seed, path))
        self._start_stream(slot, seed)
        self._outdated.add(slot)  # `reset` need not seed all of those again

    def step(self, active: Array, actions: Array) -> tuple[Array, list[EpisodeEnd]]:
        # This is the hot loop, so it works on local variables.
        envs, last_steps, observations, infos = self._stepped_layers, self._last_steps, self.observations, self.infos
        values, given = self._action_values(actions), self.given_observations
        now = self._now = self._now + 1
        convert: Any = self.observation_layout.parts if self.observation_layout.nested else None
        if self._steps_to_check:
            convert = self._checked
            self._steps_to_check -= 1
        rewards, ends, slots = self._reward_items, [], self._slots
        if False in (is_active := active.tobytes()):
            slots = list(compress(slots, is_active))
            last_steps[:] = [last + 1 - steps for last, steps in zip(last_steps, is_active, strict=True)]
            self._rewards.fill(0)  # as the caller of `make_vec` expects
        generators, has_streams = self.global_generators, self.global_generators.any_isolated_for_envs
        if generators.envs_reach_isolated and not has_streams:
            generators.switch("env", 0)  # away from the policy's stream
        for slot in slots:
            watchdog.beats += 1
            if has_streams:
                generators.switch("env", slot)
            try:
                observation, reward, terminated, truncated, info = envs[slot].step(values[slot])
                infos[slot] = info if type(info) is dict else _as_info(info)
                observations[slot], given[slot] = convert(observation) if convert else observation, observation
                rewards[slot] = reward if type(reward) is float else self._as_number(slot, reward)
                if terminated or truncated or last_steps[slot] <= now:
                    ends.append(self._ends[slot][bool(terminated)][bool(truncated) or last_steps[slot] <= now])
                    if getattr(observation, "dtype", None) is not observations.dtype:
                        self._note_types(observation)
                    if infos[slot] and not AUTORESET_KEYS.isdisjoint(infos[slot]):
                        self._take_finals_from_info(slot)
            except Exception as error:
                ends.append(EpisodeEnd(slot, False, False, self._explained(error)))
                rewards[slot] = 0.0
                self._give_up(slot)
        return self._rewards, self._with_lossy_casts_failed(slots, ends) if self._casts_may_lose else ends

    def _action_values(self, actions: Array) -> list[Any]:
        values, space = self.action_layout.split(actions), self.action_layout.space
        return [_as_tuples(space, value) for value in values] if self.group.traits.tuple_actions else values

    def _take_finals_from_info(self, slot: int) -> None:
        """A wrapper has reset the environment within this step, and has put what the step gave into `info`."""
        info = self.infos[slot]
        if self._has_first_rules:
            return
        if isinstance(info.get("final_info"), Mapping):
            outer = {key: value for key, value in info.items() if key not in SUCCESS_KEYS}  # they are the reset's
            self.infos[slot] = outer | dict(info["final_info"])
        for key in FINAL_KEYS:
            if info.get(key) is not None:
                self.observation_layout.put(self.observations, slot, info[key])
                self.given_observations[slot] = info[key]

    def _explained(self, error: Exception) -> Exception:
        is_from_the_cast = isinstance(error, OverflowError) and error.__traceback__ and not error.__traceback__.tb_next
        return self.observation_layout.lossy_cast(str(error)) if is_from_the_cast else error

    def _with_lossy_casts_failed(self, slots: Collection[int], ends: list[EpisodeEnd]) -> list[EpisodeEnd]:
        if ends and (failed := {end.slot for end in ends if end.error}):
            slots = [slot for slot in slots if slot not in failed]
        if not (lossy := self.observation_layout.lossy_rows(self.given_observations, self.observations, slots)):
            return ends
        errors = [EpisodeEnd(slot, False, False, error) for slot, error in lossy.items()]
        return [end for end in ends if end.slot not in lossy] + errors

    def _as_number(self, slot: int, reward: object) -> float:
        if isinstance(reward, NUMBERS):
            return float(reward)
        parts = as_array(reward)
        if not parts.size or parts.dtype.kind not in "biuf":
            raise InputError(f"step() gave the reward {reward!r}. It must be a number, or a vector of numbers.")
        return self.add_reward_vector(slot, parts) if parts.size > 1 else float(parts.item())

    def _checked(self, observation: object) -> Any:
        self.observation_layout.put_checked(batch := self.observation_layout.blank(1), 0, observation)
        self._note_types(observation)
        return batch[0]

    def start_rendering(self) -> None:
        if not self.renders:  # an environment takes its render mode when it is built
            self._close_spares()
            self.renders, self._outdated = True, set(filter(self.is_built, range(len(self.envs))))

    def render(self, slot: int, final: bool, args: Mapping[str, object]) -> Any:
        env = self.env(slot)
        drawn = render_frame(env, args)
        if isinstance(drawn, list) and str(env.render_mode).endswith("_list"):  # all frames since the last call
            drawn = self._last_frames[slot] = drawn[-1] if drawn else self._last_frames.get(slot)
        return drawn

    def release(self, slot: int) -> Any:
        self._outdated.discard(slot)
        if slot in self._resets:
            self._resets.pop(slot)[0].remove()
        self.episodes_begun = 0
        self._stepped_layers[slot] = None
        self._reseeders.pop(slot, None)
        self._last_frames.pop(slot, None)
        return super().release(slot)
