"""Finds, saves and seeds random generators of every kind: NumPy's, Python's and PyTorch's."""

from __future__ import annotations

import ctypes
import functools
import random
import sys
import zlib
from collections.abc import Container, Iterator
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np

from .objects import attributes, walk
from .private import PYTHON_RANDOM, existing_np_random, is_space_with_generator, python_random_memory

Generator = Any  # one of the kinds in `is_generator`, or the module `random` or `np.random`
_HAS_BIT_GENERATOR = hasattr(np.random, "get_bit_generator")  # from NumPy 1.24 on
_PYTHON_TWISTER = python_random_memory()
_ANY_KEY = [1] * 624
_TWISTER_BYTES = 4 * (len(_ANY_KEY) + 1)  # the key, and the position in it
NP_RANDOM = "np_random"  # the name of Gymnasium's own generator, whose place depends on the wrappers


def is_generator(value: object) -> bool:
    if isinstance(getattr(type(value), "__getattribute__", None), FunctionType):
        return False  # it only forwards to others, as ManiSkill's batched generator does
    if isinstance(value, (np.random.Generator, np.random.RandomState, random.Random)):
        return not isinstance(value, random.SystemRandom)  # that one has no state
    return type(value).__name__ == "Generator" and type(value).__module__.startswith("torch")


def process_generators() -> dict[str, Generator]:
    """Those that belong to the whole process, by the name that messages give them."""
    found: dict[str, Generator] = {"np.random": np.random, "random": random}
    torch = sys.modules.get("torch")
    if torch and hasattr(torch, "default_generator") and hasattr(torch, "cuda"):
        found["torch"] = torch.default_generator
        found.update({f"torch.cuda:{device}": each for device, each in enumerate(torch.cuda.default_generators)})
    return found


def objects_behind_process_generators() -> list[Any]:
    """Those, and the objects whose methods are the functions of `np.random` and `random`."""
    behind = [getattr(function, "__self__", None) for function in (np.random.random, random.random)]
    return [*behind, *process_generators().values()]


def find_generators(
    root: object, through_code: bool = False, with_unused: bool = True
) -> Iterator[tuple[str, Generator]]:
    """The generators that an object holds, by path. `with_unused` has Gymnasium's spaces make theirs now."""
    excluded = set(map(id, objects_behind_process_generators()))
    for path, value in walk(root, through_code, into_closures=True):
        if with_unused and is_space_with_generator(value):
            value.np_random  # noqa: B018 - made on first use, and met further on in the walk
        elif is_generator(value) and id(value) not in excluded:
            yield path, value


def _listed(state: object) -> Any:
    if isinstance(state, dict):
        return {key: _listed(part) for key, part in state.items()}
    return state.tolist() if isinstance(state, np.ndarray) else state


def get_state(generator: Generator) -> Any:
    """A value that `==` can compare."""
    if isinstance(generator, np.random.Generator):
        return _listed(generator.bit_generator.state)
    if hasattr(generator, "getstate"):
        return generator.getstate()
    if hasattr(generator, "manual_seed"):
        return generator.get_state().numpy().tobytes()
    return _listed(generator.get_state(legacy=False))


class _RawState(NamedTuple):
    """The state of `np.random`: its Mersenne Twister's memory, and the second of a pair of normal numbers."""

    memory: bytes
    has_normal: bool
    normal: float


class _RawPythonState(NamedTuple):
    """The same two parts of the module `random`."""

    memory: bytes
    normal: float | None


@functools.lru_cache(maxsize=1)
def _twister_memory(bits: Any) -> Any:
    return (ctypes.c_char * _TWISTER_BYTES).from_address(bits.ctypes.state_address)


def take_state(generator: Generator) -> Any:
    """Like `get_state`, for a generator that is about to get another state: its own may be changed.

    `np.random.get_state` takes several times as long as a simple environment's step. This takes a tenth of that.
    """
    if generator is random and _PYTHON_TWISTER:
        return _RawPythonState(_PYTHON_TWISTER.raw, PYTHON_RANDOM.gauss_next)
    bits = np.random.get_bit_generator() if generator is np.random and _HAS_BIT_GENERATOR else None
    if type(bits) is not np.random.MT19937:
        return get_state(generator)
    twister = _twister_memory(bits)
    memory = twister.raw
    normal = np.random.standard_normal()  # one that was kept from the last pair takes no new numbers
    was_kept = memory == twister.raw
    if not was_kept:
        np.random.standard_normal()  # now none is kept, which `set_state` relies on
    return _RawState(memory, was_kept, normal if was_kept else 0.0)


def set_state(generator: Generator, state: Any) -> None:
    """A state from `take_state` may be set only right after another call of that function."""
    if type(state) is _RawState:
        if state.has_normal:
            generator.set_state(("MT19937", _ANY_KEY, 0, True, state.normal))
        _twister_memory(generator.get_bit_generator()).raw = state.memory
    elif type(state) is _RawPythonState:
        _PYTHON_TWISTER.raw, PYTHON_RANDOM.gauss_next = state
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif hasattr(generator, "setstate"):
        generator.setstate(state)
    elif hasattr(generator, "manual_seed"):
        generator.set_state(sys.modules["torch"].from_numpy(np.frombuffer(state, np.uint8).copy()))
    else:
        generator.set_state(state)


def set_seed(generator: Generator, seed: int) -> None:
    """Seeds it in place, so that whoever holds it draws the new numbers."""
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    elif hasattr(generator, "manual_seed"):
        generator.manual_seed(seed)
    else:
        generator.seed(seed % 2**32)


def derived_seed(seed: int, name: str) -> int:
    """A 32-bit seed for one of several generators, unrelated to the others'."""
    return int(np.random.SeedSequence([seed, zlib.crc32(name.encode(errors="replace"))]).generate_state(1)[0])


def is_typed_jax_key(value: object) -> bool:
    """Whether it is a key from `jax.random.key`, which NumPy cannot hold."""
    return str(getattr(value, "dtype", "")).startswith("key<")


def jax_keys(root: object) -> Iterator[tuple[str, Any, str]]:
    """The attributes that hold a JAX random key, each as its path, the object that has it, and its name."""
    jax = sys.modules.get("jax")
    if not jax:
        return
    for path, holder in walk(root):
        for name, value in attributes(holder).items():
            is_array = isinstance(value, jax.Array)
            if is_array and (is_typed_jax_key(value) or (value.shape, value.dtype) == ((2,), np.uint32)):
                yield f"{path}/{name}", holder, name


def seed_jax_keys(root: object, seed: int) -> None:
    for path, holder, name in list(jax_keys(root)):
        key = sys.modules["jax"].random.fold_in(getattr(holder, name), np.uint32(derived_seed(seed, path)))
        object.__setattr__(holder, name, key)


def instance_generators(env: Any, shared: Container[Generator], with_unused: bool) -> dict[str, Generator]:
    """By their path in the environment. Those in `shared` are left out."""
    names: dict[int, tuple[str, Generator]] = {}
    for root, prefix in ((env.unwrapped, ""), (env, "wrappers")):
        for path, generator in find_generators(root, with_unused=with_unused):
            if generator not in shared:
                is_np_random = generator is existing_np_random(env.unwrapped)
                names.setdefault(id(generator), (NP_RANDOM if is_np_random else prefix + path, generator))
    return dict(names.values())


def seed_np_random(env: Any, seed: int) -> None:
    """With the numbers that `super().reset(seed=seed)` would give."""
    if existing_np_random(env) is None:
        env.np_random = np.random.default_rng(seed)
    else:
        set_seed(env.np_random, seed)
