"""Actors as Ray processes, on the embedded Ray or on a cluster."""

import asyncio
import contextlib
import functools
import os
import secrets
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from typing import Any

import cloudpickle
import psutil
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rollcast.core.errors import InputError, RollcastError, RunError, explain
from rollcast.core.secrets import Scrubber
from rollcast.runtime import mirror, shipping
from rollcast.runtime.actor_logs import ActorLogs
from rollcast.runtime.backend import (
    Backend,
    CallChannel,
    Channel,
    Handle,
    LostError,
    LostValueError,
    Needs,
    OutOfMemoryError,
    Ref,
)
from rollcast.runtime.head_watch import HeadWatch
from rollcast.runtime.ray_host import CallerContext, Host
from rollcast.runtime.ray_output import RayOutput
from rollcast.runtime.ray_start import USUAL_PRIORITY, disconnect
from rollcast.runtime.socket_channel import SocketChannel

CLOSING_SECONDS, WATCH_SECONDS = 3, 0.5
HEAD_LOST = "Ray's head is gone, and the workers with it. What was recorded is kept: start Ray again, then --resume."
LOSSES = (ray.exceptions.RayActorError, ray.exceptions.ObjectLostError, ray.exceptions.OutOfMemoryError)
_NODES: Any = ray.nodes
_HOST: Any = ray.remote(Host)


@contextlib.contextmanager
def _own_errors() -> Iterator[None]:
    try:
        yield
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, RollcastError):
            raise error.cause from None
        if isinstance(error.cause, LOSSES):
            raise LostValueError(f"Data that an actor needs was lost with a node:\n{error.cause}") from None
        raise RunError(f"An actor failed:\n{error}") from None
    except LOSSES as error:
        lacked_memory = isinstance(error, ray.exceptions.OutOfMemoryError) or "running low on memory" in str(error)
        raise (OutOfMemoryError if lacked_memory else LostError)(str(error)) from None
    except ray.exceptions.RayError as error:
        raise RunError(f"Ray failed: {explain(error)}") from None


class RayHandle(Handle):
    """One Ray actor, which is a `Host`."""

    def __init__(self, backend: "RayBackend", actor: Any, name: str, needs: Needs, pickled_factory: bytes) -> None:
        self._backend, self._actor, self._name, self._needs, self._pickled_factory = (
            backend,
            actor,
            name,
            needs,
            pickled_factory,
        )
        self._place_ref, self.node = actor.place.remote(), None
        # On a cluster, what it needs depends on where it lands.
        self._built = self._build(None) if needs.beside_caller or not backend.elastic else None
        self._methods: dict[int, Any] = {}

    @property
    def _is_remote(self) -> bool:
        return self.node != self._backend.caller_context.node

    def _build(self, files: Ref | None) -> Ref:
        caller_context, threads = self._backend.caller_context, max(1, int(self._needs.cpus), self._needs.threads)
        if files is not None:
            # The variables may hold secrets, and describe another machine.
            caller_context = replace(caller_context, variables=self._backend.sent_variables)
        return self._actor.build.remote(caller_context, threads, self._pickled_factory, files)

    def call(self, method: str, *args: Any, returns: int = 1) -> list[Ref]:
        if self._backend.is_lost:
            raise RunError(HEAD_LOST)
        if returns not in self._methods:
            self._methods[returns] = self._actor.call.options(num_returns=returns)
        refs = self._methods[returns].remote(method, *args)
        return [refs] if returns == 1 else list(refs)

    async def get(self, ref: Ref) -> Any:
        with _own_errors():
            return await ref

    async def open_channel(self) -> Channel:
        if not self._is_remote:
            with contextlib.suppress(OSError, RunError):  # such as where the actor has a container of its own
                channel = SocketChannel(await self.get(self._actor.listen.remote()))
                self._actor.serve.remote()
                return channel
        return CallChannel(lambda method, *args: self.call(method, *args)[0], _own_errors()(ray.get))

    async def ready(self) -> None:
        self.node, process = await self.get(self._place_ref)
        if self._needs.beside_caller:
            with contextlib.suppress(psutil.Error):  # such as where the actor has a container of its own
                if (found := psutil.Process(process[0])).create_time() == process[1]:
                    self._backend.beside_caller.append(found)
        self._backend.output.locate(self._name, self.node)
        self._built = self._built or self._build(self._backend.files if self._is_remote else None)
        await self.get(self._built)

    async def crash_log(self) -> str | None:
        self._backend.check_head()
        ray.kill(self._actor)  # one that was only cut off must not come back
        return await self._backend.output.finish(self._name)

    async def close(self) -> None:
        if self._backend.is_lost:
            return
        if self.node is not None:
            with contextlib.suppress(LostError, RollcastError, TimeoutError):
                await asyncio.wait_for(self.ask("close"), CLOSING_SECONDS)
        ray.kill(self._actor)
        await self._backend.output.finish(self._name)


class RayBackend(Backend):
    """Starts actors on the Ray that this program is connected to."""

    def __init__(
        self, embedded: bool, named_files: list[Path], hang_timeout: float, sent_variables: dict[str, str]
    ) -> None:
        """`sent_variables` are the only ones that other nodes get."""
        self.sent_variables, self._head = sent_variables, HeadWatch()
        self._disconnecting: Future[None] | None = None
        self._last_nodes: list[dict[str, Any]] = []
        self.beside_caller: list[psutil.Process] = []  # the actors that write to the run folder
        self.elastic = not embedded
        self.caller_context = CallerContext.here()
        self._named_files, self._hang_timeout = named_files, hang_timeout
        self._logs = ActorLogs()
        self.output = RayOutput(self._logs, self.caller_context.node)

    async def relay_output(self) -> None:
        await self.output.relay()

    async def watch_head(self) -> None:
        while True:
            self.is_lost |= await asyncio.to_thread(self._head.has_lost_head)
            self._check_not_lost()
            await asyncio.sleep(WATCH_SECONDS)

    def check_head(self) -> None:
        """Before a call that needs this node's Ray process."""
        self.is_lost = self.is_lost or self._head.has_lost_own_node()
        self._check_not_lost()

    def _check_not_lost(self) -> None:
        self.is_lost |= not ray.is_initialized()  # another run of this program has seen it first
        if self.is_lost:
            while self.beside_caller:  # a recorder in this process is to take over
                with contextlib.suppress(psutil.Error):
                    self.beside_caller.pop().kill()
            self._disconnecting = self._disconnecting or disconnect()
            raise RunError(HEAD_LOST)

    def keep_output_in(self, folder: Path, scrubber: Scrubber) -> None:
        self._logs.write_to(folder, scrubber)

    async def close(self) -> None:
        self.output.close(is_ray_up=not self.is_lost)
        self._logs.close()
        if self._disconnecting:
            await asyncio.wrap_future(self._disconnecting)

    def has_gpu(self) -> bool:
        return any(node["Resources"].get("GPU") for node in self._live_nodes())

    @functools.cached_property
    def files(self) -> Ref:
        files = shipping.choose_files(self._named_files)
        self._logs.keep("sent files", b"".join(os.fsencode(path) + b"\n" for path in files))
        return ray.put(mirror.pack(files))

    def _live_nodes(self) -> list[dict[str, Any]]:
        """As last seen. A question to a head that is gone cannot be taken back, and would end the program."""
        if not self.is_lost and self._head.head_answers():
            self._last_nodes = [node for node in _NODES() if node["Alive"]]
        return self._last_nodes

    def nodes(self) -> dict[str, str]:
        return {node["NodeID"]: node["NodeManagerAddress"] for node in self._live_nodes()}

    def spawn(self, factory: Callable[..., Any], args: tuple[Any, ...], needs: Needs, label: str) -> Handle:
        self.check_head()
        node = self.caller_context.node if needs.beside_caller else needs.node
        name = secrets.token_hex(8)
        self.output.follow(name, label)
        actor = _HOST.options(
            # The embedded Ray has only this machine, which the system shares out better than a queue would.
            num_cpus=needs.cpus if self.elastic else 0,
            num_gpus=needs.gpus,
            resources=dict(needs.resources),
            scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False) if node else "SPREAD",
            runtime_env={"env_vars": USUAL_PRIORITY} if self.elastic else None,  # the embedded Ray has it already
        ).remote(name, self._hang_timeout)
        return RayHandle(self, actor, name, needs, cloudpickle.dumps((factory, args)))

    def put(self, value: Any) -> Ref:
        self.check_head()
        try:
            return ray.put(value)
        except TypeError as error:  # Ray's wrapping of whatever pickling raised
            raise error.__cause__ if isinstance(error.__cause__, InputError) else error from None

    async def get(self, ref: Ref) -> Any:
        with _own_errors():
            return await ref

    async def capacity(self, needs: Needs) -> int:
        wanted = {"CPU": needs.cpus, "GPU": needs.gpus, **needs.resources}
        wanted = {name: amount for name, amount in wanted.items() if amount} or {"CPU": 1}
        nodes = [node["Resources"] for node in await asyncio.to_thread(self._live_nodes)]
        room = sum(min(int(node.get(name, 0) / amount + 1e-9) for name, amount in wanted.items()) for node in nodes)
        if not room and not self.elastic:
            raise InputError(
                f"This machine has no room for a worker that needs {wanted}. Lower --cpus-per-worker, "
                "--gpus-per-worker or --resource."
            )
        return room
