"""What this machine has for environments: a renderer that needs no screen, and the packages that supply them."""

import contextlib
import functools
import gc
import importlib.metadata
import os
import platform
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from gymnasium.envs.registration import EnvSpec

from rollcast.standalone.building import installed_version
from rollcast.standalone.rendering import has_display

# dm_control's render thread deadlocks if the garbage collector frees one context while another is being made.
NO_RENDER_THREAD = "DISABLE_RENDER_THREAD_OFFLOADING"
PACKAGES = ("rollcast", "ray", "gymnasium", "numpy", "av", "Box2D", "mujoco", "ale-py", "minigrid", "envpool", "torch")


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
        elif _has_library("EGL_mesa") and _has_library("EGL"):  # with no GPU, it draws in software
            os.environ["MUJOCO_GL"] = "egl"


def blank_frames_advice() -> str:
    if os.environ.get("SDL_VIDEODRIVER") == "dummy":
        return "Some simulators draw nothing under SDL_VIDEODRIVER=dummy: unset it, or set it to offscreen."
    return "Check what render() gives in a plain loop, or choose another source with --picture."


def common_versions() -> dict[str, str]:
    """The versions of Python, and of the packages that many environments depend on."""
    return {"python": platform.python_version()} | installed_versions(PACKAGES)


def installed_versions(names: Iterable[str]) -> dict[str, str]:
    return {name: version for name in names if (version := installed_version(name))}


def supplying_packages(name: str, maker: object, env: object) -> dict[str, str]:
    """The versions, by package, behind `package:Id`, the user's class or factory, and each layer of the environment."""
    maker = maker.entry_point if isinstance(maker, EnvSpec) else maker
    modules = {getattr(getattr(maker, "func", maker), "__module__", None), name.rpartition(":")[0]}
    seen = set()
    while env is not None and id(env) not in seen:
        seen.add(id(env))
        modules.update(kind.__module__ for kind in type(env).__mro__)
        env = _inner(env)
    tops = {module.partition(".")[0] for module in modules if isinstance(module, str)} - sys.stdlib_module_names
    return {name: version for top in sorted(tops - {"rollcast"}) for name, version in _versions(top).items()}


def _inner(env: object) -> Any:
    """What a wrapper, an adapter or a vector environment holds."""
    attributes = getattr(env, "__dict__", {})
    if isinstance(copies := attributes.get("envs"), list) and copies:
        return copies[0]
    return next((attributes[name] for name in ("env", "_env", "source") if name in attributes), None)


@functools.cache
def _versions(top: str) -> dict[str, str]:
    module = sys.modules.get(top)
    if not (hasattr(module, "__path__") or "-packages" in (getattr(module, "__file__", None) or "")):
        return {}  # a file of the user's
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):  # most are named as their module
        package = importlib.metadata.distribution(top)
        return {package.name: package.version}
    return {name: importlib.metadata.version(name) for name in importlib.metadata.packages_distributions().get(top, ())}
