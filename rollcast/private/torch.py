"""Private names of PyTorch."""

from typing import Any


def write_count(tensor: Any) -> int | None:
    """How often a tensor has been written to. The public way to notice a write is to compare all its values."""
    return None if tensor.is_inference() else int(tensor._version)


def lacks_forward(module: Any) -> bool:
    """Whether this is a module that cannot be called. Every module has a `forward`, so only its name tells."""
    return getattr(getattr(module, "forward", None), "__name__", "") == "_forward_unimplemented"
