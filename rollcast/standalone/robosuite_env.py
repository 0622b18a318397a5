"""A robosuite environment with spaces, seeds, a success signal and upright frames."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from .any_api import is_at_horizon
from .generators import is_generator, set_seed
from .objects import layers
from .private import robosuite_data, robosuite_model, robosuite_observation, robosuite_render_context, robosuite_success
from .rendering import HasCameras, camera_number, data_preserved
from .signatures import accepts, parameters
from .states import MujocoState
from .wire import space_holding

DEFAULT_SIZE = (256, 256)  # robosuite's own, for a camera


def _simulation_in(env: object) -> Any:
    """The innermost layer with robosuite's `action_spec`, or None. dm_control's is a method."""
    found = [layer for layer in layers(env) if isinstance(getattr(layer, "action_spec", None), (list, tuple))]
    return found[-1] if found else None


def is_robosuite_env(env: object) -> bool:
    return getattr(env, "observation_space", None) is None and _simulation_in(env) is not None


def with_robosuite_defaults(
    maker: object, args: Mapping[str, object], needs_own_cameras: bool, has_first_rules: bool = False
) -> dict[str, Any]:
    """robosuite's classes and its `make` render at every step unless told otherwise. So do their subclasses."""
    packages = [
        (getattr(each, "__module__", "") or "").partition(".")[0] for each in getattr(maker, "__mro__", [maker])
    ]
    if packages[0] == "robosuite":
        args = {"use_camera_obs": needs_own_cameras, **args}
        return {"has_offscreen_renderer": args["use_camera_obs"], **args}
    is_on_top = bool({"robosuite", "libero"} & set(packages)) and accepts(maker, "use_camera_obs")
    return {"use_camera_obs": False, **args} if is_on_top and not (needs_own_cameras or has_first_rules) else dict(args)


class _SceneSnapshot:
    """Keeps the scene as it was when robosuite last read its sensors. In LIBERO that is before a step's end."""

    def __init__(self, simulation: Any) -> None:
        from robosuite.utils.observables import Observable, sensor

        self._simulation, self._scene, self._positions = simulation, b"", b""
        reader = sensor(modality="rollcast")(lambda cache: self._keep_scene())
        simulation.add_observable(Observable("rollcast", reader, sampling_rate=simulation.control_freq, active=False))

    def _state(self) -> MujocoState:
        """A reset may replace the model."""
        return MujocoState(robosuite_model(self._simulation.sim), robosuite_data(self._simulation))

    def _keep_scene(self) -> int:
        self._scene = self._state().save()
        return 0

    def note_observation(self) -> None:
        self._positions = self._simulation.sim.data.qpos.tobytes()

    @contextlib.contextmanager
    def as_observed(self) -> Iterator[None]:
        """A scene that other code has moved since the observation stays as it is."""
        state = self._state()
        now = state.save()
        if self._positions == self._simulation.sim.data.qpos.tobytes():
            state.load(self._scene)
        try:
            yield
        finally:
            state.load(now)


def _with_info(result: object) -> tuple[Any, dict[str, Any]]:
    """Gives a reset's observation and info, whether or not it returned an info."""
    return result if isinstance(result, tuple) else (result, {})


class RobosuiteEnv(HasCameras):
    """Observations stay as robosuite gives them. Other attributes are read from the environment itself."""

    render_mode = "rgb_array"

    def __init__(self, env: Any, has_first_rules: bool = False) -> None:
        """Under the first rules, a wrapper's `reset` was given no seed."""
        self.env, self._simulation = env, _simulation_in(env)
        self._takes_seed = "seed" in parameters(env.reset) and not has_first_rules
        low, high = (np.asarray(bound, np.float64) for bound in self._simulation.action_spec)
        self.action_space = SimpleNamespace(low=low, high=high, dtype=low.dtype)
        self._snapshot = _SceneSnapshot(self._simulation) if hasattr(self._simulation, "add_observable") else None
        self.observation_space = space_holding(_with_info(robosuite_observation(env))[0])
        self.metadata = {"render_modes": ["rgb_array"], "render_fps": getattr(self._simulation, "control_freq", None)}

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "env":
            raise AttributeError(name)
        return getattr(self.env, name)

    def _claim_context(self) -> Any:
        """robosuite draws into whichever OpenGL context is current, which may be another copy's."""
        if context := robosuite_render_context(self._simulation):
            context.gl_ctx.make_current()
        return context

    def reset(self, *, seed: int | None = None, **keywords: object) -> tuple[Any, dict[str, Any]]:
        """`keywords` may hold options, for a wrapper that takes them."""
        if seed is not None and is_generator(generator := getattr(self._simulation, "rng", None)):
            set_seed(generator, seed)  # in place, since its samplers hold it too. Before 1.5 it used np.random
        old_context = self._claim_context()
        result = self.env.reset(**keywords, **({"seed": seed} if self._takes_seed else {}))
        if old_context and old_context is not robosuite_render_context(self._simulation):
            old_context.gl_ctx.make_current()
            old_context.con.free()  # the garbage collector would free the objects of whichever context is current
        if self._snapshot:
            self._snapshot.note_observation()
        return _with_info(result)

    def step(self, action: object) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        self._claim_context()
        observation, reward, done, info = self.env.step(action)
        if self._snapshot:
            self._snapshot.note_observation()
        simulation = self._simulation
        success = robosuite_success(self._simulation)
        truncated = bool(done) and getattr(simulation, "timestep", 0) >= getattr(simulation, "horizon", np.inf)
        truncated = truncated or is_at_horizon(simulation)
        info = info if success is None else {"success": success, **info}
        return observation, reward, bool(done) and not truncated, truncated, info

    def render(self, camera_name: str | None = None, width: int | None = None, height: int | None = None) -> Any:
        if not hasattr(self._simulation, "sim"):
            return self.env.render()
        usual = np.ravel(getattr(self._simulation, "render_camera", None) or "frontview")[0]
        return self.draw_camera(camera_name or str(usual), (width or DEFAULT_SIZE[0], height or DEFAULT_SIZE[1]))

    def draw_camera(self, name: str, size: Sequence[int] | None) -> Any:
        sim, (width, height) = self._simulation.sim, (size or DEFAULT_SIZE)
        if known := list(getattr(getattr(sim, "model", None), "camera_names", ())):
            name = known[max(0, camera_number(name, known))]
        if not self._claim_context() and hasattr(sim, "add_render_context"):
            self._add_context()
        with self._snapshot.as_observed() if self._snapshot else contextlib.nullcontext():
            return sim.render(width=width, height=height, camera_name=name)[::-1]

    def _add_context(self) -> None:
        """As robosuite does at each reset when it was built with an offscreen renderer."""
        from robosuite.utils.binding_utils import MjRenderContextOffscreen

        simulation = self._simulation
        with data_preserved([robosuite_data(simulation)]):  # a new context runs the solver
            context = MjRenderContextOffscreen(simulation.sim, device_id=simulation.render_gpu_device_id)
        context.vopt.geomgroup[:2] = simulation.render_collision_mesh, simulation.render_visual_mesh

    def close(self) -> None:
        if context := self._claim_context():
            context.con.free()
        if hasattr(self.env, "close"):
            self.env.close()
