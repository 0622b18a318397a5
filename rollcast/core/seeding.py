"""Episode seeds, which depend on the run's seed, the case and the index alone."""

import hashlib
import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from rollcast.core.records import Array

SEED_COUNT = 2**32
# In JAX, an episode's reset gets the key of its seed. Step t folds t plus one of these into that key. They lie far
# beyond the numbers that a reset uses when it splits the key or draws from it.
JAX_ENV_KEYS, JAX_POLICY_KEYS = 2**31, 2**30


def episode_seeds(run_seed: int, case: str, indices: Array, bits: int = 32) -> Array:
    """A keyed permutation of the 32-bit numbers (a Feistel network), so no seed repeats in a case.

    With fewer `bits`, a seed that is too large is permuted again until it fits, so the others stay as they are.
    Stored runs are resumed with this function: its values must never change.
    """
    digest = hashlib.blake2b(json.dumps([run_seed, case]).encode(), digest_size=24).digest()
    seeds = _permuted(indices.astype(np.int64) % (1 << bits), digest)
    while (large := seeds >= 1 << bits).any():
        seeds[large] = _permuted(seeds[large], digest)
    return seeds


def _permuted(numbers: Array, digest: bytes) -> Array:
    values = numbers.astype(np.uint32)
    left, right = values >> 16, values & 0xFFFF
    for key in np.frombuffer(digest, "<u4"):
        mixed = (right ^ key) * np.uint32(0x9E3779B1)
        mixed = (mixed ^ (mixed >> 15)) * np.uint32(0x85EBCA77)
        left, right = right, left ^ (mixed >> 16)
    seeds: Array = ((left << 16) | right).astype(np.int64)
    return seeds


def policy_generator(seed: int) -> np.random.Generator:
    """The policy's randomness for an episode: unrelated to the environment's on the same seed."""
    return np.random.default_rng(SEED_COUNT + seed)


def generator_state(generator: Any) -> list[int]:
    """Gymnasium's kind of generator as six 64-bit words; all zero for any other kind."""
    if not (isinstance(generator, np.random.Generator) and isinstance(generator.bit_generator, np.random.PCG64)):
        return [0] * 6
    state = generator.bit_generator.state
    words = [word for name in ("state", "inc") for word in divmod(state["state"][name], 2**64)]
    return [*words, state["has_uint32"], state["uinteger"]]


def restored_generator(words: Sequence[int]) -> np.random.Generator:
    bits, (a, b, c, d, has_spare, spare) = np.random.PCG64(), map(int, words)
    position: Any = {"state": a << 64 | b, "inc": c << 64 | d}
    bits.state = {"bit_generator": "PCG64", "state": position, "has_uint32": has_spare, "uinteger": spare}
    return np.random.Generator(bits)
