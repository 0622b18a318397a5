"""Plays chunks of actions, and asks the policy only for the slots that need more."""

from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, Protocol

import numpy as np

from rollcast.actors.action_plan import ActionPlan
from rollcast.actors.batches.interface import EnvBatch
from rollcast.actors.observer import Images, Observer
from rollcast.actors.watchdog import watchdog
from rollcast.core.actions import MisfitError
from rollcast.core.arrays import widened
from rollcast.core.errors import RunError
from rollcast.core.records import Array
from rollcast.policies.interface import Answer, Context, RowError


class AskedPolicy(Protocol):
    """A policy that is asked row by row, and answers later: a ServedPolicy, or LocalRequests."""

    def ask(self, row: int, observation: Any, context: Context) -> None: ...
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
        for slot in stepping if self._renders_every_step else ():
            self._for_slot(slot, self._images_of, slot)
        actions = self._idle_actions.copy()
        self.step_images = {slot: self._images.pop(slot) for slot in stepping if slot in self._images}
        for slot in stepping:
            actions[slot], extras = plans[slot].take_action()
            if extras and extras is not self._shown_extras.get(slot):
                self._show_extras(slot, extras)
        return actions, self._extras, waiting

    def _for_slot(self, slot: int, function: Callable[..., Any], *args: Any) -> Any:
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
        self._policy.ask(slot, self._observer.combine(self._batch.observations[slot : slot + 1], images), self._context)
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
