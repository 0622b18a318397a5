"""A Channel to an actor on the same machine. A call through Ray takes a millisecond; this takes a twentieth of that."""

import contextlib
import os
import pickle
import select
import tempfile
import time
from multiprocessing.connection import Client, Connection, Listener
from pathlib import Path
from typing import Any

from rollcast.core.errors import RollcastError, RunError, explain
from rollcast.runtime.backend import LostError
from rollcast.runtime.machine import folder_for_sockets

POLLING_SECONDS = 0.001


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

    def serve(self, target: Any) -> None:
        """Until the caller hangs up."""
        with self._folder, self._listener:
            connection = self._listener.accept()
        with connection, contextlib.suppress(EOFError, ConnectionError):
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

    def send(self, method: str, *args: Any) -> None:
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
