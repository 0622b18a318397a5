"""Whether a stored run may be continued with these settings, and what it keeps from before."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from rollcast.core.errors import InputError
from rollcast.core.groups import FIRST_RULES, EnvTraits, Group
from rollcast.core.secrets import Scrubber, check_secrets_are_given, without_secrets
from rollcast.core.storable import as_json, from_typed_json, is_nameless, stored_settings
from rollcast.core.warnings import warn
from rollcast.options.settings import ARGUMENTS, OPTIONS, Settings, VideoOptions, options_tagged
from rollcast.policies.source import PolicySource, is_server_address
from rollcast.recording.formats import is_of_first_release, rules_of
from rollcast.recording.run_folder import VIDEOS
from rollcast.recording.video_store import episode_videos

# They change no episode, and a user often sets them only after a run has stopped.
CONNECTION_ARGS = ("ignore_metadata", "timeout", "reconnect", "proxy")
# They say that the policy plays as it is, which is how a run played that began before they were asked for.
AS_IT_IS = {"rescale": (False,), "statistics": ("none", None)}


def inherited_options(description: Mapping[str, Any]) -> dict[str, Any]:
    """The stored options that hold unless the user gives others."""
    stored = stored_settings(description)
    options = {name: stored[name] for name in options_tagged("inherited") if not is_nameless(stored[name])}
    return options if options["every"] or options.get("clip_when") else options | {"slot": None}


def resumed_description(stored: dict[str, Any], new: dict[str, Any], wants_videos: bool) -> dict[str, Any]:
    """The stored one, with what may differ at a resume. A refusal comes again, if its cause is still there."""
    kept = {name: value for name, value in stored.items() if name != "refusal"}
    kept["command"] = Scrubber(stored["settings"]).command(stored["command"])  # an earlier release stored secrets
    look = {} if wants_videos else {name: stored_settings(stored)[name] for name in vars(VideoOptions())}
    renewed = {
        name: new[name] for name in ("policy", "policy_checksum", "agent_policies", "typed_arguments") if name in new
    }
    if is_of_first_release(stored):  # which is known by its lack of these
        del renewed["typed_arguments"]
    return kept | renewed | {"settings": new["settings"] | look, "resumed_by": new["command"]}


def _comparable(value: Any, has_checksums: bool) -> Any:
    """A server may move. Where the run has checksums, those judge a lambda, and not the checksum in its name."""
    if isinstance(value, str):
        value = re.sub(r"wss?://\S+?(?=, |$)", "ws://", value)
        return re.sub(r" [0-9a-f]{8}>", ">", value) if has_checksums else value
    if isinstance(value, dict):
        return {name: _comparable(part, has_checksums) for name, part in value.items()}
    return [_comparable(part, has_checksums) for part in value] if isinstance(value, list) else value


def check_same_run(stored: dict[str, Any], new: dict[str, Any]) -> None:
    """Refuses other options. --allow-changes is not for those."""
    has_checksums = "checksums" in stored
    pairs = {"the environment": (stored["env"], new["env"]), "the policy": (stored["policy"], new["policy"])}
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
    for name, given in (("env_args", "--env-arg"), ("policy_args", "--policy-arg")):
        check_secrets_are_given({key: value for key, value in before[name].items() if key not in now[name]}, given)
    if rules_of(stored) == FIRST_RULES:
        added = now["policy_args"].keys() - before["policy_args"].keys()
        for key in (key for key in added if now["policy_args"][key] in AS_IT_IS.get(key, ())):
            del now["policy_args"][key]
    pairs |= {OPTIONS[name].flag: (before[name], now[name]) for name in options_tagged("fixed")}
    exact = [OPTIONS[name].flag for name in ARGUMENTS]  # the user's own texts are no names of servers or lambdas
    if differences := [
        f"{what} was {old!r}, and is now {value!r}"
        for what, (old, value) in pairs.items()
        if (old != value if what in exact else _comparable(old, has_checksums) != _comparable(value, has_checksums))
    ]:
        raise InputError(
            f"This is not the run to resume: {'; '.join(differences)}. Change it back, or choose another --out."
        )


def check_agents_play_as_before(stored: Mapping[str, Any], policies: Iterable[PolicySource]) -> None:
    for policy in policies if rules_of(stored) == FIRST_RULES else ():
        if getattr(policy.args.value.get("agent"), "has_shifted_space", False):
            raise InputError(
                f"This run began with a release that misread the `start` of the Discrete space of {policy.name}, so "
                "its episodes are not that agent's. Start a new run, with another --out."
            )


def check_audit_is_overruled(stored: Mapping[str, Any], settings: Settings) -> None:
    if (difference := (stored.get("audit") or {}).get("difference")) and not settings.scoring.no_audit:
        raise InputError(difference)


def changed_look(stored: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """The options for what videos show that differ."""
    before, now = without_secrets(stored_settings(stored)), stored_settings(new)
    return [name for name in vars(VideoOptions()) if before[name] != now[name]]


def check_same_look(folder: Path, stored: Mapping[str, Any], new: Mapping[str, Any]) -> None:
    before, now = without_secrets(stored_settings(stored)), stored_settings(new)
    if (changed := changed_look(stored, new)) and episode_videos(folder):
        name = changed[0]
        raise InputError(
            f"The run's videos were made with {OPTIONS[name].flag} "
            f"{before[name]!r}, and new ones would have {now[name]!r}. Keep that as it was; `rollcast replay` renders "
            f"any episode with other options. To render them all anew, first move {folder / VIDEOS} away."
        )


def warn_of_other_versions(stored: dict[str, Any], versions: dict[str, str]) -> None:
    if stored["versions"].get("numpy", np.__version__)[0] != np.__version__[0]:  # 1 and 2 round float32 differently
        versions = versions | {"numpy": np.__version__}
    for name, version in versions.items():
        if (before := stored["versions"].get(name, version)) != version:
            warn(
                f"The run began with {name} {before}, and goes on with {version}. If that changes the environment, "
                f"its episodes are of two kinds: install {name}=={before}, or start a new run."
            )


def check_keeps_live_videos(folder: Path, stored: dict[str, Any], groups: Iterable[Group], settings: Settings) -> None:
    live = any(group.capture == "live" for group in groups)
    for place in episode_videos(folder) if live else ():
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
    return replace(group, in_order=stored.in_order, capture=stored.capture, subfolders=stored.subfolders, traits=traits)


def _is_reseeded(traits: EnvTraits) -> bool:
    return bool(traits.calls_seed or traits.reseeded_generators or traits.seed_argument)
