import numpy as np
from parts import jobs, sampler_of, seed_of
from toys import colour_for

from rollcast.actors.camera import plan_capture
from rollcast.actors.messages import Budget
from rollcast.data.groups import Group
from rollcast.media.video import decode
from rollcast.options.settings import VideoSelection

LIVE = plan_capture(Group(capture="live"), VideoSelection())


def test_only_episodes_that_may_be_ranked_bring_their_videos():
    sampler = sampler_of(render=True, best=1, every=5)
    sampler.capture_as(LIVE)
    sampler.submit(jobs(range(9)))
    sampler.sample(Budget())
    rows = sampler.flush()[0].rows
    returns = np.sort(rows.table, order="episode")["return"]
    assert set(rows.videos) == {0, 5, *(n for n in range(1, 9) if returns[n] > returns[:n].max())}
    for episode, length in rows.table[["episode", "length"]].tolist():
        if video := rows.videos.get(episode):
            colours = np.array(list(decode(video.data)[2])).mean(axis=(1, 2))
            assert np.abs(colours - [colour_for(seed_of(episode), time) for time in range(length + 1)]).max() < 5


def test_live_capture_begins_with_the_next_episode():
    sampler = sampler_of(width=1, best=0, every=1, env_args={"length": 4})
    sampler.submit(jobs(range(3)))
    sampler.sample(Budget(batch_steps=2))
    sampler.capture_as(LIVE)
    sampler.sample(Budget())
    assert {episode: video.frames for episode, video in sampler.flush()[0].rows.videos.items()} == {1: 5, 2: 5}
