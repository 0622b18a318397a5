import contextlib
import sqlite3
import sys
from pathlib import Path

import numpy as np
import pytest
import state_toys
from helpers import png_frames, rows, run
from state_toys import HalfSaved, LateNoise, NoisyReacher, Saved, SavedEngine, Tinted, reachers, tinted_by_slot
from toys import colour_for

import rollcast
from rollcast.recording.ledger import reading

PNG = {"video_format": "png", "record": ["key"]}


def method_of(summary):
    with reading(Path(summary.folder)) as ledger:
        return ledger.groups()[0].capture


def assert_shows_its_episodes(summary, steps_of=lambda length: range(length + 1)):
    assert summary.videos
    for video in summary.videos:
        row = rollcast.open(summary.folder).row(video["episode"])
        expected = [list(colour_for(row["info"]["key"], step)) for step in steps_of(row["length"])]
        assert png_frames(summary, video)[:, 0, 0].tolist() == expected


def test_only_the_winners_are_drawn_and_their_states_are_not_kept():
    Saved.frames_drawn = 0
    summary = run(Saved, episodes=300, best=2, worst=1, **PNG)
    assert (method_of(summary), len(summary.videos), summary.missing_videos) == ("states", 3, [])
    assert_shows_its_episodes(summary)
    assert Saved.frames_drawn < 200 < summary.steps / 10
    with contextlib.closing(sqlite3.connect(Path(summary.folder, "episodes.sqlite"))) as db:
        assert db.execute("SELECT count(*) FROM states").fetchone() == (0,)


def test_frames_are_left_out_as_asked_also_in_another_interpreter():
    summary = run(f"{state_toys.__file__}:Saved", python=sys.executable, episodes=20, best=2, frame_every=4, **PNG)
    assert method_of(summary) == "states"
    assert_shows_its_episodes(summary, lambda length: [*range(0, length, 4), length])


def test_a_state_that_does_not_give_the_frames_is_not_used():
    summary = run(HalfSaved, episodes=20, best=2, **PNG)
    assert method_of(summary) == "live"
    assert_shows_its_episodes(summary)


def test_a_resume_draws_what_an_interrupted_run_had_saved():
    with pytest.raises(KeyError), rollcast.Rollout(Saved, workers=0, best=2, out="a", **PNG) as rollout:
        list(rollout.episodes(30))
        raise KeyError
    assert not rollcast.open("a").videos
    summary = run(Saved, episodes=30, best=2, out="a", resume=True, **PNG)
    assert len(summary.videos) == 2
    assert_shows_its_episodes(summary)


def test_a_run_that_turns_out_not_to_repeat_goes_on_with_states():
    summary = run(LateNoise, episodes=400, every=190, best=1, frame_every=100, envs_per_worker=2, **PNG)
    assert method_of(summary) == "states" and 380 in [video["episode"] for video in summary.videos]
    assert_shows_its_episodes(summary, lambda length: [0, 100, 200, 300, 320])


def test_an_engine_is_drawn_from_its_rows_of_state():
    summary = run(SavedEngine, episodes=40, best=3, envs_per_worker=4, **PNG)
    assert method_of(summary) == "states" and len(summary.videos) == 3
    assert_shows_its_episodes(summary, lambda length: [*range(length), length - 1])


@pytest.mark.parametrize(
    ("env", "options", "methods"),
    [
        (tinted_by_slot, {"envs_per_worker": 4}, ["states"]),
        (
            Tinted,
            {"cases": [{"name": name, "options": {name: True}} for name in ("plain", "lucky")]},
            ["states", "live"],
        ),
        (Tinted, {"vary": {"options.lucky": [False, True]}}, ["live"]),
    ],
)
@pytest.mark.slow
def test_what_a_slot_or_a_case_shows_besides_its_state_is_in_its_video(env, options, methods):
    summary = run(env, episodes=12, every=1, video_format="png", record=["key", "tint"], **options)
    with reading(Path(summary.folder)) as ledger:
        assert [group.capture for group in ledger.groups().values()] == methods
    assert len(summary.videos) == summary.episodes
    assert_shows_its_episodes(summary)
    for video in summary.videos:
        assert (png_frames(summary, video)[:, 1] == rows(summary)[video["episode"]]["info"]["tint"]).all()


@pytest.mark.parametrize("env", [NoisyReacher, reachers])
def test_mujoco_states_give_the_pixels_that_the_episode_had(needs, env):
    needs("gl")
    limit = {"max_steps": 6} if env is NoisyReacher else {}
    options = {"episodes": 2, "envs_per_worker": 2, "observe": {"eye": "render"}, "keep_observations": True}
    summary = run(env, best=2, video_format="png", video_quality="full", **options, **limit)
    assert method_of(summary) == "states" and len(summary.videos) == len(rows(summary))
    for video in summary.videos:
        seen = rollcast.open(summary.folder).episode(video["episode"]).observations["eye"]
        assert np.abs(seen[-1].astype(int) - seen[1]).max() > 50
        assert np.abs(png_frames(summary, video) - seen).max() <= 1


def test_a_video_whose_last_frame_the_states_do_not_give_is_refused():
    summary = run(state_toys.Scarred, episodes=40, every=1, **PNG)
    is_marked = {row["episode"]: row["info"]["key"] % 2 == 0 for row in rows(summary)}
    assert method_of(summary) == "states"
    assert [each["episode"] for each in summary.missing_videos] == [each for each in is_marked if is_marked[each]]
    assert all("--capture live" in each["reason"] for each in summary.missing_videos)
    assert_shows_its_episodes(summary)


@pytest.mark.parametrize(("steps", "videos"), [(6, 1), (20, 0)])
def test_mujoco_with_a_render_of_its_own_is_checked_too(needs, steps, videos):
    needs("gl")
    summary = run(state_toys.MarkedReacher, episodes=3, envs_per_worker=2, best=1, max_steps=steps)
    assert (method_of(summary), len(summary.videos), len(summary.missing_videos)) == ("states", videos, 1 - videos)
