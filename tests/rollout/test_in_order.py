import collections
import itertools
import os
from pathlib import Path

import gymnasium as gym
import habits
import numpy as np
import pytest
from helpers import collect, rows, run, video_frames
from toys import Counter, by_step

import rollcast


class Starts(Counter):
    """Walks through 50 starts, whatever its seed."""

    def __init__(self, render_mode=None, period=50):
        super().__init__(render_mode, length=4)
        self.starts = itertools.cycle(range(period))

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=next(self.starts))

    def reward(self, action):
        return self.key / 4


class HiddenStarts(Starts):
    def observe(self):
        return np.array([0, 0, self.t], np.float32)


class StartsInAClass(Starts):
    resets = 0

    def reset(self, *, seed=None, options=None):
        StartsInAClass.resets += 1
        return Counter.reset(self, seed=(StartsInAClass.resets - 1) % 50)


def returns(where):
    return [row["return"] for row in rows(where)]


@pytest.mark.parametrize(("env", "period"), [(Starts, 50), (HiddenStarts, 50), (HiddenStarts, 2), (StartsInAClass, 50)])
def test_a_list_of_starts_is_played_whole_with_no_flag(env, period):
    StartsInAClass.resets = 0
    summary = run(env, episodes=100, best=1, env_args={"period": period})
    assert returns(summary) == [*range(period)] * (100 // period) and summary.warnings == []
    (video,) = summary.videos
    assert abs(video_frames(summary, video)[0, 0, 0, 1] - 10.0 * ((period - 1) % 23)) < 5


def test_each_case_and_policy_has_a_copy_of_its_own():
    summary = run(Starts, ["random", by_step], cases=[{"name": "a"}, {"name": "b"}], episodes=10)
    assert [group["return"]["mean"] for group in summary.groups] == [4.5] * 4


def test_a_resume_replays_the_stored_actions_first_and_stored_runs_verify_and_export():
    for episodes in (7, 20):
        summary = run(Starts, episodes=episodes, out="a", resume=True, keep_actions="ranked")
    assert returns(summary) == list(range(20))
    stored = rollcast.open("a", Starts)
    assert (
        rollcast.verify("a", env=Starts, workers=0)["differing"] == [] and stored.episode(13).observations[0, 1] == 13
    )


def test_a_resume_is_refused_if_the_copy_cannot_be_brought_back():
    class Changing(Starts):
        def reward(self, action):
            return self.key + int(Path("changed").exists())

    run(Changing, episodes=7, out="a")
    Path("changed").touch()
    with pytest.raises(rollcast.InputError, match=r"cannot be brought back .* in the earlier episode 0"):
        run(Changing, episodes=20, out="a", resume=True)
    assert len(rows("a")) == 7


@pytest.mark.slow
def test_after_a_lost_worker_the_series_goes_on_where_it_was():
    class Dying(Starts):
        marker = Path("died").absolute()

        def reward(self, action):
            if self.key == 45 and not self.marker.exists():
                self.marker.touch()
                os._exit(1)
            return self.key / 4

    summary = run(Dying, episodes=100, workers=2)
    assert Dying.marker.exists() and returns(summary) == [*range(50)] * 2


def test_running_statistics_are_those_of_a_plain_loop_and_frozen_ones_stay_parallel():
    def frozen():
        env = gym.wrappers.NormalizeObservation(habits.Slide())
        env.update_running_mean = False
        return env

    args = {"habits": ["normalises"]}
    summary = run(habits.make_slide, habits.plain(), episodes=30, env_args=args, best=1)
    expected = habits.plain_loop(args, habits.plain(), [row["seed"] for row in rows(summary)])
    assert returns(summary) == [total for total, _, _ in expected] and summary.videos
    assert len({row["slot"] for row in rows(run(frozen, episodes=30))}) > 1


@pytest.mark.parametrize("env", ["BipedalWalker-v3", lambda: habits.Slide(["leaks"])])
def test_a_physics_leak_gets_a_new_environment_for_each_episode(env):
    summary = run(env, episodes=4, max_steps=20)
    assert {row["slot"] for row in rows(summary)} == {0, 1, 2, 3} and summary.audit["episodes"]


def test_training_streams_stay_parallel():
    with rollcast.Rollout(Starts, "random", workers=0, best=0) as rollout:
        (fragment,) = rollout.fragments(8, 4, count=1)
    assert fragment.rewards.shape == (8, 4)


def test_what_cannot_be_played_in_order_is_refused():
    for env, options in (("gymnasium.vector:CartPole-v1", {}), (Counter, {"vary": {"length": [2, 3]}})):
        with pytest.raises(rollcast.InputError, match="--in-order"):
            run(env, episodes=4, in_order=True, **options)


def test_a_count_of_visits_is_a_counter_and_no_leak():
    class Curious(Counter):
        def __init__(self):
            super().__init__(length=3)
            self.visits = collections.Counter()

        def reward(self, action):
            self.visits[self.key % 5] += 1
            return 1 / self.visits[self.key % 5]

    summary, env = run(Curious, episodes=20), Curious()
    for row in rows(summary):
        env.reset(seed=row["seed"])
        assert row["return"] == sum(env.step(0)[1] for _ in range(3))


def test_a_policy_whose_count_of_calls_matters_only_late_is_played_in_order():
    calls = 0

    def policy(observation):
        nonlocal calls
        calls += 1
        return int(calls > 1000)

    episodes, _ = collect(Counter, policy, count=30, env_args={"length": 50})
    assert np.concatenate([episode.actions for episode in episodes]).tolist() == [0] * 1000 + [1] * 500


def test_a_factory_that_gives_one_object_with_a_history_is_refused():
    env = Starts()
    with pytest.raises(rollcast.InputError, match="the same object at each call"):
        run(lambda: env, episodes=20)
