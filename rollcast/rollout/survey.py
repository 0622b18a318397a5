"""Has the actors look at new groups before any episode is played."""

import logging
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from rollcast.actors.messages import Assignment, Findings
from rollcast.core.errors import InputError
from rollcast.core.jobs import Group
from rollcast.core.layout import Spaces
from rollcast.core.settings import Settings
from rollcast.rollout.pool import DiedError, Pool

log = logging.getLogger("rollcast")
FINDINGS = ("width", "native", "seeded", "capture", "step_limit", "frame_seconds", "render_problem")
WAYS = {"reuse": "replay", "fresh": "replay in new environments", "live": "live capture"}


class Survey:
    def __init__(self, pool: Pool, settings: Settings) -> None:
        self._pool, self._settings = pool, settings
        self._found: dict[str, Group] = {}  # by construction
        self.spaces: dict[str, Spaces] = {}
        self._said: set[str] = set()

    async def examine(self, assignments: list[Assignment]) -> list[Assignment]:
        """The assignments with their groups' findings. Raises InputError for what cannot work."""
        # Groups that are built alike are looked at once.
        firsts = {
            each.group.construction: each
            for each in reversed(assignments)
            if each.group.construction not in self._found
        }
        measured = []
        for each, answer in zip(firsts.values(), await self._ask(firsts.values(), "measure"), strict=True):
            if isinstance(answer, DiedError):
                raise InputError(f"{each.env.name} could not be built. {answer}")
            group, self.spaces[each.group.construction] = answer
            self._found[each.group.construction] = group
            measured.append(replace(each, group=group))
        trials = {
            (each.group.construction, each.group.policy_label): self._informed(each)
            for each in reversed(assignments)
            if each.policy
        }
        # A crash in these two is left for the run, which pins it on an episode.
        results = await self._ask(measured, "choose_capture", also=[("try_policy", each) for each in trials.values()])
        for construction, found in zip(firsts, results[len(trials) :], strict=True):
            if isinstance(found, Findings):
                self._found[construction] = self._tell(found)
        return list(map(self._informed, assignments))

    def _informed(self, assignment: Assignment) -> Assignment:
        found = self._found[assignment.group.construction]
        return replace(assignment, group=replace(assignment.group, **{name: getattr(found, name) for name in FINDINGS}))

    async def _ask(
        self, assignments: Iterable[Assignment], method: str, also: Iterable[tuple[str, Assignment]] = ()
    ) -> list[Any]:
        calls = [
            (name, self._pool.backend.put(each)) for name, each in (*also, *((method, each) for each in assignments))
        ]
        return await self._pool.map(lambda worker, call: worker.ask(*call), calls)

    def _tell(self, findings: Findings) -> Group:
        group = findings.group
        if (slot := self._settings.slot) is not None and slot >= group.width:
            raise InputError(f"--slot {slot} is beyond the batch of {group.width}. Slots count from 0.")
        notes = [(logging.WARNING, warning) for warning in findings.warnings]
        if group.capture == "fresh" or (self._settings.wants_episode_videos and not group.render_problem):
            lead = f"Videos by {WAYS[group.capture]}" if self._settings.wants_episode_videos else f"In {group.env}"
            notes.append((logging.INFO, f"{lead}: {findings.reason}."))
        for level, note in notes:
            if note not in self._said:
                self._said.add(note)
                log.log(level, note)
        return group
