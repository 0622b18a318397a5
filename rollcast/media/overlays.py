"""Text and heat maps on top of an image."""

import numpy as np

from rollcast.core.records import Array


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
