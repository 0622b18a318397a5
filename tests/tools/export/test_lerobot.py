"""The files that LeRobot's loader reads. The loader itself needs its own PyTorch: see tests/simulators/."""

import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from helpers import TOYS, frames, run
from toys import Counter, colour_for

import rollcast
from rollcast.tools.export import lerobot


def test_steps_videos_tasks_and_statistics_agree_with_the_episodes():
    cases = [{"name": "a", "prompt": "lift {index}", "episodes": 2}, {"name": "b", "episodes": 3}]
    stored = rollcast.open(run(f"{TOYS}:Counter", cases=cases).folder)
    folder = stored.export("lerobot", picture="top=render,size=47x32", workers=0)
    info, statistics = (json.loads((folder / f"meta/{name}.json").read_text()) for name in ("info", "stats"))
    steps, tasks = pd.read_parquet(folder / "data"), pd.read_parquet(folder / "meta/tasks.parquet")
    entries = pd.read_parquet(folder / "meta/episodes").to_dict("records")
    assert (info["fps"], info["total_episodes"], info["total_frames"]) == (20, 5, len(steps))
    assert set(info["features"]) == {*steps, "observation.images.top"} and steps["index"].tolist() == [*steps.index]
    assert sorted(entry["tasks"][0] for entry in entries) == ["b", "b", "b", "lift 0", "lift 1"]
    for entry in entries:
        episode, own = stored.episode(entry["rollcast/episode"]), steps[steps.episode_index == entry["episode_index"]]
        assert [*own.index] == list(range(entry["dataset_from_index"], entry["dataset_to_index"]))
        assert np.array_equal(np.stack(own["observation.state"]), episode.observations[:-1])
        assert own["action"].tolist() == episode.actions.tolist()
        assert own["next.reward"].tolist() == pytest.approx(episode.rewards.tolist())
        assert own["next.done"].tolist() == [False] * (episode.length - 1) + [True]
        assert set(tasks.index[own["task_index"]]) == set(entry["tasks"])
        place = {part: entry[f"videos/observation.images.top/{part}"] for part in ("chunk_index", "file_index")}
        video = frames(folder / info["video_path"].format(video_key="observation.images.top", **place))
        assert video.shape == (episode.length, *info["features"]["observation.images.top"]["shape"])
        assert np.abs(video.mean((1, 2)) - [colour_for(episode.seed, step) for step in range(len(video))]).max() < 5
    states = np.stack(steps["observation.state"]).astype(float)
    for name, expected in {"mean": states.mean(0), "std": states.std(0), "q90": np.quantile(states, 0.9, 0)}.items():
        assert statistics["observation.state"][name] == pytest.approx(expected)
    assert statistics["observation.images.top"]["mean"][0] == [[pytest.approx(200 / 255)]]


def test_quantiles_of_more_steps_than_are_kept_are_not_biased_to_early_or_late_ones(monkeypatch):
    monkeypatch.setattr(lerobot, "MOST_SAMPLES", 4000)
    statistics = lerobot.FeatureStatistics(is_video=False)
    for part in np.split(np.linspace(0, 1, 100_000), 50):
        statistics.add(part)
    assert [statistics.describe()[f"q{each}"][0] for each in (10, 50, 90)] == pytest.approx([0.1, 0.5, 0.9], abs=0.03)


def test_cases_with_other_features_are_refused():
    stored = rollcast.open(run("CartPole-v1", cases=[{"name": "a"}, {"env": "Acrobot-v1"}], episodes=1).folder)
    with pytest.raises(rollcast.InputError, match=r"differs from the first in observation\.state"):
        stored.export("lerobot", workers=0)


class Lift(Counter):
    """The cube is up after steps 2 to 4, and then dropped. Its reset gives the prompt."""

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0], {"prompt": f"lift cube {seed}"}

    def info(self):
        return {"success": 2 <= self.t <= 4}


@pytest.mark.parametrize("kept", ["", "whole", "without successes"])
def test_each_step_has_its_own_success_and_each_episode_its_prompt_and_statistics(kept):
    summary = run(Lift, episodes=3, env_args={"length": 6}, keep_observations=bool(kept))
    for path in Path(summary.folder).glob("observations/*") if kept == "without successes" else ():
        np.savez(path, **{name: array for name, array in np.load(path).items() if name != "successes"})
    stored = rollcast.open(summary.folder, env=None if kept == "whole" else Lift)
    folder = stored.export("lerobot", workers=0)
    steps = pd.read_parquet(folder / "data")
    assert steps["next.success"].tolist() == [False, True, True, True, False, False] * 3
    for entry in pd.read_parquet(folder / "meta/episodes").to_dict("records"):
        own = np.stack(steps[steps["episode_index"] == entry["episode_index"]]["observation.state"])
        assert entry["tasks"][0] == f"lift cube {entry['rollcast/seed']}"
        assert np.allclose(entry["stats/observation.state/mean"], own.mean(0))
        assert np.allclose(entry["stats/observation.state/std"], own.std(0)) and entry["stats/action/count"] == [6]


def test_the_best_are_those_of_each_case():
    cases = [{"name": name, "env_args": {"length": length}} for name, length in (("short", 2), ("long", 30))]
    stored = rollcast.open(run(f"{TOYS}:Counter", cases=cases, episodes=6).folder)
    entries = pd.read_parquet(stored.export("lerobot", best=2, workers=0) / "meta/episodes")
    best = stored.table().groupby("group")["return"].nlargest(2).index.get_level_values("episode")
    assert entries["rollcast/episode"].tolist() == sorted(best)


class Grid(gym.Env):
    """Its frames show its last action, even after a reset."""

    metadata = {"render_modes": ["rgb_array"]}
    action_space = gym.spaces.Discrete(2)
    observation_space = gym.spaces.Dict(
        ids=gym.spaces.Box(0, 9, (19, 19, 3), np.uint8),
        mask=gym.spaces.Box(0, 255, (40, 40, 1), np.uint8),
        state=gym.spaces.Box(0, 1, (40, 40)),
        position=gym.spaces.Box(0, 1, (2,)),
    )

    def __init__(self, render_mode=None):
        self.render_mode, self.level = render_mode, 50

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {}

    def step(self, action):
        self.level = 200
        return self.observe(), 0.0, False, False, {}

    def observe(self):
        ids = self.np_random.integers(10, size=(19, 19, 3), dtype=np.uint8)
        mask = self.np_random.choice(np.uint8([0, 128, 255]), (40, 40, 1))
        return {"ids": ids, "mask": mask, "state": np.ones((40, 40), np.float32), "position": np.zeros(2, np.float32)}

    def render(self):
        return np.full((16, 16, 3), self.level, np.uint8)


def test_a_grid_keeps_its_ids_and_a_large_part_named_state_is_kept():
    stored = rollcast.open(run(Grid, episodes=1, max_steps=3).folder, Grid)
    steps = pd.read_parquet(stored.export("lerobot", workers=0) / "data")
    for name in ("ids", "mask"):
        ids = [[np.stack(row) for row in grid] for grid in steps[f"observation.{name}"]]
        assert np.array_equal(ids, stored.episode(0).observations[name][:-1])
    assert (len(steps["observation.own_state"][0]), len(steps["observation.state"][0])) == (40, 2)


def test_no_picture_shows_the_episode_before_it():
    stored = rollcast.open(run(Grid, episodes=3, max_steps=2).folder, Grid)
    videos = sorted(stored.export("lerobot", picture="top=render", workers=0).rglob("*.mp4"))
    assert [frames(video).mean((1, 2, 3)).tolist() for video in videos] == [pytest.approx([50, 200], abs=3)] * 3


def test_the_state_of_several_agents_holds_only_what_they_observe():
    stored = rollcast.open(run("mpe2:simple_tag_v4", episodes=1, max_steps=4).folder)
    features = json.loads((stored.export("lerobot", workers=0) / "meta/info.json").read_text())["features"]
    assert (features["observation.state"]["shape"], features["agents.rewards"]["shape"]) == ([62], [4])
