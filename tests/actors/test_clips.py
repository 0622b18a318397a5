"""Videos that are chosen by episode number or by step, and not by rank."""

from pathlib import Path

import numpy as np
import pytest
from helpers import frames, ledger, rows, run, video_frames
from toys import Counter, colour_for

import rollcast

RENDERED = []


class Watched(Counter):
    def render(self):
        RENDERED.append((self.key, self.t))
        return super().render()


def rendered_in(summary):
    """The (episode, step) of each frame rendered since the last call, without the probe's, which has other seeds."""
    seeds = {row["seed"]: row["episode"] for row in rows(summary)}
    found, RENDERED[:] = [(seeds[key], step) for key, step in RENDERED if key in seeds], []
    return found


@pytest.mark.parametrize("capture", ["reuse", "live"])
@pytest.mark.parametrize(("slot", "expected"), [(None, [0, 5, 10, 15, 20, 25]), (1, [1, 21])])
def test_every_nth_episode_has_a_video_and_no_other(capture, slot, expected):
    summary = run(Watched, episodes=30, every=5, slot=slot, envs_per_worker=4, capture=capture)
    assert [video["path"] for video in summary.videos] == [f"videos/every/episode-{n}.mp4" for n in expected]
    assert sorted({episode for episode, _ in rendered_in(summary)}) == expected
    for video in summary.videos:
        colours = [colour_for(rows(summary)[video["episode"]]["seed"], t) for t in range(video["length"] + 1)]
        assert np.abs(video_frames(summary, video)[:, 9, 9] - colours).max() <= 5


def test_a_resumed_run_keeps_the_videos_of_an_earlier_period():
    run(Counter, episodes=7, every=3, out="a")
    summary = run(Counter, episodes=11, every=5, out="a", resume=True)
    assert [video["episode"] for video in summary.videos] == [0, 3, 5, 6, 10]


def test_ranking_every_nth_episode_records_only_those():
    summary = run(Watched, episodes=40, best=2, rank_every=8, capture="live")
    best = sorted(rows(summary)[::8], key=lambda row: -row["return"])[:2]
    assert [video["episode"] for video in summary.videos] == [row["episode"] for row in best]
    assert {episode for episode, _ in rendered_in(summary)} == {0, 8, 16, 24, 32}


def test_clips_span_episodes_are_flushed_and_nothing_else_is_rendered():
    options = {"episodes": 10, "envs_per_worker": 2, "env_args": {"length": 4}}
    summary = run(Watched, clip_when=lambda step: step in (2, 3, 18), clip_length=5, **options)
    assert [Path(path).name for path in summary.clips] == [f"step-{n}-slot-{s}.mp4" for n in (2, 18) for s in (0, 1)]
    shown = [(1, 2), (1, 3), (1, 4), (3, 0), (3, 1)]
    assert [each for each in rendered_in(summary) if each[0] % 2] == [*shown, (9, 2), (9, 3), (9, 4)]
    colours = [colour_for(rows(summary)[episode]["seed"], step) for episode, step in shown]
    assert np.abs(frames(Path(summary.folder, summary.clips[1]))[:, 9, 9] - colours).max() <= 5
    assert ledger(summary) == ledger(run(Counter, **options))


def test_a_clips_length_counts_the_frames_that_are_kept():
    summary = run(Counter, episodes=1, env_args={"length": 23}, clip_when=99, clip_length=5, frame_every=4, slot=0)
    assert np.abs(frames(Path(summary.folder, *summary.clips))[:, 9, 9, 2] - np.arange(5) * 40).max() <= 5


@pytest.mark.slow
def test_a_learners_fragments_have_clips_of_200_frames_in_a_grid():
    with rollcast.Rollout(Counter, workers=2, best=0, clip_when=250, grid=True, envs_per_worker=5) as rollout:
        list(rollout.fragments(130, 10, count=2))
    first, last = (frames(rollout.folder / path) for path in rollout.summary.clips)
    assert first.shape == (200, 2 * 32, 3 * 48, 3) and 10 <= len(last) < 20
