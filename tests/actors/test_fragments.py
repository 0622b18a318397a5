from parts import jobs, sampler_of, seed_of
from toys import Counter

from rollcast.actors.messages import Budget
from rollcast.data.transitions import join


def fragments(env, lengths):
    sampler = sampler_of(env, width=1, output="fragments", env_args={"length": 3})
    sampler.submit(jobs([0], stride=1))
    for length in lengths:
        sampler.sample(Budget(batch_steps=length))
        yield join([sampler.flush()[1]])


def test_a_column_goes_on_in_the_next_fragment_and_keeps_final_observations():
    first, second = fragments(Counter, [4, 3])
    assert [each.observations[:, 0, 2].tolist() for each in (first, second)] == [[0, 1, 2, 0], [1, 2, 0]]
    assert [each.next_observations[:, 0, 2].tolist() for each in (first, second)] == [[1, 2, 3, 1], [2, 3, 1]]
    assert (first.first[:, 0].tolist(), first.terminated[:, 0].tolist()) == ([1, 0, 0, 1], [0, 0, 1, 0])
    assert (first.episodes[:, 0].tolist(), second.episodes[:, 0].tolist()) == ([0, 0, 0, 1], [1, 1, 2])


def test_an_episode_that_fails_is_truncated_at_its_last_good_step():
    class Faulty(Counter):
        def reward(self, action):
            return 1 / ((self.key, self.t) != (seed_of(0), 3))

    (fragment,) = fragments(Faulty, [5])
    assert (fragment.active[:, 0].tolist(), fragment.rewards[:, 0].tolist()) == ([1, 1, 0, 1, 1], [1, 1, 0, 1, 1])
    assert (fragment.truncated[:, 0].tolist(), fragment.next_observations[1, 0, 2]) == ([0, 1, 0, 0, 0], 2)
