import numpy as np
from parts import jobs, sampler_of, seed_of
from toys import Counter, Recurrent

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


def test_a_column_has_trailing_shapes_grows_and_widens():
    buffer, values = StepBuffer(2), np.arange(300 * 2 * 6).reshape(300, 2, 2, 3) / 7
    values[:100] = values[:100].astype(np.float32)
    for slot in range(2):
        buffer.begin(slot, Job(slot, slot, 0), 0)
    for time, each in enumerate(values):
        buffer.write("x", each.astype(np.float32) if time < 100 else each)
        buffer.advance()
    buffer.drop(0)
    buffer.end(1, True, False, 0, np.zeros((1, 1)))
    finished = buffer.take_finished()
    assert finished.table[["episode", "length"]].tolist() == [(1, 300)]
    assert (finished.steps("x") == values[:, 1]).all()
