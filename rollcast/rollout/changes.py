"""Whether a resumed run's code, weights or files have changed, and what --allow-changes then does."""

import time
from collections.abc import Awaitable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from rollcast.actors.actor import Actor
from rollcast.actors.audit import AuditResult
from rollcast.actors.group_spec import GroupSpec
from rollcast.core.checks import is_label
from rollcast.core.errors import InputError, first_few
from rollcast.core.groups import Group
from rollcast.core.records import ReplayJob
from rollcast.core.warnings import Warnings
from rollcast.options.settings import Settings
from rollcast.policies.remote import metadata
from rollcast.recording.ledger import reading
from rollcast.rollout.audit import why_no_audit
from rollcast.rollout.checksums import Checksums
from rollcast.rollout.pool import ActorPool, Worker
from rollcast.usercode import is_reference

MOST_NAMED = 6


class ChangeCheck:
    """Refuses each change. One that is allowed becomes a warning, and its time goes into the new `description`."""

    def __init__(
        self,
        folder: Path,
        stored: Mapping[str, Any],
        groups: Mapping[str, Group],
        description: dict[str, Any],
        settings: Settings,
        warnings: Warnings,
    ) -> None:
        """`stored` is the description as it was, and `groups` are the stored ones, by name."""
        self._folder, self._stored, self._groups = folder, stored, groups
        self._description, self._settings, self._warnings = description, settings, warnings
        with reading(folder, untouched=True) as ledger:
            self._has_played, has_had_weights = bool(ledger.next_number()), bool(ledger.latest_version())
        trains = has_had_weights or stored.get("trains") or any(each.individual is not None for each in groups.values())
        self._has_fixed_weights, self._has_changed = not (trains or settings.policy.follow), False

    def check_checksums(self, checksums: Checksums) -> None:
        changes = checksums.changed(self._stored.get("checksums", {}), self._has_fixed_weights)
        agents = (each.get("agent_policies", ()) for each in (self._stored, self._description))
        for (*_, before), (_, name, now) in zip(*agents, strict=False) if self._has_fixed_weights else ():
            if self._has_policy_changed(name, before, now):
                changes.append(f"the policy {name}")
        self._note(changes)

    def check_probed(self, specs: list[GroupSpec]) -> None:
        known = (spec for spec in specs if spec.group.name in self._groups)
        self._note([change for spec in known for change in self._changes_in(spec, self._groups[spec.group.name])])

    def _has_policy_changed(self, name: str, before: str, now: str) -> bool:
        """By its one checksum. Where the run has those of its definitions, they replace that of a file of code."""
        is_replaced = is_reference(name) or (is_label(name) and not self._has_fixed_weights)
        return before != now and not (is_replaced and "checksums" in self._stored)

    def _changes_in(self, spec: GroupSpec, before: Group) -> Iterator[str]:
        name, then, now = spec.policy.name if spec.policy else "", before.traits, spec.group.traits
        if self._has_policy_changed(name, before.policy_checksum, spec.group.policy_checksum):
            yield f"the policy {name}"
        if self._has_fixed_weights and then.built_weights and now.built_weights not in ("", then.built_weights):
            yield f"the weights that {name} loads"
        if then.server_metadata is not None and now.server_metadata is not None:
            ignored = metadata.ignored_keys(self._settings.policy.policy_args.get("ignore_metadata"))
            if change := metadata.describe_change(then.server_metadata, now.server_metadata, ignored):
                yield f"the server has another model ({change}. {metadata.IF_SAME_MODEL.rstrip('.')})"

    async def check_last_episode(self, specs: list[GroupSpec], pool: ActorPool, with_policy: bool) -> None:
        """Its audit shows what no checksum can, such as an environment variable."""
        if self._has_changed or "checksums" not in self._stored:
            return
        audited = (spec for spec in specs if spec.group.name in self._groups)
        by_number = {self._groups[spec.group.name].number: spec for spec in audited}
        by_number = {number: spec for number, spec in by_number.items() if not why_no_audit(spec.group, self._settings)}
        with reading(self._folder, untouched=True) as ledger:
            last = ledger.last_with_actions(by_number)
            row, job = (ledger.row(last[0]), ledger.replay_job(last[0])) if last else (None, None)
        if not (row and job) or row["time"] < self._stored.get("changed", 0):
            return
        spec = by_number[job.group].with_group(number=job.group)
        spec = spec if with_policy and self._has_fixed_weights else replace(spec, policy=None)

        def audit(worker: Worker, job: ReplayJob) -> Awaitable[AuditResult]:
            worker.configure(Actor.set_group, pool.backend.put(spec))
            return worker.call(Actor.audit, job, [], 0, None)

        (result,) = await pool.map(audit, [job])
        if isinstance(result, AuditResult) and result.difference:
            self._note([f"something that has no checksum, since episode {job.episode} now differs ({result.detail})"])

    def _note(self, changes: list[str]) -> None:
        if not (changes and self._has_played):
            return
        what = first_few(list(dict.fromkeys(changes)), MOST_NAMED)
        if not self._settings.output.allow_changes:
            raise InputError(
                f"This is not the run to resume, since its episodes would be of two kinds. What has changed: {what}. "
                "Change it back, choose another --out, or go on with --allow-changes."
            )
        self._warnings.add(
            f"The run went on with --allow-changes, so its episodes may be of two kinds. What had changed: {what}."
        )
        self._description["changed"], self._has_changed = time.time(), True
