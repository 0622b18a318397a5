"""Gathers the requests for a policy in this process, and answers them all with one batched call."""

import copy
from collections.abc import Callable
from time import perf_counter
from typing import Any

import numpy as np

from rollcast.core.actions import ActionLayout, MisfitError
from rollcast.core.arrays import as_array
from rollcast.core.layout import Layout
from rollcast.policies.chunks import chunks_by_row
from rollcast.policies.interface import Answer, Context, Decision


class LocalRequests:
    """An AskedPolicy for a local policy.

    The policy is called only once the ChunkPlayer has to wait. Unless slots step in lockstep, all have asked by then.
    """

    def __init__(self, call: Callable[[Any], Any], observed: Layout, acted: ActionLayout, context: Context) -> None:
        """`call` gives the policy a batch of observations, with that context."""
        self._call, self._observed, self._acted, self._context = call, observed, acted, context
        self._requests: dict[int, tuple[Any, Any]] = {}  # by row: an observation and its info

    def ask(self, row: int, observation: Any, context: Context) -> None:
        self._requests[row] = observation, copy.copy(context.infos[row])

    def cancel(self, row: int, is_over: bool = True) -> None:
        self._requests.pop(row, None)

    def answers(self, wait: bool) -> list[Answer]:
        if not wait:
            return []
        context, width = self._context, len(self._context.active)
        playing, latest_infos = context.active, context.infos
        observations, infos = self._observed.blank(width), list[Any]([{}] * width)
        for row, (observation, info) in self._requests.items():
            infos[row] = info
            self._observed.put(observations, row, observation)
        context.active, context.infos = np.isin(np.arange(width), list(self._requests)), infos
        try:
            began = perf_counter()
            answers = self.read(self._call(self._observed.tree(observations)), perf_counter() - began)
        finally:
            context.active, context.infos = playing, latest_infos
        self._requests.clear()
        return answers

    def read(self, result: Any, seconds: float) -> list[Answer]:
        """An answer for each active row, from what the policy returned."""
        active = self._context.active
        extras = checked_extras(result.extras, len(active)) if isinstance(result, Decision) else {}
        self._context.first[active] = False
        return [
            Answer(row, actions, {name: values[row] for name, values in extras.items()}, seconds)
            for row, actions in chunks_by_row(result, self._acted, active).items()
        ]


def checked_extras(extras: Any, width: int) -> dict[str, Any]:
    """Copies the policy's extras as arrays, and checks that each has a row for every slot."""
    arrays = {name: as_array(values).copy() for name, values in extras.items()}
    for name, values in arrays.items():
        if values.shape[:1] != (width,):
            raise MisfitError(f"The policy's extra {name!r} has shape {values.shape}. Give it one row for each slot.")
    return arrays
