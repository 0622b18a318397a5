from pathlib import Path

import pytest
import torch
from helpers import cli, ledger, rows, run

import rollcast

AGENT = """import torch
def load(path):
    network = torch.nn.Linear(4, 2)
    network.load_state_dict(torch.load(path))
    return network
"""


@pytest.fixture
def networks():
    Path("agent.py").write_text(AGENT)
    Path("models").mkdir()
    Path("models/args.json").write_text("{}")
    Path("models/events.out.tfevents.1").write_text("")
    torch.manual_seed(0)
    made = {steps: torch.nn.Linear(4, 2) for steps in (1000, 2000)}
    for steps, network in made.items():
        torch.save(network.state_dict(), f"models/ppo_{steps}_steps.cleanrl_model")
    return made


def test_a_loader_gives_state_dicts_a_folder_and_a_learning_curve(networks):
    summary = run("CartPole-v1", "models", loader="agent.py:load", episodes=30)
    plain = [row["return"] for network in networks.values() for row in rows(run("CartPole-v1", network, episodes=30))]
    assert [row["return"] for row in rows(summary)] == plain
    assert (summary.curves[0]["steps"], summary.warnings) == ([1000, 2000], [])
    with pytest.raises(rollcast.InputError, match="--loader"):
        run("CartPole-v1", "models/ppo_1000_steps.cleanrl_model")
    with pytest.raises(rollcast.InputError, match="--loader could not load"):
        run("CartPole-v1", "models/args.json", loader="agent.py:load")


def test_a_resume_keeps_the_loader_and_sees_it_change(networks):
    words = ["run", "CartPole-v1", "--policy=models/ppo_1000_steps.cleanrl_model", "--workers=0", "--best=0", "--out=a"]
    run("CartPole-v1", words[2][9:], loader="agent.py:load", episodes=2, out="a")
    resumed = run("CartPole-v1", words[2][9:], episodes=4, out="a", resume=True)
    assert ledger(resumed) == ledger(run("CartPole-v1", networks[1000], episodes=4))
    assert rollcast.branch("a", 0, success=5, points=2, tries=1, workers=0).points
    Path("agent.py").write_text(AGENT.replace("return network", "return torch.nn.Sequential(network)"))
    assert "load" in cli(*words, "--episodes=6", "--resume", status=2).stderr
