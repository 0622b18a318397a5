import av
import jax
import numpy as np
import pytest
from brax import envs
from mujoco_playground import registry

import rollcast

MAKERS = {
    "brax:inverted_pendulum": lambda: envs.get_environment("inverted_pendulum"),
    "playground:CartpoleBalance": lambda: registry.load("CartpoleBalance", config_overrides={"impl": "jax"}),
}


@pytest.mark.parametrize("name", MAKERS)
def test_episodes_equal_a_plain_loop_and_the_best_is_replayed(name, gl):
    with rollcast.Rollout(name, workers=0, best=1, max_steps=12, envs_per_worker=4) as rollout:
        episodes = list(rollout.episodes(6))
    env = MAKERS[name]()
    reset, step = jax.jit(env.reset), jax.jit(env.step)
    for episode in episodes:
        states = [reset(jax.random.PRNGKey(episode.seed))]
        for action in episode.actions:
            states.append(step(states[-1], action))
        assert episode.observations == pytest.approx(np.array([state.obs for state in states]), abs=1e-3)
        assert episode.return_ == pytest.approx(sum(float(state.reward) for state in states[1:]), abs=1e-3)
        assert (episode.terminated, episode.truncated) == (bool(states[-1].done), episode.length == 12)
    summary = rollout.summary
    assert (summary.warnings, summary.missing_videos) == ([], [])
    with av.open(str(rollout.folder / summary.videos[0]["path"])) as video:
        frames = np.array([frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)], float)
    assert len(frames) == summary.videos[0]["length"] + 1 and np.abs(frames[-1] - frames[0]).max() > 30


def test_action_repeat_is_applied_as_its_trainers_do():
    def make():
        return registry.load(
            "CartpoleBalance", config_overrides={"impl": "jax", "action_repeat": 4, "episode_length": 20}
        )

    with rollcast.Rollout(make, workers=0, best=0, envs_per_worker=2) as rollout:
        (episode,) = rollout.episodes(1)
    env = make()
    state, step, total = jax.jit(env.reset)(jax.random.PRNGKey(episode.seed)), jax.jit(env.step), 0
    for action in np.repeat(episode.actions, 4, axis=0):
        state = step(state, action)
        total += float(state.reward)
    assert (episode.length, episode.return_) == (5, pytest.approx(total, abs=1e-3))
