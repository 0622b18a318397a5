"""`--track wandb`."""

import os
import sys
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rollcast.analysis.results import Summary
from rollcast.trackers.tracker import Series, Tracker, prefix_among

STEPS = "rollcast/steps"  # the axis of each curve. The program's own `step` is left alone
STEPS_SENT, VIDEOS_SENT = "rollcast_sent", "rollcast_videos"  # in the tracked run's config
CONNECT_SECONDS = 15


class WandbTracker(Tracker):
    """One Weights & Biases run for each run folder."""

    library = "wandb"

    def __init__(self) -> None:
        super().__init__()
        self._active = getattr(sys.modules.get("wandb"), "run", None)

    def connect(self, name: str, identity: str, notes: dict[str, Any]) -> Mapping[str, int]:
        import wandb

        own = notes.get("run") or (self._active.id if self._active else os.environ.get("WANDB_RUN_ID", identity))
        if self._active and self._active.id == own:
            self._run = self._active
        else:
            settings = wandb.Settings(init_timeout=CONNECT_SECONDS, console="off", quiet=True)
            shown = os.environ.get("WANDB_NAME", name)
            project = notes.get("project")
            self._run = wandb.init(
                None, project, id=own, name=shown, resume="allow", reinit="create_new", settings=settings
            )
        notes |= {"run": self._run.id, "project": self._run.project}
        self._defined = set[str]()
        prefixes = dict(self._run.config.get("rollcast_prefixes") or {})
        self._prefix = prefix_among(prefixes, identity, name)
        self._run.config.update({"rollcast_prefixes": prefixes | {identity: self._prefix}}, allow_val_change=True)
        if not self._run.offline:  # its client only queues, so after a kill the notes may be ahead of the server
            notes |= {"steps": {}, "videos": self._noted(VIDEOS_SENT)}
        return self._noted(STEPS_SENT)

    def _noted(self, key: str) -> dict[str, int]:
        return dict(self._run.config.get(self._prefix + key) or {})

    def _note(self, key: str, sent: dict[str, int]) -> None:
        """With this, a resume on a machine that lacks the notes sends nothing twice."""
        self._run.config.update({self._prefix + key: self._noted(key) | sent}, allow_val_change=True)

    def send_settings(self, settings: Mapping[str, str]) -> None:
        self._run.config.update({f"{self._prefix}rollcast": dict(settings)}, allow_val_change=True)

    def send_series(self, series: Series) -> None:
        by_step: dict[int, dict[str, float]] = defaultdict(dict)
        for name, points in series.items():
            if name not in self._defined:
                self._defined.add(name)
                self._run.define_metric(self._prefix + name, step_metric=self._prefix + STEPS)
            for step, value in points:
                by_step[step][self._prefix + name] = value
        for step in sorted(by_step):
            self._run.log({self._prefix + STEPS: step, **by_step[step]})
        self._note(STEPS_SENT, {name: own[-1][0] for name, own in series.items()})

    def send_video(self, name: str, path: Path, episode: int) -> None:
        import wandb

        video: Any = wandb.Video
        self._run.log({self._prefix + name: video(str(path), format=path.suffix[1:])})
        self._note(VIDEOS_SENT, {name: episode})

    def finish(self, summary: Summary, figures: Mapping[str, float]) -> None:
        self._run.summary.update({self._prefix + name: value for name, value in figures.items()})
        if self._run is not self._active:
            self._run.finish(exit_code=int(summary.status != "finished"))
