import gymnasium as gym
import pytest
from helpers import rows, run
from toys import Counter, length_for


class Doubling(gym.Wrapper):
    def step(self, action):
        result = self.env.step(action)
        return result if result[2] or result[3] else self.env.step(action)


def limited(*layers):
    def make():
        env = Counter()
        for layer in layers:
            env = gym.wrappers.TimeLimit(env, layer) if isinstance(layer, int) else layer(env)
        return env

    return make


@pytest.mark.parametrize("layers", [(gym.wrappers.OrderEnforcing, 9), (6, 12), (12, 6), (9, Doubling), (Doubling, 4)])
def test_step_limits_end_episodes_as_in_a_plain_loop(layers):
    for row in rows(run(limited(*layers), episodes=40, envs_per_worker=3)):
        env, length, ends = limited(*layers)(), 0, (False, False)
        env.reset(seed=row["seed"])
        while not any(ends):
            ends, length = env.step(0)[2:4], length + 1
        assert (row["length"], row["terminated"], row["truncated"]) == (length, *ends)
        assert length <= length_for(row["seed"])
