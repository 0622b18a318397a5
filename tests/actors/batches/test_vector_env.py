import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from helpers import collect, rows, run, video_frames
from toys import Counter, Succeeding, by_step, colour_for, length_for


def vector_of(env, mode):
    def make(num_envs, render_mode=None):
        return SyncVectorEnv([lambda: env(render_mode)] * num_envs, autoreset_mode=mode)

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
