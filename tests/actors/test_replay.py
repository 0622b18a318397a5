"""Decoded videos show the episodes that they are named after, whichever way the frames were captured."""

import gc
import logging
import os
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from helpers import cli_json, collect, ledger, rows, run, video_frames
from toys import Counter, Unseeded, colour_for, length_for

import rollcast


def assert_shows(pictures, key):
    expected = [colour_for(key, step) for step in range(length_for(key) + 1)]
    assert len(pictures) == len(expected)
    assert np.abs(pictures.mean(axis=(1, 2)) - expected).max() < 4.9


def assert_true_rankings(summary, best, worst=0):
    found = rows(summary)
    top = sorted(found, key=lambda row: (-row["return"], row["episode"]))[:best]
    bottom = sorted(found, key=lambda row: (row["return"], row["episode"]))[:worst]
    assert [video["episode"] for video in summary["videos"]] == [row["episode"] for row in top + bottom]
    on_disk = {path.relative_to(summary["folder"]).as_posix() for path in Path(summary["folder"]).rglob("*.mp4")}
    assert on_disk == {video["path"] for video in summary["videos"]}


@pytest.mark.parametrize(("capture", "workers"), [("reuse", 0), ("reuse", 2), ("fresh", 0), ("live", 0), ("live", 2)])
@pytest.mark.slow
def test_each_way_of_capturing_shows_the_true_best_and_worst_episodes(capture, workers):
    summary = run(Counter, episodes=150, best=3, worst=2, capture=capture, workers=workers)
    assert_true_rankings(summary, 3, 2)
    for video in summary.videos:
        assert_shows(video_frames(summary, video), rows(summary)[video["episode"]]["seed"])


def test_a_one_step_episode_has_two_frames():
    summary = run(Counter, episodes=1, best=1, env_args={"length": 1})
    assert len(video_frames(summary, summary.videos[0])) == 2


class DrawsItsLastAction(Counter):
    level = 50

    def step(self, action):
        self.level = 200
        return super().step(action)

    def render(self):
        return np.full((32, 32, 3), self.level, np.uint8)


def test_no_video_shows_the_episode_before_it():
    summary = run(DrawsItsLastAction, episodes=5, best=3, env_args={"length": 1})
    levels = [video_frames(summary, video).mean((1, 2, 3)).tolist() for video in summary.videos]
    assert levels == [pytest.approx([50, 200], abs=3)] * 3


class SpoiltByDrawing(Counter):
    """Late in every episode that begins after it has drawn a frame."""

    has_drawn = False

    def reset(self, *, seed=None, options=None):
        self.is_spoilt = self.has_drawn
        return super().reset(seed=seed)

    def reward(self, action):
        return super().reward(action) + (self.is_spoilt and self.t > 400)

    def render(self):
        self.has_drawn = True
        return super().render()


def test_the_look_for_traces_costs_no_video():
    summary = run(SpoiltByDrawing, episodes=3, best=2, env_args={"length": 410}, frame_every=100)
    assert (len(summary.videos), summary.warnings) == (2, [])


class LeavesATrail(Counter):
    farthest = 0

    def render(self):
        self.farthest = max(self.farthest, self.t)
        return np.full((32, 32, 3), 50 + 50 * self.farthest, np.uint8)


def test_no_video_shows_the_trail_of_the_one_before_it():
    summary = run(LeavesATrail, episodes=1000, best=2, env_args={"length": 2})
    levels = [video_frames(summary, video).mean((1, 2, 3)).tolist() for video in summary.videos]
    assert levels == [pytest.approx([50, 100, 150], abs=3)] * 2


class CountsResets(Unseeded):
    resets = 0

    def reset(self, *, seed=None, options=None):
        self.resets += 1
        return Counter.reset(self, seed=self.resets * 1013)


class SharesGlobalRandomness(Unseeded):
    def reset(self, *, seed=None, options=None):
        np.random.seed(seed)
        return Counter.reset(self, seed=seed)

    def reward(self, action):
        return np.random.random()


class RendersWithPrivateRandomness(Unseeded):
    def reset(self, *, seed=None, options=None):
        self.rng = np.random.default_rng(seed)
        return Counter.reset(self, seed=seed)

    def reward(self, action):
        return self.rng.random()

    def render(self):
        self.rng.random()
        return super().render()


class RendersWithItsGenerator(RendersWithPrivateRandomness):
    def reset(self, *, seed=None, options=None):
        result = super().reset(seed=seed)
        self.rng = self.np_random
        return result


class NudgedByRendering(RendersWithItsGenerator):
    def reset(self, *, seed=None, options=None):
        self.nudge = 0.0
        return super().reset(seed=seed)

    def reward(self, action):
        return self.rng.random() + self.nudge

    def render(self):
        self.nudge += 0.01
        return super().render()


class DamagedByRendering(NudgedByRendering):
    nudge = 0.0
    reset = RendersWithItsGenerator.reset


class WearsOut(RendersWithItsGenerator):
    wear = 0

    def reward(self, action):
        self.wear += 1
        return self.wear / 7


@pytest.mark.parametrize(
    ("env", "said"),
    [
        (Unseeded, "live capture: the same seed"),
        (SharesGlobalRandomness, "by replay: a short trial"),
        (CountsResets, "by replay: the episodes before each one are replayed first"),
        (RendersWithPrivateRandomness, "by replay: a short trial"),
        (NudgedByRendering, "by replay: rendering changes the episode, so each frame gets a replay"),
        (RendersWithItsGenerator, "by replay: a short trial"),
        (WearsOut, "by replay: the episodes before each one are replayed first"),
    ],
)
def test_awkward_environments_get_true_videos_with_no_flag(env, said, caplog):
    caplog.set_level(logging.INFO, "rollcast")
    summary = run(env, episodes=60, best=3, record="key")
    assert caplog.text.count(said) == 1
    assert_true_rankings(summary, 3)
    for video in summary.videos:
        assert_shows(video_frames(summary, video), rows(summary)[video["episode"]]["info"]["key"])
    assert len({row["info"]["key"] for row in rows(summary)}) > 1


def test_an_environment_that_seeds_numpy_globally_matches_a_plain_loop():
    for row in rows(run(SharesGlobalRandomness, episodes=20)):
        np.random.seed(row["seed"])
        assert row["return"] == pytest.approx(np.random.random(row["length"]).sum())


def test_a_policy_that_draws_in_turn_with_such_an_environment_matches_a_plain_loop_too():
    summary = run(SharesGlobalRandomness, lambda observation: int(3 * np.random.random()), episodes=20, best=1)
    for row in rows(summary):
        np.random.seed(row["seed"])
        assert row["return"] == pytest.approx(np.random.random(2 * row["length"])[1::2].sum())
    assert len(summary.videos) == 1


def test_videos_never_change_the_results_unless_live_capture_is_asked_for():
    summary = run(DamagedByRendering, episodes=20, best=1)
    assert ledger(summary) == ledger(run(DamagedByRendering, episodes=20))
    assert summary.videos == [] and "--capture live" in summary.missing_videos[0]["reason"]
    live = run(DamagedByRendering, episodes=20, best=1, capture="live")
    assert len(live.videos) == 1 and "rendering changes the episode" in live.warnings[0]


def test_episodes_that_all_start_alike_are_warned_of():
    class Rigid(Counter):
        def reset(self, *, seed=None, options=None):
            return super().reset(seed=20)

    assert run(Counter, episodes=2).warnings == []
    assert "starts every episode alike" in run(Rigid, episodes=5).warnings[0]


def test_a_replay_that_differs_is_listed_and_not_shown():
    class DriftsLate(Counter):
        def reward(self, action):
            return np.random.default_rng().random() if self.t > 305 else 0.0  # later than the probe looks

    summary = run(DriftsLate, episodes=5, best=2, env_args={"length": 310})
    assert summary.videos == [] and not list(Path(summary.folder).rglob("*.mp4"))
    assert ["at step 305 the reward is" in video["reason"] for video in summary.missing_videos] == [True, True]


@pytest.mark.parametrize("capture", ["auto", "live"])
def test_where_rendering_changes_the_episode_a_run_has_videos_and_exports(capture):
    summary = run(NudgedByRendering, episodes=20, best=2, capture=capture)
    assert (ledger(summary) == ledger(run(NudgedByRendering, episodes=20))) == (capture == "auto")
    assert len(summary.videos) == 2
    if capture == "auto":
        assert len(list(rollcast.open(summary.folder, NudgedByRendering).export("npz", workers=0).iterdir())) == 20


def test_an_export_renders_too_where_the_live_episodes_were_changed_by_it():
    class Nudged(Counter):
        def render(self):
            self.key += 1
            return super().render()

    summary = run(Nudged, episodes=5, best=1, capture="live", record="obs:1")
    replayed = rollcast.open(summary.folder, Nudged).episode(2)
    assert replayed.observations[-1, 1] == rows(summary)[2]["info"]["obs:1"]


@pytest.mark.parametrize(("noise", "videos"), [(1e-16, 2), (1e-7, 2), (1e-4, 0)])
def test_a_reward_may_differ_in_its_last_bits(noise, videos):
    class Wobbly(Counter):
        def reward(self, action):
            return (1 + super().reward(action)) * (1 + noise * np.random.default_rng().uniform(-2, 2))

    summary = run(Wobbly, episodes=5, best=2, capture="reuse", env_args={"length": 20})
    assert (len(summary.videos), len(summary.warnings)) == (videos, videos == 0)


@pytest.mark.parametrize(("workers", "width"), [(0, 1), (0, 4), (2, 4)])
@pytest.mark.slow
def test_a_run_that_diverges_after_the_probe_says_so_and_switches_to_live_capture(workers, width, caplog):
    class DivergesLate(Counter):
        def reset(self, *, seed=None, options=None):
            self.bonus = (options or {}).get("bonus", 0)  # later episodes score more; the probe plays only the first
            return super().reset(seed=seed)

        def reward(self, action):
            return self.bonus + np.random.default_rng().random() if self.t > 15 and self.bonus else 0.0

    cases = [{"options": {"bonus": "{index}"}, "episodes": 400}]
    summary = run(DivergesLate, cases=cases, best=2, workers=workers, envs_per_worker=width, env_args={"length": 20})
    assert caplog.text.count("This run does not repeat") == 1 and "does not repeat" in summary.warnings[0]
    assert {video["episode"] for video in summary.videos + summary.missing_videos} == {398, 399}
    if workers and summary.missing_videos:  # one worker played them while the other found the difference
        return
    assert not summary.missing_videos
    seed = rows(summary)[399]["seed"]
    assert np.abs(video_frames(summary, summary.videos[0])[-1, 0, 0] - np.array(colour_for(seed, 20))).max() < 5


def plain_frames(name, episode):
    gc.collect()  # or the last environment's GL objects are freed in the middle of this one's frames
    env = gym.make(name, render_mode="rgb_array")
    env.reset(seed=episode.seed)
    frames, rewards = [env.render()], []
    for action in episode.actions:
        rewards.append(float(env.step(action)[1]))
        frames.append(env.render())
    env.close()
    assert rewards == episode.rewards.tolist()
    return np.array(frames)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("LunarLander-v3", {"max_steps": 60}),
        ("BipedalWalker-v3", {"max_steps": 40}),
        ("BipedalWalkerHardcore-v3", {"max_steps": 40}),
        ("HalfCheetah-v5", {"max_steps": 4}),
        ("HalfCheetah-v5", {"max_steps": 3, "capture": "live", "envs_per_worker": 3}),
    ],
)
@pytest.mark.slow
def test_real_simulators_match_a_plain_render(name, options, needs):
    needs(*["gl"] * name.startswith("Half"))
    options = {"envs_per_worker": 2, "workers": 1, "best": 2} | options
    episodes, rollout = collect(name, count=6, **options)
    assert_true_rankings(rollout.summary, 2)
    for video in rollout.summary.videos:
        found, expected = video_frames(rollout.summary, video), plain_frames(name, episodes[video["episode"]])
        assert found.shape == expected.shape
        assert np.abs(found.astype(np.int16) - expected).mean(axis=(1, 2, 3)).max() < 3


@pytest.mark.slow
def test_state_that_survives_reset_does_not_reach_the_ledger():
    first, second = (run("BipedalWalker-v3", episodes=12, max_steps=60, envs_per_worker=n) for n in (1, 5))
    assert ledger(first) == ledger(second)


def test_a_missing_gl_library_is_named():
    script = "import rollcast.envs.installed as h; h._has_library = lambda name: False\n"
    script += (
        "import gymnasium\ndef make(render_mode=None): return gymnasium.make('Hopper-v5', render_mode=render_mode)"
    )
    Path("bare.py").write_text(script.replace("gymnasium\n", "gymnasium, os; os.environ.pop('MUJOCO_GL', 0)\n", 1))
    variables = {name: value for name, value in os.environ.items() if "GL" not in name}
    summary = cli_json("run", "bare.py:make", "--workers", 0, "--episodes", 2, env=variables)
    assert summary["episodes"] == 2
    assert "apt-get install libosmesa6" in summary["missing_videos"][0]["reason"]


@pytest.mark.parametrize("capture", ["auto", "live"])
@pytest.mark.parametrize("fails_from", [0, 15])
def test_a_broken_renderer_leaves_whole_records_and_no_file(capture, fails_from):
    class Blind(Counter):
        def render(self):
            return None if self.t >= fails_from else super().render()

    summary = run(Blind, episodes=5, best=2, capture=capture, env_args={"length": 20})
    assert (summary.episodes, summary.errors, summary.videos) == (5, 0, [])
    assert ["render() returned nothing" in video["reason"] for video in summary.missing_videos] == [True, True]
    assert not Path(summary.folder, "videos").exists()


def test_an_encoder_that_fails_leaves_no_file():
    class TooWide(Counter):
        def render(self):
            return np.zeros((2, 70_000, 3), np.uint8)

    summary = run(TooWide, episodes=3, best=1)
    assert (summary.episodes, summary.videos, len(summary.missing_videos)) == (3, [], 1)
    assert not Path(summary.folder, "videos").exists()
