import sys
from pathlib import Path

import cause_toys
import pytest
from helpers import ROOT, cli, cli_json, frames, rows, run
from servers import served
from toys import Network, Timed, Unseeded

import rollcast

TOYS = ROOT / "tests/support/cause_toys.py"
CORRIDOR, PUSH = f"{TOYS}:Corridor", f"{TOYS}:push"


def failure_of(policy, **options):
    """A run's folder, and its first failed episode."""
    summary = run(CORRIDOR, policy if policy == "random" else f"{TOYS}:{policy}", episodes=12, **options)
    return summary.folder, next(row["episode"] for row in rows(summary) if not row["success"])


def branch(*arguments, **options):
    return rollcast.branch(*arguments, **{"workers": 0, "points": 3} | options)


def rates(result):
    return {point["step"]: point["success_rate"] for point in result["points"]}


@pytest.mark.slow
def test_the_command_finds_the_point_of_no_return_at_any_worker_count():
    folder, episode = failure_of("random")
    results = [cli_json("branch", folder, episode, f"--workers={workers}") for workers in (0, 2)]
    assert results[0]["points"] == results[1]["points"] and results[0]["last_saved_step"] == 23
    assert 0.2 < rates(results[0])[23] < 0.8 and rates(results[0])[24] == 0 and len(results[0]["points"]) <= 14
    assert all(point["return"] == point["success_rate"] for point in results[0]["points"])


def test_an_expert_carries_on_and_the_video_shows_the_failure_beside_its_recovery():
    folder, episode = failure_of("wait")
    shown = cli("branch", folder, episode, "--policy", PUSH, "--tries=2", "--workers=0").stdout
    assert "The latest step from which the policy recovered is 23, in 2 of 2 tries" in shown and "--reseed-env" in shown
    video = frames(shown.split()[-1])
    left, right = (video[:, 10, column].argmax(axis=1).tolist() for column in (60, 190))
    assert left == [0] * 41 and right == [0] * 24 + [1] * 17


@pytest.mark.parametrize("policy", ["global_coin", "OwnCoin", "KeptGenerator"])
def test_every_kind_of_randomness_is_new_at_the_branch(policy):
    result = branch(*failure_of(policy), tries=12)
    assert result.last_saved_step == 23 and 0 < rates(result)[23] < 1 and not result.identical


def test_randomness_before_the_branch_is_the_episodes_own():
    result = branch(*failure_of("Committed"), tries=12)
    assert result.last_saved_step == 0 and 0 < rates(result)[0] < 1


@pytest.mark.parametrize("policy", ["Remembering", "push_in_chunks"])
def test_a_recurrent_policy_sees_the_prefix_and_chunks_start_at_the_branch(policy):
    result = branch(*failure_of("wait"), f"{TOYS}:{policy}", tries=1)
    assert result.last_saved_step == 23 and all(rate == (step <= 23) for step, rate in rates(result).items())


@pytest.mark.slow
def test_a_served_policy_carries_on():
    with served(f"{TOYS}:OwnCoin") as address:
        result = branch(*failure_of("wait"), address, tries=8)
    assert result.last_saved_step == 23 and 0 < rates(result)[23] < 1


def test_identical_tries_repeat_a_networks_episode_bit_for_bit_and_have_no_interval():
    summary = run("Pendulum-v1", Network, episodes=7, max_steps=30)
    result = branch(summary.folder, 6, tries=2)
    assert {(point["return"], point["return_interval"]) for point in result.points} == {
        (rows(summary)[6]["return"], None)
    }
    assert result.identical and "--reseed-env" in result.notes[0] and "--success" in result.notes[1]


@pytest.mark.parametrize("python", [None, sys.executable])
@pytest.mark.parametrize("global_luck", [False, True])
@pytest.mark.slow
def test_the_environment_is_reseeded_at_the_branch_if_asked(global_luck, python):
    folder, episode = failure_of("push", env_args={"slip": 0.5, "global_luck": global_luck}, python=python)
    assert branch(folder, episode, tries=2).last_saved_step is None
    result = branch(folder, episode, tries=10, reseed_env=True)
    assert result.last_saved_step == 23 and 0 < rates(result)[23] < 1 and result.notes == []
    assert frames(Path(folder, result.video))[-1, 10, 190].argmax() == 1


def test_success_can_be_given_and_errors_count_as_failures():
    def raising(observation):
        return 1 // int(observation[0] != 30 or not observation[1])

    result = branch(*failure_of("wait"), raising, tries=2, success=-1)
    assert all(point["errors"] == 2 - 2 * point["success_rate"] == 2 * (point["step"] <= 23) for point in result.points)
    assert "ZeroDivisionError" in result.notes[-1] and result.last_saved_step == 39


def test_what_cannot_be_branched_is_refused():
    def refuses(words, folder, episode=0, *arguments, **options):
        with pytest.raises(rollcast.InputError, match=words):
            branch(folder, episode, *arguments, **options)
        assert not Path(folder, "branches").exists()

    folder = run(CORRIDOR, PUSH, episodes=1).folder
    refuses("has no episode 99", folder, 99)
    refuses("--points must be", folder, points=1)
    refuses("does not replay: at step 32, the observation", folder, env=lambda: cause_toys.Corridor(slip=1))
    refuses("needs \\(\\)", folder, 0, lambda observation: [0.5, 0.5, 0.1])
    refuses("do not give the same episode", run(Unseeded, episodes=2).folder)
    refuses("dropped its actions", failure_of("wait", keep_actions="ranked")[0])
    refuses("Give it again: --success", failure_of("wait", success=lambda episode: False)[0])
    refuses("Give it again: --policy", run(CORRIDOR, lambda observation: 0, episodes=1).folder)
    with_errors = run(Timed, env_args={"fails_at": 15}, episodes=20)
    refuses("is an error", with_errors.folder, with_errors.first_errors[0]["episode"])


def test_a_changed_rule_for_success_is_refused_and_a_missing_key_is_named():
    folder = run(cause_toys.Chaotic, env_args={"goal": 0}, episodes=1).folder
    with pytest.raises(rollcast.InputError, match="it no longer succeeds"):
        branch(folder, 0, env=lambda **_: cause_toys.Chaotic(goal=2))
    notes = branch(folder, 0, env=cause_toys.Chaotic, success="solved", tries=1).notes
    assert "No try gave --success solved a value, so there are only returns." in notes


def test_policies_with_one_file_name_keep_their_own_results():
    folder, episode = failure_of("random")
    for name in "ab":
        Path(name).mkdir()
        Path(name, "policy.py").write_text(Path(TOYS).read_text())
    videos = [branch(folder, episode, policy=f"{name}/policy.py:push", tries=2)["video"] for name in "aba"]
    assert videos[0] == videos[2] != videos[1]


class Listing(Timed):
    def observe(self):
        return super().observe().tolist()


def test_another_policy_gets_the_form_of_observations_that_it_needs():
    folder = run(Listing, episodes=1, max_steps=5).folder
    for policy in (lambda seen: int(seen.sum()) % 3, lambda seen: seen.index(max(seen))):
        notes = branch(folder, 0, policy=policy, env=Listing, tries=2)["notes"]
        assert not any("errors" in note for note in notes)
