"""A stored run's policy, and the options that it was played and scored with."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from rollcast import usercode
from rollcast.core.errors import InputError
from rollcast.core.groups import Group
from rollcast.core.settings import Settings
from rollcast.core.storable import is_nameless, stored_settings
from rollcast.policies.by_agent import find_agent_policies
from rollcast.policies.finding import find_policy
from rollcast.policies.source import PolicySource
from rollcast.workflows.replayable import ReplayableRun

log = logging.getLogger("rollcast")
PLAYING_OPTIONS = ("seed", "policy_args", "policy_for", "latency", "deterministic", "trust_code")
SCORING_OPTIONS = ("record", "rank_by", "success", "success_when")


def playing_settings(run: ReplayableRun, has_own_policy: bool, changes: Mapping[str, Any] = {}) -> Settings:
    """What a function of the user's decided is left out, since the folder holds only its label."""
    stored = stored_settings(run.description)
    options = {name: stored[name] for name in (*PLAYING_OPTIONS, *SCORING_OPTIONS) if not is_nameless(stored[name])}
    for name in ("rank_by", "success"):
        if str(options.get(name)).startswith("<"):
            del options[name]
    if "policy_args" not in options and not has_own_policy:
        raise InputError(
            "The policy's arguments were Python objects. Give the built policy with --policy file.py:name."
        )
    return Settings.from_keywords(options | dict(changes))


def stored_policy(run: ReplayableRun, group: Group, settings: Settings) -> PolicySource:
    name, label = run.description["policy"], group.policy_label
    if group.policy:
        name = group.policy
    elif label:  # the first release stored only the label: of one of a list, or of a checkpoint in a folder
        listed = [
            each for each in name.split(", ") if f"/{each}".endswith((f"/{label}", f"/{label.partition('-')[2]}"))
        ]
        name = listed[0] if listed else str(Path(name, label))
    if name.startswith("<"):
        raise InputError(
            f"The run's policy {name} was a Python object, which the folder cannot name. "
            "Give it again: --policy file.py:name, or the argument `policy`."
        )
    usercode.add_to_path(Path(run.description["working_folder"]))  # for `module:name`
    source = find_policy(name, settings)
    if source.checksum != group.policy_checksum:
        log.warning(f"{name} has changed since the run, so the episode may go differently.")
    return with_agent_policies(source, settings)


def with_agent_policies(source: PolicySource, settings: Settings) -> PolicySource:
    """The agents that the run's --policy-for named keep their policies."""
    return replace(source, for_agents=find_agent_policies(settings))
