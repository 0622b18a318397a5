"""Answers many clients with one policy, in batches, and keeps their recurrent state apart.

In a run, an idle row is between episodes. Here it may be in the middle of one, and a policy that
advances the state of every row would corrupt it. So clients share a batch only if the policy has no
state, or declares `respects_active`. Otherwise each gets a copy of the state, around one shared model.
"""

import copy
import hashlib
import pickle
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium import Space

from rollcast.core.layout import ActionLayout, Layout
from rollcast.policies.interface import Context, Decision, Policy


@dataclass(frozen=True, eq=False)
class Question:
    client: Hashable
    observation: Any
    start: dict[str, Any] | None  # at an episode's first step: its seed, number and case


class _Page:
    """One batch: a policy, and the clients that sit in its rows."""

    def __init__(self, policy: Policy, layout: Layout, rows: int) -> None:
        self.policy, self.observations, self.context = policy, layout.blank(rows), Context(rows)
        self.free = list(reversed(range(rows)))


def _digests(policy: Policy) -> dict[str, bytes]:
    digests = {}
    for name, value in getattr(policy, "__dict__", {}).items():
        try:
            digests[name] = hashlib.sha256(pickle.dumps(value)).digest()
        except Exception:  # a session or a handle: it cannot be copied either
            digests[name] = b""
    return digests


class Batcher:
    def __init__(
        self, build: Callable[..., Policy], observation_space: Space[Any], action_space: Space[Any], rows: int
    ) -> None:
        self._observed, self._acted = Layout(observation_space), ActionLayout(action_space)
        self._policy = build(observation_space, action_space)
        self._pages: list[_Page] = []
        self._seats: dict[Hashable, tuple[_Page, int]] = {}
        declared = getattr(self._policy, "respects_active", False)
        self._shared = self._unchanging_parts(rows if declared else 1)
        stateless = len(self._shared) == len(getattr(self._policy, "__dict__", ()))
        self.rows = rows if stateless or declared else 1

    def _unchanging_parts(self, rows: int) -> list[Any]:
        """Act twice, and see which attributes stay as they were."""
        policy, before = self._policy, _digests(self._policy)
        self._initial = dict(getattr(policy, "__dict__", {}))  # before any state is sized for one row
        page, space = _Page(policy, self._observed, rows), copy.deepcopy(self._observed.space)
        space.seed(0)
        for step in range(2):
            page.context.first[0], page.context.active[0] = step == 0, True
            self._observed.put(page.observations, 0, space.sample())
            policy.act(self._observed.tree(page.observations.copy()), page.context)
        after = _digests(policy)
        return [value for name, value in getattr(policy, "__dict__", {}).items() if before.get(name) == after[name]]

    def _new_page(self) -> _Page:
        policy = copy.copy(self._policy)
        if hasattr(policy, "__dict__"):
            policy.__dict__ = copy.deepcopy(self._initial, {id(part): part for part in self._shared})
        self._pages.append(_Page(policy, self._observed, self.rows))
        return self._pages[-1]

    def leave(self, client: Hashable) -> None:
        if client in self._seats:
            page, row = self._seats.pop(client)
            page.free.append(row)

    def answer(self, questions: list[Question]) -> dict[Hashable, dict[str, Any] | Exception]:
        """At most one question for each client. One that does not fit spoils only its own answer."""
        answers: dict[Hashable, dict[str, Any] | Exception] = {}
        asked: dict[_Page, dict[int, Hashable]] = defaultdict(dict)
        for question in questions:
            try:
                page, row = self._seat(question)
                asked[page][row] = question.client
            except Exception as error:
                answers[question.client] = error
        for page, clients in asked.items():
            try:
                answers |= {clients[row]: answer for row, answer in self._act(page, list(clients)).items()}
            except Exception as error:
                answers |= dict.fromkeys(clients.values(), error)
        return answers

    def _seat(self, question: Question) -> tuple[_Page, int]:
        start = question.start
        if question.client not in self._seats:
            page = next((page for page in self._pages if page.free), None) or self._new_page()
            self._seats[question.client], start = (page, page.free.pop()), start or {}
        page, row = self._seats[question.client]
        self._observed.put_checked(page.observations, row, question.observation)
        if start is not None:
            context = page.context
            context.first[row], context.episodes[row], context.cases[row] = (
                True,
                start.get("episode", -1),
                start.get("case", {}),
            )
            context.rngs.reseed(row, int(start.get("seed", np.random.default_rng().integers(2**32))))
        return page, row

    def _act(self, page: _Page, rows: list[int]) -> dict[int, dict[str, Any]]:
        context = page.context
        context.active[:] = False
        context.active[rows] = True
        try:
            decision = page.policy.act(self._observed.tree(page.observations.copy()), context)
        finally:
            context.first[:] = False
        decision = decision if isinstance(decision, Decision) else Decision(decision)
        actions = self._acted.split(self._acted.pack(decision.actions, context.active))
        extras = {name: np.asarray(values) for name, values in decision.extras.items()}
        return {row: {"actions": actions[row], "extras": {name: extras[name][row] for name in extras}} for row in rows}
