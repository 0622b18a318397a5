"""An actor is seen to die or freeze whatever it has started, and its children end with it."""

import multiprocessing
import os
import signal
import subprocess
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from helpers import ledger, run
from processes import has_ended, wait_until
from toys import Counter

import rollcast
from rollcast.runtime import output, process_monitor, shipping

CASES = [{"seed": 1000}]


def start_children():
    def leave_group():
        os.setsid()
        time.sleep(600)

    forks = [multiprocessing.Process(target=target, daemon=True) for target in (lambda: time.sleep(600), leave_group)]
    for fork in forks:
        fork.start()
    program = subprocess.Popen(["sleep", "600"], start_new_session=True, stdout=subprocess.DEVNULL)
    Path("children").write_text(" ".join(str(child.pid) for child in (*forks, program)))


class Faulty(Counter):
    """Once, it starts three kinds of children, and sends itself a signal."""

    def __init__(self, number=None):
        super().__init__()
        self.number = number

    def step(self, action):
        if self.key == 1030 and not Path("children").exists():
            start_children()
            os.kill(os.getpid(), self.number)
        return super().step(action)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP, 0], ids=["killed", "frozen", "closed"])
@pytest.mark.slow
def test_the_run_goes_on_and_no_child_is_left(number):
    summary = run(Faulty, cases=CASES, episodes=60, env_args={"number": int(number)}, hang_timeout=3, workers=1)
    assert ledger(summary) == ledger(run(Counter, cases=CASES, episodes=60))
    pids = set(map(int, Path("children").read_text().split()))
    wait_until(lambda: all(has_ended(child) for child in psutil.process_iter() if child.pid in pids), 30)
    assert number != signal.SIGSTOP or "frozen for 3 s" in Path(summary.folder, "logs/worker-0.log").read_text()


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
@pytest.mark.slow
def test_a_vector_environment_raises_for_a_lost_actor_and_works_after_a_reset(number):
    with rollcast.make_vec(Faulty, 1, env_args={"number": int(number)}, hang_timeout=2, workers=1, best=0) as envs:
        envs.reset(seed=1030)
        with pytest.raises(rollcast.RunError, match="call reset"):
            envs.step([0])
        envs.reset(seed=1030)
        assert envs.step([0])[0][0, 2] == 1


def test_sent_files_are_removed_once_a_dying_actor_lets_go_of_them(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    Path("model.txt").touch()
    mirror = shipping.unpack(shipping.pack([Path("model.txt").absolute()]))
    output.output_file("actor").touch()

    def end_last_thread(seconds):
        assert mirror.exists()
        shipping._held.pop().close()
        output.output_file("actor").unlink()

    monkeypatch.setattr(process_monitor, "time", SimpleNamespace(sleep=end_last_thread, monotonic=lambda: 0))
    process_monitor._remove_files("actor", psutil.Process())
    assert not mirror.exists()
