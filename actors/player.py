"""Plays one group's jobs: a policy, a batch of slots, and the tape that follows them."""

from collections import deque
from dataclasses import dataclass
from time import perf_counter

import numpy as np

from rollcast.actors.judge import Judge, Rules
from rollcast.actors.live import LiveCapture
from rollcast.actors.messages import Report
from rollcast.actors.slots import End, Slots
from rollcast.actors.tape import Tape
from rollcast.core.errors import InputError, explain
from rollcast.core.jobs import Jobs
from rollcast.core.layout import MisfitError, NotFiniteError
from rollcast.core.records import UNKNOWN, Array, Fault, Rows, Traces
from rollcast.core.settings import Settings
from rollcast.core.templates import fill
from rollcast.core.transitions import Transitions
from rollcast.policies.interface import Context, Decision, Policy, PolicyGoneError, RowError, StateLostError
from rollcast.policies.weights import Weights, equip

EXTRA = "extra:"  # keeps the policy's columns apart from the rest
ACTIVITIES = ("environment", "reset", "policy", "rendering")


@dataclass(frozen=True)
class Terms:
    """What holds for all of an actor's players."""

    worker: int
    settings: Settings
    rules: Rules


class Player:
    """An episode always plays in row `index mod width` of a batch of fixed shape.

    A float32 network's output depends on both, so this is what makes episodes the same at any
    number of workers.
    """

    def __init__(self, slots: Slots, policy: Policy, terms: Terms, sending: bool) -> None:
        group = self.group = slots.group
        self.slots, self.policy, self._terms, self._sending = slots, policy, terms, sending
        self._bare_policy, self._weights = policy, Weights()
        self.version, self.normaliser = 0, self._weights.normaliser
        self._keeping = sending or terms.rules.need_episodes
        self._tape, self._judge = Tape(group.width), Judge(terms.rules, slots)
        self._live = LiveCapture(slots, terms.settings.rankings()) if slots.render else None
        self._context = Context(group.width)
        self._case = {"name": group.case, **group.fields}
        self._context.cases, self._context.ask_envs = [self._case] * group.width, slots.ask
        self._padding = slots.observation_layout.blank(1)[0]
        self._no_actions = slots.action_layout.blank(group.width)
        self._queues: list[deque[tuple[int, int, int]]] = [deque() for _ in range(group.width)]
        self._playing: dict[int, int] = {}  # the episode, by row
        self._due: list[int] = []  # idle rows that have a job
        self._extras: set[str] | None = None
        self._faults: list[Fault] = []
        self._steps, self._called = 0, perf_counter()
        self._seconds = dict.fromkeys(ACTIVITIES, 0.0)

    def take(self, jobs: Jobs) -> None:
        seeds = self.group.seeds(self._terms.settings.seed, jobs.indices)
        width, queues = self.group.width, self._queues
        for job in zip(jobs.episodes.tolist(), jobs.indices.tolist(), seeds.tolist(), strict=True):
            queues[job[1] % width].append(job)
        self._due = [row for row in range(width) if queues[row] and row not in self._playing]

    def use(self, weights: Weights) -> None:
        if weights is not self._weights:
            self.policy = equip(self._bare_policy, self.slots.observation_layout, weights)
            self._weights, self.version, self.normaliser = weights, weights.version, weights.normaliser

    def begin_call(self) -> None:
        self._called = perf_counter()

    def play(self, seconds: float, most_bytes: int) -> None:
        self.begin_call()
        deadline = self._called + seconds
        most_steps = most_bytes // (8 + self._sending * self.slots.observation_layout.row_bytes) + 1
        while (self._playing or self._due) and self._tape.finished_steps < most_steps and self.step() < deadline:
            pass

    def step(self) -> float:
        """Begin what is due, take one batch step, and give the time."""
        seconds, slots = self._seconds, self.slots
        began = perf_counter()
        if self._due:
            due, self._due = self._due, []
            for row in due:
                self._begin(row)
        reset = perf_counter()
        actions = self._decide() if self._playing else self._no_actions
        decided = perf_counter()
        if actions is None:
            return decided
        rewards, ends = slots.step(self._playing, actions)
        stepped = perf_counter()
        seconds["reset"] += reset - began
        seconds["policy"] += decided - reset
        seconds["environment"] += stepped - decided
        if self._playing:
            self._follow(rewards, ends)
        return stepped

    def _begin(self, row: int) -> None:
        episode, index, seed = self._queues[row][0]
        try:
            if not self.slots.reset(row, seed, index):
                self._due.append(row)
                self._pad(row)
                return
        except Exception as error:
            self._faults.append(_fault(self._queues[row].popleft()[0], error, 0))
            self._pad(row)
            self._vacate(row)
            return
        self._queues[row].popleft()
        self._playing[row] = episode
        context = self._context
        context.first[row] = context.active[row] = True
        context.episodes[row] = episode
        context.rngs.reseed(row, seed)
        if self.group.case:
            context.cases[row] = fill(self._case, index) | {"index": index}
        self._tape.open(row, episode, index, seed if self.group.seeded else UNKNOWN, self.version)
        if self._judge.attentive:
            self._judge.begin(row)
        if self._live:
            self._live.begin(row, episode)

    def _decide(self) -> Array | None:
        """The actions, or None if the policy failed."""
        slots, context, tape = self.slots, self._context, self._tape
        try:
            # The policy gets a copy that it may keep or change.
            decision = self.policy.act(slots.observation_layout.tree(slots.observations.copy()), context)
            if isinstance(decision, Decision):
                self._write_extras(decision)
                decision = decision.actions
            actions = slots.action_layout.pack(decision, context.active)
        except PolicyGoneError:
            raise
        except Exception as error:
            self._fail_policy(error)
            return None
        context.first.fill(False)
        tape.write("actions", actions)
        if self._keeping:
            tape.write("observations", slots.observation_layout.boxed(slots.observations))
            tape.write("versions", self.version)
        return actions

    def _write_extras(self, decision: Decision) -> None:
        if self._extras is None:
            self._extras = set(decision.extras)
        if changed := self._extras ^ decision.extras.keys():
            raise MisfitError(f"The policy must return the same extras at every step, but {changed} came or went.")
        for name, values in decision.extras.items():
            if (shape := np.shape(values))[:1] != (self.group.width,):
                raise MisfitError(f"The policy's extra {name!r} has shape {shape}. Give it one row for each slot.")
            if self._keeping:
                self._tape.write(EXTRA + name, values)

    def _follow(self, rewards: list[float], ends: list[End]) -> None:
        self._tape.write("rewards", rewards)
        self._tape.advance()
        self._steps += len(self._playing)
        if self._judge.attentive:
            self._judge.watch(self._playing)
        if self._live:
            began = perf_counter()
            self._live.shoot(self._playing.keys() - {end.row for end in ends if end.error})
            self._seconds["rendering"] += perf_counter() - began
        slots = self.slots
        for row, terminated, truncated, error in ends:
            if error:
                self._fail(row, _fault(self._playing[row], error, self._tape.length(row) - 1))
                continue
            if slots.infos[row] or self._judge.attentive:
                self._judge.end(row, self._playing[row])
            if self._live:
                self._live.end(row)
            self._tape.close(row, terminated, truncated, self.version, slots.observations[row : row + 1].copy())
            self._vacate(row)

    def _vacate(self, row: int) -> None:
        self._playing.pop(row, None)
        if self._queues[row]:
            self._due.append(row)  # it begins before the policy's next call, or is padded then
        else:
            self._pad(row)

    def _pad(self, row: int) -> None:
        self._context.active[row] = False
        self.slots.observations[row] = self._padding

    def _fail(self, row: int, fault: Fault) -> None:
        self._faults.append(fault)
        self._tape.drop(row)
        if self._live:
            self._live.drop(row)
        self._vacate(row)

    def _fail_policy(self, error: Exception) -> None:
        """The policy failed. Its state is in doubt for every row, unless it is a plain function."""
        if isinstance(error, RowError):
            rows, culprits, cause = [error.row], [error.row], error.__cause__ or error
        else:
            rows, cause = list(self._playing), error
            culprits = list(error.rows) if isinstance(error, MisfitError) else []
        for row in rows:
            certain = row in culprits or len(rows) == 1
            self._fail(row, _fault(self._playing[row], cause, self._tape.length(row), certain))

    def abandon(self) -> None:
        if self._live:
            for row in self._playing:
                self._live.drop(row)

    def report(self) -> tuple[Report, Transitions | None]:
        """What finished since the last report."""
        rows, transitions = self._cut()
        moments = transitions.measure(self.normaliser) if transitions and self.normaliser and self._sending else {}
        report = Report(rows, self._faults, self._steps, self._seconds, perf_counter() - self._called, moments)
        self._faults, self._steps, self._seconds = [], 0, dict.fromkeys(ACTIVITIES, 0.0)
        return report, transitions if self._sending else None

    def _cut(self) -> tuple[Rows | None, Transitions | None]:
        cut = self._tape.cut()
        if cut is None:
            return None, None
        table, rewards, observed = cut.table, cut.steps("rewards"), self.slots.observation_layout
        info = self._judge.conclude(table, rewards)
        transitions, sound = None, np.ones(len(table), bool)
        if self._keeping:
            cut.columns["observations"][cut.ends] = observed.boxed(cut.finals)
            columns = {name: column for name, column in cut.columns.items() if not name.startswith(EXTRA)}
            extras = {name.removeprefix(EXTRA): cut.columns[name] for name in cut.columns.keys() - columns.keys()}
            acted = self.slots.action_layout
            transitions = Transitions(
                self.group.name, self.group.individual, table, info, observed, acted, **columns, extras=extras
            )
            if self._terms.rules.need_episodes:
                faults = self._judge.apply_functions(transitions)
                sound = ~np.isin(table["episode"], [fault.episode for fault in faults])
                self._faults += faults
        traces = None
        if self.group.seeded:
            actions, marks = _narrowed(cut.steps("actions")), observed.fingerprints(cut.finals)
            traces = Traces(table["episode"].copy(), table["length"].copy(), actions, _narrowed(rewards), marks)
        videos = self._live.take(table[sound]) if self._live else {}
        return Rows(self.group.number, self._terms.worker, table, traces, info, videos).select(sound), transitions


def _fault(episode: int, error: BaseException, step: int, certain: bool = True) -> Fault:
    bad_input = isinstance(error, InputError) and not isinstance(error, NotFiniteError)
    return Fault(episode, explain(error), step, certain, bad_input, passing=isinstance(error, StateLostError))


def _narrowed(column: Array) -> Array:
    """The column in a smaller type if that loses nothing: most rewards and discrete actions fit in a byte."""
    if column.dtype.kind in "if":
        with np.errstate(all="ignore"):
            for dtype in (np.int8, np.float32):
                if ((narrow := column.astype(dtype)).astype(column.dtype).view("u1") == column.view("u1")).all():
                    return narrow
    return column
