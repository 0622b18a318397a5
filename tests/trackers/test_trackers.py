"""Each service's own client reads back what was sent."""

import json
import shutil
import socket
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest
from helpers import cli_json, frames, run
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import rollcast
from rollcast.rollout import tracking

pytestmark = pytest.mark.slow
SMALL = ["CartPole-v1", "--workers=0", "--best=2", "--size=60", "--success=20", "--out=exp"]


def curve(folder, tag):
    events = EventAccumulator(f"{folder}/tensorboard", {"scalars": 0}).Reload()
    return {event.step: pytest.approx(event.value) for event in events.Scalars(tag)}


@pytest.fixture
def mlflow(monkeypatch, tmp_path):
    import mlflow

    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "lab")
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", "")  # MLflow sets it
    mlflow.MlflowClient().search_experiments()  # this makes the database, which is slow on a busy machine
    return mlflow


def history(mlflow, tracked, name):
    return [(each.step, each.value) for each in mlflow.MlflowClient().get_metric_history(tracked.info.run_id, name)]


def test_mlflow_gets_one_run_with_nothing_twice_also_where_the_notes_are_lost(mlflow):
    cli_json("run", *SMALL, "--episodes=40", "--track=mlflow", "--env-arg=sutton_barto_reward=false")
    Path("exp/trackers/mlflow.json").unlink()
    for _ in range(2):
        summary = cli_json("run", *SMALL, "--episodes=300", "--resume", "--env-arg=sutton_barto_reward=false")
    (tracked,) = mlflow.search_runs(experiment_names=["lab"], output_format="list")
    assert (tracked.info.run_name, tracked.info.status, summary["warnings"]) == ("exp", "FINISHED", [])
    assert {"env": "CartPole-v1", "env_args": '{"sutton_barto_reward": false}'}.items() <= tracked.data.params.items()
    points = history(mlflow, tracked, "rollout/ep_rew_mean")
    assert len(points) == len(dict(points))
    assert dict(points) == curve("exp", "rollout/ep_rew_mean")
    for name, value, interval in (
        ("mean_return", summary["return"]["mean"], summary["return"]["intervals"]["mean"]),
        ("success_rate", summary["success_rate"], summary["success_interval"]),
    ):
        assert [tracked.data.metrics[f"summary/{name}{end}"] for end in ("", "_low", "_high")] == [value, *interval]
    assert len(history(mlflow, tracked, "summary/mean_return")) == 2
    artifacts = Path(mlflow.artifacts.download_artifacts(run_id=tracked.info.run_id))
    assert sorted(path.name for path in (artifacts / "videos").iterdir()) == ["best-1.mp4", "best-2.mp4"]
    assert (artifacts / "videos/best-1.mp4").read_bytes() == Path("exp", summary["videos"][0]["path"]).read_bytes()


def test_mlflows_active_run_is_joined_and_gets_each_evaluation(mlflow):
    with mlflow.start_run() as active:
        with rollcast.Rollout("CartPole-v1", workers=0, best=0, size=60, track="mlflow") as rollout:
            stages = [rollout.evaluate(3, label=steps) for steps in (0, 100)]
        second = run("CartPole-v1", episodes=3, track="mlflow", out="second")
        alike = [run("CartPole-v1", episodes=4 - n, seed=n, track="mlflow", out=f"{n}/eval") for n in (1, 2)]
        assert mlflow.get_run(active.info.run_id).info.status == "RUNNING"
    (tracked,) = mlflow.search_runs(output_format="list")
    assert history(mlflow, tracked, "eval/mean_reward") == [(stage.steps, stage.mean) for stage in stages]
    assert tracked.data.metrics["second/summary/mean_return"] == second["return"]["mean"]
    for prefix, summary in zip(("eval-2", "eval-3"), alike, strict=True):
        assert tracked.data.metrics[f"{prefix}/summary/mean_return"] == summary["return"]["mean"]
    video = mlflow.artifacts.download_artifacts(
        run_id=tracked.info.run_id, artifact_path="evaluation/stages/100/best-1.mp4"
    )
    assert len(frames(video)) == max(stages[1].returns) + 1


def test_a_tracker_that_hangs_neither_stops_nor_fails_the_run(mlflow, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as silent, monkeypatch.context() as changed:
        changed.setattr(tracking, "PATIENCE_SECONDS", 1)
        changed.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
        changed.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{silent.getsockname()[1]}")
        summary = run("CartPole-v1", episodes=50, track="mlflow", out="exp")
    assert (summary.status, summary.episodes) == ("finished", 50)
    assert "--resume sends it the rest" in summary.warnings[0]
    assert run("CartPole-v1", episodes=50, out="exp", resume=True).warnings == []


def wandb_records():
    """By run: the history and the summary, as W&B's own reader finds them in the files that `wandb sync` uploads."""
    runs = defaultdict(lambda: {"history": [], "summary": {}})
    for path in sorted(Path("wandb").glob("offline-run-*/*.wandb")):
        printed = subprocess.check_output([sys.executable, "-m", "wandb", "leet", "inspect", "--json", path])
        for record in map(json.loads, printed.splitlines()):
            if record["type"] == "history":
                runs[path.stem]["history"].append(record["history"]["item"] | {"folder": path.parent})
            elif record["type"] == "summary":
                runs[path.stem]["summary"] |= record["summary"].get("update", {})
    return runs


def test_wandb_gets_one_run_with_nothing_twice():
    cli_json("run", *SMALL, "--episodes=40", "--track=wandb")
    summary = cli_json("run", *SMALL, "--episodes=300", "--resume")
    (tracked,) = wandb_records().values()
    points = [(row["rollcast/steps"], row[tag]) for row in tracked["history"] if (tag := "rollout/ep_rew_mean") in row]
    assert len(points) == len(dict(points))
    assert dict(points) == curve("exp", "rollout/ep_rew_mean")
    assert tracked["summary"]["summary/success_rate_high"] == summary["success_interval"][1]
    *_, last = (row for row in tracked["history"] if "videos/best-1.path" in row)
    sent = last["folder"] / "files" / last["videos/best-1.path"]
    assert sent.read_bytes() == Path("exp", summary["videos"][0]["path"]).read_bytes()


def test_what_never_reached_wandbs_server_is_sent_again():
    cli_json("run", *SMALL, "--episodes=40", "--track=wandb")
    shutil.rmtree("wandb")
    # It stays offline, and so its run comes back empty, as from a server that has had nothing.
    program = """import rollcast, unittest.mock, wandb
init = wandb.init
wandb.init = lambda *args, **more: unittest.mock.Mock(
    wraps=(run := init(*args, **more)), offline=False, id=run.id, project=run.project
)
rollcast.run("CartPole-v1", out="exp", resume=True, workers=0, success=20)"""
    subprocess.run([sys.executable, "-c", program], check=True)
    (tracked,) = wandb_records().values()
    points = {row["rollcast/steps"]: row[tag] for row in tracked["history"] if (tag := "rollout/ep_rew_mean") in row}
    assert points == curve("exp", "rollout/ep_rew_mean")
    assert sum("videos/best-1.path" in row for row in tracked["history"]) == 1


def test_wandbs_active_run_is_joined_and_stays_open():
    program = """import rollcast, wandb
with wandb.init() as tracked:
    rollcast.run("CartPole-v1", episodes=5, workers=0, best=0, track="wandb")
    rollcast.run("CartPole-v1", episodes=2, workers=0, best=0, track="wandb", out="short")
    tracked.log({"mine": 1})"""
    subprocess.run([sys.executable, "-c", program], check=True)
    (tracked,) = wandb_records().values()
    assert tracked["summary"]["summary/episodes"] == 5
    assert [row["short/summary/episodes"] for row in tracked["history"] if "short/summary/episodes" in row] == [2]
    assert tracked["history"][-1]["mine"] == 1


def test_the_built_in_training_is_tracked(mlflow):
    flags = ["--steps=4096", "--set=evaluations=1", "--best=0", "--workers=0", "--track=mlflow"]
    summary = cli_json("train", "CartPole-v1", *flags)
    (tracked,) = mlflow.search_runs(experiment_names=["lab"], output_format="list")
    assert tracked.data.metrics["eval/mean_reward"] == summary["evaluations"][-1]["mean"]


def test_notes_that_cannot_be_stored_do_not_fail_the_run(monkeypatch):
    class Careless:
        def update(self, folder, notes, summary):
            notes["seen"] = {1}

    load = tracking.plugins.load
    monkeypatch.setattr(tracking.plugins, "load", lambda *args: Careless if args[1] == "mlflow" else load(*args))
    summary = run("CartPole-v1", episodes=3, track=["mlflow"])
    assert summary.episodes == 3 and "not JSON serializable" in summary.warnings[-1]
