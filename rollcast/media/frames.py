"""Whatever an environment renders as an RGB picture, and pictures put together."""

import io
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from rollcast.core.arrays import as_array
from rollcast.core.errors import RunError
from rollcast.core.records import Array

CHANNELS = (1, 3, 4)


def to_rgb(frame: Any, bgr: bool = False, pixel_range: Sequence[float] | None = None) -> Array:
    """(height, width, 3) of uint8, from grey, RGB or RGBA, channels first or last, 0..1 or 0..255."""
    if frame is None:
        raise RunError("render() returned nothing. Make it return an RGB array when render_mode is 'rgb_array'.")
    picture = _as_pixels(frame)
    if picture.ndim == 4 and len(picture) == 1:  # a batch of one
        picture = picture[0]
    if picture.ndim == 2:
        picture = picture[..., None]
    if picture.ndim == 3 and picture.shape[2] not in CHANNELS and picture.shape[0] in CHANNELS:
        picture = picture.transpose(1, 2, 0)
    if picture.ndim != 3 or picture.shape[2] not in CHANNELS or picture.dtype.kind not in "biuf" or not picture.size:
        found = f"{picture.dtype} {picture.shape}" if picture.ndim else f"a {type(frame).__name__}"
        raise RunError(
            f"Expected a picture of shape (height, width, 3), but got {found}. Return an RGB array when render_mode "
            "is 'rgb_array', or draw one with --picture file.py:function."
        )
    picture = picture.repeat(3, axis=2) if picture.shape[2] == 1 else picture[..., :3]
    if pixel_range or picture.dtype != np.uint8:
        unit = picture.dtype.kind in "bf" and not pixel_range and np.nan_to_num(picture).max() <= 1.001
        low, high = pixel_range or (0.0, 1.0 if unit else 255.0)
        picture = np.clip(np.rint((np.nan_to_num(picture) - low) * (255 / (high - low))), 0, 255).astype(np.uint8)
    return np.ascontiguousarray(picture[..., ::-1] if bgr else picture)


def _as_pixels(frame: Any) -> Array:
    """From an array, a tensor, a Pillow image, or a Matplotlib figure or its axes."""
    if hasattr(frame, "getbands") and frame.mode not in ("F", "I", "I;16"):  # a palette's indices are no colours
        return np.asarray(frame.convert("RGB"))
    if hasattr(figure := getattr(frame, "figure", frame), "savefig"):
        figure.savefig(data := io.BytesIO(), format="png", dpi=figure.dpi, pil_kwargs={"compress_level": 0})
        return read_image(data.getvalue())
    return as_array(frame)


def read_image(data: bytes) -> Array:
    import imageio.v3 as iio

    return iio.imread(data, plugin="pillow", mode="RGB")


def is_blank(picture: Array) -> bool:
    """Whether it is all black, or all white."""
    corner = picture.flat[0]
    return corner in (0, 255) and bool((picture == corner).all())


def resized(picture: Array, width: int | None = None, height: int | None = None) -> Array:
    """A side that is not given keeps the proportions. Enlarging twice or more keeps pixels sharp."""
    import cv2

    old_height, old_width = picture.shape[:2]
    height = height or max(1, round(old_height * (width or old_width) / old_width))
    width = width or max(1, round(old_width * height / old_height))
    if (height, width) == (old_height, old_width):
        return picture
    way = cv2.INTER_NEAREST if width >= 2 * old_width else cv2.INTER_LINEAR if width > old_width else cv2.INTER_AREA
    return cv2.resize(picture, (width, height), interpolation=way)


def in_a_row(pictures: Sequence[Array]) -> Array:
    """Side by side, each at the height of the tallest."""
    height = max(len(picture) for picture in pictures)
    return np.hstack([resized(picture, height=height) for picture in pictures]) if len(pictures) > 1 else pictures[0]


def tiled(pictures: Sequence[Array], columns: int | None = None) -> Array:
    """One picture, by default a near-square grid. Smaller pictures and empty cells are padded with black."""
    columns = columns or math.ceil(math.sqrt(len(pictures)))
    height, width = (max(picture.shape[axis] for picture in pictures) for axis in (0, 1))
    grid = np.zeros((math.ceil(len(pictures) / columns) * height, columns * width, 3), np.uint8)
    for place, picture in enumerate(pictures):
        top, left = place // columns * height, place % columns * width
        grid[top : top + picture.shape[0], left : left + picture.shape[1]] = picture
    return grid
