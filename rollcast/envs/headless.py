"""Rendering on a machine with no screen."""

import os
import sys
from pathlib import Path
from typing import Any

from rollcast.core.errors import RunError
from rollcast.private.gymnasium import aim_camera_anew, make_viewer

GL_ADVICE = (
    "MuJoCo needs an OpenGL library to render without a display. Install libOSMesa "
    "(sudo apt-get install libosmesa6), or set MUJOCO_GL=egl on a machine with a GPU."
)


def _has_library(name: str) -> bool:
    folders = ["/usr/lib64", "/usr/lib", *map(str, Path("/usr/lib").glob("*-linux-gnu")), f"{sys.prefix}/lib"]
    folders += filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(":"))
    return any(any(Path(folder).glob(f"lib{name}.so*")) for folder in folders)


def prepare_rendering() -> None:
    """Choose back ends that need no display. Simulators read these when they are imported."""
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    os.environ.setdefault("SDL_NO_SIGNAL_HANDLERS", "1")  # or pygame would swallow SIGTERM
    if sys.platform != "linux" or has_display():
        return
    os.environ.setdefault("SDL_VIDEODRIVER", "offscreen")  # with "dummy", some simulators draw nothing
    os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
    if "MUJOCO_GL" not in os.environ:
        if Path("/dev/nvidiactl").exists() and _has_library("EGL_nvidia") and _has_library("EGL"):
            os.environ["MUJOCO_GL"] = "egl"
        elif _has_library("OSMesa"):
            os.environ["MUJOCO_GL"] = "osmesa"


def blank_frames_advice() -> str:
    if os.environ.get("SDL_VIDEODRIVER") == "dummy":
        return "Some simulators draw nothing under SDL_VIDEODRIVER=dummy: unset it, or set it to offscreen."
    return "Check what render() gives in a plain loop, or choose another source with --picture."


def has_display() -> bool:
    return sys.platform != "linux" or bool(os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY"))


def uses_mujoco(env: object) -> bool:
    return hasattr(getattr(env, "unwrapped", None), "mujoco_renderer")


def lacks_gl(env: object) -> bool:
    """Whether this is a MuJoCo environment that would abort the process if asked for a frame."""
    return uses_mujoco(env) and not has_display() and "MUJOCO_GL" not in os.environ


def _viewer(env: object) -> Any:
    viewer = getattr(getattr(getattr(env, "unwrapped", None), "mujoco_renderer", None), "viewer", None)
    return viewer if hasattr(viewer, "make_context_current") else None


def claim_gl_context(env: object) -> None:
    """Make a MuJoCo environment's own context current, or it draws into a neighbour's."""
    if viewer := _viewer(env):
        viewer.make_context_current()


def release_gl_context(env: object) -> None:
    """Free its GL objects now. The garbage collector would free those of whichever context is current then."""
    if viewer := _viewer(env):
        viewer.make_context_current()
        viewer.con.free()


def reset_camera(env: Any) -> None:
    """MuJoCo's free camera is aimed at the first frame ever drawn. Aim it anew, as in a new environment."""
    if _viewer(env):
        aim_camera_anew(env.unwrapped.mujoco_renderer)


def open_viewer(env: Any) -> None:
    """MuJoCo makes its viewer at the first frame, which is too late for code that moves its camera."""
    renderer = getattr(env.unwrapped, "mujoco_renderer", None)
    if renderer and renderer.viewer is None and env.render_mode:
        make_viewer(renderer, env.render_mode)


def draw_camera(env: Any, name: str) -> Any:
    """A picture from a camera of a MuJoCo or dm_control model, by its name or number."""
    env = env.unwrapped
    renderer = getattr(env, "mujoco_renderer", None)
    if not (renderer or hasattr(env, "physics")):
        raise RunError("camera:NAME is for MuJoCo and dm_control. For others, give render()'s arguments or a function.")
    model = renderer.model if renderer else env.physics.model.ptr
    known = [model.camera(number).name for number in range(model.ncam)]
    numbers = {"free": -1} | {key: n for n, each in enumerate(known) for key in (str(n), each)}
    if name not in numbers:
        raise RunError(f"The model has no camera {name!r}. It has: {', '.join(filter(None, numbers))}.")
    if not renderer:
        return env.physics.render(**getattr(env, "render_kwargs", {}) | {"camera_id": numbers[name]})
    usual, renderer.camera_id = renderer.camera_id, numbers[name]
    try:
        return renderer.render("rgb_array")
    finally:
        renderer.camera_id = usual
