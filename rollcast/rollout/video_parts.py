"""Cuts videos into parts, so that all workers draw for about as long, and joins the parts again."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from rollcast.data.records import UNLIMITED, Video
from rollcast.media.frames import alike
from rollcast.media.video import concatenated


class Cost(NamedTuple):
    """What one video takes to draw."""

    seconds: float
    least_seconds: float  # for a part to be worth its own replay
    length: int  # in steps
    frame_every: int


def cut_into_parts(costs: Sequence[Cost], workers: int) -> list[list[range]]:
    """Each video's parts, as steps. The videos are laid end to end, and cut wherever a worker's share is full."""
    share, start, parts = sum(cost.seconds for cost in costs) / workers, 0.0, []
    for cost in costs:
        cuts, last = [0], 0.0
        for seconds in (share * worker - start for worker in range(1, workers)):
            if min(seconds - last, cost.seconds - seconds) >= cost.least_seconds:
                step = round(seconds / cost.seconds * cost.length / cost.frame_every) * cost.frame_every
                if cuts[-1] < step < cost.length:
                    cuts.append(step)
                    last = seconds
        parts.append(list(itertools.starmap(range, itertools.pairwise([*cuts, UNLIMITED]))))
        start += cost.seconds
    return parts


def joined(parts: Sequence[Video], video_format: str) -> Video | None:
    """None if two parts draw the frame at their border differently, as where each frame shows a trail of the last."""
    if (failed := next((part for part in parts if part.problem), None)) or len(parts) == 1:
        return failed or parts[0]
    for earlier, later in itertools.pairwise(parts):
        first, ending, beginning = earlier.first_frame, earlier.next_frame, later.first_frame
        assert first is not None and ending is not None and beginning is not None
        if first.shape != beginning.shape or not alike(ending, beginning):
            return None
    return Video(
        parts[0].episode,
        concatenated([part.data for part in parts], video_format),
        frames=sum(part.frames for part in parts),
        seconds=sum(part.seconds for part in parts),
        blank=all(part.blank for part in parts),
    )
