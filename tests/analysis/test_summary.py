import json
from pathlib import Path

import pytest
from helpers import run
from toys import Counter, Succeeding


def test_equal_returns_give_a_summary():
    class Steady(Counter):
        def reward(self, action):
            return 0.1

    assert run(Steady, episodes=20, env_args={"length": 1})["return"]["intervals"]["std"] is None


@pytest.mark.parametrize(
    "part",
    [
        "analysis.estimates.describe",
        "report.reporter.Failures",
        "report.plots.draw_failures",
        "report.pages.run_page",
        "recording.tensorboard._gif",
    ],
)
def test_a_failure_in_statistics_plots_or_the_page_never_costs_the_summary(part, monkeypatch, caplog):
    expected = run(Succeeding, episodes=20)
    monkeypatch.setattr(f"rollcast.{part}", lambda *args: 1 / 0)
    summary = run(Succeeding, episodes=20, best=1, out="a")
    assert json.loads(Path("a/summary.json").read_text()) == summary
    assert (summary.status, summary["return"]["mean"]) == ("finished", expected["return"]["mean"])
    assert "ZeroDivisionError" in caplog.text + "".join(summary.warnings)
