"""A policy that is a pure JAX function, so that it can be compiled together with a JAX environment."""

import functools
import hashlib
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rollcast.data.groups import JAX_POLICY_KEYS
from rollcast.data.layout import ActionLayout, Layout, leaves, nest
from rollcast.errors import InputError
from rollcast.policies.function import problem_calling
from rollcast.policies.interface import Context, Decision
from rollcast.standalone.generators import is_typed_jax_key


class JaxPolicy:
    """`function(weights, observation, key)` gives the action for one observation, or a `rollcast.Decision`.

    It must be a pure JAX function. `key` is a random key for this step of this episode, and `weights` are any tree of
    arrays. New weights of the same shapes need no new compilation.
    """

    def __init__(self, function: Callable[[Any, Any, Any], Any], weights: object = None) -> None:
        if problem := problem_calling(function, None, None, None):
            raise InputError(f"JaxPolicy needs a function(weights, observation, key): {problem}.")
        self.function, self.weights = function, weights
        self._steps = np.zeros(0, np.int32)  # that each row's episode has taken

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.function, self.weights)

    def set_weights(self, weights: object) -> None:
        import jax

        self.weights = jax.tree.map(
            lambda leaf: leaf if is_typed_jax_key(leaf) else jax.numpy.asarray(np.asarray(leaf)), weights
        )

    def act(self, observations: object, context: Context) -> Any:
        if len(self._steps) != len(context.first):
            self._steps = np.zeros(len(context.first), np.int32)
        steps = np.where(context.first, 0, self._steps)
        seeds = np.array(context.rngs.seeds).astype(np.uint32)
        actions, extras = self.choose(self.weights, observations, seeds, steps, context.active.copy())
        self._steps = steps + context.active
        return Decision(actions, extras) if extras else actions

    @functools.cached_property
    def choose(self) -> Callable[..., Any]:
        """Gives a batch's actions and extras from the weights, and each row's observation, seed, step and mask."""
        import jax

        def choose_one(weights: Any, observation: Any, seed: Any, step: Any) -> tuple[Any, dict[str, Any]]:
            key = jax.random.fold_in(jax.random.PRNGKey(seed), JAX_POLICY_KEYS + step)
            result = self.function(weights, observation, key)
            return (result.actions, dict(result.extras)) if isinstance(result, Decision) else (result, {})

        def choose(weights: object, observations: object, seeds: object, steps: object, active: Any) -> Any:
            call = functools.partial(jax.vmap(choose_one, (None, 0, 0, 0)), weights, observations, seeds, steps)
            blank = jax.tree.map(lambda shape: jax.numpy.zeros(shape.shape, shape.dtype), jax.eval_shape(call))
            return jax.lax.cond(active.any(), call, lambda: blank)  # so that it is not fused with the environment

        return jax.jit(choose)


def weights_digest(weights: object) -> str:
    import jax

    arrays = (jax.random.key_data(leaf) if is_typed_jax_key(leaf) else leaf for leaf in jax.tree.leaves(weights))
    return hashlib.sha256(b"".join(np.asarray(array).tobytes() for array in arrays)).hexdigest()


def random_jax_policy(space: Space[Any]) -> JaxPolicy:
    """Uniform, or normal where a Box has no bounds."""
    import jax

    def sample(leaf: Any, key: Any) -> Any:
        if isinstance(leaf, spaces.Discrete):
            return jax.random.randint(key, (), int(leaf.start), int(leaf.start + leaf.n))
        if leaf.dtype.kind != "f":
            return jax.random.randint(key, leaf.shape, leaf.low, leaf.high + 1)
        if leaf.is_bounded():
            return jax.random.uniform(key, leaf.shape, minval=leaf.low, maxval=leaf.high)
        return jax.numpy.clip(jax.random.normal(key, leaf.shape), leaf.low, leaf.high)

    def function(weights: Any, observation: Any, key: Any) -> Any:
        parts = [leaf for _, leaf in leaves(space)]
        return nest(space, map(sample, parts, jax.random.split(key, len(parts)) if len(parts) > 1 else [key]))

    return JaxPolicy(function)


def from_jitted(function: object, observation_space: Space[Any], action_space: Space[Any]) -> JaxPolicy | None:
    """For a function under `jax.jit`, which declares it pure, if it takes one observation and gives one action."""
    jax = sys.modules["jax"]
    if not isinstance(function, jax.stages.Wrapped) or problem_calling(function, None):
        return None
    observed = Layout(observation_space)
    try:
        shape = jax.eval_shape(function, observed.row(observed.tree(observed.blank(1)), 0)).shape
    except Exception:  # the ordinary way of calling it will tell what is wrong, if anything
        return None
    is_action = shape == ActionLayout(action_space).shape
    return JaxPolicy(lambda weights, observation, key: function(observation)) if is_action else None
