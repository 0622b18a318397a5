"""Private names of Stable-Baselines3."""

from typing import Any

# An on-policy agent has a value here only if it was trained under VecNormalize. Nothing else in its file shows that.
ORIGINAL_OBSERVATION = "_last_original_obs"
LAST_OBSERVATION = "_last_obs"  # as the network got it


def best_actions(network: Any, *inputs: Any, **keywords: Any) -> Any:
    """A policy network's deterministic output for tensors. `predict` would convert and check them at each step."""
    return network._predict(*inputs, deterministic=True, **keywords)


def take_reset_arguments(vec_env: Any) -> tuple[list[int | None], list[dict[str, Any]]]:
    """The seeds and options that a VecEnv keeps for its next reset. Its subclasses have no other way to them."""
    seeds, options = vec_env._seeds, vec_env._options
    vec_env._reset_seeds()
    vec_env._reset_options()
    return seeds, options
