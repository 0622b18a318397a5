"""Takes a simulator's state as bytes and gives it back, so that an episode which does not replay can be drawn later."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import numpy as np

from . import wire
from .errors import InputError
from .objects import inner_objects, is_users_code
from .private import robosuite_data, robosuite_model

# All that a frame shows. The poses are kept beside `qpos`, since after a step they lag behind it.
DATA_ARRAYS = (
    *("qpos", "qvel", "act", "ctrl", "mocap_pos", "mocap_quat", "xpos", "xquat", "subtree_com"),
    *("geom_xpos", "geom_xmat", "site_xpos", "site_xmat", "cam_xpos", "cam_xmat", "light_xpos", "light_xdir"),
    *("ten_wrapadr", "ten_wrapnum", "wrap_obj", "wrap_xpos", "flexvert_xpos"),
)
# What tasks change in the model, such as a goal's place or its colour.
MODEL_ARRAYS = (
    *("body_pos", "body_quat", "geom_pos", "geom_quat", "geom_size", "geom_rgba", "geom_matid", "geom_group"),
    *("site_pos", "site_size", "site_rgba", "site_matid", "site_group", "tendon_rgba", "tendon_width", "cam_fovy"),
    *("mat_rgba", "mat_emission", "mat_texid", "light_diffuse", "light_ambient", "light_specular", "light_active"),
)


class StateAccess(Protocol):
    """It holds for one episode, whose states must be loaded in the order in which they were saved."""

    def save(self) -> bytes: ...
    def load(self, state: bytes) -> None: ...


class MujocoState:
    """The model's arrays are part of a state only where they have changed."""

    def __init__(self, model: Any, data: Any) -> None:
        self._of_data = _memory_of(data, DATA_ARRAYS)
        self._of_model = _memory_of(model, MODEL_ARRAYS)
        self._saved_model = b""

    def save(self) -> bytes:
        if (of_model := b"".join(self._of_model)) == self._saved_model:
            return b"".join(self._of_data)
        self._saved_model = of_model
        return b"".join([*self._of_data, of_model])

    def load(self, state: bytes) -> None:
        has_model = len(state) > sum(map(len, self._of_data))
        places = self._of_data + self._of_model if has_model else self._of_data
        start = 0
        if len(state) != sum(map(len, places)):
            raise InputError("The episode had another MuJoCo model than a new environment has.")
        for place in places:
            place[:] = state[start : start + len(place)]
            start += len(place)


def _memory_of(owner: object, names: tuple[str, ...]) -> list[memoryview]:
    arrays = (getattr(owner, name, None) for name in names)  # each version of MuJoCo lacks some
    return [array.data.cast("B") for array in arrays if array is not None and array.size]


class OwnState:
    """By the environment's `get_state` and `set_state`."""

    def __init__(self, env: Any) -> None:
        self._env = env

    def save(self) -> bytes:
        return wire.to_bytes(self._env.get_state())

    def load(self, state: bytes) -> None:
        self._env.set_state(merged(self._env.get_state(), wire.from_bytes(state), lambda own, saved: saved))


def merged(own: Any, saved: Any, merge: Callable[[Any, Any], Any]) -> Any:
    """A saved state in the types of the environment's own, such as tensors. `merge` gives each leaf, from both."""
    if isinstance(own, Mapping) and isinstance(saved, Mapping):
        return {key: merged(own.get(key), part, merge) for key, part in saved.items()}
    if isinstance(own, (list, tuple)) and isinstance(saved, (list, tuple)) and len(own) == len(saved):
        parts = [merged(*pair, merge) for pair in zip(own, saved)]
        return type(own)(*parts) if hasattr(own, "_fields") else type(own)(parts)
    if hasattr(own, "new_tensor") and isinstance(saved, (np.ndarray, np.generic)):
        return own.new_tensor(merge(own.detach().cpu().numpy(), np.asarray(saved)))
    return merge(own, saved)


def with_own_state(env: object) -> Any:
    """The outermost layer that has both methods, or None."""
    having = (
        each for each in inner_objects(env) if hasattr(type(each), "get_state") and hasattr(type(each), "set_state")
    )
    return next(having, None)


def state_access(env: object) -> StateAccess | None:
    if (found := with_own_state(env)) is not None:
        return OwnState(found)
    mujoco = sys.modules.get("mujoco")
    if mujoco:
        for each in reversed(inner_objects(env)):
            model, data = _simulation_of(each)
            if isinstance(model, mujoco.MjModel) and isinstance(data, mujoco.MjData):
                return MujocoState(model, data)
    return None


def shows_only_its_state(env: object) -> bool:
    """Whether MuJoCo's arrays are surely all that a frame shows. Any other `render` may read something else."""
    renders = (getattr(type(each), "render", None) for each in inner_objects(env))
    return with_own_state(env) is None and not any(render and is_users_code(render) for render in renders)


def _simulation_of(env: Any) -> tuple[Any, Any]:
    """The model and the data of robosuite, of dm_control, or of Gymnasium."""
    if hasattr(getattr(env, "sim", None), "add_render_context"):
        return robosuite_model(env.sim), robosuite_data(env)
    if hasattr(type(getattr(env, "physics", None)), "contexts"):
        return env.physics.model.ptr, env.physics.data.ptr
    return getattr(env, "model", None), getattr(env, "data", None)
