"""A resumed run is one experiment."""

import json
import os
import subprocess
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import cli, contents, rows, run
from toys import Counter

import rollcast

PROJECT = '''
import argparse, functools, json, numpy as np, torch, toys

GOAL, CONFIG = 3, {"bonus": 1, "episodes": 5}
ARGS = argparse.Namespace(scale=2, resume=False)
calls = 0

def shaped(value):
    return value * ARGS.scale + CONFIG["bonus"]

class Task(toys.Counter):
    """A task."""
    size = 1

    def __init__(self, table="", log=""):
        super().__init__(length=GOAL)
        self.log = log

    @property
    def penalty(self):
        return 0.5

    def reward(self, action):
        import helper
        global calls
        calls += 1
        if self.log:
            with open(self.log, "a") as file:
                file.write("step")
        return shaped(action) - self.penalty + self.size + helper.OFFSET

network = torch.nn.Linear(3, 3)
network.load_state_dict(torch.load("weights.pt"))
TABLE = np.load("table.npy")

def act(observation):
    return int(TABLE[0])

class Loading:
    def __init__(self, observation_space, action_space):
        self.table = np.load("table" + ".".join(["", "npy"]))
        self.last = np.random.default_rng().random(1)

    def act(self, observations, context):
        self.last[:] = len(observations)
        return np.full(len(observations), int(self.table[0]))

def lazy(observation):
    return _settings()["action"]

@functools.cache
def _settings():
    with open("settings.json") as file:
        return json.load(file)

def unrelated():
    return 1
'''


def edit(old, new, path="project.py"):
    assert old in Path(path).read_text()
    Path(path).write_text(Path(path).read_text().replace(old, new))


def save_weights(value):
    torch.save({"weight": torch.full((3, 3), value), "bias": torch.zeros(3)}, "weights.pt")
    np.save("table.npy", [value])
    Path("settings.json").write_text(json.dumps({"action": int(value)}))


@pytest.fixture(autouse=True)
def project(monkeypatch):
    Path("project.py").write_text(PROJECT)
    Path("helper.py").write_text("OFFSET = 0")
    monkeypatch.delitem(sys.modules, "helper", raising=False)
    save_weights(1.0)


def play(episodes, policy="act", **options):
    return run("project.py:Task", f"project.py:{policy}", episodes=episodes, out="a", resume=True, **options)


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("- self.penalty", "+ self.penalty", "environment's Task"),
        ("return 0.5", "return 0.25", "environment's Task"),
        ("size = 1", "size = 2", "value Task.size"),
        ("GOAL, CONFIG = 3", "GOAL, CONFIG = 4", "value GOAL"),
        ('"bonus": 1', '"bonus": 2', "value CONFIG"),
        ("scale=2", "scale=3", "value ARGS.scale"),
        ("value * ARGS", "value + ARGS", "environment's shaped"),
        ("int(TABLE[0])", "int(TABLE[0]) - 1", "policy's act"),
        ("OFFSET = 0", "OFFSET = 1", "helper.py"),
    ],
)
def test_a_changed_definition_is_refused_by_name_and_nothing_is_written(old, new, named):
    play(3)
    edit(old, new, "helper.py" if named == "helper.py" else "project.py")
    before = contents("a")
    with pytest.raises(rollcast.InputError, match=f"What has changed: [^,]*{named}\\. .*--allow-changes"):
        play(6)
    assert contents("a") == before


def test_comments_layout_and_the_rest_of_the_file_are_no_change():
    play(3)
    edit('"""A task."""', "# Another remark.\n\n")
    edit("def shaped(value):\n", 'def shaped(\n    value,\n):\n    """Shapes."""\n')
    edit("def unrelated():\n    return 1", "def unrelated():\n    return 2")
    edit('"episodes": 5', '"episodes": 50')
    edit("resume=False", "resume=True")
    assert play(6).warnings == play(9).warnings == []


@pytest.mark.parametrize("policy", ["act", "network", "Loading", "lazy"])
def test_other_weights_are_refused_however_they_are_loaded(policy):
    play(3, policy)
    assert play(4, policy).episodes == 4
    save_weights(2.0)
    edit("def unrelated", "def other")  # so that this process loads the file again
    with pytest.raises(rollcast.InputError, match="weights"):
        play(6, policy)


def test_a_file_that_an_argument_names_counts_unless_the_run_writes_it():
    Path("levels").mkdir()
    for name in ("levels/1.txt", "log.txt"):
        Path(name).write_text("one")
    options = {"env_args": {"table": "levels", "log": "log.txt"}}
    play(3, **options)
    assert play(6, **options).episodes == 6
    Path("levels/1.txt").write_text("two")
    with pytest.raises(rollcast.InputError, match=r"What has changed: the file \S*levels\. "):
        play(9, **options)


def test_allow_changes_goes_on_and_the_summary_says_what_differed_from_then_on():
    play(3)
    edit("size = 1", "size = 2")
    for summary in (play(6, allow_changes=True), play(9)):
        (warning,) = summary.warnings
        assert "Task.size" in warning and summary.status == "finished"
    assert [row["return"] for row in rows("a")] == [10.5] * 3 + [13.5] * 6


def test_videos_from_before_an_allowed_change_raise_no_alarm():
    run("project.py:Task", episodes=3, best=0, out="a")
    edit("size = 1", "size = -9")
    edit('table="", log=""', 'table="", log="", render_mode=None')
    summary = run("project.py:Task", episodes=6, best=1, out="a", resume=True, allow_changes=True)
    assert len(summary.warnings) == 1 and "before the change" in summary.missing_videos[0]["reason"]


def test_a_folder_without_checksums_resumes():
    play(3)
    description = json.loads(Path("a/run.json").read_text())
    del description["checksums"]
    Path("a/run.json").write_text(json.dumps(description))
    assert play(6).episodes == 6


def test_the_weights_of_a_training_may_differ():
    for _ in range(2):
        network = torch.nn.Linear(3, 3)
        with rollcast.Rollout(Counter, network, workers=0, best=0, out="a", resume=True) as rollout:
            rollout.set_weights(network)
            list(rollout.episodes(2))
    assert rollout.summary.episodes == 4


SCRIPT = """
import gymnasium as gym, rollcast
LIMIT = 9
make = lambda: gym.make("CartPole-v1", max_episode_steps=LIMIT)
class Policy:
    def __call__(self, observation):
        return int(observation[2] > 0)
rollcast.run(make, Policy(), episodes=3, best=0, workers=0, out="b", resume=True)
"""


@pytest.mark.slow
def test_the_rest_of_the_calling_script_is_no_change():
    def call():
        return subprocess.run([sys.executable, "script.py"], capture_output=True, text=True)

    Path("script.py").write_text(SCRIPT)
    call()
    edit("episodes=3", "episodes=6", "script.py")
    edit("LIMIT = 9", "print('hello')\n\nLIMIT = 9", "script.py")
    assert (call().returncode, len(rows("b"))) == (0, 6)
    edit("LIMIT = 9", "LIMIT = 8", "script.py")
    assert "LIMIT" in call().stderr


def test_an_environment_in_another_interpreter_counts_by_its_file():
    Path("bare.py").write_text("import helper, gymnasium\ndef make():\n    return gymnasium.make('CartPole-v1')")
    command = ["run", "bare.py:make", f"--python={sys.executable}", "--workers=0", "--best=0", "--out=b", "--resume"]
    cli(*command, "--episodes=2")
    edit("OFFSET = 0", "OFFSET = 1", "helper.py")
    assert "helper.py" in cli(*command, "--episodes=4", status=2).stderr


def test_what_playing_changes_in_an_agent_hides_no_change_of_its_weights():
    def play_with(weight):
        agent = types.SimpleNamespace(weight=np.array([weight]), last=None)

        def act(observation):
            agent.last = observation
            return int(agent.weight[0] > 0)

        return run(Counter, act, episodes=weight + 1, out="a", resume=True)

    play_with(1)
    with pytest.raises(rollcast.InputError, match=r"agent\.weight"):
        play_with(2)


def test_each_of_several_factories_of_one_name_counts():
    def play_with(*lengths):
        cases = [{"env": (lambda length: lambda: Counter(length=length))(each)} for each in lengths]
        return run(Counter, cases=cases, episodes=2, out="a", resume=True)

    play_with(1, 2, 3)
    with pytest.raises(rollcast.InputError, match="value length"):
        play_with(1, 4, 3)


@pytest.mark.parametrize("variable", ["REWARD", "ACTION"])
def test_a_change_that_no_checksum_sees_is_found_in_the_last_episode(variable, monkeypatch):
    class Level(Counter):
        def reward(self, action):
            return float(os.environ["REWARD"]) + action

    def play_with(episodes, **options):
        return run(Level, lambda _: int(os.environ["ACTION"]), episodes=episodes, out="a", resume=True, **options)

    for name in ("REWARD", "ACTION"):
        monkeypatch.setenv(name, "1")
    play_with(3)
    monkeypatch.setenv(variable, "2")
    with pytest.raises(rollcast.InputError, match="episode 2 now differs"):
        play_with(6)
    assert len(rows("a")) == 3 and play_with(6, allow_changes=True).episodes == 6 and play_with(9).episodes == 9


def test_a_global_named_defaults_counts():
    edit("def act(observation):\n    return int(TABLE[0])", "defaults = 0\ndef act(observation):\n    return defaults")
    play(2)
    edit("defaults = 0", "defaults = 1")
    with pytest.raises(rollcast.InputError, match="defaults"):
        play(4)


@pytest.mark.parametrize("column", ["options.map", "map"])
def test_a_changed_array_in_a_case_is_refused(column):
    play(2, cases=[{column: np.zeros(5000)}])
    with pytest.raises(rollcast.InputError, match="map"):
        play(4, cases=[{column: np.ones(5000)}])


def test_a_changed_success_function_is_refused_with_another_interpreter():
    Path("judge.py").write_text("def judge(episode):\n    return True")
    options = {"success": "judge.py:judge", "python": sys.executable, "out": "a", "resume": True}
    run("CartPole-v1", episodes=2, **options)
    edit("True", "False", "judge.py")
    with pytest.raises(rollcast.InputError, match="judge"):
        run("CartPole-v1", episodes=4, **options)


def test_a_policys_data_that_was_replaced_while_it_played_is_a_change():
    def policy(observation, path):
        return 0

    Path("table.json").write_text("[1]")
    options = {"policy_args": {"path": "table.json"}, "out": "b", "resume": True}
    with rollcast.Rollout(Counter, policy, workers=0, best=0, **options) as rollout:
        list(rollout.episodes(2))
        Path("table.json").write_text("[0, 1]")
    with pytest.raises(rollcast.InputError, match=r"What has changed: the policy's weights or data in \S*table.json"):
        run(Counter, policy, episodes=4, **options)
