"""Private names of Gymnasium, and of its MuJoCo and Atari environments."""

from typing import Any

import gymnasium as gym


def time_limit_of(env: Any) -> int | None:
    """The limit of the outermost TimeLimit. `env.spec` has it too, but only for an environment with an id."""
    while isinstance(env, gym.Wrapper) and not isinstance(env, gym.wrappers.TimeLimit):
        env = env.env
    return getattr(env, "_max_episode_steps", None) if isinstance(env, gym.Wrapper) else None


def beneath_step_checks(env: Any) -> tuple[Any, int | None]:
    """The first layer that is neither a TimeLimit nor an OrderEnforcing, and the lowest of the limits above it."""
    limits = []
    while (
        type(env) in (gym.wrappers.TimeLimit, gym.wrappers.OrderEnforcing) and not {"step", "reset"} & vars(env).keys()
    ):
        if type(env) is gym.wrappers.TimeLimit:
            limits.append(env._max_episode_steps)
        env = env.env
    return env, min(limits, default=None)


def add_info(
    envs: gym.vector.VectorEnv[Any, Any, Any], batched: dict[str, Any], info: Any, slot: int
) -> dict[str, Any]:
    """Adds one slot's info to a batched one, exactly as Gymnasium's own vector environments do."""
    return envs._add_info(batched, info, slot)


def stop_frame_skipping(game: Any) -> None:
    """For an ALE game that is built already. AtariPreprocessing refuses one that skips frames itself."""
    game._frameskip = 1
