"""Private names of MuJoCo Playground."""

from typing import Any


def configured(env: Any, name: str) -> int | None:
    """A number that its environments leave to their trainers, such as the length of an episode."""
    value = getattr(getattr(env, "_config", None), name, None)
    return value if isinstance(value, int) else None
