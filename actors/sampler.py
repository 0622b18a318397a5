"""Plays one group's jobs with a policy, in a batch of slots."""

import contextlib
import math
import threading
from collections import deque
from collections.abc import Iterator, Mapping
from time import perf_counter
from typing import Any

from rollcast import usercode
from rollcast.actors.batches.single_envs import EpisodeEnd, SingleEnvBatch
from rollcast.actors.collectors.episodes import EpisodeCollector
from rollcast.actors.messages import SampleReport
from rollcast.actors.watchdog import watchdog
from rollcast.core.arrays import as_array
from rollcast.core.global_generators import seeded
from rollcast.core.jobs import Jobs
from rollcast.core.layout import MisfitError
from rollcast.core.records import UNKNOWN, Array
from rollcast.core.templates import fill
from rollcast.core.transitions import Transitions
from rollcast.policies.interface import Context, Decision, Policy, PolicyGoneError, RowError
from rollcast.policies.kinds import is_users_batched_code, users_part
from rollcast.policies.source import PolicySource
from rollcast.policies.weights import Weights, equip


def build_policy(source: PolicySource, slots: SingleEnvBatch) -> Policy:
    """What its constructor draws from global generators, such as random weights, is the same on every actor."""
    generators = slots.global_generators
    with contextlib.ExitStack() as stack:
        stack.enter_context(watchdog.watching(False))  # a slow start is no hang
        if generators.may_reseed:
            generators.search("policy", usercode.resolve(source.code))
            stack.enter_context(generators.unchanged())
            stack.enter_context(seeded(slots.group.build_seed or 0, usercode.generator_states(source.code)))
        return source.build(slots.observation_layout.space, slots.action_layout.space)


class Sampler:
    """An episode always plays in row `index mod width` of a batch of fixed shape.

    A float32 network's output depends on both, so this is what makes episodes the same at any
    number of workers.
    """

    def __init__(self, slots: SingleEnvBatch, policy: Policy, scribe: EpisodeCollector, run_seed: int) -> None:
        group = self.group = slots.group
        self.slots, self.policy, self.scribe, self._run_seed = slots, policy, scribe, run_seed
        self._bare_policy, self._weights = policy, Weights()
        self.version, self.normaliser = 0, self._weights.normaliser
        self._context = Context(group.width)
        self._case = {"name": group.case, **group.fields}
        self._context.cases, self._context.ask_envs = [self._case] * group.width, slots.ask
        self._context.global_generators = self._global_generators = slots.global_generators
        self._global_generators.search("policy", users_part(policy))
        self._global_generators.isolate("env", group.global_generators)
        self._global_generators.isolate("policy", group.policy_generators)
        self._context.shares_stream = group.policy_shares_stream
        self.policy_failed = False
        self._padding = slots.observation_layout.blank(1)[0]
        self._no_actions = slots.action_layout.blank(group.width)
        self._queues: list[deque[tuple[int, int, int]]] = [deque() for _ in range(group.width)]
        self._playing = scribe.playing
        self._due: list[int] = []  # idle rows that have a job
        self._deadline = math.inf  # after which no more environments are built in this call
        self._extras: Mapping[str, Any] = {}  # of the latest decision
        self._extra_shapes: dict[str, tuple[int, ...]] | None = None

    @property
    def busy(self) -> bool:
        return bool(self._playing or self._due)

    def take(self, jobs: Jobs) -> None:
        seeds = self.group.seeds(self._run_seed, jobs.indices)
        width, queues = self.group.width, self._queues
        for job in zip(jobs.episodes.tolist(), jobs.indices.tolist(), seeds.tolist(), strict=True):
            queues[job[1] % width].append(job)
        self._due = [row for row in range(width) if queues[row] and row not in self._playing]

    def use(self, weights: Weights) -> None:
        if weights is not self._weights:
            self.policy = equip(self._bare_policy, self.slots.observation_layout, weights)
            self._weights, self.version, self.normaliser = weights, weights.version, weights.normaliser

    def play(self, seconds: float, most_bytes: int) -> None:
        scribe = self.scribe
        scribe.called = perf_counter()
        deadline = self._deadline = scribe.called + seconds
        most_steps = most_bytes // (8 + scribe.sending * self.slots.observation_layout.row_bytes) + 1
        with self.watching_generators():
            while (self._playing or self._due) and scribe.tape.finished_steps < most_steps and self.step() < deadline:
                pass

    def finish_episodes(self, stopping: threading.Event) -> None:
        """Play the episodes in play to their ends, and begin no other."""
        with self.watching_generators():
            while self._playing and not stopping.is_set():
                due, self._due = self._due, []
                self.step()
                self._due += due

    @contextlib.contextmanager
    def watching_generators(self) -> Iterator[None]:
        """Isolates any global generator that is drawn on inside. The probe cannot see draws late in an episode."""
        if not self._global_generators.may_reseed:
            yield
            return
        with self._global_generators.watching() as drawn:
            yield
        if drawn:
            self._global_generators.isolate("env", drawn)
            self._global_generators.isolate("policy", drawn)
            self._after_unseeded_draws(", ".join(drawn))

    def _after_unseeded_draws(self, names: str) -> None:
        """The episodes that may have had such numbers start again, so the results are as if it had been known."""
        if self.group.seeded:
            for row in self._playing:
                self._pad(row)
            self.take(self.scribe.take_back())
        if self.group.width > 1 and is_users_batched_code(self._bare_policy):
            self.scribe.warnings.append(
                f"The environment or the policy draws on {names} late in some episodes. If it is the policy, the run "
                "will not repeat: draw from context.rngs instead."
            )

    def step(self) -> float:
        """Begin what is due, take one batch step, and give the time."""
        seconds, slots = self.scribe.seconds, self.slots
        began = perf_counter()
        if self._due:
            due, self._due = self._due, []
            for row in due:
                if (
                    slots.envs[row] is None
                    and self._playing
                    and not self.group.native
                    and perf_counter() > self._deadline
                ):
                    self._due.append(row)  # a slow build waits for the next call, so that progress can be shown
                    self._pad(row)
                else:
                    self._begin(row)
        reset, rendering = perf_counter(), seconds["rendering"]
        actions = self._decide() if self._playing else self._no_actions
        decided = perf_counter()
        if actions is None:
            return decided
        rewards, ends = slots.step(self._playing, actions)
        stepped = perf_counter()
        seconds["reset"] += reset - began
        seconds["policy"] += decided - reset - (seconds["rendering"] - rendering)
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
            self.scribe.blame(self._queues[row].popleft()[0], error)
            self._pad(row)
            self._vacate(row)
            return
        self._queues[row].popleft()
        context = self._context
        context.first[row] = context.active[row] = True
        context.episodes[row] = episode
        context.rngs.reseed(row, seed)
        if self._global_generators.any_isolated:
            context.start_stream(row)
        if self.group.case:
            context.cases[row] = fill(self._case, index) | {"index": index}
        self.scribe.begin(row, episode, index, seed if self.group.seeded else UNKNOWN, self.version)

    def _decide(self) -> Array | None:
        """The actions, or None if the policy failed."""
        slots, context = self.slots, self._context
        context.infos = slots.current_infos
        if self._global_generators.any_isolated:
            context.switch_stream(min(self._playing))
        try:
            # The policy gets a copy that it may keep or change.
            decision = self.policy.act(slots.observation_layout.tree(slots.observations.copy()), context)
            if isinstance(decision, Decision):
                self._extras, decision = self._checked(decision.extras), decision.actions
            actions, maps = slots.action_layout.pack(decision, context.active), self.scribe.maps(self._extras)
        except PolicyGoneError:
            raise
        except Exception as error:
            self._fail_policy(error)
            return None
        context.first.fill(False)
        self.scribe.acted(actions, self.version, self._extras, maps)
        return actions

    def _checked(self, extras: Mapping[str, Any]) -> dict[str, Array]:
        arrays = {name: as_array(values).copy() for name, values in extras.items()}
        shapes = {name: values.shape for name, values in arrays.items()}
        self._extra_shapes = shapes if self._extra_shapes is None else self._extra_shapes
        if shapes != self._extra_shapes and (self.scribe.keeping or shapes.keys() != self._extra_shapes.keys()):
            changed = {name for name, _ in shapes.items() ^ self._extra_shapes.items()}
            raise MisfitError(
                f"The policy must return the same extras at every step, but {changed} came, went or changed shape."
            )
        for name, values in arrays.items():
            if values.shape[:1] != (self.group.width,):
                raise MisfitError(
                    f"The policy's extra {name!r} has shape {values.shape}. Give it one row for each slot."
                )
        return arrays

    def _follow(self, rewards: list[float], ends: list[EpisodeEnd]) -> None:
        self.scribe.stepped(rewards, ends, self.version)
        for end in ends:
            self._vacate(end.row)

    def _vacate(self, row: int) -> None:
        if self._queues[row]:
            self._due.append(row)  # it begins before the policy's next call, or is padded then
        else:
            self._pad(row)

    def _pad(self, row: int) -> None:
        self._context.active[row] = False
        self.slots.observations[row] = self._padding

    def _fail_policy(self, error: Exception) -> None:
        """The policy failed. Its state is in doubt for every row, unless it is a plain function."""
        self.policy_failed = True
        if isinstance(error, RowError):
            rows, culprits, cause = [error.row], [error.row], error.__cause__ or error
        else:
            rows, cause = list(self._playing), error
            culprits = list(error.rows) if isinstance(error, MisfitError) else []
        for row in rows:
            self.scribe.fail(row, cause, self.scribe.tape.length(row), certain=row in culprits or len(rows) == 1)
            self._vacate(row)

    def report(self) -> tuple[SampleReport, Transitions | None]:
        return self.scribe.report(self.normaliser)
