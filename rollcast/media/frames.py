"""Whatever an environment renders, as an RGB picture."""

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
