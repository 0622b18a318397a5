"""Type checkers accept the manual's programs, and catch mistakes in a user's."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from declared import misfits
from helpers import ROOT, run
from toys import Succeeding, by_step

import rollcast
from rollcast.data.entries import Row

MISTAKES = """import rollcast
rollcast.run("CartPole-v1", episodes=3, wrokers=2)
rollcast.run("CartPole-v1", best="three")
rollcast.run("CartPole-v1", capture="lvie")
rollcast.run("CartPole-v1", max_lag=0)
print(rollcast.run("CartPole-v1").sucess_rate)
print(rollcast.open("a").summary.videos[0]["pth"])
print(rollcast.compare("a", "b").verdikt)
rollcast.open("a").replay(3, captoin=True)
rollcast.make_vec("CartPole-v1", 4, latency=2)
rollcast.Rolout("CartPole-v1")
print(rollcast.Rollout("CartPole-v1").evaluate(3).maen)
print(rollcast.run("CartPole-v1").groups[0]["return"]["maen"])
print(rollcast.run("CartPole-v1").return_["maen"])
rollcast.make_vec("CartPole-v1", 4, autoreset_mode="nxt")
print(rollcast.compare("a", "b").verdict["winer"])
print(rollcast.open("a").row(0)["retrun"])
"""
SLOW_TO_CHECK = "torch jax ray pandas scipy matplotlib stable_baselines3 sb3_contrib mujoco cv2 pyarrow flax gymnax"


def write_programs():
    """A page's blocks are one program, and one with a title is a file of its own."""
    Path("mistakes.py").write_text(MISTAKES)
    for page in (ROOT / "README.md", *ROOT.glob("docs/**/*.md")):
        blocks = re.findall(r'```python(?: title="(.*?)")?\n(.*?)```', page.read_text(), re.S)
        stem = re.sub(r"\W", "_", f"{page.parent.name}_{page.stem}")
        programs = {f"{stem}_{title}": text for title, text in blocks if title}
        programs[f"{stem}.py"] = "\n".join(text for title, text in blocks if not title)
        for name, text in programs.items():
            Path(name).write_text(text)


def mypy_errors():
    skipped = ",".join(f"{name}.*" for name in SLOW_TO_CHECK.split())
    Path("mypy.ini").write_text(
        f"[mypy]\ncheck_untyped_defs=True\n[mypy-{skipped}]\nfollow_imports=skip\nfollow_imports_for_stubs=True\n"
    )
    output = subprocess.run([sys.executable, "-m", "mypy", "."], capture_output=True, text=True).stdout
    return [(name, int(line), text) for name, line, text in re.findall(r"(?m)^(.+?):(\d+): error: (.*)", output)]


def pyright_errors():
    command = [sys.executable, "-m", "pyright", "--outputjson", "--pythonpath", sys.executable]
    variables = os.environ | {"PYRIGHT_PYTHON_IGNORE_WARNINGS": "1"}  # or it would ask for its latest version
    found = json.loads(subprocess.run(command, capture_output=True, text=True, env=variables).stdout)
    errors = (each for each in found["generalDiagnostics"] if each["severity"] == "error")
    return [(Path(each["file"]).name, each["range"]["start"]["line"] + 1, each["message"]) for each in errors]


@pytest.mark.slow
@pytest.mark.parametrize("check", [mypy_errors, pyright_errors])
def test_a_type_checker_finds_each_mistake_and_none_in_the_manual(check):
    write_programs()
    errors = check()
    assert [each for each in errors if each[0] != "mistakes.py"] == []
    assert {line for _, line, _ in errors} == set(range(2, MISTAKES.count("\n") + 1))


def test_each_result_declares_the_keys_that_it_has():
    summary = run(Succeeding, [by_step, "random"], episodes=6, best=1, out="a")
    run("CartPole-v1", episodes=2, success=30, out="b")
    with rollcast.Rollout(Succeeding, workers=0) as rollout:
        evaluation = rollout.evaluate(2)
    results = {
        rollcast.Summary: summary,
        rollcast.Evaluation: evaluation,
        rollcast.Comparison: rollcast.compare("a", policy=["toys:by_step", "random"], videos=1),
        rollcast.Branching: rollcast.branch("b", 0, points=2, tries=2, workers=0),
        rollcast.Verification: rollcast.verify("b", workers=0),
    }
    for kind, result in results.items():
        assert type(result) is kind
        assert misfits(result, kind) == []
        assert json.loads(json.dumps(result)).keys() == result.keys()
    assert misfits(rollcast.open("a").row(0), Row) == []
    summary.episodes = 3
    assert summary["episodes"] == 3 and summary.return_ is summary["return"]
    summary.groups[0]["return"]["mean"] = "high"
    assert misfits(summary, rollcast.Summary) == ["result/groups/0/return/mean"]


def test_numpy_integers_are_whole_numbers():
    two = np.int64(2)
    assert run("CartPole-v1", episodes=two, success=30, out="a").episodes == 2
    assert run("CartPole-v1", steps=two).episodes == 1
    assert rollcast.branch("a", two - 1, points=two, tries=two, workers=0).tries == 2
    assert rollcast.open("a").episode(two - 1).number == 1 and rollcast.open("a").replay(two - 1).is_file()
    assert rollcast.open("a").export("csv", best=two).is_file() and rollcast.compare("a", "a", videos=two).pairs == 2
    assert rollcast.verify("a", episodes=two, workers=0).checked == 2
    with rollcast.Rollout("CartPole-v1", workers=0, best=0) as rollout:
        assert len(list(rollout.episodes(two))) == rollout.evaluate(two, label=two).episodes == 2
