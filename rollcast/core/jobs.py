"""Episodes as numbered jobs, and the groups that they belong to."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from rollcast.core.records import Array
from rollcast.core.seeding import episode_seeds

# How frames are had: replay in a reused environment, replay in a new one, or live capture.
Capture = Literal["reuse", "fresh", "live"]
# What a reader of the results must know. `recording/caveats.py` words each.
Caveat = Literal[
    "", "unrepeatable", "copies", "one copy", "earlier copies", "first episodes", "one build", "one draw", "alike"
]


@dataclass(frozen=True)
class Group:
    """Episodes that share an environment and a policy. It is all in the ledger, for replay."""

    number: int = 0
    name: str = ""
    case: str = ""  # groups with the same case play the same seeds
    env: str = ""
    env_args: dict[str, Any] = field(default_factory=dict)
    wrappers: Sequence[Sequence[Any]] = ()  # each a name, and its keywords
    options: dict[str, Any] | None = None  # for `reset`
    max_steps: int | None = None
    first_seed: int | None = None  # given by the user, in place of the run's permutation
    fields: dict[str, Any] = field(default_factory=dict)
    individual: int | None = None  # its place in a generation
    policy_label: str = ""  # where a run has several
    policy_checksum: str = ""
    subfolders: tuple[str, ...] = ("",)  # the folders under videos/ whose rankings it competes in
    seeded: bool = True  # whether each episode starts from its own seed
    build_seed: int | None = 0  # for what a constructor draws from global generators; None for new numbers each time
    # What the probe found:
    width: int = 1  # rows in a batch
    native: bool = False  # the environment steps a whole batch itself
    capture: Capture = "reuse"
    step_limit: int | None = None
    frame_seconds: float = 0.0
    render_problem: str = ""
    old_api: bool = False  # `reset` or `step` returns what the old Gym API did
    seed_bits: int = 32  # 31 for a simulator that takes only signed 32-bit seeds
    calls_seed: bool = False  # its `seed()` is called before each reset
    reseeded_generators: Sequence[str] = ()  # the paths of its own generators that are seeded before each reset
    global_generators: Sequence[str] = ()  # the shared generators that it was seen to draw on
    seeds_global_generators: bool = False  # its own `reset` seeds those
    policy_generators: Sequence[str] = ()  # the shared generators that the policy was seen to draw on
    policy_shares_stream: bool = False  # the policy draws from the environment's stream, as in a plain loop
    fresh: bool = False  # each episode gets a new environment, whatever the way of capturing
    seed_argument: bool = False  # and that one's constructor gets the episode's seed
    one_slot: bool = False  # more than one slot in a process would give wrong results, or none
    caveat: Caveat = ""
    policy_warnings: Sequence[str] = ()

    @property
    def construction(self) -> str:
        """Equal for groups whose environments are built alike."""
        return repr((self.env, self.env_args, self.wrappers, self.max_steps))

    @property
    def kind(self) -> str:
        """Equal for groups whose environments differ at most in the values of their arguments."""
        return repr((self.env, sorted(self.env_args), [name for name, _ in self.wrappers]))

    @property
    def builds_each_episode(self) -> bool:
        return self.fresh or self.capture == "fresh"

    @property
    def named_values(self) -> list[Any]:
        """Those that may name a file which other nodes need."""
        return [self.env, *self.env_args.values(), *(name for name, _ in self.wrappers)]

    def seeds(self, run_seed: int, indices: Array) -> Array:
        if self.first_seed is None:
            return episode_seeds(run_seed, self.case, indices, self.seed_bits)
        return (self.first_seed + indices.astype(np.int64)) % (1 << self.seed_bits)


_FIELDS = [each.name for each in dataclasses.fields(Group)]
PROBED_FIELDS = ("seeded", *_FIELDS[_FIELDS.index("width") :])


@dataclass(frozen=True)
class Span:
    """Episodes with consecutive numbers, and consecutive indices in one group."""

    group: int
    episode: int
    index: int
    count: int

    @property
    def stop(self) -> int:
        return self.episode + self.count

    def part(self, start: int, stop: int) -> "Span":
        """The episodes numbered from `start` up to `stop`."""
        return Span(self.group, start, self.index + start - self.episode, stop - start)


@dataclass(frozen=True)
class Jobs:
    group: int
    episodes: Array
    indices: Array


def first_episodes(spans: list[Span], count: int) -> list[Span]:
    taken = []
    for span in spans:
        if count > 0:
            taken.append(span.part(span.episode, span.episode + min(count, span.count)))
            count -= span.count
    return taken
