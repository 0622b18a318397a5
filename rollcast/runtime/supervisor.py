"""The one supervisor: every actor is started, called and replaced through a `SupervisedActor`."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

from rollcast.errors import RunError
from rollcast.runtime.backend import Backend, Handle, LostError, Needs, OutOfMemoryError, Ref
from rollcast.runtime.output import OUT_OF_MEMORY

A = TypeVar("A")  # the actor's class
P = ParamSpec("P")
T = TypeVar("T")
U = TypeVar("U")
MOST_DEATHS_IN_A_ROW = 6


class ActorDiedError(Exception):
    """An actor died before it answered. A new one has been started in its place."""

    def __init__(self, crash_log: str | None) -> None:
        self.crash_log = crash_log  # its traceback; "" if it left none; None if its whole node was lost

    @property
    def has_traceback(self) -> bool:
        """Without one, its work may be blameless: any process can have used up the memory."""
        return bool(self.crash_log) and self.crash_log != OUT_OF_MEMORY

    @property
    def in_brief(self) -> str:
        return "ran out of memory" if self.crash_log == OUT_OF_MEMORY else "died"

    def __str__(self) -> str:
        if self.crash_log == OUT_OF_MEMORY:
            return "The worker was ended because memory ran out. Lower --workers or --envs-per-worker, or add memory."
        if not self.crash_log:
            return (
                "The worker's process died without a traceback: it was killed or frozen, ran out of memory, or exited."
            )
        if self.crash_log.startswith("Timeout"):
            return f"The worker hung. If a step can really take so long, raise --hang-timeout.\n{self.crash_log}"
        return f"The worker crashed.\n{self.crash_log}"


class ActorLeakedError(ActorDiedError):
    """An actor was replaced before its leak used up the memory. Nothing that it was playing is to blame."""

    def __init__(self, leaked_bytes: int) -> None:
        super().__init__(None)
        self._leaked_bytes = leaked_bytes

    @property
    def in_brief(self) -> str:
        return f"has leaked {self._leaked_bytes >> 20:,} MB of memory, which is running low"


@dataclass(frozen=True)
class Pending(Generic[T]):
    """The result of a call that has been sent."""

    ref: Ref  # as an argument of another call, it arrives as the value, without passing through this process
    handle: Handle
    setup: dict[str, Ref]  # the `configure` calls before it that were not yet known to have succeeded


class SupervisedActor(Generic[A]):
    """An actor that is replaced when it dies. Calls are type-checked: `await worker.call(Actor.end_probe)`.

    There is one restart policy. An actor that dies is replaced at once, and its unanswered calls raise ActorDiedError.
    After MOST_DEATHS_IN_A_ROW deaths with no answer between them, the run stops with a RunError.
    """

    def __init__(
        self, backend: Backend, kind: type[A], args: tuple[Any, ...], needs: Needs, giving_up: str, number: int = 0
    ) -> None:
        """`giving_up` is that RunError's message. `number` tells apart the actors of a pool."""
        self._backend, self._kind, self._args, self._giving_up = backend, kind, args, giving_up
        self.needs, self.number = needs, number
        self.deaths = self.deaths_in_a_row = 0
        self._configuration: dict[str, tuple[Any, ...]] = {}  # the arguments, by method
        self._spawn()

    def _spawn(self) -> None:
        kind = self._kind.__name__.lower().removesuffix("actor")
        label = f"worker {self.number}" if self.needs.hosts_environments else kind
        self.handle = self._backend.spawn(self._kind, self._args, self.needs, label)
        self.is_up = False
        self._unsent = dict.fromkeys(self._configuration)
        self._unconfirmed: dict[str, Ref] = {}

    async def ready(self) -> None:
        """Waits until the actor has been built. Raises what its constructor raised."""
        while not self.is_up:
            handle = self.handle
            try:
                await handle.ready()
                self.is_up |= handle is self.handle
            except LostError as error:
                await self.replace(handle, f"It died while starting: {error}")

    async def renew(self) -> None:
        """Ends an actor that is well, and starts another."""
        await self.handle.close()
        self._spawn()

    async def replace(self, dead: Handle, cause: str = "", lacked_memory: bool = False) -> ActorDiedError:
        """Several callers may notice one death, and only the first starts a new actor."""
        if dead is not self.handle:
            return ActorDiedError("")
        self.deaths, self.deaths_in_a_row = self.deaths + 1, self.deaths_in_a_row + 1
        self._spawn()
        crash_log = await dead.crash_log()
        death = ActorDiedError(OUT_OF_MEMORY if lacked_memory else crash_log)
        if self.deaths_in_a_row >= MOST_DEATHS_IN_A_ROW:
            raise RunError(f"{self._giving_up} {cause or death}")
        return death

    def configure(self, method: Callable[Concatenate[A, P], None], /, *args: P.args, **_: P.kwargs) -> None:
        """Sets state that later calls depend on. If setting it fails, those calls raise that failure.

        It is sent before the next call, unless the actor has these arguments already. A replacement gets it too.
        """
        last = self._configuration.get(method.__name__)
        if last is None or not all(map(operator.is_, args, last)):
            self._configuration[method.__name__], self._unsent[method.__name__] = args, None

    def _send(self, method: Callable[..., object], args: tuple[Any, ...], results: int) -> list[Pending[Any]]:
        for name in self._unsent:
            self._unconfirmed[name] = self.handle.call(name, *self._configuration[name])[0]
        self._unsent = {}
        refs = self.handle.call(method.__name__, *args, returns=results)
        return [Pending(ref, self.handle, dict(self._unconfirmed)) for ref in refs]

    def submit_pair(
        self, method: Callable[Concatenate[A, P], tuple[T, U]], /, *args: P.args, **_: P.kwargs
    ) -> tuple[Pending[T], Pending[U]]:
        """Sends a call to an actor that is up. Its two results stay apart, so a large one need not be fetched."""
        first, second = self._send(method, args, 2)
        return first, second

    async def get(self, pending: Pending[T]) -> T:
        try:
            for name, ref in pending.setup.items():
                await pending.handle.get(ref)
                if self._unconfirmed.get(name) is ref:
                    del self._unconfirmed[name]
            result: T = await pending.handle.get(pending.ref)
        except LostError as error:
            raise await self.replace(pending.handle, lacked_memory=isinstance(error, OutOfMemoryError)) from None
        self.deaths_in_a_row = 0
        return result

    async def call(self, method: Callable[Concatenate[A, P], T], /, *args: P.args, **_: P.kwargs) -> T:
        await self.ready()
        pending: Pending[T] = self._send(method, args, 1)[0]
        return await self.get(pending)

    async def close(self) -> None:
        await self.handle.close()
