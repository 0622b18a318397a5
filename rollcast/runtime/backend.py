"""What the rest of Rollcast needs from the place where its actors live."""

import contextlib
import os
import pickle
import select
import tempfile
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from multiprocessing.connection import Client, Connection, Listener
from pathlib import Path
from typing import Any, Protocol

from rollcast.errors import RollcastError, RunError, explain
from rollcast.options.secrets import Scrubber
from rollcast.runtime.machine import available_cores, folder_for_sockets

Ref = Any  # a value that may not be ready, or not here. As an argument of a call, it arrives as the value.
POLLING_SECONDS = 0.001


class LostError(Exception):
    """An actor's process or node is gone."""


class OutOfMemoryError(LostError):
    """Ray has ended an actor's process, because its node's memory ran low."""


class LostValueError(RunError):
    """An argument of a call was kept on a node that is gone. The actor that was called is well."""


@dataclass(frozen=True)
class Needs:
    """The resources and the place that an actor needs."""

    cpus: float = 0
    gpus: float = 0
    resources: Mapping[str, float] = field(default_factory=dict)
    threads: int = 0  # for numerical libraries, if not one for each CPU
    beside_caller: bool = False
    node: str | None = None
    hosts_environments: bool = False


class Channel(Protocol):
    """Blocking calls to one object, for a caller that cannot spare an event loop's delay. Answers come in order."""

    def send(self, method: str, *args: object) -> None: ...
    def receive(self) -> Any: ...
    def close(self) -> None: ...


class Handle(ABC):
    """An object in its own thread or process. Calls run one at a time, in order. `SupervisedActor` wraps it."""

    node: str | None = None  # known once it is ready

    @abstractmethod
    def call(self, method: str, *args: object, returns: int = 1) -> list[Ref]: ...

    @abstractmethod
    async def get(self, ref: Ref) -> Any: ...

    @abstractmethod
    async def ready(self) -> None:
        """Wait until the object is built. Raises what its constructor raised."""

    @abstractmethod
    async def close(self) -> None:
        """Give the object a moment to `close`, if it has that method, then end it."""

    @abstractmethod
    async def open_channel(self) -> Channel:
        """Until it is closed, make no other call."""

    async def crash_log(self) -> str | None:
        """After a LostError: the traceback of the crash or hang, "" for none, None if the node itself went."""
        return ""

    async def ask(self, method: str, *args: object) -> Any:
        return await self.get(self.call(method, *args)[0])


class Backend(ABC):
    """Starts actors: as Ray processes, or as threads of this process."""

    is_in_process = False
    elastic = False  # whether nodes can come and go
    is_lost = False  # Ray's head has gone, and all actors with it
    cores = available_cores()  # of the caller's machine

    @abstractmethod
    def spawn(self, factory: Callable[..., object], args: tuple[Any, ...], needs: Needs, label: str) -> Handle:
        """The label names the actor in its output, as "worker 3" does."""

    @abstractmethod
    def put(self, value: object) -> Ref:
        """Store a value once, for any number of calls."""

    @abstractmethod
    async def get(self, ref: Ref) -> Any:
        """The value that `put` stored, or that a call gave."""

    @abstractmethod
    async def capacity(self, needs: Needs) -> int:
        """How many such actors there is room for, in all."""

    def has_gpu(self) -> bool:
        return False

    def nodes(self) -> dict[str, str]:
        """The address of each node, by its id."""
        return {}

    async def relay_output(self) -> None:
        """Shows what the actors print, until it is cancelled. In this process, that needs no help."""
        return

    async def watch_head(self) -> None:
        """Raises RunError once the back end `is_lost`."""
        return

    def keep_output_in(self, folder: Path, scrubber: Scrubber) -> None:
        return

    async def close(self) -> None:
        """Called after the actors have been closed."""
        return


class CallChannel:
    """A Channel over a handle's ordinary calls."""

    def __init__(self, call: Callable[..., Ref], wait: Callable[[Ref], Any]) -> None:
        self._call, self._wait = call, wait
        self._refs: deque[Ref] = deque()

    def send(self, method: str, *args: object) -> None:
        self._refs.append(self._call(method, *args))

    def receive(self) -> Any:
        return self._wait(self._refs.popleft())

    def close(self) -> None:
        self._refs.clear()


class _Waiter:
    """Waits for the next call. While calls follow each other closely, it polls and does not sleep.

    Waking takes a good part of a simulator's step, and the system tends to wake all actors on the caller's core.
    """

    def __init__(self, connection: Connection) -> None:
        self._connection, self._poll, self._last_wait = connection, select.poll(), 0.0
        self._poll.register(connection, select.POLLIN)

    def receive(self) -> bytes:
        began = time.perf_counter()
        deadline = began + POLLING_SECONDS if self._last_wait < 4 * POLLING_SECONDS else began
        while not self._poll.poll(0) and time.perf_counter() < deadline:
            os.sched_yield()
        request = self._connection.recv_bytes()
        self._last_wait = time.perf_counter() - began
        return request


class ChannelServer:
    """The actor's end: a Unix socket in a folder that only this user can enter."""

    def __init__(self) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="rollcast-", dir=folder_for_sockets())
        self.path = str(Path(self._folder.name, "line"))
        self._listener = Listener(self.path, "AF_UNIX")

    def serve(self, target: object) -> None:
        """Until the caller hangs up."""
        with self._folder, self._listener:
            connection = self._listener.accept()
        with connection, contextlib.suppress(EOFError, OSError):
            waiter = _Waiter(connection)
            while True:
                request = waiter.receive()
                try:
                    method, args = pickle.loads(request)
                    answer = pickle.dumps(getattr(target, method)(*args), pickle.HIGHEST_PROTOCOL)
                except Exception as error:
                    known = isinstance(error, RollcastError)
                    answer = pickle.dumps(error if known else RunError(f"An actor failed:\n{explain(error)}"))
                connection.send_bytes(answer)


class SocketChannel:
    """The caller's end."""

    def __init__(self, path: str) -> None:
        self._connection = Client(path, "AF_UNIX")

    def send(self, method: str, *args: object) -> None:
        request = pickle.dumps((method, args), pickle.HIGHEST_PROTOCOL)
        with contextlib.suppress(OSError):  # `receive` reports it
            self._connection.send_bytes(request)

    def receive(self) -> Any:
        try:
            answer = pickle.loads(self._connection.recv_bytes())
        except (EOFError, OSError):
            raise LostError("Its process ended.") from None
        if isinstance(answer, RollcastError):
            raise answer
        return answer

    def close(self) -> None:
        self._connection.close()
