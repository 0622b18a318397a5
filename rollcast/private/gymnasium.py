"""Private names of Gymnasium, and of its MuJoCo and Atari environments."""

from typing import Any

import gymnasium as gym


def time_limit_of(env: Any) -> int | None:
    """The limit of the outermost TimeLimit. `env.spec` has it too, but only for an environment with an id."""
    while isinstance(env, gym.Wrapper) and not isinstance(env, gym.wrappers.TimeLimit):
        env = env.env
    return getattr(env, "_max_episode_steps", None) if isinstance(env, gym.Wrapper) else None


def existing_np_random(owner: Any) -> Any:
    """An environment's or a space's generator, or None if it has made none. Reading `np_random` would make one."""
    return getattr(owner, "_np_random", None)


def has_np_random(space: gym.Space[Any]) -> bool:
    """False for a space whose constructor did not call Gymnasium's. Its `np_random` would raise."""
    return hasattr(space, "_np_random")


def add_info(
    envs: gym.vector.VectorEnv[Any, Any, Any], batched: dict[str, Any], info: Any, slot: int
) -> dict[str, Any]:
    """Adds one slot's info to a batched one, exactly as Gymnasium's own vector environments do."""
    return envs._add_info(batched, info, slot)


def aim_camera_anew(renderer: Any) -> None:
    """MuJoCo's free camera is aimed when the viewer is made, and there is no public way to do that again."""
    if hasattr(renderer.viewer, "_init_camera"):
        renderer.viewer._init_camera()
        renderer._set_cam_config()


def make_viewer(renderer: Any, render_mode: str) -> None:
    """The only public way to make MuJoCo's viewer is to render a frame."""
    renderer._get_viewer(render_mode)


def stop_frame_skipping(game: Any) -> None:
    """For an ALE game that is built already. AtariPreprocessing refuses one that skips frames itself."""
    game._frameskip = 1
