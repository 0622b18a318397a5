import ale_py  # noqa: F401
import gymnasium as gym
import pytest
from helpers import collect, ledger, run
from stable_baselines3.common.atari_wrappers import ClipRewardEnv, EpisodicLifeEnv
from toys import Counter


@pytest.mark.parametrize("wrap", [lambda env: gym.wrappers.ClipReward(env, 0, 0.1), gym.wrappers.NormalizeReward])
def test_records_hold_the_raw_score(wrap):
    assert ledger(run(lambda: wrap(Counter()), episodes=20)) == ledger(run(Counter, episodes=20))


def test_a_lost_life_does_not_end_the_episode():
    def make():
        return ClipRewardEnv(EpisodicLifeEnv(gym.make("ALE/SpaceInvaders-v5", obs_type="ram")))

    (episode,), _ = collect(make, count=1, capture="reuse")
    lives = episode.observations[:, 73]  # where this game keeps them
    assert set(lives) >= {3, 2, 1} and episode.terminated
    assert episode.rewards.max() == 1 and episode.return_ >= 5 * episode.rewards.sum() > 0
