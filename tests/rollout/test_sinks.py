import subprocess
import sys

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


@pytest.mark.slow
def test_a_sink_receives_each_row_once_and_a_broken_one_costs_nothing(caplog):
    tracker = Tracker()
    summary = run(Succeeding, episodes=300, workers=2, record="height", sinks=[lambda row: 1 / 0, tracker])
    assert sorted(tracker.rows, key=lambda row: row["episode"]) == rows(summary) and tracker.summary == summary
    assert caplog.text.count("A sink failed") == 1 and "ZeroDivisionError" in summary.warnings[0]


def test_what_is_no_sink_is_refused():
    with pytest.raises(rollcast.InputError, match="add"):
        run(Succeeding, sinks=["wandb"])


def test_a_sink_gets_error_rows():
    class Failing(Succeeding):
        def reward(self, action):
            return 1 / (self.key % 5)

    tracker = Tracker()
    summary = run(Failing, episodes=40, sinks=[tracker])
    assert summary.errors and sorted(tracker.rows, key=lambda row: row["episode"]) == rows(summary)


KILLED = """
import os, sys, rollcast
def sink(row, seen=[]):
    print(row["episode"], flush=True)
    seen.append(row)
    if len(seen) == int(sys.argv[1]):
        os.kill(os.getpid(), 9)
rollcast.run("CartPole-v1", episodes=2000, best=0, workers=0, out="a", resume=True, sinks=[sink])
"""


@pytest.mark.slow
def test_across_kills_a_sink_gets_every_row_and_few_twice():
    given = []
    for last in (5, 750, 0):
        given += subprocess.run([sys.executable, "-c", KILLED, str(last)], capture_output=True).stdout.split()
    assert set(map(int, given)) == set(range(2000)) and len(given) <= 2000 + 2 * 100


def test_a_sink_that_failed_gets_the_rest_at_a_resume_and_the_other_gets_nothing_twice():
    sound, mended = Tracker(), Tracker()
    run(Succeeding, episodes=20, sinks=[sound, lambda row: 1 / 0], out="a")
    run(Succeeding, episodes=30, sinks=[sound, mended], out="a", resume=True)
    for tracker in (sound, mended):
        assert sorted(row["episode"] for row in tracker.rows) == list(range(30))
