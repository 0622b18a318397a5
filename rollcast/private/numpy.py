"""Private names of NumPy: the functions that its own pickles of arrays name."""

from typing import Any

from numpy._core import multiarray, numeric

ARRAY_BUILDERS: dict[tuple[str, str], Any] = {
    ("numpy._core.multiarray", "_reconstruct"): multiarray._reconstruct,
    ("numpy._core.multiarray", "scalar"): multiarray.scalar,
    ("numpy._core.numeric", "_frombuffer"): numeric._frombuffer,  # type: ignore[attr-defined]
}
