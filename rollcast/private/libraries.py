"""Private names of Gymnasium, PyAV, NumPy, PyTorch, Stable-Baselines3, RLlib, MuJoCo Playground and Python."""

import contextlib
import gc
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium as gym
import numpy as np

# Under NumPy 2's names. They are taken from its pickles, since NumPy 1 has them in another module.
ARRAY_BUILDERS: dict[tuple[str, str], Any] = {
    ("numpy._core.multiarray", "_reconstruct"): np.zeros(1).__reduce__()[0],
    ("numpy._core.multiarray", "scalar"): np.float32(0).__reduce__()[0],
    ("numpy._core.numeric", "_frombuffer"): np.zeros(1).__reduce_ex__(5)[0],
}
# An on-policy agent has a value here only if it was trained under VecNormalize. Nothing else in its file shows that.
ORIGINAL_OBSERVATION = "_last_original_obs"
LAST_OBSERVATION = "_last_obs"  # as the network got it


def _per_thread_state() -> Any:
    """PyAV keeps a scaler for each thread, and a forked child hangs when it frees another thread's."""
    return getattr(sys.modules.get("av.video.frame"), "_thread_local", None)


def free_this_threads_scaler() -> None:
    with contextlib.suppress(AttributeError):  # it has none
        del _per_thread_state().reformatter


@contextlib.contextmanager
def keeping_scalers() -> Iterator[None]:
    """A fork inside does not free the scalers that the user's own threads have made."""
    held = [_per_thread_state()]
    for _ in range(2):  # the table of threads, then each thread's own dict
        held += gc.get_referents(*held)
    yield


def configured(env: object, name: str) -> int | None:
    """A number that its environments leave to their trainers, such as the length of an episode."""
    value = getattr(getattr(env, "_config", None), name, None)
    return value if isinstance(value, int) else None


def call_before_threads_end(function: Callable[[], None]) -> None:
    """Like `atexit.register`, but early enough for the function to start threads."""
    threading._register_atexit(function)  # type: ignore[attr-defined]


def best_actions(network: Any, *inputs: Any, **keywords: Any) -> Any:
    """A policy network's deterministic output for tensors. `predict` would convert and check them at each step."""
    return network._predict(*inputs, deterministic=True, **keywords)


def take_reset_arguments(vec_env: Any) -> tuple[list[int | None], list[dict[str, Any]]]:
    """The seeds and options that a VecEnv keeps for its next reset. Its subclasses have no other way to them."""
    seeds, options = vec_env._seeds, vec_env._options
    vec_env._reset_seeds()
    vec_env._reset_options()
    return seeds, options


def write_count(tensor: Any) -> int | None:
    """How often a tensor has been written to. The public way to notice a write is to compare all its values."""
    return None if tensor.is_inference() else int(tensor._version)


def lacks_forward(module: object) -> bool:
    """Whether this is a module that cannot be called. Every module has a `forward`, so only its name tells."""
    return getattr(getattr(module, "forward", None), "__name__", "") == "_forward_unimplemented"


def copy_on_write(tensor: Any) -> Any:
    """A copy that takes no memory of its own until one of the two is written to."""
    try:
        return tensor._lazy_clone()
    except RuntimeError:  # its memory is not PyTorch's own, as after `from_numpy`
        return tensor.clone()


def time_limit_of(env: object) -> int | None:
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


def prepare_connector(connector: object, device: str) -> None:
    """Freezes the statistics of one of RLlib's, and moves it. It takes both settings only when it is built."""
    own = vars(connector)
    own |= {name: value for name, value in (("_update_stats", False), ("_device", device)) if name in own}
