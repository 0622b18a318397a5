"""`Rollout`: the asyncio interface."""

import asyncio
from collections.abc import AsyncIterator
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from rollcast.core.errors import InputError
from rollcast.core.records import Episode
from rollcast.core.settings import check_amount
from rollcast.recording.summary import Summary
from rollcast.rollout.feed import Feed, Parcel
from rollcast.rollout.session import Session
from rollcast.rollout.tasks import LoopThread, cancel


def status_after(error: BaseException | None) -> str:
    return "finished" if error is None else "failed" if isinstance(error, Exception) else "interrupted"


class Stream:
    """One call's episodes. It owns the task that plays them."""

    def __init__(self, session: Session, episodes: int | None, steps: int | None) -> None:
        self._session, self._amount = session, (episodes, steps)
        self._task: asyncio.Task[None] | None = None

    async def next(self) -> Parcel | None:
        if self._task is None:
            await self._session.stop()  # an earlier loop that was left with `break`
            self._feed = Feed(bound=max(2, self._session.crew.pool.size))
            self._task = asyncio.create_task(self._session.play(*self._amount, self._feed, more=True))
            self._task.add_done_callback(lambda _: self._feed.end())
        parcel = await self._feed.take()
        if parcel is None and not self._task.cancelled():
            self._task.result()
        return parcel

    async def stop(self) -> None:
        await cancel([self._task] if self._task else [])


class Rollout:
    """Plays a policy on a pool of actors, records every episode, and feeds them to the caller.

    Keywords are those of `rollcast.run`. Leaving `async with`, by any path, ends the actors and
    writes the summary; leaving it without an error also renders the ranked videos.
    """

    def __init__(self, env: Any, policy: Any = "random", **options: Any) -> None:
        self._session = Session(env, policy, options)
        self._thread: LoopThread | None = None
        self._used = False

    @property
    def folder(self) -> Path | None:
        """The run folder. One that Rollcast names is known once the rollout is entered."""
        return self._session.folder

    @property
    def summary(self) -> Summary | None:
        """Known once the rollout is left."""
        return self._session.summary

    @property
    def _loop(self) -> LoopThread:
        if self._thread is None:
            raise InputError("Use a Rollout inside `async with rollcast.Rollout(...) as rollout:`.")
        return self._thread

    async def __aenter__(self) -> Self:
        if self._used:
            raise InputError("A Rollout can be entered once. Make a new one, with resume=True to continue its run.")
        self._thread, self._used = LoopThread(), True
        try:
            await self._loop.wait(self._session.open())
        except BaseException as error:
            await self._close(error)
            raise
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        try:
            if error is None:
                await self._loop.wait(self._session.render())
        except BaseException as late:
            error = late
            raise
        finally:
            await self._close(error)

    async def _close(self, error: BaseException | None) -> None:
        thread, self._thread = self._loop, None
        closing = thread.submit(self._session.close(status_after(error)))
        try:
            await asyncio.shield(asyncio.wrap_future(closing))
        finally:
            closing.exception()  # even if cancelled again: nothing may be left running
            thread.stop()

    async def episodes(self, count: int | None = None, *, steps: int | None = None) -> AsyncIterator[Episode]:
        """The next `count` episodes, or those that make up `steps` steps, or all for ever, as they finish."""
        check_amount(count, steps)
        stream = Stream(self._session, count, steps)
        try:
            while parcel := await self._loop.wait(stream.next()):
                for episode in parcel.content.episodes(parcel.episodes):
                    yield episode
        finally:
            if self._thread:
                self._thread.submit(stream.stop())
