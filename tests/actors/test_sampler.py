import numpy as np
import pytest
from parts import jobs, sampler_of, seed_of
from toys import Counter, length_for

from rollcast import RunError
from rollcast.actors.messages import Budget


def test_each_job_plays_once_in_its_own_slot_with_its_own_seed():
    sampler = sampler_of()
    sampler.submit(jobs([0, 1, 4, 7, 11], shift=100))
    sampler.sample(Budget())
    report, arrays = sampler.flush()
    found = sorted(report.rows.table[["episode", "index", "slot", "seed", "length"]].tolist())
    assert found == [(100 + n, n, n % 3, seed_of(n), length_for(seed_of(n))) for n in (0, 1, 4, 7, 11)]
    assert (report.steps, report.builds, arrays, sampler.busy) == (sum(each[-1] for each in found), 3, None, False)
    assert sampler.flush()[0].rows is None


@pytest.mark.parametrize(
    ("budget", "steps"), [(Budget(batch_steps=7), 7), (Budget(seconds=0), 1), (Budget(most_bytes=8 * 15), 34)]
)
def test_sampling_stops_at_the_budget_and_goes_on_where_it_stopped(budget, steps):
    sampler = sampler_of(width=1, env_args={"length": 10})
    sampler.submit(jobs(range(5)))
    sampler.sample(budget)
    first, _ = sampler.flush()
    assert (first.steps, first.longest) == (steps, steps % 10)
    sampler.sample(Budget())
    assert first.steps + sampler.flush()[0].steps == 50


def test_an_endless_series_goes_on_and_reports_its_next_indices():
    sampler = sampler_of(width=2, env_args={"length": 1})
    sampler.submit(jobs([5, 6], shift=1000, stride=7))
    sampler.sample(Budget(batch_steps=150))
    report, _ = sampler.flush()
    expected = [(1000 + index, seed_of(index), slot) for slot in (0, 1) for index in range(5 + slot, 1055, 7)]
    assert report.rows.table[["episode", "seed", "slot"]].tolist() == expected
    assert report.next_indices.tolist() == [1055, 1056]


@pytest.mark.parametrize(("where", "step"), [("reset", 0), ("step", 2), ("reward", 2), ("policy", 2)])
def test_a_fault_names_its_episode_and_step_and_spares_the_others(where, step):
    bad = seed_of(1)

    class Faulty(Counter):
        def observe(self):
            if self.key == bad and (where, self.t) in (("reset", 0), ("step", 3)):
                raise ValueError("broken")
            return super().observe()

        def reward(self, action):
            return np.nan if (self.key, where, self.t) == (bad, "reward", 3) else 1.0

    def policy(observation):
        return 1 // (where != "policy" or observation.tolist() != [bad >> 16, bad & 0xFFFF, 2])

    sampler = sampler_of(Faulty, policy, env_args={"length": 5})
    sampler.submit(jobs(range(6), shift=10))
    sampler.sample(Budget())
    report, _ = sampler.flush()
    assert [(fault.episode, fault.index, fault.step, fault.certain) for fault in report.faults] == [(11, 1, step, True)]
    assert sorted(report.rows.table[["index", "return"]].tolist()) == [(n, 5.0) for n in (0, 2, 3, 4, 5)]


def test_when_a_batched_policy_raises_every_episode_in_play_gets_an_uncertain_fault():
    class Broken:
        def act(self, observations, context):
            raise ValueError("broken")

    sampler = sampler_of(policy=Broken())
    sampler.submit(jobs([0, 2]))
    sampler.sample(Budget())
    assert [(fault.episode, fault.certain) for fault in sampler.flush()[0].faults] == [(0, False), (2, False)]


def test_an_endless_series_is_given_up_when_every_reset_fails():
    class Broken(Counter):
        def reset(self, *, seed=None, options=None):
            raise ValueError("no start")

    sampler = sampler_of(Broken, output="fragments")
    sampler.submit(jobs(range(3), stride=3))
    with pytest.raises(RunError, match=r"(?s)every episode fails.*no start"):
        sampler.sample(Budget(batch_steps=5))
