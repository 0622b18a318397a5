"""Plays chunks of actions, and asks the policy only for the slots that need more."""

import copy
from collections import deque
from collections.abc import Callable, Iterable
from time import perf_counter
from typing import Any, Protocol

import numpy as np

from rollcast.actors.observer import Images, Observer
from rollcast.data.arrays import as_array, widened
from rollcast.data.groups import FIRST_RULES
from rollcast.data.layout import ActionLayout, Layout, MisfitError, in_form_of, in_key_order_of
from rollcast.data.records import Array, Requests
from rollcast.envs.batch import EnvBatch
from rollcast.errors import RunError
from rollcast.policies.interface import Answer, Context, Decision, RowError, chunks_by_row
from rollcast.runtime.watchdog import watchdog


class ActionPlan:
    """A reply takes effect `latency` steps after its request, and the last chunk is played meanwhile.

    The next request goes out as late as it can for its reply to follow on from that chunk. If the chunk is too short
    for that, its last action is repeated. An episode's first reply is not delayed, since there is no chunk yet.
    """

    def __init__(self, latency: int) -> None:
        self._latency, self.step = latency, 0
        self._actions: deque[Any] = deque()
        self._last_action: Any = None
        self._asked_at = -1
        self._due_at: int | None = None  # the step at which the open request's reply takes effect
        self._reply: tuple[Any, Any] | None = None
        self.extras: Any = None  # the policy's extras that came with the current chunk
        self._requests, self._replies, self._seconds = 0, 0, 0.0

    @property
    def wants_request(self) -> bool:
        return self._due_at is None and self._asked_at != self.step and len(self._actions) <= self._latency

    @property
    def is_waiting(self) -> bool:
        """Whether it cannot step until a reply comes."""
        return self._due_at is not None and self._due_at <= self.step

    @property
    def requests(self) -> Requests:
        return Requests(self._requests, self._seconds / max(1, self._replies))

    def note_request(self) -> None:
        self._asked_at, self._requests = self.step, self._requests + 1
        self._due_at = self.step + (0 if self._last_action is None else self._latency)

    def note_reply(self, actions: object, extras: object, seconds: float) -> None:
        self._reply, self._replies, self._seconds = (actions, extras), self._replies + 1, self._seconds + seconds
        self._adopt_reply()

    def _adopt_reply(self) -> None:
        if self._reply and self.is_waiting:
            self._actions, self.extras = deque(self._reply[0]), self._reply[1]
            self._reply = self._due_at = None

    def take_action(self) -> tuple[Any, Any]:
        """The action for this step, and its extras."""
        self._last_action, extras = self._actions.popleft() if self._actions else self._last_action, self.extras
        self.step += 1
        self._adopt_reply()
        return self._last_action, extras

    def discard(self) -> None:
        """Forgets what earlier weights chose. The next request is like an episode's first."""
        self._actions.clear()
        self._asked_at, self._last_action, self._reply, self._due_at = -1, None, None, None


class AskedPolicy(Protocol):
    """A policy that is asked row by row, and answers later: a ServedPolicy, or LocalRequests."""

    def ask(self, row: int, observation: object, context: Context) -> None: ...
    def answers(self, wait: bool) -> list[Answer]: ...
    def cancel(self, row: int, is_over: bool = True) -> None: ...


class ChunkPlayer:
    """Gives each batch step's actions from the slots' chunks, and asks the policy for new chunks.

    A slot that waits for a reply stands still while the others step, unless all must step `in_lockstep`.
    """

    def __init__(
        self,
        policy: AskedPolicy,
        batch: EnvBatch,
        observer: Observer,
        context: Context,
        latency: int,
        in_lockstep: bool,
        renders_every_step: bool,
    ) -> None:
        self._policy, self._batch, self._observer, self._context = policy, batch, observer, context
        self._latency, self._in_lockstep, self._renders_every_step = latency, in_lockstep, renders_every_step
        self.step_images: dict[int, Images] = {}  # by slot: those that were rendered for the latest step
        self.plans: dict[int, ActionPlan] = {}  # by slot
        self._answers: deque[Answer] = deque()  # at most one for each slot
        self._images: dict[int, Images] = {}  # by slot, of its present state
        self._extras: dict[str, Array] = {}
        self._shown_extras: dict[int, Any] = {}  # by slot: those that are in `_extras`
        self._idle_actions = batch.action_layout.blank(batch.group.width)

    def begin(self, slot: int) -> None:
        self.end(slot)
        self.plans[slot] = ActionPlan(self._latency)

    def end(self, slot: int) -> None:
        if self.plans.pop(slot, None):
            self._cancel(slot)

    def _cancel(self, slot: int, is_over: bool = True) -> None:
        self._policy.cancel(slot, is_over)
        self._images.pop(slot, None)
        self._answers = deque(answer for answer in self._answers if answer.row != slot)

    def discard_plans(self) -> None:
        for slot, plan in self.plans.items():
            plan.discard()
            self._cancel(slot, is_over=False)

    def adopt(self, answers: Iterable[Answer]) -> None:
        """Takes over from a policy that has just given its first chunks, in a call for all its rows."""
        for answer in answers:
            self.begin(answer.row)
            self.plans[answer.row].note_request()
            self._answers.append(answer)

    def next_step(self) -> tuple[Array, dict[str, Array], list[int]]:
        """The actions and extras of all slots, and the slots that must not step. Raises RowError for one slot."""
        plans = self.plans
        self._take_answers(wait=False)
        while True:
            for slot, plan in plans.items():
                if plan.wants_request:
                    self._ask(slot, plan)
            waiting = [slot for slot, plan in plans.items() if plan.is_waiting]
            if not waiting or (len(waiting) < len(plans) and not self._in_lockstep):
                break
            self._take_answers(wait=True)
        stepping = [slot for slot, plan in plans.items() if not plan.is_waiting]
        if self._renders_every_step:
            for slot in stepping:
                self._for_slot(slot, self._images_of, slot)
        actions = self._idle_actions.copy()
        self.step_images = {slot: self._images.pop(slot) for slot in stepping if slot in self._images}
        for slot in stepping:
            actions[slot], extras = plans[slot].take_action()
            if extras and extras is not self._shown_extras.get(slot):
                self._show_extras(slot, extras)
        return actions, self._extras, waiting

    def _for_slot(self, slot: int, function: Callable[..., object], *args: object) -> Any:
        try:
            return function(*args)
        except (RunError, MisfitError) as error:
            raise RowError(slot) from error

    def _images_of(self, slot: int) -> Images:
        if slot not in self._images:
            self._images[slot] = self._observer.images(slot)
        return self._images[slot]

    def _ask(self, slot: int, plan: ActionPlan) -> None:
        images = self._for_slot(slot, self._images_of, slot)
        batch = self._batch
        observation = self._observer.combine(batch.observations[slot : slot + 1], images)
        if batch.given_observations and batch.group.rules != FIRST_RULES:
            observation = in_key_order_of(batch.given_observations[slot], observation)
        self._policy.ask(slot, observation, self._context)
        plan.note_request()

    def _take_answers(self, wait: bool) -> None:
        self._answers.extend(self._policy.answers(wait and not self._answers))
        while self._answers:
            row, actions, extras, seconds, error = self._answers.popleft()
            watchdog.beats += 1
            if error:
                raise RowError(row) from error
            chunk = self._for_slot(row, self._batch.action_layout.pack_chunk, actions)
            self.plans[row].note_reply(chunk, extras, seconds)

    def _show_extras(self, slot: int, extras: dict[str, Any]) -> None:
        self._shown_extras[slot] = extras
        for name, value in extras.items():
            value, column = np.asarray(value), self._extras.get(name)
            if column is None or column.shape[1:] != value.shape:
                column = np.zeros((self._batch.group.width, *value.shape), value.dtype)
            self._extras[name] = widened(column, value)
            self._extras[name][slot] = value


class LocalRequests:
    """An AskedPolicy for a local policy.

    The policy is called only once the ChunkPlayer has to wait. Unless slots step in lockstep, all have asked by then.
    """

    def __init__(self, call: Callable[[Any], Any], observed: Layout, acted: ActionLayout, context: Context) -> None:
        """`call` gives the policy a batch of observations, with that context."""
        self._call, self._observed, self._acted, self._context = call, observed, acted, context
        self._requests: dict[int, tuple[Any, Any, Any]] = {}  # by row: an observation, its given form, its info

    def ask(self, row: int, observation: object, context: Context) -> None:
        given = in_form_of(context.given_observations[row], observation) if context.given_observations else observation
        self._requests[row] = observation, given, copy.copy(context.infos[row])

    def cancel(self, row: int, is_over: bool = True) -> None:
        self._requests.pop(row, None)

    def answers(self, wait: bool) -> list[Answer]:
        if not wait:
            return []
        context, width = self._context, len(self._context.active)
        latest = context.active, context.infos, context.given_observations
        observations = self._observed.blank(width)
        infos, forms = list[Any]([{}] * width), list[Any]([None] * width)
        for row, (observation, given, info) in self._requests.items():
            infos[row], forms[row] = info, given
            self._observed.put(observations, row, observation)
        context.active = np.isin(np.arange(width), list(self._requests))
        context.infos, context.given_observations = infos, forms
        try:
            began = perf_counter()
            answers = self.read(self._call(self._observed.tree(observations)), perf_counter() - began)
        finally:
            context.active, context.infos, context.given_observations = latest
        self._requests.clear()
        return answers

    def read(self, result: object, seconds: float) -> list[Answer]:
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
