import time

import numpy as np
import pytest
from parts import jobs, sampler_of, seed_of
from toys import Counter, Recurrent, by_step

from rollcast import Chunk
from rollcast.actors.messages import Budget
from rollcast.policies.weights import Weights


class Unreliable(Counter):
    """Some episodes are long, and some fail in each way. It fills the same `info` again and again."""

    def reset(self, *, seed=None, options=None):
        if seed % 11 == 0:
            raise ValueError("no start")
        self.reused, self.fixed_length = getattr(self, "reused", {}), 150 if seed % 7 == 0 else None
        self.reused.clear()
        return super().reset(seed=seed)

    def reward(self, action):
        return np.nan if (self.key % 11, self.t) == (1, 4) else super().reward(action)

    def info(self):
        if (self.key % 11, self.t) == (2, 3):
            raise ValueError("broken")
        self.reused.update(is_success=self.key % 2 == 0, height=self.key % 97)
        return self.reused


def fails_for_some(observation):
    return by_step(observation) // (observation[2] != 5 or observation[1] % 5 != 0).item()


def in_chunks(observation):
    return Chunk([by_step(observation)] * 4)


def played(sampler, budget):
    """All that the reports say of each episode, except when it ended."""
    found = {}
    for batch_of_jobs in (range(60), range(60, 130), []):
        if batch_of_jobs:
            sampler.submit(jobs(batch_of_jobs, shift=1000))
        for _ in range(9 if batch_of_jobs and budget != Budget() else 10**6):
            sampler.sample(budget)
            report, transitions = sampler.flush()
            found |= {each.episode: (each.index, each.step, each.certain, each.text[-20:]) for each in report.faults}
            if rows := report.rows:
                rows.table["time"] = rows.table["batch_steps"] = 0
                for row, trace, episode in zip(rows.table, rows.traces.each(), transitions.episodes(), strict=True):
                    arrays = {"observations": episode.observations, **episode.extras, **vars(trace)}
                    lists = {name: array.tolist() for name, array in arrays.items() if array is not None}
                    requests = rows.requests.get(episode.number)
                    found[episode.number] = row.item(), episode.info, requests and requests.requests, lists
            if not (report.steps or report.faults):
                break
    return found


@pytest.mark.parametrize("budget", [Budget(), Budget(seconds=0), Budget(most_bytes=2000), Budget(batch_steps=7)])
@pytest.mark.parametrize("policy", [fails_for_some, in_chunks, Recurrent])
def test_episodes_and_faults_depend_neither_on_where_blocks_end_nor_on_hooks(policy, budget):
    options = {"env": Unreliable, "policy": policy, "width": 5, "output": "episodes", "record": "height"}
    expected = played(sampler_of(**options), Budget(batch_steps=1))
    assert len(expected) == 130 and {each[1] for each in expected.values() if isinstance(each[0], int)} >= {0, 2, 3}
    assert played(sampler_of(**options), budget) == expected
    assert played(sampler_of(**options, keep_observations=True), budget) == expected


def test_episodes_that_drew_on_a_global_generator_are_played_again_with_it_seeded():
    class Drawing(Counter):
        def reward(self, action):
            return np.random.random()

    sampler = sampler_of(Drawing, may_reseed=True)
    sampler.submit(jobs(range(30)))
    sampler.sample(Budget(most_bytes=400))
    assert sampler.flush()[0].rows is None
    sampler.sample(Budget())
    table = sampler.flush()[0].rows.table
    assert sorted(table["index"]) == list(range(30))
    for index, length, total in table[["index", "length", "return"]].tolist():
        assert total == sum(np.random.RandomState(seed_of(index)).random(length).tolist())


def test_an_episode_has_the_time_of_its_last_step_and_the_versions_of_its_first_and_last():
    stepped_at = {}

    class Watched(Counter):
        def info(self):
            stepped_at[self.key] = time.time()
            return {}

    sampler = sampler_of(Watched, width=2)
    sampler.submit(jobs(range(40)))
    sampler.sample(Budget(seconds=0))
    sampler.set_weights(Weights(version=1))
    sampler.sample(Budget())
    table = np.sort(sampler.flush()[0].rows.table, order="index")
    assert table[["first_version", "last_version"]].tolist() == [(0, 1)] + [(1, 1)] * 39
    assert all(stepped_at[seed] - 0.001 < ended <= time.time() for seed, ended in table[["seed", "time"]].tolist())


def test_past_the_deadline_only_one_environment_is_built_in_a_call():
    sampler = sampler_of(width=4)
    sampler.submit(jobs(range(4)))
    sampler.sample(Budget(seconds=0))
    assert sampler.flush()[0].builds == 1
    sampler.sample(Budget())
    assert len(sampler.flush()[0].rows) == 4
