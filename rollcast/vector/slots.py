"""The hosted environments, as both the Gymnasium and the Stable-Baselines3 interface use them."""

import copy
import numbers
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from rollcast.data.layout import ActionLayout, Layout, MisfitError, nest
from rollcast.data.records import Array
from rollcast.errors import InputError
from rollcast.vector.client import VectorClient, VectorStep

Indices = int | Iterable[int] | None


def set_attribute(env: Any, setting: tuple[str, Any]) -> None:
    env.set_wrapper_attr(*copy.deepcopy(setting))  # neighbours must not share one value


def call_method(env: Any, call: tuple[str, tuple[Any, ...], dict[str, Any]]) -> Any:
    found = env.get_wrapper_attr(call[0])
    return found(*call[1], **call[2]) if callable(found) else found


class HostedSlots:
    """Takes calls in the user's terms, and makes them on a VectorClient."""

    def __init__(self, client: VectorClient, first_seed: int | None) -> None:
        self._client, self._size, self._first_seed = client, client.size, first_seed
        self._observed = Layout(client.session.spaces[0])
        self._acted = ActionLayout(client.session.spaces[1])
        self._ended = np.zeros(client.size, bool)

    def seeds(self, seed: Any) -> list[int | None]:
        seed = self._first_seed if seed is None else seed
        self._first_seed = None
        if seed is None or isinstance(seed, numbers.Integral):
            seed = [None if seed is None else int(seed) + slot for slot in range(self._size)]
        listed = isinstance(seed, Sequence | np.ndarray) and len(seed) == self._size
        if not (
            listed and all(each is None or (isinstance(each, numbers.Integral) and int(each) >= 0) for each in seed)
        ):
            raise InputError(f"seed must be a whole number from 0 up, or a list of {self._size} such numbers.")
        return [None if each is None else int(each) for each in seed]

    def reset(self, starts: dict[int, Any]) -> VectorStep:
        result = self._client.reset(starts)
        self._ended[list(starts)] = False
        return result

    def send_step(self, actions: object, mode: AutoresetMode) -> None:
        if mode is AutoresetMode.DISABLED and self._ended.any():
            raise InputError(
                f"Environments {np.flatnonzero(self._ended).tolist()} have ended, and autoreset is disabled. "
                'Call reset(options={"reset_mask": terminated | truncated}) first.'
            )
        resetting = self._ended & (mode is AutoresetMode.NEXT_STEP)
        try:
            packed = self._acted.pack_unrounded(actions, ~resetting)
        except MisfitError as error:
            found = str(error).replace("The policy's", "The").removesuffix(" Is it a policy for another environment?")
            raise InputError(found.replace("return ", "give ")) from None
        self._client.send_step(packed, packed.dtype != self._acted.dtype, mode)

    def wait_step(self) -> VectorStep:
        result = self._client.wait_step()
        self._ended = result.terminated | result.truncated
        return result

    def tree(self, batch: Array) -> Any:
        if not batch.dtype.hasobject:
            return self._observed.tree(batch)
        columns = (tuple(each) if each.dtype == object else each.copy() for each in self._observed.columns(batch))
        return nest(self._observed.space, columns)

    def slots_at(self, indices: Indices) -> list[int]:
        listed = range(self._size) if indices is None else indices if isinstance(indices, Iterable) else [indices]
        slots = list(listed)
        if not all(isinstance(slot, numbers.Integral) and -self._size <= slot < self._size for slot in slots):
            raise InputError(f"indices must be whole numbers below {self._size}, not {indices!r}.")
        return [int(slot) % self._size for slot in slots]

    def apply(self, function: Any, argument: Any, indices: Indices = None) -> list[Any]:
        slots = self.slots_at(indices)
        results = self._client.apply(function, dict.fromkeys(slots, argument))
        return [results[slot] for slot in slots]
