import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from helpers import collect, rows, run
from toys import Counter, Timed, length_for

import rollcast
from rollcast.actors.blocks.vector_player import VectorPlayer


def vector_of(env, mode=AutoresetMode.NEXT_STEP, **args):
    return lambda num_envs: SyncVectorEnv([lambda: env(**args)] * num_envs, autoreset_mode=mode)


def key_of(observation):
    return int(observation[0]) << 16 | int(observation[1])


class Reporting(Counter):
    def step(self, action):
        return *super().step(action)[:4], {"is_success": self.key % 2 == 0, "height": self.key % 97}


class ByStep:
    def act(self, observations, context):
        assert (context.first == (context.active & (observations[:, 2] == 0))).all()
        return rollcast.Decision(observations[:, 2].astype(int) % 3, {"episode": context.episodes.copy()})


@pytest.fixture(autouse=True)
def plays_blocks(monkeypatch):
    play, calls = VectorPlayer.play, []
    monkeypatch.setattr(VectorPlayer, "play", lambda *args: calls.append(1) or play(*args))
    yield
    assert calls


@pytest.mark.parametrize("mode", AutoresetMode)
def test_episodes_are_whole_and_belong_to_their_jobs_in_any_autoreset_mode(mode):
    episodes, _ = collect(vector_of(Reporting, mode), ByStep, count=1500, envs_per_worker=3, record="height")
    assert [episode.number for episode in episodes] == list(range(1500))
    for episode in episodes:
        key = key_of(episode.observations[0])
        assert episode.observations.tolist() == [[key >> 16, key & 0xFFFF, t] for t in range(length_for(key) + 1)]
        assert episode.rewards.tolist() == [key % 1009 / 1009 + t % 3 / 8 for t in range(length_for(key))]
        assert (episode.success, episode.info, episode.seed) == (key % 2 == 0, {"height": key % 97}, None)
        assert set(episode.extras["episode"]) == {episode.number}


def test_an_environment_that_raises_costs_the_episodes_in_play_and_the_rest_are_whole():
    found = rows(run(vector_of(Timed, fails_at=10), ByStep, episodes=40, envs_per_worker=2))
    assert len(found) == 40 and {row["error"] is None for row in found} == {True, False}
    assert all("broken" in row["error"] if row["error"] else row["length"] < 10 for row in found)


def test_after_a_policys_error_its_episodes_are_played_again():
    class FailsOnce(ByStep):
        calls = 0

        def act(self, observations, context):
            self.calls += context.episodes.max() > 10
            assert self.calls != 5, "broken"
            return super().act(observations, context)

    episodes, rollout = collect(vector_of(Counter), FailsOnce, count=40, envs_per_worker=4)
    assert rollout.summary["errors"] == 0
    assert [episode.length for episode in episodes] == [length_for(key_of(each.observations[0])) for each in episodes]
    assert all(episode.observations[:, 2].tolist() == list(range(episode.length + 1)) for episode in episodes)


def test_a_reward_that_is_no_number_is_never_recorded():
    class Faulty(Counter):
        def reward(self, action):
            return float("nan") if self.t == 12 else 1.0

    found = rows(run(vector_of(Faulty), ByStep, episodes=60, envs_per_worker=4))
    assert all("step 11" in row["error"] if row["error"] else row["return"] == row["length"] < 12 for row in found)
    assert len(found) == 60 and any(row["error"] for row in found)


@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_bad_chunk_costs_only_its_own_episode_and_requests_are_counted(mode):
    class InChunks:
        def act(self, observations, context):
            is_bad = (context.episodes % 7 == 6) & context.first
            return rollcast.Chunk([[np.nan, np.nan] if bad else [1.0, 1.0] for bad in is_bad])

    found = rows(run(vector_of(Counter, mode, length=5), InChunks, episodes=40, envs_per_worker=4))
    assert [row["episode"] for row in found if row["error"]] == list(range(6, 40, 7))
    assert {(row["length"], row["requests"]) for row in found if not row["error"]} == {(5, 3)}
