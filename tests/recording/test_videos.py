from pathlib import Path

import numpy as np

from rollcast.data.groups import Group
from rollcast.data.records import ROW, Video
from rollcast.options.settings import Settings
from rollcast.recording.videos import VideoStore


def store_of(**options):
    return VideoStore(Path(), Settings.from_keywords(options))


def offer(store, scores, subfolders=("",), render=True):
    table = np.zeros(len(scores), ROW)
    table["episode"], table["score"] = list(scores), list(scores.values())
    store.offer(Group(subfolders=subfolders), table)
    store.arrange()
    wanted = list(store.wanted())
    for episode in wanted if render else ():
        store.store(Video(episode, str(episode).encode()))
    store.remove_replaced()
    return wanted


def files():
    return {str(path.relative_to("videos")): path.read_text() for path in Path("videos").rglob("*.mp4")}


def test_a_better_episode_renames_the_others_and_only_it_is_rendered():
    store = store_of(best=2)
    assert (offer(store, {0: 1, 1: 2}), offer(store, {2: 3, 3: 0}), offer(store, {4: 0})) == ([1, 0], [2], [])
    assert files() == {"best/1-episode-2.mp4": "2", "best/2-episode-1.mp4": "1"}


def test_one_video_fills_every_place_of_its_episode():
    assert offer(store_of(best=1, worst=1), {7: 1}, subfolders=("", "cases/a")) == [7]
    assert files() == {f"{case}{kind}/1-episode-7.mp4": "7" for case in ("", "cases/a/") for kind in ("best", "worst")}


def test_a_video_that_comes_after_its_episode_was_displaced_is_not_stored():
    store = store_of(best=1)
    offer(store, {0: 1}, render=False)
    offer(store, {1: 2})
    store.store(Video(0, b"0"))
    assert files() == {"best/1-episode-1.mp4": "1"}


def test_a_problem_is_listed_and_not_asked_for_again():
    store = store_of(best=2)
    offer(store, {0: 2, 1: 1}, render=False)
    store.store(Video(0, problem="no frames"))
    assert offer(store, {2: 3}, render=False) == [2]
    assert [(each["episode"], each["reason"]) for each in store.missing("later")] == [(2, "later"), (0, "no frames")]


def test_a_new_store_keeps_the_files_and_asks_only_for_those_that_are_gone():
    offer(store_of(best=2), {0: 1, 1: 2})
    Path("videos/best/2-episode-0.mp4").unlink()
    assert offer(store_of(best=2), {0: 1, 1: 2}) == [0]


def test_a_displaced_video_stays_until_its_replacement_is_on_disk_also_across_a_restart():
    offer(store := store_of(best=2), {0: 1, 1: 2})
    offer(store, {2: 3, 3: 4}, render=False)
    assert files() == {"best/episode-0.mp4": "0", "best/episode-1.mp4": "1"}
    offer(store := store_of(best=2), {0: 1, 1: 2, 2: 3, 3: 4}, render=False)
    store.store(Video(3, b"3"))
    store.store(Video(2, problem="no frames"))
    store.remove_replaced()
    assert files() == {"best/1-episode-3.mp4": "3", "best/episode-1.mp4": "1"}
    assert offer(store_of(best=3), {0: 1, 1: 2, 2: 3, 3: 4}) == [2]
    assert files() == {f"best/{rank}-episode-{4 - rank}.mp4": str(4 - rank) for rank in (1, 2, 3)}


def test_a_ranking_that_is_switched_off_loses_no_video_and_its_ranks_stay_true():
    offer(store_of(best=2), {0: 1, 1: 2})
    for _ in range(2):
        assert offer(store_of(best=0), {0: 1, 1: 2, 2: 3}) == []
        assert files() == {"best/2-episode-1.mp4": "1", "best/episode-0.mp4": "0"}
