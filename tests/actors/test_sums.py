import gymnasium as gym
import numpy as np
import pytest
from helpers import collect
from toys import Counter


class Nested(Counter):
    observation_space = gym.spaces.Dict(
        at=Counter.observation_space,
        more=gym.spaces.Tuple([gym.spaces.Discrete(30), gym.spaces.Box(0, 255, (20, 20), np.uint8)]),
    )

    def observe(self):
        return {"at": super().observe(), "more": (self.t, np.full((20, 20), 200, np.uint8))}

    def info(self):
        return {"speed": np.float32(self.t / 3), "hit": self.t % 2 == 0, "late": {"x": 1} if self.t > 5 else None}


def test_sums_are_those_of_the_episodes_own_steps():
    paths = ["obs:at/2", "obs:/more/0", "obs:more/1/3/4", "obs:at", "speed", "hit", "late"]
    episodes, _ = collect(Nested, count=40, record=[f"sum:{path}" for path in paths], envs_per_worker=7)
    for episode in episodes:
        steps, at = range(1, episode.length + 1), episode.observations["at"][1:].astype(float).sum(axis=0)
        expected = {f"sum:obs:at/{place}": total for place, total in enumerate(at)}
        expected |= {"sum:obs:more/0": sum(steps), "sum:obs:more/1/3/4": 200 * episode.length}
        expected |= {"sum:speed": pytest.approx(sum(steps) / 3), "sum:hit": episode.length // 2}
        assert episode.info == expected | ({"sum:late/x": episode.length - 5} if episode.length > 5 else {})
