"""Plays a recorded episode again from its seed and actions, and checks that it is the same episode."""

import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TypeVar

import numpy as np

from rollcast.actors.camera import shoot, start_video
from rollcast.actors.messages import Assignment
from rollcast.actors.slots import Slots
from rollcast.core.errors import RunError, brief
from rollcast.core.records import Array, Ticket, Video

T = TypeVar("T")


class DivergedError(RunError):
    def __init__(self, what: str) -> None:
        super().__init__(
            f"The replay differs from the episode that was played: {what}. If the environment is unchanged, it does "
            "not repeat from a seed. Where state survives reset(), scores suffer too: run with --capture fresh. "
            "Otherwise use --capture live."
        )


class Replayer:
    """Keeps one environment from one replay to the next, where the group allows it."""

    def __init__(self, stopping: threading.Event) -> None:
        self._stopping = stopping
        self._slots: Slots | None = None

    def film(self, assignment: Assignment, ticket: Ticket) -> Video:
        began = time.perf_counter()
        try:
            video = self._attempt(self._film, assignment, ticket, render=True)
        except Exception as error:
            video = Video(ticket.episode, problem=brief(error))
        return replace(video, seconds=time.perf_counter() - began)

    def observe(self, assignment: Assignment, ticket: Ticket) -> tuple[Slots, Array]:
        """The T + 1 observations, with the slots whose layouts explain them."""

        def gather(slots: Slots, ticket: Ticket) -> tuple[Slots, Array]:
            return slots, np.concatenate([slots.observations.copy() for _ in self._steps(slots, ticket)])

        return self._attempt(gather, assignment, ticket, render=False)

    def _attempt(self, use: Callable[[Slots, Ticket], T], assignment: Assignment, ticket: Ticket, render: bool) -> T:
        group = replace(assignment.group, width=1)
        if self._slots and (self._slots.group, self._slots.render) == (group, render):
            try:
                return use(self._slots, ticket)
            except DivergedError:
                pass  # state may have survived a reset: a new environment has none
        self.close()
        self._slots = Slots(assignment.env, group, render)
        return use(self._slots, ticket)

    def _film(self, slots: Slots, ticket: Ticket) -> Video:
        writer = start_video(slots, 0)
        try:
            for _ in self._steps(slots, ticket):
                writer.add(shoot(slots, 0))
            return Video(ticket.episode, writer.finish(), frames=writer.frames)
        finally:
            writer.discard()

    def _steps(self, slots: Slots, ticket: Ticket) -> Iterator[int]:
        """Pauses after the reset and after each step."""
        trace, length = ticket.trace, len(ticket.trace.rewards)
        if trace.actions.shape[1:] != slots.action_layout.shape:
            raise DivergedError("the action space is another")
        actions = trace.actions.astype(slots.action_layout.dtype)
        slots.reset(0, ticket.seed, ticket.index)
        yield 0
        for step in range(length):
            if self._stopping.is_set():
                raise RunError("The run was stopped.")
            (reward,), ends = slots.step((0,), actions[step : step + 1])
            if ends and ends[0].error:
                raise DivergedError(f"step {step} raised {brief(ends[0].error)}")
            if reward != float(trace.rewards[step]):
                raise DivergedError(f"step {step} gave the reward {reward}, not {trace.rewards[step]}")
            if bool(ends) != (step == length - 1):
                raise DivergedError(f"it does not end after {length} steps")
            yield step + 1
        layout = slots.observation_layout
        if not layout.alike(layout.fingerprints(slots.observations)[0], trace.fingerprints[0]):
            raise DivergedError("the last observation is another")

    def close(self) -> None:
        if self._slots:
            self._slots.close()
        self._slots = None
