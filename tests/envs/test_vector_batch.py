import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from helpers import collect, ledger, rows, run, video_frames
from toys import Counter, Succeeding, Timed, by_step, colour_for, length_for

import rollcast


def vector_of(env, mode=AutoresetMode.NEXT_STEP, **args):
    def make(num_envs, render_mode=None):
        return SyncVectorEnv([lambda: env(render_mode, **args)] * num_envs, autoreset_mode=mode)

    return make


def key_of(episode):
    return int(episode.observations[0, 0]) << 16 | int(episode.observations[0, 1])


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.slow
def test_no_transition_is_invented_in_any_autoreset_mode(mode):
    episodes, rollout = collect(vector_of(Counter, mode), by_step, count=300, envs_per_worker=5, best=3)
    assert [episode.number for episode in episodes] == list(range(300))
    assert len(set(map(key_of, episodes))) == 300 and {episode.seed for episode in episodes} == {None}
    for episode in episodes:
        key = key_of(episode)
        assert episode.observations.tolist() == [[key >> 16, key & 0xFFFF, t] for t in range(length_for(key) + 1)]
        assert episode.rewards.tolist() == [key % 1009 / 1009 + t % 3 / 8 for t in range(length_for(key))]
    assert len(rollout.summary.videos) == 3
    for video in rollout.summary.videos:
        key = key_of(episodes[video["episode"]])
        steps = [*range(length_for(key)), length_for(key) - (mode is AutoresetMode.SAME_STEP)]
        colours = video_frames(rollout.summary, video).mean(axis=(1, 2))
        assert np.abs(colours - [colour_for(key, step) for step in steps]).max() < 4.9


@pytest.mark.parametrize("mode", AutoresetMode)
def test_the_last_info_and_the_step_limit_work(mode):
    episodes, _ = collect(vector_of(Succeeding, mode), count=40, envs_per_worker=4, record="height")
    assert [(e.success, e.info) for e in episodes] == [
        (key_of(e) % 2 == 0, {"height": key_of(e) % 97}) for e in episodes
    ]
    episodes, _ = collect(vector_of(Counter, mode), count=40, envs_per_worker=4, max_steps=6)
    for episode in episodes:
        full = length_for(key_of(episode))
        assert (episode.observations[:, 2].tolist(), episode.truncated) == (list(range(min(full, 6) + 1)), full > 6)


@pytest.mark.parametrize("engine", ["envpool", "gymnasium.vector"])
@pytest.mark.slow
def test_native_cartpole_obeys_plain_cartpoles_physics(engine):
    episodes, rollout = collect(f"{engine}:CartPole-v1", count=200, workers=2)
    assert len({episode.observations[0].tobytes() for episode in episodes}) == len(rows(rollout.folder)) == 200
    plain = gym.make("CartPole-v1").unwrapped
    for episode in episodes:
        plain.reset()
        assert np.abs(episode.observations[0]).max() <= 0.05 and episode.terminated
        for step, action in enumerate(episode.actions):
            plain.state = episode.observations[step].astype(np.float64)
            assert plain.step(action)[0] == pytest.approx(episode.observations[step + 1], abs=1e-4)


def test_envpool_is_captured_live():
    summary = run("envpool:CartPole-v1", episodes=4, envs_per_worker=2, best=1)
    assert len(video_frames(summary, summary.videos[0])) == summary.videos[0]["length"] + 1


class Reporting(Counter):
    def step(self, action):
        return *super().step(action)[:4], {"is_success": self.key % 2 == 0, "height": self.key % 97}


class ByStep:
    def act(self, observations, context):
        assert (context.first == (context.active & (observations[:, 2] == 0))).all()
        return rollcast.Decision(observations[:, 2].astype(int) % 3, {"episode": context.episodes.copy()})


@pytest.mark.parametrize("mode", AutoresetMode)
def test_episodes_are_whole_and_belong_to_their_jobs_in_any_autoreset_mode(mode):
    episodes, _ = collect(vector_of(Reporting, mode), ByStep, count=1500, envs_per_worker=3, record="height")
    assert [episode.number for episode in episodes] == list(range(1500))
    for episode in episodes:
        key = key_of(episode)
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
    assert [episode.length for episode in episodes] == [length_for(key_of(each)) for each in episodes]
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


@pytest.mark.parametrize(
    "options", [{"max_steps": 100_000}, {"record": "sum:obs:/0"}, {"keep_observations": True}, {"best": 1}]
)
@pytest.mark.slow
def test_no_option_changes_which_episodes_an_engine_plays(options):
    plain, other = (
        rows(run(vector_of(Counter), ByStep, episodes=700, envs_per_worker=4, **each)) for each in ({}, options)
    )
    assert [row["return"] for row in other] == [row["return"] for row in plain]


class ResetsAtOnce(gym.vector.VectorEnv):
    """It does not say so, and takes no options."""

    num_envs, metadata = 2, {}
    single_observation_space = single_action_space = gym.spaces.Discrete(9)

    def reset(self, seed=None):
        self.t = 0
        return np.zeros(2, int), {}

    def step(self, actions):
        self.t += 1
        steps = self.t % np.array([4, 7])
        return steps, np.ones(2), steps == 0, np.zeros(2, bool), {}


def test_an_engine_that_does_not_say_that_it_resets_within_a_step_is_refused():
    with pytest.raises(rollcast.InputError, match="autoreset_mode"):
        run(ResetsAtOnce, episodes=5)


def test_success_is_read_under_a_wrapper_that_lists_the_infos():
    def make(num_envs):
        return gym.wrappers.vector.DictInfoToList(vector_of(Reporting)(num_envs))

    assert ledger(run(make, episodes=20)) == ledger(run(vector_of(Reporting), episodes=20))
