"""Actors as threads of this process: no Ray is started, and breakpoints work."""

import asyncio
import contextlib
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from rollcast.runtime.backend import Backend, CallChannel, Channel, Handle, Needs, Ref
from rollcast.runtime.tasks import CallerThread, SerialThread, ThreadLimit

CLOSING_SECONDS = 3


@dataclass(frozen=True)
class _Ref:
    """The result of a call, or one part of it."""

    future: Future[Any]
    part: int | None = None

    def value(self) -> Any:
        return self.future.result() if self.part is None else self.future.result()[self.part]


class LocalHandle(Handle):
    """One object, and the thread that makes its calls."""

    def __init__(
        self, factory: Callable[..., object], args: tuple[Any, ...], needs: Needs, thread: CallerThread | None
    ) -> None:
        self._serial = thread or SerialThread(f"rollcast-{factory.__name__}")
        self._object = self._serial.submit(lambda: factory(*args))
        # The same threads as on Ray, since their number can change a network's last bits.
        self._limit = ThreadLimit(max(1, int(needs.cpus))) if needs.cpus else contextlib.nullcontext

    def call(self, method: str, *args: object, returns: int = 1) -> list[Ref]:
        def run() -> Any:
            values = [arg.value() if isinstance(arg, _Ref) else arg for arg in args]
            with self._limit():
                return getattr(self._object.result(timeout=0), method)(*values)

        future = self._serial.submit(run)
        return [_Ref(future)] if returns == 1 else [_Ref(future, part) for part in range(returns)]

    async def get(self, ref: Ref) -> Any:
        if not ref.future.done():
            await asyncio.wrap_future(ref.future)
        return ref.value()

    async def ready(self) -> None:
        await self.get(_Ref(self._object))

    async def open_channel(self) -> Channel:
        def call(
            method: str, *args: object
        ) -> Future[Any]:  # with no thread limit, which would hold for the caller too
            return self._serial.submit(lambda: getattr(self._object.result(), method)(*args))

        return CallChannel(call, Future.result)

    async def close(self) -> None:
        if self._object.done() and not self._object.exception() and hasattr(self._object.result(), "stopping"):
            self._object.result().stopping.set()  # a thread cannot be killed, only asked
        closing = self._serial.submit(lambda: getattr(self._object.result(timeout=0), "close", object)())
        if isinstance(self._serial, SerialThread):
            self._serial.stop()
            await asyncio.to_thread(self._serial.thread.join, CLOSING_SECONDS)
        else:
            await asyncio.gather(asyncio.wrap_future(closing), return_exceptions=True)


class LocalBackend(Backend):
    """For workers=0."""

    is_in_process = True

    def __init__(self, caller_thread: CallerThread | None = None) -> None:
        self._caller_thread = caller_thread

    def spawn(self, factory: Callable[..., object], args: tuple[Any, ...], needs: Needs, label: str) -> Handle:
        return LocalHandle(factory, args, needs, self._caller_thread if needs.hosts_environments else None)

    def put(self, value: object) -> Ref:
        return value

    async def get(self, ref: Ref) -> Any:
        return await asyncio.to_thread(ref.value) if isinstance(ref, _Ref) else ref

    async def capacity(self, needs: Needs) -> int:
        return 1
