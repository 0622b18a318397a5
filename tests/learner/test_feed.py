import asyncio

from rollcast.learner.feed import EpisodeFeed, FeedItem
from rollcast.options.settings import OutputConfig


def item(*episodes):
    return FeedItem([], set(episodes))


def drain(feed):
    async def items():
        feed.end()
        return [each.episodes for _ in range(9) if (each := await feed.get())]

    return asyncio.run(items())


def test_a_full_feed_says_so_and_loses_nothing():
    feed, was_full = EpisodeFeed(2, OutputConfig(), on_drop=None), []
    for episode in range(3):
        feed.put(item(episode))
        was_full.append(feed.full)
    assert (was_full, drain(feed), feed.full) == ([False, True, True], [{0}, {1}, {2}], False)


def test_drop_oldest_counts_the_episodes_that_it_drops():
    dropped = []
    feed = EpisodeFeed(2, OutputConfig(drop_oldest=True, max_lag=0), dropped.append)
    for each in (item(0, 1, 2), item(3), item(4), item(5)):
        feed.put(each)
    assert (feed.full, dropped, feed.allowance, drain(feed)) == (False, [3, 1], 5, [{4}, {5}])


def test_the_allowance_grows_only_when_the_consumer_asks_again():
    async def consume():
        feed = EpisodeFeed(2, OutputConfig(max_lag=3), on_drop=None)
        feed.put(item(0, 1))
        await feed.get()
        while_in_use, waiting = feed.allowance, asyncio.create_task(feed.get())
        await feed.changed.wait()
        assert (while_in_use, feed.allowance, waiting.done()) == (4, 6, False)
        feed.put(item(2))
        return await waiting

    assert asyncio.run(consume()).episodes == {2}
