"""`--track mlflow`."""

import json
import os
import sys
import time
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from rollcast.analysis.results import Summary
from rollcast.trackers.tracker import Series, Tracker, prefix_among

TAG, PREFIXES = "rollcast.run", "rollcast.prefixes"
STATUSES = {"finished": "FINISHED", "interrupted": "KILLED", "failed": "FAILED"}
LONGEST_PARAMETER = 6000


class MlflowTracker(Tracker):
    """One MLflow run for each run folder. Several folders that join one active run each get a prefix there."""

    library = "mlflow"

    def __init__(self) -> None:
        super().__init__()
        imported = sys.modules.get("mlflow")
        active = imported.active_run() if imported else None  # MLflow keeps it by thread
        self._active: str | None = active.info.run_id if active else None
        if not imported:  # the next update tries again, where its client would for minutes
            os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")

    def connect(self, name: str, identity: str, notes: dict[str, Any]) -> Mapping[str, int]:
        import mlflow

        self._client = client = mlflow.MlflowClient()
        if notes.get("server") != mlflow.get_tracking_uri().rpartition("@")[2]:
            notes.clear()
            notes |= {"run": self._find(name, identity), "server": mlflow.get_tracking_uri().rpartition("@")[2]}
        self._run = notes["run"]
        stored = client.get_run(self._run).data
        prefixes = json.loads(stored.tags.get(PREFIXES, "{}"))
        self._prefix = prefix_among(prefixes, identity, name)
        client.set_tag(self._run, PREFIXES, json.dumps(prefixes | {identity: self._prefix}))
        self._parameters = set(stored.params)
        if self._run != self._active:
            client.update_run(self._run, status="RUNNING")
        return {
            key.removeprefix(self._prefix): max(each.step for each in client.get_metric_history(self._run, key))
            for key in stored.metrics
            if key.startswith(self._prefix)
        }

    def _find(self, name: str, identity: str) -> str:
        import mlflow

        if self._active:
            return self._active
        begun: Any = mlflow.search_runs(filter_string=f"tags.`{TAG}` = '{identity}'", output_format="list")
        if begun:  # the note of it was lost
            return str(begun[0].info.run_id)
        with mlflow.start_run(run_name=name, tags={TAG: identity}) as run:  # this reads MLflow's variables
            return str(run.info.run_id)

    def send_settings(self, settings: Mapping[str, str]) -> None:
        """MLflow lets no parameter change, so those of a resume that differ are left out."""
        from mlflow.entities import Param

        named = {self._prefix + name: value[:LONGEST_PARAMETER] for name, value in settings.items()}
        new = [Param(name, value) for name, value in named.items() if name not in self._parameters]
        self._client.log_batch(self._run, params=new)

    def send_series(self, series: Series) -> None:
        from mlflow.entities import Metric

        now = int(1000 * time.time())
        metrics = [Metric(self._prefix + name, value, now, step) for name in series for step, value in series[name]]
        self._client.log_batch(self._run, metrics)

    def send_video(self, name: str, path: Path, episode: int) -> None:
        self._client.log_artifact(self._run, str(path), str(PurePosixPath(self._prefix, name).parent))

    def finish(self, summary: Summary, figures: Mapping[str, float]) -> None:
        self._client.log_dict(self._run, dict(summary), f"{self._prefix}summary.json")
        if self._run != self._active:
            self._client.set_terminated(self._run, STATUSES[summary.status])
