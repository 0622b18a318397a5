"""Runs whose folder is in a store."""

import json
import os
import random
import shutil
import signal
import subprocess
import sys
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from helpers import cli, cli_json, command, frames, ledger, rows, run, viewing
from processes import wait_until
from stores import s3_server
from toys import Counter

import rollcast
from rollcast.recording import claim, uploads
from rollcast.runtime.store import ConflictError, Store

# The same program, in which seconds are shorter.
QUICK = """import sys, rollcast.recording.claim as claim
claim.RENEWAL_SECONDS, claim.EXPIRY_SECONDS = 0.2, 2
import rollcast.recording.uploads as uploads, rollcast.cli.main as cli
uploads.INTERVAL = 0.2
cli.main(sys.argv[1:])"""
SLOW_ENV = """import os, time, gymnasium as gym
def make(render_mode=None):
    env = gym.make("CartPole-v1", render_mode=render_mode)
    return gym.wrappers.TransformReward(env, lambda reward: time.sleep(0.002 * os.path.exists("slow")) or reward)
"""


@pytest.fixture
def quick(monkeypatch):
    monkeypatch.setattr(uploads, "INTERVAL", 0.05)
    monkeypatch.setattr(uploads, "RENEWAL_SECONDS", 0.05)
    monkeypatch.setattr(claim, "EXPIRY_SECONDS", 3)


def new_machine(monkeypatch, name):
    Path(name).mkdir()
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path(name, "cache").absolute()))


@pytest.mark.slow
def test_the_store_holds_all_that_a_local_folder_does(store, monkeypatch):
    options = {"episodes": 30, "best": 2, "keep_observations": True, "cases": [{"name": "café 1"}, {"name": "b"}]}
    local, stored = run("CartPole-v1", **options, out="local"), run("CartPole-v1", **options, out=f"{store.url}/a/exp")
    assert stored.folder == f"{store.url}/a/exp"
    assert json.loads(store.read("a/exp/summary.json")) == stored
    assert sorted(os.listdir()) == [".cache", "local"]
    new_machine(monkeypatch, "reader")
    opened = rollcast.open(stored.folder)
    assert ledger(stored) == ledger(local)
    assert [path.relative_to(opened.folder) for path in opened.videos] == [Path(each["path"]) for each in local.videos]
    assert (frames(opened.videos[0]) == frames(Path("local", local.videos[0]["path"]))).all()
    assert len((opened.folder / "monitor.csv").read_text().splitlines()) == 62
    assert not (opened.folder / "observations").exists()
    assert (opened.episode(7).observations == rollcast.open("local").episode(7).observations).all()
    assert list((opened.folder / "observations").iterdir())
    assert rollcast.compare("local", stored.folder, videos=0).pairs == 60


def test_a_copy_that_another_tool_made_opens(store):
    summary = run("CartPole-v1", episodes=9, out=f"{store.url}/exp")
    for key in store.listed():
        Path(key).parent.mkdir(exist_ok=True, parents=True)
        Path(key).write_bytes(store.read(key))
    assert ledger("exp") == ledger(summary)


@pytest.mark.slow
def test_a_resume_elsewhere_uploads_only_what_is_new_and_drops_displaced_videos(store, monkeypatch):
    options = {"best": 2, "keep_actions": "ranked"}
    run("CartPole-v1", episodes=20, out=f"{store.url}/exp", **options)
    new_machine(monkeypatch, "second")
    run("CartPole-v1", episodes=5000, out=f"{store.url}/exp", resume=True, **options)
    before = {key: store.read(key) for key in store.listed("exp/ledger/")}
    new_machine(monkeypatch, "third")
    summary = run("CartPole-v1", episodes=5010, out=f"{store.url}/exp", resume=True, **options)
    added = [store.read(key) for key in store.listed("exp/ledger/") if key not in before]
    assert sum(map(len, added)) < sum(map(len, before.values())) / 10
    assert ledger(summary) == ledger(run("CartPole-v1", episodes=5010))
    assert store.listed("exp/videos/") == [f"exp/{each['path']}" for each in summary.videos]
    assert rollcast.open(summary.folder).episode(summary.videos[0]["episode"]).return_ == summary["return"]["max"]


def test_a_run_that_took_anothers_place_is_read_anew(store):
    run("CartPole-v1", episodes=9, out=f"{store.url}/exp")
    assert len(rows(f"{store.url}/exp")) == 9
    for key in store.listed():
        store.client.delete_object(Bucket=store.bucket, Key=key)
    summary = run("CartPole-v1", episodes=4, seed=1, out=f"{store.url}/exp")
    assert ledger(summary) == ledger(run("CartPole-v1", episodes=4, seed=1))


def test_other_files_and_runs_below_the_url_are_left_alone(store):
    store.put("exp/notes.txt", b"mine")
    store.put("exp/tensorboard/events.mine", b"mine")
    run("CartPole-v1", episodes=3, best=1, out=f"{store.url}/exp/inner")
    before = {key: store.read(key) for key in store.listed()}
    run("CartPole-v1", episodes=3, out=f"{store.url}/exp")
    run("CartPole-v1", episodes=6, out=f"{store.url}/exp", resume=True)
    assert {key: store.read(key) for key in before} == before


def test_a_run_above_one_that_goes_on_neither_sends_nor_removes_its_files(store, quick):
    with rollcast.Rollout("CartPole-v1", workers=0, best=1, size=60, out=f"{store.url}/exp/inner") as inner:
        list(inner.generation([rollcast.Individual()], 2))
        videos = list(inner.folder.glob("videos/**/*.mp4"))
        run("CartPole-v1", episodes=3, out=f"{store.url}/exp")
        assert videos
        assert all(map(Path.exists, videos))
    assert store.listed("exp/inner/episodes") == []


def test_a_url_may_end_in_evaluation(store):
    summary = run("CartPole-v1", episodes=3, out=f"{store.url}/exp/evaluation")
    with pytest.raises(rollcast.InputError, match="would overwrite"):
        run("CartPole-v1", out=f"{store.url}/exp")
    assert ledger(summary) == ledger(run("CartPole-v1", episodes=3))


def test_a_store_that_cannot_be_used_is_bad_input_before_anything_is_played(store, monkeypatch):
    run(Counter, episodes=1, out=f"{store.url}/exp")
    for url, message in (("s3://absent/exp", "no such bucket"), (f"{store.url}/exp", "--resume"), ("s3://", "BUCKET")):
        with pytest.raises(rollcast.InputError, match=message):
            run(Counter, out=url)
    with pytest.raises(rollcast.InputError, match="holds no run"):
        rollcast.open(f"{store.url}/other")
    store.is_shut = True
    with pytest.raises(rollcast.InputError, match="AWS_ENDPOINT_URL"):
        run(Counter, out=f"{store.url}/new")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    with pytest.raises(rollcast.InputError, match="needs credentials"):
        run(Counter, out=f"{store.url}/new")
    assert store.listed("new") == []


@pytest.mark.slow
def test_wrong_credentials_are_bad_input(monkeypatch):
    with s3_server(INITIAL_NO_AUTH_ACTION_COUNT="0") as port:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{port}")
        told = cli("run", "CartPole-v1", "--out", "s3://lab/exp", status=2).stderr
    assert "does not accept these credentials" in told
    assert "Traceback" not in told


def test_a_second_writer_is_refused_and_readers_see_the_run_go_on(store, quick, monkeypatch):
    url = f"{store.url}/exp"
    with rollcast.Rollout("CartPole-v1", workers=0, best=0, out=url) as rollout:
        for count in (5, 10):
            list(rollout.episodes(5))
            wait_until(lambda count=count: len(rows(url)) == count)
        assert rollcast.open(url).summary.status == "unfinished"
        for machine in ("", "second"):
            if machine:
                new_machine(monkeypatch, machine)
            with pytest.raises(rollcast.InputError, match="Another run is writing"):
                run("CartPole-v1", out=url, resume=True)


def test_a_store_that_is_away_delays_no_episode_and_loses_none(store, quick):
    url = f"{store.url}/exp"
    with rollcast.Rollout("CartPole-v1", workers=0, best=1, out=url) as rollout:
        store.is_shut = True
        assert len(list(rollout.episodes(200))) == 200
        # The part arrives, and the answer to it does not.
        store.on_upload = lambda piece: setattr(store, "loses_answers", store.loses_answers or b"/ledger/" in piece)
        store.is_shut = False
        wait_until(lambda: store.loses_answers and store.listed("exp/ledger/"))
        list(rollout.episodes(100))
        store.on_upload, store.loses_answers = lambda piece: None, False
    assert ledger(url) == ledger(run("CartPole-v1", episodes=300))


def test_a_run_that_is_not_all_stored_fails_and_a_resume_here_sends_the_rest(store, quick, monkeypatch):
    monkeypatch.setattr(uploads, "PATIENCE_SECONDS", 0.5)
    url, played = f"{store.url}/exp", []
    with pytest.raises(rollcast.RunError, match="--resume sends it"):
        run("CartPole-v1", episodes=40, out=url, sinks=[lambda row: setattr(store, "is_shut", True)])
    assert "exp/summary.json" not in store.listed()
    store.is_shut = False
    monkeypatch.setattr(uploads, "PATIENCE_SECONDS", 60)
    run("CartPole-v1", episodes=40, out=url, resume=True, sinks=[played.append])
    assert played == []
    assert ledger(url) == ledger(run("CartPole-v1", episodes=40))


def test_a_resume_waits_for_the_last_request_of_a_run_that_gave_up(store, quick, monkeypatch, caplog):
    url, is_held, may_pass = f"{store.url}/exp", threading.Event(), threading.Event()
    monkeypatch.setattr(uploads, "PATIENCE_SECONDS", 0.5)

    def hold_renewals(row):
        changed.setattr(claim.Claim, "renew", lambda *_, **__: is_held.set() or may_pass.wait(120))
        is_held.wait(120)

    with monkeypatch.context() as changed, pytest.raises(rollcast.RunError, match="--resume sends it"):
        run("CartPole-v1", episodes=40, out=url, sinks=[hold_renewals])
    monkeypatch.setattr(uploads, "PATIENCE_SECONDS", 120)
    with ThreadPoolExecutor() as threads:
        resumed = threads.submit(run, "CartPole-v1", episodes=40, out=url, resume=True)
        wait_until(lambda: "Waiting for the last request" in caplog.text or resumed.done())
        has_waited = not resumed.done()
        may_pass.set()
    assert has_waited
    assert ledger(resumed.result()) == ledger(run("CartPole-v1", episodes=40))


def test_a_claim_that_another_writer_has_taken_is_never_taken_back(store):
    (first := claim.Claim(Store(f"{store.url}/exp"))).renew()
    (second := claim.Claim(Store(f"{store.url}/exp"))).renew()
    for _ in range(2):
        with pytest.raises(ConflictError):
            first.renew()
    assert json.loads(store.read("exp/.claim"))["writer"] == second.writer


def test_a_writer_whose_claim_was_taken_over_stops_and_changes_nothing(store, quick):
    with pytest.raises(rollcast.RunError, match="Another run has written"):  # noqa: SIM117
        with rollcast.Rollout("CartPole-v1", workers=0, best=0, out=f"{store.url}/exp") as rollout:
            for _ in rollout.fragments(100, 1):  # again and again, since this server's conditions are not atomic
                store.put("exp/.claim", b'{"writer": "another", "held": true}')
    assert "exp/summary.json" not in store.listed()
    assert b"another" in store.read("exp/.claim")


def test_evaluations_are_stored_and_resumed(store, monkeypatch):
    for machine in ("first", "second"):
        new_machine(monkeypatch, machine)
        with rollcast.Rollout("CartPole-v1", workers=0, best=0, out=f"{store.url}/exp", resume=True) as rollout:
            rollout.evaluate(3, label=machine)
    opened = rollcast.open(f"{store.url}/exp")
    assert [stage["label"] for stage in opened.summary.evaluations] == ["first", "second"]
    assert len(rows(f"{store.url}/exp/evaluation")) == 6
    assert all((opened.folder / stage["videos"][0]).is_file() for stage in opened.summary.evaluations)


@pytest.mark.slow
def test_every_command_reads_a_url(store):
    url = f"{store.url}/team/exp"
    printed = cli("run", "CartPole-v1", "--episodes=8", "--workers=1", "--best=1", "--out", url).stdout
    assert f"{url}/videos/best/1-" in printed
    assert f"rollcast view {url}\n" in printed
    assert len(cli("episodes", url, "--json").stdout.splitlines()) == 8
    assert len(frames(cli("replay", url, 3).stdout.strip())) == rows(url)[3]["length"] + 1
    assert len(Path(cli("export", url, "--to=csv").stdout.strip()).read_text().splitlines()) == 9
    assert cli_json("compare", url, url, "--videos=0")["pairs"] == 8
    assert cli_json("best", f"{store.url}/team", "--top=1")[0]["run"] == url
    with viewing(url) as address:
        run("CartPole-v1", episodes=123, out=url, resume=True)
        wait_until(lambda: b'"total": 123' in urllib.request.urlopen(address).read())


@pytest.mark.slow
def test_training_goes_on_from_the_store_and_its_url_is_a_policy(store, monkeypatch):
    options = ["CartPole-v1", "--workers=0", "--best=0", "--set=evaluations=1", "--out", f"{store.url}/exp"]
    cli("train", *options, "--steps=1000")
    new_machine(monkeypatch, "second")
    trained = cli_json("train", *options, "--steps=9000", "--resume")
    assert len(trained["evaluations"]) == 2
    assert run("CartPole-v1", f"{store.url}/exp", episodes=2).policy == f"{store.url}/exp/checkpoint.safetensors"


def kill_heads(store, kills, episodes):
    """Each head has a disk of its own, which goes with it. Gives how many were killed in the middle of an upload."""
    generator, url, in_upload = random.Random(0), f"{store.url}/exp", 0
    words = ["run", "slow.py:make", f"--episodes={episodes}", "--workers=0", "--best=2", "--size=60", "--resume"]
    for number in range(kills + 1):
        (head := Path(f"head-{number}").absolute()).mkdir()
        (head / "slow.py").write_text(SLOW_ENV)
        variables = os.environ | {"XDG_CACHE_HOME": str(head / "cache"), "XDG_DATA_HOME": str(head / "data")}
        if number < kills:  # so that only the last head runs out of episodes
            (head / "slow").touch()
        process = subprocess.Popen([sys.executable, "-c", QUICK, *words, "--out", url], cwd=head, env=variables)
        if number == kills:
            store.on_upload = lambda piece: None
            assert process.wait() == 0
            break
        pieces, of_parts, is_cut_off = [generator.randint(1, 8)], number % 2, number % 3 == 2

        def on_upload(piece, process=process, pieces=pieces, of_parts=of_parts, is_cut_off=is_cut_off):
            is_part = piece.startswith(b"PUT") and b"/ledger/" in piece[:200]
            pieces[0] -= is_part or (not of_parts and piece.startswith(b"PUT") and pieces[0] % 2)
            if pieces[0] <= 0 and not store.is_shut:
                store.is_shut = is_cut_off
                process.send_signal(signal.SIGKILL)

        store.on_upload = on_upload
        assert process.wait() == -signal.SIGKILL
        store.on_upload, store.is_shut, in_upload = lambda piece: None, False, in_upload + 1
        shutil.rmtree(head)
        if "exp/run.json" in store.listed():
            assert np.isin([row["episode"] for row in rows(url)], range(episodes)).all()
    return in_upload


@pytest.mark.slow
def test_heads_that_are_killed_with_their_disks_lose_and_double_no_episode(store):
    kill_heads(store, 4, 1500)
    plain, stored = run("CartPole-v1", episodes=1500, best=2, size=60), rollcast.open(f"{store.url}/exp").summary
    assert ledger(stored) == ledger(plain)
    assert store.listed("exp/videos/") == [f"exp/{each['path']}" for each in plain.videos]


@pytest.mark.slow
def test_an_interrupted_run_stores_all_and_gives_up_its_claim(store):
    with subprocess.Popen(command("run", "CartPole-v1", "--episodes=99999999", "--out", f"{store.url}/exp")) as process:
        wait_until(lambda: len(store.listed("exp/ledger/")) > 1)
        process.terminate()
    summary = json.loads(store.read("exp/summary.json"))
    assert (process.returncode, summary["status"]) == (130, "interrupted")
    assert len(rows(f"{store.url}/exp")) == summary["episodes"]
    assert not json.loads(store.read("exp/.claim"))["held"]
