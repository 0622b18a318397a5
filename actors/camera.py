"""Takes pictures of environments without changing their episodes."""

from typing import Any

from rollcast.actors.slots import Slots
from rollcast.actors.watchdog import watchdog
from rollcast.core.errors import RunError, brief
from rollcast.core.records import Array
from rollcast.envs.headless import GL_ADVICE, claim_gl_context, lacks_gl
from rollcast.media.frames import to_rgb
from rollcast.media.video import VideoWriter


def shoot(slots: Slots, row: int) -> Array:
    env = slots.env(row)
    watchdog.beats += 1
    if lacks_gl(env.unwrapped):
        raise RunError(GL_ADVICE)
    generator = getattr(env.unwrapped, "_np_random", None)
    state: Any = getattr(getattr(generator, "bit_generator", None), "state", None)
    try:
        claim_gl_context(env)
        return to_rgb(slots.draw(row))
    except NotImplementedError:
        raise RunError("The environment has no render(). Give it one that returns an RGB array.") from None
    except RunError:
        raise
    except Exception as error:
        advice = f" {GL_ADVICE}" if hasattr(env.unwrapped, "mujoco_renderer") else ""
        raise RunError(f"render() failed with {brief(error)}.{advice}") from error
    finally:
        if generator and state:  # whatever render() drew must not alter the episode
            generator.bit_generator.state = state


def start_video(slots: Slots, row: int) -> VideoWriter:
    return VideoWriter(slots.env(row).metadata.get("render_fps"))
