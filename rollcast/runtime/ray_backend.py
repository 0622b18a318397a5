"""Actors as Ray processes, on the embedded Ray or on a cluster."""

import asyncio
import contextlib
import functools
import os
import secrets
import socket
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import cloudpickle
import psutil
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rollcast.errors import InputError, RollcastError, RunError, explain
from rollcast.options.secrets import Scrubber
from rollcast.runtime import shipping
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
    SocketChannel,
)
from rollcast.runtime.output import ActorLogs, NodeFiles, Output
from rollcast.runtime.ray_host import CallerContext, Host
from rollcast.runtime.ray_start import USUAL_PRIORITY, deleted_variables, disconnect
from rollcast.runtime.tasks import task_group

CONNECT_SECONDS = 2
PATIENCE_SECONDS = 20  # for a head that is being restarted. Ray ends the program after 60
READ_SECONDS = 0.5  # between two reads on one node
LAST_READ_SECONDS = 5  # that a node is given to send the files of an actor that has ended
_NODE_FILES: Any = ray.remote(num_cpus=0, max_restarts=-1, max_task_retries=-1)(NodeFiles)
CLOSING_SECONDS, WATCH_SECONDS = 3, 0.5
HEAD_LOST = "Ray's head is gone, and the workers with it. What was recorded is kept: start Ray again, then --resume."
LOSSES = (ray.exceptions.RayActorError, ray.exceptions.ObjectLostError, ray.exceptions.OutOfMemoryError)
_NODES: Any = ray.nodes
_HOST: Any = ray.remote(Host)


def _knock(address: tuple[str, int]) -> OSError | None:
    try:
        socket.create_connection(address, CONNECT_SECONDS).close()
    except OSError as error:
        return error
    return None


class HeadWatch:
    """Knocks at the ports of the head, and of this node's own Ray process."""

    def __init__(self) -> None:
        context: Any = ray.get_runtime_context()
        nodes: Any = ray.nodes
        (own,) = (node for node in nodes() if node["NodeID"] == context.get_node_id())
        host, _, port = context.gcs_address.rpartition(":")
        self._head = (host.strip("[]"), int(port))
        self._own = (own["NodeManagerAddress"], own["NodeManagerPort"])
        self._silent_since: float | None = None

    def has_lost_own_node(self) -> bool:
        """Any call to Ray would then end the program at once."""
        return isinstance(_knock(self._own), ConnectionRefusedError)

    def head_answers(self) -> bool:
        return _knock(self._head) is None

    def has_lost_head(self) -> bool:
        now = time.monotonic()
        self._silent_since = None if self.head_answers() else self._silent_since or now
        return now - (self._silent_since or now) > PATIENCE_SECONDS or self.has_lost_own_node()


@dataclass
class _Followed:
    """An actor whose output is being read."""

    label: str
    node: str | None = None  # known once it has started
    offset: int = 0


class RayOutput:
    """Reads the actors' output files. Each node has a task of its own, so one that is cut off delays no other."""

    def __init__(self, logs: ActorLogs, callers_node: str) -> None:
        self._logs, self._callers_node = logs, callers_node
        self._actors: dict[str, _Followed] = {}
        self._readers: dict[str, Any] = {}  # a NodeFiles actor for each other node

    def follow(self, name: str, label: str) -> None:
        self._actors[name] = _Followed(label)

    def locate(self, name: str, node: str) -> None:
        if name in self._actors:
            self._actors[name].node = node
        if node != self._callers_node and node not in self._readers:
            there = NodeAffinitySchedulingStrategy(node, soft=False)
            self._readers[node] = _NODE_FILES.options(scheduling_strategy=there).remote()

    async def relay(self) -> None:
        nodes: set[str] = set()
        async with task_group() as group:
            while True:
                for node in {self._callers_node, *self._readers} - nodes:
                    nodes.add(node)
                    group.create_task(self._relay_node(node))
                await asyncio.sleep(READ_SECONDS)

    async def _relay_node(self, node: str) -> None:
        while True:
            offsets = {name: actor.offset for name, actor in self._actors.items() if actor.node == node}
            found: dict[str, Output] = {}
            if node == self._callers_node:
                found = NodeFiles().read_output(offsets)
            elif offsets:
                with contextlib.suppress(ray.exceptions.RayError):  # the node is gone, and its actors will be
                    found = await self._readers[node].read_output.remote(offsets)
            for name, output in found.items():
                if actor := self._actors.get(name):
                    actor.offset = output.offset
                    self._logs.add(actor.label, output.data)
            await asyncio.sleep(READ_SECONDS)

    async def finish(self, name: str) -> str | None:
        """Takes the last output of an actor that has ended. Gives its crash log, or None if its node is lost."""
        if (actor := self._actors.pop(name, None)) is None:
            return ""
        if actor.node in self._readers:
            try:
                async with asyncio.timeout(LAST_READ_SECONDS):
                    output, crash_log = await self._readers[actor.node].take.remote(name, actor.offset)
            except (ray.exceptions.RayError, TimeoutError):
                return None
        else:
            output, crash_log = NodeFiles().take(name, actor.offset)
        self._logs.add(actor.label, output.data, is_last=True)
        return str(crash_log) if actor.node else None

    def close(self, is_ray_up: bool) -> None:
        for name, actor in self._actors.items():  # any whose replacement was interrupted
            if actor.node not in self._readers:
                self._logs.add(actor.label, NodeFiles().take(name, actor.offset)[0].data, is_last=True)
        self._actors.clear()
        if is_ray_up:
            for reader in self._readers.values():
                ray.kill(reader)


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
        self._backend = backend
        self._actor = actor
        self._name = name
        self._needs = needs
        self._pickled_factory = pickled_factory
        self._place_ref, self.node = actor.place.remote(), None
        # On a cluster, what it needs depends on where it lands.
        self._built = self._build(None) if needs.beside_caller or not backend.elastic else None
        self._methods: dict[int, Any] = {}

    @property
    def _is_remote(self) -> bool:
        return self.node != self._backend.caller_context.node

    def _build(self, files: Ref | None) -> Ref:
        caller_context = self._backend.caller_context
        threads = max(1, int(self._needs.cpus), self._needs.threads)
        if files is not None:
            # The variables may hold secrets, and describe another machine.
            caller_context = replace(caller_context, variables=self._backend.sent_variables)
        return self._actor.build.remote(caller_context, threads, self._pickled_factory, files)

    def call(self, method: str, *args: object, returns: int = 1) -> list[Ref]:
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
        self.caller_context = CallerContext.here(deleted_variables() if embedded else frozenset())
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
        return ray.put(shipping.pack(files))

    def _live_nodes(self) -> list[dict[str, Any]]:
        """As last seen. A question to a head that is gone cannot be taken back, and would end the program."""
        if not self.is_lost and self._head.head_answers():
            self._last_nodes = [node for node in _NODES() if node["Alive"]]
        return self._last_nodes

    def nodes(self) -> dict[str, str]:
        return {node["NodeID"]: node["NodeManagerAddress"] for node in self._live_nodes()}

    def spawn(self, factory: Callable[..., object], args: tuple[Any, ...], needs: Needs, label: str) -> Handle:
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

    def put(self, value: object) -> Ref:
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
