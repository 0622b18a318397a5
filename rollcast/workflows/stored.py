"""`rollcast.open`: a run folder, finished or still being written."""

import contextlib
import json
import numbers
import os
import sys
import threading
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from rollcast.actors.messages import Assignment
from rollcast.actors.replay import Replayer
from rollcast.core.errors import InputError, RunError
from rollcast.core.records import Episode, Ticket
from rollcast.envs.source import EnvSource
from rollcast.recording import folder as files
from rollcast.recording.gallery import filled_places
from rollcast.recording.ledger import reading
from rollcast.recording.summary import Summary, summarise
from rollcast.rollout.description import OPAQUE


def open_run(folder: str | os.PathLike[str], env: Any = None) -> "Run":
    """Open a run folder. `env` stands in for an environment that the folder cannot name, such as a notebook's class."""
    return Run(Path(folder).expanduser(), env)


class Run:
    """Reading runs none of the folder's code. `episode` and `replay` build the environment that it names."""

    def __init__(self, folder: Path, env: Any = None) -> None:
        self.folder = folder
        self.description = files.read_description(folder)
        self._env = env

    def __repr__(self) -> str:
        return f"Run({str(self.folder)!r})"

    @property
    def summary(self) -> Summary:
        """As in summary.json, or worked out from the ledger while there is none."""
        with contextlib.suppress(FileNotFoundError, ValueError):
            return Summary(json.loads((self.folder / files.SUMMARY).read_text("utf-8")))
        with reading(self.folder) as ledger:
            return summarise(self.folder, ledger, self.description)

    @property
    def videos(self) -> list[Path]:
        return [self.folder / place.path for place in filled_places(self.folder)]

    def rows(self) -> Iterator[dict[str, Any]]:
        """The ledger, one dict for each episode, in episode order."""
        with reading(self.folder) as ledger:
            yield from ledger.rows()

    def row(self, episode: int) -> dict[str, Any]:
        with reading(self.folder) as ledger:
            if isinstance(episode, numbers.Integral) and 0 <= episode < 2**63 and (row := ledger.row(episode)):
                return row
            highest = ledger.totals()[4] - 1
        known = f"The highest is {highest}." if highest >= 0 else "It has none yet."
        raise InputError(f"{self.folder} has no episode {episode}. {known}")

    def episode(self, number: int) -> Episode:
        """An episode's arrays, rebuilt by checked replay. The policy's extras are not stored."""
        row, (assignment, ticket) = self.row(number), self._ticket(number)
        with contextlib.closing(Replayer(threading.Event())) as replayer:
            slots, observations = replayer.observe(assignment, ticket)
        trace, acted = ticket.trace, slots.action_layout
        one_version = row["first_version"] == row["last_version"]
        return Episode(
            number=number,
            observations=slots.observation_layout.tree(observations),
            actions=acted.tree(trace.actions.astype(acted.dtype)),
            rewards=trace.rewards.astype(np.float64),
            extras={},
            versions=np.full(row["length"], row["first_version"] if one_version else -1),
            return_=row["return"],
            **{name: row[name] for name in ("seed", "terminated", "truncated", "success", "info", "group")},
        )

    def replay(self, episode: int, out: str | os.PathLike[str] | None = None) -> Path:
        """Write an episode's video, by default to videos/episode-N.mp4 in the run folder, and give its path."""
        self.row(episode)
        path = Path(out).expanduser() if out is not None else self.folder / files.VIDEOS / f"episode-{episode}.mp4"
        if path.suffix.lower() != ".mp4":
            raise InputError(f"{path} must end in .mp4.")
        data = self.video_bytes(episode)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with files.replacing(path) as file:
                file.write(data)
        except OSError as error:
            raise InputError(f"{path} cannot be written: {error.strerror}. Choose another --out.") from None
        return path

    def video_bytes(self, episode: int) -> bytes:
        """From the ranked videos where it is among them, which is the only source for live capture."""
        for place in filled_places(self.folder):
            if place.episode == episode:
                return (self.folder / place.path).read_bytes()
        with contextlib.closing(Replayer(threading.Event())) as replayer:
            video = replayer.film(*self._ticket(episode))
        if video.problem:
            raise RunError(f"Episode {episode} cannot be shown. {video.problem}")
        return video.data

    def _ticket(self, episode: int) -> tuple[Assignment, Ticket]:
        row = self.row(episode)
        if row["error"]:
            raise InputError(f"There is nothing to replay. {row['error']}")
        with reading(self.folder) as ledger:
            ticket, groups = ledger.ticket(episode), ledger.groups()
        if ticket is None:
            why = (
                "--seeding worker records no seeds"
                if row["seed"] is None
                else "--keep-actions ranked dropped its actions"
            )
            raise InputError(f"Episode {episode} cannot be replayed: {why}. Only the ranked episodes have videos.")
        group = groups[ticket.group]
        if OPAQUE in repr(group.env_args) and self._env is not None:
            group = replace(group, env_args={})  # the caller's factory supplies what could not be stored
        elif self._env is None and (group.env.startswith("<") or OPAQUE in repr(group.env_args)):
            raise InputError(
                f"The run's environment {group.env} was made from Python objects, which the folder cannot name. "
                "Give it again: rollcast.open(folder, env=...), or --env file.py:name."
            )
        if self._env is None and self.description["working_folder"] not in sys.path:
            sys.path.append(self.description["working_folder"])  # for `module:name`
        return Assignment(group, EnvSource.find(group.env if self._env is None else self._env)), ticket
