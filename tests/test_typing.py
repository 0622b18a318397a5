"""Type checkers accept the manual's programs, and catch mistakes in a user's."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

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
    summary.groups[0]["return"]["mean"] = "high"
    assert misfits(summary, rollcast.Summary) == ["result/groups/0/return/mean"]
