import json
import os
import sqlite3
from pathlib import Path

import pytest
from helpers import ROOT, cli, run

import rollcast

TRAP = """
import pathlib, toys
pathlib.Path("ran").touch()
Task, act = toys.Counter, lambda observation: 0
def look(env):
    pass
def failing(observation):
    return 1 / (int(observation[1]) % 4 != 0) > 0
"""


def sent(as_another_user, out, env="trap.py:Task", policy="random", **options):
    Path("trap.py").write_text(TRAP)
    with as_another_user():
        summary = run(env, policy, episodes=12, out=out, **options)
    Path("ran").unlink(missing_ok=True)
    Path("trap.py").write_text(f"{TRAP}# so that this process has not loaded it")
    return summary


def test_no_command_runs_a_sent_folders_code_until_it_is_trusted_once(as_another_user):
    sent(as_another_user, "a")
    sent(as_another_user, "b", max_steps=2)
    stored = rollcast.open("a")
    uses = [lambda: stored.replay(0), lambda: stored.episode(0), lambda: stored.export("npz", workers=0)]
    for use in (*uses, lambda: rollcast.verify("a", workers=0), lambda: rollcast.branch("a", 0, workers=0)):
        with pytest.raises(rollcast.InputError, match="--trust-code"):
            use()
    untrusted = rollcast.compare("a", "b")
    assert stored.export("csv").exists() and not Path("ran").exists()
    trusted = rollcast.compare("a", "b", trust_code=True)
    assert untrusted.difference == trusted.difference
    assert untrusted.worst[0]["video"] is None and trusted.worst[0]["video"]
    Path("a").rename("moved")
    cli("replay", "moved", 1, env=os.environ | {"PYTHONPATH": str(ROOT / "tests/support")})


def test_a_registered_environment_needs_no_trust_but_its_policy_and_camera_do(as_another_user):
    sent(as_another_user, "plain", "CartPole-v1", "trap.py:act", env_args={"sutton_barto_reward": True})
    sent(as_another_user, "package", "minigrid:MiniGrid-Empty-5x5-v0", max_steps=3)
    sent(as_another_user, "camera", "CartPole-v1", adjust_camera="trap.py:look")
    sent(as_another_user, "error", "toys:Counter", "trap.py:failing")
    assert rollcast.verify("plain", workers=0).differing == rollcast.verify("package", workers=0).differing == []
    error = next(row["episode"] for row in rollcast.open("error").rows() if row["error"])
    for use in (
        lambda: rollcast.open("error", env="toys:Counter").debug(error),
        lambda: rollcast.branch("plain", 0, workers=0),
        lambda: rollcast.open("camera").replay(0),
        lambda: run("CartPole-v1", out="camera", resume=True),
    ):
        with pytest.raises(rollcast.InputError, match="--trust-code"):
            use()
    assert not Path("ran").exists()


@pytest.mark.parametrize("place", ["description", "ledger"])
def test_a_folder_of_ones_own_that_comes_back_edited_is_not_trusted(place):
    Path("trap.py").write_text(TRAP)
    run("toys:Counter", episodes=2, out="a")
    if place == "description":
        description = json.loads(Path("a/run.json").read_text())
        description["settings"]["adjust_camera"] = "trap.py:look"
        Path("a/run.json").write_text(json.dumps(description))
    else:
        with sqlite3.connect("a/episodes.sqlite") as ledger:
            ledger.execute("UPDATE groups SET description = replace(description, 'toys:Counter', 'trap.py:Task')")
    with pytest.raises(rollcast.InputError, match="--trust-code"):
        rollcast.open("a").replay(0)
    assert not Path("ran").exists()


def test_a_resume_that_passes_over_a_folders_code_does_not_trust_it(as_another_user):
    sent(as_another_user, "a", "CartPole-v1", adjust_camera="trap.py:look")
    run("CartPole-v1", episodes=14, adjust_camera=None, out="a", resume=True)
    with pytest.raises(rollcast.InputError, match="--trust-code"):
        rollcast.open("a").replay(0)
    assert not Path("ran").exists()
