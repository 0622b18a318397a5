from pathlib import Path

import numpy as np
import psutil
import pytest
from helpers import frames

from rollcast.media.frames import to_rgb
from rollcast.media.video import VideoWriter, decode, together

RED = np.full((33, 47, 3), (255, 0, 0), np.uint8)


def encode(pictures, fps=None):
    writer = VideoWriter(fps)
    for picture in pictures:
        writer.add(to_rgb(picture))
    return writer.finish()


@pytest.mark.parametrize(
    ("picture", "colour"),
    [
        (RED, (255, 0, 0)),
        (RED / 255, (255, 0, 0)),
        (RED.astype(np.float32), (255, 0, 0)),
        (RED.transpose(2, 0, 1), (255, 0, 0)),
        (np.dstack([RED, RED[..., 0]]), (255, 0, 0)),
        (RED[..., 0] // 2, (127, 127, 127)),
    ],
    ids=["odd", "unit floats", "byte floats", "channels first", "RGBA", "grey"],
)
def test_any_kind_of_frame_keeps_its_colour(picture, colour):
    Path("a.mp4").write_bytes(encode([picture] * 3))
    found = frames("a.mp4")
    assert found.shape == (3, 34, 48, 3)
    assert np.abs(found.astype(int) - colour).max() <= 4


def test_a_reused_frame_buffer_gives_distinct_frames():
    buffer = np.zeros((16, 16, 3), np.uint8)
    Path("a.mp4").write_bytes(encode(buffer.fill(level) or buffer for level in range(0, 250, 10)))
    assert np.abs(frames("a.mp4").mean(axis=(1, 2, 3)) - range(0, 250, 10)).max() < 4


@pytest.mark.parametrize(("videos", "length"), [(1, 20_000), (1000, 2)])
@pytest.mark.slow
def test_memory_does_not_grow_with_frames_or_videos(videos, length):
    frame, process = np.zeros((64, 64, 3), np.uint8), psutil.Process()
    encode([frame] * 100)
    before, files, peak = process.memory_info().rss, process.num_fds(), 0

    def measured_frames():
        nonlocal peak
        yield from [frame] * length
        peak = max(peak, process.memory_info().rss)

    for _ in range(videos):
        encode(measured_frames())
    assert peak - before < 30e6  # the raw frames of the long one are 245 MB
    assert process.num_fds() <= files


def test_each_tile_of_a_grid_keeps_its_own_pace():
    def greys(count, rate):
        return encode((np.full((32, 32, 3), 100 * (place % 2), np.uint8) for place in range(count)), rate)

    rate, _, images = decode(together([greys(2, 5), greys(4, 10)], ["", ""], row=True))
    assert rate == pytest.approx(10)
    assert [(round(each[16, 8, 0], -2), round(each[16, -8, 0], -2)) for each in images] == [
        (0, 0),
        (0, 100),
        (100, 0),
        (100, 100),
    ]


def test_a_float_frame_that_overshoots_is_clipped():
    frame = np.full((2, 2, 3), 0.6)
    frame[0, 0] = 1.05
    assert to_rgb(frame)[..., 0].tolist() == [[255, 153], [153, 153]]
