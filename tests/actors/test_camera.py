import logging
import sqlite3
from pathlib import Path

import av
import cv2
import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import cli_json, rows, run, video_frames
from matplotlib.figure import Figure
from PIL import Image
from toys import Counter, Succeeding, colour_for

import rollcast

RED, BLUE = (255, 0, 0), (0, 0, 255)


class WithCamera(Counter):
    observation_space = gym.spaces.Dict(eye=gym.spaces.Dict(left=gym.spaces.Box(0, 255, (16, 16, 3), np.uint8)))
    aim = None

    def observe(self):
        return {"eye": {"left": np.full((16, 16, 3), (0, 10 * self.t, 0), np.uint8)}}

    def render(self, colour=None):
        return np.full((32, 48, 3), colour or self.aim or colour_for(self.key, self.t), np.uint8)


def rendered(env=WithCamera, policy="random", **options):
    summary = run(env, policy, **{"episodes": 3, "best": 1, "env_args": {"length": 7}} | options)
    assert not summary.missing_videos
    return video_frames(summary, summary.videos[0]).astype(int), summary


@pytest.mark.parametrize("capture", ["reuse", "live"])
def test_sources_sit_side_by_side(capture):
    sources = ["render", {"colour": BLUE}, "obs:/eye/left", lambda env: [np.ones((32, 16)), np.zeros((8, 4))]]
    frames, _ = rendered(picture=sources, render_args={"colour": RED}, capture=capture)
    assert frames.shape == (8, 32, 48 + 48 + 32 + 16 + 16, 3)
    expected = [[RED, BLUE, (0, 10 * step, 0), (255,) * 3, (0,) * 3] for step in range(8)]
    assert np.abs(frames[:, 16, [24, 72, 112, 136, 152]] - expected).max() <= 8


@pytest.mark.parametrize(
    ("options", "colour"),
    [
        ({"adjust_camera": lambda env: setattr(env, "aim", BLUE)}, BLUE),
        ({"render_args": {"colour": BLUE}, "bgr": True}, RED),
        ({"picture": lambda env: np.full((8, 8, 3), [1.0, 0.0, -1.0]), "pixel_range": (-1, 1)}, (255, 128, 0)),
        ({"picture": lambda env: np.ones((8, 8, 3)), "pixel_range": (0, 255)}, (1, 1, 1)),
    ],
)
def test_adjust_camera_bgr_and_pixel_range_set_the_colours(options, colour):
    assert np.abs(rendered(**options)[0] - colour).max() <= 4


@pytest.mark.parametrize("capture", ["reuse", "live"])
@pytest.mark.parametrize(("fps", "rate"), [(None, 20 / 3), (50, 50)])
def test_every_nth_frame_with_the_last_at_a_set_size_and_rate(capture, fps, rate):
    frames, summary = rendered(frame_every=3, size="100x60", fps=fps, capture=capture)
    assert frames.shape == (4, 60, 100, 3) and np.abs(frames[:, 9, 9, 2] - [0, 30, 60, 70]).max() <= 5
    with av.open(Path(summary.folder, summary.videos[0]["path"])) as container:
        assert container.streams.video[0].average_rate == pytest.approx(rate)


@pytest.mark.parametrize("capture", ["reuse", "live"])
def test_captions_tell_each_frames_numbers(capture, monkeypatch, caplog):
    written, put_text = [], cv2.putText
    monkeypatch.setattr(
        cv2, "putText", lambda picture, text, *rest: (written.append(text), put_text(picture, text, *rest))
    )
    with caplog.at_level(logging.INFO, "rollcast"):
        frames, summary = rendered(policy=lambda seen: 0, caption=True, capture=capture, episodes=1)
    total = rows(summary)[0]["return"]
    assert written[-2:] == ["episode 0  step 7", f"reward {total / 7:.2f}  return {total:.2f}"]
    assert written[-16:-14] == ["episode 0  step 0", "reward 0.00  return 0.00"]
    assert frames[:, :30].min(axis=3).max() > 200 and frames[:, 60:].min(axis=3).max() < 100
    assert "Video of episode 0: 8 frames, rendered at" in caplog.text


@pytest.mark.parametrize("capture", ["reuse", "live"])
@pytest.mark.parametrize(("seed", "outcome"), [(2, "success"), (3, "failure")])
def test_captions_tell_the_case_the_prompt_and_the_outcome(capture, seed, outcome, monkeypatch):
    written, put_text = [], cv2.putText
    monkeypatch.setattr(
        cv2, "putText", lambda picture, text, *rest: (written.append(text), put_text(picture, text, *rest))
    )
    cases = [{"name": "kitchen", "seed": seed, "prompt": "put cup {index} in the top drawer of the left cabinet"}]
    rendered(Succeeding, env_args={}, cases=cases, caption=True, capture=capture, episodes=1)
    assert written[-3:] == [f"kitchen  {outcome}", "put cup 0 in the top drawer of the left", "cabinet"]


def test_a_live_caption_tells_whether_the_return_was_reached(monkeypatch):
    written = []
    monkeypatch.setattr(cv2, "putText", lambda picture, text, *rest: written.append(text))
    rendered(
        Succeeding,
        env_args={},
        cases=[{"name": "a", "seed": 3}],
        success=-1.0,
        caption=True,
        capture="live",
        episodes=1,
    )
    assert written[-1] == "a  success"


class Attentive:
    """Looks at a column that its own generator chooses, and acts by it."""

    def __init__(self, observation_space, action_space):
        pass

    def act(self, observations, context):
        columns = np.array([rng.integers(3) for rng in context.rngs])
        return rollcast.Decision(columns, {"gaze": 5.0 * np.eye(3)[columns][:, None].repeat(2, 1)})


@pytest.mark.parametrize(("capture", "style", "workers"), [("reuse", "blend", 2), ("live", "beside", 0)])
@pytest.mark.slow
def test_each_frame_shows_the_heat_map_of_its_own_step(capture, style, workers):
    options = {"overlay": "gaze", "overlay_style": style, "render_args": {"colour": (9, 9, 9)}, "workers": workers}
    frames, summary = rendered(policy=Attentive, episodes=300, capture=capture, **options)
    stored, best = rollcast.open(summary.folder, WithCamera), summary.videos[0]["episode"]
    actions = stored.episode(best).actions.tolist()
    heat = frames[:, 16, np.array([2, 24, 45]) + 48 * (style == "beside")]
    assert (heat[..., 0] - heat[..., 2]).argmax(axis=1).tolist() == [*actions, actions[-1]]
    assert frames.shape[2] == (96 if style == "beside" else 48)
    kept = sqlite3.connect(Path(summary.folder, "episodes.sqlite")).execute("SELECT episode FROM maps").fetchall()
    assert kept == [(best,)] * (capture == "reuse")


@pytest.mark.slow
def test_mujoco_cameras_and_a_hook_that_moves_one(needs):
    needs("gl")
    Path("camera.py").write_text("def far(env): env.unwrapped.mujoco_renderer.viewer.cam.distance = 30")
    flags = ["--picture=render", "--picture=camera:track", "--adjust-camera=camera.py:far", "--max-steps=2"]
    summary = cli_json("run", "HalfCheetah-v5", *flags, "--episodes=2", "--best=1", "--workers=0", "--size=200")
    frames = video_frames(summary, summary["videos"][0]).astype(int)
    near = video_frames(plain := run("HalfCheetah-v5", episodes=2, max_steps=2, best=1, size=100), plain.videos[0])
    assert frames.shape == (3, 100, 200, 3) and np.abs(frames[0, :, :100] - near[0]).mean() > 10
    assert frames[:, :, 100:].std() > 10


def test_replay_takes_the_runs_video_options_unless_told_otherwise():
    _, summary = rendered("toys:Counter", size=24, frame_every=7)
    stored, other = rollcast.open(summary.folder), (summary.videos[0]["episode"] + 1) % 3
    assert video_frames(summary, {"path": stored.replay(other)}).shape == (2, 16, 24, 3)
    assert video_frames(summary, {"path": stored.replay(other, frame_every=1)}).shape == (8, 16, 24, 3)
    _, summary = rendered("toys:Counter", picture=lambda env: env.render())
    with pytest.raises(rollcast.InputError, match="Give it again"):
        rollcast.open(summary.folder).replay(other)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": "big"}, "WIDTHxHEIGHT"),
        ({"size": 10**6}, "8,192"),
        ({"fps": 0}, "--fps"),
        ({"picture": "eye"}, "obs:PATH"),
        ({"pixel_range": (1, 1)}, "black"),
        ({"video_format": "mov"}, "mp4, gif"),
        ({"adjust_camera": "nothing"}, "file.py:name"),
        ({"overlay": "gaze"}, "Decision"),
        ({"overlay": "other", "policy": Attentive}, "extras are: gaze"),
        ({"slot": 0}, "--every"),
        ({"slot": 16, "every": 1}, "beyond the batch"),
        ({"clip_when": 0}, "--clip-when"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises(rollcast.InputError, match=message):
        rendered(**options)


def test_a_source_that_fails_costs_only_the_videos():
    summary = run(WithCamera, episodes=2, best=1, picture="obs:/eye/right")
    assert summary.episodes == 2 and "It has: /eye/left" in summary.missing_videos[0]["reason"]


RED_FRAME = np.full((48, 64, 3), (255, 0, 0), np.uint8)


@pytest.mark.parametrize(
    "render",
    [
        lambda self, mode="human": RED_FRAME if mode == "rgb_array" else None,
        lambda self: Figure((0.64, 0.48), facecolor="red"),
        lambda self: Image.fromarray(RED_FRAME).convert("P"),
        lambda self: RED_FRAME[None],
        lambda self: RED_FRAME.tolist(),
        lambda self: [Image.fromarray(RED_FRAME)],
        lambda self: torch.tensor(RED_FRAME / 255, requires_grad=True).permute(2, 0, 1),
    ],
    ids=["mode", "figure", "palette", "batch of one", "nested lists", "list of images", "tensor"],
)
def test_every_kind_of_frame_gives_the_same_image(render):
    summary = run(type("Drawing", (Counter,), {"render": render}), episodes=1, best=1)
    found = video_frames(summary, summary.videos[0])
    assert found.shape[1:] == RED_FRAME.shape and np.abs(found.astype(int) - RED_FRAME).max() < 5


def test_a_render_mode_that_collects_frames_gives_one_for_each_step():
    summary = run(lambda: gym.wrappers.RenderCollection(Counter("rgb_array")), episodes=1, best=1)
    row = rows(summary)[0]
    expected = [colour_for(row["seed"], step) for step in range(row["length"] + 1)]
    assert np.abs(video_frames(summary, summary.videos[0]).mean(axis=(1, 2)) - expected).max() < 5


@pytest.mark.parametrize("capture", ["auto", "live"])
def test_blank_frames_and_observations_are_warned_of(capture, caplog):
    class Dark(Counter):
        observation_space = gym.spaces.Box(0, 255, RED_FRAME.shape, np.uint8)

        def observe(self):
            return RED_FRAME * 0

        render = observe

    run(Counter, episodes=4, best=2, capture=capture)
    assert "blank" not in caplog.text
    run(Dark, episodes=4, best=2, capture=capture, caption=True)
    assert (
        caplog.text.count("video is blank") == 1 and "every image observation in a short probe was blank" in caplog.text
    )


def seconds_of(summary):
    with av.open(str(Path(summary.folder, summary.videos[0]["path"]))) as container:
        return float(container.streams.video[0].frames / container.streams.video[0].average_rate)


@pytest.mark.parametrize(
    ("env", "steps_a_second"),
    [
        (lambda render_mode: gym.wrappers.MaxAndSkipObservation(Counter(render_mode, length=200), 4), 20 / 4),
        ("ALE/Pong-v5", 60 / 4),
    ],
)
@pytest.mark.slow
def test_a_video_runs_in_real_time_under_frame_skipping(env, steps_a_second):
    assert seconds_of(run(env, episodes=1, max_steps=29, best=1)) == pytest.approx(30 / steps_a_second)


@pytest.mark.parametrize("capture", ["auto", "live"])
def test_a_video_does_not_end_on_the_next_episodes_start(capture):
    class ResetsWhenDone(Counter):
        def step(self, action):
            result = super().step(action)
            if result[2]:
                self.reset(seed=0)
            return result

    summary = run(ResetsWhenDone, episodes=2, best=1, env_args={"length": 6}, capture=capture)
    assert np.rint(video_frames(summary, summary.videos[0])[:, 9, 9, 2] / 10).tolist() == [0, 1, 2, 3, 4, 5]


def test_a_tiny_video_keeps_each_pixels_colour():
    class Tiny(Counter):
        def render(self):
            return np.array([[RED, BLUE, RED], [BLUE, RED, BLUE], [RED, BLUE, RED]], np.uint8)

    summary = run(Tiny, episodes=1, best=1)
    frame = video_frames(summary, summary.videos[0])[0]
    cell = len(frame) // 3
    assert frame[cell // 2 :: cell, cell // 2 :: cell] == pytest.approx(Tiny().render().astype(int), abs=6)
