"""Private names of PyTorch."""

from typing import Any


def write_count(tensor: Any) -> int | None:
    """How often a tensor has been written to. The public way to notice a write is to compare all its values."""
    return None if tensor.is_inference() else int(tensor._version)


def lacks_forward(module: Any) -> bool:
    """Whether this is a module that cannot be called. Every module has a `forward`, so only its name tells."""
    return getattr(getattr(module, "forward", None), "__name__", "") == "_forward_unimplemented"


def copy_on_write(tensor: Any) -> Any:
    """A copy that takes no memory of its own until one of the two is written to."""
    try:
        return tensor._lazy_clone()
    except RuntimeError:  # its memory is not PyTorch's own, as after `from_numpy`
        return tensor.clone()
