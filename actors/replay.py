"""Plays a recorded episode again from its seed and actions, and checks that it is the same episode."""

import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple, TypeVar

import numpy as np

from rollcast.actors.camera import Camera, Moment
from rollcast.actors.messages import Assignment
from rollcast.actors.slots import Slots
from rollcast.actors.take import Take
from rollcast.core.errors import RunError, brief
from rollcast.core.layout import Layout
from rollcast.core.records import Array, Ticket, Video

T = TypeVar("T")
DRIVEN = 'A replay knows nothing of set_attr, call or options for reset: give make_vec capture="live".'


class DivergedError(RunError):
    def __init__(self, what: str) -> None:
        self.finding = f"The replay differs from the episode that was played: {what}."
        super().__init__(
            f"{self.finding} If the environment is unchanged, it does "
            "not repeat from a seed. Where state survives reset(), scores suffer too: run with --capture fresh. "
            "Otherwise use --capture live."
        )


class Replayed(NamedTuple):
    observation_layout: Layout
    action_layout: Layout
    observations: Array  # (T + 1, ...)
    actions: Array  # (T, ...)


def _actions(slots: Slots, ticket: Ticket) -> Array:
    """In the type that the environment got. A vector environment passes float64 on, whatever the space says."""
    actions, layout = ticket.trace.actions, slots.action_layout
    if actions.shape[1:] != layout.shape:
        raise DivergedError("the action space is another")
    return actions if actions.dtype == np.float64 else actions.astype(layout.dtype)


class Replayer:
    """Keeps one environment from one replay to the next, where the group allows it."""

    def __init__(self, stopping: threading.Event) -> None:
        self._stopping = stopping
        self._slots: Slots | None = None

    def film(self, assignment: Assignment, ticket: Ticket, camera: Camera) -> Video:
        try:
            return self._attempt(lambda slots: self._film(slots, ticket, camera), assignment, render=True)
        except DivergedError as error:
            return Video(ticket.episode, problem=str(error) if assignment.group.seeded else f"{error.finding} {DRIVEN}")
        except Exception as error:
            return Video(ticket.episode, problem=brief(error))

    def observe(self, assignment: Assignment, ticket: Ticket) -> Replayed:
        def gather(slots: Slots) -> Replayed:
            observations = np.concatenate([slots.observations.copy() for _ in self._steps(slots, ticket)])
            return Replayed(slots.observation_layout, slots.action_layout, observations, _actions(slots, ticket))

        return self._attempt(gather, assignment, render=False)

    def _attempt(self, use: Callable[[Slots], T], assignment: Assignment, render: bool) -> T:
        group = replace(assignment.group, width=1, seeded=True)
        if self._slots and (self._slots.group, self._slots.render) == (group, render):
            try:
                return use(self._slots)
            except DivergedError:
                pass  # state may have survived a reset: a new environment has none
        self.close()
        self._slots = Slots(assignment.env, group, render)
        return use(self._slots)

    def _film(self, slots: Slots, ticket: Ticket, camera: Camera) -> Video:
        take, moment, rewards = Take(camera, slots.env(0)), Moment(ticket.episode), ticket.trace.rewards
        try:
            for step in self._steps(slots, ticket):
                if step:
                    moment.advance(float(rewards[step - 1]), slots.infos[0])
                if ticket.maps is not None and camera.look.overlay:
                    moment.map = ticket.maps[min(step, len(rewards) - 1)]
                if step % camera.look.frame_every == 0 or step == len(rewards):
                    take.add(lambda: camera.frame(slots, 0, moment))
                if take.problem:
                    break
            return take.finish(ticket.episode)
        finally:
            take.discard()

    def _steps(self, slots: Slots, ticket: Ticket) -> Iterator[int]:
        """Pauses after the reset and after each step."""
        trace, length, actions = ticket.trace, len(ticket.trace.rewards), _actions(slots, ticket)
        if ticket.seed is not None:
            slots.reset(0, ticket.seed, ticket.index)
        elif trace.generators is not None and trace.generators.any():
            slots.resume(0, trace.generators[0].tolist(), ticket.index)
        else:
            raise DivergedError("it had no seed, and its random state could not be kept")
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
