"""Images in a window on the screen, with their frame rate."""

import time
from collections import deque
from typing import Any

from rollcast.data.records import Array
from rollcast.errors import InputError
from rollcast.media.frames import resized

NO_DISPLAY = (
    "There is no display to open a window on. Connect with `ssh -X`, or set DISPLAY. Without a screen, record "
    "instead: `rollcast run ENV --clip-when 1000 --grid`, and watch it in a browser with `rollcast view`."
)
SMALLEST = 320  # pixels across


class Window:
    """Shows frames on the screen."""

    def __init__(self, title: str) -> None:
        import pygame

        self._pygame, self._title = pygame, title
        self._times: deque[float] = deque(maxlen=30)
        self._titled = 0.0
        try:
            pygame.display.init()
        except pygame.error:
            raise InputError(NO_DISPLAY) from None
        if pygame.display.get_driver() in ("dummy", "offscreen"):
            raise InputError(NO_DISPLAY)

    def show(self, image: Array) -> bool:
        """False once the user has closed it, or pressed Escape or Q."""
        pygame, now = self._pygame, time.monotonic()
        pygame.display.init()  # an environment that was closed may have shut pygame down
        screen = pygame.display.get_surface() or self._open(image)
        scale = min(screen.get_width() / image.shape[1], screen.get_height() / image.shape[0])
        image = resized(image, max(1, int(image.shape[1] * scale)))
        screen.fill("black")
        screen.blit(pygame.image.frombuffer(image.tobytes(), (image.shape[1], image.shape[0]), "RGB"), (0, 0))
        pygame.display.flip()
        self._times.append(now)
        if now - self._titled > 0.5 and now > self._times[0]:
            self._titled, rate = now, (len(self._times) - 1) / (now - self._times[0])
            pygame.display.set_caption(f"{self._title} - {rate:.0f} frames/s")
        return not any(
            event.type == pygame.QUIT or (event.type == pygame.KEYDOWN and event.key in (pygame.K_ESCAPE, pygame.K_q))
            for event in pygame.event.get()
        )

    def _open(self, image: Array) -> Any:
        pygame, (height, width) = self._pygame, image.shape[:2]
        room = pygame.display.get_desktop_sizes()[0]
        scale = min(max(1, SMALLEST // width), 0.9 * room[0] / width, 0.9 * room[1] / height)
        pygame.display.set_caption(self._title)
        return pygame.display.set_mode((int(width * scale), int(height * scale)), pygame.RESIZABLE)

    def close(self) -> None:
        self._pygame.display.quit()
