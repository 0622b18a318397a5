"""Draws MuJoCo frames more cheaply on a software renderer, and leaves the renderer exactly as it was.

It changes the simulator's own context for one frame. A second context would miss the textures that a task uploads.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from .meshes import upload_coarse_meshes
from .objects import inner_objects
from .private import dm_control_contexts, robosuite_model, robosuite_render_context
from .rendering import viewer_of

SOFTWARE_RENDERERS = (b"llvmpipe", b"softpipe", b"SWR", b"Software")
SHADOW_FIELDS = ("shadowFBO", "shadowTex", "shadowSize")
SAMPLED_VERTEX = 97  # every such one shows whether the meshes have changed
SHADOW_MAP_MODEL = '<mujoco><visual><quality shadowsize="1024"/><global offwidth="1" offheight="1"/></visual></mujoco>'


class Shortcuts(NamedTuple):
    """What a cheaper frame keeps. Its shadows come from a small map."""

    shadows: bool
    reflections: bool
    mesh_cells: int  # the resolution of coarser meshes, or 0 for the model's own
    multisampling: bool = False


EFFECTS = ((False, False), (True, False), (True, True))  # shadows and reflections, the cheapest first
SHORTCUTS = tuple(Shortcuts(*kept, cells) for kept in EFFECTS for cells in (32, 48, 0))


class _Renderer(NamedTuple):
    """What Gymnasium, robosuite and dm_control each have under names of their own."""

    model: Any
    context: Any  # an MjrContext
    owner: Any  # an object that lives as long as the OpenGL context
    call: Callable[[Callable[[], Any]], Any]  # calls a function while that context is current


def _renderer_of(env: object) -> _Renderer | None:
    """None until the first frame has been drawn."""
    if viewer := viewer_of(env):
        return _Renderer(viewer.model, viewer.con, viewer, _after(viewer.make_context_current))
    for each in inner_objects(env):
        if offscreen := robosuite_render_context(each):
            model = robosuite_model(offscreen)
            return _Renderer(model, offscreen.con, offscreen, _after(offscreen.gl_ctx.make_current))
        if contexts := dm_control_contexts(each):
            return _Renderer(each.physics.model.ptr, contexts.mujoco.ptr, contexts.gl, _on_its_thread(contexts.gl))
    return None


def _after(make_current: Callable[[], object]) -> Callable[[Callable[[], Any]], Any]:
    def call(function: Callable[[], Any]) -> Any:
        make_current()
        return function()

    return call


def _on_its_thread(gl_context: Any) -> Callable[[Callable[[], Any]], Any]:
    def call(function: Callable[[], Any]) -> Any:
        with gl_context.make_current() as executor:
            return executor.call(function)

    return call


def draws_in_software(env: object) -> bool:
    """Whether this is a MuJoCo environment that has drawn a frame on the CPU."""
    if not ("mujoco" in sys.modules and (renderer := _renderer_of(env))):
        return False
    from OpenGL import GL

    name = renderer.call(lambda: GL.glGetString(GL.GL_RENDERER)) or b""
    return any(each in name for each in SOFTWARE_RENDERERS)


@contextlib.contextmanager
def taking_shortcuts(env: object, shortcuts: Shortcuts) -> Iterator[None]:
    if not (renderer := _renderer_of(env)):
        yield
        return
    model, context = renderer.model, renderer.context
    cheaper = {}
    if context.offSamples and not shortcuts.multisampling:  # it has a plain buffer too, to resolve the samples into
        cheaper = {"offFBO": context.offFBO_r, "offSamples": 0}
    if shortcuts.shadows and (small := _small_shadow_map(renderer))["shadowSize"] < context.shadowSize:
        cheaper.update(small)
    if shortcuts.mesh_cells:
        cheaper["baseMesh"] = _coarse_meshes(renderer, shortcuts.mesh_cells)
    usual = {name: getattr(context, name) for name in cheaper}
    switches = ((model.light_castshadow, shortcuts.shadows), (model.mat_reflectance, shortcuts.reflections))
    switched_off = [(array, array.copy()) for array, is_kept in switches if not is_kept]
    # MuJoCo adds a light with shadows in a pass of its own, so the sum of all lights may be brighter than white.
    clamps = shortcuts.shadows or not (context.shadowFBO and model.light_castshadow.any())
    try:
        for array, _ in switched_off:
            array[:] = 0
        renderer.call(lambda: _set_up(context, cheaper, clamps))
        yield
    finally:
        for array, values in switched_off:
            array[:] = values
        renderer.call(lambda: _set_up(context, usual, clamps=True))


def _set_up(context: Any, fields: dict[str, int], clamps: bool) -> None:
    from OpenGL import GL

    GL.glClampColor(GL.GL_CLAMP_VERTEX_COLOR, clamps)
    if context.offFBO:  # robosuite frees its context for a frame that needs a larger one
        for name, value in fields.items():
            setattr(context, name, value)
        sys.modules["mujoco"].mjr_setBuffer(context.currentBuffer, context)


def _coarse_meshes(renderer: _Renderer, cells: int) -> int:
    """They are made again if the task has changed its meshes."""
    model, context = renderer.model, renderer.context
    key = cells, context.baseMesh, model.mesh_vert[::SAMPLED_VERTEX].tobytes()
    made: dict[object, int] = vars(renderer.owner).setdefault("rollcast_meshes", {})
    if key not in made:
        made[key] = renderer.call(lambda: upload_coarse_meshes(model, context, cells))
    return made[key]


def _small_shadow_map(renderer: _Renderer) -> dict[str, int]:
    """It is taken out of an empty model's context, and then lasts as long as the OpenGL context."""

    def make() -> dict[str, int]:
        mujoco = sys.modules["mujoco"]
        donor = mujoco.MjrContext(mujoco.MjModel.from_xml_string(SHADOW_MAP_MODEL), mujoco.mjtFontScale.mjFONTSCALE_50)
        fields = {name: getattr(donor, name) for name in SHADOW_FIELDS}
        donor.shadowFBO = donor.shadowTex = 0
        donor.free()
        return fields

    if not hasattr(renderer.owner, "rollcast_shadow_map"):
        renderer.owner.rollcast_shadow_map = renderer.call(make)
    found: dict[str, int] = renderer.owner.rollcast_shadow_map
    return found
