import numpy as np
import pytest
from parts import jobs, sampler_of, seed_of, spec_of
from toys import Counter, Recurrent

from rollcast.actors.actions import ActionSource
from rollcast.actors.episodes import EpisodeSplitter
from rollcast.actors.messages import ActorConfig, Budget
from rollcast.actors.sampler import Sampler
from rollcast.data.records import blank_table
from rollcast.envs.kinds import open_batch
from rollcast.options.settings import Settings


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
    splitter, values = EpisodeSplitter(2), np.arange(50 * 2 * 6).reshape(50, 2, 2, 3) / 7
    values[20:] = values[20:].astype(np.float32)
    table = blank_table(1)
    table["slot"], table["length"] = 1, 50
    splitter.split({"x": values[:20]}, np.ones((20, 2), bool), table[:0])
    columns = splitter.split({"x": values[20:].astype(np.float32)}, np.ones((30, 2), bool), table)
    assert (columns["x"] == values[:, 1]).all()


@pytest.mark.parametrize("seed", range(10))
def test_each_episode_gets_its_own_steps_and_fingerprints_whichever_slots_wait(seed):
    rng, batch = np.random.default_rng(seed), open_batch(spec_of(width=4, env_args={"length": 90}))

    class Hesitant(ActionSource):
        mixes_types = False

        def choose_actions(self):
            self.waiting = np.flatnonzero(self.context.active & (rng.random(4) < 0.3)).tolist()
            return batch.observations[:, 2].astype(int) % 3

    (source := Hesitant(batch)).may_wait = True
    sampler, traces = Sampler(batch, ActorConfig.from_settings(Settings()), source), []
    sampler.submit(jobs(range(10)))
    while sampler.busy:
        sampler.sample(Budget(batch_steps=int(rng.integers(1, 60))))
        rows = sampler.flush()[0].rows
        traces += rows.traces.each() if rows else []
    assert sorted(trace.episodes[0] for trace in traces) == list(range(10))
    for trace in traces:
        assert trace.actions.tolist() == [step % 3 for step in range(90)]
        assert trace.interim_steps[0] == trace.episodes[0]
        assert trace.interim_fingerprints[:, 2].tolist() == (trace.interim_steps + 1).tolist()
