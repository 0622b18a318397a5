"""Follows a batch of slots, whoever chooses their actions, and turns what it sees into reports."""

from collections.abc import Mapping
from time import perf_counter
from typing import Any

import numpy as np

from rollcast.actors.batches.single_envs import EpisodeEnd, SingleEnvBatch
from rollcast.actors.collectors.frames import FrameSink, LiveCapture
from rollcast.actors.collectors.step_buffer import EpisodeBatch, StepBuffer
from rollcast.actors.messages import ActorConfig, SampleReport
from rollcast.actors.scoring import EpisodeScorer
from rollcast.core.errors import InputError, explain
from rollcast.core.jobs import Jobs
from rollcast.core.layout import ContinuousActionError, MisfitError, NotFiniteError
from rollcast.core.normaliser import Normaliser
from rollcast.core.ranking import Contenders
from rollcast.core.records import Array, Fault, Rows, Traces
from rollcast.core.transitions import Transitions
from rollcast.media.overlays import levels
from rollcast.policies.interface import StateLostError

EXTRA = "extra:"  # keeps the policy's columns apart from the rest
ACTIVITIES = ("environment", "reset", "policy", "rendering")


class EpisodeCollector:
    """For each episode: `begin`, then `acted` and `stepped` at each batch step, until it ends or fails."""

    def __init__(
        self,
        slots: SingleEnvBatch,
        config: ActorConfig,
        sending: bool = False,
        audience: FrameSink | None = None,
        width: int = 0,
    ) -> None:
        """`width` is the whole batch's, where these slots are a part of it."""
        group, settings = slots.group, config.settings
        self._slots, self._group, self._config, self._audience = slots, group, config, audience
        self.sending, self.keeping = sending, sending or config.rules.need_episodes
        self._width = width or group.width
        self.tape, self._judge = StepBuffer(group.width), EpisodeScorer(config.rules, slots)
        self._filming = slots.render and group.capture == "live" and not group.render_problem
        self._live = LiveCapture(slots, config.camera, audience) if self._filming or audience else None
        self._contenders = [Contenders(ranking) for ranking in settings.videos.rankings()]
        self.playing: dict[int, int] = {}  # the episode, by row
        self._generators: dict[int, list[int]] = {}  # by episode
        self.faults: list[Fault] = []
        self.warnings: list[str] = []
        self.steps, self.called = 0, perf_counter()
        self.seconds = dict.fromkeys(ACTIVITIES, 0.0)

    def begin(
        self, row: int, episode: int, index: int, seed: int, version: int = 0, generator: list[int] | None = None
    ) -> None:
        """After the row's reset. `generator` is the state of its `np_random` before it."""
        self.playing[row] = episode
        self.tape.open(row, episode, index, seed, version)
        if generator:
            self._generators[episode] = generator
        if self._judge.attentive:
            self._judge.begin(row)
        if self._live:
            settings = self._config.settings
            ranked = bool(self._contenders) and episode % settings.videos.rank_every == 0
            picked = bool(settings.videos.every and settings.videos.picks(episode, index, self._width))
            self._live.begin(row, episode, self._filming and (ranked or picked))

    def maps(self, extras: Mapping[str, Any]) -> Array | None:
        """The overlay's map for each row. Raises MisfitError if the policy gave none."""
        if not (name := self._config.settings.frames.overlay):
            return None
        if name not in extras:
            raise MisfitError(
                f"--overlay needs the policy to return rollcast.Decision(actions, {{{name!r}: maps}}). "
                f"Its extras are: {', '.join(extras) or 'none'}."
            )
        maps = np.asarray(extras[name])
        maps = maps.squeeze(1 if maps.shape[1] == 1 else 3) if maps.ndim == 4 and 1 in maps.shape[1::2] else maps
        if maps.ndim != 3 or maps.dtype.kind not in "biuf" or not maps.size:
            raise MisfitError(f"The overlay {name!r} has shape {maps.shape}. Give numbers, as (slots, height, width).")
        return levels(maps)

    def acted(self, actions: Array, version: int, extras: Mapping[str, Any], maps: Array | None = None) -> None:
        """Before the slots step."""
        tape, slots = self.tape, self._slots
        tape.write("actions", actions)
        if self.keeping:
            tape.write("observations", slots.observation_layout.boxed(slots.observations))
            tape.write("versions", version)
            for name, values in extras.items():
                tape.write(EXTRA + name, values)
        if maps is not None and not self._filming:
            tape.write("maps", maps)
        if self._live:
            began = perf_counter()
            self._live.before_step(self.playing, maps)
            self.seconds["rendering"] += perf_counter() - began

    def stepped(self, rewards: list[float], ends: list[EpisodeEnd], version: int = 0) -> None:
        tape, slots, playing = self.tape, self._slots, self.playing
        tape.write("rewards", rewards)
        tape.advance()
        self.steps += len(playing)
        if self._judge.attentive:
            self._judge.watch(playing)
        if self._live:
            self._live.after_step(playing, rewards)
        for row, terminated, truncated, error in ends:
            if error:
                self.fail(row, error, tape.length(row) - 1)
                continue
            episode = playing.pop(row)
            if slots.infos[row] or self._judge.attentive:
                self._judge.end(row, episode)
            if self._live:
                began = perf_counter()
                self._live.end(row)
                self.seconds["rendering"] += perf_counter() - began
            tape.close(row, terminated, truncated, version, slots.observations[row : row + 1].copy())

    def fail(self, row: int, error: BaseException, step: int, certain: bool = True) -> None:
        self.blame(self.playing[row], error, step, certain)
        self.drop(row)

    def blame(self, episode: int, error: BaseException, step: int = 0, certain: bool = True) -> None:
        bad_input = isinstance(error, InputError) and not isinstance(error, NotFiniteError)
        passing, fatal = isinstance(error, StateLostError), isinstance(error, ContinuousActionError)
        self.faults.append(Fault(episode, explain(error), step, certain, bad_input, passing, fatal))

    def drop(self, row: int) -> None:
        """Forget the row's episode in play."""
        self._generators.pop(self.playing.pop(row), None)
        self.tape.drop(row)
        if self._live:
            self._live.drop(row)

    def abandon(self) -> None:
        for row in list(self.playing):
            self.drop(row)

    def take_back(self) -> Jobs:
        """Forget every episode that has not been reported, finished or not, and give them as jobs again."""
        jobs = [(episode, self.tape.index(row)) for row, episode in self.playing.items()]
        self.abandon()
        if cut := self.tape.cut():
            jobs += cut.table[["episode", "index"]].tolist()
        episodes, indices = np.array(sorted(jobs), np.int64).reshape(-1, 2).T
        return Jobs(self._group.number, episodes, indices)

    def capture_live(self) -> None:
        """Record the frames of the episodes that begin from now on."""
        self._slots.start_rendering()
        self._filming = True
        if not self._live:
            self._live = LiveCapture(self._slots, self._config.camera, None)
            for row, episode in self.playing.items():
                self._live.begin(row, episode, filmed=False)

    def report(self, normaliser: Normaliser | None = None) -> tuple[SampleReport, Transitions | None]:
        """What finished since the last report."""
        cut = self.tape.cut()
        rows, transitions = self._conclude(cut) if cut else (None, None)
        moments = transitions.measure(normaliser) if transitions and normaliser and self.sending else {}
        clips = self._audience.take() if self._audience else []
        slots, elapsed, longest = (
            self._slots,
            perf_counter() - self.called,
            max(map(self.tape.length, self.playing), default=0),
        )
        builds = slots.builds, slots.build_seconds
        report = SampleReport(
            rows, self.faults, self.steps, self.seconds, elapsed, moments, clips, self.warnings, *builds, longest
        )
        self.warnings, slots.builds, slots.build_seconds = [], 0, 0.0
        self.faults, self.steps, self.seconds = [], 0, dict.fromkeys(ACTIVITIES, 0.0)
        return report, transitions if self.sending else None

    def _conclude(self, cut: EpisodeBatch) -> tuple[Rows, Transitions | None]:
        table, rewards, maps = cut.table, cut.steps("rewards"), cut.columns.pop("maps", None)
        info = self._judge.conclude(table, rewards)
        transitions = self._transitions(cut, info) if self.keeping else None
        sound = np.ones(len(table), bool)
        if transitions and self._config.rules.need_episodes:
            faults = self._judge.apply_functions(transitions)
            sound = ~np.isin(table["episode"], [fault.episode for fault in faults])
            self.faults += faults
        wanted = self._shortlist(table[sound]) if self._filming or maps is not None else set()
        videos, kept = self._live.take(wanted) if self._live else {}, {}
        if maps is not None:
            places = zip(table["episode"].tolist(), table["length"], cut.ends, strict=True)
            kept = {episode: maps[end - length : end].copy() for episode, length, end in places if episode in wanted}
        rows = Rows(self._group.number, self._config.worker, table, self._traces(cut, rewards), info, videos, kept)
        return rows.select(sound), transitions

    def _transitions(self, cut: EpisodeBatch, info: dict[int, dict[str, Any]]) -> Transitions:
        group, observed, acted = self._group, self._slots.observation_layout, self._slots.action_layout
        cut.columns["observations"][cut.ends] = observed.boxed(cut.finals)
        columns = {name: column for name, column in cut.columns.items() if not name.startswith(EXTRA)}
        extras = {name.removeprefix(EXTRA): cut.columns[name] for name in cut.columns.keys() - columns.keys()}
        return Transitions(group.name, group.individual, cut.table, info, observed, acted, **columns, extras=extras)

    def _traces(self, cut: EpisodeBatch, rewards: Array) -> Traces | None:
        episodes, generators = cut.table["episode"].copy(), None
        if self._generators:
            generators = np.array([self._generators.pop(episode) for episode in episodes.tolist()], np.uint64)
        elif not self._group.seeded:
            return None
        actions, marks = cut.steps("actions"), self._slots.observation_layout.fingerprints(cut.finals)
        if actions.dtype == self._slots.action_layout.dtype:  # a wider type is kept, for the replay to use
            actions = _narrowed(actions)
        return Traces(episodes, cut.table["length"].copy(), actions, _narrowed(rewards), marks, generators)

    def _shortlist(self, table: Array) -> set[int]:
        """The episodes that may still get a video."""
        settings, episodes = self._config.settings, table["episode"]
        picked = (
            episodes[settings.videos.picks(episodes, table["index"], self._width)].tolist()
            if settings.videos.every
            else ()
        )
        return set(picked).union(*(contenders.sift(table) for contenders in self._contenders))


def _narrowed(column: Array) -> Array:
    """The column in a smaller type if that loses nothing: most rewards and discrete actions fit in a byte."""
    if column.dtype.kind in "if":
        with np.errstate(all="ignore"):
            for dtype in (np.int8, np.float32):
                if ((narrow := column.astype(dtype)).astype(column.dtype).view("u1") == column.view("u1")).all():
                    return narrow
    return column
