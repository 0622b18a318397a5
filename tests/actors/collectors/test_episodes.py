import itertools

import numpy as np
import pytest
from parts import jobs, sampler_of, seed_of
from toys import Counter, Recurrent

from rollcast.actors.batches.interface import EpisodeEnd
from rollcast.actors.collectors.step_buffer import StepBuffer
from rollcast.actors.messages import Budget
from rollcast.core.jobs import Job


def test_episodes_that_span_several_flushes_equal_a_plain_loops():
    sampler, episodes = sampler_of(policy=Recurrent, output="episodes"), []
    sampler.submit(jobs(range(30)))
    while sampler.busy:
        sampler.sample(Budget(batch_steps=4))
        report, transitions = sampler.flush()
        for episode, trace in (
            zip(transitions.episodes(), report.rows.traces.each(), strict=True) if transitions else ()
        ):
            assert (trace.actions.tolist(), trace.rewards.tolist()) == (
                episode.actions.tolist(),
                episode.rewards.tolist(),
            )
            episodes.append(episode)
    assert sorted(episode.number for episode in episodes) == list(range(30))
    for episode in episodes:
        env = Counter()
        first, _ = env.reset(seed=seed_of(episode.number))
        steps = [env.step(time % 3) for time in range(env.length)]
        assert episode.observations.tolist() == [first.tolist(), *(step[0].tolist() for step in steps)]
        assert episode.return_ == sum(step[1] for step in steps)
        assert episode.extras["count"].tolist() == list(range(env.length))


def test_an_episode_that_the_users_scoring_fails_on_is_a_fault_and_no_row():
    sampler = sampler_of(rank_by=lambda episode: 1 / (episode.number != 12))
    sampler.submit(jobs(range(4), shift=10))
    sampler.sample(Budget())
    report, _ = sampler.flush()
    assert sorted(report.rows.table["episode"]) == [10, 11, 13]
    assert [(fault.episode, fault.index) for fault in report.faults] == [(12, 2)]


def test_a_column_has_trailing_shapes_spans_blocks_and_widens():
    buffer, values = StepBuffer(2), np.arange(5000 * 2 * 6).reshape(5000, 2, 2, 3) / 7
    values[:3000] = values[:3000].astype(np.float32)
    buffer.begin({slot: Job(slot, slot, 0) for slot in range(2)}, 0)
    for time, each in enumerate(values):
        buffer.columns.write("x", each.astype(np.float32) if time < 3000 else each)
        buffer.advance([EpisodeEnd(1, True, False)] * (time == 4999), np.zeros((1, 1)), 0)
    buffer.drop(0)
    finished = buffer.take_finished()
    assert finished.table[["episode", "length"]].tolist() == [(1, 5000)]
    assert (finished.columns["x"] == values[:, 1]).all()


@pytest.mark.parametrize("seed", range(20))
def test_each_episode_gets_its_own_steps_whichever_slots_wait_idle_or_fail(seed):
    rng, buffer, numbers = np.random.default_rng(seed), StepBuffer(4), itertools.count()
    buffer.columns.rows = 16
    playing, expected, found = {}, {}, {}
    for time in range(300):
        jobs = {slot: Job(next(numbers), 0, 0) for slot in range(4) if slot not in playing and rng.random() < 0.5}
        buffer.begin(jobs, 0)
        playing |= {slot: (job.episode, []) for slot, job in jobs.items()}
        for slot in [slot for slot in playing if rng.random() < 0.03]:
            buffer.drop(slot)
            del playing[slot]
        waiting = [slot for slot in playing if rng.random() < 0.2]
        buffer.columns.write("x", time * 4 + np.arange(4))
        for slot in playing.keys() - waiting:
            playing[slot][1].append(time * 4 + slot)
        ends = [EpisodeEnd(slot, True, False) for slot in playing if slot not in waiting and rng.random() < 0.1]
        buffer.advance(ends, np.array([playing[end.slot][0] for end in ends]), 0, waiting)
        expected |= dict(playing.pop(end.slot) for end in ends)
        if (rng.random() < 0.05 or time == 299) and (finished := buffer.take_finished()):
            assert finished.finals.tolist() == finished.table["episode"].tolist()
            steps = np.split(finished.columns["x"], np.cumsum(finished.table["length"])[:-1])
            found |= dict(zip(finished.finals.tolist(), (each.tolist() for each in steps), strict=True))
    assert found == expected and len(found) > 20
