"""The edits that may follow an image source, as in `camera:corner,rotate=180,size=224x224`."""

import re
from typing import Any, NamedTuple

from rollcast.errors import InputError
from rollcast.options.readers import LARGEST_SIDE, read_size

FLIP_AXES = {"": 0, "vertical": 0, "true": 0, "horizontal": 1}
_SUFFIX = re.compile(r"((?:,\s*(?:size|pad|flip|rotate)\s*(?:=[^,{}:/]*)?)+)$")


class ImageEdits(NamedTuple):
    """Changes to an image, which are applied in the order of these fields."""

    flip_axes: tuple[int, ...] = ()
    quarter_turns: int = 0  # clockwise
    size: tuple[int, ...] | None = None  # a width, or a width and a height
    pad: tuple[int, ...] | None = None  # the same, for a frame that the image is fitted into


def split_edits(source: Any) -> tuple[Any, str]:
    """The source itself, and the text of its edits."""
    found = _SUFFIX.search(source) if isinstance(source, str) else None
    return (source[: found.start()], found[0]) if found else (source, "")


def read_edits(text: str) -> ImageEdits:
    edits = ImageEdits()
    for part in text.split(",")[1:]:
        name, _, value = map(str.strip, part.partition("="))
        if name in ("size", "pad"):
            try:
                sides = read_size(name, value)
                edits = edits._replace(size=sides) if name == "size" else edits._replace(pad=sides)
            except InputError:
                raise InputError(
                    f"An image source cannot end in {part.strip()!r}. Write {name}=WIDTH or {name}=WIDTHxHEIGHT, with "
                    f"sides from 2 to {LARGEST_SIDE:,}."
                ) from None
        elif name == "flip" and value.lower() in FLIP_AXES:
            edits = edits._replace(flip_axes=(*edits.flip_axes, FLIP_AXES[value.lower()]))
        elif name == "rotate" and re.fullmatch(r"-?(0|90|180|270)", value):
            edits = edits._replace(quarter_turns=int(value) // 90 % 4)
        else:
            forms = "flip (upside down) or flip=horizontal" if name == "flip" else "rotate=90, 180 or 270 (clockwise)"
            raise InputError(f"An image source cannot end in {part.strip()!r}. Write {forms}.")
    return edits
