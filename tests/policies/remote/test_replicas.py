import contextlib
import itertools
import sys
import threading
from collections import defaultdict
from pathlib import Path

import pytest
from helpers import ledger, rows, run
from servers import openpi_server
from toys import Counter, by_step

import rollcast
from rollcast.policies.remote import replicas
from rollcast.policies.remote.replicas import least_loaded


def key_of(request):
    return int(request["observation"][0]) << 16 | int(request["observation"][1])


def test_an_episode_goes_where_it_would_wait_least():
    assert [least_loaded([0, 0], [0, 0], turn) for turn in range(3)] == [0, 1, 0]
    assert least_loaded([0.1, 0.1], [3, 2], 0) == 1
    assert least_loaded([0.1, 0.5], [3, 0], 1) == 0
    assert least_loaded([0.1, 0], [1, 0], 0) == 1  # one that was never tried gets its chance


def test_replicas_share_the_episodes_and_each_episode_stays_with_one():
    servers = defaultdict(set)

    def replica(number):
        def infer(request):
            servers[key_of(request)].add(number)
            return {"actions": by_step(request["observation"])}

        return openpi_server(infer)

    with replica(0) as first, replica(1) as second:
        summary = run(Counter, f"{first},{second}", episodes=60)
    assert ledger(summary) == ledger(run(Counter, by_step, episodes=60))
    assert {tuple(servers[row["seed"]]) for row in rows(summary)} == {(0,), (1,)}


def test_losing_a_replica_loses_no_episode(caplog):
    lost = threading.Event()

    def infer(request):
        return {"actions": by_step(request["observation"])}

    def dying(request):
        if lost.is_set() or (key_of(request) < 1000 and request["observation"][2] == 3):
            lost.set()
            raise SystemExit
        return infer(request)

    options = {"cases": [{"name": "a", "seed": 0, "episodes": 100}]}
    with openpi_server(infer) as first, openpi_server(dying) as second:
        summary = run(Counter, f"{first},{second}", **options)
    assert lost.is_set() and f"The replica at {second} does not answer" in caplog.text
    assert ledger(summary) == ledger(run(Counter, by_step, **options))


def test_only_an_error_that_every_replica_gives_is_the_episodes(caplog):
    def infer(request):
        return "ValueError: no such task" if key_of(request) == 77 else {"actions": by_step(request["observation"])}

    def failing(request):
        return "CUDA out of memory" if 20 < key_of(request) < 1000 else infer(request)

    with openpi_server(infer) as first, openpi_server(failing) as second:
        summary = run(Counter, f"{first},{second}", cases=[{"name": "a", "seed": 0, "episodes": 100}])
    assert [row["seed"] for row in rows(summary) if row["error"]] == [77]
    assert f"The replica at {second} answered with an error (CUDA out of memory)" in caplog.text


def test_replicas_of_different_models_are_refused():
    with contextlib.ExitStack() as stack, pytest.raises(rollcast.InputError, match=r"differ in .*step"):
        urls = [stack.enter_context(openpi_server(dict, lambda step=step: {"step": step})) for step in (1, 2)]
        run(Counter, ",".join(urls))


def test_a_slot_that_waits_holds_up_no_other():
    others_finished = threading.Event()

    def infer(request):
        if key_of(request) == 0:
            assert others_finished.wait(30)
        if key_of(request) == 1 and request["observation"][2] == 9:
            others_finished.set()
        return {"actions": 0}

    with openpi_server(infer) as url:
        summary = run(Counter, url, cases=[{"seed": 0, "episodes": 2}], env_args={"length": 10})
    assert (summary.episodes, summary.errors, others_finished.is_set()) == (2, 0, True)


@pytest.mark.parametrize(("action", "order"), [(float("nan"), 1), (float("nan"), -1), (float("inf"), 1)])
def test_a_replica_that_alone_answers_with_nan_is_set_aside_and_named(action, order):
    with openpi_server(lambda _: {"actions": 0}) as sound, openpi_server(lambda _: {"actions": action}) as bad:
        summary = run(Counter, ",".join([sound, bad][::order]), episodes=100)
    assert ledger(summary) == ledger(run(Counter, lambda observation: 0, episodes=100))
    assert [f"{bad} answered with NaN" in warning for warning in summary.warnings] == [True]


@pytest.mark.slow
def test_such_a_replica_costs_no_episode_when_the_sound_one_hangs():
    mended, requests = threading.Event(), itertools.count()
    with (
        openpi_server(lambda _: {"actions": 0 * (next(requests) < 100 or mended.wait())}) as sound,
        openpi_server(lambda _: {"actions": float("nan")}) as bad,
    ):
        try:
            with pytest.raises(rollcast.RunError, match="--resume"):
                run(Counter, f"{sound},{bad}", envs_per_worker=4, policy_args={"timeout": 2, "reconnect": 3}, out="a")
        finally:
            mended.set()
    assert {row["error"] for row in rows("a")} == {None}


@pytest.mark.slow
def test_a_server_that_hangs_stops_the_run_and_costs_no_episode():
    mended, requests = threading.Event(), itertools.count()
    options = {"episodes": 60, "envs_per_worker": 4, "out": "a", "resume": True}
    with openpi_server(lambda _: {"actions": 0 * (next(requests) < 100 or mended.wait())}) as url:
        try:
            with pytest.raises(rollcast.RunError, match="has answered nothing"):
                run(Counter, url, policy_args={"timeout": 2, "reconnect": 3}, **options)
        finally:
            mended.set()
        assert ledger(run(Counter, url, **options)) == ledger(run(Counter, lambda observation: 0, episodes=60))


@pytest.mark.parametrize("metadata", [{}, {"reset_pose": [0]}, {"checkpoint": "a"}])
def test_a_server_that_was_down_is_used_again_only_if_it_names_its_model(metadata, monkeypatch):
    server, connect = contextlib.ExitStack(), replicas.connect
    url = server.enter_context(openpi_server(lambda _: {"actions": 0}, lambda: metadata))

    def restart_once_refused(*arguments, **keywords):
        try:
            return connect(*arguments, **keywords)
        except ConnectionRefusedError:
            server.enter_context(openpi_server(lambda _: {"actions": 0}, lambda: metadata, int(url.split(":")[2])))
            raise

    class Stopping(Counter):
        def reset(self, *, seed=None, options=None):
            if Path("a/monitor.csv").exists() and not Path("stopped").exists() and rows("a"):
                Path("stopped").touch()
                server.close()
            return super().reset(seed=seed)

    monkeypatch.setattr(replicas, "connect", restart_once_refused)
    stops = pytest.raises(rollcast.RunError, match="was down and is back")
    with server, contextlib.nullcontext() if "checkpoint" in metadata else stops:
        assert run(Stopping, url, episodes=30, envs_per_worker=1, out="a").episodes == 30
    assert Path("stopped").exists()


def test_a_dropped_connection_is_no_reason_to_stop():
    requests = itertools.count()
    with openpi_server(lambda _: sys.exit() if next(requests) == 100 else {"actions": 0}) as url:
        assert ledger(run(Counter, url, episodes=40)) == ledger(run(Counter, lambda observation: 0, episodes=40))
