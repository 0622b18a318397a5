"""--python, with this same interpreter. tests/simulators/test_interpreters.py has others."""

import subprocess
import sys
import venv
from pathlib import Path

import bare_toys
import numpy as np
import psutil
import pytest
from bare_toys import homeward, plain_walk
from helpers import TOYS, cli, command, ledger, rows, run, video_frames
from processes import has_ended, wait_until
from toys import by_step

import rollcast

BARE, PYTHON = bare_toys.__file__, sys.executable
FROM_ZERO = [{"name": "a", "seed": 0}]


def test_episodes_videos_replays_and_exports_are_a_plain_loops():
    summary = run(f"{BARE}:Walk", homeward, python=PYTHON, episodes=40, best=1, record=["pid", "has_rollcast"])
    found, stored = rows(summary), rollcast.open(summary.folder)
    assert [row["return"] for row in found] == pytest.approx([plain_walk(row["seed"]) for row in found])
    assert 0 < summary.success_rates["end"] < summary.success_rate and summary.warnings == []
    (pid,) = {row["info"]["pid"] for row in found}
    assert not psutil.pid_exists(pid) and not any(row["info"]["has_rollcast"] for row in found)
    video = video_frames(summary, summary.videos[0])
    assert np.abs(video[:, 4, 4, 1] - 20.0 * np.arange(9)).max() < 5 and video[:, -4].max() < 10
    arrays = np.load(stored.export("npz", workers=0) / "episode-7.npz")
    assert np.array_equal(arrays["observations"], stored.episode(7).observations)
    assert -np.abs(arrays["observations"][1:, 0]).sum() == pytest.approx(found[7]["return"])


@pytest.mark.parametrize(
    ("env", "options"),
    [
        ("CartPole-v1", {"max_steps": 15}),
        ("Blackjack-v1", {}),
        ("Pendulum-v1", {"wrappers": ["StackFrames(size=2)", "RescaleAction(min_action=0., max_action=1.)"]}),
        (f"{TOYS}:Counter", {"cases": [{"name": "a", "env_args": {"length": "{index+1}"}}, {"name": "b"}]}),
    ],
    ids=["limit", "tuples", "wrappers", "cases"],
)
def test_the_ledger_is_the_same_as_in_process(env, options):
    assert ledger(run(env, python=PYTHON, episodes=20, **options)) == ledger(run(env, episodes=20, **options))


def test_a_wrapper_of_ones_own_runs_beside_the_simulator():
    summary = run(f"{BARE}:Walk", homeward, python=PYTHON, episodes=3, wrappers=[f"{BARE}:Doubled"])
    assert [row["return"] for row in rows(summary)] == pytest.approx([2 * plain_walk(r["seed"]) for r in rows(summary)])


@pytest.mark.parametrize("python", [None, PYTHON], ids=["here", "there"])
def test_the_cost_of_a_six_value_step_is_recorded(python):
    summary = run(f"{BARE}:Costly", homeward, python=python, episodes=5)
    assert [row["info"] for row in rows(summary)] == [{"cost": 0.5 * sum(range(9))}] * 5


@pytest.mark.slow
def test_each_slot_can_have_its_own_process():
    options = {"python": PYTHON, "envs_per_worker": 3, "episodes": 9, "record": ["pid"], "best": 1}
    summary = run(f"{BARE}:OncePerProcess", homeward, process_per_slot=True, **options)
    pids = {row["info"]["pid"] for row in rows(summary)}
    assert (len(pids), summary.errors, len(summary.videos)) == (3, 0, 1) and not any(map(psutil.pid_exists, pids))


def test_an_exception_is_its_episodes_error_with_that_traceback():
    options = {"python": PYTHON, "cases": FROM_ZERO, "episodes": 8, "env_args": {"trouble": "raise"}}
    summary = run(f"{BARE}:Troubled", homeward, **options)
    error = rows(summary)[5]["error"]
    assert (summary.episodes, summary.errors) == (7, 1) and "bare_toys.py" in error and "the arm fell off" in error


@pytest.mark.slow
@pytest.mark.parametrize(("trouble", "words"), [("crash", "Segmentation fault"), ("hang", "The worker hung")])
def test_a_crash_or_a_hang_costs_one_episode_and_the_output_is_logged(trouble, words):
    options = {"python": PYTHON, "cases": FROM_ZERO, "episodes": 12, "env_args": {"trouble": trouble}}
    summary = run(f"{BARE}:Troubled", homeward, workers=1, hang_timeout=3 if trouble == "hang" else 600, **options)
    found = rows(summary)
    assert words in found.pop(5)["error"]
    assert [row["return"] for row in found] == pytest.approx([plain_walk(row["seed"]) for row in found])
    assert f"about to {trouble}" in "".join(path.read_text() for path in Path(summary.folder, "logs").iterdir())
    assert trouble == "crash" or not psutil.pid_exists(int(Path("pid").read_text()))


def test_a_crash_with_no_worker_process_spares_the_episodes_beside_it():
    options = {"python": PYTHON, "cases": FROM_ZERO, "episodes": 12, "env_args": {"trouble": "crash"}}
    found = rows(run(f"{BARE}:Troubled", homeward, workers=0, envs_per_worker=6, **options))
    assert "Segmentation fault" in found.pop(5)["error"]
    assert [row["return"] for row in found] == pytest.approx([plain_walk(row["seed"]) for row in found])


def test_a_busy_simulator_does_not_outlive_a_killed_worker():
    Path("cases.csv").write_text("name,seed\na,5")
    options = "--env-arg=trouble=hang", "--cases=cases.csv", "--workers=0", f"--python={PYTHON}"
    with subprocess.Popen(command("run", f"{BARE}:Troubled", *options)) as worker:
        try:
            wait_until(Path("pid").exists)
            simulator = psutil.Process(int(Path("pid").read_text()))
        finally:
            worker.kill()
    wait_until(lambda: has_ended(simulator))


def test_bad_input_gives_that_interpreters_own_error_and_leaves_no_folder():
    venv.create("empty")
    Path("needy.py").write_text("import simulator_that_is_absent")
    for env, python, message in [
        ("CartPole-v1", "nowhere/python", "cannot be run on .*No such file"),
        ("CartPole-v1", "empty/bin/python", "No module named 'numpy'"),
        ("CartPole-v1", "true", "Is it a Python interpreter"),
        ("needy.py:make", PYTHON, "No module named 'simulator_that_is_absent'"),
        ("CartPoel-v1", PYTHON, "Did you mean"),
        (bare_toys.Walk, PYTHON, "loaded there by name"),
    ]:
        with pytest.raises(rollcast.InputError, match=message):
            run(env, python=python, out="a")
    assert not Path("a").exists()


def test_the_stored_path_counts_as_code_and_can_be_replaced(as_another_user):
    Path("python").write_text(f'#!/bin/sh\nexec {PYTHON} "$@"')
    Path("python").chmod(0o755)
    stored = rollcast.open(run("CartPole-v1", python="./python", episodes=2, out="a").folder)
    with as_another_user(), pytest.raises(rollcast.InputError, match="--trust-code"):
        rollcast.open("a").episode(1)
    Path("python").unlink()
    with pytest.raises(rollcast.InputError, match="cannot be run"):
        stored.episode(1)
    assert rollcast.open("a", python=PYTHON).episode(1).return_ == stored.row(1)["return"]


@pytest.mark.slow
def test_on_ray_and_in_the_doctor():
    options = {"episodes": 50, "best": 1}
    summary = run(f"{TOYS}:Counter", by_step, python=PYTHON, workers=2, **options)
    assert ledger(summary) == ledger(run(f"{TOYS}:Counter", by_step, **options)) and len(summary.videos) == 1
    assert "PROBLEM" not in cli("doctor", f"{BARE}:Walk", "--python", PYTHON).stdout


def test_a_run_resumes_with_an_interpreter_that_has_moved():
    Path("moved").symlink_to(Path(PYTHON).parents[1])
    run(f"{BARE}:Walk", homeward, python=PYTHON, episodes=3, out="a")
    run(f"{BARE}:Walk", homeward, python="moved/bin/python", episodes=6, out="a", resume=True)
    assert [row["return"] for row in rows("a")] == pytest.approx([plain_walk(row["seed"]) for row in rows("a")])
    assert len(rows("a")) == 6


def test_an_interpreter_that_is_gone_is_bad_input_in_a_replay_and_an_export():
    run(f"{BARE}:Walk", homeward, python=PYTHON, episodes=1, out="a")
    stored = rollcast.open("a", python="gone/python")
    for use in (lambda: stored.replay(0), lambda: stored.episode(0), lambda: stored.export("npz", workers=0)):
        with pytest.raises(rollcast.InputError, match="gone/python cannot be run"):
            use()
    with pytest.raises(rollcast.InputError, match="Give the image another name"):
        rollcast.open("a").export("npz", picture="observation=render", workers=0)
