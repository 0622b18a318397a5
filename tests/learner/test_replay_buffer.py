import numpy as np
import pytest
from helpers import collect
from toys import Counter, by_step, length_for

import rollcast


def keys(observations):
    return observations[..., 0].astype(int) << 16 | observations[..., 1].astype(int)


@pytest.mark.parametrize("kind", ["episodes", "fragments"])
def test_transitions_and_sequences_are_true_and_marked(kind):
    buffer = rollcast.ReplayBuffer(300)
    with rollcast.Rollout(Counter, by_step, workers=0, best=0) as rollout:
        for item in rollout.episodes(80) if kind == "episodes" else rollout.fragments(20, 4, count=9):
            buffer.add(item)
    batch = buffer.sample(500, length=9)
    steps = batch.observations[..., 2]
    assert len(buffer) == 300 and batch.rewards.shape == (500, 9) and buffer.sample(5).actions.shape == (5,)
    assert (batch.next_observations == batch.observations + np.array([0, 0, 1])).all() and (
        batch.actions == steps % 3
    ).all()
    assert (batch.terminated == (steps + 1 == length_for(keys(batch.observations)))).all()
    continues = (batch.observations[:, 1:] == batch.next_observations[:, :-1]).all(axis=2)
    assert (continues | batch.first[:, 1:]).all() and batch.first[steps == 0].all() and not batch.first.all()


def test_the_oldest_steps_go_and_samples_per_insert_is_kept():
    episodes, _ = collect(Counter, count=30, env_args={"length": 10})
    buffer, sampled = rollcast.ReplayBuffer(50, samples_per_insert=4, min_size=41), []
    for episode in episodes:
        buffer.add(episode)
        sampled.append(sum(len(batch.rewards) for batch in buffer.batches(16)))
    assert sampled[:4] == [0] * 4 and sum(sampled) == 260 * 4
    assert set(keys(buffer.sample(1000).observations)) == {episode.seed for episode in episodes[-5:]}


@pytest.mark.parametrize("capacity", [37, 150, 10_000])
@pytest.mark.parametrize("skipped", [(), (2, 5, 6)])
def test_sequences_go_on_through_a_slots_fragments_and_never_jump_unmarked(capacity, skipped):
    buffer = rollcast.ReplayBuffer(capacity)
    with rollcast.Rollout(Counter, workers=0, best=0, env_args={"length": 13}) as rollout:
        for fragment in rollout.fragments(length=4, batch=3, count=12):
            if fragment.number not in skipped:
                buffer.add(fragment)
    sample = buffer.sample(2000, 9)
    jumps = (sample.next_observations[:, :-1] != sample.observations[:, 1:]).any(axis=-1)
    assert (jumps == (sample.terminated | sample.truncated)[:, :-1]).all()
    assert (jumps == sample.first[:, 1:]).all()
    assert sample.truncated.any() == bool(skipped and capacity > 37)
    starts = {tuple(each) for each in sample.observations[:, 0].tolist()}
    assert len(starts) == min(capacity, 12 * (12 - len(skipped))) - 3 * 8


def test_the_fragments_of_two_rollouts_are_never_joined():
    buffer, streams = rollcast.ReplayBuffer(1000), []
    for seed in (0, 1):
        with rollcast.Rollout(Counter, workers=0, best=0, seed=seed, env_args={"length": 50}) as rollout:
            streams.append(list(rollout.fragments(length=4, batch=2, count=3)))
    for pair in zip(*streams, strict=True):
        for fragment in pair:
            buffer.add(fragment)
    sample = buffer.sample(500, 9)
    jumps = (sample.next_observations[:, :-1] != sample.observations[:, 1:]).any(axis=-1)
    assert (jumps == sample.truncated[:, :-1]).all()


@pytest.mark.parametrize("order", [1, -1])
def test_an_extra_is_zero_in_the_steps_that_came_without_it(order):
    episodes, _ = collect(Counter, count=2, env_args={"length": 4})
    episodes[0].extras = {"q": np.full(4, 2.5)}
    buffer = rollcast.ReplayBuffer(8)
    for episode in episodes[::order]:
        buffer.add(episode)
    batch = buffer.sample(50)
    assert batch.extras["q"].tolist() == (2.5 * (keys(batch.observations) == episodes[0].seed)).tolist()
