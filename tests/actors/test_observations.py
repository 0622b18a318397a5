from pathlib import Path

import numpy as np
import pytest
from helpers import rows, run
from toys import Counter

import rollcast
from rollcast import Decision
from rollcast.actors import observations


@pytest.mark.parametrize(("file_bytes", "least_files", "most_files"), [(2**22, 1, 20), (2000, 25, 60)])
def test_short_episodes_share_files_and_each_reads_back_whole(monkeypatch, file_bytes, least_files, most_files):
    monkeypatch.setattr(observations, "FILE_BYTES", file_bytes)
    summary = run(Counter, steps=5000, keep_observations=True, keep_actions="ranked")
    assert least_files <= len(list(Path(summary.folder, "observations").iterdir())) <= most_files
    stored = rollcast.open(summary.folder)
    for row in rows(summary)[::7]:
        episode, seed = stored.episode(row["episode"]), row["seed"]
        assert episode.observations.tolist() == [[seed >> 16, seed & 0xFFFF, step] for step in range(row["length"] + 1)]
        assert episode.rewards.tolist() == [seed % 1009 / 1009 + action / 8 for action in episode.actions]
        assert "observations" not in row


def test_keeping_observations_asks_nothing_of_a_policys_extras():
    class Growing:
        def __init__(self, observation_space, action_space):
            self.calls = 0

        def act(self, observations, context):
            self.calls += 1
            return Decision(np.zeros(len(observations), int), {"seen": np.zeros((len(observations), self.calls))})

    assert run(Counter, Growing, episodes=20, keep_observations=True).errors == 0
