"""The options that decide what a video's frames show, and how they are stored."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from rollcast.core.checks import label, real_number, whole_number
from rollcast.core.config import Config, choice, emptied, mapping, option, whole
from rollcast.core.errors import InputError

SUFFIXES = {"mp4": ".mp4", "gif": ".gif", "avi": ".avi", "png": ".frames"}  # by format; the last is a folder
LARGEST_SIDE = 8192


def _sources(name: str, value: Any) -> tuple[Any, ...]:
    return (tuple(value) if isinstance(value, list | tuple) else (value,)) or ("render",)


def _extra_name(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise InputError(f"--overlay takes the name of one of the policy's extras, not {value!r}.")
    return value


def _frame_rate(name: str, value: Any) -> Any:
    if real_number(name, value, 0.01) > 1000:
        raise InputError(f"--fps must be from 0.01 to 1000, not {value}.")
    return value


def read_size(name: str, value: Any) -> tuple[int, ...]:
    if isinstance(value, str):
        if not re.fullmatch(r"\d{1,9}([xX]\d{1,9})?", value):
            raise InputError(f"A size is WIDTH or WIDTHxHEIGHT, such as 320x240, not {value!r}.")
        value = [int(part) for part in value.lower().split("x")]
    sides = value if isinstance(value, list | tuple) and 0 < len(value) <= 2 else [value]
    return tuple(whole_number("size", side, 2, LARGEST_SIDE) for side in sides)


def _pixel_range(name: str, value: Any) -> tuple[float, ...]:
    bounds = tuple(real_number("pixel_range", each) for each in value) if isinstance(value, list | tuple) else ()
    if len(bounds) != 2 or bounds[0] >= bounds[1]:
        raise InputError(f"--pixel-range takes the values of black and of white, such as -1 1, not {value!r}.")
    return bounds


@dataclass(frozen=True)
class VideoOptions(Config):
    """What frames show. docs/reference/videos.md explains each."""

    picture: Any = option(("render",), _sources, "inherited", plain=lambda sources: tuple(map(label, sources)))
    render_args: Mapping[str, Any] = option({}, mapping, "inherited", plain=emptied)
    adjust_camera: str | Callable[[Any], None] | None = option(None, None, "inherited", plain=label)
    bgr: bool = option(False, None, "inherited")
    pixel_range: Sequence[float] | None = option(None, _pixel_range, "inherited")
    caption: bool = option(False, None, "inherited")
    overlay: str | None = option(None, _extra_name, "inherited", "needs policy")
    overlay_style: Literal["blend", "beside"] = option("blend", choice(("blend", "beside")), "inherited")
    frame_every: int = option(1, whole(1, 10**6), "inherited")
    size: Any = option(None, read_size, "inherited")  # becomes (width,) or (width, height)
    fps: float | None = option(None, _frame_rate, "inherited")
    video_format: str = option("mp4", choice(SUFFIXES), "inherited", "fixed")

    @property
    def suffix(self) -> str:
        return SUFFIXES[self.video_format]
