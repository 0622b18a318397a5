"""Threads and asyncio tasks, each with an owner that ends it, and limits on numerical libraries' threads."""

import asyncio
import contextlib
import os
import queue
import signal
import sys
import threading
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Iterator
from concurrent.futures import Future
from typing import Any, TypeVar

import threadpoolctl

from rollcast.errors import RunError, explain

THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENCV_FOR_THREADS_NUM",
    "LP_NUM_THREADS",
    "PJRT_NPROC",  # JAX's
)
Call = tuple[Future[Any], Callable[[], Any]]
T = TypeVar("T")


class _CallQueue:
    """Calls that wait for a thread to make them."""

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[Call | None] = queue.SimpleQueue()

    def submit(self, function: Callable[[], Any]) -> Future[Any]:
        future: Future[Any] = Future()
        future.set_running_or_notify_cancel()  # as on Ray, a call that was made cannot be taken back
        self._calls.put((future, function))
        return future


def _make_call(call: Call) -> None:
    future, function = call
    try:
        future.set_result(function())
    except (SystemExit, KeyboardInterrupt) as error:  # either would end the event loop that awaits it
        if isinstance(error, KeyboardInterrupt) and threading.current_thread() is threading.main_thread():
            raise  # Ctrl-C, which is for whoever runs the calls
        future.set_exception(RunError(f"The environment or policy tried to end the program:\n{explain(error)}"))
    except BaseException as error:
        future.set_exception(error)


class SerialThread(_CallQueue):
    """Runs calls in order on one daemon thread. A pool's thread would be joined at exit, hung or not."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.thread = threading.Thread(target=self._serve, name=name, daemon=True)
        self.thread.start()

    def stop(self) -> None:
        self._calls.put(None)

    def _serve(self) -> None:
        while call := self._calls.get():
            _make_call(call)
            del call


class CallerThread(_CallQueue):
    """Runs calls in order on the caller's own thread, while that waits for a result.

    Only the main thread may install a signal handler, which some simulators do.
    """

    @classmethod
    def if_free(cls) -> "CallerThread | None":
        """None where an event loop is running, as in a notebook: a simulator could not start its own there."""
        with contextlib.suppress(RuntimeError):
            asyncio.get_running_loop()
            return None
        return cls()

    def serve_until(self, result: Future[Any]) -> None:
        result.add_done_callback(lambda _: self._calls.put(None))
        while not result.done():
            if call := self._calls.get():
                _make_call(call)
                del call


class ThreadLimit:
    """Holds BLAS and OpenMP to a number of threads while entered, including libraries loaded late."""

    def __init__(self, threads: int) -> None:
        self._threads, self._modules = threads, 0

    def __call__(self) -> contextlib.AbstractContextManager[Any]:
        if self._modules != len(sys.modules):  # finding the libraries is slow, so only after an import
            self._modules, self._controller = len(sys.modules), threadpoolctl.ThreadpoolController()
        limit: contextlib.AbstractContextManager[Any] = self._controller.limit(limits=self._threads)
        return limit


async def cancel(tasks: Iterable[asyncio.Future[Any]]) -> None:
    tasks = list(tasks)
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


@contextlib.asynccontextmanager
async def task_group() -> AsyncIterator[asyncio.TaskGroup]:
    """A TaskGroup that raises its first failure as it is, since users catch Rollcast's errors by their type."""
    try:
        async with asyncio.TaskGroup() as group:
            yield group
    except BaseExceptionGroup as failures:
        raise failures.exceptions[0] from None


class TaskOwner:
    """Owns a session's tasks. A background task that fails ends the foreground work, which then raises its error."""

    def __init__(self) -> None:
        self._to_start: asyncio.Queue[Callable[[], Coroutine[Any, Any, None]]] = asyncio.Queue()
        self._background: list[asyncio.Task[None]] = []  # the one task that holds the TaskGroup
        self._foreground: set[asyncio.Task[Any]] = set()
        self._failure: Exception | None = None

    def start_background(self, function: Callable[[], Coroutine[Any, Any, None]]) -> None:
        self._to_start.put_nowait(function)
        self._background = self._background or [asyncio.create_task(self._run_background())]

    async def _run_background(self) -> None:
        try:
            async with task_group() as group:
                while True:
                    group.create_task((await self._to_start.get())())
        except Exception as error:
            self._failure = error
            for task in self._foreground:
                task.cancel()

    def raise_failure(self) -> None:
        if self._failure:
            raise self._failure

    @contextlib.contextmanager
    def foreground(self) -> Iterator[None]:
        """Marks the running task as work that a caller is waiting for."""
        self.raise_failure()
        task = asyncio.current_task()
        assert task
        self._foreground.add(task)
        try:
            yield
        except asyncio.CancelledError:
            self.raise_failure()
            raise
        finally:
            self._foreground.discard(task)

    def replace_foreground(self, work: Callable[[], Coroutine[Any, Any, None]]) -> asyncio.Task[None]:
        """Cancels the foreground work at once. Gives a task that does the new work once the old has ended."""
        old = list(self._foreground)

        async def run() -> None:
            await asyncio.gather(*old, return_exceptions=True)
            await work()

        for each in old:
            each.cancel()
        self._foreground.add(task := asyncio.create_task(run()))
        task.add_done_callback(self._foreground.discard)
        return task

    async def cancel_foreground(self) -> None:
        await cancel(self._foreground)

    async def cancel_background(self) -> None:
        background, self._background = self._background, []
        await cancel(background)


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


def _interrupt(number: int, frame: object) -> None:
    raise KeyboardInterrupt


def _swap_sigterm_handler(old: object, new: Any) -> None:
    with contextlib.suppress(ValueError):  # only the main thread can set a handler
        if signal.getsignal(signal.SIGTERM) is old:
            signal.signal(signal.SIGTERM, new)


# A forked child, such as a data loader's, ends as usual.
os.register_at_fork(after_in_child=lambda: _swap_sigterm_handler(_interrupt, signal.SIG_DFL))


@contextlib.contextmanager
def sigterm_as_ctrl_c() -> Iterator[None]:
    """So that a run which is terminated still writes its summary. A handler of the user's is left alone."""
    is_outermost = signal.getsignal(signal.SIGTERM) is not _interrupt
    _swap_sigterm_handler(signal.SIG_DFL, _interrupt)
    try:
        yield
    finally:
        if is_outermost:
            _swap_sigterm_handler(_interrupt, signal.SIG_DFL)
