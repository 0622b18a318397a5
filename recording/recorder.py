"""The recorder actor: the only writer of a run's folder, once that has been claimed."""

import contextlib
import copy
import functools
import itertools
import sqlite3
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ParamSpec, TypeVar, cast

import numpy as np

from rollcast.analysis.counting import Counting, is_error, refusal_of, where
from rollcast.analysis.decision import decide
from rollcast.analysis.estimates import Estimator
from rollcast.analysis.results import Evaluation, Summary
from rollcast.analysis.summary import scores_of, summarise
from rollcast.data.entries import Decision, Stage, VideosToCome
from rollcast.data.records import UNKNOWN, ErrorRow, Rows, Span, Video, blank_table, join_tables
from rollcast.errors import RunError, brief
from rollcast.options.settings import Settings
from rollcast.options.stored import stored_settings
from rollcast.recording import run_folder as files
from rollcast.recording.evaluations import add_evaluation, stage_results
from rollcast.recording.formats import Description, group_from_json
from rollcast.recording.ledger import Totals
from rollcast.recording.ledger_writer import LedgerWriter
from rollcast.recording.monitor import MonitorFile
from rollcast.recording.tensorboard import Curves, write_learning_curves
from rollcast.recording.videos import VideoStore, episode_videos, free_clip_path, is_whole, remove, write_video
from rollcast.report.tables import write_tables

P = ParamSpec("P")
T = TypeVar("T")
MOST_REQUESTS_IN_REPLY = 8
NOT_RECORDED = "It was not recorded as it played."


@dataclass(frozen=True)
class VideoRequest:
    """A ranked episode that has no video yet."""

    episode: int
    group: int
    seconds: float  # an estimate of the cost
    length: int
    problem: str  # why no replay can show it


def writes(method: Callable[P, T]) -> Callable[P, T]:
    """Turns a failure to write into a message for the user."""

    @functools.wraps(method)
    def guarded(*args: P.args, **keywords: P.kwargs) -> T:
        try:
            return method(*args, **keywords)
        except (OSError, sqlite3.DatabaseError) as error:
            raise RunError(
                f"The run folder cannot be written: {error}. What was recorded is kept. "
                "Make room or restore access, then continue with --resume."
            ) from None

    return guarded


class Recorder:
    """Writes the ledger and all that follows from it. Pages, plots and grids take long to make, so others bring those.

    It holds no state that the folder lacks, so a new recorder carries on where a dead one stopped.
    """

    def __init__(self) -> None:
        self._closing = contextlib.ExitStack()

    @writes
    def open(self, folder: Path, settings: Settings) -> None:
        self._folder, self._settings = folder, settings
        # A predecessor may still be on its way out.
        self._closing.callback(files.lock(folder, ".recorder.lock", wait=30).release)
        for partial in list(folder.rglob(".*.partial")):
            if not any(files.holds_run(each) for each in partial.parents if folder in each.parents):  # another's
                remove(partial)
        files.clear_killed_exports(folder.rglob(f"{files.EXPORT_SCRATCH}*"))
        description = self._description = files.read_description(folder)
        self.ledger = LedgerWriter(folder / files.LEDGER)
        self._closing.callback(self.ledger.close)
        if files.is_uploaded(folder):
            self.ledger.note_changes()
        self._groups, self._totals = self.ledger.groups(), self.ledger.totals()
        self._remove_cut_off_videos()
        self._monitor = MonitorFile(folder / files.MONITOR, self.ledger, description["env"], description["started"])
        self._closing.callback(self._monitor.close)
        self._curves = Curves(folder, self.ledger, description)
        self._closing.callback(self._curves.close)
        self._videos = VideoStore(folder, self._settings)
        if self._videos.has_work:
            for page in self.ledger.outcomes():
                for group in np.unique(page["group"]):
                    self._videos.offer(self._groups[group], page[page["group"] == group])
        self._videos.arrange()
        self._videos.remove_replaced()

    def _remove_cut_off_videos(self) -> None:
        """Removes incomplete videos, so that they are rendered again. One that no replay can make is kept."""
        for place in episode_videos(self._folder):
            if not is_whole(self._folder / place.path):
                job = self.ledger.replay_job(place.episode)
                if job and not self._groups[job.group].captures_as_it_plays:
                    remove(self._folder / place.path)

    def totals(self) -> Totals:
        """As the ledger's, without reading all its rows again."""
        return self._totals

    def read(self, query: Callable[..., T], *args: object) -> T:
        """Calls a method of the ledger."""
        return query(self.ledger, *args)

    @writes
    def plan(self, groups: list[dict[str, Any]], spans: list[Span]) -> None:
        self.ledger.plan(groups, spans)
        self._groups |= {group["number"]: group_from_json(group) for group in groups}
        self._curves.groups |= {group["number"]: self._groups[group["number"]] for group in groups}

    @writes
    def begin(self) -> None:
        """The run is about to play, so its summary would be out of date."""
        (self._folder / files.SUMMARY).unlink(missing_ok=True)

    def begin_stream(self, spans: list[Span]) -> None:
        self._curves.begin_stream(spans)

    @writes
    def end_stream(self) -> None:
        self._curves.end_stream()

    @writes
    def record(self, *reports: Rows) -> list[VideoRequest]:
        """Stores episodes, and gives some of the videos that are now wanted. A repeated delivery changes nothing."""
        needs_all_actions = any(self._groups[rows.group].in_order for rows in reports)
        ranked_only = self._settings.output.keep_actions == "ranked" and not needs_all_actions
        for rows in reports:
            self._store_observations(rows)
        new = self.ledger.add([replace(rows, traces=None) for rows in reports] if ranked_only else reports)
        for group in dict.fromkeys(rows.group for rows in new):
            table = join_tables([rows.table for rows in new if rows.group == group])
            drawn = np.concatenate([rows.groups for rows in new if rows.group == group])
            self._monitor.add(table)
            if not self._groups[group].policy_label:  # a running mean over several policies would hide each
                self._curves.add(table, self._groups[group], drawn)
            self._totals = self._totals.plus(table)
            for number in np.unique(drawn).tolist():
                self._videos.offer(self._groups[number], where(table, drawn == number))
        displaced = self._videos.arrange()
        for rows in reports:
            self._keep_for_videos(rows, displaced, ranked_only)
        requests = self.video_requests(MOST_REQUESTS_IN_REPLY)
        self.store_videos(*(Video(each.episode, problem=each.problem) for each in requests if each.problem))
        return [each for each in requests if not each.problem]

    def _keep_for_videos(self, rows: Rows, displaced: set[int], with_actions: bool) -> None:
        is_ranked = self._videos.is_ranked
        if with_actions and rows.traces:
            self.ledger.keep_traces(rows.traces, set(filter(is_ranked, rows.traces.episodes.tolist())), displaced)
        if rows.maps:
            self.ledger.keep_maps({episode: rows.maps[episode] for episode in filter(is_ranked, rows.maps)}, displaced)
        if rows.states or self._groups[rows.group].capture == "states":
            wanted = filter(self._videos.is_wanted, rows.states)
            self.ledger.keep_states({episode: rows.states[episode] for episode in wanted}, displaced)
        for video in rows.videos.values():
            self._videos.store(video)

    def _store_observations(self, rows: Rows) -> None:
        """Called before the rows are written, so that no row lacks its file."""
        for kept in rows.observations:
            if not (path := self._folder / files.OBSERVATIONS / kept.name).exists():
                path.parent.mkdir(exist_ok=True)
                with files.replacing(path) as file:
                    file.write(kept.data)

    @writes
    def record_errors(self, errors: list[ErrorRow]) -> None:
        recorded = {row["episode"] for row in self.ledger.chosen([error.episode for error in errors])}
        new = [error for error in errors if error.episode not in recorded]
        self.ledger.add_errors(errors, now := time.time())
        self._totals = self._totals._replace(errors=self._totals.errors + len(new))
        for error in new:
            if not self._groups[error.group].policy_label:
                table = blank_table(1)
                table["episode"], table["time"] = error.episode, now
                self._curves.add(table, self._groups[error.group])

    @writes
    def note(self, facts: dict[str, Any]) -> None:
        """Adds to the run's description what was found while it played: warnings, the audit, or a refusal."""
        if all(self._description.get(name) == value for name, value in facts.items()):
            return
        self._description |= cast(Description, copy.deepcopy(facts))  # in one process, they are still the caller's
        if facts.get("refusal"):
            self._curves.withdraw()
        files.write_json(self._folder / files.DESCRIPTION, self._description)

    def refusal(self, least_episodes: int) -> str:
        return refusal_of(self.ledger, self._description, True, least_episodes)

    def video_requests(self, most: int | None = None) -> list[VideoRequest]:
        """The ranked episodes that have no video yet."""
        requests = []
        for episode in itertools.islice(self._videos.wanted(), most):
            number, length = self.ledger.group_and_length(episode)
            group = self._groups[number]
            is_lost = group.captures_as_it_plays and not self.ledger.has_states(episode)
            problem = group.traits.render_problem or (NOT_RECORDED if is_lost else "")
            requests.append(VideoRequest(episode, number, (length + 1) * group.traits.frame_seconds, length, problem))
        return requests

    @writes
    def store_videos(self, *videos: Video) -> None:
        for video in videos:
            self._videos.store(video)
        self._videos.remove_replaced()
        if drawn := [video.episode for video in videos if video.data and self.ledger.has_states(video.episode)]:
            self.ledger.keep_states({}, drawn)

    def videos_to_come(self) -> VideosToCome:
        return self._videos.to_come()

    @writes
    def store_clips(self, by_stem: Mapping[str, bytes]) -> None:
        for stem, data in by_stem.items():
            write_video(free_clip_path(self._folder, stem, self._settings.frames.suffix), data)

    @writes
    def store_grid(self, path: Path, data: bytes) -> None:
        write_video(path, data)

    def store_derived(self, by_path: Mapping[str, bytes]) -> str:
        """Writes files that a run can go on without, such as its page. If that fails, gives the reason."""
        try:
            for name, data in by_path.items():
                (self._folder / name).parent.mkdir(exist_ok=True, parents=True)
                with files.replacing(self._folder / name, durable=False) as file:
                    file.write(data)
        except OSError as error:
            return brief(error)
        return ""

    @writes
    def add_evaluation(self, stage: Stage) -> Stage:
        return add_evaluation(self._folder, stage)

    def decision(self, most_rounds: int) -> Decision:
        return decide(self.ledger, self._description, most_rounds)

    def describe_stage(self, spans: list[Span], facts: Mapping[str, object]) -> Evaluation:
        """The latest stage of a training run's evaluations. `facts` are those that the ledger lacks."""
        groups = [self._groups[span.group] for span in spans]
        counting = Counting(self.ledger, self._description, spans[0].episode)
        results = Estimator(self.ledger, counting, self._description).results
        videos = episode_videos(self._folder, groups[0].subfolders[0].partition("/cases/")[0])
        outcomes = counting.of(groups)
        finished = outcomes[~is_error(outcomes)]
        cases = {group.case: stage_results(results([group])) for group in groups if group.case}
        return Evaluation(
            **facts,
            **stage_results(results(groups)),
            **({"cases": cases} if cases else {}),
            videos=[f"{files.EVALUATION}/{place.path.as_posix()}" for place in videos],
            returns=finished["return"].tolist(),
            lengths=finished["length"].tolist(),
            successes=(finished["success"][finished["success"] != UNKNOWN] == 1).tolist(),
        )

    @writes
    def write_results(self, summary: Summary | None = None) -> list[str]:
        """Writes the tables and the learning curves of a run with several policies. Gives the tables' paths."""
        summary = summary or summarise(self._folder, self.ledger, self._description)
        if summary["curves"]:
            write_learning_curves(self._folder, summary["curves"])
        scores = scores_of(self._groups.values(), summary.groups, stored_settings(self._description)["measure"])
        return write_tables(self._folder, summary["benchmark"], scores)

    def summarise(self, facts: Mapping[str, object]) -> Summary:
        """With the caller's facts about how the run went."""
        summary = summarise(self._folder, self.ledger, self._description)
        summary.update(facts, missing_videos=self._videos.missing("The run ended first: --resume renders it."))
        return summary

    def finish(self, summary: Summary, found: dict[str, Any]) -> Summary:
        """Writes the summary. `found` are the last facts for `note`, with all of the run's warnings."""
        summary["warnings"] = list(dict.fromkeys([*found["warnings"], *summary["warnings"]]))
        try:
            self.note(found)
            if summary["status"] == "finished":
                writes(self._curves.finish)()
            summary["tables"] = self.write_results(summary)
            writes(files.write_json)(self._folder / files.SUMMARY, summary)
        except RunError:
            if summary["status"] == "finished":  # otherwise the first failure is the one to tell
                raise
        return summary

    def close(self) -> None:
        self._closing.close()
