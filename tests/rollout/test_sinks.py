import pytest
from helpers import rows, run
from toys import Succeeding

import rollcast


class Tracker:
    def __init__(self):
        self.rows = []

    def add(self, row):
        self.rows.append(row)

    def close(self, summary):
        self.summary = summary


def test_a_sink_receives_each_row_once_and_a_broken_one_costs_nothing(caplog):
    tracker = Tracker()
    summary = run(Succeeding, episodes=300, workers=2, record="height", sinks=[lambda row: 1 / 0, tracker])
    assert sorted(tracker.rows, key=lambda row: row["episode"]) == rows(summary) and tracker.summary == summary
    assert caplog.text.count("ZeroDivisionError") == 1 and "ZeroDivisionError" in summary.warnings[0]


def test_what_is_no_sink_is_refused():
    with pytest.raises(rollcast.InputError, match="add"):
        run(Succeeding, sinks=["wandb"])
