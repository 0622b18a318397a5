"""The policies of --policy-for."""

from dataclasses import replace

from rollcast.core.checks import is_label
from rollcast.core.errors import InputError
from rollcast.options.settings import Settings
from rollcast.policies.finding import find_policy
from rollcast.policies.source import PolicySource


def find_agent_policies(settings: Settings) -> dict[str, PolicySource]:
    """By pattern. --policy-arg is not for them, and --stochastic only for those that are model files."""
    found = {}
    for pattern, policy in settings.policy.policy_for.items():
        if is_label(policy):
            raise InputError(
                f"The policy for {pattern} was a Python object, which the folder cannot name. Make a new run with "
                "--policy-for AGENT=file.py:name."
            )
        options = replace(settings.policy, policy_args={}, deterministic=None)
        try:
            found[pattern] = find_policy(policy, replace(settings, policy=options))
            # Only loading shows whether it is a model file. If so, it is loaded again with the flag.
            if "deterministic" in found[pattern].details and settings.policy.deterministic is not None:
                options = replace(options, deterministic=settings.policy.deterministic)
                found[pattern] = find_policy(policy, replace(settings, policy=options))
        except InputError as error:
            raise InputError(f"In --policy-for {pattern}: {error}") from None
    return found
