"""Whether a stored run may be continued with these settings, and what it keeps from before."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from rollcast.core.checks import flag
from rollcast.core.errors import InputError
from rollcast.core.groups import EnvTraits, Group
from rollcast.core.settings import Settings, options_tagged
from rollcast.core.storable import is_nameless, stored_settings
from rollcast.recording.ledger import reading
from rollcast.recording.video_store import episode_videos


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
    pairs["the cases' checksum"] = stored["cases_checksum"], new["cases_checksum"]
    before, now = stored_settings(stored), new["settings"]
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


def check_keeps_live_videos(folder: Path, stored: dict[str, Any], settings: Settings) -> None:
    with reading(folder) as ledger:
        live = any(group.capture == "live" for group in ledger.groups().values())
    for place in episode_videos(folder) if live else ():
        if place.rank and (count := getattr(settings.videos, place.kind)) != "all" and place.rank > count:
            raise InputError(
                f"--{place.kind} {count} would remove videos that were captured live, and cannot be made again. "
                f"Keep it at {stored['settings'][place.kind]}, or move them out of {folder} first."
            )


def resumed_group(group: Group, stored: Group, asked_width: int | None) -> Group:
    """The newly probed group, with whatever its stored episodes depend on."""
    if asked_width is not None and stored.width not in (asked_width, group.width):
        raise InputError(
            f"This is not the run to resume: --envs-per-worker was {stored.width}, and is now {asked_width}. "
            "A network's actions depend on it, so leave it out."
        )
    if group.policy_checksum != stored.policy_checksum:
        raise InputError(f"This is not the run to resume: {group.policy_label} has changed. Choose another --out.")
    now, before = group.traits, stored.traits
    caveat = before.caveat or now.caveat
    if stored.capture != "reuse" and not before.caveat and not _is_reseeded(before) and _is_reseeded(now):
        caveat = "earlier copies"  # the release that began the run did not reseed the environment
    if before.caveat == "one copy":  # a new copy starts the same series again
        caveat = "copies"
    traits = replace(now, width=1 if now.one_slot else before.width, caveat=caveat, fresh=now.fresh or before.fresh)
    return replace(group, capture=stored.capture, subfolders=stored.subfolders, traits=traits)


def _is_reseeded(traits: EnvTraits) -> bool:
    return bool(traits.calls_seed or traits.reseeded_generators or traits.seed_argument)
