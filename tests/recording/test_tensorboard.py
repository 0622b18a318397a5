import io

import numpy as np
import pytest
from helpers import rows
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from toys import Succeeding, colour_for

import rollcast


def test_tensorboard_reads_the_curves_while_the_run_goes_on_and_then_the_best_video():
    with rollcast.Rollout(Succeeding, workers=0, best=1, out="a") as rollout:
        list(rollout.episodes(250))
        events = EventAccumulator("a/tensorboard").Reload()
    recent = sorted(rows("a"), key=lambda row: row["time"])[-100:]
    for tag, name in (("ep_rew_mean", "return"), ("ep_len_mean", "length"), ("success_rate", "success")):
        points = events.Scalars(f"rollout/{tag}")
        assert (points[-1].step, points[-1].value) == (750, pytest.approx(np.mean([row[name] for row in recent])))
        assert len(points) > 100 and (np.diff([point.step for point in points]) > 0).all()
    assert events.Scalars("time/fps")[-1].value > 0
    (shown,) = EventAccumulator("a/tensorboard/videos").Reload().Images("videos/best-1")
    gif, seed = (
        Image.open(io.BytesIO(shown.encoded_image_string)),
        rows("a")[rollout.summary.videos[0]["episode"]]["seed"],
    )
    assert gif.n_frames == 4 and gif.convert("RGB").getpixel((5, 5)) == pytest.approx(colour_for(seed, 0), abs=6)
