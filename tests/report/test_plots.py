import asyncio
import contextlib
from pathlib import Path

import matplotlib.image
import numpy as np
import pytest
from helpers import run
from toys import Counter

import rollcast
from rollcast.analysis.counting import Counting
from rollcast.analysis.failures import Failures, count_by_bin
from rollcast.recording.ledger import Ledger


class Planted(Counter):
    """Fails when friction is low, and when x and y have different signs. The rest is noise."""

    def reset(self, *, seed=None, options=None):
        observation, _ = super().reset(seed=seed)
        self.rand = dict(zip(["mass", "x", "friction", "y", "light"], self.np_random.uniform(-1, 1, 5), strict=True))
        self.rand["table"] = self.np_random.choice(["oak", "$\\bad{", "steel"])
        return observation, {"rand": self.rand}

    def info(self):
        return {"success": self.rand["friction"] > -0.6 and self.rand["x"] * self.rand["y"] > -0.2}


def test_a_planted_cause_comes_first_in_the_plots():
    summary = run(Planted, episodes=1500, record="start:/rand", out="a")
    with contextlib.closing(Ledger(Path("a/episodes.sqlite"))) as ledger:
        failures = Failures(ledger, Counting(ledger, rollcast.open("a").description))
    first = failures.factors[0]
    episodes, failed = count_by_bin(first.bins, failures.failed)
    assert first.name == "start:rand/friction" and failed[0] == episodes[0] and (failed / episodes)[3:].max() < 0.4
    assert {"worker", "start:rand/table"} <= {factor.name for factor in failures.factors}
    assert {"start:rand/x", "start:rand/y"} in [{x.name, y.name} for x, y in failures.pairs()[:6]]
    assert summary.plots == ["plots/failures-by-pair.png", "plots/failures-by-value.png"]
    image = matplotlib.image.imread("a/plots/failures-by-value.png")[30:300, :400]
    red = (np.abs(image[..., :3] - np.array([0xD9, 0x48, 0x0F]) / 255).max(axis=2) < 0.02).sum(axis=0)
    assert red[:130].max() > 2 * red[170:].max() > 0  # the first panel's left bars tower over the others


@pytest.mark.slow
def test_plots_appear_while_the_run_goes_on():
    async def main():
        async with rollcast.Rollout(Planted, workers=1, best=0, plot_interval=0.1, out="a") as rollout:
            async for _ in rollout.episodes():
                if Path("a/plots/failures-by-value.png").exists():
                    break
            return rollcast.open("a").summary.status

    assert asyncio.run(main()) == "unfinished"
