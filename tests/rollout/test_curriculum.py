import collections
import itertools
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from helpers import frames, rows, run
from toys import Counter, Unseeded, colour_for

import rollcast


class Level(Counter):
    """Each reward is its level, plus the reset's bonus."""

    def __init__(self, level, render_mode=None, length=None):
        super().__init__(render_mode, length)
        self.level = level

    def reset(self, *, seed=None, options=None):
        self.bonus = (options or {}).get("bonus", 0)
        return super().reset(seed=seed)

    def reward(self, action):
        return float(self.level + self.bonus)


def case(name, level, **more):
    return {"name": name, "env_args": {"level": level}, **more}


CASES = [case("easy", 1), case("hard", 2), case("bonus", 2, options={"bonus": 10})]
REWARDS = {"easy": 1, "hard": 2, "bonus": 12, "new": 5}


def rollout_of(env=Level, policy="random", **options):
    return rollcast.Rollout(env, policy, **{"cases": CASES, "workers": 0, "best": 0} | options)


def test_a_stream_over_cases_is_endless_and_mixed_and_each_episode_is_as_any_other():
    with rollout_of(best=1) as rollout:
        episodes = list(itertools.islice(rollout.episodes(), 600))
        assert len(list(rollout.episodes(10))) == 10
    assert {episode.group for episode in episodes[:48]} == {"easy", "hard", "bonus"}
    assert all(set(episode.rewards) == {REWARDS[episode.group]} for episode in episodes)
    recorded, summary = rows(rollout.folder), rollout.summary
    assert all(row["return"] == REWARDS[row["group"]] * row["length"] for row in recorded)
    assert not rollcast.verify(rollout.folder, env=Level, workers=0, episodes=60).differing
    assert summary.audit["episodes"]
    for results in summary.groups:
        own = [row for row in recorded if row["group"] == results["name"]]
        (video,) = (each for each in summary.videos if each["shelf"] == results["shelf"])
        assert video["return"] == max(row["return"] for row in own)
        assert len(frames(rollout.folder / video["path"])) == video["length"] + 1
        assert results["return"]["mean"] == pytest.approx(np.mean([row["return"] for row in own]), rel=0.1)


def test_the_shares_follow_the_weights_and_a_case_may_come_again_with_other_values():
    with rollout_of() as rollout:
        rollout.set_cases(["easy", "hard", "bonus"], {"hard": 3, "easy": 1, "bonus": 0})
        counts = collections.Counter(episode.group for episode in rollout.episodes(2000))
        assert counts.keys() == {"easy", "hard"}
        assert counts["hard"] == pytest.approx(1500, abs=60)
        for level in (7, 1, 7):
            rollout.set_cases([case("easy", level)])
            assert {(each.group, *set(each.rewards)) for each in rollout.episodes(20)} == {("easy", level)}
    assert {row["group"]: row["values"]["level"] for row in rows(rollout.folder)} == {
        "easy": 1,
        "hard": 2,
        "easy (2)": 7,
    }


def curriculum(workers, env=Level, **options):
    seen = []
    with rollout_of(env, workers=workers, max_lag=0, envs_per_worker=2, **options) as rollout:
        for fragment in rollout.fragments(16, 4, 8):
            assert (fragment.rewards == np.vectorize(REWARDS.get)(fragment.cases)).all()
            assert fragment.number <= 3 or set(fragment.cases[fragment.first]) <= {"new", "easy"}
            seen.append((fragment.cases.tolist(), fragment.observations.tolist(), fragment.actions.tolist()))
            if fragment.number == 3:
                rollout.set_cases([case("new", 5), case("easy", 1)], [4, 1])
    return seen


@pytest.mark.slow
def test_fragments_name_each_steps_case_and_repeat_at_any_number_of_workers():
    seen = curriculum(0)
    assert {name for names, _, _ in seen for step in names for name in step} == REWARDS.keys()
    assert curriculum(2) == seen


def test_a_plain_rollout_takes_cases_and_its_policy_sees_each_slots_own():
    def policy(observation, case):
        return case.get("action", 0)

    with rollout_of(Counter, policy, cases=None) as rollout:
        list(rollout.episodes(5))
        rollout.set_cases([{"name": str(action), "action": action} for action in (1, 2)])
        assert {(each.group, *set(each.actions.tolist())) for each in rollout.episodes(40)} == {("1", 1), ("2", 2)}
        assert {each.group for each in rollout.generation([rollcast.Individual()], 3)} == {"generation-0000/0"}


def test_a_case_with_its_own_episodes_repeats_those_for_level_replay():
    levels = [case("one", 1, seed=7, episodes=1), case("few", 1, episodes=3, options={"bonus": "{index}"})]
    with rollout_of(cases=levels) as rollout:
        played = {(each.group, each.seed, each.rewards[0]) for each in rollout.episodes(100)}
    plain = rows(run(Level, cases=levels))
    assert played == {(row["group"], row["seed"], row["return"] / row["length"]) for row in plain}
    assert {(row["group"], row["seed"]) for row in rows(rollout.folder)} == {each[:2] for each in played}
    assert not rollcast.verify(rollout.folder, env=Level, workers=0).differing


def test_each_case_keeps_its_best_video_where_episodes_do_not_replay():
    cases = [{"name": "short", "env_args": {"length": 2}}, {"name": "long", "env_args": {"length": 9}}]
    with rollout_of(Unseeded, cases=cases, best=1) as rollout:
        episodes = {each.number: each for each in rollout.episodes(60)}
    assert (len(rollout.summary.videos), rollout.summary.missing_videos) == (3, [])
    for video in rollout.summary.videos:
        high, low, _ = episodes[video["episode"]].observations[0].astype(int)
        assert frames(rollout.folder / video["path"])[0, 0, 0] == pytest.approx(colour_for(high << 16 | low, 0), abs=6)


def test_an_error_is_recorded_in_its_own_case():
    class Fragile(Level):
        def step(self, action):
            if self.level == 2 and self.key % 5 == 0:
                raise ValueError("broken")
            return super().step(action)

    with rollout_of(Fragile, cases=CASES[:2]) as rollout:
        list(rollout.episodes(100))
    assert {row["group"] for row in rows(rollout.folder) if row["error"]} == {"hard"}


def test_a_resume_knows_the_cases_that_came_later():
    for _ in range(2):
        with rollout_of(out="a", resume=True) as rollout:
            rollout.set_cases([case("easy", 9)])
            list(rollout.episodes(10))
    assert [row["group"] for row in rows("a")] == ["easy (2)"] * 20
    with pytest.raises(rollcast.InputError, match="only a Rollout"):
        run(Level, cases=CASES, out="a", resume=True)


def test_a_stream_over_a_few_levels_resumes_with_the_same_count_only():
    def levels(count):
        return {"cases": [case("few", 0, episodes=count, options={"bonus": "{index}"})], "out": "a", "resume": True}

    for _ in range(2):
        with rollout_of(**levels(3)) as rollout:
            list(rollout.episodes(50))
    assert [row["return"] / row["length"] for row in rows("a")] == [index % 3 for index in range(100)]
    with pytest.raises(rollcast.InputError, match="had episodes=3"):
        rollout_of(**levels(5), allow_changes=True)


def test_bad_cases_are_refused_and_the_stream_goes_on():
    with rollout_of() as rollout:
        for arguments, message in (
            ([["easy", "hrad"]], "Did you mean"),
            ([["easy"], [1, 2]], "a weight for each"),
            ([["easy"], [float("nan")]], "a weight for each"),
            ([[]], "no case"),
            ([[{"name": "a", "env_args": {"levle": 1}}]], "levle"),
            ([[{"name": "a", "level": 1}]], "env_args.level"),
            ([[{"name": "a", "env": "Pendulum-v1"}]], "other spaces"),
        ):
            with pytest.raises(rollcast.InputError, match=message):
                rollout.set_cases(*arguments)
        assert {each.group for each in rollout.episodes(60)} == {"easy", "hard", "bonus"}
    refused = pytest.raises(rollcast.InputError, match="whole batch")
    with rollcast.Rollout(lambda: gym.make_vec("CartPole-v1", 2), workers=0, best=0) as rollout, refused:
        rollout.set_cases([{"name": "a"}])


def test_an_individuals_arguments_are_among_its_episodes_values():
    with rollout_of(cases=None, env_args={"level": 0}) as rollout:
        list(rollout.generation([rollcast.Individual(env_args={"level": level}) for level in (3, 4)], 1))
    assert [row["values"] for row in rows(rollout.folder)] == [{"level": 3}, {"level": 4}]


def test_one_rollout_scores_its_own_and_held_out_cases_apart():
    with rollout_of(env_args={"length": 2}) as rollout:
        own = rollout.evaluate(4, label=100, wait=False)
        held_out = rollout.evaluate(3, label=100, cases=[case("new", 5)], wait=False)
        assert {name: each["mean"] for name, each in own.result().cases.items()} == {"easy": 2, "hard": 4, "bonus": 24}
    assert (own.result().episodes, own.result().mean, held_out.result().returns) == (12, 10, [10] * 3)
    assert [len(stage["videos"]) for stage in rollout.summary.evaluations] == [3, 1]
    assert "After 100 steps, new" in Path(rollout.folder, "index.html").read_text()


def test_a_name_stands_for_its_latest_case_in_streams_and_in_evaluations():
    with rollout_of() as rollout:
        rollout.set_cases([case("easy", 7)])
        rollout.set_cases(np.array(["easy", "hard"]))
        assert {each.rewards[0] for each in rollout.episodes(40)} == {7, 2}
        described = rollout.evaluate(2, cases=[case("easy", 7)])
        assert rollout.evaluate(2, cases={"easy": 0}.keys()).returns == described.returns
