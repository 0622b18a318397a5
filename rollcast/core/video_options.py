"""The options that decide what a video's frames show, and how they are stored."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal, Self

from rollcast.core.checks import one_of, real_number, whole_number
from rollcast.core.errors import InputError, suggest

SUFFIXES = {"mp4": ".mp4", "gif": ".gif", "avi": ".avi", "png": ".frames"}  # by format; the last is a folder
LARGEST_SIDE = 8192


@dataclass(frozen=True)
class VideoOptions:
    """docs/videos.md explains each."""

    picture: Any = ("render",)
    render_args: Mapping[str, Any] = field(default_factory=dict)
    adjust_camera: str | Callable[[Any], None] | None = None
    bgr: bool = False
    pixel_range: Sequence[float] | None = None
    caption: bool = False
    overlay: str | None = None
    overlay_style: Literal["blend", "beside"] = "blend"
    frame_every: int = 1
    size: Any = None  # becomes (width,) or (width, height)
    fps: float | None = None
    video_format: str = "mp4"

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> Self:
        known = [option.name for option in fields(cls)]
        for name in keywords.keys() - set(known):
            raise InputError(f"There is no option {name!r}.{suggest(name, known)}")
        return cls(**keywords)

    def __post_init__(self) -> None:
        several = isinstance(self.picture, list | tuple)
        self._set("picture", (tuple(self.picture) if several else (self.picture,)) or ("render",))
        if not isinstance(self.render_args, Mapping):
            raise InputError(f"render_args must be a dict, not {self.render_args!r}.")
        if not isinstance(self.overlay, str | None):
            raise InputError(f"--overlay takes the name of one of the policy's extras, not {self.overlay!r}.")
        one_of("overlay_style", self.overlay_style, ("blend", "beside"))
        one_of("video_format", self.video_format, SUFFIXES)
        self._set("frame_every", whole_number("frame_every", self.frame_every, 1, 10**6))
        if self.fps is not None and real_number("fps", self.fps, 0.01) > 1000:
            raise InputError(f"--fps must be from 0.01 to 1000, not {self.fps}.")
        if self.size is not None:
            self._set("size", _size(self.size))
        if self.pixel_range is not None:
            self._set("pixel_range", _pixel_range(self.pixel_range))

    def _set(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value)

    @property
    def suffix(self) -> str:
        return SUFFIXES[self.video_format]


VIDEO_OPTIONS = tuple(option.name for option in fields(VideoOptions))


def _size(value: Any) -> tuple[int, ...]:
    if isinstance(value, str):
        if not re.fullmatch(r"\d{1,9}([xX]\d{1,9})?", value):
            raise InputError(f"--size takes WIDTH or WIDTHxHEIGHT, such as 320x240, not {value!r}.")
        value = [int(part) for part in value.lower().split("x")]
    sides = value if isinstance(value, list | tuple) and 0 < len(value) <= 2 else [value]
    return tuple(whole_number("size", side, 2, LARGEST_SIDE) for side in sides)


def _pixel_range(value: Any) -> tuple[float, ...]:
    bounds = tuple(real_number("pixel_range", each) for each in value) if isinstance(value, list | tuple) else ()
    if len(bounds) != 2 or bounds[0] >= bounds[1]:
        raise InputError(f"--pixel-range takes the values of black and of white, such as -1 1, not {value!r}.")
    return bounds
