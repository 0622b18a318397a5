"""The rules that every EnvBatch keeps. To check a new kind, add a line to KINDS.

Each line's environment plays `toys.Counter`'s episodes, gives its step count as info["t"], fails at the step that its
argument `fails_at` names, and adds the reset option `bonus` to each reward.
"""

import contextlib
import sys
from dataclasses import replace

import numpy as np
import pytest
from array_batch import ArrayBatch
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from helpers import TOYS, ledger, rows, run, video_frames
from parts import spec_of
from toys import Counter, Timed, by_step, colour_for, length_for

import rollcast
from rollcast.envs import kinds
from rollcast.envs.external.batch import ExternalEnvBatch, find_env
from rollcast.envs.external.process import interpreters_kept
from rollcast.envs.functional.batch import JaxEnvBatch
from rollcast.envs.single_batch import SingleEnvBatch
from rollcast.envs.vector_batch import VectorEnvBatch
from rollcast.options.settings import EnvConfig

WIDTH = 3


def vector_env(mode):
    def make(num_envs, render_mode=None, fails_at=None):
        return SyncVectorEnv([lambda: Timed(render_mode, fails_at)] * num_envs, autoreset_mode=mode)

    return make


KINDS = {
    "single": (SingleEnvBatch, Timed),
    **{f"vector, {mode.name}": (VectorEnvBatch, vector_env(mode)) for mode in AutoresetMode},
    "another interpreter": (ExternalEnvBatch, Timed),
    "JAX": (JaxEnvBatch, None),  # a compiled step cannot raise, nor take options: see test_jax_player.py
    "arrays": (ArrayBatch, ArrayBatch),
}


@pytest.fixture(params=[name for name, (_, env) in KINDS.items() if env])
def open_batch(request):
    kind, env = KINDS[request.param]
    with interpreters_kept(), contextlib.ExitStack() as stack:

        def opened(**group):
            spec = spec_of(env, WIDTH, is_vector_env=kind is VectorEnvBatch, **group)
            if kind is ExternalEnvBatch:
                spec = replace(spec, env=find_env(f"{TOYS}:Timed", EnvConfig(python=sys.executable)))
            batch = stack.enter_context(contextlib.closing(kinds.open_batch(spec, render=True)))
            assert type(batch) is kind
            return batch

        yield opened


def key_in(batch, slot):
    return int(batch.observations[slot, 0]) << 16 | int(batch.observations[slot, 1])


def play(batch, count, slots=range(WIDTH), at_each_state=lambda slot, final: None):
    """Drives the batch as a sampler does. Gives each episode's seed, observations, rewards, last info and end."""
    playing, finished, seeds = {}, [], iter(range(100, 10_000))
    while len(finished) < count:
        idle = set(slots) - playing.keys()
        for slot in sorted(idle.intersection(batch.ready_slots(idle)) or (() if playing else idle)):
            batch.reset(slot, seed := next(seeds), seed)
            playing[slot] = seed, [batch.observations[slot].tolist()], []
            at_each_state(slot, False)
        rewards, ends = batch.step(np.isin(range(WIDTH), list(playing)), np.arange(WIDTH))
        assert len(rewards) == WIDTH and rewards.dtype == np.float64
        for slot, (_, observations, own_rewards) in playing.items():
            observations.append(batch.observations[slot].tolist())
            own_rewards.append(rewards[slot])
            at_each_state(slot, slot in [end.slot for end in ends])
        finished += [(*playing.pop(end.slot), dict(batch.infos[end.slot]), end) for end in ends]
    return finished


@pytest.mark.parametrize("slots", [range(WIDTH), [1]], ids=["all slots", "one slot"])
def test_episodes_are_whole_and_end_with_their_final_observation_and_info(open_batch, slots):
    batch = open_batch()
    assert batch.spaces == (Counter.observation_space, Counter.action_space)
    for seed, observations, rewards, info, end in play(batch, 20, slots):
        key = int(observations[0][0]) << 16 | int(observations[0][1])
        assert key == seed or not batch.seeds_each_slot
        assert observations == [[key >> 16, key & 0xFFFF, time] for time in range(length_for(key) + 1)]
        assert rewards == [key % 1009 / 1009 + end.slot / 8] * length_for(key)
        assert (info["t"], end[1:]) == (length_for(key), (True, False, None))


def test_an_episode_is_truncated_at_the_groups_limit(open_batch):
    batch = open_batch(max_steps=6)
    finished = play(batch, 20)
    assert batch.step_limit() == 6 and any(end.truncated for *_, end in finished)
    for _, observations, rewards, _, end in finished:
        full = length_for(int(observations[0][0]) << 16 | int(observations[0][1]))
        assert (len(rewards), end.terminated) == (min(full, 6), full <= 6) and (end.terminated or end.truncated)


def test_an_exception_ends_the_episode_and_the_batch_goes_on(open_batch):
    finished = play(open_batch(env_args={"fails_at": 12}), 20)
    assert {str(end.error).rpartition(": ")[2] for *_, end in finished} == {"None", "broken"}
    assert all(len(rewards) <= 12 for _, _, rewards, _, _ in finished)


def test_options_and_arguments_reach_the_episode_with_its_index_filled_in(open_batch):
    if not open_batch().seeds_each_slot:
        assert play(open_batch(options={"bonus": 100}), 1)[0][2][0] >= 100
        return
    finished = play(open_batch(options={"bonus": "{index}"}), 9)
    assert all(seed <= rewards[0] < seed + 2 for seed, _, rewards, _, _ in finished)
    batch = open_batch(env_args={"fails_at": "{index}"})
    for index in (1, 2):
        batch.reset(0, 22, index)
        assert [bool(batch.step(np.arange(WIDTH) == 0, np.zeros(WIDTH, int))[1]) for _ in range(index)] == [
            False,
            True,
        ][-index:]


def test_a_step_of_no_slots_changes_nothing(open_batch):
    batch = open_batch()
    batch.reset(0, 7, 0)
    before = batch.observations.copy()
    assert batch.step(np.zeros(WIDTH, bool), np.zeros(WIDTH, int))[1] == []
    assert (batch.observations == before).all()


def test_a_frame_shows_its_own_slot_and_changes_no_episode(open_batch):
    batch = open_batch()

    def check_frame(slot, final):
        with batch.while_rendering(slot):
            colour = tuple(batch.render(slot, final, {})[0, 0])
        time = int(batch.observations[slot, 2])
        allowed = [time, time - 1] if final else [time]  # a vector environment may have reset the slot already
        assert colour in [colour_for(key_in(batch, slot), each) for each in allowed]

    assert play(batch, 8, at_each_state=check_frame) == play(open_batch(), 8)


def test_a_closed_batch_can_be_used_again(open_batch):
    batch = open_batch()
    first = play(batch, 5)
    batch.close()
    assert play(batch, 5) == first


def test_a_new_kind_gets_a_ledger_videos_replays_and_fragments():
    summary = run(ArrayBatch, by_step, episodes=40, best=1)
    assert ledger(summary) == ledger(run(Counter, by_step, episodes=40)) and summary.warnings == []
    best = rows(summary)[summary.videos[0]["episode"]]
    colours = [colour_for(best["seed"], time) for time in range(best["length"] + 1)]
    assert np.abs(video_frames(summary, summary.videos[0]).mean(axis=(1, 2)) - colours).max() < 5
    assert rollcast.open(summary.folder, ArrayBatch).episode(3).return_ == rows(summary)[3]["return"]
    fragments = []
    for env in (ArrayBatch, Counter):
        with rollcast.Rollout(env, by_step, workers=0, best=0) as rollout:
            fragments += rollout.fragments(30, 4, count=1)
    assert (fragments[0].next_observations == fragments[1].next_observations).all()


@pytest.mark.parametrize(
    ("options", "words"), [({"wrappers": ["FlattenObservation"]}, "Drop --wrapper"), ({"env_args": {"x": 1}}, "'x'")]
)
def test_what_a_new_kind_cannot_do_is_bad_input(options, words):
    with pytest.raises(rollcast.InputError, match=words):
        run(ArrayBatch, **options)


def test_a_new_kind_that_does_not_follow_its_seeds_is_found_out(monkeypatch):
    reset, rng = ArrayBatch.reset, np.random.default_rng(0)
    monkeypatch.setattr(ArrayBatch, "reset", lambda self, slot, _, index: reset(self, slot, rng.integers(2**32), index))
    summary = run(ArrayBatch, episodes=10, best=1)
    assert "does not repeat" in summary.warnings[0] and len(summary.videos) == 1
