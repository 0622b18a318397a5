"""The kinds of `EnvBatch`, and the choice among them."""

import functools
from collections.abc import Callable

from rollcast.envs.batch import EnvBatch
from rollcast.envs.engines import JaxEnvFoundError
from rollcast.envs.external.batch import ExternalEnvBatch, ExternalEnvSource
from rollcast.envs.functional.batch import JaxEnvBatch
from rollcast.envs.group_spec import GroupSpec
from rollcast.envs.single_batch import SingleEnvBatch
from rollcast.envs.vector_batch import VectorEnvBatch
from rollcast.errors import InputError, RollcastError, explain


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
        batch = kind(spec, render)
    except JaxEnvFoundError:  # a factory shows what it makes only once it is called
        return open_batch(spec.with_traits(is_jax_env=True), render)
    except RollcastError:
        raise
    except Exception as error:
        raise InputError(f"{spec.env.name} could not be built:\n{explain(error)}") from None
    if not hasattr(batch, "observation_layout"):
        raise InputError(f"{spec.env.name} is an EnvBatch, so its constructor must call self.set_spaces(spaces).")
    return batch


def _is_batch_class(maker: object) -> bool:
    """A plug-in's own kind of batch, alone or with some keywords."""
    kind = maker.func if isinstance(maker, functools.partial) else maker
    return isinstance(kind, type) and issubclass(kind, EnvBatch)
