"""Builds the policy for a batch of slots, in the form that its kind of environment needs."""

import contextlib
from typing import Any

from rollcast import usercode
from rollcast.actors.batches.interface import EnvBatch
from rollcast.actors.observer import policy_spaces
from rollcast.actors.watchdog import watchdog
from rollcast.policies.agents import AgentsPolicy
from rollcast.policies.builtin import RandomPolicy
from rollcast.policies.function import FunctionPolicy
from rollcast.policies.interface import Policy, ServedPolicy
from rollcast.policies.jax_policy import from_jitted, random_jax_policy
from rollcast.policies.source import PolicySource
from rollcast.standalone.global_generators import seeded


def build_policy(source: PolicySource, batch: EnvBatch) -> Policy:
    """Builds it with the global generators seeded, so that random initial weights are the same on every actor."""
    generators = batch.global_generators
    with contextlib.ExitStack() as stack:
        stack.enter_context(watchdog.watching(False))  # a slow start is no hang
        if generators.may_reseed:
            for each in (source, *source.for_agents.values()):
                generators.search("policy", usercode.resolve(each.code))
            stack.enter_context(generators.unchanged())
            stack.enter_context(seeded(batch.group.build_seed or 0, usercode.generator_states(source.code)))
        if batch.group.traits.agents:
            return AgentsPolicy(source, *batch.spaces)
        if batch.group.traits.is_jax_env and (compilable := _as_jax_policy(source, batch)):
            return compilable
        policy = source.build(*policy_spaces(batch))
    if isinstance(policy, FunctionPolicy) and batch.group.in_order and batch.group.traits.policy_carries_state:
        policy.carry_state()
    if isinstance(policy, ServedPolicy):
        policy.first_images = list(batch.group.observe)
    return policy


def _as_jax_policy(source: PolicySource, batch: EnvBatch) -> Policy | None:
    if source.args.value or source.details or batch.group.observe:
        return None
    code = usercode.resolve(source.code)
    return random_jax_policy(batch.spaces[1]) if code is RandomPolicy else from_jitted(code, *batch.spaces)


def close_policy(policy: Any) -> None:
    if hasattr(policy, "close"):
        policy.close()
