"""`rollcast serve`: a policy behind a socket, until interrupted."""

import asyncio
import contextlib
import logging
import os

from rollcast.data.groups import Group
from rollcast.data.layout import Spaces
from rollcast.envs.external.batch import find_env
from rollcast.envs.group_spec import GroupSpec
from rollcast.envs.kinds import open_batch
from rollcast.envs.wrappers import read_wrappers
from rollcast.options.settings import Settings
from rollcast.policies.finding import find_policy
from rollcast.policies.remote import protocol
from rollcast.policies.remote.protocol import KEY_VARIABLE
from rollcast.policies.remote.server import PolicyServer
from rollcast.policies.source import PolicySource

log = logging.getLogger("rollcast")


def _spaces(source: PolicySource, env: object, settings: Settings) -> Spaces | None:
    """None leaves them to Rollcast's clients, which describe their own."""
    if env is None:
        agent = source.args.value.get("agent")
        return (
            (agent.observation_space, agent.action_space)
            if agent and len(agent.observation_space.shape or ()) == 1
            else None
        )
    wrappers = (*read_wrappers(settings.env), *source.wrappers)
    group = Group(env_args={**source.env_args, **settings.env.env_args}, wrappers=wrappers)
    with contextlib.closing(open_batch(GroupSpec(group, find_env(env, settings.env)))) as batch:
        return batch.spaces


async def serve(
    policy: str, env: object, settings: Settings, host: str, port: int, batch: int, most_bytes: int
) -> None:
    source = find_policy(policy, settings)
    greeting = protocol.of_policy(source, settings.policy.policy_args)
    server = PolicyServer(source, _spaces(source, env, settings), batch, os.environ.get(KEY_VARIABLE), greeting)
    async with server.listening(host, port, most_bytes) as bound:
        log.info(f"Serving {source.name} at ws://{f'[{host}]' if ':' in host else host}:{bound}")
        await asyncio.Event().wait()
