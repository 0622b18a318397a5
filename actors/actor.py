"""The rollout actor. It only moves messages: playing, probing and replay live beside it."""

import threading
from pathlib import Path

from rollcast.actors import inspection
from rollcast.actors.messages import Assignment, Findings, Order, Report
from rollcast.actors.player import Player, Terms
from rollcast.actors.replay import Replayer
from rollcast.actors.slots import Slots
from rollcast.actors.vector_slots import open_slots
from rollcast.actors.watchdog import watchdog
from rollcast.core.jobs import Group
from rollcast.core.records import Ticket, Video
from rollcast.core.transitions import Transitions
from rollcast.envs.headless import prepare_rendering
from rollcast.policies.interface import Policy
from rollcast.policies.source import PolicySource


class Actor:
    """Plays one group at a time, and keeps its environments and policy while they fit the next."""

    def __init__(self, terms: Terms) -> None:
        prepare_rendering()
        self.stopping = threading.Event()
        self._terms = terms
        self._assignments: dict[int, Assignment] = {}
        self._request = -1
        self._player: Player | None = None
        self._policy: tuple[object, Policy] | None = None
        self._replayer = Replayer(self.stopping)

    def guard(self, last_words: Path) -> None:
        """Called only on an actor that has a process of its own."""
        watchdog.start(self._terms.settings.hang_timeout, last_words)

    def assign(self, assignment: Assignment) -> None:
        self._assignments[assignment.group.number] = assignment

    def measure(self, assignment: Assignment) -> Group:
        return inspection.measure(assignment, self._terms.settings)

    def try_policy(self, assignment: Assignment) -> None:
        with watchdog.watching():
            inspection.try_policy(assignment, lambda slots: self._policy_for(assignment.policy, slots), self._terms)

    def choose_capture(self, assignment: Assignment) -> Findings:
        with watchdog.watching():
            return inspection.choose_capture(assignment, self._terms.settings)

    def play(self, order: Order) -> tuple[Report, Transitions | None]:
        player = self._player
        if order.jobs and (not player or (order.request, order.jobs.group) != (self._request, player.group.number)):
            player = self._player = self._next_player(self._assignments[order.jobs.group], order.transitions)
            self._request = order.request
        assert player, "the first order of a request brings jobs"
        if order.jobs:
            player.take(order.jobs)
        with watchdog.watching():
            player.play(order.seconds)
            return player.report()

    def _next_player(self, assignment: Assignment, sending: bool) -> Player:
        group, slots = assignment.group, None
        render = group.capture == "live" and self._terms.settings.wants_videos and not group.render_problem
        if last := self._player:
            last.abandon()
            if (last.group.construction, last.group.width, last.slots.render) == (
                group.construction,
                group.width,
                render,
            ):
                slots, last.slots.group = last.slots, group
            else:
                last.slots.close()
        slots = slots or open_slots(assignment.env, group, render)
        return Player(slots, self._policy_for(assignment.policy, slots), self._terms, sending)

    def _policy_for(self, source: PolicySource | None, slots: Slots) -> Policy:
        assert source, "only replay goes without a policy"
        spaces = slots.observation_layout.space, slots.action_layout.space
        key = source.name, source.checksum, slots.group.policy_label, slots.group.width, repr(spaces)
        if self._policy is None or self._policy[0] != key:
            self._close_policy()
            with watchdog.watching(False):
                self._policy = key, source.build(*spaces)
        return self._policy[1]

    def film(self, ticket: Ticket) -> Video:
        with watchdog.watching():
            return self._replayer.film(self._assignments[ticket.group], ticket)

    def close(self) -> None:
        self._replayer.close()
        if self._player:
            self._player.abandon()
            self._player.slots.close()
        self._close_policy()

    def _close_policy(self) -> None:
        if self._policy and hasattr(self._policy[1], "close"):
            self._policy[1].close()
        self._policy = None
