"""Threads that never keep the program from ending, and limits on those of numerical libraries."""

import asyncio
import contextlib
import queue
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import threadpoolctl

from rollcast.core.errors import RunError, explain

THREAD_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENCV_FOR_THREADS_NUM",
    "LP_NUM_THREADS",
    "PJRT_NPROC",  # JAX's
)


Call = tuple[Future[Any], Callable[[], Any]]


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
