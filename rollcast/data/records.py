"""Episodes as numbered jobs, and what is known of played ones, as both travel between processes.

An episode has a *number*, which is unique in its run, and an *index* in its group, which decides its seed.
"""

import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from operator import itemgetter
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from rollcast.data.agents import AgentSteps, each_array, is_joint, steps_by_agent

Array = NDArray[Any]
UNKNOWN = -1  # in the `seed` and `success` columns
ROW = np.dtype(
    [
        ("episode", "i8"),
        ("index", "i8"),
        ("seed", "i8"),
        ("slot", "i4"),
        ("first_version", "i8"),
        ("last_version", "i8"),
        ("length", "i8"),
        ("terminated", "i1"),
        ("truncated", "i1"),
        ("batch_steps", "i8"),
        ("time", "f8"),
        ("return", "f8"),
        ("success", "i1"),
        ("score", "f8"),
        ("success_flags", "i1"),
        ("milestones", "i4"),
    ]
)
UNLIMITED = 2**62
Job = tuple[int, int, int]  # an episode's number, its index and its seed


def join_tables(tables: Sequence[Array]) -> Array:
    """Joins their bytes, which is many times faster than NumPy's way of copying field by field."""
    return np.concatenate([np.ascontiguousarray(table).view(np.uint8) for table in tables]).view(tables[0].dtype)


def blank_table(count: int) -> Array:
    """Rows whose success is not known yet."""
    table = np.zeros(count, ROW)
    table["success"] = UNKNOWN
    return table


@dataclass(slots=True, eq=False)
class Episode:
    """One whole episode of T steps. Dict and Tuple spaces give dicts and tuples of arrays.

    Attributes:
        number: Its number in the run.
        seed: What `env.reset` was given, or None.
        observations: T + 1 of them. The last is the true final observation.
        actions: T of them.
        rewards: T of them, as the outermost wrapper gave them.
        terminated: Whether it reached a terminal state.
        truncated: Whether it was cut off, as by a step limit.
        extras: The policy's further outputs by name, T of each.
        versions: For each step, the version of the weights that chose the action.
        return_: The raw score.
        success: None without a success signal.
        info: The values that `record` asked for.
        group: The name of its case or policy, if the run has several.
        individual: Its individual's position in a generation.
    """

    number: int
    seed: int | None
    observations: Any
    actions: Any
    rewards: Array
    terminated: bool
    truncated: bool
    extras: dict[str, Array]
    versions: Array
    return_: float
    success: bool | None
    info: dict[str, Any]
    group: str
    individual: int | None = None

    @property
    def length(self) -> int:
        """T, the number of steps."""
        return len(self.rewards)

    @property
    def agents(self) -> dict[str, AgentSteps]:
        """Each agent's arrays, where there are several."""
        if not is_joint(self.observations):
            return {}
        before, after = (each_array(itemgetter(steps), self.observations) for steps in (slice(-1), slice(1, None)))
        cut_off = self.truncated & (np.arange(self.length) == self.length - 1)
        return steps_by_agent(before, self.actions, after, self.extras, True, cut_off)

    def __repr__(self) -> str:
        return f"Episode(number={self.number}, seed={self.seed}, length={self.length}, return_={self.return_:g})"


class Fingerprint(NamedTuple):
    """The few numbers that are stored of one observation."""

    values: Array
    is_weighted: bool


@dataclass(frozen=True)
class Traces:
    """The stored data that is needed to replay n episodes and to check the replays, laid end to end."""

    episodes: Array  # (n,)
    lengths: Array  # (n,)
    actions: Array  # (steps, ...), packed by the action space's Layout
    rewards: Array  # (steps,)
    fingerprints: Array  # (n, k), of the final observations
    generators: Array | None = None  # (n, 6): the state of `np_random` before a reset that had no seed
    # (steps,): where the caller of `make_vec` mixed types, the actions that it gave in the space's and not as float64
    narrow_steps: Array | None = None
    # Weighted fingerprints of a few observations on the way. The first release kept none.
    interim_counts: Array | None = None  # (n,)
    interim_steps: Array | None = None  # (m,): the steps, from 0, that gave those observations
    interim_fingerprints: Array | None = None  # (m, k)

    @property
    def _interim_counts(self) -> Array:
        return np.zeros(len(self.episodes), int) if self.interim_counts is None else self.interim_counts

    def select(self, keep: Array) -> "Traces":
        return self._part(keep, np.repeat(keep, self.lengths), np.repeat(keep, self._interim_counts))

    def each(self) -> Iterator["Traces"]:
        for slices in zip(*map(_slices, (np.ones_like(self.lengths), self.lengths, self._interim_counts)), strict=True):
            yield self._part(*slices)

    def _part(self, episodes: Array | slice, steps: Array | slice, interim: Array | slice) -> "Traces":
        chosen = dict.fromkeys(("episodes", "lengths", "fingerprints", "generators", "interim_counts"), episodes)
        chosen |= dict.fromkeys(("actions", "rewards", "narrow_steps"), steps)
        chosen |= dict.fromkeys(("interim_steps", "interim_fingerprints"), interim)
        return Traces(**{name: array[chosen[name]] for name, array in vars(self).items() if array is not None})

    def fingerprints_by_step(self) -> dict[int, Fingerprint]:
        """All the fingerprints, for Traces that hold a single episode."""
        found = {}
        if self.interim_steps is not None and self.interim_fingerprints is not None:
            pairs = zip(self.interim_steps.tolist(), self.interim_fingerprints, strict=True)
            found = {step: Fingerprint(values, is_weighted=True) for step, values in pairs}
        found.setdefault(len(self.rewards) - 1, Fingerprint(self.fingerprints[0], is_weighted=False))
        return found


def _slices(counts: Array) -> Iterator[slice]:
    stops = np.cumsum(counts)
    return map(slice, (stops - counts).tolist(), stops.tolist())


class Requests(NamedTuple):
    """How often an episode asked its policy, and the mean seconds until a reply."""

    requests: int
    latency: float


class ObservationFile(NamedTuple):
    """What --keep-observations stores of some episodes."""

    episodes: Array
    data: bytes

    @property
    def name(self) -> str:
        """An episode that is played again may go differently, and then gets another file."""
        return f"episodes-{self.episodes.min()}-{zlib.crc32(self.data):08x}.npz"


@dataclass(frozen=True)
class Rows:
    """Finished episodes of one group, or of its stream over cases, from one actor."""

    group: int
    worker: int
    table: Array  # (n,) of ROW
    traces: Traces | None = None
    info: dict[int, dict[str, Any]] = field(default_factory=dict)  # by episode
    videos: dict[int, "Video"] = field(default_factory=dict)  # by episode, from live capture
    states: dict[int, bytes] = field(default_factory=dict)  # by episode, for videos that are drawn later
    maps: dict[int, Array] = field(default_factory=dict)  # by episode, (T, height, width): the policy's, for overlays
    requests: dict[int, Requests] = field(default_factory=dict)  # by episode, if the policy is served or gives chunks
    observations: Sequence[ObservationFile] = ()
    drawn: Array | None = None  # (n,): each episode's own group, in a stream over several cases

    @property
    def groups(self) -> Array:
        return np.full(len(self.table), self.group) if self.drawn is None else self.drawn

    def __len__(self) -> int:
        return len(self.table)

    def with_requests(self, requests: dict[int, Requests]) -> Self:
        """These rows, with their own episodes' entries of `requests`."""
        counted = requests.keys() & self.table["episode"].tolist() if requests else ()
        return replace(self, requests={episode: requests[episode] for episode in counted})

    def replay_job(self, row: Any) -> "ReplayJob":
        """For one row of the table."""
        assert self.traces
        episode, index, seed, success = (int(row[name]) for name in ("episode", "index", "seed", "success"))
        trace = self.traces.select(self.traces.episodes == episode)
        succeeded = None if success == UNKNOWN else bool(success)
        group = int(self.groups[self.table["episode"] == episode][0])
        return ReplayJob(episode, group, index, seed, trace, None, succeeded, bool(row["terminated"]))

    def without(self, episodes: Sequence[int]) -> Self:
        return self.select(~np.isin(self.table["episode"], episodes)) if episodes else self

    def select(self, keep: Array) -> Self:
        if keep.all():
            return self
        kept = set(self.table["episode"][keep].tolist())
        return replace(
            self,
            table=self.table[keep],
            drawn=None if self.drawn is None else self.drawn[keep],
            traces=self.traces and self.traces.select(keep),
            info={episode: values for episode, values in self.info.items() if episode in kept},
            videos={episode: video for episode, video in self.videos.items() if episode in kept},
            states={episode: states for episode, states in self.states.items() if episode in kept},
            maps={episode: maps for episode, maps in self.maps.items() if episode in kept},
            requests={episode: each for episode, each in self.requests.items() if episode in kept},
            observations=[file for file in self.observations if not kept.isdisjoint(file.episodes.tolist())],
        )


@dataclass(frozen=True)
class Fault:
    """An attempt at an episode that went wrong. The last attempt's fault becomes an error row in the ledger."""

    episode: int
    index: int
    text: str
    step: int | None = None
    certain: bool = True  # False when a neighbour in the batch may be to blame
    bad_input: bool = False  # the user's input is at fault, so every episode would fail alike
    transient: bool = False  # the cause is likely outside the episode, such as a server that restarted
    blameless: bool = False  # it surely is, so this attempt does not count
    lost_its_copy: bool = False  # the interpreter that held the environment has died
    fatal: bool = False  # an action or an observation does not fit its space, so the other scores mean nothing
    drawn: int | None = None  # its own group, in a stream over several cases


@dataclass(frozen=True)
class ErrorRow:
    """The ledger's row for an episode that could not be played."""

    episode: int
    group: int
    index: int
    seed: int | None
    worker: int
    error: str


class Reseeding(NamedTuple):
    """The environment gets new randomness before this step."""

    step: int
    seed: int


@dataclass(frozen=True)
class ReplayJob:
    """All that is needed to play one recorded episode again."""

    episode: int
    group: int
    index: int
    seed: int | None
    trace: Traces
    maps: Array | None = None
    success: bool | None = None
    terminated: bool | None = None
    reseeding: Reseeding | None = None  # for a try of `branch`
    earlier: "Earlier | None" = None  # in a run in order, the group's episodes before it, which are played first
    checks_observations: bool = True


Earlier = Sequence[ReplayJob | ErrorRow]  # a group's first episodes, in order


@dataclass(frozen=True)
class StatesJob:
    """All that is needed to draw an episode from its simulator's states."""

    episode: int
    group: int
    index: int
    seed: int | None
    slot: int
    states: bytes  # as `rollcast.actors.states` packs them
    maps: Array | None = None
    success: bool | None = None


ALL_STEPS = range(UNLIMITED)


@dataclass(frozen=True)
class Video:
    """A rendered episode, or the reason why there is none."""

    episode: int
    data: bytes = b""
    problem: str = ""
    frames: int = 0
    seconds: float = 0.0
    blank: bool = False  # every frame is all black or all white
    diverged: bool = False  # the problem is that the replay was another episode
    bad_input: bool = False  # the problem is the user's to correct, such as an interpreter that has moved
    # Of a part of a video: its first frame, and the first of the next part, by which the parts are checked.
    first_frame: Array | None = None
    next_frame: Array | None = None

    @property
    def pace(self) -> str:
        return f"{self.frames:,} frames, rendered at {self.frames / max(self.seconds, 1e-6):,.0f} frames/s"


@dataclass(frozen=True)
class Clip:
    """The videos of one actor's slots, which all begin at the same batch step."""

    step: int
    videos: dict[int, Video]  # by slot


@dataclass(frozen=True)
class Jobs:
    """Episodes of one group, as they are sent to an actor.

    With a `stride`, there is one episode for each slot, and it begins an endless series: after it the slot plays the
    episode that is `stride` further on, and so on.
    """

    group: int
    episodes: Array
    indices: Array
    stride: int = 0

    def of_slots(self, slots: range) -> "Jobs":
        """The series of some slots."""
        return replace(self, episodes=self.episodes[slots], indices=self.indices[slots])

    def starting_at(self, indices: Array) -> "Jobs":
        """The same series, from a later index in each."""
        return replace(self, episodes=self.episodes + indices - self.indices, indices=indices)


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


def first_episodes(spans: list[Span], count: int) -> list[Span]:
    taken = []
    for span in spans:
        if count > 0:
            taken.append(span.part(span.episode, span.episode + min(count, span.count)))
            count -= span.count
    return taken
