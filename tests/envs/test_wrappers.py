from pathlib import Path

import ale_py  # noqa: F401
import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from helpers import TOYS, cli_json, collect, rows, run, video_frames
from toys import Counter

import rollcast
from rollcast.envs.wrappers import read_wrappers
from rollcast.options.settings import EnvConfig


class Arm(Counter):
    observation_space = spaces.Dict(
        arm=spaces.Dict(eye=spaces.Box(1, 99, (2, 3), np.uint8), grip=spaces.Discrete(2)), raw=Counter.observation_space
    )
    eye = np.zeros((2, 3), np.uint8)

    def observe(self):
        self.eye[:] = self.t + 1  # one array for every observation
        return {"arm": {"eye": self.eye, "grip": 1}, "raw": super().observe()}


@pytest.mark.parametrize(
    ("keywords", "shape", "line", "start"),
    [
        ({}, (3, 2, 3), np.s_[:, 0, 0], 1),
        ({"axis": -1}, (2, 3, 3), np.s_[0, 0, :], 1),
        ({"axis": 1, "join": True, "padding": "zero"}, (2, 9), np.s_[0, ::3], 0),
    ],
)
def test_one_entry_is_stacked_and_cleared_at_each_start(keywords, shape, line, start):
    env = rollcast.StackFrames(Arm(length=3), "/arm/eye", 3, **keywords)
    for _ in range(2):
        seen = [env.reset()[0], *(env.step(0)[0] for _ in range(3))]
        assert all(each in env.observation_space and each["arm"]["eye"].shape == shape for each in seen)
        assert [each["arm"]["eye"][line].tolist() for each in seen] == [
            [start, start, 1],
            [start, 1, 2],
            [1, 2, 3],
            [2, 3, 4],
        ]


def test_nested_observations_and_spaces_are_flattened_to_paths():
    env = rollcast.StackFrames(rollcast.FlattenPaths(Arm()), "/arm/eye", 2)
    seen, _ = env.reset(seed=1)
    assert list(seen) == list(env.observation_space) == ["/arm/eye", "/arm/grip", "/raw"]
    assert seen in env.observation_space and seen["/arm/eye"].shape == (2, 2, 3)


def test_the_flag_applies_wrappers_in_order_and_replays_get_them():
    Path("mine.py").write_text(
        "import gymnasium as gym\ndef Scaled(env, by): return gym.wrappers.TransformReward(env, lambda r: r * by)"
    )
    flags = ["--wrapper=mine.py:Scaled(10)", "--wrapper=StackFrames(size=2, axis=-1)", "--wrapper=FlattenObservation"]
    summary = cli_json("run", f"{TOYS}:Counter", *flags, "--episodes=5", "--workers=0", "--best=1", "--out=a")
    assert summary["return"]["mean"] == pytest.approx(10 * run(Counter, episodes=5)["return"]["mean"])
    assert rollcast.open("a").episode(0).observations[1, 4:].tolist() == [0, 1] and summary["videos"]
    with pytest.raises(rollcast.InputError, match="--wrapper was"):
        run(f"{TOYS}:Counter", out="a", resume=True)


def test_tuples_and_numpy_values_reach_a_later_replay_as_they_were():
    bounds = {"min_action": np.zeros(1, np.float32), "max_action": np.ones(1, np.float32)}
    options = {
        "env_args": {"g": np.float32(3.3)},
        "wrappers": [("RescaleAction", bounds), "ReshapeObservation((3, 1))"],
    }
    (played,), rollout = collect("Pendulum-v1", count=1, **options)
    assert np.array_equal(rollcast.open(rollout.folder).episode(0).observations, played.observations)


def test_python_objects_are_wrappers_too():
    wrappers = [(rollcast.StackFrames, {"size": 2}), lambda env: gym.wrappers.TimeLimit(env, 2)]
    episodes, _ = collect(Counter, count=4, wrappers=wrappers, workers=1, env_args={"length": 9})
    assert {episode.observations.shape for episode in episodes} == {(3, 2, 3)}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("StackFrame", "Did you mean StackFrames"),
        ("StackFrames(size=", "cannot be read"),
        ("StackFrames(path=/a)", "quotes around text"),
        ("StackFrames(size=print(1))", "cannot be read"),
        ("StackFrames(path='/nothing')", "The paths are: /"),
        ("StackFrames(axis=5)", "no axis"),
        ("StackFrames(count=2)", "could not be applied"),
        ("Atari", "ALE games"),
    ],
)
def test_bad_wrappers_are_bad_input(text, message):
    with pytest.raises(rollcast.InputError, match=message):
        run(Counter, wrappers=[text])


def test_a_size_in_place_of_the_environment_is_bad_input():
    with pytest.raises(rollcast.InputError, match=r"StackFrames\(size=2\)"):
        rollcast.StackFrames(2)


def test_arguments_may_be_written_as_in_python_or_yaml():
    assert read_wrappers(EnvConfig(wrappers="StackFrames('/a', 2, join=true, padding=zero)")) == (
        ("StackFrames", {"path": "/a", "size": 2, "join": True, "padding": "zero"}),
    )


@pytest.mark.slow
def test_atari_presses_fire_after_each_lost_life_and_scores_whole_games():
    # With no FIRE, a still paddle would wait for the ball for ever.
    (episode,), _ = collect("ALE/Breakout-v5", lambda seen: 0, 1, wrappers="Atari", max_steps=2000, capture="reuse")
    assert episode.terminated and episode.observations.shape[1:] == (4, 84, 84) and episode.length > 80
    options = {"wrappers": "Atari", "record": "lives", "capture": "reuse"}
    (episode,), _ = collect("ALE/SpaceInvaders-v5", count=1, **options)
    assert episode.info["lives"] == 0 and episode.rewards.max() == 1 and episode.return_ >= 5 * episode.rewards.sum()


@pytest.mark.slow
def test_a_dm_control_task_runs_through_shimmy(needs):
    needs("gl")
    name = "dm_control/cartpole-swingup-v0"
    options = {"picture": ["camera:fixed", "camera:1"], "max_steps": 8, "wrappers": "FlattenPaths"}
    summary = run(name, lambda seen: [0.5], episodes=3, best=1, **options)
    for row in rows(summary):
        env = gym.make(name)
        env.reset(seed=row["seed"])
        assert row["return"] == pytest.approx(sum(env.step(np.array([0.5]))[1] for _ in range(8)))
    frames = video_frames(summary, summary.videos[0]).astype(int)
    assert frames.shape == (9, 240, 640, 3) and np.abs(frames[:, :, :320] - frames[:, :, 320:]).mean() > 5
