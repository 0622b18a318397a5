"""`rollcast.open`: a run folder, finished or still being written."""

import contextlib
import logging
import numbers
import os
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Unpack

from rollcast import usercode
from rollcast.actors.replay import Replayer
from rollcast.analysis.counting import Counting, is_error
from rollcast.analysis.results import Summary
from rollcast.analysis.summary import summarise
from rollcast.data.entries import Row
from rollcast.data.records import Episode, ReplayJob
from rollcast.envs.group_spec import GroupSpec
from rollcast.errors import InputError, RollcastError, bad_paths_as_input_errors
from rollcast.media.video import converted
from rollcast.options.declaration import check_keywords
from rollcast.options.keywords import OpeningOptions, PoolOptions, ReplayOptions
from rollcast.options.settings import VideoOptions
from rollcast.recording import run_folder as files
from rollcast.recording.downloads import local_folder
from rollcast.recording.ledger import reading
from rollcast.recording.videos import FORMATS, episode_videos, read_video, write_video
from rollcast.runtime.output import logging_to_stderr
from rollcast.runtime.store import with_urls
from rollcast.tools.export.formats import COLUMNS, flat
from rollcast.tools.replayable import ReplayableRun, render

log = logging.getLogger("rollcast")


class ExportOptions(OpeningOptions, PoolOptions, total=False):
    """The flags of `rollcast export`."""

    best: int | str | None
    successes: bool
    group: str | None
    name: str | None
    picture: Any
    skip_diverged: bool


def open_run(
    folder: str | os.PathLike[str],
    env: object = None,
    python: str | os.PathLike[str] | None = None,
    *,
    trust_code: bool = False,
    env_args: Mapping[str, object] | None = None,
    policy_args: Mapping[str, object] | None = None,
) -> "Run":
    """Open a run folder, or a copy of the one at a URL as it is now.

    `env` stands in for an environment that the folder cannot name, such as a notebook's class, and `python` for an
    interpreter that has moved. `trust_code` lets a folder that someone else made run the code that it names, from now
    on. `env_args` and `policy_args` give the secrets that were not stored.
    """
    if not isinstance(folder, str | os.PathLike):
        raise InputError(f"Give the path of a run folder, not {folder!r}.")
    return Run(local_folder(folder), env, python, trust_code, env_args, policy_args)


class Run(ReplayableRun):
    """What `rollcast.open` returns: a run, finished or not.

    Attributes:
        folder (Path): The run folder.
        description (dict): The content of run.json.
    """

    def __repr__(self) -> str:
        return f"Run({with_urls(self.folder)!r})"

    @property
    def summary(self) -> Summary:
        """As in summary.json, or worked out from the ledger while there is none."""
        if stored := files.read_json(self.folder / files.SUMMARY):
            return Summary(stored)
        with reading(self.folder) as ledger:
            return summarise(self.folder, ledger, self.description)

    @property
    def videos(self) -> list[Path]:
        """The paths of the episodes' videos."""
        return [self.folder / place.path for place in episode_videos(self.folder)]

    def rows(self) -> Iterator[Row]:
        """The ledger, one dict for each episode, in episode order."""
        with reading(self.folder) as ledger:
            yield from ledger.rows()

    def failures(self) -> Iterator[Row]:
        """The rows of the episodes that the success rate counts as failures, and of all errors."""
        with reading(self.folder) as ledger:
            counting = Counting(ledger, self.description)
        is_failure = (counting.played["success"] == 0) | is_error(counting.played)
        if len(is_failure) and not (counting.with_signal or is_failure.any()):
            raise InputError(f"{self.folder} has no success signal, so it has no failures. Run again with --success.")
        return self._rows_of(counting.played["episode"][is_failure].tolist())

    def _rows_of(self, episodes: list[int]) -> Iterator[Row]:
        with reading(self.folder) as ledger:
            yield from ledger.chosen(episodes)

    def table(self) -> Any:
        """The ledger as a pandas DataFrame, by episode, with a column `info/PATH` for each recorded value."""
        pandas = usercode.require("pandas", "table()")
        rows = list(map(flat, self.rows()))
        table = pandas.DataFrame(rows, columns=None if rows else list(COLUMNS))
        table["seed"] = pandas.array([row["seed"] for row in rows], "Int64")  # floats would round them
        return table.set_index("episode")

    def export(self, to: str, out: str | os.PathLike[str] | None = None, **options: Unpack[ExportOptions]) -> Path:
        """Write the episodes in another tool's format, and give the path. Keywords mirror `rollcast export`."""
        from rollcast.tools.export.export import export

        check_keywords(options, ExportOptions.__annotations__)
        return export(self, to, out, **self._others(options))

    def _repr_html_(self) -> str:
        from rollcast.report.pages import notebook_card

        return notebook_card(self.folder)

    def row(self, episode: int) -> Row:
        """One episode's row of the ledger."""
        with reading(self.folder) as ledger:
            if isinstance(episode, numbers.Integral) and 0 <= episode < 2**63 and (row := ledger.row(episode)):
                return row
            highest = ledger.next_number() - 1
        known = f"The highest is {highest}." if highest >= 0 else "It has none yet."
        shown = episode if isinstance(episode, numbers.Integral) else repr(episode)
        raise InputError(f"{self.folder} has no episode {shown}. {known}")

    def episode(self, number: int) -> Episode:
        """An episode's arrays, as `keep_observations` stored them or as a checked replay rebuilds them.

        The policy's extras are not stored.
        """
        row = self.row(number)
        with reading(self.folder) as ledger:
            path = self.kept_files(ledger, [number]).get(number)
        if path and not row["error"]:
            return self.kept_arrays(number, path).as_episode(row)
        spec, replay_job = self._replay_job(number)
        with contextlib.closing(Replayer(threading.Event())) as replayer:
            return replayer.observe(spec, replay_job).as_episode(row)

    @bad_paths_as_input_errors()
    def replay(self, episode: int, out: str | os.PathLike[str] | None = None, **options: Unpack[ReplayOptions]) -> Path:
        """Write an episode's video, by default to videos/episode-N.mp4 in the run folder, and give its path.

        The suffix of `out` chooses the format, and no file is overwritten there. Keywords, such as `caption=True`,
        replace the run's own.
        """
        self.row(episode)
        video_options, is_named = self._others(options), out is not None
        if out is None:
            suffix = VideoOptions(video_format=video_options.get("video_format", self._settings["video_format"])).suffix
            out = self.folder / files.VIDEOS / f"episode-{episode}{suffix}"
        path = files.out_path(out)
        if (video_format := FORMATS.get(path.suffix.lower())) is None:
            raise InputError(f"{path} must end in .mp4, .gif or .avi, or in .frames for a folder of PNG files.")
        if video_options.pop("video_format", video_format) != video_format:
            raise InputError(f"The name {path} asks for {video_format}. Change it, or leave --video-format out.")
        if is_named and path.exists() and (any(path.iterdir()) if path.is_dir() else path.stat().st_size):
            raise InputError(f"{path} exists. Remove it, or choose another --out.")
        data = self.video_bytes(episode, video_format, **video_options)
        try:
            write_video(path, data)
        except OSError as error:
            raise InputError(f"{path} cannot be written: {error.strerror}. Choose another --out.") from None
        return path

    def debug(self, episode: int, policy: object = None, **options: Unpack[OpeningOptions]) -> None:
        """Play an error's episode again in this thread, and raise what the environment or the policy raises.

        `policy` stands in for one that the folder cannot name. The keywords are those of `rollcast.open`.
        """
        from rollcast.tools.debugging import play_again

        check_keywords(self._others(options), ())

        if not (row := self.row(episode))["error"]:
            raise InputError(f"Episode {episode} is no error. replay() renders it, and episode() gives its arrays.")
        with logging_to_stderr():
            play_again(self, row, policy)

    def video_bytes(self, episode: int, video_format: str = "mp4", **video_options: object) -> bytes:
        """A stored video in another format is converted only if there is no replay, since formats lose detail."""
        stored = next((place for place in episode_videos(self.folder) if place.episode == episode), None)
        if video_options or not stored:
            return self._rendered(episode, video_format, video_options)
        data = read_video(self.folder / stored.path)
        if FORMATS[stored.suffix] == video_format:
            return data
        try:
            return self._rendered(episode, video_format, {})
        except RollcastError:
            return converted(data, video_format)

    def _rendered(self, episode: int, video_format: str, video_options: Mapping[str, object]) -> bytes:
        camera = self.camera(video_format, **video_options)
        spec, replay_job = self._replay_job(episode)
        if replay_job.maps is None and camera.options.overlay:
            log.warning(
                f"Episode {episode} gets no overlay: maps are kept only for the episodes that have a video in the run."
            )
        return render(spec, replay_job, camera)

    def _replay_job(self, episode: int) -> tuple[GroupSpec, ReplayJob]:
        if error := self.row(episode)["error"]:
            raise InputError(
                f"There is nothing to replay. {error}\n`rollcast replay` or debug() plays it again for a debugger."
            )
        with reading(self.folder) as ledger:
            replay_job = self.replay_job(ledger, episode)
            return self.spec(ledger.groups()[replay_job.group]), replay_job
