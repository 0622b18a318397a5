"""Fetches the actors' output and crash logs from their nodes."""

import asyncio
import contextlib
from dataclasses import dataclass
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rollcast.runtime.actor_logs import ActorLogs
from rollcast.runtime.node_files import NodeFiles, Output
from rollcast.runtime.tasks import task_group

READ_SECONDS = 0.5  # between two reads on one node
LAST_READ_SECONDS = 5  # that a node is given to send the files of an actor that has ended
_NODE_FILES: Any = ray.remote(num_cpus=0, max_restarts=-1, max_task_retries=-1)(NodeFiles)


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
        for reader in self._readers.values() if is_ray_up else ():
            ray.kill(reader)
