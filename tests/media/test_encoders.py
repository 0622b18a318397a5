"""Each format, read back by another library than the one that wrote it."""

from pathlib import Path

import cv2
import numpy as np
import pytest
from helpers import run
from PIL import Image, ImageSequence
from toys import Counter, colour_for

import rollcast
from rollcast.media.video import encode


def read(path):
    """The frames, and the seconds that they last."""
    if path.suffix == ".frames":
        return [cv2.imread(str(each))[..., ::-1] for each in sorted(path.iterdir())], None
    if path.suffix == ".gif":
        with Image.open(path) as image:
            assert image.info["loop"] == 0
            shown = [(np.array(each.convert("RGB")), each.info["duration"]) for each in ImageSequence.Iterator(image)]
        assert min(duration for _, duration in shown) >= 20
        return [frame for frame, _ in shown], sum(duration for _, duration in shown) / 1000
    capture = cv2.VideoCapture(str(path))
    assert (
        int(capture.get(cv2.CAP_PROP_FOURCC)).to_bytes(4, "little") == {".avi": b"MJPG", ".mp4": b"h264"}[path.suffix]
    )
    frames = []
    while (frame := capture.read()[1]) is not None:
        frames.append(frame[..., ::-1])
    return frames, len(frames) / capture.get(cv2.CAP_PROP_FPS)


@pytest.mark.parametrize("video_format", ["mp4", "gif", "avi", "png"])
def test_frames_colours_and_duration(video_format):
    options = {"best": 2, "video_format": video_format, "grid": True, "env_args": {"length": 14}, "out": "a"}
    run(Counter, episodes=5, **options)
    summary = run(Counter, episodes=60, out="a", resume=True, best=2, env_args={"length": 14})  # the ranking changes
    assert len(list(Path("a/videos/best").iterdir())) == 3
    expected = []
    for video in summary.videos:
        frames, seconds = read(Path("a", video["path"]))
        expected.append([colour_for(rollcast.open("a").row(video["episode"])["seed"], step) for step in range(15)])
        assert np.abs(np.array(frames, int)[:, 16, 24] - expected[-1]).max() <= 5 * (video_format != "png")
        assert seconds in (None, pytest.approx(15 / 20))
    grid, seconds = read(Path("a", *summary.grids))
    assert np.abs(np.array(grid, int)[:, 4, [24, 72]] - np.stack(expected, 1)).max() <= 12
    assert seconds in (None, pytest.approx(15 / 20))
    assert len(read(rollcast.open("a", Counter).replay(summary.videos[0]["episode"], "other.avi"))[0]) == 15


@pytest.mark.parametrize(("fps", "count"), [(30, 90), (125, 36), (2, 90)])
def test_a_gif_keeps_its_speed_and_its_first_and_last_frame(fps, count):
    Path("a.gif").write_bytes(encode((np.full((9, 9, 3), 2 * n, np.uint8) for n in range(90)), fps, "gif"))
    frames, seconds = read(Path("a.gif"))
    assert (len(frames), frames[0].max(), frames[-1].max()) == (count, 0, 178)
    assert seconds == pytest.approx(90 / fps, abs=0.021)
