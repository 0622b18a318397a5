"""Small asyncio tools: every task here has an owner that ends it."""

import asyncio
import contextlib
import threading
from collections.abc import Coroutine, Iterable
from concurrent.futures import Future
from typing import Any, TypeVar

from rollcast.runtime.threads import CallerThread

T = TypeVar("T")


async def cancel(tasks: Iterable[asyncio.Future[Any]]) -> None:
    tasks = list(tasks)
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


class Signal:
    """Wakes all who wait at that moment."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def notify(self) -> None:
        self._event.set()
        self._event = asyncio.Event()

    async def wait(self) -> None:
        await self._event.wait()


class LoopThread:
    """An event loop in its own thread, so that actors are served while the user's code computes."""

    def __init__(self, caller_thread: CallerThread | None = None) -> None:
        self._caller_thread = caller_thread  # which `block` serves meanwhile
        self.loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._serve, name="rollcast", daemon=True)
        self._thread.start()

    def _serve(self) -> None:
        with contextlib.closing(self.loop):
            self.loop.run_forever()
            if tasks := asyncio.all_tasks(self.loop):
                self.loop.run_until_complete(cancel(tasks))
            self.loop.run_until_complete(self.loop.shutdown_default_executor())

    def submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self.loop)

    async def wait(self, work: Coroutine[Any, Any, T]) -> T:
        return await asyncio.wrap_future(self.submit(work))

    def block(self, work: Coroutine[Any, Any, T]) -> T:
        future = self.submit(work)
        try:
            if self._caller_thread:
                self._caller_thread.serve_until(future)
            return future.result()
        finally:
            future.cancel()  # after Ctrl-C

    def stop(self) -> None:
        self.loop.call_soon_threadsafe(self.loop.stop)
        self._thread.join(5)
