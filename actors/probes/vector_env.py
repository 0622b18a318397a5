"""The probe for vector environments, which are seeded once, when they are first reset."""

import contextlib
from dataclasses import replace

import numpy as np

from rollcast.actors.batches.vector_env import VectorEnvBatch
from rollcast.core.groups import EnvTraits

LARGE_SEED, SMALL_SEED = 2**31 + 12345, 54321
RESETS = 3


def probe_vector_env(batch: VectorEnvBatch) -> EnvTraits:
    """Finds the range of seeds, the global generators in use, and whether all actors would play the same episodes."""
    generators = batch.global_generators
    with generators.watching() as drawn:
        try:
            first = _starts(batch, LARGE_SEED)
        except Exception:
            batch.close()
            batch.group = batch.group.with_traits(seed_bits=31)
            try:
                first = _starts(batch, LARGE_SEED)
            except Exception:
                return replace(batch.group.traits, seed_bits=32)  # the run's own episodes will tell
    with generators.watching():
        batch.step(
            np.arange(batch.group.width) == 0, batch.action_layout.blank(batch.group.width)
        )  # an error here is left for the run
    traits = replace(batch.group.traits, global_generators=tuple(drawn), reward_size=batch.reward_size)
    traits = replace(traits, tensor_device=batch.tensor_device)
    if drawn or all(start == first[0] for start in first):
        return traits
    batch.close()
    with generators.watching(), contextlib.suppress(Exception):
        if _starts(batch, SMALL_SEED) == first:
            return replace(traits, caveat="copies")
    return traits


def _starts(batch: VectorEnvBatch, seed: int) -> list[bytes]:
    """The first observations after a seeded reset, and after a few more with no seed."""
    return [
        np.ascontiguousarray(batch.observation_layout.fingerprints(batch.reset_all(seed))).tobytes()
        for _ in range(RESETS)
    ]
