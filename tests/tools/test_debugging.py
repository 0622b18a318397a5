import subprocess
import sys
from pathlib import Path

import pytest
from helpers import cli, contents, rows, run
from servers import served
from toys import Counter

import rollcast

CODE = """
from gymnasium.envs.classic_control import CartPoleEnv

class Env(CartPoleEnv):
    def reset(self, *, seed=None, options=None):
        self.key, self.actions = seed, []
        return super().reset(seed=seed)

    def step(self, action):
        self.actions.append(int(action))
        if self.key == 1003 and len(self.actions) == 6:
            raise ValueError(f"after {self.actions}")
        return super().step(action)

def lean(observation, gain):
    return int(observation[2] + gain * observation[3] > 0)
"""


@pytest.mark.parametrize("policy", ["random", "mine.py:lean"])
def test_replay_of_an_error_fails_as_it_did_and_stops_a_debugger_in_the_users_frame(policy):
    Path("mine.py").write_text(CODE)
    arguments = {"gain": 0.5} if policy != "random" else {}
    run("mine.py:Env", policy, policy_args=arguments, cases=[{"seed": 1000}], episodes=5, max_steps=20, out="a")
    last_line, before = rows("a")[3]["error"].splitlines()[-1], contents("a")
    said = cli("replay", "a", 3, status=1).stderr
    assert said.splitlines()[-1] == last_line and 'mine.py", line 12, in step' in said and "click" not in said
    debugger = [sys.executable, "-m", "pdb", "-c", "continue", "-m", "rollcast", "replay", "a", "3"]
    done = subprocess.run(debugger, input="p self.key + 1\nquit\n", capture_output=True, text=True)
    assert "(Pdb) 1004" in done.stdout and contents("a") == before


def test_a_policy_that_the_folder_cannot_name_is_given_again(capsys):
    def fails(observation):
        return {1002: None}.get(observation[1], [0])[0]

    stored = rollcast.open(run(Counter, fails, cases=[{"seed": 1000}], episodes=4).folder, Counter)
    with pytest.raises(rollcast.InputError, match="--policy"):
        stored.debug(2)
    with pytest.raises(TypeError) as caught:
        stored.debug(2, fails)
    assert caught.traceback[-1].name == "fails"
    stored.debug(2, lambda observation: 0)
    assert "It did not fail this time: it ended after 14 steps" in capsys.readouterr().err


def test_each_of_several_policies_is_found_again():
    Path("mine.py").write_text(CODE + "def left(o): return 0\ndef right(o): return 1")
    summary = run("mine.py:Env", ["mine.py:left", "mine.py:right"], cases=[{"seed": 1003}], episodes=2)
    for episode, action in ((0, 0), (2, 1)):
        with pytest.raises(ValueError, match=f"after .{action}, {action}"):
            rollcast.open(summary.folder).debug(episode)


@pytest.mark.slow
def test_an_environment_that_calls_exit_leaves_its_line_and_message():
    Path("mine.py").write_text(CODE.replace("ValueError", "SystemExit"))
    run("mine.py:Env", cases=[{"seed": 1002}], episodes=3, max_steps=20, workers=1, out="a")
    for said in (rows("a")[1]["error"], cli("replay", "a", 1, status=1).stderr):
        assert 'mine.py", line 12, in step' in said and "SystemExit: after [" in said


def test_a_server_that_is_down_is_reported_and_not_waited_for():
    Path("mine.py").write_text(CODE)
    with served("random") as url:
        run("mine.py:Env", url, cases=[{"seed": 1000}], episodes=5, max_steps=20, out="a")
    with pytest.raises(rollcast.InputError, match="No policy server answers"):
        rollcast.open("a").debug(3)
