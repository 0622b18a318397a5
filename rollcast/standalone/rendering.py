"""Gets frames from an environment and from its cameras, and looks after MuJoCo's OpenGL contexts."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from .errors import InputError
from .objects import layers
from .private import aim_camera_anew, ale_frame_skip, make_viewer
from .signatures import render_keywords

ATARI_FRAME_RATE = 60
WAS_RESET = "rollcast_was_reset"  # in the last `info`, if the environment began its next episode within that step
GL_ADVICE = (
    "MuJoCo needs an OpenGL library to render without a display. Install libOSMesa "
    "(sudo apt-get install libosmesa6) or Mesa's EGL (libegl1 and libgl1-mesa-dri), and leave MUJOCO_GL unset."
)


def physics_preserved(env: Any) -> contextlib.AbstractContextManager[None]:
    """Gives a MuJoCo simulation its arrays back. Some tasks move markers and run the solver before each frame."""
    mujoco = sys.modules.get("mujoco")
    values = vars(env.unwrapped).values()
    return data_preserved([value for value in values if mujoco and isinstance(value, mujoco.MjData)])


@contextlib.contextmanager
def data_preserved(all_data: list[Any]) -> Iterator[None]:
    """The arrays of each MjData get their values back on leaving."""
    saved = [(data, name, getattr(data, name)) for data in all_data for name in _properties(data.__class__)]
    saved = [(data, name, value.copy()) for data, name, value in saved if isinstance(value, np.ndarray) and value.size]
    try:
        yield
    finally:
        for data, name, before in saved:
            if (now := getattr(data, name)).shape == before.shape:  # the others are worked out anew at each step
                now[...] = before


@functools.lru_cache(maxsize=None)
def _properties(kind: object) -> list[str]:
    # Constraints and contacts share one block of memory, whose layout changes with their number.
    shared = ("efc_", "island", "contact", "map_", "iefc_", "_")
    return [name for name, member in vars(kind).items() if isinstance(member, property) and not name.startswith(shared)]


class HasCameras:
    """The base of Rollcast's adapters that draw a simulator's cameras themselves."""

    def draw_camera(self, name: str, size: Sequence[int] | None) -> Any:
        raise NotImplementedError


def has_display() -> bool:
    return sys.platform != "linux" or bool(os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY"))


def _viewer_owner(env: object) -> Any:
    """Gymnasium's MuJoCo renderer, or Safety-Gymnasium's task."""
    env = getattr(env, "unwrapped", None)
    return getattr(env, "mujoco_renderer", None) or getattr(env, "__dict__", {}).get("task")


def uses_mujoco(env: object) -> bool:
    return "mujoco" in sys.modules and hasattr(_viewer_owner(env), "viewer")


def lacks_gl(env: object) -> bool:
    """Whether this is a MuJoCo environment that would abort the process if asked for a frame."""
    return uses_mujoco(env) and not has_display() and "MUJOCO_GL" not in os.environ


def viewer_of(env: object) -> Any:
    viewer = getattr(_viewer_owner(env), "viewer", None)
    return viewer if hasattr(viewer, "make_context_current") else None


def claim_gl_context(env: object) -> None:
    """Make a MuJoCo environment's own context current, or it draws into a neighbour's."""
    if viewer := viewer_of(env):
        viewer.make_context_current()


def release_gl_context(env: object) -> None:
    """Free its GL objects now. The garbage collector would free those of whichever context is current then."""
    if viewer := viewer_of(env):
        viewer.make_context_current()
        viewer.con.free()


def reset_camera(env: Any) -> None:
    """MuJoCo's free camera is aimed at the first frame ever drawn. Aim it anew, as in a new environment."""
    if viewer_of(env) and hasattr(env.unwrapped, "mujoco_renderer"):
        aim_camera_anew(env.unwrapped.mujoco_renderer)


def open_viewer(env: Any) -> None:
    """MuJoCo makes its viewer at the first frame, which is too late for code that moves its camera."""
    renderer = getattr(getattr(env, "unwrapped", None), "mujoco_renderer", None)
    if renderer and renderer.viewer is None and env.render_mode:
        make_viewer(renderer, env.render_mode)


class CallCounter:
    """Stands in for a method of one object, and counts its calls."""

    def __init__(self, owner: object, name: str) -> None:
        self._owner, self._name, self.calls = owner, name, 0
        if name not in vars(owner) and hasattr(type(owner), name):
            vars(owner)[name] = self

    def __call__(self, *args: object, **keywords: object) -> Any:
        self.calls += 1
        return getattr(type(self._owner), self._name)(self._owner, *args, **keywords)

    def remove(self) -> None:
        if vars(self._owner).get(self._name) is self:
            del vars(self._owner)[self._name]


def frame_rate(env: Any, frame_skip: int = 1) -> float | None:
    """The steps in a second of simulated time, if that is known. Wrappers take `frame_skip` steps in each of theirs."""
    rate, own_rate = (getattr(each, "metadata", None) or {} for each in (env, env.unwrapped))
    if rate.get("render_fps") != own_rate.get("render_fps"):  # a wrapper has worked it out
        return float(rate.get("render_fps") or 0) or None
    simulators_rate = _simulators_frame_rate(env)
    return simulators_rate and simulators_rate / frame_skip


def _simulators_frame_rate(env: Any) -> float | None:
    if skip := ale_frame_skip(env.unwrapped):  # ALE states one rate, whatever it skips
        return ATARI_FRAME_RATE / skip
    if callable(getattr(env.unwrapped, "control_timestep", None)):  # Shimmy gives dm_control's milliseconds as its rate
        return float(1 / env.unwrapped.control_timestep())
    return float(env.metadata.get("render_fps") or 0) or None


def render_frame(env: Any, args: Mapping[str, Any]) -> Any:
    """What `render` gives, with the user's arguments."""
    if args and hasattr(env.unwrapped, "render_kwargs"):  # Shimmy's dm_control
        return env.unwrapped.physics.render(**{**env.unwrapped.render_kwargs, **args})
    args = {**render_keywords(env), **args}
    return env.unwrapped.render(**args) if args else env.render()  # wrappers pass no arguments on


def camera_number(name: str, known: Sequence[str]) -> int:
    numbers = {"free": -1, **{key: number for number, each in enumerate(known) for key in (str(number), each)}}
    if name not in numbers:
        raise InputError(f"The model has no camera {name!r}. It has: {', '.join(filter(None, numbers))}.")
    return numbers[name]


def draw_camera(env: Any, name: str, size: Sequence[int] | None = None) -> Any:
    """An image from a camera, by its name or number. It has the `size` only if the simulator can draw at any."""
    for layer in layers(env):
        if isinstance(layer, HasCameras):
            return layer.draw_camera(name, size)
    env = getattr(env, "unwrapped", None)
    renderer = getattr(env, "mujoco_renderer", None)
    if not (renderer or hasattr(env, "physics")):
        raise InputError(
            "camera:NAME is for MuJoCo, dm_control and robosuite. For others, give render()'s arguments or a function."
        )
    model = renderer.model if renderer else env.physics.model.ptr
    number = camera_number(name, [model.camera(each).name for each in range(model.ncam)])
    if not renderer:
        return env.physics.render(**{**getattr(env, "render_kwargs", {}), "camera_id": number})
    if not hasattr(renderer, "camera_id"):  # before Gymnasium 1.0
        return renderer.render("rgb_array", camera_id=number)
    usual, renderer.camera_id = renderer.camera_id, number
    try:
        return renderer.render("rgb_array")
    finally:
        renderer.camera_id = usual
