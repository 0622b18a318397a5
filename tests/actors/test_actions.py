import functools
import threading

import numpy as np
import pytest
from gymnasium import spaces
from helpers import collect, rows, run
from toys import Counter, Recurrent, by_step, length_for

import rollcast


def assert_is_counter_episode(episode):
    length = length_for(episode.seed)
    assert episode.observations.tolist() == [[episode.seed >> 16, episode.seed & 0xFFFF, t] for t in range(length + 1)]
    assert episode.actions.tolist() == [t % 3 for t in range(length)]
    assert episode.rewards.tolist() == [episode.seed % 1009 / 1009 + t % 3 / 8 for t in range(length)]
    assert (episode.terminated, episode.truncated) == (True, False)


def test_no_step_is_lost_doubled_or_invented():
    episodes, _ = collect(Counter, by_step, count=3000, envs_per_worker=5)
    assert [episode.number for episode in episodes] == list(range(3000))
    for episode in episodes:
        assert_is_counter_episode(episode)


def test_a_step_limit_truncates_and_keeps_the_final_observation():
    episodes, _ = collect(Counter, count=3, max_steps=700, env_args={"length": -1})
    assert [(e.terminated, e.truncated, e.observations[:, 2].tolist()) for e in episodes] == [
        (False, True, list(range(701)))
    ] * 3


def test_reused_and_edited_arrays_keep_the_values_they_had():
    class ReusesArrays(Counter):
        action_space = spaces.Box(0, 99, (1,))
        buffer = np.zeros(3, np.float32)

        def observe(self):
            self.buffer[:] = super().observe()
            return self.buffer

        def reward(self, action):
            value, action[0] = float(action[0]), -1
            return value

    class Batched:
        def __init__(self, *spaces):
            self.actions = np.zeros((16, 1), np.float32)

        def act(self, observations, context):
            self.actions[:] = observations[:, 2:]
            observations[:] = 0
            return self.actions

    def function(observation, out=np.zeros(1, np.float32)):  # noqa: B008
        out[:] = observation[2]
        return out

    for policy in (Batched, function):
        episodes, _ = collect(ReusesArrays, policy, count=40)
        assert len(episodes) == 40
        for episode in episodes:
            steps = list(range(episode.length))
            assert episode.actions[:, 0].tolist() == episode.rewards.tolist() == steps
            assert episode.observations[:, 2].tolist() == [*steps, len(steps)]


@pytest.mark.parametrize("reward", [1, True, np.float32(0.1), np.array(0.1), np.array([0.1], np.float32)], ids=repr)
def test_rewards_of_any_numeric_type_are_summed_in_float64(reward):
    class Loose(Counter):
        def observe(self):
            return super().observe().astype(np.float64)

        def reward(self, action):
            return reward

    summary = run(Loose, episodes=2, env_args={"length": 1000})
    assert summary["return"]["mean"] == functools.reduce(float.__add__, [float(np.asarray(reward).item())] * 1000)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("culprit", ["reward", "action"])
def test_nan_is_an_error_that_names_its_place_and_is_never_ranked(bad, culprit):
    class Poisoned(Counter):
        action_space = spaces.Box(-1, 1, (1,))

        def reward(self, action):
            return bad if culprit == "reward" and self.key % 4 == 0 and self.t == 3 else 1.0

    def policy(observation):
        return [bad if culprit == "action" and observation[1] % 4 == 0 and observation[2] == 2 else 0]

    summary = run(Poisoned, policy, episodes=24, env_args={"length": 5}, best=24, worst=24)
    failed = [row for row in rows(summary) if row["seed"] % 4 == 0]
    assert 0 < summary.errors == len(failed) == 24 - summary.episodes
    for row in failed:
        assert row["return"] is None
        assert f"Episode {row['episode']} (seed {row['seed']}) failed at step 2" in row["error"]
    assert {video["episode"] for video in summary.videos} == set(range(24)) - {row["episode"] for row in failed}


def test_only_the_info_that_was_asked_for_is_recorded():
    class Chatty(Counter):
        def info(self):
            sometimes = {"sometimes": np.float32(0.5)} if self.key % 2 else {}
            return {
                "text": '=1,"a"\n',
                "rand": {"mass": 2, "xy": np.ones(2), "lock": threading.Lock()},
                "other": 1,
                **sometimes,
            }

    for row in rows(run(Chatty, episodes=12, workers=1, record=["text", "/rand", "sometimes", "start:obs:2", "obs:2"])):
        expected = {"text": '=1,"a"\n', "rand/mass": 2, "rand/xy/0": 1, "rand/xy/1": 1}
        expected |= {"start:obs:2": 0, "obs:2": row["length"]} | ({"sometimes": 0.5} if row["seed"] % 2 else {})
        assert row["info"] == expected


def test_recurrent_state_and_extras_stay_with_their_episode():
    episodes, _ = collect(Counter, Recurrent, count=100, envs_per_worker=3)
    wider, _ = collect(Counter, Recurrent, count=100, workers=2)
    for episode, other in zip(episodes, wider, strict=True):
        assert_is_counter_episode(episode)
        assert episode.extras["count"].tolist() == list(range(episode.length))
        assert set(episode.extras["episode"]) == {episode.number}
        assert episode.extras["draw"].tolist() == other.extras["draw"].tolist()
    assert len({episode.extras["draw"][0] for episode in episodes}) == 100


def test_an_error_shows_the_users_traceback_and_keeps_the_rest(caplog):
    def moody(observation):
        if observation[1] % 5 == 0 and observation[2] == 1:
            raise KeyError("no such gear")
        return 0

    summary = run(Counter, moody, episodes=30, env_args={"length": 4})
    for row in rows(summary):
        assert (row["error"] is not None) == ((row["seed"] & 0xFFFF) % 5 == 0)
    error = summary.first_errors[0]["error"]
    assert "at step 1" in error and "in moody" in error and "no such gear" in error and "builtin.py" not in error
    assert "no such gear" in caplog.text


def test_a_step_whose_observation_does_not_fit_is_bad_input():
    class Sloppy(Counter):
        def observe(self):
            return 1.0 if self.t else super().observe()

    with pytest.raises(rollcast.InputError, match="observation does not fit"):
        run(Sloppy)


def test_extras_hold_until_the_next_decision_and_cannot_begin_late():
    class Sometimes:
        def __init__(self, observation_space, action_space, parity=0):
            self.parity = parity

        def act(self, observations, context):
            time = observations[:, 2]
            return rollcast.Decision([0], {"time": time}) if time[0] % 2 == self.parity else [0]

    options = {"workers": 0, "best": 0, "envs_per_worker": 1, "env_args": {"length": 6}}
    with rollcast.Rollout(Counter, Sometimes, **options) as rollout:
        (episode,), (fragment,) = list(rollout.episodes(1)), list(rollout.fragments(6, 1, count=1))
    assert episode.extras["time"].tolist() == fragment.extras["time"][:, 0].tolist() == [0, 0, 2, 2, 4, 4]
    late = options | {"policy_args": {"parity": 1}}
    assert rollcast.run(Counter, Sometimes, episodes=2, **late).errors == 0  # nothing stores them
    with rollcast.Rollout(Counter, Sometimes, **late) as rollout, pytest.raises(rollcast.InputError, match="extras"):
        list(rollout.episodes(20))


class Instructed(Counter):
    """Its reset gives a prompt, and its third step another. The reward says whether the policy knew."""

    def reset(self, *, seed=None, options=None):
        observation, _ = super().reset(seed=seed)
        self.wanted = self.key % 3
        return observation, {"language_instruction": f"press {self.wanted}"}

    def step(self, action):
        observation, _, *ends, _ = super().step(action)
        reward, self.wanted = action == self.wanted, (self.wanted + (self.t == 3)) % 3
        return observation, float(reward), *ends, {"prompt": f"press {self.wanted}"} if self.t == 3 else {}


def test_a_prompt_comes_from_info_unless_the_case_has_one():
    def obey(observation, case):
        return int(case["prompt"][-1])

    assert {row["return"] for row in rows(run(Instructed, obey, episodes=40, env_args={"length": 6}))} == {6}
    told = run(Instructed, obey, cases=[{"prompt": "press 0"}], episodes=9, env_args={"length": 3})
    assert all(row["return"] == 3 * (row["seed"] % 3 == 0) for row in rows(told))
