import gymnasium as gym
import numpy as np
import pytest
from helpers import rows, run
from toys import Counter, length_for

import rollcast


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


def late_observation(value, dtype):
    class Declared(Counter):
        observation_space = gym.spaces.Box(0, 200, (1,), dtype)

        def observe(self):
            return np.array([value if self.t > 15 else 1.0])  # later than the probe looks

    return Declared


@pytest.mark.parametrize(("value", "dtype"), [(0.5, np.int64), (300.0, np.uint8), (-1.0, np.uint8), (1e6, np.float16)])
def test_a_cast_that_drops_a_fraction_or_overflows_is_refused(value, dtype):
    with pytest.raises(rollcast.InputError, match=f"{value} would become"):
        run(late_observation(value, dtype), episodes=4, env_args={"length": 20})


@pytest.mark.parametrize(("value", "dtype"), [(0.1, np.float32), (7.0, np.uint8)])
def test_a_cast_that_only_rounds_is_made(value, dtype):
    assert run(late_observation(value, dtype), episodes=4, env_args={"length": 20}).errors == 0


@pytest.mark.parametrize("action", [3, [0, 1], 0.5, "left", None])
def test_an_action_that_does_not_fit_stops_the_run_whenever_it_first_comes(action):
    def policy(observation):
        return action if observation[1] == 150 else 0

    with pytest.raises(rollcast.InputError, match="Episode 150"):
        run(Counter, policy, cases=[{"seed": 0}], episodes=300, out="a")
    assert rollcast.open("a").summary.episodes and rollcast.open("a").summary["return"]["mean"] is None


@pytest.mark.filterwarnings("ignore:overflow")
def test_an_overflow_is_refused_although_the_first_observations_had_the_declared_type():
    class Widening(Counter):
        def observe(self):
            return super().observe() if self.t < 15 else np.full(3, 1e300)

    with pytest.raises(rollcast.InputError, match="would become inf"):
        run(Widening, episodes=4, env_args={"length": 20})


def test_a_step_may_give_none_as_its_info_and_nothing_else_but_a_dict():
    class Sparse(Counter):
        odd_info = None

        def info(self):
            return self.odd_info if self.key % 2 else {"success": True}

    summary = run(Sparse, episodes=10, best=10)
    assert summary.success_rate == np.mean([row["seed"] % 2 == 0 for row in rows(summary)])
    assert len(summary.videos) == 10
    Sparse.odd_info = []
    with pytest.raises(rollcast.InputError, match="must be a dict"):
        run(Sparse, episodes=10)
