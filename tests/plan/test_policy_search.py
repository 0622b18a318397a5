import os
from pathlib import Path

import pytest
import stable_baselines3 as sb3
from helpers import run

from rollcast.options.settings import Settings
from rollcast.plan.policy_search import CheckpointFolder


def save(seed):
    sb3.PPO("MlpPolicy", "CartPole-v1", seed=seed).save("models/best_model.zip")
    os.utime("models/best_model.zip", (seed, seed))  # long enough ago to be whole


def test_a_file_that_is_replaced_arrives_again_and_keeps_its_label_in_a_resumed_run():
    save(1)
    settings = Settings.from_keywords({"follow": 60})
    folder = CheckpointFolder(Path("models"), settings, {})
    found = folder.arrivals()
    assert folder.arrivals() == {}
    save(2)
    found |= folder.arrivals()
    checksums = {label: source.checksum for label, source in found.items()}
    assert list(checksums) == ["best_model.zip", "best_model.zip (2)"] and len(set(checksums.values())) == 2
    assert list(CheckpointFolder(Path("models"), settings, checksums).arrivals()) == ["best_model.zip (2)"]


@pytest.mark.parametrize(("top", "expected"), [("best.bin", {"best.bin"}), ("config.yaml", set())])
def test_a_file_in_the_top_folder_hides_no_policy_below_it(top, expected):
    nested = {"seed1/model.bin", "seed2/model.bin"}
    for name in (top, *nested, "tensorboard/progress.csv"):
        Path("logs", name).parent.mkdir(parents=True, exist_ok=True)
        Path("logs", name).write_text(name)
    Path("agent.py").write_text("def load(path):\n    return lambda observation: 0")
    for episodes in (2, 3):
        summary = run("CartPole-v1", "logs", loader="agent.py:load", episodes=episodes, out="logs/run", resume=True)
    assert {each["name"] for each in summary.policies} == nested | expected
