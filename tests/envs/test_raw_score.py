import ale_py  # noqa: F401
import gymnasium as gym
import pytest
from helpers import collect, ledger, run
from stable_baselines3.common.atari_wrappers import ClipRewardEnv, EpisodicLifeEnv
from toys import Counter

import rollcast


@pytest.mark.parametrize("wrap", [lambda env: gym.wrappers.ClipReward(env, 0, 0.1), gym.wrappers.NormalizeReward])
def test_records_hold_the_raw_score(wrap):
    assert ledger(run(lambda: wrap(Counter()), episodes=20)) == ledger(run(Counter, episodes=20))


@pytest.mark.slow
def test_a_lost_life_does_not_end_the_episode():
    def make():
        return ClipRewardEnv(EpisodicLifeEnv(gym.make("ALE/SpaceInvaders-v5", obs_type="ram")))

    (episode,), _ = collect(make, count=1, capture="reuse")
    lives = episode.observations[:, 73]  # where this game keeps them
    assert set(lives) >= {3, 2, 1} and episode.terminated
    assert episode.rewards.max() == 1 and episode.return_ >= 5 * episode.rewards.sum() > 0


@pytest.mark.slow
def test_envpools_atari_records_whole_games_and_raw_scores():
    options = {"episodes": 2, "envs_per_worker": 2}
    whole = ledger(run("envpool:SpaceInvaders-v5", **options))
    as_for_training = {"episodic_life": True, "reward_clip": True}
    assert ledger(run("envpool:SpaceInvaders-v5", env_args=as_for_training, **options)) == whole
    assert all(each[2] >= 5 and each[2] % 5 == 0 for each in whole)


@pytest.mark.slow
def test_short_atari_episodes_and_nan_rewards_get_no_false_warning(caplog):
    class Diverging(Counter):
        def reward(self, action):
            return float("nan") if self.key % 4 == 0 else 1

    assert run("ALE/Pong-v5", episodes=4, max_steps=20, envs_per_worker=1).warnings == []
    assert run(Diverging, episodes=20).warnings == [] and "repeat" not in caplog.text


def test_ales_engine_is_refused_where_it_hides_the_score():
    with pytest.raises(rollcast.InputError, match="reward_clipping=False"):
        run(lambda: gym.make_vec("ALE/Pong-v5", 2), episodes=2, max_steps=5)
    assert run(lambda: gym.make_vec("ALE/Pong-v5", 2, reward_clipping=False), episodes=2, max_steps=5).episodes == 2


class Generous(Counter):
    def reward(self, action):
        return 5


class ResetsItself(gym.Wrapper):
    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        if terminated:
            info = {"final_observation": observation, "final_info": info}
            observation, _ = self.env.reset()
        return observation, reward, terminated, truncated, info


class TakesNoOptions(gym.Wrapper):
    def reset(self, seed=None):
        return self.env.reset(seed=seed)


def clipped():
    return gym.wrappers.ClipReward(Generous(length=10), -1, 1)


def resets_itself():
    return ResetsItself(gym.wrappers.RecordEpisodeStatistics(Generous(length=10)))


def of_an_older_api():
    return TakesNoOptions(clipped())


@pytest.mark.parametrize("make", [resets_itself, of_an_older_api])
def test_the_raw_score_is_found_under_any_wrapper(make):
    assert [each[2] for each in ledger(run(make, episodes=3))] == [50] * 3


def test_an_engine_in_other_processes_is_refused_where_its_wrappers_would_decide():
    def engine(make):
        return lambda: gym.vector.AsyncVectorEnv([make])

    with pytest.raises(rollcast.InputError, match="ClipReward hides the raw score"):
        run(engine(clipped), episodes=1)
    with pytest.raises(rollcast.InputError, match="after 200 steps"):
        run(engine(lambda: gym.make("MountainCar-v0")), episodes=1, max_steps=300)
    watched = engine(lambda: gym.wrappers.RecordEpisodeStatistics(Generous(length=10)))
    assert run(watched, episodes=1)["return"]["mean"] == 50
