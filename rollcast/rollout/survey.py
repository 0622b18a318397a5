"""Has the actors look at new groups before any episode is played."""

import logging
from dataclasses import replace
from typing import Any

from rollcast.actors.messages import Assignment, Findings
from rollcast.core.errors import InputError
from rollcast.core.jobs import Group
from rollcast.core.settings import Settings
from rollcast.rollout.pool import DiedError, Pool

log = logging.getLogger("rollcast")
WAYS = {"reuse": "replay", "fresh": "replay in new environments", "live": "live capture"}


class Survey:
    def __init__(self, pool: Pool, settings: Settings) -> None:
        self._pool, self._settings = pool, settings
        self._said: set[str] = set()

    async def examine(self, assignments: list[Assignment]) -> list[Assignment]:
        """The assignments with their groups' findings. Raises InputError for what cannot work."""
        measured = []
        for each, group in zip(assignments, await self._ask(assignments, "measure"), strict=True):
            if isinstance(group, DiedError):
                raise InputError(f"{each.env.name} could not be built. {group}")
            measured.append(replace(each, group=group))
        # A crash in these two is left for the run, which pins it on an episode.
        results = await self._ask(measured, "try_policy", "choose_capture")
        return [
            replace(each, group=self._tell(found)) if isinstance(found, Findings) else each
            for each, found in zip(measured, results[1::2], strict=True)
        ]

    async def _ask(self, assignments: list[Assignment], *methods: str) -> list[Any]:
        calls = [(method, ref) for ref in map(self._pool.backend.put, assignments) for method in methods]
        return await self._pool.map(lambda worker, call: worker.ask(*call), calls)

    def _tell(self, findings: Findings) -> Group:
        group = findings.group
        notes = [(logging.WARNING, warning) for warning in findings.warnings]
        if group.capture == "fresh" or (self._settings.wants_videos and not group.render_problem):
            lead = f"Videos by {WAYS[group.capture]}" if self._settings.wants_videos else f"In {group.env}"
            notes.append((logging.INFO, f"{lead}: {findings.reason}."))
        for level, note in notes:
            if note not in self._said:
                self._said.add(note)
                log.log(level, note)
        return group
