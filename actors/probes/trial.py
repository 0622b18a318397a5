"""Plays a few steps of a policy: does it fit, and in which form do it and the environment need their values?"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from gymnasium.spaces import MultiDiscrete

from rollcast.actors.actions import PolicyRunner, passes_given_forms
from rollcast.actors.messages import ActorConfig, Budget
from rollcast.actors.players import Failure
from rollcast.actors.sampler import Sampler
from rollcast.actors.scoring import ScoringConfig
from rollcast.data.groups import FIRST_RULES
from rollcast.data.layout import leaves
from rollcast.data.records import Jobs
from rollcast.envs.batch import EnvBatch
from rollcast.policies.copying import variables_set_aside
from rollcast.policies.interface import Policy
from rollcast.policies.kinds import batched_call_advice, function_parts, users_part

TRIAL_STEPS, TRIAL_SECONDS = 10, 0.5


class Trial(NamedTuple):
    """What a few steps of one episode showed."""

    step_seconds: float
    failed: bool
    policy_failed: bool
    refusal: str  # for a policy that does not fit


def try_policy(policy: Policy, batch: EnvBatch, config: ActorConfig) -> Trial:
    """If a function works only on observations that are cast to their space, that is noted in the batch's traits."""
    trial, group = _play_trial(policy, batch, config), batch.group
    if trial.policy_failed and function_parts(policy) and passes_given_forms(group):
        batch.group = group.with_traits(policy_needs_cast=True)
        if not (with_cast := _play_trial(policy, batch, config)).policy_failed:
            return with_cast
        batch.group = group
    return trial


def try_tuples(policy: Policy, batch: EnvBatch, config: ActorConfig) -> None:
    """`grid[action]` reads otherwise with an array, so the environment gets the policy's tuples, if it takes them."""
    group = batch.group
    if group.rules == FIRST_RULES or not any(part.gives_tuples for part in function_parts(policy)):
        return
    own_spaces = (leaf for keys, leaf in leaves(batch.spaces[1]) if len(keys) == bool(group.traits.agents))
    if any(isinstance(each, MultiDiscrete) for each in own_spaces) and batch.given_observations:
        batch.group = group.with_traits(tuple_actions=True)
        if _play_trial(policy, batch, config).failed:
            batch.group = group


def _play_trial(policy: Policy, batch: EnvBatch, config: ActorConfig) -> Trial:
    """Plays a few steps, so that a misfit is bad input and not a run full of errors."""
    failures = list[Failure]()
    with variables_set_aside(users_part(policy)), batch.global_generators.watching():
        runner = PolicyRunner(policy, batch, config.settings)
        sampler = Sampler(batch, replace(config, scoring=ScoringConfig()), runner)
        sampler.on_failure = failures.append
        sampler.submit(Jobs(batch.group.number, np.zeros(1, int), np.zeros(1, int)))
        sampler.sample(Budget(TRIAL_SECONDS, batch_steps=TRIAL_STEPS), watch_generators=False)
        report, _ = sampler.flush()
    policy_failed = any(each.in_policy for each in failures)
    advice = batched_call_advice(policy) if policy_failed else ""
    refusals = (f"{fault.text}\n{advice}".rstrip() for fault in report.faults if fault.bad_input or advice)
    return Trial(
        report.seconds["environment"] / max(1, report.steps), bool(failures), policy_failed, next(refusals, "")
    )
