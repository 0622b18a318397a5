"""--milestones, from the steps' infos to the summary, the videos, the page and `compare`."""

import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from helpers import cli, rows, run
from toys import Counter

import rollcast

KEYS = ("reached", "grasped", "lifted")


class Pick(Counter):
    """Each key is true for one step only. The further an episode gets, the more reward it has."""

    def __init__(self, render_mode=None, most=3):
        super().__init__(render_mode, length=5)
        self.most = most

    def reward(self, action):
        return min(self.key % 4, self.most) + self.key % 97 / 100

    def info(self):
        stage = min(self.key % 4, self.most)
        return {key: self.t == place + 1 <= stage for place, key in enumerate(KEYS)} | {"is_success": stage == 3}


def stages(summary):
    return np.array([row["seed"] % 4 for row in rows(summary)])


@pytest.mark.parametrize(
    "options", [{"workers": 0}, {"capture": "live"}, pytest.param({"workers": 2}, marks=pytest.mark.slow)]
)
def test_rates_are_of_any_step_and_failed_videos_take_each_kind_in_turn(options):
    summary = run(Pick, episodes=40, milestones="reached, grasped,lifted", failed=5, **options)
    stage, returns = stages(summary), [row["return"] for row in rows(summary)]
    assert [(each["name"], each["rate"]) for each in summary.milestones] == [
        (key, np.mean(stage > place)) for place, key in enumerate(KEYS)
    ]
    assert summary.milestones[2]["interval"] == summary.success_interval
    by_stage = [sorted(np.flatnonzero(stage == each), key=returns.__getitem__) for each in range(3)]
    assert [video["episode"] for video in summary.videos] == [own[turn] for turn in (0, 1) for own in by_stage][:5]
    assert [video["passed"] for video in summary.videos[:3]] == ["no milestone", "reached", "grasped"]
    assert "passed <b>grasped</b>" in Path(summary.folder, "index.html").read_text()
    assert [row["info"]["milestone/grasped"] for row in rows(summary)] == list(stage > 1)
    assert "grasped" in Path(summary.folder, "index.html").read_text().partition("milestone 2")[0][-200:]


def test_a_resumed_run_ranks_its_stored_failures_in_the_same_way():
    run(Pick, episodes=30, milestones=KEYS, out="resumed")
    resumed = run(Pick, episodes=31, milestones=KEYS, out="resumed", resume=True, failed=3)
    assert [stages(resumed)[video["episode"]] for video in resumed.videos] == [0, 1, 2]


def test_a_vector_environment_has_them_too():
    summary = run(lambda: gym.vector.SyncVectorEnv([Pick] * 4), episodes=40, milestones=KEYS)
    stage = np.array([row["return"] // 5 for row in rows(summary)])
    assert [each["rate"] for each in summary.milestones] == [np.mean(stage > place) for place in range(3)]


def test_a_count_is_passed_even_if_it_skips_one():
    class Placing(Counter):
        def info(self):
            return {"placed": self.key % 4 * (self.t > 1)}

    summary = run(Placing, episodes=40, milestones="placed", env_args={"length": 5})
    assert summary.milestones[0]["rate"] == np.mean(stages(summary) > 0)


def test_compare_names_the_milestones_that_only_one_run_has():
    run(Pick, episodes=8, milestones=KEYS, out="a")
    run(Pick, episodes=8, milestones=KEYS[:1], out="b")
    assert "Only A has the milestones grasped, lifted." in " ".join(rollcast.compare("a", "b", videos=0).notes)


def test_a_key_that_info_never_has_gets_no_rate():
    summary = run(Pick, episodes=8, milestones=["reached", "grapsed"])
    assert summary.milestones[1]["rate"] is None and "found no flag 'grapsed'" in summary.warnings[0]
    with pytest.raises(rollcast.InputError, match="different keys"):
        run(Pick, milestones="reached,,lifted")


@pytest.mark.slow
def test_the_commands_show_them_and_list_the_failures():
    a = run(Pick, episodes=40, milestones=KEYS, out="a")
    run(Pick, episodes=40, milestones=KEYS[::-1], env_args={"most": 1}, out="b")
    found = rollcast.compare("a", "b", videos=0, out="both")
    assert [(each["name"], each["a"], each["b"]) for each in found.milestones] == [
        (key, np.mean(stages(a) > place), np.mean(stages(a) > 0) * (not place)) for place, key in enumerate(KEYS)
    ]
    assert "grasped, B minus A" in Path("both/index.html").read_text()
    assert "Milestone     grasped: A " in cli("compare", "a", "b", "--videos=0").stdout
    listed = map(json.loads, cli("episodes", "a", "--failed", "--json").stdout.splitlines())
    assert [row["episode"] for row in listed] == np.flatnonzero(stages(a) < 3).tolist()
    with pytest.raises(rollcast.InputError, match="no success signal"):
        rollcast.open(run(Counter, episodes=2).folder).failures()
