"""The kinds of `EnvBatch`, and the choice among them."""

import functools
from collections.abc import Callable

from rollcast.actors.batches.external_envs import ExternalEnvBatch
from rollcast.actors.batches.interface import EnvBatch
from rollcast.actors.batches.jax_envs import JaxEnvBatch
from rollcast.actors.batches.single_envs import SingleEnvBatch
from rollcast.actors.batches.vector_env import VectorEnvBatch
from rollcast.actors.group_spec import GroupSpec
from rollcast.core.errors import InputError, RollcastError, explain
from rollcast.envs.external.source import ExternalEnvSource
from rollcast.envs.jax_detection import JaxEnvFoundError


def open_batch(spec: GroupSpec, render: bool = False) -> EnvBatch:
    traits, maker = spec.group.traits, spec.env.load()
    kind: Callable[[GroupSpec, bool], EnvBatch] = SingleEnvBatch
    if isinstance(spec.env, ExternalEnvSource):
        kind = ExternalEnvBatch
    elif traits.is_vector_env:
        kind = VectorEnvBatch
    elif traits.is_jax_env or _is_batch_class(maker):
        if spec.group.wrappers:
            raise InputError(
                f"Wrappers are for Gymnasium environments, and {spec.env.name} is not one. Drop --wrapper."
            )
        kind = JaxEnvBatch if traits.is_jax_env else maker
    try:
        return kind(spec, render)
    except JaxEnvFoundError:
        pass  # a factory shows what it makes only once it is called
    except RollcastError:
        raise
    except Exception as error:
        raise InputError(f"{spec.env.name} could not be built:\n{explain(error)}") from None
    return open_batch(spec.with_traits(is_jax_env=True), render)


def _is_batch_class(maker: object) -> bool:
    """A plug-in's own kind of batch, alone or with some keywords."""
    kind = maker.func if isinstance(maker, functools.partial) else maker
    return isinstance(kind, type) and issubclass(kind, EnvBatch)
