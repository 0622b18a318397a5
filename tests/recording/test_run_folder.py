"""Nothing in a run folder is lost: not to a refused command, a resume, or damage that goes unnoticed."""

import os
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import TOYS, cli, command, contents, run
from toys import Counter

import rollcast
from rollcast.recording import run_folder
from rollcast.recording.videos import is_whole

ENV = f"{TOYS}:Counter"


@pytest.mark.parametrize("state", ["finished", "copied", "killed"])
def test_no_refused_command_changes_a_byte(state):
    if state == "killed":
        code = f"""import os, rollcast
with rollcast.Rollout({ENV!r}, workers=0, keep_actions="ranked", out="a") as rollout:
    list(rollout.episodes(30))
    os._exit(0)"""
        subprocess.run([sys.executable, "-c", code], check=True)
        assert Path("a/episodes.sqlite-wal").stat().st_size
    else:
        run(ENV, episodes=30, best=3, keep_actions="ranked", out="a")
    for lock in Path("a").glob(".*lock") if state == "copied" else ():  # as `cp -r a/* b` leaves it
        lock.unlink()
    before = contents("a")
    for change in ({"envs_per_worker": 4}, {"seed": 1}, {"every": 1, "slot": 99}, {"overlay": "none"}):
        with pytest.raises(rollcast.InputError):
            run(ENV, episodes=500, best=1, resume=True, out="a", **change)
        assert contents("a") == before
    if state == "killed":  # any reader of it rebuilds SQLite's index of the log
        list(rollcast.open("a").rows())
        before = contents("a")
    for refused in (lambda run: run.export("npz", workers=0), lambda run: run.replay(999), lambda run: run.debug(0)):
        with pytest.raises(rollcast.InputError):
            refused(rollcast.open("a"))
        assert contents("a") == before


@pytest.mark.slow
def test_resuming_with_ranked_actions_only_keeps_those_of_every_ranked_episode():
    run("CartPole-v1", episodes=100, best=5, size=32, out="a")
    summary = run("CartPole-v1", episodes=130, best=5, resume=True, keep_actions="ranked", out="a")
    ranked, stored = {video["episode"] for video in summary.videos}, rollcast.open("a")
    assert len(ranked) == 5 and min(ranked) < 100 <= max(ranked) and not summary.missing_videos
    for number in {*ranked, *range(100)}:
        assert stored.episode(number).length == stored.row(number)["length"]
    with pytest.raises(rollcast.InputError, match="dropped its actions"):
        stored.episode(min(set(range(100, 130)) - ranked))


@pytest.mark.parametrize("video_format", ["mp4", "gif", "avi", "png"])
@pytest.mark.slow
def test_resuming_replaces_a_cut_off_video(video_format):
    options = {"episodes": 5, "best": 2, "size": 96, "video_format": video_format, "out": "a"}
    run("CartPole-v1", **options)
    video, other = rollcast.open("a").videos
    file, untouched = max(video.iterdir()) if video.is_dir() else video, other.stat().st_mtime_ns
    whole = file.read_bytes()
    for kept in (0, 20, len(whole) // 2, len(whole) - 3):
        file.write_bytes(whole[:kept])
        assert not is_whole(video), kept
    run("CartPole-v1", resume=True, **options)
    assert file.read_bytes() == whole and other.stat().st_mtime_ns == untouched


def test_resuming_clears_what_a_killed_export_left_but_not_a_running_one():
    run(Counter, episodes=3, out="a")
    code = """import os, pathlib, rollcast.recording.run_folder as files
with files.export_scratch(pathlib.Path("a/exports/minari")) as scratch:
    (scratch / "half").write_text("...")
    os._exit(0)"""
    subprocess.run([sys.executable, "-c", code], check=True)
    assert len(list(Path("a").rglob(".export-*/half"))) == 1
    with run_folder.export_scratch(Path("a/exports")) as running:
        run(Counter, episodes=3, resume=True, out="a")
        assert list(Path("a").rglob(".export-*")) == [
            running.relative_to(Path.cwd()) if running.is_absolute() else running
        ]


@pytest.mark.parametrize("how", ["no bytes", "no rows"])
def test_an_emptied_ledger_is_an_error(how):
    run(Counter, episodes=5, out="a")
    if how == "no bytes":
        Path("a/episodes.sqlite").write_bytes(b"")
    else:
        with sqlite3.connect("a/episodes.sqlite") as db:
            db.execute("DELETE FROM episodes")
    before = contents("a")
    for use in (lambda: list(rollcast.open("a").rows()), lambda: run(Counter, resume=True, out="a")):
        with pytest.raises(rollcast.InputError, match="it is empty, though the run has played episodes"):
            use()
    assert contents("a") == before


@pytest.mark.slow
def test_a_read_only_run_is_read_and_not_resumed(needs):
    needs("setpriv")
    as_user = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    run(ENV, episodes=5, out="a")
    subprocess.run(["chmod", "-R", "a-w", "a"], check=True)

    def attempt(*arguments):
        done = subprocess.run([*as_user, *command(*arguments)], capture_output=True, text=True)
        assert "Traceback" not in done.stderr
        return done.returncode, done.stderr

    assert attempt("episodes", "a")[0] == 0
    assert attempt("replay", "a", 0)[0] == attempt("export", "a", "--to=csv")[0] == 2
    assert attempt("run", ENV, "--workers=0", "--out=a/inside")[0] == 2
    status, said = attempt(*(resume := ["run", ENV, "--workers=0", "--out=a", "--resume"]))
    assert status == 2 and "chmod -R u+w" in said
    subprocess.run(["chmod", "-R", "u+w", "a"], check=True)
    assert attempt(*resume)[0] == 0


def test_an_over_long_path_is_bad_input():
    long, stored = "x" * 300, rollcast.open(run(ENV, episodes=2, out="a").folder)
    for use in (
        lambda: run(Counter, out=long),
        lambda: run(Counter, out=long, resume=True),
        lambda: run(Counter, out="/".join(["x" * 200] * 3)),
        lambda: run(Counter, f"{long}.onnx"),
        lambda: run(f"{long}.py:Env"),
        lambda: run(Counter, cases=f"{long}.csv"),
        lambda: rollcast.open(long),
        lambda: stored.export("csv", f"{long}.csv"),
        lambda: stored.replay(0, f"{long}.mp4"),
        lambda: rollcast.compare("a", "a", out=long),
    ):
        with pytest.raises(rollcast.InputError, match=r"too long|shorter"):
            use()
    assert "too long" in cli("view", long, status=2).stderr and os.listdir() == ["a"]
    longest = Path("y" * 200, "y" * (run_folder.LONGEST_PATH - len(str(Path.cwd())) - 202))
    assert run(Counter, episodes=2, best=1, out=longest).videos


def test_a_url_that_is_no_store_is_refused_as_the_folder():
    with pytest.raises(rollcast.InputError, match="s3://"):
        run(Counter, out="https://bucket/run")
    assert not list(Path().iterdir())


def test_an_unfinished_run_cannot_end_before_its_last_recorded_episode():
    options = {"out": "a", "resume": True}
    run(Counter, episodes=100, **options)
    Path("a/summary.json").unlink()  # as after a kill
    with pytest.raises(rollcast.InputError, match="has not finished its 100 episodes"):
        run(Counter, episodes=5, **options)
    assert run(Counter, **options).episodes == 100
