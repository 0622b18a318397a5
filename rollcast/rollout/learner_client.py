"""Feeds a stream to a learner in an actor of its own. Arrays go to it, and its weights come back, by reference."""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from rollcast.core.errors import InputError
from rollcast.learner.learner_actor import LearnerActor
from rollcast.rollout.stats import RunStats
from rollcast.rollout.stream import Stream
from rollcast.rollout.weights import WeightStore
from rollcast.runtime.backend import Backend, LostValueError, Needs
from rollcast.runtime.supervisor import ActorDiedError, SupervisedActor
from rollcast.usercode import Portable

log = logging.getLogger("rollcast")
GIVING_UP = "The learner keeps dying. Check its memory, or run it in this process."


def start_learner(
    backend: Backend, factory: Portable, weight_patterns: list[str], needs: Needs
) -> SupervisedActor[LearnerActor]:
    return SupervisedActor(backend, LearnerActor, (factory, weight_patterns), needs, GIVING_UP)


async def feed_learner(
    start: Callable[[], SupervisedActor[LearnerActor]], stream: Stream[Any], weights: WeightStore, stats: RunStats
) -> tuple[Any, Any]:
    """Gives the learner's result, and its last weights."""
    if stream.has_started:
        raise InputError("This stream has been started already. Give the learner a new one.")
    learner, last_published = start(), None

    async def start_if_new() -> None:
        if not learner.is_up:
            deaths_in_a_row = learner.deaths_in_a_row
            await learner.call(LearnerActor.restore, weights.latest.values)
            learner.deaths_in_a_row = deaths_in_a_row  # only an answer from `learn` shows that it works

    try:
        while item := await stream.next_feed_item(by_reference=True):
            is_restored = False
            try:
                await start_if_new()
                is_restored = True
                changed, new = learner.submit_pair(LearnerActor.learn, replace(item, contents=()), *item.contents)
                if await learner.get(changed):
                    weights.publish(new.ref, weights.latest.version + 1)
                    last_published = new
            except ActorDiedError:
                log.warning("The learner died. A new one starts from the current weights.")
                stats.add_dropped(len(item))
            except LostValueError:
                if not is_restored:  # the weights are lost, and not just this item's arrays
                    raise
                stats.add_dropped(len(item))
        await start_if_new()
        return await learner.call(LearnerActor.result), last_published and await learner.get(last_published)
    finally:
        stream.stop()
        await learner.close()
