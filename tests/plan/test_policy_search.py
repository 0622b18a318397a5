import os
from pathlib import Path

import stable_baselines3 as sb3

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
