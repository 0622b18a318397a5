import asyncio
import runpy

import pytest
from helpers import ROOT


def main_of(name):
    return runpy.run_path(str(ROOT / "examples" / name))["main"]


@pytest.mark.slow
def test_dqn_learns():
    assert main_of("dqn.py")(workers=0) > 100  # random play gets 22


@pytest.mark.slow
def test_the_jax_learner_learns_and_compiles_once():
    latest, compilations = asyncio.run(main_of("jax_learner.py")(25))
    assert latest > 100 and compilations == 1


@pytest.mark.slow
def test_evolution_improves(tmp_path):
    history = main_of("evolution.py")(generations=3)
    assert history[-1] > 2 * history[0] and len(list(tmp_path.glob("runs/*/videos/generation-*/best/*.mp4"))) == 3


@pytest.mark.slow
def test_the_curriculum_learns_what_plain_training_does_not():
    assert main_of("curriculum.py")() == {"with": [1, 1, 1], "without": [0, 0, 0]}


@pytest.mark.slow
def test_training_on_gymnax_learns():
    assert main_of("gymnax_training.py")(updates=40, workers=0, best=0) > 200
