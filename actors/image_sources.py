"""Where an image comes from, for a video (--picture) or for the policy (--observe), and how it is read."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from rollcast import usercode
from rollcast.actors.batches.interface import EnvBatch
from rollcast.actors.watchdog import watchdog
from rollcast.core.errors import InputError, RunError, brief
from rollcast.core.image_edits import ImageEdits, read_edits, split_edits
from rollcast.core.literals import literal
from rollcast.core.paths import lookup
from rollcast.core.records import Array
from rollcast.envs.external.process import ExternalError
from rollcast.media.frames import CHANNELS, resized, to_rgb
from rollcast.standalone.errors import UsageError
from rollcast.standalone.rendering import GL_ADVICE, draw_camera, lacks_gl, uses_mujoco
from rollcast.usercode import Portable


def env_function(choice: Any, flag: str, may_import: bool) -> str | Portable:
    """A function of the environment. Without `may_import`, only the interpreter of --python may load a named one."""
    if not may_import and isinstance(choice, str) and usercode.is_reference(choice):
        return usercode.absolute(choice)
    return usercode.function(choice, flag, "the environment")


def portable_source(choice: Any) -> Any:
    """The source in a form that holds in any folder, and that can be sent to actors."""
    source, edits = split_edits(choice)
    if isinstance(source, str) and usercode.is_reference(source):
        return usercode.absolute(source) + edits
    return Portable(choice) if callable(choice) else choice


@dataclass(frozen=True)
class ImageSource:
    """One source, as `parse` reads it from the user's option."""

    kind: Literal["render", "obs", "camera", "function"]
    value: Any  # arguments, a path, a name or code
    edits: ImageEdits
    flag: str  # for messages

    @classmethod
    def parse(cls, choice: Any, flag: str, may_import: bool, render_args: Mapping[str, Any] = {}) -> "ImageSource":
        source, text = split_edits(choice.value if isinstance(choice, Portable) else choice)
        edits = read_edits(text)
        if isinstance(source, str) and source.startswith("{"):
            source = literal(source)
        if isinstance(source, Mapping) or source == "render":
            return cls("render", Portable({**render_args, **({} if source == "render" else source)}), edits, flag)
        if isinstance(source, str) and source.startswith(("obs:", "camera:")):
            kind: Any = source.partition(":")[0]
            return cls(kind, source.partition(":")[2], edits, flag)
        if not (callable(source) or (isinstance(source, str) and usercode.is_reference(source))):
            raise InputError(
                f"{flag} takes render, obs:PATH, camera:NAME, a dict of render()'s arguments, or file.py:function, "
                f"and then perhaps ,flip ,rotate=180 or ,size=224x224; not {choice!r}."
            )
        return cls("function", env_function(source, flag, may_import), edits, flag)

    def read(
        self,
        batch: EnvBatch,
        slot: int,
        final: bool = False,
        args: Mapping[str, Any] = {},
        bgr: bool = False,
        pixel_range: Sequence[float] | None = None,
    ) -> list[Array]:
        """Its RGB images, mostly one. They may share memory with the simulator. Call it inside `while_rendering`."""
        watchdog.beats += 1
        with self._explaining_errors(batch.env(slot)):
            drawn = _listed(self._draw(batch, slot, final, args))
            return [self._edited(to_rgb(each, bgr, pixel_range)) for each in drawn]

    def check_gl(self, env: Any) -> None:
        if self.kind in ("render", "camera") and lacks_gl(env):
            raise RunError(GL_ADVICE)

    def _draw(self, batch: EnvBatch, slot: int, final: bool, args: Mapping[str, Any]) -> Any:
        if self.kind == "render":
            return batch.render(slot, final, {**self.value.value, **args})
        if self.kind == "camera":
            size = self.edits.size and (self.edits.size * 2)[:2]
            return draw_camera(
                batch.env(slot), self.value, size[::-1] if size and self.edits.quarter_turns % 2 else size
            )
        if self.kind == "function":
            return batch.call_on_env(slot, self.value)
        layout = batch.observation_layout
        found = lookup(layout.split(batch.observations[slot : slot + 1])[0], self.value)
        if not isinstance(found, np.ndarray):
            raise RunError(f"The observation has no image at {self.value!r}. It has: {', '.join(layout.leaves)}.")
        stacked = found.ndim == 4 or (found.ndim == 3 and len(found) != 3 and found.shape[2] not in CHANNELS)
        return found[-1] if stacked else found

    def _edited(self, image: Array) -> Array:
        for axis in self.edits.flip_axes:
            image = np.flip(image, axis)
        image = np.ascontiguousarray(np.rot90(image, -self.edits.quarter_turns) if self.edits.quarter_turns else image)
        return resized(image, *self.edits.size) if self.edits.size else image

    @contextlib.contextmanager
    def _explaining_errors(self, env: Any) -> Iterator[None]:
        try:
            yield
        except NotImplementedError:
            raise RunError("The environment has no render(). Give it one that returns an RGB array.") from None
        except (UsageError, InputError) as error:
            raise RunError(str(error)) from None
        except Exception as error:
            if isinstance(error, RunError) and not isinstance(error, ExternalError):
                raise
            raise RunError(self._failure(env, last_line(error))) from error

    def _failure(self, env: Any, cause: str) -> str:
        if self.kind == "function":
            return f"The function given as {self.flag} failed with {cause}."
        if cause.startswith("TypeError") and "keyword argument" in cause:
            return f"render() failed with {cause}. Gymnasium's own environments take such settings as --env-arg."
        advice = f" {GL_ADVICE}" if uses_mujoco(env) else ""
        return f"render() failed with {cause}.{advice}"


def last_line(error: Exception) -> str:
    return error.brief if isinstance(error, ExternalError) else brief(error)


def _listed(drawn: Any) -> Sequence[Any]:
    """The images in what a source gave: a list of several, or one, which may itself be nested lists of numbers."""
    several = isinstance(drawn, list | tuple) and drawn and not isinstance(drawn[0], list | tuple)
    is_one_image_as_lists = several and np.ndim(drawn[0]) == 1
    return drawn if several and not is_one_image_as_lists else [drawn]
