"""The kinds of `EnvBatch`, and the choice among them."""

from rollcast.actors.batches.external_envs import ExternalEnvBatch
from rollcast.actors.batches.gymnasium_base import GymnasiumBatch
from rollcast.actors.batches.interface import EnvBatch
from rollcast.actors.batches.jax_envs import JaxEnvBatch
from rollcast.actors.batches.single_envs import SingleEnvBatch
from rollcast.actors.batches.vector_env import VectorEnvBatch
from rollcast.actors.group_spec import GroupSpec
from rollcast.core.errors import InputError, RollcastError, explain
from rollcast.envs.jax_detection import JaxEnvFoundError

# The first that accepts an environment plays it. The last accepts any, so add a new kind before it.
BATCH_KINDS: list[type[EnvBatch]] = [ExternalEnvBatch, JaxEnvBatch, VectorEnvBatch, SingleEnvBatch]


def open_batch(spec: GroupSpec, render: bool = False) -> EnvBatch:
    kind = next(kind for kind in BATCH_KINDS if kind.accepts(spec))
    if spec.group.wrappers and not issubclass(kind, GymnasiumBatch):
        raise InputError(f"Wrappers are for Gymnasium environments, and {spec.env.name} is not one. Drop --wrapper.")
    try:
        return kind(spec, render)
    except JaxEnvFoundError:
        pass  # a factory shows what it makes only once it is called
    except RollcastError:
        raise
    except Exception as error:
        raise InputError(f"{spec.env.name} could not be built:\n{explain(error)}") from None
    return open_batch(spec.with_traits(is_jax_env=True), render)
