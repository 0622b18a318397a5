"""Whatever an environment renders, as an RGB picture."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from rollcast.core.errors import RunError
from rollcast.core.records import Array

CHANNELS = (1, 3, 4)


def to_rgb(frame: Any) -> Array:
    """(height, width, 3) of uint8, from grey, RGB or RGBA, channels first or last, 0..1 or 0..255."""
    if frame is None:
        raise RunError("render() returned nothing. Make it return an RGB array when render_mode is 'rgb_array'.")
    picture = np.asarray(frame)
    if picture.ndim == 2:
        picture = picture[..., None]
    if picture.ndim == 3 and picture.shape[2] not in CHANNELS and picture.shape[0] in CHANNELS:
        picture = picture.transpose(1, 2, 0)
    if picture.ndim != 3 or picture.shape[2] not in CHANNELS or picture.dtype.kind not in "biuf" or not picture.size:
        raise RunError(f"Expected a picture of shape (height, width, 3), but got {picture.dtype} {picture.shape}.")
    picture = picture.repeat(3, axis=2) if picture.shape[2] == 1 else picture[..., :3]
    if picture.dtype != np.uint8:
        picture = np.nan_to_num(picture)
        unit = picture.dtype.kind in "bf" and picture.max() <= 1.001
        picture = np.clip(np.rint(picture * (255.0 if unit else 1.0)), 0, 255).astype(np.uint8)
    return np.ascontiguousarray(picture)


def tiled(pictures: Sequence[Array], columns: int | None = None) -> Array:
    """One picture, by default a near-square grid. Smaller pictures and empty cells are padded with black."""
    columns = columns or math.ceil(math.sqrt(len(pictures)))
    height, width = (max(picture.shape[axis] for picture in pictures) for axis in (0, 1))
    grid = np.zeros((math.ceil(len(pictures) / columns) * height, columns * width, 3), np.uint8)
    for place, picture in enumerate(pictures):
        top, left = place // columns * height, place % columns * width
        grid[top : top + picture.shape[0], left : left + picture.shape[1]] = picture
    return grid


def captioned(picture: Array, *lines: str) -> Array:
    """A copy with white text on black, in the top left corner."""
    import cv2

    picture, scale, top = picture.copy(), max(0.3, picture.shape[0] / 800), 0
    for line in lines:
        (width, height), below = cv2.getTextSize(line, cv2.FONT_HERSHEY_SIMPLEX, scale, 1)
        picture[top : top + height + below + 4, : width + 6] = 0
        cv2.putText(
            picture, line, (3, top + height + 2), cv2.FONT_HERSHEY_SIMPLEX, scale, (255, 255, 255), 1, cv2.LINE_AA
        )
        top += height + below + 4
    return picture
