"""The shared inference actor, which serves one copy of a policy to every worker, and is started again if it dies."""

import asyncio
import contextlib
import logging
import secrets
from dataclasses import replace

from rollcast.options.settings import PolicyConfig
from rollcast.policies.remote.server import PolicyServer
from rollcast.policies.remote.source import remote_source
from rollcast.policies.source import PolicySource
from rollcast.runtime.backend import Backend, Needs
from rollcast.runtime.supervisor import ActorDiedError, SupervisedActor
from rollcast.runtime.tasks import LoopThread
from rollcast.usercode import Portable

log = logging.getLogger("rollcast")
BATCH_ROWS = 64
GIVING_UP = "The inference actor keeps dying. Check its memory, or run without --shared-inference."


class InferenceActor:
    """Runs a policy server on a thread, so that the actor still answers calls."""

    def __init__(self) -> None:
        self._thread, self._serving = LoopThread(), contextlib.AsyncExitStack()

    def start(self, source: PolicySource, rows: int, token: str, host: str, port: int) -> int:
        """Starts listening, and gives the port."""
        server = PolicyServer(source, None, rows, token, {"policy": source.name})
        return self._thread.block(self._serving.enter_async_context(server.listening(host, port)))

    def ping(self) -> None:
        pass

    def close(self) -> None:
        self._thread.block(self._serving.aclose())
        self._thread.stop()


class InferenceClient:
    """The caller's side of the actor that serves one copy of the policy to all workers."""

    def __init__(self, backend: Backend, config: PolicyConfig, source: PolicySource) -> None:
        self._backend, self._source = backend, source
        gpus = backend.has_gpu() if config.inference_gpus is None else config.inference_gpus
        if gpus and "device" in source.args.value and "device" not in config.policy_args:
            self._source = replace(source, args=Portable(source.args.value | {"device": "cuda"}))
        self._actor = SupervisedActor(
            backend, InferenceActor, (), Needs(gpus=float(gpus), threads=backend.cores), GIVING_UP
        )
        self._token = secrets.token_hex(16)
        self._host = "127.0.0.1"
        self._port = 0

    async def open(self) -> PolicySource:
        """Gives the policy as the workers are to load it."""
        await self._start_server()
        args = {"api_key": self._token, "timeout": 600, "proxy": False}
        remote = remote_source(f"ws://{self._host}:{self._port}", args)
        return replace(self._source, code=remote.code, args=remote.args)

    async def _start_server(self) -> None:
        actor = self._actor
        while True:
            await actor.ready()
            if self._backend.elastic and (node := actor.handle.node):  # a replacement must have the same address
                actor.needs, self._host = replace(actor.needs, node=node), self._backend.nodes()[node]
            with contextlib.suppress(ActorDiedError):
                self._port = await actor.call(
                    InferenceActor.start, self._source, BATCH_ROWS, self._token, self._host, self._port
                )
                return

    async def keep_alive(self) -> None:
        while True:
            await asyncio.sleep(1)
            try:
                await self._actor.call(InferenceActor.ping)
            except ActorDiedError:
                log.warning("The inference actor died. It is started again.")
                await self._start_server()

    async def close(self) -> None:
        await self._actor.close()
