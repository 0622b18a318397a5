"""Private names of NumPy: the functions that its own pickles of arrays name."""

from typing import Any

import numpy as np

# Under NumPy 2's names. They are taken from its pickles, since NumPy 1 has them in another module.
ARRAY_BUILDERS: dict[tuple[str, str], Any] = {
    ("numpy._core.multiarray", "_reconstruct"): np.zeros(1).__reduce__()[0],
    ("numpy._core.multiarray", "scalar"): np.float32(0).__reduce__()[0],
    ("numpy._core.numeric", "_frombuffer"): np.zeros(1).__reduce_ex__(5)[0],
}
