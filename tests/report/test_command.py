import shlex
from pathlib import Path

import numpy as np
import pytest
from helpers import cli, run

import rollcast
from rollcast.report.command import command_for

CODE = """
import gymnasium
def make(**given):
    open("given", "w").write(repr({name: value for name, value in given.items() if name != "render_mode"}))
    return gymnasium.make("CartPole-v1")
"""
AWKWARD = {"goal": (1, 2), "costs": {1: (2,)}, "level": "Infinity", "label": " 5", "none": "None", "empty": ""}
AWKWARD |= {"quote": 'it\'s "so"', "nested": {"__type__": "tuple"}, "whole": 2.0}


def command_of(env_args):
    Path("env.py").write_text(CODE)
    run("env.py:make", env_args=env_args, episodes=2, out="a")
    return command_for(rollcast.open("a").description, []).splitlines()[1]


def test_the_pages_command_and_a_replay_give_the_very_same_arguments():
    words = shlex.split(command_of(AWKWARD))
    for use in (lambda: cli(*words[1:], "--workers=0"), lambda: rollcast.open("a").episode(0)):
        Path("given").unlink()
        use()
        assert Path("given").read_text() == repr(AWKWARD)


@pytest.mark.parametrize("value", [np.ones(2), np.float32(1), Path("scene")])
def test_an_argument_that_cannot_be_typed_gets_no_such_command(value):
    assert not command_of({"value": value}).startswith("rollcast run")
