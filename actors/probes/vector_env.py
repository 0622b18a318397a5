"""The probe for natively batched environments, which are seeded once, when they are first reset."""

import contextlib
from dataclasses import replace

import numpy as np

from rollcast.actors.batches.vector_env import VectorEnvBatch
from rollcast.core.jobs import Group

LARGE_SEED, SMALL_SEED = 2**31 + 12345, 54321
RESETS = 3


def probe_vector_env(slots: VectorEnvBatch) -> Group:
    """The group with its range of seeds, the global generators that it uses, and whether actors would play copies."""
    generators = slots.global_generators
    with generators.watching() as drawn:
        try:
            first = _starts(slots, LARGE_SEED)
        except Exception:
            slots.close()
            slots.group = replace(slots.group, seed_bits=31)
            try:
                first = _starts(slots, LARGE_SEED)
            except Exception:
                return replace(slots.group, seed_bits=32)  # the run's own episodes will tell
    slots.group = replace(slots.group, global_generators=tuple(drawn))
    if drawn or all(start == first[0] for start in first):
        return slots.group
    slots.close()
    with generators.watching(), contextlib.suppress(Exception):
        if _starts(slots, SMALL_SEED) == first:
            return replace(slots.group, caveat="copies")
    return slots.group


def _starts(slots: VectorEnvBatch, seed: int) -> list[bytes]:
    """The first observations after a seeded reset, and after a few more with no seed."""
    return [
        np.ascontiguousarray(slots.observation_layout.fingerprints(slots.restart(seed))).tobytes()
        for _ in range(RESETS)
    ]
