"""Steps as columns: whole episodes and fragments for a consumer, and episodes as an .npz file."""

import functools
import io
import json
import zipfile
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gymnasium import Space, spaces

from rollcast.data.agents import AgentSteps, is_joint, steps_by_agent
from rollcast.data.layout import ActionLayout, Layout
from rollcast.data.normaliser import Moments, Normaliser
from rollcast.data.records import UNKNOWN, Array, Episode
from rollcast.standalone.wire import describe_space

LEAF_KINDS = ("Box", "Discrete", "MultiDiscrete", "MultiBinary", "Text")
ARRAY = "$array"  # marks an array in the JSON of a space


@dataclass(frozen=True)
class Transitions:
    """Episodes laid end to end. One of T steps has T + 1 observations, and T places in every other column."""

    groups: Sequence[str]  # the name that a consumer sees, for each episode
    individual: int | None
    table: Array  # (n,) of ROW
    info: dict[int, dict[str, Any]]
    observation_layout: Layout
    action_layout: Layout
    observations: Array  # boxed by their layout
    actions: Array
    rewards: Array
    versions: Array
    extras: dict[str, Array]
    successes: Array | None = None  # what `info` said after each step, where the observations are stored

    def measure(self, normaliser: Normaliser) -> dict[str, Moments]:
        """Statistics of the observations that were acted on, and of the discounted return at each step."""
        lengths = self.table["length"]
        ends = np.cumsum(lengths)
        returns = self.rewards.copy()
        for step in range(1, lengths.max()):
            places = (ends - lengths + step)[lengths > step]
            returns[places] += normaliser.gamma * returns[places - 1]
        acted_on = np.delete(self.observations, ends + np.arange(len(ends)), axis=0)
        return normaliser.measure(self.observation_layout, self.observation_layout.unboxed(acted_on), returns)

    def episodes(self, only: Container[int] | None = None) -> Iterator[Episode]:
        """Each episode owns its arrays, so keeping it pins neither its neighbours nor Ray's store."""
        names = ("episode", "seed", "length", "terminated", "truncated", "return", "success")
        observed, acted = self.observation_layout.tree, self.action_layout.tree
        unboxed, stop = self.observation_layout.unboxed, 0
        for place, number, seed, length, terminated, truncated, total, success in zip(
            range(len(self.table)), *(self.table[name].tolist() for name in names), strict=True
        ):
            start, stop = stop, stop + length
            if only is None or number in only:
                steps = slice(start, stop)
                yield Episode(
                    number,
                    None if seed == UNKNOWN else seed,
                    observed(unboxed(self.observations[start + place : stop + place + 1])),
                    acted(self.actions[steps].copy()),
                    self.rewards[steps].copy(),
                    terminated == 1,
                    truncated == 1,
                    {name: column[steps].copy() for name, column in self.extras.items()} if self.extras else {},
                    self.versions[steps].copy(),
                    total,
                    None if success == UNKNOWN else success == 1,
                    self.info.get(number) or {},
                    self.groups[place],
                    self.individual,
                )


@dataclass(eq=False)
class Fragment:
    """Steps as arrays of the shape (length, batch, ...). A column is one slot, and goes on in the next fragment.

    Attributes:
        observations: What the policy saw.
        actions: What it chose.
        rewards: What followed.
        next_observations: At an episode's end, its true final observation. Bootstrap from these wherever
            `terminated` is false.
        terminated: The episode reached a terminal state.
        truncated: The episode was cut off.
        first: An episode begins with this step.
        active: False for a step that raised, or for a vector environment's reset step. Leave those out.
        episodes: The number of each step's episode.
        versions: The version of the weights that chose each action.
        extras: The policy's further outputs, by name.
        cases: The name of each step's case, which is empty where there are none.
        number: Its place in its stream, from 0.
        stream: A random number that the fragments of one stream share.
    """

    observations: Any
    actions: Any
    rewards: Array
    next_observations: Any
    terminated: Array
    truncated: Array
    first: Array
    active: Array
    episodes: Array
    versions: Array
    extras: dict[str, Array]
    cases: Array = field(default_factory=lambda: np.array(""))
    number: int | None = None
    stream: int = 0

    @property
    def agents(self) -> dict[str, AgentSteps]:
        """Each agent's arrays, where there are several."""
        if not is_joint(self.observations):
            return {}
        arrays = self.observations, self.actions, self.next_observations
        return steps_by_agent(*arrays, self.extras, self.active, self.truncated)


@dataclass(frozen=True)
class FragmentPart:
    """Some of a fragment's columns, as one actor played them."""

    observation_layout: Layout
    action_layout: Layout
    observations: Array  # (length + 1, width, ...)
    finals: Array  # the final observations of the steps that end an episode, in order
    columns: dict[str, Array]
    extras: dict[str, Array]
    normaliser: Normaliser | None = None  # by which the policy saw them

    def next_observations(self) -> Array:
        following = self.observations[1:].copy()
        following[self.columns["terminated"] | self.columns["truncated"]] = self.finals
        return following


def join(parts: list[FragmentPart], number: int | None = None, stream: int = 0) -> Fragment:
    first, observed = parts[0], parts[0].observation_layout.tree
    columns = {name: np.concatenate([part.columns[name] for part in parts], 1) for name in first.columns}
    return Fragment(
        observations=observed(np.concatenate([part.observations[:-1] for part in parts], 1)),
        next_observations=observed(np.concatenate([part.next_observations() for part in parts], 1)),
        actions=first.action_layout.tree(columns.pop("actions")),
        extras={name: np.concatenate([part.extras[name] for part in parts], 1) for name in first.extras},
        number=number,
        stream=stream,
        **columns,
    )


def build_space(description: Any) -> Space[Any]:
    kind, parts = description
    if kind == "Dict":
        return spaces.Dict([(key, build_space(part)) for key, part in parts.items()])
    if kind == "Tuple":
        return spaces.Tuple(map(build_space, parts))
    if kind not in LEAF_KINDS:
        raise ValueError(f"There is no space {kind!r}.")
    if kind == "Box":
        parts = {"dtype": parts["low"].dtype} | parts
        if np.dtype(parts["dtype"]).kind == "f":  # or Gymnasium warns of lost precision
            parts |= {bound: parts[bound].astype(parts["dtype"]) for bound in ("low", "high")}
    space: Space[Any] = getattr(spaces, kind)(**parts)
    return space


class EpisodeArrays(NamedTuple):
    """An episode of T steps, as a replay rebuilt it or as --keep-observations stored it."""

    observation_layout: Layout
    action_layout: Layout
    observations: Array  # (T + 1, ...)
    actions: Array  # (T, ...)
    rewards: Array  # (T,)
    frame_rate: float | None
    successes: Array | None = None  # (T,): what `info` said after each step, if that is known

    def by_name(self) -> dict[str, Any]:
        """One plain array for each part, under names such as `observations/arm/joints`."""
        arrays = {"rewards": self.rewards.astype(np.float64)}
        for kind, layout, batch in (
            ("observations", self.observation_layout, self.observations),
            ("actions", self.action_layout, self.actions),
        ):
            for path, column in zip(layout.leaves, layout.columns(batch), strict=True):
                arrays[f"{kind}{path}".rstrip("/")] = column.astype(str) if column.dtype == object else column
        return arrays

    def as_episode(self, row: Mapping[str, Any]) -> Episode:
        """With its row of the ledger."""
        one_version = row["first_version"] == row["last_version"]
        return Episode(
            number=row["episode"],
            observations=self.observation_layout.tree(self.observations),
            actions=self.action_layout.tree(self.actions),
            rewards=self.rewards,
            extras={},
            versions=np.full(row["length"], row["first_version"] if one_version else -1),
            return_=row["return"],
            **{name: row[name] for name in ("seed", "terminated", "truncated", "success", "info", "group")},
        )


@dataclass(frozen=True)
class KeptEpisodes:
    """A file of --keep-observations: episodes laid end to end."""

    episodes: Array  # (n,)
    lengths: Array  # (n,)
    arrays: EpisodeArrays

    def to_npz(self) -> bytes:
        arrays = self.arrays
        spaces = [describe_space(layout.space) for layout in (arrays.observation_layout, arrays.action_layout)]
        about = json.dumps({"spaces": spaces, "frame_rate": arrays.frame_rate}, default=_encode)
        stored = {"about": np.array(about), "episodes": self.episodes, "lengths": self.lengths} | arrays.by_name()
        stored |= {} if arrays.successes is None else {"successes": arrays.successes}
        # `np.savez_compressed` writes the same format, but cannot be given a quicker level of compression.
        with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            for name, array in stored.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array, allow_pickle=False)
        return file.getvalue()

    @classmethod
    def from_npz(cls, path: Path, episode: int) -> "KeptEpisodes":
        """A file that does not list its episodes holds only this one."""
        with np.load(path, allow_pickle=False) as stored:
            about = json.loads(stored["about"].item(), object_hook=_decode)
            rewards = stored["rewards"]
            observed = Layout(build_space(about["spaces"][0]))
            acted = ActionLayout(build_space(about["spaces"][1]))
            episodes = stored.get("episodes", np.array([episode]))
            lengths = stored.get("lengths", np.array([len(rewards)]))

            def read(kind: str, layout: Layout, rows: int) -> Array:
                batch = layout.blank(rows)
                for leaf, column in zip(layout.leaves, layout.columns(batch), strict=True):
                    column[:] = stored[f"{kind}{leaf}".rstrip("/")]
                return batch

            observations = read("observations", observed, len(rewards) + len(episodes))
            actions = read("actions", acted, len(rewards)) if acted.nested else stored["actions"]  # may be wider
            columns = observations, actions, rewards, about["frame_rate"], stored.get("successes")
        return cls(episodes, lengths, EpisodeArrays(observed, acted, *columns))

    @functools.cached_property
    def _places(self) -> dict[int, tuple[int, int, int]]:
        stops = np.cumsum(self.lengths)
        places = zip(range(len(stops)), (stops - self.lengths).tolist(), stops.tolist(), strict=True)
        return dict(zip(self.episodes.tolist(), places, strict=True))

    def episode(self, number: int) -> EpisodeArrays:
        """It shares no memory with the others."""
        (place, start, stop), arrays = self._places[number], self.arrays
        return arrays._replace(
            observations=arrays.observations[start + place : stop + place + 1].copy(),
            actions=arrays.actions[start:stop].copy(),
            rewards=arrays.rewards[start:stop].copy(),
            successes=None if arrays.successes is None else arrays.successes[start:stop].copy(),
        )


def _encode(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    is_uniform = value.size and (value == value.flat[0]).all()  # as the bounds of an image are
    return {ARRAY: [value.flat[0] if is_uniform else value.tolist(), value.dtype.str, value.shape]}


def _decode(value: dict[str, Any]) -> Any:
    if ARRAY not in value:
        return value
    content, dtype, shape = value[ARRAY]
    return np.full(shape, content, dtype)
