"""What the user's code prints in an actor is kept, and shown."""

import json
import logging
import os
import sys
from pathlib import Path

import pytest
from helpers import cli, rows, run
from toys import Counter

from rollcast.options.secrets import Scrubber
from rollcast.runtime import output as node_files
from rollcast.runtime.output import LINES_PER_PERIOD, MOST_LOG_BYTES, ActorLogs

NOISY = """
import ctypes, logging, os, warnings
from gymnasium.envs.classic_control import CartPoleEnv

class Noisy(CartPoleEnv):
    def __init__(self):
        super().__init__()
        warnings.warn("a warning")
        logging.getLogger("mine").error("a log line")
        ctypes.CDLL(None).puts(b"native text")
        print("niceness", os.nice(0))

    def step(self, action):
        print("a step")
        return super().step(action)
"""


@pytest.mark.slow
def test_prints_warnings_and_logging_are_shown_folded_and_kept_whole():
    Path("noisy.py").write_text(NOISY)
    done = cli("run", "noisy.py:Noisy", "--workers=2", "--best=0", "--episodes=200", "--json", "--out=a")
    kept = "".join(path.read_text() for path in Path("a/logs").glob("worker-[01].log"))
    for text in ("UserWarning: a warning", "a log line", "native text", f"niceness {os.nice(0)}", "a step"):
        assert text in kept
        shown = [line for line in done.stderr.splitlines() if text in line]
        assert 1 <= len(shown) <= 5 and all(line.startswith(("[worker 0] ", "[worker 1] ")) for line in shown)
    assert "a step (repeated" in done.stderr and ":task_name:" not in kept
    assert kept.count("a step\n") >= json.loads(done.stdout)["steps"]


def test_a_traceback_shows_the_users_file_line_and_case_and_the_callers_log_level_holds(capsys, caplog):
    class Breaks(Counter):
        def reward(self, action):
            logging.getLogger("mine").info("seed %s", self.key)
            return 1 / (self.key != 1002)

    line = sys._getframe().f_lineno - 2
    caplog.set_level(logging.INFO, "mine")
    summary = run(Breaks, cases=[{"name": "steep", "seed": 1000}], episodes=4, workers=1)
    (error,) = [row["error"] for row in rows(summary) if row["error"]]
    assert "Episode 2 (seed 1002) of the case 'steep' failed at step 0" in error
    assert f'File "{__file__}", line {line}, in reward\n    return 1 / (self.key != 1002)' in error
    assert "[worker 0] seed 1003" in capsys.readouterr().err


def test_a_flood_is_bounded_on_the_node_in_the_folder_and_on_the_terminal(capsys, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    logs, offset, file = ActorLogs(), 0, node_files.output_file("name")
    logs.write_to(Path("logs"), Scrubber())
    for burst in range(12):
        with file.open("a") as output:
            output.writelines(f"{burst} {line} {'x' * 100}\n" for line in range(20_000))
        data, offset = node_files.NodeFiles().read_output({"name": offset})["name"]
        logs.add("worker 3", data)
        assert file.stat().st_size <= node_files.MOST_FILE_BYTES
    logs.close()
    assert sorted(os.listdir("logs")) == ["worker-3.earlier.log", "worker-3.log"]
    assert all(path.stat().st_size <= MOST_LOG_BYTES for path in Path("logs").iterdir())
    kept, shown = Path("logs/worker-3.log").read_text(), capsys.readouterr().err.splitlines()
    assert "11 0 x" in kept and "bytes are left out" in kept and "11 19999 x" in kept
    assert len(shown) <= 3 * LINES_PER_PERIOD and "not shown. See logs/." in shown[-1]


def test_lines_are_joined_across_reads_and_cannot_steer_the_terminal(capsys):
    logs = ActorLogs()
    for piece in (b"caf\xc3", b"\xa9 \x1b[31mred\x07\nbad \xff\nno end", b""):
        logs.add("worker 0", piece)
    assert capsys.readouterr().err == "[worker 0] café red\n[worker 0] bad \ufffd\n[worker 0] no end\n"
    logs.write_to(Path("logs"), Scrubber())
    assert Path("logs/worker-0.log").read_text().endswith("no end\n")
