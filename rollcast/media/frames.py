"""Whatever an environment renders as an RGB image, images put together, and text and heat maps on top."""

import io
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from rollcast.data.arrays import as_array
from rollcast.data.layout import PIXEL_NOISE
from rollcast.data.records import Array
from rollcast.errors import RunError

BRIGHTEST_UNIT = 2  # floats from 0 to 1 may overshoot, and an image from 0 to 255 that is so dark is black anyway
CHANNELS = (1, 3, 4)


def to_rgb(frame: object, bgr: bool = False, pixel_range: Sequence[float] | None = None) -> Array:
    """(height, width, 3) of uint8, from grey, RGB or RGBA, channels first or last, 0..1 or 0..255."""
    if frame is None:
        raise RunError("render() returned nothing. Make it return an RGB array when render_mode is 'rgb_array'.")
    image = _as_pixels(frame)
    if image.ndim == 4 and len(image) == 1:  # a batch of one
        image = image[0]
    if image.ndim == 2:
        image = image[..., None]
    if image.ndim == 3 and image.shape[2] not in CHANNELS and image.shape[0] in CHANNELS:
        image = image.transpose(1, 2, 0)
    if image.ndim != 3 or image.shape[2] not in CHANNELS or image.dtype.kind not in "biuf" or not image.size:
        found = f"{image.dtype} {image.shape}" if image.ndim else f"a {type(frame).__name__}"
        raise RunError(
            f"Expected an image of shape (height, width, 3), but got {found}. Return an RGB array when render_mode "
            "is 'rgb_array', or draw one with --picture file.py:function."
        )
    image = image.repeat(3, axis=2) if image.shape[2] == 1 else image[..., :3]
    if pixel_range or image.dtype != np.uint8:
        unit = image.dtype.kind in "bf" and not pixel_range and np.nan_to_num(image).max() <= BRIGHTEST_UNIT
        low, high = pixel_range or (0.0, 1.0 if unit else 255.0)
        image = np.clip(np.rint((np.nan_to_num(image) - low) * (255 / (high - low))), 0, 255).astype(np.uint8)
    return np.ascontiguousarray(image[..., ::-1] if bgr else image)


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


def is_blank(image: Array) -> bool:
    """Whether it is all black, or all white."""
    corner = image.flat[0]
    return corner in (0, 255) and bool((image == corner).all())


def alike(first: Array, second: Array) -> bool:
    """Whether two images differ by no more than a renderer's noise, in every pixel."""
    return first.shape == second.shape and bool(np.abs(first.astype(np.int16) - second).max() <= 2 * PIXEL_NOISE)


def resized(image: Array, width: int | None = None, height: int | None = None) -> Array:
    """A side that is not given keeps the proportions. Enlarging twice or more keeps pixels sharp."""
    import cv2

    old_height, old_width = image.shape[:2]
    height = height or max(1, round(old_height * (width or old_width) / old_width))
    width = width or max(1, round(old_width * height / old_height))
    if (height, width) == (old_height, old_width):
        return image
    way = cv2.INTER_NEAREST if width >= 2 * old_width else cv2.INTER_LINEAR if width > old_width else cv2.INTER_AREA
    return cv2.resize(image, (width, height), interpolation=way)


def padded(image: Array, width: int, height: int) -> Array:
    """Fitted into the middle of a black frame. Pillow's filter and this rounding give the pixels of openpi's client."""
    from PIL import Image

    shrinking = max(image.shape[1] / width, len(image) / height)
    across, down = (max(1, int(side / shrinking)) for side in (image.shape[1], len(image)))
    frame = np.zeros((height, width, 3), np.uint8)
    top = (height - down) // 2
    left = (width - across) // 2
    fitted = Image.fromarray(image).resize((across, down), Image.Resampling.BILINEAR)
    frame[top : top + down, left : left + across] = np.asarray(fitted)
    return frame


def in_a_row(images: Sequence[Array]) -> Array:
    """Side by side, each at the height of the tallest."""
    height = max(len(image) for image in images)
    return np.hstack([resized(image, height=height) for image in images]) if len(images) > 1 else images[0]


def tiled(images: Sequence[Array], columns: int | None = None) -> Array:
    """One image, by default a near-square grid. Smaller images and empty cells are padded with black."""
    columns = columns or math.ceil(math.sqrt(len(images)))
    height, width = (max(image.shape[axis] for image in images) for axis in (0, 1))
    grid = np.zeros((math.ceil(len(images) / columns) * height, columns * width, 3), np.uint8)
    for place, image in enumerate(images):
        top, left = place // columns * height, place % columns * width
        grid[top : top + image.shape[0], left : left + image.shape[1]] = image
    return grid


def captioned(image: Array, *lines: str, bottom: bool = False) -> Array:
    """A copy with white text on black, in the top left corner; or one line in the bottom left."""
    import cv2

    image, scale, top = image.copy(), max(0.35, min(image.shape[:2]) / 800), 0
    widest = max(cv2.getTextSize(line, cv2.FONT_HERSHEY_SIMPLEX, 1, 1)[0][0] for line in lines)
    scale = min(scale, max(1, image.shape[1] - 6) / max(1, widest))
    for line in lines:
        (width, height), below = cv2.getTextSize(line, cv2.FONT_HERSHEY_SIMPLEX, scale, 1)
        top = max(0, len(image) - height - below - 4) if bottom else top
        image[top : top + height + below + 4, : width + 6] = 0
        cv2.putText(
            image, line, (3, top + height + 2), cv2.FONT_HERSHEY_SIMPLEX, scale, (255, 255, 255), 1, cv2.LINE_AA
        )
        top += height + below + 4
    return image


def levels(maps: Array) -> Array:
    """(rows, height, width) as bytes, each map stretched from its lowest value to its highest."""
    maps = np.nan_to_num(maps.astype(np.float64), posinf=0, neginf=0)
    maps = maps - maps.min(axis=(1, 2), keepdims=True)
    highest = maps.max(axis=(1, 2), keepdims=True)
    return np.asarray(np.rint(255 * maps / np.where(highest > 0, highest, 1)), np.uint8)


def heat(map_: Array, like: Array) -> Array:
    """A map of bytes, from blue to red, at an image's size."""
    import cv2

    scaled = cv2.resize(map_, (like.shape[1], like.shape[0]), interpolation=cv2.INTER_LINEAR)
    return cv2.cvtColor(cv2.applyColorMap(scaled, cv2.COLORMAP_TURBO), cv2.COLOR_BGR2RGB)


def blended(image: Array, other: Array) -> Array:
    import cv2

    return cv2.addWeighted(image, 0.5, other, 0.5, 0)
