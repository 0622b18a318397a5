"""Private names of MuJoCo Playground."""

from typing import Any


def episode_length_of(env: Any) -> int | None:
    """Its environments never end by time. Their configuration has the length that its trainers set."""
    length = getattr(getattr(env, "_config", None), "episode_length", None)
    return length if isinstance(length, int) else None
