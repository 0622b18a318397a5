"""What every tracker is sent, as read from the run folder."""

import importlib.util
import json
import re
import tempfile
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from rollcast import usercode
from rollcast.analysis.results import Summary
from rollcast.data.entries import Results, Stage
from rollcast.media.video import converted
from rollcast.recording import run_folder as files
from rollcast.recording.evaluations import read_evaluations, scalars_of
from rollcast.recording.formats import Description
from rollcast.recording.tensorboard import ScalarReader
from rollcast.recording.videos import episode_videos, read_video

Series = dict[str, list[tuple[int, float]]]  # by name: steps and values, in order
MOST_POINTS = 200  # of one curve in one update
MOST_RANKS, MOST_GROUPS = 20, 100
SECTIONS = ("rollout", "eval", "time", "summary", "curves", files.VIDEOS, files.EVALUATION)


def prefix_among(prefixes: Mapping[str, str], identity: str, name: str) -> str:
    """For a folder's series in a tracked run that others have joined too. `prefixes` are by identity."""
    if identity in prefixes or not prefixes:
        return prefixes.get(identity, "")
    taken = {*prefixes.values(), *(f"{each}/" for each in SECTIONS)}
    wanted = (f"{each}/" for each in files.numbered(re.sub(r"[^\w.-]", "-", name)))
    return next(each for each in wanted if each not in taken)


class Tracker(ABC):
    """Sends what is new since the last update. A subclass talks to one service."""

    library: ClassVar[str]

    def __init__(self) -> None:
        if importlib.util.find_spec(self.library) is None:
            raise usercode.missing_package(self.library, f"--track {self.library}")
        self._is_connected = False
        self._scalars = ScalarReader()
        self._unsent = defaultdict[str, list[Any]](list)

    @abstractmethod
    def connect(self, name: str, identity: str, notes: dict[str, Any]) -> Mapping[str, int]:
        """Finds or begins the tracked run. Gives the last step that the service has of each series."""

    @abstractmethod
    def send_settings(self, settings: Mapping[str, str]) -> None: ...

    @abstractmethod
    def send_series(self, series: Series) -> None: ...

    @abstractmethod
    def send_video(self, name: str, path: Path, episode: int) -> None:
        """The file has the name's last part, and is an MP4 or a GIF."""

    @abstractmethod
    def finish(self, summary: Summary, figures: Mapping[str, float]) -> None: ...

    def update(self, folder: Path, notes: dict[str, Any], summary: Summary | None) -> None:
        if not self._is_connected:
            description = files.read_description(folder)
            on_server = self.connect(folder.name, f"{description['started']:.6f}".replace(".", ""), notes)
            noted = notes.setdefault("steps", {})
            noted |= {name: max(step, noted.get(name, step)) for name, step in on_server.items()}
            self.send_settings(_settings(description))
            self._is_connected = True
        for name, step, value in self._scalars.read(folder / files.TENSORBOARD):
            self._unsent[name].append((step, value))
        figures = dict(_figures(summary)) if summary else {}
        series = {name: _thinned(points) for name, points in self._unsent.items()}
        series |= _evaluations(read_evaluations(folder))
        if summary:
            series |= _learning_curves(summary) | {name: [(summary.steps, value)] for name, value in figures.items()}
        if new := {
            name: own for name, points in series.items() if (own := _after(points, notes["steps"].get(name, -1)))
        }:
            self.send_series(new)
            notes["steps"] |= {name: points[-1][0] for name, points in new.items()}
        self._unsent.clear()
        self._send_videos(folder, notes.setdefault("videos", {}))
        if summary:
            self.finish(summary, figures)

    def _send_videos(self, folder: Path, sent: dict[str, int]) -> None:
        """`sent` has the episode of each."""
        for top, run in ((files.VIDEOS, folder), (files.EVALUATION, folder / files.EVALUATION)):
            for place in episode_videos(run):
                if not 0 < place.rank <= MOST_RANKS:
                    continue
                name = Path(top, place.subfolder, f"{place.kind}-{place.rank}")
                if sent.get(str(name)) == place.episode:
                    continue
                try:
                    data = read_video(run / place.path)
                except FileNotFoundError:  # its rank has just changed
                    continue
                is_playable = place.suffix in (".mp4", ".gif")
                with tempfile.TemporaryDirectory() as scratch:
                    path = Path(scratch, name.name + (place.suffix if is_playable else ".mp4"))
                    path.write_bytes(data if is_playable else converted(data, "mp4"))
                    self.send_video(name.as_posix(), path, place.episode)
                sent[str(name)] = place.episode


def _settings(description: Description) -> dict[str, str]:
    """They are stored without their secrets."""
    named = {"env": description["env"], "policy": description["policy"], **description.get("goal", {})}
    settings = {name: value for name, value in (named | description["settings"]).items() if value not in (None, [], {})}
    return {name: value if isinstance(value, str) else json.dumps(value) for name, value in settings.items()}


def _thinned(points: list[tuple[int, float]]) -> list[tuple[int, float]]:
    return [points[place] for place in np.unique(np.linspace(0, len(points) - 1, MOST_POINTS).round().astype(int))]


def _after(points: list[tuple[int, float]], last_step: int) -> list[tuple[int, float]]:
    return sorted({step: value for step, value in points if step > last_step}.items())


def _evaluations(stages: list[Stage]) -> Series:
    """A stage that does not come after the one before it, such as one of the best weights, has series of its own."""
    series: Series = defaultdict(list)
    for number, stage in enumerate(stages):
        for name, value in scalars_of(stage, with_intervals=True).items():
            is_later = name not in series or stage["steps"] > series[name][-1][0]
            own = name if is_later else f"{name}/{files.safe_name(str(stage['label']))}-{number}"
            series[own].append((stage["steps"], value))
    return series


def _learning_curves(summary: Summary) -> Series:
    series = {}
    for curve in summary["curves"]:
        name = "/".join(map(files.safe_name, ("curves", curve["algorithm"], curve["task"], curve["measure"])))
        for ending, values in (("", curve["mean"]), ("_low", curve["low"]), ("_high", curve["high"])):
            points = zip(map(int, curve["steps"]), values, strict=True)
            series[name + ending] = [(step, value) for step, value in points if value is not None]
    return series


def _figures(summary: Summary) -> Iterator[tuple[str, float]]:
    named: list[tuple[str, Results | Summary]] = [("summary", summary)]
    for each in [*summary["policies"], *summary["groups"]][:MOST_GROUPS]:
        named.append((f"summary/{files.safe_name(each['name'])}", each))
    for prefix, results in named:
        returns = results["return"]
        estimates = {
            f"{name}_return": (returns[name], returns["intervals"][name]) for name in ("mean", "median", "iqm")
        }
        estimates["success_rate"] = results["success_rate"], results["success_interval"]
        yield from ((f"{prefix}/{name}", results[name]) for name in ("episodes", "errors"))
        for name, (value, interval) in estimates.items():
            values = zip(("", "_low", "_high"), (value, *(interval or ())), strict=False)
            yield from ((f"{prefix}/{name}{ending}", each) for ending, each in values if each is not None)
