"""Gives each client of a served function its own state in closures, globals and class attributes."""

import contextlib
from collections.abc import Hashable, Iterator
from typing import Any

from rollcast.policies.copying import LARGEST_VARIABLE, Copier, data_variables, looks_like_a_model
from rollcast.policies.state_digest import state_digest
from rollcast.standalone.generators import is_generator
from rollcast.standalone.objects import LARGE_BYTES, Variable

WATCHED_CALLS, THOROUGH_CALLS = 200, 20  # in the latter, all that large arrays hold is looked at


class VariablesByClient:
    """Watches the first calls. A variable that one of them changes is from then on swapped in for each client."""

    def __init__(self, function: Any) -> None:
        variables = data_variables(function) if function else []
        self._watched = [
            (variable, _copier(variable.get()).copy())
            for variable in variables
            if not (looks_like_a_model(variable.get()) or is_generator(variable.get()))
        ]
        self._calls_to_watch = WATCHED_CALLS
        self._changing: list[tuple[Variable, Copier]] = []  # each with the value that an episode starts from
        self._values: dict[Hashable, dict[int, Any]] = {}  # by client, then by place in that list

    def forget(self, client: Hashable) -> None:
        """Its episode is over."""
        self._values.pop(client, None)

    @contextlib.contextmanager
    def of(self, client: Hashable) -> Iterator[None]:
        values = self._values.setdefault(client, {})
        for place, (variable, first) in enumerate(self._changing):
            variable.set(values[place] if place in values else first.copy())
        before = [self._digest(variable.get()) for variable, _ in self._watched]
        try:
            yield
        finally:
            self._note_changes(before)
            values |= {place: variable.get() for place, (variable, _) in enumerate(self._changing)}

    def _digest(self, value: Any) -> list[Any]:
        is_thorough = self._calls_to_watch > WATCHED_CALLS - THOROUGH_CALLS
        return state_digest([value], LARGEST_VARIABLE if is_thorough else LARGE_BYTES)

    def _note_changes(self, before: list[Any]) -> None:
        watched, self._watched = self._watched, []
        for (variable, first), digest in zip(watched, before, strict=True):
            now = variable.get()
            if any(map(looks_like_a_model, now.values() if isinstance(now, dict) else [now])):
                continue  # a call has loaded it, and all clients share it
            if self._digest(now) != digest:
                self._changing.append((variable, _copier(first)))
            elif self._calls_to_watch > 0:
                self._watched.append((variable, first))
        self._calls_to_watch -= 1


def _copier(value: Any) -> Copier:
    return Copier(value, LARGEST_VARIABLE)
