import io
import os
import time

import av
import numpy as np
import pytest
from helpers import png_frames, rows, run
from hypothesis import given
from hypothesis import strategies as st
from toys import Counter, colour_for

from rollcast.data.records import UNLIMITED
from rollcast.media.video import concatenated, decode, encode
from rollcast.rollout.video_parts import Cost, cut_into_parts


@given(st.lists(st.integers(1, 3000), max_size=8), st.integers(1, 40), st.integers(1, 9))
def test_parts_hold_each_step_once_and_each_begins_with_a_frame(lengths, workers, frame_every):
    cuts = cut_into_parts([Cost(length / 100, 0.5, length, frame_every) for length in lengths], workers)
    assert sum(map(len, cuts)) < len(lengths) + workers
    for length, parts in zip(lengths, cuts, strict=True):
        assert [step for part in parts for step in range(length + 1) if step in part] == list(range(length + 1))
        assert all(part.start % frame_every == 0 and part.start < length for part in parts)


def test_three_videos_keep_two_workers_equally_busy_and_a_cheap_one_stays_whole():
    whole, halves = [range(UNLIMITED)], [range(500), range(500, UNLIMITED)]
    assert cut_into_parts([Cost(10, 0.5, 1000, 1)] * 3, 2) == [whole, halves, whole]
    assert cut_into_parts([Cost(0.9, 0.5, 1000, 1)], 2) == [whole]


@pytest.mark.parametrize("fps", [20, 12.5, 30000 / 1001])
@pytest.mark.parametrize("video_format", ["mp4", "avi", "png"])
def test_joined_parts_decode_to_exactly_their_own_frames_at_their_rate(video_format, fps):
    images = np.random.default_rng(0).integers(0, 255, (30, 34, 50, 3), np.uint8)
    parts = [encode(each, fps, video_format) for each in (images[:1], images[1:18], images[18:])]
    rate, count, found = decode(whole := concatenated(parts, video_format))
    assert np.array_equal(list(found), [image for part in parts for image in decode(part)[2]]) and count == 30
    assert rate == pytest.approx(decode(encode(images, fps, video_format))[0], rel=1e-3)
    if video_format == "mp4":
        assert whole.index(b"moov") < whole.index(b"mdat")
        with av.open(io.BytesIO(whole)) as file:
            assert [frame.time for frame in file.decode(video=0)] == pytest.approx(np.arange(30) / fps)


class Slow(Counter):
    """Its frames take long, and show which process drew them in a way that no eye would see."""

    def render(self):
        time.sleep(0.03)
        image = super().render()
        image[1, :30, 0] += np.array([int(bit) for bit in f"{os.getpid():030b}"], np.uint8)
        return image


class Trailing(Slow):
    """Each frame shows how many have been drawn in its episode."""

    def reset(self, **arguments):
        self.drawn = 0
        return super().reset(**arguments)

    def render(self):
        image, self.drawn = super().render(), self.drawn + 1
        image[2] = self.drawn
        return image


@pytest.mark.slow
@pytest.mark.parametrize(("env", "processes"), [(Slow, 2), (Trailing, 1)])
def test_two_workers_share_a_video_unless_its_frames_depend_on_earlier_ones(env, processes):
    summary = run(env, workers=2, episodes=40, best=1, video_format="png", env_args={"length": 200})
    found, seed = png_frames(summary, summary.videos[0]), rows(summary)[summary.videos[0]["episode"]]["seed"]
    assert found[:, 0, 0].tolist() == [list(colour_for(seed, step)) for step in range(201)]
    assert len(np.unique(found[:, 1, :, 0], axis=0)) == processes
    assert env is Slow or found[:, 2, 0, 0].tolist() == list(range(1, 202))
