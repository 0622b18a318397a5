import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import imageio.v3 as iio
import metaworld.policies
import numpy as np
import pytest

import rollcast

ENV, EXPERT = "metaworld:Meta-World/MT1", "metaworld.policies:SawyerPushV3Policy"
EXPERTS = f"{Path(__file__).parents[2]}/examples/robots/metaworld_experts.py:Experts"
ARGS = {"env_name": "push-v3", "camera_name": "corner", "width": 160, "height": 160}
OPTIONS = {"episodes": 8, "max_steps": 70, "envs_per_worker": 2, "frame_every": 10, "progress": False}
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def start(env, seed):
    env.unwrapped.seed(seed)  # it ignores reset(seed=)
    return env.reset()[0]


def expert(observation):
    return metaworld.policies.SawyerPushV3Policy().get_action(observation).astype(np.float32)


def plain(**args):
    return gym.make("Meta-World/MT1", render_mode="rgb_array", max_episode_steps=70, disable_env_checker=True, **args)


def test_an_environment_that_was_seeded_when_built_plays_distinct_episodes(gl, assert_matches_plain_loop):
    summary = rollcast.run(ENV, EXPERT, env_args=ARGS | {"seed": 42}, best=1, workers=2, **OPTIONS)
    rows = assert_matches_plain_loop(summary, plain(seed=42, **ARGS), expert, "success", start)
    assert len({row["return"] for row in rows}) >= 7  # it has 50 goals, so two episodes may share one
    alone = rollcast.run(ENV, EXPERT, env_args=ARGS | {"seed": 42}, best=0, workers=0, **OPTIONS)
    assert [row["return"] for row in rollcast.open(alone.folder).rows()] == [row["return"] for row in rows]


def test_with_no_seed_of_its_own_it_draws_its_goals_from_the_runs_seed(gl, assert_matches_plain_loop):
    summary = rollcast.run(ENV, EXPERT, env_args=ARGS, seed=7, best=1, workers=2, **OPTIONS)
    np.random.seed(7)
    assert_matches_plain_loop(summary, plain(**ARGS), expert, "success", start, warnings=1)
    assert "The results hold for that draw alone" in summary.warnings[0]


def test_the_recipe(gl, recipe):
    run, export = recipe("Meta-World MT10")
    subprocess.run([*run, "--episodes=1", "--case=reach-v3", "--case=push-v3"], check=True)
    summary = rollcast.open("runs/mt10").summary
    assert (len(summary.groups), summary.errors, summary.success_rate) == (2, 0, 1)
    assert len(summary.protocol["deviations"]) == 2 and not summary.missing_videos
    subprocess.run([*export, "--workers=0"], check=True)
    videos = sorted(Path("runs/mt10/exports/lerobot/videos").rglob("*.mp4"))
    shapes = [(row["length"], 224, 224, 3) for row in rollcast.open("runs/mt10").rows()]
    assert [iio.improps(video, plugin="pyav").shape for video in videos] == shapes


def reference_episodes(benchmark, count):
    """By task and goal: whether the expert succeeds, after how many steps, and with what return."""
    for name, kind in benchmark.train_classes.items():
        env, policy = kind(), metaworld.policies.ENV_POLICY_MAP[name]()
        for goal, task in enumerate([each for each in benchmark.train_tasks if each.env_name == name][:count]):
            env.set_task(task)
            observation, rewards, info = env.reset()[0], [], {"success": 0}
            while len(rewards) < 500 and not info["success"]:
                observation, reward, *_, info = env.step(policy.get_action(observation).clip(-1, 1))
                rewards.append(reward)
            yield (name, goal), (bool(info["success"]), len(rewards), pytest.approx(sum(rewards)))


def played(summary):
    rows = rollcast.open(summary.folder).rows()
    return {(row["group"], row["index"]): (row["success"], row["length"], row["return"]) for row in rows}


def test_mt10_gives_the_reference_loops_500_episodes():
    summary = rollcast.run("suite:metaworld-mt10", EXPERTS, seed=3, best=0, failed=0, workers=2, progress=False)
    assert played(summary) == dict(reference_episodes(metaworld.MT10(seed=3), 50))
    assert (summary.episodes, summary.protocol["deviations"], summary.warnings) == (500, [], [])
    assert summary.success_interval


def test_a_suite_plays_in_another_interpreter():
    options = {"case": "push-v3", "episodes": 3, "best": 0, "failed": 0, "workers": 0, "progress": False}
    here, there = (
        rollcast.run("suite:metaworld-mt10", EXPERTS, python=each, **options) for each in (None, sys.executable)
    )
    assert played(there) == played(here) and len(played(here)) == 3


def test_in_another_interpreter_it_plays_the_same_episodes():
    options = OPTIONS | {"env_args": ARGS | {"seed": 42}, "best": 0, "workers": 0}
    here, there = (rollcast.run(ENV, EXPERT, python=python, **options) for python in (None, sys.executable))
    assert there["return"] == here["return"] and there.warnings == []


def test_the_expert_beats_a_policy_that_fails_and_collects_more_reward():
    options = OPTIONS | {"max_steps": 400, "envs_per_worker": 1, "best": 0, "workers": 0, "out": "both"}
    policies = ["metaworld.policies:SawyerReachV3Policy", lambda observation: np.zeros(4, np.float32)]
    rollcast.run(ENV, policies, env_args={"env_name": "reach-v3", "seed": 0, "terminate_on_success": True}, **options)
    found = rollcast.compare("both", videos=0)
    assert (found.success["a"], found.success["b"], found.verdict) == (1, 0, {"winner": "a", "by": "success"})
    assert found.difference["low"] > 0 and found.notes[0].startswith("Returns point the other way")


@pytest.mark.parametrize("task", ["door-open", "push"])
def test_experts_that_lose_their_success_again_get_their_true_rate_with_no_flag(task):
    name = {"door-open": "SawyerDoorOpenV3Policy", "push": "SawyerPushV3Policy"}[task]
    args = {"env_name": f"{task}-v3", "seed": 0}
    summary = rollcast.run(ENV, f"metaworld.policies:{name}", env_args=args, episodes=10, best=0, envs_per_worker=2)
    env, policy, solved = gym.make("Meta-World/MT1", **args), getattr(metaworld.policies, name)(), []
    for row in rollcast.open(summary.folder).rows():
        observation, successes = start(env, row["seed"]), []
        for _ in range(500):
            observation, *_, info = env.step(policy.get_action(observation).astype(np.float32))
            successes.append(info["success"])
        solved.append(any(successes))
    assert summary.success_rate == np.mean(solved) > summary.success_rates["end"]


def test_a_built_task_is_refused_since_its_copy_would_have_other_actions():
    env = gym.make("metaworld:Meta-World/MT1", env_name="push-v3", seed=0)
    with pytest.raises(rollcast.InputError, match="Give a function that builds the environment"):
        rollcast.run(env, episodes=1, workers=0)
