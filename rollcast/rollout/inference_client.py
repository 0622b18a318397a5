"""Starts the shared inference actor, and starts it again at the same address if it dies."""

import asyncio
import contextlib
import logging
import secrets
from dataclasses import replace

from rollcast.actors.inference import InferenceActor
from rollcast.core.settings import Settings
from rollcast.policies.source import PolicySource, remote_source
from rollcast.rollout.tasks import cancel
from rollcast.runtime.backend import Backend, Handle, LostError, Needs
from rollcast.usercode import Portable

log = logging.getLogger("rollcast")
ROWS = 64


class InferenceClient:
    def __init__(self, backend: Backend, settings: Settings, source: PolicySource) -> None:
        self._backend, self._source = backend, source
        gpus = backend.has_gpu() if settings.policy.inference_gpus is None else settings.policy.inference_gpus
        if gpus and "device" in source.args.value and "device" not in settings.policy.policy_args:
            self._source = replace(source, args=Portable(source.args.value | {"device": "cuda"}))
        self._needs = Needs(gpus=float(gpus), threads=backend.cores)
        self._token, self._host, self._port = secrets.token_hex(16), "127.0.0.1", 0
        self._handle: Handle | None = None
        self._watch: list[asyncio.Task[None]] = []

    async def open(self) -> PolicySource:
        """The policy as the rollout actors are to load it."""
        await self._start()
        self._watch.append(asyncio.create_task(self._keep_alive()))
        remote = remote_source(f"ws://{self._host}:{self._port}", {"api_key": self._token, "timeout": 600})
        return replace(self._source, code=remote.code, args=remote.args)

    async def _start(self) -> None:
        handle = self._handle = self._backend.spawn(InferenceActor, (), self._needs)
        await handle.ready()
        if self._backend.elastic and handle.node:
            self._needs, self._host = replace(self._needs, node=handle.node), self._backend.nodes()[handle.node]
        self._port = await handle.ask("start", self._source, ROWS, self._token, self._host, self._port)

    async def _keep_alive(self) -> None:
        while self._handle:
            await asyncio.sleep(1)
            try:
                await self._handle.ask("ping")
            except LostError:
                log.warning("The inference actor died. It is started again.")
                with contextlib.suppress(LostError):
                    await self._start()

    async def close(self) -> None:
        await cancel(self._watch)
        if self._handle:
            await self._handle.close()
