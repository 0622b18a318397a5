import json
from pathlib import Path

import numpy as np
import pytest
from helpers import frames, rows, run
from parts import jobs, sampler_of
from stable_baselines3.common.monitor import load_results
from toys import Counter

import rollcast
from rollcast.actors.messages import Budget
from rollcast.data.groups import Group
from rollcast.data.records import ErrorRow, Span
from rollcast.options.settings import Settings
from rollcast.recording.formats import group_to_json
from rollcast.recording.recorder import Recorder


def test_the_ledger_summary_monitor_file_and_description_agree():
    summary = run("CartPole-v1", episodes=300, workers=2, out="a", seed=7)
    found = rows("a")
    returns = [row["return"] for row in found]
    assert json.loads(Path("a/summary.json").read_text()) == summary
    assert summary["return"]["mean"] == pytest.approx(np.mean(returns))
    assert (summary["return"]["std"], summary.steps) == (pytest.approx(np.std(returns)), sum(returns))
    monitor = load_results("a").sort_values("episode")
    assert (monitor.r.tolist(), monitor.l.tolist()) == (returns, [row["length"] for row in found])
    description = json.loads(Path("a/run.json").read_text())
    assert [description[key] for key in ("format", "env", "policy", "seed")] == [1, "CartPole-v1", "random", 7]
    for row in found:
        assert row["slot"] == row["episode"] % 16 and row["batch_steps"] >= row["length"]
        assert row["time"] > description["started"] and (row["first_version"], row["last_version"]) == (0, 0)


def test_equal_negative_returns_tie_to_the_lower_number():
    class Flat(Counter):
        def reward(self, action):
            return -1.0 * (self.t == 1)

    summary = run(Flat, episodes=200, best=3, worst=2, workers=2)
    assert [video["path"] for video in summary.videos] == [
        *(f"videos/best/{n + 1}-episode-{n}.mp4" for n in range(3)),
        *(f"videos/worst/{n + 1}-episode-{n}.mp4" for n in range(2)),
    ]


def test_nothing_is_overwritten():
    assert run(Counter, episodes=1).folder != run(Counter, episodes=1).folder
    run(Counter, episodes=2, out="a")
    Path("b").mkdir()
    Path("b/monitor.csv").write_text("mine")
    before = {path: path.read_bytes() for path in Path().glob("[ab]/**/*") if path.is_file()}
    for out in "ab":
        with pytest.raises(rollcast.InputError, match="another --out"):
            run(Counter, episodes=3, out=out)
    assert before == {path: path.read_bytes() for path in Path().glob("[ab]/**/*") if path.is_file()}


def test_keeping_only_ranked_actions():
    summary = run(Counter, episodes=400, best=2, keep_actions="ranked", out="a")
    stored, ranked = rollcast.open("a"), [video["episode"] for video in summary.videos]
    assert [stored.episode(number).length for number in ranked] == [video["length"] for video in summary.videos]
    for number in set(range(0, 400, 7)) - set(ranked):
        with pytest.raises(rollcast.InputError, match="keep-actions"):
            stored.replay(number)


def test_a_class_that_the_folder_cannot_name_is_given_again():
    class Local(Counter):
        pass

    run(Local, episodes=3, out="a")
    with pytest.raises(rollcast.InputError, match="env="):
        rollcast.open("a").replay(1)
    assert len(frames(rollcast.open("a", env=Local).replay(1))) == rows("a")[1]["length"] + 1


@pytest.mark.parametrize("keep_actions", ["all", "ranked"])
@pytest.mark.parametrize("new_recorder", [False, True])
def test_a_repeated_delivery_changes_nothing(new_recorder, keep_actions):
    options = {"best": 2, "keep_actions": keep_actions}
    sampler = sampler_of(**options)
    sampler.submit(jobs(range(12)))
    sampler.sample(Budget())
    delivered, error = sampler.flush()[0].rows, ErrorRow(12, 0, 12, 1, 0, "broken")

    def recorded(folder, deliveries):
        folder.mkdir()
        (folder / "run.json").write_text(json.dumps({"format": 1, "env": "toy", "started": 0, "settings": {}}))
        recorder = None
        for count in deliveries:
            if recorder and new_recorder:
                recorder.close()
            if not recorder or new_recorder:
                (recorder := Recorder()).open(folder, Settings.from_keywords(options))
            recorder.plan([group_to_json(Group(capture="reuse"))], [Span(0, 0, 0, 13)])
            requests = recorder.record(delivered.select(delivered.table["episode"] < count))
            recorder.record_errors([error])
        actions = [recorder.ledger.replay_job(request.episode).trace.actions.tolist() for request in requests]
        ledger_rows = [row | {"time": None} for row in recorder.ledger.rows()]
        recorder.close()
        return ledger_rows, requests, actions, sorted((folder / "monitor.csv").read_text().splitlines())

    once = recorded(Path("once"), [12])
    assert recorded(Path("repeated"), [5, 12, 5, 12]) == once
    assert (len(once[0]), len(once[1]), len(once[3])) == (13, 2, 14)
