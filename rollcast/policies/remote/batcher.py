"""Answers many clients with one policy, in batches, and keeps their recurrent state apart.

In a run, an idle row is between episodes. Here it may be in the middle of one, and a policy that
advances the state of every row would corrupt it. So unless a policy declares `respects_active`, clients
share its batch only for as long as it shows no state. The call that first changes an attribute is
thrown away, and from then on each client has a copy of the attributes, around one shared model.
"""

import contextlib
import copy
import functools
import math
import pickle
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import Space

from rollcast.data.arrays import as_array
from rollcast.data.layout import ActionLayout, Layout, in_key_order_of
from rollcast.errors import RunError
from rollcast.policies.copying import (
    LARGEST_VARIABLE,
    Copier,
    data_variables,
    looks_like_a_model,
    rehearsal,
    state_digest,
)
from rollcast.policies.interface import Chunk, Context, Decision, Policy, RowError, chunks_by_row
from rollcast.policies.kinds import users_part
from rollcast.private.libraries import write_count
from rollcast.standalone.generators import find_generators, is_generator
from rollcast.standalone.objects import LARGE_BYTES, Variable, walk

WATCHED_CALLS, THOROUGH_CALLS = 200, 20  # in the latter, all that large arrays hold is looked at
FEW_VALUES = 20  # a variable that holds at most this many is watched at every call
MODEL_BYTES = 2**18  # a larger attribute is not pickled at each call. Writes to its arrays and tensors still show
DIGESTED_CALLS = 20  # in which all that such attributes hold is looked at


class VariablesByClient:
    """Watches the calls. A variable that one of them changes is from then on swapped in for each client."""

    def __init__(self, function: object) -> None:
        self._function = function
        variables = data_variables(function) if function else []
        self._watched = [
            (variable, _copier(variable.get()).copy())
            for variable in variables
            if not (looks_like_a_model(variable.get()) or is_generator(variable.get()))
        ]
        self._calls_to_watch = WATCHED_CALLS
        self.changing: list[tuple[Variable, Copier]] = []  # each with the value that an episode starts from
        self._values: dict[Hashable, dict[int, Any]] = {}  # by client, then by place in that list

    def forget(self, client: Hashable) -> None:
        """Its episode is over."""
        self._values.pop(client, None)

    @contextlib.contextmanager
    def of(self, client: Hashable, call_again: Callable[[], object]) -> Iterator[None]:
        """For one call. `call_again` makes it anew, on a copy of the policy as it was built."""
        values = self._values.setdefault(client, {})
        for place, (variable, first) in enumerate(self.changing):
            variable.set(values[place] if place in values else first.copy())
        before = [self._digest(variable.get()) for variable, _ in self._watched]
        try:
            yield
        finally:
            self._note_changes(before, call_again)
            values |= {place: variable.get() for place, (variable, _) in enumerate(self.changing)}

    def _digest(self, value: object) -> list[Any]:
        is_thorough = self._calls_to_watch > WATCHED_CALLS - THOROUGH_CALLS
        return state_digest([value], LARGEST_VARIABLE if is_thorough else LARGE_BYTES)

    def _note_changes(self, before: list[Any], call_again: Callable[[], object]) -> None:
        watched, self._watched = self._watched, []
        has_loaded = any(first is None and _holds_model(variable.get()) for variable, first in watched)
        for (variable, first), digest in zip(watched, before, strict=True):
            if _holds_model(variable.get()):
                continue  # a call has loaded it, and all clients share it
            if self._digest(variable.get()) != digest:
                if has_loaded and not self._changes_again(variable, first, call_again):
                    continue  # it was loaded along with the model
                self.changing.append((variable, _copier(first)))
            elif self._calls_to_watch > 0 or len(digest) <= FEW_VALUES:
                self._watched.append((variable, first))
        self._calls_to_watch -= 1

    def _changes_again(self, variable: Variable, first: object, call: Callable[[], object]) -> bool:
        """Whether a call changes the variable from its `first` value, now that the model is loaded."""
        with rehearsal(self._function):
            variable.set(_copier(first).copy())
            before = self._digest(variable.get())
            with contextlib.suppress(Exception):
                call()
            return self._digest(variable.get()) != before
        return True


def _copier(value: object) -> Copier:
    copier = Copier(value, LARGEST_VARIABLE)
    for _, generator in find_generators(value):
        copier.share(generator)  # a copy would give each episode the same numbers
    return copier


def _holds_model(value: object) -> bool:
    return any(map(looks_like_a_model, value.values() if isinstance(value, dict) else [value]))


def error_for_client(error: BaseException) -> Exception:
    """What a policy has raised, in a form that its client is told of."""
    cause = (error.__cause__ or error) if isinstance(error, RowError) else error
    return cause if isinstance(cause, Exception) else RunError(f"The policy raised {cause!r}.")


@dataclass(frozen=True, eq=False)
class ActionRequest:
    """One client's request for an action."""

    client: Hashable
    observation: Any
    start: dict[str, Any] | None  # at an episode's first step: its seed, number and case
    prompt: str | None = None


class _Batch:
    """One batch: a copy of the policy, with a row for each of its clients."""

    def __init__(self, policy: Policy, layout: Layout, rows: int) -> None:
        self.policy = policy
        self.observations = layout.blank(rows)
        self.context = Context(rows)
        self.context.given_observations = self.given = list[Any]([None] * rows)
        self.free = list(reversed(range(rows)))
        self.tensors = [value for _, value in walk(policy) if hasattr(type(value), "is_inference")]


def _pickled(value: object) -> bytes | None:
    try:
        return pickle.dumps(value)
    except Exception:  # a session or a handle: it cannot be copied either
        return None


def _attributes(policy: Policy) -> dict[str, Any]:
    return dict(getattr(policy, "__dict__", {}))


class Batcher:
    """Answers many clients' requests with batched calls of a policy."""

    def __init__(
        self, build: Callable[..., Policy], observation_space: Space[Any], action_space: Space[Any], rows: int
    ) -> None:
        self._observed = Layout(observation_space)
        self._acted = ActionLayout(action_space)
        self._policy, self._rows = build(observation_space, action_space), rows
        self._variables = VariablesByClient(users_part(self._policy))  # each batch is a client there
        self._batches: list[_Batch] = []
        self._client_rows: dict[Hashable, tuple[_Batch, int]] = {}
        sizes = {name: _pickled(value) for name, value in _attributes(self._policy).items()}
        self._model = {name for name, data in sizes.items() if data is None or len(data) > MODEL_BYTES}
        self._watching = not getattr(self._policy, "respects_active", False)

        # While it is watched, large arrays are read-only, which is how a write to one shows.
        self._copier = Copier(self._policy) if self._watching else Copier(self._policy, largest_array=math.inf)
        self._shares_arrays, self._calls_to_digest = self._watching, DIGESTED_CALLS

    def _state(self, batch: _Batch) -> Any:
        """None if it cannot be known."""
        attributes = _attributes(batch.policy).items()
        small = _pickled([(name, id(value) if name in self._model else value) for name, value in attributes])
        large = [value for name, value in attributes if name in self._model and self._calls_to_digest > 0]
        writes = list(map(write_count, batch.tensors))
        return small and (small, writes, state_digest(large), len(self._variables.changing))

    def _new_batch(self) -> _Batch:
        """With a copy of the policy as it was built."""
        self._batches.append(_Batch(self._copier.copy(), self._observed, self._rows))
        return self._batches[-1]

    def _separate(self) -> None:
        """Give each client a batch of its own. No state is lost, as there was none until now."""
        for batch in self._batches:
            self._variables.forget(batch)
        self._watching, self._rows, self._batches = False, 1, []
        for client, (old, row) in self._client_rows.items():
            new = self._new_batch()
            new.observations[0], new.given[0] = old.observations[row], old.given[row]
            for name in ("first", "episodes", "cases", "rngs"):
                getattr(new.context, name)[0] = getattr(old.context, name)[row]
            new.context.rngs.seeds[0] = old.context.rngs.seeds[row]
            self._client_rows[client] = new, new.free.pop()

    def leave(self, client: Hashable) -> None:
        if client in self._client_rows:
            batch, row = self._client_rows.pop(client)
            batch.free.append(row)

    def answer(self, requests: list[ActionRequest]) -> dict[Hashable, dict[str, Any] | Exception]:
        """At most one request for each client. An invalid one gets an error, and the others get their actions."""
        answers: dict[Hashable, dict[str, Any] | Exception] = {}
        for request in requests:
            try:
                self._put_in_row(request)
            except Exception as error:
                answers[request.client] = error
        most = self._rows  # clients in one call
        while waiting := [request.client for request in requests if request.client not in answers]:
            batch = self._client_rows[waiting[0]][0]
            together = [client for client in waiting if self._client_rows[client][0] is batch][:most]
            clients = {self._client_rows[client][1]: client for client in together}
            before = self._watching and self._state(batch)
            generators = batch.context.rngs.saved(clients)
            saved = self._saved_attributes(batch.policy) if len(clients) > 1 and not self._watching else None
            failed = False
            try:
                with self._variables.of(batch, functools.partial(self._act_anew, batch, list(clients))):
                    found: dict[int, Any] = self._act(batch, list(clients))
            except (Exception, SystemExit) as error:
                found, failed = dict.fromkeys(clients, error_for_client(error)), True
            wrote_to_array = failed and self._shares_arrays and "read-only" in str(next(iter(found.values())))
            has_changed = self._watching and (before is None or before != self._state(batch))
            self._calls_to_digest -= 1
            if wrote_to_array:
                self._copier = Copier(self._policy, largest_array=math.inf)
                self._shares_arrays = False
            if wrote_to_array or has_changed:
                batch.context.rngs.restore(generators)
                self._separate()
            elif failed and len(clients) > 1:  # it is undone and made for each alone, to find which request failed
                batch.context.rngs.restore(generators)
                if saved is not None:
                    vars(batch.policy).clear()
                    vars(batch.policy).update(saved)
                most = 1
            else:
                batch.context.first[list(clients)] = False
                answers |= {clients[row]: answer for row, answer in found.items()}
        return answers

    def _saved_attributes(self, policy: Policy) -> dict[str, Any] | None:
        """A copy of the state of a policy that respects `active`. An array with an entry for each row is no model."""
        attributes = _attributes(policy)
        shared = {
            id(value): value
            for name, value in attributes.items()
            if looks_like_a_model(value) or (name in self._model and self._rows not in getattr(value, "shape", ()))
        }
        try:
            return copy.deepcopy(attributes, shared) if attributes else None
        except Exception:  # such as a tensor in the middle of a graph, which is replaced at each call and never changed
            return attributes

    def _put_in_row(self, request: ActionRequest) -> None:
        start = request.start
        if request.client not in self._client_rows:
            batch = next((batch for batch in self._batches if batch.free), None) or self._new_batch()
            self._client_rows[request.client] = (batch, batch.free.pop())
            start = start or {}
        batch, row = self._client_rows[request.client]
        self._observed.put_checked(batch.observations, row, request.observation)
        if self._observed.nested:
            cast = self._observed.row(self._observed.tree(batch.observations[row : row + 1]), 0)
            batch.given[row] = in_key_order_of(request.observation, cast)
        if start is not None:
            if self._rows == 1:
                self._variables.forget(batch)
            context = batch.context
            episode, case = start.get("episode", -1), start.get("case", {})
            context.first[row], context.episodes[row], context.cases[row] = True, episode, case
            context.rngs.reseed(row, int(start.get("seed", np.random.default_rng().integers(2**32))))
        if request.prompt is not None:
            batch.context.cases[row] = {**batch.context.cases[row], "prompt": request.prompt}

    def _act_anew(self, batch: _Batch, rows: list[int]) -> None:
        new = _Batch(self._copier.copy(), self._observed, len(batch.given))
        new.observations[:], new.given[:], new.context.cases[:] = batch.observations, batch.given, batch.context.cases
        new.context.first[:] = True
        self._act(new, rows)

    def _act(self, batch: _Batch, rows: list[int]) -> dict[int, dict[str, Any]]:
        context = batch.context
        context.active[:] = False
        context.active[rows] = True
        observations = self._observed.blank(len(context.active))  # as in a run, so an idle client affects no other
        observations[rows] = batch.observations[rows]
        decision = batch.policy.act(self._observed.tree(observations), context)
        decision = decision if isinstance(decision, Decision) else Decision(decision)
        layout = self._acted
        extras = {name: as_array(values) for name, values in decision.extras.items()}
        answers: dict[int, dict[str, Any]] = {
            row: {"extras": {name: extras[name][row] for name in extras}} for row in rows
        }
        if not isinstance(decision.actions, Chunk):
            actions = layout.split(layout.pack(decision.actions, context.active))
            return {row: {"actions": actions[row], **answers[row]} for row in rows}
        for row, chunk in chunks_by_row(decision, layout, context.active).items():
            packed = layout.pack_chunk(chunk)
            answers[row] |= {"actions": layout.split(packed) if layout.nested else packed, "is_chunk": True}
        return answers
