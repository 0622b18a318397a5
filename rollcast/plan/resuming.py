"""Whether a stored run may go on with these settings, this code and these files, and what it keeps from before."""

import json
import re
import time
from collections.abc import Awaitable, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import numpy as np

from rollcast.actors.actor import Actor
from rollcast.actors.audit import AuditResult
from rollcast.data.arrays import is_tensor
from rollcast.data.groups import FIRST_RULES, Case, EnvTraits, Group
from rollcast.data.records import ReplayJob
from rollcast.data.warnings import Warnings, warn
from rollcast.envs.group_spec import GroupSpec
from rollcast.errors import InputError, first_few
from rollcast.options.checks import is_label
from rollcast.options.secrets import Scrubber, check_secrets_are_given, without_secrets
from rollcast.options.settings import ARGUMENTS, OPTIONS, Settings, VideoOptions, options_tagged
from rollcast.options.stored import as_json, from_typed_json, is_nameless, stored_settings
from rollcast.plan.checksums import Checksums
from rollcast.policies.remote import protocol
from rollcast.policies.source import PolicySource, is_server_address
from rollcast.recording.formats import Description, is_of_first_release, rules_of
from rollcast.recording.ledger import reading
from rollcast.recording.run_folder import VIDEOS
from rollcast.recording.videos import episode_videos
from rollcast.rollout.audit import why_no_audit
from rollcast.rollout.pool import ActorPool, Worker
from rollcast.usercode import is_reference

# They change no episode, and a user often sets them only after a run has stopped.
CONNECTION_ARGS = ("ignore_metadata", "timeout", "reconnect", "proxy")
# They say that the policy plays as it is, which is how a run played that began before they were asked for.
AS_IT_IS = {"rescale": (False,), "statistics": ("none", None)}
MOST_NAMED = 6


def inherited_options(description: Description) -> dict[str, Any]:
    """The stored options that hold unless the user gives others."""
    stored = stored_settings(description)
    options = {name: stored[name] for name in options_tagged("inherited") if not is_nameless(stored[name])}
    return options if options["every"] or options.get("clip_when") else options | {"slot": None}


def with_paths_moved(stored: Description, new: Description) -> Description:
    """For a project that now lies in another folder, as on a new head. The checksums still judge its files."""
    before, now = (json.dumps(each["working_folder"].rstrip("/") + "/")[1:-1] for each in (stored, new))
    keys = ("env", "policy", "agent_policies", "settings", "typed_arguments", "checksums")
    text = json.dumps({key: value for key, value in stored.items() if key in keys})
    is_still_named = before in json.dumps([new.get(key) for key in keys]).replace(
        now, "" if now.startswith(before) else now
    )
    if before == "/" or before not in text or is_still_named:
        return stored
    return cast(Description, stored | json.loads(text.replace(before, now)) | {"working_folder": new["working_folder"]})


def resumed_description(stored: Description, new: Description, wants_videos: bool) -> Description:
    """The stored one, with what may differ at a resume. A refusal comes again, if its cause is still there."""
    kept = {name: value for name, value in stored.items() if name != "refusal"}
    kept["command"] = Scrubber(stored["settings"]).command(stored["command"])  # an earlier release stored secrets
    look = {} if wants_videos else {name: stored_settings(stored)[name] for name in vars(VideoOptions())}
    renewed = {
        name: new.get(name)
        for name in ("policy", "policy_checksum", "agent_policies", "typed_arguments", "job")
        if name in new
    }
    if is_of_first_release(stored):  # which is known by its lack of these
        del renewed["typed_arguments"]
    return cast(Description, kept | renewed | {"settings": new["settings"] | look, "resumed_by": new["command"]})


def _comparable(value: object, has_checksums: bool) -> Any:
    """A server may move. Where the run has checksums, those judge a lambda, and not the checksum in its name."""
    if isinstance(value, str):
        value = re.sub(r"wss?://\S+?(?=, |$)", "ws://", value)
        return re.sub(r" [0-9a-f]{8}>", ">", value) if has_checksums else value
    if isinstance(value, dict):
        return {name: _comparable(part, has_checksums) for name, part in value.items()}
    return [_comparable(part, has_checksums) for part in value] if isinstance(value, list) else value


def check_same_run(stored: Description, new: Description, given: Settings) -> None:
    """Refuses other options. --allow-changes is not for those."""
    has_checksums = "checksums" in stored
    pairs: dict[str, tuple[object, object]] = {
        "the environment": (stored["env"], new["env"]),
        "the policy": (stored["policy"], new["policy"]),
    }
    if stored["policy"] == new["policy"]:
        before, now = stored["policy_details"], new["policy_details"]
        names = ({"deterministic"} | before.keys()) - {"files"}  # a later release may record more
        pairs["the way of playing the policy"] = (
            {name: before.get(name) for name in sorted(names & before.keys())},
            {name: now.get(name) for name in sorted(names & now.keys())},
        )
    pairs["the cases' checksum"] = stored["cases_checksum"], new["cases_checksum"]
    before, now = (without_secrets(as_json(from_typed_json(stored_settings(each)))) for each in (stored, new))
    free = ("api_key", *(CONNECTION_ARGS if is_server_address(new["policy"]) else ["ignore_metadata"]))
    for settings in (before, now):
        settings["policy_args"] = {key: value for key, value in settings["policy_args"].items() if key not in free}
    for name, flag in (("env_args", "--env-arg"), ("policy_args", "--policy-arg")):
        check_secrets_are_given({key: value for key, value in before[name].items() if key not in now[name]}, flag)
    if rules_of(stored) == FIRST_RULES:
        for name in ARGUMENTS:  # it stored a tensor of any size
            for key, value in given.keywords()[name].items():
                if is_tensor(value) and before[name].get(key) == value.tolist():
                    before[name][key] = now[name][key]
        added = now["policy_args"].keys() - before["policy_args"].keys()
        for key in added:
            if now["policy_args"][key] in AS_IT_IS.get(key, ()):
                del now["policy_args"][key]
    pairs |= {OPTIONS[name].flag: (before[name], now[name]) for name in options_tagged("fixed")}
    exact = [OPTIONS[name].flag for name in ARGUMENTS]  # the user's own texts are no names of servers or lambdas
    if before["case"] != now["case"]:  # the names of the cases say more than a checksum does
        del pairs["the cases' checksum"]
    if differences := [
        f"{what} was {old!r:.500}, and is now {value!r:.500}"
        for what, (old, value) in pairs.items()
        if (old != value if what in exact else _comparable(old, has_checksums) != _comparable(value, has_checksums))
    ]:
        raise InputError(
            f"This is not the run to resume: {'; '.join(differences)}. Change it back, or choose another --out."
        )


def check_same_cycles(cases: Iterable[Case], stored: Mapping[str, Group]) -> None:
    """In a stream, a case's count says which of its episodes each recorded one is."""
    for case in cases:
        if (group := stored.get(case.name)) and group.is_mixed and group.cycle != case.episodes:
            raise InputError(
                f"This is not the run to resume: the case {case.name!r} had episodes={group.cycle}, and now has "
                f"{case.episodes}. Resume with the earlier count, and then change it with set_cases()."
            )


def check_agents_play_as_before(stored: Description, policies: Iterable[PolicySource]) -> None:
    if rules_of(stored) != FIRST_RULES:
        return
    for policy in policies:
        if getattr(policy.args.value.get("agent"), "has_shifted_space", False):
            raise InputError(
                f"This run began with a release that misread the `start` of the Discrete space of {policy.name}, so "
                "its episodes are not that agent's. Start a new run, with another --out."
            )


def check_audit_is_overruled(stored: Description, settings: Settings) -> None:
    if (audit := stored.get("audit")) and audit["difference"] and not settings.scoring.no_audit:
        raise InputError(audit["difference"])


def changed_look(stored: Description, new: Description) -> list[str]:
    """The options for what videos show that differ."""
    before, now = without_secrets(stored_settings(stored)), stored_settings(new)
    return [name for name in vars(VideoOptions()) if before[name] != now[name]]


def check_same_look(folder: Path, stored: Description, new: Description) -> None:
    before, now = without_secrets(stored_settings(stored)), stored_settings(new)
    if (changed := changed_look(stored, new)) and episode_videos(folder):
        name = changed[0]
        raise InputError(
            f"The run's videos were made with {OPTIONS[name].flag} "
            f"{before[name]!r}, and new ones would have {now[name]!r}. Keep that as it was; `rollcast replay` renders "
            f"any episode with other options. To render them all anew, first move {folder / VIDEOS} away."
        )


def warn_of_other_versions(stored: Description, versions: dict[str, str]) -> None:
    if stored["versions"].get("numpy", np.__version__)[0] != np.__version__[0]:  # 1 and 2 round float32 differently
        versions = versions | {"numpy": np.__version__}
    for name, version in versions.items():
        if (before := stored["versions"].get(name, version)) != version:
            warn(
                f"The run began with {name} {before}, and goes on with {version}. If that changes the environment, "
                f"its episodes are of two kinds: install {name}=={before}, or start a new run."
            )


def check_keeps_live_videos(folder: Path, stored: Description, groups: Iterable[Group], settings: Settings) -> None:
    if not any(group.captures_as_it_plays for group in groups):
        return
    for place in episode_videos(folder):
        if place.rank and (count := getattr(settings.videos, place.kind)) not in (0, "all") and place.rank > count:
            raise InputError(
                f"--{place.kind} {count} would remove videos that were captured live, and cannot be made again. "
                f"Keep it at {stored['settings'][place.kind]}, or move them out of {folder} first."
            )


def resumed_group(group: Group, stored: Group, asked_width: int | None) -> Group:
    """The newly probed group, with whatever its stored episodes depend on."""
    if asked_width is not None and stored.traits.width not in (asked_width, group.traits.width):
        raise InputError(
            f"This is not the run to resume: --envs-per-worker was {stored.width}, and is now {asked_width}. "
            "A network's actions depend on it, so leave it out."
        )
    now, before = group.traits, stored.traits
    if group.in_order != stored.in_order:  # it goes on as it began
        now = replace(before, server_metadata=now.server_metadata, built_weights=now.built_weights)
    caveat = before.caveat or now.caveat
    if stored.capture != "reuse" and not before.caveat and not _is_reseeded(before) and _is_reseeded(now):
        caveat = "earlier copies"  # the release that began the run did not reseed the environment
    if before.caveat == "one copy":  # a new copy starts the same series again
        caveat = "copies"
    traits = replace(now, width=1 if now.one_slot else before.width, caveat=caveat, fresh=now.fresh or before.fresh)
    return replace(
        group,
        in_order=stored.in_order,
        capture=stored.capture,
        subfolders=stored.subfolders,
        is_mixed=stored.is_mixed,
        cycle=stored.cycle,
        traits=traits,
    )


def _is_reseeded(traits: EnvTraits) -> bool:
    return bool(traits.calls_seed or traits.reseeded_generators or traits.seed_argument)


class ChangeCheck:
    """Refuses each change. One that is allowed becomes a warning, and its time goes into the new `description`."""

    def __init__(
        self,
        folder: Path,
        stored: Description,
        groups: Mapping[str, Group],
        description: Description,
        settings: Settings,
        warnings: Warnings,
    ) -> None:
        """`stored` is the description as it was, and `groups` are the stored ones, by name."""
        self._folder, self._stored, self._groups = folder, stored, groups
        self._description, self._settings, self._warnings = description, settings, warnings
        with reading(folder, untouched=True) as ledger:
            self._has_played = bool(ledger.next_number())
            has_had_weights = bool(ledger.latest_version())
        trains = has_had_weights or stored.get("trains") or any(each.individual is not None for each in groups.values())
        self._has_fixed_weights = not (trains or settings.policy.follow)
        self._has_changed = False

    def check_checksums(self, checksums: Checksums) -> None:
        changes = checksums.changed(self._stored.get("checksums", {}), self._has_fixed_weights)
        agents = (each.get("agent_policies", ()) for each in (self._stored, self._description))
        if self._has_fixed_weights:
            for (*_, before), (_, name, now) in zip(*agents, strict=False):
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
        name = spec.policy.name if spec.policy else ""
        then = before.traits
        now = spec.group.traits
        if self._has_policy_changed(name, before.policy_checksum, spec.group.policy_checksum):
            yield f"the policy {name}"
        if self._has_fixed_weights and then.built_weights and now.built_weights not in ("", then.built_weights):
            yield f"the weights that {name} loads"
        if then.server_metadata is not None and now.server_metadata is not None:
            ignored = protocol.ignored_keys(self._settings.policy.policy_args.get("ignore_metadata"))
            if change := protocol.describe_change(then.server_metadata, now.server_metadata, ignored):
                yield f"the server has another model ({change}. {protocol.IF_SAME_MODEL.rstrip('.')})"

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
