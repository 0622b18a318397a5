import collections
from pathlib import Path

import numpy as np
import planted_faults
import pytest
from helpers import TOYS, cli, ledger, run
from toys import Counter, Levels, Network, by_step

import rollcast
from rollcast.actors import audit


@pytest.mark.parametrize("every", [3, 25])  # with 25, no copy of the run gets to the second level
@pytest.mark.slow
def test_a_curriculum_stops_the_run_with_no_headline_and_in_order_gives_the_plain_loops_mean(every):
    options = {"episodes": 40, "envs_per_worker": 4, "env_args": {"every": every}}
    with pytest.raises(rollcast.InputError, match=r"(?s)episode \d+ .*at step 319 the reward is .*--in-order"):
        run(Levels, out="a", **options)
    summary = rollcast.open("a").summary
    assert summary["return"]["mean"] is None and summary.episodes and summary.audit["difference"] == summary.refusal
    assert "This run has no results" in Path("a/index.html").read_text()
    assert run(Levels, in_order=True, **options)["return"]["mean"] == every / 40


def test_only_no_audit_goes_on_after_a_difference_and_the_summary_says_so():
    options = {"episodes": 40, "envs_per_worker": 4, "out": "a", "resume": True}
    for _ in range(2):
        with pytest.raises(rollcast.InputError, match="--resume --no-audit"):
            run(Levels, **options)
    with pytest.raises(rollcast.InputError, match="has no results to compare"):
        rollcast.compare("a", "a")
    summary = run(Levels, no_audit=True, **options)
    assert (summary.episodes, summary.refusal) == (40, None) and "audit had found a difference" in summary.warnings[0]


@pytest.mark.slow
def test_the_command_exits_with_2_on_ray():
    done = cli("run", f"{TOYS}:Levels", "--episodes=40", "--envs-per-worker=2", "--workers=2", status=2)
    assert "no estimate" in done.stdout and "--in-order" in done.stderr and "Traceback" not in done.stderr


def test_a_sound_run_says_what_was_checked_and_is_not_changed():
    audited, plain = (run(Counter, by_step, episodes=64, no_audit=each) for each in (False, True))
    assert ledger(audited) == ledger(plain) and audited.audit["policy"] and max(audited.audit["episodes"]) >= 48
    assert plain.audit["episodes"] == [] and "--no-audit" in plain.audit["checked"]


def test_noise_is_no_fault():
    class NoisyLate(Levels):
        def reward(self, action):
            return np.random.default_rng().random() * (self.t > 310)

    def noisy_late(observation):
        return int(np.random.default_rng().integers(3)) if observation[2] > 100 else 0

    for env, policy in ((NoisyLate, by_step), (lambda: Counter(length=200), noisy_late)):
        summary = run(env, policy, episodes=8)
        assert summary["return"]["mean"] and "does not repeat" in summary.warnings[0]


def test_a_networks_last_bits_and_a_rare_tie_are_no_fault():
    class Tied:
        def act(self, observations, context):
            return np.where((observations[:, 2] == 150) & (len(observations) > 1), 1, 0)

    assert run("Pendulum-v1", Network, episodes=32).audit["policy"]
    assert run(Counter, Tied, episodes=8, env_args={"length": 200}).audit["policy"]


def test_state_that_a_policy_shares_only_late_in_an_episode_is_found():
    class Late:
        def __init__(self):
            self.worn = 0

        def act(self, observations, context):
            self.worn += int((observations[:, 2] == 100).sum())
            return np.full(len(observations), int(self.worn > 3))

    with pytest.raises(rollcast.InputError, match=r"new copy of the policy, and at step 0 the action is 0, and was 1"):
        run(Counter, Late, episodes=16, envs_per_worker=2, env_args={"length": 120})


def test_training_is_not_audited():
    with rollcast.Rollout(Levels, "random", workers=0, best=0) as rollout:
        list(rollout.fragments(320, 2, count=6))
    assert rollout.summary.audit["checked"] == "No episode was audited: they are for training."


@pytest.mark.parametrize("fault", planted_faults.FAULTS)
def test_faults_that_are_planted_in_rollcast_are_caught(fault):
    # The audit builds its environment as the run does, so a fault there is in both.
    assert planted_faults.is_caught(fault) == (fault != "all copies get one dict of arguments")


class LevelsInAnArray(Levels):
    def __init__(self):
        super().__init__(every=25)
        self.counts = np.zeros(1)

    def reward(self, action):
        self.counts += self.t == self.length
        return float(self.t == self.length and self.counts[0] <= self.every)


class LevelsInASet(Levels):
    def __init__(self):
        super().__init__(every=25)
        self.solved = set()

    def reward(self, action):
        self.solved |= {self.key} if self.t == self.length else set()
        return float(self.t == self.length and len(self.solved) <= self.every)


class LevelsInLists(Levels):
    def __init__(self, counts_in):
        super().__init__(every=25)
        self.returns, self.wins, self.counts_in = [], {"name": "easy", "easy": 0}, counts_in

    def reward(self, action):
        if self.t == self.length:
            self.returns.append(0.5)
            self.wins["easy"] += 1
        count = len(self.returns) if self.counts_in == "list" else self.wins["easy"]
        return float(self.t == self.length and count <= self.every)


CURRICULA = LevelsInAnArray, LevelsInASet, lambda: Levels(every=25)


@pytest.mark.parametrize("seconds", [60, 0])  # with no time to play on, as in a slow simulator, counts are moved on
@pytest.mark.parametrize("env", [*CURRICULA, lambda: LevelsInLists("list"), lambda: LevelsInLists("dict")])
def test_a_curriculum_is_found_however_it_counts(env, seconds, monkeypatch):
    monkeypatch.setattr(audit, "REPEATING_SECONDS", seconds)
    with pytest.raises(rollcast.InputError, match="--in-order"):
        run(env, episodes=40, envs_per_worker=4)


def test_a_counter_that_changes_nothing_is_no_fault():
    summary = run(Levels, episodes=40, env_args={"every": 1000})
    assert summary["return"]["mean"] == 1 and summary.audit["episodes"]


def test_rare_noise_in_the_audited_episode_is_no_fault():
    plays = collections.deque([0])  # of the late step, in any copy

    class Rarely(Counter):
        def reward(self, action):
            plays[0] += self.t == 310
            return float(self.t == 310 and plays[0] % 8 == 1)

    assert "does not repeat" in run(Rarely, episodes=1, env_args={"length": 320}).warnings[0]
