"""Checks the options that concern several agents, once it is known whether an environment has any."""

from collections.abc import Sequence

from rollcast.actors.group_spec import GroupSpec
from rollcast.core.agents import agents_matching, matches
from rollcast.core.errors import InputError
from rollcast.options.settings import Settings


def check_agent_options(spec: GroupSpec, agents: Sequence[str], settings: Settings) -> None:
    env, patterns = spec.group.env, spec.policy.for_agents if spec.policy else {}
    if not agents:
        if patterns or spec.group.team:
            flag = "--policy-for" if patterns else "--team"
            raise InputError(f"{flag} is for PettingZoo environments, and {env} has one agent. Leave it out.")
        return
    if not spec.policy:
        raise InputError(f"{env} has several agents, and make_vec supports only one. Use a Rollout.")
    agents_matching(patterns, agents, "--policy-for")
    used = {next((pattern for pattern in patterns if matches(agent, pattern)), None) for agent in agents}
    for pattern in patterns.keys() - used:
        raise InputError(
            f"All agents that match {pattern} have a policy from an earlier --policy-for. Put {pattern} first."
        )
    for flag, is_given in (("--observe", spec.group.observe), ("--latency", settings.policy.latency)):
        if is_given:
            raise InputError(f"{flag} is for environments with one agent, and {env} has several. Leave it out.")
