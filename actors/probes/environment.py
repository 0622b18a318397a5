"""Finds out, from a few short episodes, what an environment needs for its episodes to be distinct and to repeat.

The probe keeps one copy alive at a time, except in `try_second_copy`.
"""

import contextlib
import functools
from dataclasses import replace
from typing import Any

import numpy as np

from rollcast.actors.playback import Playback
from rollcast.actors.probes.short_episodes import STEPS, ShortEpisodes, raise_bad_input, two_slots
from rollcast.data.arrays import is_tensor
from rollcast.data.groups import episode_seeds, generator_state, uses_index
from rollcast.envs.group_spec import GroupSpec
from rollcast.envs.gymnasium_batch import own_generators, seed_method
from rollcast.envs.kinds import open_batch
from rollcast.envs.single_batch import SingleEnvBatch
from rollcast.errors import InputError, brief
from rollcast.policies.copying import state_digest
from rollcast.standalone.generators import NP_RANDOM, get_state, set_state
from rollcast.standalone.objects import layers, walk
from rollcast.standalone.variables import kept_numbers, own_attributes, own_copy

EPISODES, FEW_EPISODES, SECONDS = 10, 3, 0.5  # for each series. Each episode is played twice
LONG_EPISODES, LONG_STEPS = 30, 300  # where short episodes are all alike
LONG_SECONDS = 0.03  # for one episode of a user-defined environment
SIGNED_LIMIT = 2**31
REPEATED = "a short trial showed that episodes repeat from their seeds, for {steps} steps"
LEAKS = "state survives reset(), so each episode gets a new environment (if it is meant to, give --in-order)"
ONE_OBJECT = (
    "{env} gives the same object at each call, and its episodes do not repeat from their seeds. Build a new one "
    "in the function, or give the object itself, which is copied. To play that one object, give --envs-per-worker 1."
)
REBUILT = "only the constructor makes episodes differ, so each episode gets a new environment"
UNSEEDED = "the same seed and actions do not give the same episode, so runs will not repeat"
COPIES = "an episode depends on earlier resets and not on its seed, so all copies play the same series of episodes"
IN_ORDER = "the episodes before each one are replayed first, since one copy plays them in order"
SHARED = "copies of the environment share state, so each worker has one"
FROM_NP_RANDOM = "episodes repeated from the state of np_random, in a short probe"
NOT_FROM_NP_RANDOM = "episodes do not repeat from np_random alone. That slows each step: see best=0 and rank_every"


class HistoryProbe:
    """Tells a list of tasks or a counter, which must be played in order, from state that leaks."""

    def __init__(
        self, batch: SingleEnvBatch, episodes: ShortEpisodes, seeds: list[int], count: int, is_user_defined: bool
    ) -> None:
        """A series has `count` episodes."""
        self._batch, self._episodes, self._seeds = batch, episodes, seeds
        self._count, self._is_user_defined = count, is_user_defined

    def _starts(self) -> list[Playback]:
        """Where a new copy starts, time after time, from one seed."""
        steps, self._episodes.steps = self._episodes.steps, 0
        starts = self._episodes.series_in_a_new_copy(self._seeds[:1] * self._count * 2)
        self._episodes.steps = steps
        return starts

    def start_moves(self) -> bool:
        """Whether resets with one seed start in clearly different places."""
        starts = self._starts()
        return any(self._episodes.clearly_differ(start, starts[0]) for start in starts if start.fingerprints)

    def starts_follow_a_list(self) -> bool:
        """For an environment whose steps do not repeat."""
        starts = self._starts()
        return (
            self.start_moves()
            and self._episodes.same(self._starts(), starts)
            and self._episodes.same(self._starts(), starts)
        )

    def repeats_from_the_first_variables(self) -> bool:
        """Whether new copies play alike once the globals and class attributes are as they were at first."""
        both = []
        for _ in range(2):
            self._episodes.close()
            self._batch.variables.restore()
            both.append(self._episodes.play_series(self._seeds[: self._count]))
        return self._episodes.same(*both)

    def follows_the_episode_count(self, first: Playback) -> bool:
        """Whether an episode depends on how many came before it, whatever their seeds and their actions were."""
        counts = (2, 1)  # a list of two tasks is back at its start after two
        lengths = (1, self._episodes.steps)
        return any(self._depends_only_on_count(first, count, length) for count in counts for length in lengths)

    def _depends_only_on_count(self, first: Playback, count: int, earlier_steps: int) -> bool:
        episodes = self._episodes
        steps = self._episodes.steps
        later = list[Playback]()
        for actions, earlier in enumerate((self._seeds[1:3], self._seeds[3:5])):
            episodes.steps = earlier_steps
            episodes.choose_actions(actions)
            self._episodes.series_in_a_new_copy(earlier[:count])
            episodes.steps = steps
            episodes.choose_actions(0)
            later.append(episodes.play(self._seeds[0]))
            # Box2D solves its contacts in an order that depends on the count, but that is no other task.
            if not (episodes.clearly_differ if self._is_user_defined else _rewards_are_far_apart)(later[0], first):
                return False
        return episodes.same(later[:1], later[1:])

    def has_a_counter(self, first: Playback) -> bool:
        """Whether all that survives a reset is counts, such as of wins, of visits, or of tasks that were solved."""
        episodes = self._episodes
        seeds = self._seeds[: self._count]
        tallies = list[dict[str, int | None]]()
        episodes.close()
        env = self._batch.env(0)
        attributes = functools.partial(own_attributes, env, with_wrappers=True)
        at_first = {path: own_copy(getattr(holder, name)) for holder, name, path in attributes()}
        for seed in [*seeds, *seeds]:
            tallies.append({path: _tally(getattr(holder, name)) for holder, name, path in attributes()})
            episodes.play(seed)
        counters = [path for path, value in at_first.items() if _counts_up([each.get(path) for each in tallies], value)]
        if not counters or episodes.same([episodes.play(seeds[0])], [first]):
            return False
        for holder, name, path in attributes():
            if path in counters:
                object.__setattr__(holder, name, at_first[path])
        return episodes.same([episodes.play(seeds[0])], [first])


def _tally(value: Any) -> int | None:
    if isinstance(value, set):
        return len(value)
    counts = value.values() if isinstance(value, dict) else [value]
    return sum(counts) if all(isinstance(each, int | np.integer) for each in counts) else None


def _counts_up(tallies: list[Any], value: object) -> bool:
    """A lone number that jumps is more likely a position."""
    rises = set() if None in tallies else set(np.diff(tallies))
    return bool(rises - {0}) and min(rises) >= 0 and (max(rises) == 1 or isinstance(value, dict | set))


def _rewards_are_far_apart(one: Playback, other: Playback) -> bool:
    if len(one.rewards) != len(other.rewards):
        return True
    return not np.allclose(one.rewards, other.rewards, rtol=0, atol=0.1 * np.abs(one.rewards).max(initial=0))


def _mutable_parts(batch: SingleEnvBatch, slot: int) -> dict[int, object]:
    """By id: those of a slot's info and observation that a policy gets with no copy taken at the step."""
    in_info = (each for _, each in walk(batch.infos[slot]) if isinstance(each, np.ndarray | list | dict))
    observed = (
        each for _, each in walk(batch.given_observations[slot]) if isinstance(each, list | dict) or is_tensor(each)
    )
    return {id(each): each for each in (*in_info, *observed)}


class EnvProbe:
    """Probes a single Gymnasium environment. Each check adds to `traits`, and explains in `reason` or `warnings`."""

    def __init__(self, spec: GroupSpec, env: object = None, thorough: bool = True) -> None:
        """`env` is a copy that has been built already."""
        self.traits, self._spec = spec.group.traits, spec
        batch = open_batch(two_slots(spec))
        assert isinstance(batch, SingleEnvBatch)
        self.batch = batch
        self.batch.envs[0], self.episodes = env, ShortEpisodes(self.batch)
        self.reason, self.warnings = "", list[str]()
        self.traces: list[Playback] = []  # of the latest series, for later checks to compare with
        self._count = EPISODES if thorough and not self.batch.built_by_index else FEW_EPISODES
        self._thorough = thorough
        self._repeats = self._alike = False
        self._global_generators = self.batch.global_generators

    @property
    def seeds(self) -> list[int]:
        """The first is one that a signed 32-bit number cannot hold, unless the simulator has refused such."""
        seeds = episode_seeds(0, "probe", np.arange(2 * LONG_EPISODES), self.traits.seed_bits).tolist()
        return [max(seeds), *sorted(set(seeds) - {max(seeds)}, key=seeds.index)]

    def _note(self, **traits: Any) -> None:
        """Later resets and builds follow what is noted."""
        self.traits, self.batch.group = replace(self.traits, **traits), self.batch.group.with_traits(**traits)

    def check_seeding(self, may_reseed: bool = True, may_rebuild: bool = True) -> None:
        """`may_reseed` allows seeding the instance other than by `reset`, and `may_rebuild` a new one each time."""
        env = self.batch.envs[0]
        self._is_user_defined = env is not None and self.batch.is_user_defined()
        generators = own_generators(env, self._global_generators, with_unused=False) if env is not None else {}
        self._states_when_built = {name: get_state(generator) for name, generator in generators.items()}
        with self._global_generators.watching() as drawn:
            self._play_both_ways(first_time=True)
        self._note(has_own_numbers=self.batch.is_built(0) and bool(kept_numbers(self.batch.env(0))))
        if drawn:
            self._isolate(drawn)
        with self._global_generators.watching():
            if may_reseed:
                self._try_reseeding()
            self.reason = REPEATED.format(steps=self.episodes.steps)
            if env is not None and self.batch.normalises_observations():
                self._note(order="statistics")
            elif not self._repeats:
                self._diagnose(may_rebuild)
            elif self._alike:
                self._explain_alike(may_rebuild)
        self._warn_of_blank_observations()

    def _play_both_ways(self, first_time: bool = False) -> None:
        """Plays a series of seeds forwards and then backwards, in one copy."""
        episodes, seeds = self.episodes, self.seeds
        episodes.samples.clear()
        traces = [episodes.play(seeds[0])]
        if traces[0].error and first_time:
            self._find_interface()
            return self._play_both_ways()
        if first_time and self._is_user_defined and len(traces[0].rewards) == STEPS:
            # Such tasks are mostly cheap, and often show their outcome only at the end.
            episodes.steps = int(np.clip(LONG_SECONDS / max(episodes.step_seconds, 1e-9), STEPS, LONG_STEPS))
            return self._play_both_ways()
        traces += episodes.play_series(seeds[1 : self._count], SECONDS, least=FEW_EPISODES - 1)
        raise_bad_input(traces)
        self.traces = traces
        self._repeats = episodes.same(episodes.play_series(seeds[: len(traces)][::-1])[::-1], traces)
        by_index = uses_index([self._spec.group.env_args, self._spec.group.options])
        self._alike = self._repeats and episodes.all_alike(traces) and not by_index
        if self._alike and self._count != LONG_EPISODES:  # chance may come in later, or seldom
            affordable = SECONDS / FEW_EPISODES / max(episodes.step_seconds, 1e-9)
            self._count, episodes.steps = LONG_EPISODES, int(np.clip(affordable, episodes.steps, LONG_STEPS))
            self._play_both_ways()
        return None

    def _find_interface(self) -> None:
        """After an error: whether the environment returns what the old API did, or refuses large seeds."""
        episodes = self.episodes
        small = [seed % SIGNED_LIMIT for seed in self.seeds[:FEW_EPISODES]]

        def first_step_works() -> bool:
            return any(episodes.play(seed).rewards for seed in small)

        if not self.traits.old_api and not first_step_works():
            episodes.close()
            self._note(old_api=True)
        if self.traits.seed_bits == 32 and not any(episodes.play(seed + SIGNED_LIMIT).fingerprints for seed in small):
            self._note(seed_bits=31 if all(episodes.play(seed).fingerprints for seed in small) else 32)
        episodes.close()

    def _isolate(self, names: list[str]) -> None:
        self._note(global_generators=(*self.traits.global_generators, *names))
        if not self._global_generators.may_reseed:
            return
        # If its episodes repeated before anything was seeded for it, it seeds the generators itself.
        self._note(seeds_global_generators=self._repeats and not self._alike)
        self._global_generators.isolate("env", names)
        with self._global_generators.watching() as drawn:
            self._play_both_ways()
            self._note(steps_draw_globally=self._steps_draw_globally())
        if drawn:
            self._isolate(drawn)

    def _steps_draw_globally(self) -> bool:
        states: list[list[Any]] = []

        def keep_states() -> None:
            states.append([get_state(generator) for _, generator in self._global_generators.isolated("env")])

        self.episodes.play(self.seeds[0], keep_states)
        keep_states()
        return states[0] != states[-1]

    def _try_reseeding(self) -> None:
        """Seeds the generators that `reset(seed=)` leaves alone, and calls `seed()` if the seed seems to be ignored."""
        seems_ignored = self._alike or not self._repeats
        names = self._generators_not_following_the_seed()
        self._note(reseeded_generators=names if seems_ignored else tuple(filter(self._may_be_reseeded, names)))
        if seems_ignored and (env := self.batch.envs[0]) is not None and (method := seed_method(env)):
            with contextlib.suppress(Exception):  # it may be a stub
                method(self.seeds[0] % SIGNED_LIMIT)
                self._note(calls_seed=True)
                with contextlib.suppress(Exception):
                    self._note(seed_bits=31)
                    method(SIGNED_LIMIT + 1)
                    self._note(seed_bits=self._spec.group.traits.seed_bits)
        if seems_ignored and (self.traits.reseeded_generators or self.traits.calls_seed):
            self._play_both_ways()

    def _may_be_reseeded(self, name: str) -> bool:
        """Where episodes repeat as they are: false for a generator that fixes the task, such as its map."""
        episodes, batch = self.episodes, self.batch
        generator = own_generators(batch.env(0), self._global_generators, with_unused=False).get(name)
        if generator is None:
            return True
        before = get_state(generator)
        episodes.play(self.seeds[0])
        if get_state(generator) != before:
            return True
        if before != self._states_when_built.get(name, before):  # it was drawn on once, and never again
            return False
        self._note(reseeded_generators=(name,))
        changes_nothing = episodes.same([episodes.play(self.seeds[0])], self.traces[:1])
        self._note(reseeded_generators=())
        set_state(generator, before)
        return changes_nothing

    def _states_after_reset(self, seed: int, index: int) -> dict[str, Any]:
        batch = self.batch
        batch.reset(0, seed, index)
        generators = own_generators(batch.env(0), self._global_generators, with_unused=False)
        states = {
            name: get_state(each) for name, each in (*generators.items(), *self._global_generators.isolated("env"))
        }
        return {NP_RANDOM: None} | states

    def _generators_not_following_the_seed(self) -> tuple[str, ...]:
        seed, other = self.seeds[:2]
        other_index = int(self.batch.built_by_index)
        try:
            starts = (seed, 0), (other, other_index), (seed, 0)
            first, between, again = (self._states_after_reset(*start) for start in starts)
        except Exception:
            return ()
        shared = {name for name, _ in self._global_generators.isolated("env")}
        return tuple(
            name for name in first if name not in shared and not first[name] == again.get(name) != between.get(name)
        )

    def _diagnose(self, may_rebuild: bool) -> None:
        """Why a seed gave two different episodes."""
        episodes, count = self.episodes, len(self.traces)
        seeds, other_seeds = self.seeds[:count], self.seeds[count : 2 * count]
        series, history = episodes.series_in_a_new_copy(seeds), self._history()
        if not episodes.same(self.episodes.series_in_a_new_copy(seeds), series):
            if history.repeats_from_the_first_variables() or history.starts_follow_a_list():
                self._note_series()
            else:
                self._give_up(UNSEEDED, "unrepeatable")
        elif episodes.same(self.episodes.series_in_a_new_copy(other_seeds), series) and not self.batch.built_by_index:
            if not (may_rebuild and self._try_rebuilding(with_seed_argument=True)):
                self._note_series()
        elif history.start_moves() or history.follows_the_episode_count(series[0]):
            self._note_series()
        elif not may_rebuild or history.has_a_counter(series[0]):
            self._note(order="leak")
        else:
            self._note(fresh=True)
            self.reason, self.traces = LEAKS, episodes.play_series(seeds[:1])

    def _history(self) -> HistoryProbe:
        return HistoryProbe(self.batch, self.episodes, self.seeds, len(self.traces), self._is_user_defined)

    def _note_series(self) -> None:
        if self.batch.built_by_index or self.traits.fresh:  # no copy plays two episodes, so the series is in a global
            self._give_up(COPIES, "copies")
        else:
            self._note(order="series")

    def check_order(self, is_asked: bool) -> None:
        """Whether the one copy of a run in order repeats. As in a plain loop, only `reset` is given its seeds."""
        self._note(order=self.traits.order or ("asked" if is_asked else ""))
        if not self.traits.order:
            return
        traits = self.traits
        self._note(calls_seed=False, reseeded_generators=())
        with self._global_generators.watching():
            repeats = self._history().repeats_from_the_first_variables()
        self._note(calls_seed=traits.calls_seed, reseeded_generators=traits.reseeded_generators)
        if repeats:
            self.reason = IN_ORDER
        else:
            self._give_up(UNSEEDED, "unrepeatable")

    def leave_order_to_the_caller(self) -> None:
        """The copies of `make_vec` play side by side in any case."""
        if self.traits.order == "series":
            self._give_up(COPIES, "copies")
        elif self.traits.order:
            self._give_up(UNSEEDED, "unrepeatable")
        self._note(order="")

    def measure_frame_skip(self) -> None:
        """Counts the simulator's steps in one step of its wrappers."""
        batch = self.batch
        with contextlib.suppress(Exception), self._global_generators.watching():
            batch.reset(0, self.seeds[0], 0)
            with batch.counting_steps() as steps:
                before = steps()
                batch.step(np.array([True, False]), batch.action_layout.blank(2))
                self._note(frame_skip=max(1, steps() - before))

    def check_constructor_draws(self) -> None:
        """Every copy is built from the same global seed. If that seed matters, the run shows only one such build."""
        build_seed = self._spec.group.build_seed or 0
        self.batch.group = replace(self.batch.group, build_seed=build_seed + 1)
        with self._global_generators.watching():
            if not self.episodes.same(self.episodes.series_in_a_new_copy(self.seeds[:1]), self.traces[:1]):
                self._note(caveat="one build")
        self.batch.group = replace(self.batch.group, build_seed=build_seed)
        self.episodes.close()

    def _give_up(self, reason: str, caveat: str) -> None:
        self.reason = reason
        self._note(replay_problem=reason, caveat=caveat)

    def _try_rebuilding(self, with_seed_argument: bool) -> bool:
        """Whether episodes differ once each gets a new copy, built with its seed. If so, that is kept."""
        episodes, seeds = self.episodes, self.seeds[:EPISODES]
        self._note(fresh=True, seed_argument=with_seed_argument and self._spec.env.takes_seed())
        traces = [episodes.play(seeds[0])]
        for seed in seeds[1 : len(self.traces)]:
            traces.append(episodes.play(seed))
            if not episodes.all_alike(traces):
                break
        if episodes.all_alike(traces) or not all(trace.rewards for trace in traces):
            self._note(fresh=False, seed_argument=False)
            episodes.close()
            return False
        self.reason, self.traces = REBUILT, traces
        if not episodes.same(episodes.play_series(seeds[: len(traces)]), traces):
            self._give_up(UNSEEDED, "unrepeatable")
        return True

    def _explain_alike(self, may_rebuild: bool) -> None:
        """Every seed gave the same episode. That is in order only for a task that has no randomness."""
        may_draw = self.batch.constructor_draws or self._states_when_built or self.traits.width > 1
        if may_rebuild and self._thorough and may_draw and self._try_rebuilding(with_seed_argument=False):
            return
        reseeded = {*self.traits.reseeded_generators, *self.traits.global_generators}
        first, second = (self._states_after_reset(seed, 0) for seed in self.seeds[:2])
        overwritten = any(first.get(name) and first[name] == second.get(name) for name in reseeded)
        self._note(caveat="one draw" if overwritten or self._spec.env.takes_seed() else "alike")

    def _warn_of_blank_observations(self) -> None:
        cameras = self.batch.observation_layout.camera_places
        fingerprints = [each for trace in self.traces for each in trace.fingerprints.values()]
        if cameras.any() and fingerprints and not np.array(fingerprints)[:, cameras].any():
            self.warnings.append(
                f"In {self._spec.group.env}, every image observation in a short probe was blank (all black)."
            )

    def try_second_copy(self, may_rebuild: bool) -> str:
        """Plays two copies side by side. Gives the reason why a process must hold only one, if there is any."""
        episodes, seeds = self.episodes, self.seeds
        pairs = [{0: seeds[n], 1: seeds[n + 1]} for n in range(len(self.traces) - 1)][:FEW_EPISODES]
        try:
            with self._global_generators.watching():
                is_one_object = layers(self.batch.env(0))[-1] is layers(self.batch.env(1))[-1]
                for place, pair in enumerate(pairs or [{0: seeds[0], 1: seeds[0]}]):
                    together, alone = episodes.play_together({**pair}), self.traces[place : place + 2]
                    if together[1].error and not together[1].fingerprints and alone[-1].fingerprints:
                        raise together[1].error
                    if not (self.traits.replay_problem or self.traits.order) and not episodes.same(
                        together, (alone * 2)[:2]
                    ):
                        return self._explain_difference(pair, alone, may_rebuild)
                    if not is_one_object and self._slots_share_a_buffer():
                        return SHARED
                    if episodes.step_seconds * episodes.steps > SECONDS:
                        break
        except Exception as error:
            cause = brief(error).splitlines()[-1]
            episodes.close()
            return (
                f"a second copy cannot be built or reset beside the first ({cause}), so each worker has one. "
                "If the whole machine allows only one, run with --workers 1"
            )
        finally:
            self.batch.discard(1)
        if is_one_object and self.traits.replay_problem:
            raise InputError(ONE_OBJECT.format(env=self._spec.group.env))
        return ""

    def _slots_share_a_buffer(self) -> bool:
        """Whether each slot's step would overwrite what the other's has given, as in a class's own array."""
        first, second = self.batch.infos
        if first and first is second:  # a flag in it may change only at the end
            return True
        one, other = (_mutable_parts(self.batch, slot) for slot in (0, 1))
        if not (shared := [one[key] for key in one.keys() & other.keys()]):
            return False
        states = [state_digest(shared)]
        self.episodes.play(self.seeds[-1], lambda: states.append(state_digest(shared)))
        return any(state != states[0] for state in states)

    def _explain_difference(self, pair: dict[int, int], alone: list[Playback], may_rebuild: bool) -> str:
        episodes = self.episodes
        episodes.close()
        if episodes.same([episodes.play(pair[1])], alone[-1:]):
            return SHARED
        in_a_new_copy = episodes.play(pair[1])
        is_steady = episodes.same([episodes.play(pair[1])], [in_a_new_copy])
        self._note(copies_differ=is_steady and episodes.clearly_differ(in_a_new_copy, alone[-1]))
        self._diagnose(may_rebuild)
        return ""

    def check_replay_without_seeds(self) -> None:
        """For a vector environment's episodes, which can be replayed only from the state of `np_random`."""
        episodes, batch = self.episodes, self.batch
        self.reason = FROM_NP_RANDOM
        self._note(replay_problem="")
        with self._global_generators.watching():
            episodes.play(self.seeds[0])
            for _ in range(len(self.traces)):
                state = generator_state(batch.env(0).unwrapped.np_random)
                played = episodes.play(functools.partial(batch.reset_with, seed=None, options=None, index=0))
                batch.discard(1)
                from_state = functools.partial(batch.reset_from_generator, state=state, index=0)
                if not (any(state) and episodes.same(episodes.play_together({1: from_state}), [played])):
                    self.reason = NOT_FROM_NP_RANDOM
                    self._note(replay_problem=self.reason)
                    break
        batch.discard(1)
