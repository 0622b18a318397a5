import asyncio

import pytest

from rollcast.rollout import recorder_client
from rollcast.rollout.recorder_client import RecorderClient


class SlowRecorder:
    """Stands in for the actor. Each call waits until the test answers it."""

    def __init__(self, *args):
        self.calls = asyncio.Queue()

    async def call(self, method, *reports):
        self.calls.put_nowait((reports, answer := asyncio.get_running_loop().create_future()))
        return await answer


@pytest.fixture
def client(monkeypatch):
    monkeypatch.setattr(recorder_client, "SupervisedActor", lambda *args: recorder)
    recorder = SlowRecorder()
    return RecorderClient(None), recorder.calls


@pytest.mark.parametrize("is_cancelled", [False, True])
def test_reports_that_wait_go_together_and_outlive_the_task_that_took_them(client, is_cancelled):
    async def play(client, calls):
        tasks = [asyncio.create_task(client.record(name)) for name in "abcde"]
        for expected in (("a",), ("b",)):
            reports, answer = await calls.get()
            assert reports == expected
            answer.set_result(list(reports))
        reports, answer = await calls.get()
        assert reports == ("c", "d", "e") and not tasks[4].done()
        if is_cancelled:
            tasks[2].cancel()
            reports, answer = await calls.get()
            assert reports == ("d", "e")
        answer.set_result(["wanted"])
        assert [await tasks[place] for place in (0, 1, 3, 4)] == [["a"], ["b"], ["wanted"], ["wanted"]]

    asyncio.run(play(*client))
