"""Rendering on a machine with no screen."""

import gc
import os
import sys
from pathlib import Path

from rollcast.standalone.rendering import has_display

# dm_control's render thread deadlocks if the garbage collector frees one context while another is being made.
NO_RENDER_THREAD = "DISABLE_RENDER_THREAD_OFFLOADING"


def free_collected_contexts() -> None:
    """Called before a build, for the case that dm_control was imported too early to do without that thread."""
    if "dm_control._render" in sys.modules and not os.environ.get(NO_RENDER_THREAD):
        gc.collect()


def _has_library(name: str) -> bool:
    folders = ["/usr/lib64", "/usr/lib", *map(str, Path("/usr/lib").glob("*-linux-gnu")), f"{sys.prefix}/lib"]
    folders += filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(":"))
    return any(any(Path(folder).glob(f"lib{name}.so*")) for folder in folders)


def prepare_rendering() -> None:
    """Choose back ends that need no display. Simulators read these when they are imported."""
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    os.environ.setdefault("SDL_NO_SIGNAL_HANDLERS", "1")  # or pygame would swallow SIGTERM
    if "dm_control._render" not in sys.modules:
        os.environ.setdefault(NO_RENDER_THREAD, "1")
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
