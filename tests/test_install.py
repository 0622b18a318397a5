"""Installed outside the checkout, Rollcast is whole, and a user's own modules do not shadow it."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT


def call(*arguments, **keywords):
    return subprocess.run(list(map(str, arguments)), check=True, stdout=subprocess.PIPE, text=True, **keywords).stdout


@pytest.mark.parametrize("way", ["wheel", "git"])
@pytest.mark.slow
def test_the_main_job_runs_beside_the_users_own_learner_and_actors(way, tmp_path):
    source, site, project = tmp_path / "source", tmp_path / "site", tmp_path / "project"
    for name in call("git", "-C", ROOT, "ls-files", "--cached", "--others", "--exclude-standard").splitlines():
        # The wheel is built as from a clone that has no symlinks.
        if (ROOT / name).exists() and not (way == "wheel" and (ROOT / name).is_symlink()):
            (source / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, source / name, follow_symlinks=False)
    if way == "wheel":
        call(sys.executable, "-m", "build", "--wheel", "--no-isolation", source)
        (target,) = (source / "dist").glob("*.whl")
    else:
        for step in ("init -q", "add .", "-c user.name=test -c user.email=test@example.invalid commit -qm all"):
            call("git", "-C", source, *step.split())
        target = f"git+{source.as_uri()}"
    call(sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-build-isolation", "--target", site, target)
    shutil.rmtree(source)
    (project / "actors").mkdir(parents=True)
    (project / "actors/__init__.py").write_text("ENGINE = 2")
    (project / "learner.py").write_text("from actors import ENGINE\ndef act(o): return ENGINE * int(o[3] < -0.3)")
    place = {"cwd": project, "env": os.environ | {"PYTHONPATH": str(site)}}
    found = call(sys.executable, "-c", "import rollcast.actors.actor as a; print(a.__file__)", **place)
    assert Path(found).is_relative_to(site)
    options = {"policy": "learner:act", "episodes": 20, "max-steps": 50, "worst": 1}
    arguments = ["run", "LunarLander-v3", "--json", *(f"--{name}={value}" for name, value in options.items())]
    summary = json.loads(call(sys.executable, "-m", "rollcast", *arguments, **place))
    assert (summary["episodes"], len(summary["videos"])) == (20, 4)
    assert "<video" in Path(summary["folder"], "index.html").read_text()
