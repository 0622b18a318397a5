"""Whether a stored run may be continued with these settings, and what it keeps from before."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from rollcast.core.checks import flag
from rollcast.core.errors import InputError
from rollcast.core.groups import EnvTraits, Group
from rollcast.core.settings import Settings, options_tagged
from rollcast.core.storable import is_nameless, stored_settings
from rollcast.core.warnings import warn
from rollcast.policies.remote import metadata
from rollcast.policies.source import PolicySource, is_server_address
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


def check_same_run(stored: dict[str, Any], new: dict[str, Any]) -> None:
    pairs = {"the environment": (stored["env"], new["env"]), "the policy": (stored["policy"], new["policy"])}
    if stored["policy"] == new["policy"]:
        pairs["the policy's checksum"] = stored["policy_checksum"], new["policy_checksum"]
        before, now = stored["policy_details"], new["policy_details"]
        names = ({"deterministic"} | before.keys()) - {"files"}  # a later release may record more
        pairs["the way of playing the policy"] = (
            {name: before[name] for name in sorted(names & before.keys())},
            {name: now[name] for name in sorted(names & now.keys())},
        )
    if stored["settings"].get("policy_for") == new["settings"]["policy_for"]:
        pairs["--policy-for, with its checksums,"] = stored.get("agent_policies"), new.get("agent_policies")
    pairs["the cases' checksum"] = stored["cases_checksum"], new["cases_checksum"]
    before, now = stored_settings(stored), dict(new["settings"])
    free = CONNECTION_ARGS if is_server_address(new["policy"]) else ("ignore_metadata",)
    for settings in (before, now):
        settings["policy_args"] = {key: value for key, value in settings["policy_args"].items() if key not in free}
    if "rules" not in stored:
        added = now["policy_args"].keys() - before["policy_args"].keys()
        for key in (key for key in added if now["policy_args"][key] in AS_IT_IS.get(key, ())):
            del now["policy_args"][key]
    pairs |= {
        flag(name.removesuffix("s") if name.endswith(("_args", "wrappers")) else name): (before[name], now[name])
        for name in options_tagged("fixed")
    }
    if differences := [
        f"{what} was {old!r}, and is now {value!r}" for what, (old, value) in pairs.items() if old != value
    ]:
        raise InputError(
            f"This is not the run to resume: {'; '.join(differences)}. Change it back, or choose another --out."
        )


def check_agents_play_as_before(stored: Mapping[str, Any], policies: Iterable[PolicySource]) -> None:
    for policy in policies if "rules" not in stored else ():
        if getattr(policy.args.value.get("agent"), "has_shifted_space", False):
            raise InputError(
                f"This run began with a release that misread the `start` of the Discrete space of {policy.name}, so "
                "its episodes are not that agent's. Start a new run, with another --out."
            )


def check_audit_is_overruled(stored: Mapping[str, Any], settings: Settings) -> None:
    if (difference := (stored.get("audit") or {}).get("difference")) and not settings.scoring.no_audit:
        raise InputError(difference)


def check_same_server(group: Group, stored: Group, settings: Settings) -> None:
    before, now = stored.traits.server_metadata, group.traits.server_metadata
    ignored = metadata.ignored_keys(settings.policy.policy_args.get("ignore_metadata"))
    if before is not None and now is not None and (change := metadata.describe_change(before, now, ignored)):
        raise InputError(
            f"This is not the run to resume: the server has another model: {change}. Start the first one again, or "
            f"choose another --out. {metadata.IF_SAME_MODEL}"
        )


def warn_of_unchecked_changes(stored: dict[str, Any], versions: dict[str, str], servers: dict[str, Any]) -> None:
    if stored["versions"].get("numpy", np.__version__)[0] != np.__version__[0]:  # 1 and 2 round float32 differently
        versions = versions | {"numpy": np.__version__}
    for name, version in versions.items():
        if (before := stored["versions"].get(name, version)) != version:
            warn(
                f"The run began with {name} {before}, and goes on with {version}. If that changes the environment, "
                f"its episodes are of two kinds: install {name}=={before}, or start a new run."
            )
    for url in servers:
        if not stored.get("server_metadata", {}).get(url):
            warn(f"The run has no metadata from {url}, so nothing shows that it still serves the same model.")


def check_keeps_live_videos(folder: Path, stored: dict[str, Any], groups: Iterable[Group], settings: Settings) -> None:
    live = any(group.capture == "live" for group in groups)
    for place in episode_videos(folder) if live else ():
        if place.rank and (count := getattr(settings.videos, place.kind)) != "all" and place.rank > count:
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
    if group.policy_checksum != stored.policy_checksum:
        raise InputError(f"This is not the run to resume: {group.policy_label} has changed. Choose another --out.")
    now, before = group.traits, stored.traits
    if group.in_order != stored.in_order:  # it goes on as it began
        now = replace(before, server_metadata=now.server_metadata)
    caveat = before.caveat or now.caveat
    if stored.capture != "reuse" and not before.caveat and not _is_reseeded(before) and _is_reseeded(now):
        caveat = "earlier copies"  # the release that began the run did not reseed the environment
    if before.caveat == "one copy":  # a new copy starts the same series again
        caveat = "copies"
    traits = replace(now, width=1 if now.one_slot else before.width, caveat=caveat, fresh=now.fresh or before.fresh)
    return replace(group, in_order=stored.in_order, capture=stored.capture, subfolders=stored.subfolders, traits=traits)


def _is_reseeded(traits: EnvTraits) -> bool:
    return bool(traits.calls_seed or traits.reseeded_generators or traits.seed_argument)
