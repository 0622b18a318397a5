"""What a policy is given, and what it gives back."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np

from rollcast.data.arrays import as_array, is_tensor
from rollcast.data.groups import policy_generator
from rollcast.data.layout import ActionLayout, MisfitError
from rollcast.data.records import Array
from rollcast.errors import RunError
from rollcast.standalone.generators import derived_seed
from rollcast.standalone.global_generators import GlobalGenerators
from rollcast.standalone.objects import Opaque


@dataclass(frozen=True)
class Decision:
    """Actions, with extra outputs such as log-probabilities. Each has one row per slot."""

    actions: Any
    extras: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Chunk:
    """Actions for several steps, which are played in turn before the policy is asked again.

    From a function: a sequence of actions, such as an array (steps, ...). From a batched policy: one for each row.
    """

    actions: Any


class Answer(NamedTuple):
    """A policy's reply to one row's request."""

    row: int
    actions: Any  # a sequence of one or more
    extras: Mapping[str, Any]
    seconds: float  # from the request to the reply
    error: Exception | None = None  # in place of the actions


class Generators(Sequence[np.random.Generator], Opaque):
    """One generator for each row's episode, made when first asked for."""

    def __init__(self, rows: int) -> None:
        self.seeds = [0] * rows
        self._made: dict[int, np.random.Generator] = {}

    def forget(self, rows: Iterable[int]) -> None:
        """These rows have been given new seeds."""
        if self._made:
            for row in rows:
                self._made.pop(row, None)

    def reseed(self, row: int, seed: int) -> None:
        self.seeds[row] = seed
        self.forget([row])

    def reseed_in_place(self, row: int, seed: int) -> None:
        """Within an episode, where the policy may have kept the generator."""
        self.seeds[row] = seed
        if made := self._made.get(row):
            made.bit_generator.state = policy_generator(seed).bit_generator.state

    def saved(self, rows: Iterable[int]) -> dict[int, Any]:
        return {row: (made := self._made.get(row)) and made.bit_generator.state for row in rows}

    def restore(self, saved: Mapping[int, object]) -> None:
        self.forget(saved)
        for row, state in saved.items():
            if state:
                self[row].bit_generator.state = state

    def __setitem__(self, row: int, generator: np.random.Generator) -> None:
        self._made[row] = generator

    def __len__(self) -> int:
        return len(self.seeds)

    def __getitem__(self, row: Any) -> Any:
        if isinstance(row, slice):
            return [self[each] for each in range(len(self))[row]]
        if row not in self._made:
            row = range(len(self.seeds))[row]  # it may count from the end
            self._made[row] = self._made.get(row) or policy_generator(self.seeds[row])
        return self._made[row]


class Context(Opaque):
    """The second argument of a batched policy's `act`. It changes in place between calls, and has for each row:

    Attributes:
        first (Array): An episode begins, so reset any recurrent state.
        active (Array): False for a slot that plays nothing now. Its action is ignored.
        episodes (Array): The episode's number.
        cases (list): The case's `name`, the episode's `index` in it, and the case's free fields, such as `prompt`.
        infos (Sequence): The `info` of the latest step or reset.
        agents (Sequence): The agent's name, in an environment that has several.
        rngs (Sequence): The episode's own NumPy generator. Random numbers from anywhere else will not repeat.
    """

    def __init__(self, rows: int) -> None:
        self.first: Array = np.zeros(rows, bool)
        self.active: Array = np.zeros(rows, bool)
        self.episodes: Array = np.full(rows, -1, np.int64)
        self.cases: list[Mapping[str, Any]] = [{}] * rows
        self.infos: Sequence[Mapping[str, Any]] = [{}] * rows
        self.agents: Sequence[str] = [""] * rows
        self.rngs = Generators(rows)
        # For built-in policies: each row's answer to a method of its environment, or None.
        self.ask_envs: Callable[[str], list[Any]] = lambda method: [None] * rows
        self.global_generators = GlobalGenerators()
        self.given_observations: Sequence[Any] = ()  # for a function: each row's, before the cast to the space
        self.shares_stream = False  # with the row's environment, which seeds it
        self.unseeded_streams: set[int] = set()  # the rows whose episode has begun, and has not yet been switched to
        self.answered: dict[int, Any] = {}  # a function's actions, from a call that then failed at a later row

    def start_stream(self, row: int) -> None:
        """Seeds the global generators for the row's policy, apart from its environment."""
        if not self.shares_stream:
            self.global_generators.start_stream("policy", row, derived_seed(self.rngs.seeds[row], "policy"))

    def switch_stream(self, row: int) -> None:
        if row in self.unseeded_streams:  # only now, since a batched policy never uses most rows' streams
            self.unseeded_streams.remove(row)
            self.start_stream(row)
        self.global_generators.switch("env" if self.shares_stream else "policy", row)


class Policy(Protocol):
    """Chooses actions for a batch of observations."""

    def act(self, observations: object, context: Context) -> Any:
        """One action for each row, a Chunk, or a Decision with either."""


class HoldsRandomness(ABC):
    """A built-in policy with random state for each row, apart from `context.rngs` and the global generators."""

    @abstractmethod
    def reseed(self, row: int, seed: int) -> None:
        """The row's episode goes on with new randomness."""


class CopiedForEpisodes(ABC):
    """A built-in policy that gives each episode its own copy of the user's object."""

    @abstractmethod
    def carry_state(self) -> None:
        """From now on, one copy plays episode after episode, as in a plain loop."""


class ServedPolicy(ABC):
    """A policy behind a server, whose model could be changed at any time."""

    first_images: Sequence[str] = ()  # the names of those of --observe, for a server that takes images by position

    @abstractmethod
    def check_ready(self) -> dict[str, Any]:
        """Called once before a run. Gives the server's metadata."""

    @abstractmethod
    def expect_metadata(self, expected: dict[str, Any]) -> None:
        """From now on, a server with other metadata is refused."""

    @abstractmethod
    def server_warnings(self) -> list[str]:
        """What the summary should say of the servers so far."""

    @abstractmethod
    def ask(self, row: int, observation: object, context: Context) -> None:
        """Sends one row's request, and does not wait."""

    @abstractmethod
    def answers(self, wait: bool) -> list[Answer]:
        """The replies that have come. With `wait`, at least one."""

    @abstractmethod
    def cancel(self, row: int, is_over: bool = True) -> None:
        """A reply that is on its way is not wanted. Unless the row's episode `is_over`, it stays with its server."""


class RowError(Exception):
    """Raised from a policy's own error, to say that one row alone is to blame."""

    def __init__(self, row: int) -> None:
        self.row = row


class StateLostError(RunError):
    """The policy can go on, but not with the episodes in play: they start again."""


class ServerSilentError(StateLostError):
    """No server gives any sound answer, so no episode is to blame."""


class PolicyGoneError(RunError):
    """The policy cannot go on at all, so the run stops."""


def chunks_by_row(result: object, layout: ActionLayout, active: Array) -> dict[int, Any]:
    """A sequence of actions for each active row. `ActionLayout.pack_chunk` checks one."""
    actions = result.actions if isinstance(result, Decision) else result
    rows = active.nonzero()[0].tolist()
    if not isinstance(actions, Chunk):
        packed = layout.pack(actions, active)
        return {row: layout.tree(packed[row : row + 1]) for row in rows}
    chunks = as_array(actions.actions) if is_tensor(actions.actions) else actions.actions
    is_tree = layout.nested and not isinstance(chunks, list)
    try:
        if len(layout.parts(chunks)[0] if is_tree else chunks) == len(active):
            return {row: layout.row(chunks, row) if is_tree else chunks[row] for row in rows}
    except (LookupError, TypeError):
        pass
    raise MisfitError(
        f"A batched policy's Chunk needs a sequence of actions for each of its {len(active)} rows, such as an array of "
        f"shape {(len(active), 'steps', *layout.shape)}.".replace("'steps'", "steps")
    )
