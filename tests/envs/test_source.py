import functools
import sys
from pathlib import Path

import gymnasium as gym
import pytest
from helpers import TOYS, ledger, run
from toys import Counter

import rollcast


@pytest.mark.slow
def test_every_way_of_naming_gives_the_same_episodes():
    gym.register("OnlyHere-v0", Counter)
    Path("registers.py").write_text("import gymnasium, toys\ngymnasium.register('Imported-v0', toys.Counter)")
    expected = ledger(run(Counter, episodes=9))
    names = ["toys:Counter", f"{TOYS}:Counter", "OnlyHere-v0", "registers:Imported-v0"]
    for env in [*names, Counter(), lambda: Counter(), functools.partial(Counter, length=None)]:
        summary = run(env, episodes=9, workers=1, best=1)
        assert ledger(summary) == expected
        assert len(summary.videos) == 1


def test_a_missing_extra_gives_the_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "ale_py", None)
    with pytest.raises(rollcast.InputError, match=r'pip install ".\[atari\]"'):
        run("ALE/Pong-v5")
