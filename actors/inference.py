"""The shared inference actor: one copy of a policy, served to every rollout actor as `rollcast serve` would."""

import asyncio
import contextlib
import threading
from concurrent.futures import Future

from rollcast.policies.remote.server import PolicyServer
from rollcast.policies.source import PolicySource


class InferenceActor:
    """Runs a policy server on a thread, so that the actor still answers calls."""

    def start(self, source: PolicySource, rows: int, token: str, host: str, port: int) -> int:
        """Starts listening, and gives the port."""
        started: Future[int] = Future()

        async def serve() -> None:
            try:
                async with PolicyServer(source, None, rows, token, {"policy": source.name}).listening(
                    host, port
                ) as bound:
                    self._stop = asyncio.get_running_loop().create_future()
                    started.set_result(bound)
                    await self._stop
            except Exception as error:
                started.set_exception(error)

        self._thread = threading.Thread(target=asyncio.run, args=(serve(),), daemon=True)
        self._thread.start()
        return started.result()

    def ping(self) -> None:
        pass

    def close(self) -> None:
        with contextlib.suppress(AttributeError):  # it never started
            self._stop.get_loop().call_soon_threadsafe(self._stop.set_result, None)
            self._thread.join(2)
