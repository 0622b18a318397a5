"""Actors as Ray processes, on the embedded Ray or on a cluster."""

import asyncio
import contextlib
import functools
import os
import secrets
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import cloudpickle
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rollcast.core.errors import InputError, RollcastError, RunError, explain
from rollcast.runtime import shipping
from rollcast.runtime.actor_logs import ActorLogs
from rollcast.runtime.backend import Backend, CallChannel, Channel, Handle, LostError, LostValueError, Needs, Ref
from rollcast.runtime.ray_host import CallerContext, Host
from rollcast.runtime.ray_output import RayOutput
from rollcast.runtime.ray_start import USUAL_PRIORITY
from rollcast.runtime.socket_channel import SocketChannel

CLOSING_SECONDS = 3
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
        raise LostError(str(error)) from None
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
        self._node_ref, self.node = actor.node.remote(), None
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
            caller_context = replace(caller_context, variables={})
        return self._actor.build.remote(caller_context, threads, self._pickled_factory, files)

    def call(self, method: str, *args: Any, returns: int = 1) -> list[Ref]:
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
        self.node = await self.get(self._node_ref)
        self._backend.output.locate(self._name, self.node)
        self._built = self._built or self._build(self._backend.files if self._is_remote else None)
        await self.get(self._built)

    async def crash_log(self) -> str | None:
        ray.kill(self._actor)  # one that was only cut off must not come back
        return await self._backend.output.finish(self._name)

    async def close(self) -> None:
        if self.node is not None:
            with contextlib.suppress(LostError, RollcastError, TimeoutError):
                await asyncio.wait_for(self.ask("close"), CLOSING_SECONDS)
        ray.kill(self._actor)
        await self._backend.output.finish(self._name)


class RayBackend(Backend):
    """Starts actors on the Ray that this program is connected to."""

    def __init__(self, embedded: bool, named_files: list[Path], hang_timeout: float) -> None:
        self.elastic = not embedded
        self.caller_context = CallerContext.here()
        self._named_files, self._hang_timeout = named_files, hang_timeout
        self._logs = ActorLogs()
        self.output = RayOutput(self._logs, self.caller_context.node)

    async def relay_output(self) -> None:
        await self.output.relay()

    def keep_output_in(self, folder: Path) -> None:
        self._logs.write_to(folder)

    async def close(self) -> None:
        self.output.close()
        self._logs.close()

    def has_gpu(self) -> bool:
        return bool(ray.cluster_resources().get("GPU"))

    @functools.cached_property
    def files(self) -> Ref:
        files = shipping.choose_files(self._named_files)
        self._logs.keep("sent files", b"".join(os.fsencode(path) + b"\n" for path in files))
        return ray.put(shipping.pack(files))

    def nodes(self) -> dict[str, str]:
        return {node["NodeID"]: node["NodeManagerAddress"] for node in _NODES() if node["Alive"]}

    def spawn(self, factory: Callable[..., Any], args: tuple[Any, ...], needs: Needs, label: str) -> Handle:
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
        nodes = [node["Resources"] for node in await asyncio.to_thread(_NODES) if node["Alive"]]
        room = sum(min(int(node.get(name, 0) / amount + 1e-9) for name, amount in wanted.items()) for node in nodes)
        if not room and not self.elastic:
            raise InputError(
                f"This machine has no room for a worker that needs {wanted}. Lower --cpus-per-worker, "
                "--gpus-per-worker or --resource."
            )
        return room
