"""A stored run's policy, and the options that it was played and scored with."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from rollcast import usercode
from rollcast.actors.group_spec import GroupSpec
from rollcast.core.checks import is_label
from rollcast.core.errors import InputError
from rollcast.core.groups import Group
from rollcast.core.secrets import PLACEHOLDER, with_secrets
from rollcast.core.storable import is_nameless, typed_settings
from rollcast.options.settings import Settings
from rollcast.policies.by_agent import find_agent_policies
from rollcast.policies.finding import find_policy
from rollcast.policies.source import PolicySource, is_server_address
from rollcast.recording.formats import policy_of
from rollcast.recording.trust import paths_in
from rollcast.usercode import names_function
from rollcast.workflows.replayable import ReplayableRun

log = logging.getLogger("rollcast")
PLAYING_OPTIONS = ("seed", "policy_args", "policy_for", "latency", "deterministic", "trust_code")
SCORING_OPTIONS = ("record", "rank_by", "success", "success_when")


def playing_settings(run: ReplayableRun, has_own_policy: bool, changes: Mapping[str, Any] = {}) -> Settings:
    """What a function of the user's decided is left out, since the folder holds only its label."""
    stored = typed_settings(run.description)
    options = {name: stored[name] for name in (*PLAYING_OPTIONS, *SCORING_OPTIONS) if not is_nameless(stored[name])}
    for name in ("rank_by", "success"):
        if is_label(options.get(name)):
            del options[name]
    if "policy_args" not in options and not (has_own_policy or run.policy_args):
        raise InputError(
            "The policy's arguments were Python objects. Give the built policy with --policy file.py:name."
        )
    options = {name: value for name, value in options.items() if name not in changes}
    functions = [options[name] for name in ("rank_by", "success") if names_function(options.get(name))]
    run.trust.check(run.folder, [*functions, *paths_in([options.get("policy_args"), options.get("policy_for")])])
    options = options | {"trust_code": options.get("trust_code") and run.trust.holds()} | dict(changes)
    arguments = {**options.get("policy_args", {}), **run.policy_args}
    if is_server_address(run.description["policy"]) and arguments.get("api_key") == PLACEHOLDER:
        del arguments["api_key"]  # it may be in the usual variable
    options["policy_args"] = with_secrets(arguments, run.policy_args, "--policy-arg")
    return Settings.from_keywords(options)


def with_fields(run: ReplayableRun, spec: GroupSpec) -> GroupSpec:
    """With the secrets among its case's fields, which only a policy reads."""
    return spec.with_group(fields=with_secrets(spec.group.fields, run.env_args | run.policy_args, "--env-arg"))


def stored_policy(run: ReplayableRun, group: Group, settings: Settings) -> PolicySource:
    name = policy_of(group, run.description)
    if is_label(name):
        raise InputError(
            f"The run's policy {name} was a Python object, which the folder cannot name. "
            "Give it again: --policy file.py:name, or the argument `policy`."
        )
    if PLACEHOLDER in name:
        raise InputError(f"The address {name} held a secret, which was not stored. Give it again with --policy.")
    if name != "random":
        run.trust.check(run.folder, [name], group)
        usercode.add_to_path(Path(run.description["working_folder"]))  # for `module:name`
    source = find_policy(name, settings)
    if source.checksum != group.policy_checksum:
        log.warning(f"{name} has changed since the run, so the episode may go differently.")
    return with_agent_policies(source, settings)


def with_agent_policies(source: PolicySource, settings: Settings) -> PolicySource:
    """The agents that the run's --policy-for named keep their policies."""
    return replace(source, for_agents=find_agent_policies(settings))
