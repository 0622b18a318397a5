import asyncio
import contextlib
import itertools
import os
import pickle
import signal
import socket
import threading
import time
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import psutil
import pytest
import torch
from helpers import TOYS, cli, collect, contents, ledger, rows, run
from openpi_client import msgpack_numpy
from openpi_client.websocket_client_policy import WebsocketClientPolicy
from processes import wait_until
from servers import openpi_server, served
from toys import Counter, Recurrent, by_step
from websockets.asyncio.server import serve as serve_async
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

import rollcast
from rollcast.policies.remote.batcher import ActionRequest, Batcher
from rollcast.runtime.tasks import LoopThread


@pytest.mark.parametrize(
    "spec", ["random", f"{TOYS}:by_step", f"{TOYS}:Recurrent"], ids=["random", "function", "recurrent"]
)
@pytest.mark.slow
def test_a_served_policy_plays_the_same_episodes(spec):
    with served(spec) as url:
        assert ledger(run(Counter, url, episodes=60, workers=2)) == ledger(run(Counter, spec, episodes=60))


def test_adapters_and_chunks_against_an_openpi_server():
    def infer(request):
        assert request["task"].startswith("lift")
        return {"plan": np.full((8, 2), request["state"][2] // 3 % 3)}

    arguments = {
        "request": lambda observation, case: {"state": observation, "task": case["prompt"]},
        "reply": lambda reply: reply["plan"][:, 0],
        "chunk": 3,
    }
    with openpi_server(infer) as url:
        cases = [{"prompt": "lift {index}", "episodes": 30}]
        episodes, _ = collect(Counter, url, count=30, cases=cases, policy_args=arguments, envs_per_worker=2)
    assert len(episodes) == 30
    for episode in episodes:  # a chunk left over from the last episode would shift this
        assert episode.actions.tolist() == [step // 3 % 3 for step in range(episode.length)]


def test_waiting_overlaps_across_environments():
    together = threading.Barrier(4, timeout=30)

    def infer(request):
        if request["observation"][1] < 4 and request["observation"][0] == 0:  # only the run's own episodes wait
            together.wait()
        return {"actions": 0}

    with openpi_server(infer) as url:
        summary = run(Counter, url, cases=[{"seed": 0, "episodes": 4}], env_args={"length": 3}, envs_per_worker=4)
    assert (summary.episodes, together.broken) == (4, False)


def test_the_real_openpi_client_is_served_and_needs_the_key(monkeypatch):
    with served(f"{TOYS}:Recurrent", "--env", f"{TOYS}:Counter", key="secret") as url:
        first, second = (WebsocketClientPolicy(url, api_key="secret") for _ in range(2))
        request = {"observation": np.zeros(3, np.float32)}
        assert [client.infer(request)["actions"] for client in (first, first, second, first, second)] == [0, 1, 0, 2, 1]
        with pytest.raises(RuntimeError, match="does not fit"):
            first.infer({"observation": np.zeros(2)})
        with pytest.raises(rollcast.InputError, match="ROLLCAST_API_KEY"):
            run(Counter, url)
        summary = run(Counter, url, episodes=2, policy_args={"api_key": "secret"}, out="a")
    assert summary.episodes == 2 and "secret" not in Path("a/run.json").read_text()


def test_the_server_guards_itself():
    assert "ROLLCAST_API_KEY" in cli("serve", "random", "--host", "0.0.0.0", status=2).stderr
    with served(f"{TOYS}:by_step", "--max-message-mb", 0.01) as url:
        objects = {b"__ndarray__": True, b"dtype": "O", b"shape": (1,), b"data": bytes(8)}
        for message in (pickle.dumps(print), "text", msgpack_numpy.packb({"observation": objects})):
            with connect(url) as link:
                link.recv()
                link.send(message)
                assert isinstance(link.recv(), str)
        with connect(url) as link, pytest.raises(ConnectionClosed, match="too big"):
            link.recv()
            link.send(bytes(20_000))
            link.recv()
        with pytest.raises(InvalidStatus):
            connect(url, origin="http://localhost").__enter__()
        assert run(Counter, url, episodes=2).episodes == 2


@pytest.mark.parametrize(("stateful", "sizes"), [(False, [3]), (True, [3, 1, 1, 1])])
def test_clients_share_a_batch_unless_state_could_mix(stateful, sizes):
    seen = Mock()  # a list would be the policy's state

    class Policy:
        def __init__(self, *spaces):
            self.model, self.calls = np.ones(100_000), 0

        def act(self, observations, context):
            seen(int(context.active.sum()), id(self.model))
            self.calls += stateful
            return observations[:, 2].astype(int)

    batcher = Batcher(Policy, Counter.observation_space, Counter.action_space, rows=8)
    answers = batcher.answer([ActionRequest(n, np.array([0, 0, n]), None) for n in range(3)])
    assert [answers[n]["actions"] for n in range(3)] == [0, 1, 2]
    calls = [each.args for each in seen.call_args_list]
    assert [size for size, _ in calls] == sizes and len({model for _, model in calls}) == 1


def test_state_that_appears_only_late_is_kept_apart_and_prompts_arrive():
    class Remembers:
        def __init__(self, *spaces):
            self.cued = set()

        def act(self, observations, context):
            if (observations[context.active, 2] == 7).any():
                self.cued.add("yes")
            return [len(self.cued) + (case.get("prompt") == "more") for case in context.cases]

    batcher = Batcher(Remembers, Counter.observation_space, Counter.action_space, rows=8)
    for cue, expected in ((0, [0, 1]), (7, [1, 1]), (0, [1, 1])):
        answers = batcher.answer(
            [ActionRequest("a", np.array([0, 0, cue]), None), ActionRequest("b", np.zeros(3), None, "more")]
        )
        assert [answers[client]["actions"] for client in "ab"] == expected


@pytest.mark.slow
def test_a_server_killed_in_mid_run_and_restarted_loses_no_episode():
    async def main():
        with contextlib.ExitStack() as server:
            url, numbers = server.enter_context(served(f"{TOYS}:Recurrent")), []
            async with rollcast.Rollout(Counter, url, workers=1, best=0, out="a") as rollout:
                async for episode in rollout.episodes(600):
                    numbers.append(episode.number)
                    if len(numbers) == 40:
                        server.close()
                        assert len(rows("a")) < 600
                        server.enter_context(served(f"{TOYS}:Recurrent", port=url.rpartition(":")[2]))

    asyncio.run(main())
    assert ledger("a") == ledger(run(Counter, Recurrent, episodes=600))


def test_dead_silent_and_failing_servers_get_clear_messages():
    with socket.socket() as reserved, pytest.raises(rollcast.InputError, match="No policy server answers"):
        reserved.bind(("127.0.0.1", 0))
        run(Counter, f"ws://127.0.0.1:{reserved.getsockname()[1]}")
    with (
        openpi_server(lambda request: "KeyError: 'image'") as url,
        pytest.raises(rollcast.InputError, match="KeyError: 'image'"),
    ):
        run(Counter, url)
    never = threading.Event()
    with openpi_server(lambda request: {"actions": int(never.wait(60))}) as url:
        with pytest.raises(rollcast.RunError, match="has answered nothing"):
            run(Counter, url, episodes=1, policy_args={"timeout": 2, "reconnect": 0})
        never.set()


@pytest.mark.slow
def test_a_shared_inference_actor_holds_the_one_copy_and_is_replaced():
    class Large:
        def __init__(self, *spaces):
            with open("builds", "a") as file:
                print(os.getpid(), file=file)

        def act(self, observations, context):
            return rollcast.Decision(
                observations[:, 2].astype(int) % 3, {"rows": [context.active.sum()] * len(observations)}
            )

    async def main():
        async with rollcast.Rollout(Counter, Large, workers=2, best=0, shared_inference=True, out="a") as rollout:
            largest, count = 0, 0
            async for episode in rollout.episodes(500):
                largest, count = max(largest, episode.extras["rows"].max()), count + 1
                if count == 100:
                    (builder,) = Path("builds").read_text().split()
                    psutil.Process(int(builder)).send_signal(signal.SIGKILL)
        return largest

    assert asyncio.run(main()) > 1
    assert len(wait_until(Path("builds").read_text).split()) == 2
    assert ledger("a") == ledger(run(Counter, by_step, episodes=500))


def test_another_model_behind_the_same_address_is_refused_at_a_resume_and_at_a_reconnection():
    Path("models.py").write_text("def first(observation): return 0\ndef second(observation): return 1")
    with contextlib.ExitStack() as server:
        url = server.enter_context(served("models.py:first"))
        with (
            pytest.raises(rollcast.RunError, match="now has another model: its 'policy_name' was 'first'"),
            rollcast.Rollout(Counter, url, workers=0, best=0, out="a") as rollout,
        ):
            list(rollout.episodes(5))
            server.close()
            server.enter_context(served("models.py:second", port=url.rpartition(":")[2]))
            list(rollout.episodes(5))
        before = contents("a")
        with pytest.raises(rollcast.InputError, match="the server has another model"):
            run(Counter, url, resume=True, out="a")
    assert contents("a") == before and len(rows("a")) == 5
    checksum = rollcast.open(run(Counter, "models.py:first", episodes=1).folder).description["policy_checksum"]
    assert rollcast.open("a").description["server_metadata"][url]["policy_checksum"] == checksum


def test_a_change_in_a_module_that_the_served_policy_imports_is_another_model():
    Path("model.py").write_text("import gains\ndef act(observation): return gains.ACTION")
    Path("gains.py").write_text("ACTION = 0")
    with served("model.py:act") as url:
        run(Counter, url, episodes=2, out="a")
    Path("gains.py").write_text("ACTION = 1  # changed")
    with served("model.py:act", port=url.rpartition(":")[2]), pytest.raises(rollcast.InputError, match="modules_"):
        run(Counter, url, episodes=4, out="a", resume=True)


def test_a_resume_may_change_how_it_connects_but_not_how_it_plays():
    with openpi_server(lambda request: {"actions": 0}) as url:
        run(Counter, url, episodes=2, out="a", policy_args={"reconnect": 2})
        again = {"episodes": 4, "out": "a", "resume": True}
        with pytest.raises(rollcast.InputError, match="--policy-arg was"):
            run(Counter, url, policy_args={"chunk": 1}, **again)
        assert run(Counter, url, policy_args={"reconnect": 600, "timeout": 5}, **again).episodes == 4


def test_an_openpi_servers_metadata_is_compared_except_what_varies_or_is_ignored():
    metadata, count = {"pose": np.zeros(900), "raw": b"\xff", "nan": np.nan, "started": 1}, itertools.count()
    with openpi_server(lambda request: {"actions": 0}, lambda: metadata | {"connection": next(count)}) as url:
        run(Counter, url, episodes=2, out="a")
        metadata["started"] = 2
        with pytest.raises(rollcast.InputError, match=r"its 'started' was 1, and is now 2\. .*ignore_metadata"):
            run(Counter, url, episodes=4, out="a", resume=True)
        again = {"out": "a", "resume": True, "policy_args": {"ignore_metadata": "started"}}
        assert run(Counter, url, episodes=4, **again).episodes == 4
        metadata["pose"][450] = 1
        with pytest.raises(rollcast.InputError, match="its 'pose' was"):
            run(Counter, url, episodes=6, **again)
        assert "its 'pose' was" in run(Counter, url, episodes=6, allow_changes=True, **again).warnings[0]


@pytest.mark.parametrize("kind", ["stateless", "stateful", "respects_active"])
def test_a_clients_error_reaches_no_other_and_changes_no_others_state(kind):
    class Picky:
        respects_active = kind == "respects_active"

        def __init__(self, *spaces):
            self.steps = np.zeros((4, 20_000 if self.respects_active else 1), int)  # too large for plain state

        def act(self, observations, context):
            self.steps[context.active.nonzero()] += kind != "stateless"
            draws = [rng.random() if active else 0 for rng, active in zip(context.rngs, context.active, strict=True)]
            if (observations > 50).any():
                raise ValueError("out of range")
            return rollcast.Decision([0] * len(observations), {"steps": self.steps[: len(draws), 0], "draw": draws})

    def answers(bad_value):
        batcher, found = Batcher(Picky, Counter.observation_space, Counter.action_space, rows=4), []
        for step, value in enumerate((0, bad_value, None)):
            good = ActionRequest("good", np.zeros(3), None if step else {"seed": 1})
            found.append(
                batcher.answer([good] if value is None else [ActionRequest("bad", np.full(3, value), None), good])
            )
        return found

    disturbed = answers(77)
    assert isinstance(disturbed[1]["bad"], ValueError)
    assert [each["good"] for each in disturbed] == [each["good"] for each in answers(0)]


def test_a_wrong_first_client_does_not_fix_the_servers_spaces():
    Path("mine.py").write_text(
        "class Sum:\n  def __init__(self, o, a): pass\n  def act(self, o, c): return (o @ [0, 0, 1]).astype(int) % 3"
    )
    with served("mine.py:Sum") as url:
        with pytest.raises(rollcast.InputError, match="matmul"):
            run("CartPole-v1", url)
        assert ledger(run(Counter, url, episodes=20)) == ledger(run(Counter, by_step, episodes=20))
        assert WebsocketClientPolicy(url).infer({"observation": np.array([0, 0, 2], "f")})["actions"] == 2


def test_a_proxy_is_not_used_for_this_machine(monkeypatch):
    with socket.socket() as reserved, served(f"{TOYS}:by_step") as url:
        reserved.bind(("127.0.0.1", 0))  # ours, and not listening
        for name in ("https_proxy", "http_proxy"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{reserved.getsockname()[1]}")
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        assert run(Counter, url.replace("127.0.0.1", "localhost"), episodes=2).episodes == 2
        assert run(Counter, by_step, shared_inference=True, episodes=2).episodes == 2


@pytest.mark.slow
def test_a_server_that_is_too_busy_for_handshakes_is_not_taken_for_gone():
    """As openpi's, it infers on its event loop. One round of 96 requests takes longer than it allows a handshake."""

    async def talk(connection):
        with contextlib.suppress(ConnectionClosed):
            await connection.send(msgpack_numpy.packb({}))
            async for _ in connection:
                time.sleep(0.04)  # noqa: ASYNC251 - the inference
                await connection.send(msgpack_numpy.packb({"actions": 0}))

    async def start():
        return await serve_async(talk, "127.0.0.1", 0, open_timeout=1.2)

    thread = LoopThread()
    server = thread.block(start())
    try:
        url = f"ws://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        options = {"workers": 2, "envs_per_worker": 48, "env_args": {"length": 3}, "policy_args": {"reconnect": 1}}
        summary = run(Counter, url, episodes=192, **options)
    finally:
        thread.loop.call_soon_threadsafe(server.close)
        thread.block(server.wait_closed())
        thread.stop()
    assert (summary.episodes, summary.errors) == (192, 0)


def test_a_server_that_keeps_state_for_each_connection_starts_each_episode_afresh():
    connection = threading.local()  # each has a thread of its own

    def infer(request):
        connection.steps = getattr(connection, "steps", -1) + 1
        return {"actions": connection.steps % 3}

    with openpi_server(infer) as url:
        assert ledger(run(Counter, url, episodes=20, envs_per_worker=2)) == ledger(run(Counter, by_step, episodes=20))


@pytest.mark.parametrize("zeros", [np.zeros, torch.zeros])
@pytest.mark.parametrize("is_batched", [False, True])
def test_a_large_buffer_that_a_served_policy_changes_is_not_shared(zeros, is_batched):
    class One:
        def __init__(self):
            self.buffer = zeros(2**19)

        def __call__(self, observation):
            self.buffer[-1] += 1
            return int(self.buffer[-1] - 1) % 3

    class Batched:
        def __init__(self, observation_space, action_space):
            self.buffer = zeros(2**19)

        def act(self, observations, context):
            self.buffer[-1] = 0 if context.first[0] else self.buffer[-1] + 1
            return np.full(len(observations), int(self.buffer[-1]) % 3)

    found = run(Counter, Batched if is_batched else One(), episodes=20, envs_per_worker=4, shared_inference=True)
    assert ledger(found) == ledger(run(Counter, by_step, episodes=20))


def test_a_large_buffer_in_a_served_functions_closure_is_not_shared():
    buffer = np.zeros(2**19)

    def policy(observation):
        buffer[-1] += 1
        return int(buffer[-1] - 1) % 3

    found = run(Counter, policy, episodes=20, envs_per_worker=4, shared_inference=True)
    assert ledger(found) == ledger(run(Counter, by_step, episodes=20))


def test_a_served_function_is_called_and_understood_as_a_local_one():
    Path("cards.py").write_text(
        "import numpy as np\n"
        "def play(observation):\n    return int(hash(observation) is not None and observation[0] < 17), -0.69\n"
        "def scores(observation):\n    return np.eye(2)[0]"
    )
    expected = ledger(run("Blackjack-v1", "cards.py:play", episodes=20))
    with served("cards.py:play") as address:
        assert ledger(run("Blackjack-v1", address, episodes=20)) == expected
    with served("cards.py:scores") as address, pytest.raises(rollcast.InputError, match="argmax"):
        run("Blackjack-v1", address, episodes=2)
