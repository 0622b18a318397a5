"""The supervisor over real actors in this process. One that raises LostError stands for one whose process died."""

import asyncio

import pytest

from rollcast import RunError
from rollcast.runtime.backend import LostError, Needs
from rollcast.runtime.local import LocalBackend
from rollcast.runtime.supervisor import ActorDiedError, SupervisedActor


class Keeper:
    def __init__(self):
        self.history = []

    def keep(self, value):
        if value == "bad":
            raise RunError("cannot keep that")
        self.history.append(value)

    def kept(self):
        return list(self.history)

    def die(self):
        raise LostError


def with_actor(test):
    async def run():
        actor = SupervisedActor(LocalBackend(), Keeper, (), Needs(), "It keeps dying.")
        try:
            await test(actor)
        finally:
            await actor.close()

    return lambda: asyncio.run(run())


@with_actor
async def test_state_is_sent_once_and_again_to_a_replacement(actor):
    for value in ("a", "a", "b"):
        actor.configure(Keeper.keep, value)
        await actor.call(Keeper.kept)
    assert await actor.call(Keeper.kept) == ["a", "b"]
    with pytest.raises(ActorDiedError):
        await actor.call(Keeper.die)
    assert await actor.call(Keeper.kept) == ["b"]


@with_actor
async def test_no_call_answers_from_old_state_after_setting_it_failed(actor):
    actor.configure(Keeper.keep, "bad")
    for _ in range(2):
        with pytest.raises(RunError, match="cannot keep that"):
            await actor.call(Keeper.kept)
    actor.configure(Keeper.keep, "good")
    assert await actor.call(Keeper.kept) == ["good"]


@with_actor
async def test_a_death_that_two_calls_notice_counts_once(actor):
    await actor.ready()
    calls = [actor.submit_pair(Keeper.die)[0] for _ in range(2)]
    results = await asyncio.gather(*map(actor.get, calls), return_exceptions=True)
    assert ([type(result) for result in results], actor.deaths) == ([ActorDiedError] * 2, 1)


@with_actor
async def test_it_gives_up_after_six_deaths_with_no_answer_between(actor):
    for method in [*[Keeper.die] * 5, Keeper.kept, *[Keeper.die] * 5]:
        await asyncio.gather(actor.call(method), return_exceptions=True)
    with pytest.raises(RunError, match="It keeps dying"):
        await actor.call(Keeper.die)
    assert actor.deaths == 11
