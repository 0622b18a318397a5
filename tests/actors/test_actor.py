import resource

import psutil
import pytest
from helpers import ledger, run
from toys import Counter

import rollcast
from rollcast.actors.actor import MemoryWatch
from rollcast.actors.messages import SampleReport


class Leaking(Counter):
    def reset(self, *, seed=None, options=None):
        if not (leak := vars(psutil).setdefault("leak", [])):  # one for the process, however often the class is sent
            resource.setrlimit(resource.RLIMIT_DATA, (psutil.Process().memory_info().data + 400 * 2**20,) * 2)
        leak.append(bytearray(b"x") * 2**21)
        return super().reset(seed=seed)


@pytest.mark.slow
def test_a_leaking_worker_is_replaced_and_loses_no_episode(caplog):
    assert ledger(run(Leaking, episodes=500, workers=1)) == ledger(run(Counter, episodes=500))
    assert "has leaked" in caplog.text


@pytest.mark.slow
def test_fragments_go_on_through_a_leak(caplog):
    with rollcast.Rollout(Leaking, workers=1, best=0) as rollout:
        assert len(list(rollout.fragments(16, 8, 40))) == 40
    assert rollout.summary.errors == 0 and "has leaked" in caplog.text


def test_a_call_of_many_minutes_is_no_leak():
    watch = MemoryWatch()
    watch.look(SampleReport(None, [], [], [], 0, 3600.0, {}, 1, 3599.0, 0, None), width=1)
    assert watch.leaked == 0 and watch.safe_seconds > 0
