import asyncio
import runpy

import pytest
from helpers import ROOT

import rollcast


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
def test_the_callback_evaluates_and_records_each_checkpoint():
    main_of("sb3_callback.py")(steps=4096, out="a")
    summary = rollcast.open("a").summary
    assert [group["name"] for group in summary.groups] == ["rl_model_2048_steps.zip", "rl_model_4096_steps.zip"]
    assert len(summary.videos) == 3


@pytest.mark.slow
def test_training_on_gymnax_learns():
    assert main_of("gymnax_training.py")(updates=40, workers=0, best=0) > 200
