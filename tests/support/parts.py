"""The actor's parts, built with no run around them."""

from dataclasses import replace

import numpy as np
from toys import Counter, by_step

from rollcast.actors.actions import build_policy
from rollcast.actors.messages import ActorConfig
from rollcast.actors.sampler import Sampler
from rollcast.data.groups import EnvTraits, Group
from rollcast.data.records import Jobs
from rollcast.envs.group_spec import GroupSpec
from rollcast.envs.kinds import open_batch
from rollcast.envs.source import EnvSource
from rollcast.options.settings import Settings
from rollcast.policies.finding import find_policy


def spec_of(env=Counter, width=3, is_vector_env=False, **group):
    return GroupSpec(Group(traits=EnvTraits(width=width, is_vector_env=is_vector_env), **group), EnvSource.find(env))


def sampler_of(
    env=Counter, policy=by_step, width=3, output="nothing", render=False, env_args=None, may_reseed=True, **options
):
    settings = Settings.from_keywords(options)
    batch = open_batch(replace(spec_of(env, width, env_args=env_args or {}), may_reseed=may_reseed), render)
    policy = build_policy(find_policy(policy, settings), batch)
    return Sampler(batch, ActorConfig.from_settings(settings), policy, output)


def jobs(indices, shift=0, stride=0):
    return Jobs(0, np.array(indices) + shift, np.array(indices), stride)


def seed_of(index):
    return int(Group().seeds(0, np.array([index]))[0])
