"""The kinds of `EnvBatch`, and the choice among them."""

from rollcast.actors.batches.interface import EnvBatch
from rollcast.actors.batches.single_envs import SingleEnvBatch
from rollcast.actors.batches.vector_env import VectorEnvBatch
from rollcast.actors.group_spec import GroupSpec

# The first that accepts an environment plays it. The last accepts any, so add a new kind before it.
BATCH_KINDS: list[type[EnvBatch]] = [VectorEnvBatch, SingleEnvBatch]


def open_batch(spec: GroupSpec, render: bool = False) -> EnvBatch:
    return next(kind for kind in BATCH_KINDS if kind.accepts(spec))(spec, render)
