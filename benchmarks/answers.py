"""Time to an answer: videos, and options that must not slow a run. Each figure is a ratio of alternating runs."""

import argparse
import contextlib
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import gymnasium as gym
import numpy as np
from measure import HERE, REPEATS, alternating, run_script, seconds_of, spread, tree_of
from workload import Mlp

COMMIT = "e544a6b"
METAWORLD = HERE.parent / ".venv-metaworld/bin/python"
LIVE_SAMPLE = 12  # episodes


class Gusts(gym.ActionWrapper):
    """Noise that no seed decides, as on a simulator whose physics does not repeat."""

    def action(self, action):
        return action + np.frombuffer(os.urandom(len(action)), np.int8) / np.float32(2000)


def gusty_cheetah(render_mode=None):
    return Gusts(gym.make("HalfCheetah-v5", render_mode=render_mode))


class Corridor(gym.Env):
    """A cheap environment with a success signal and a cost."""

    observation_space, action_space = gym.spaces.Box(-9, 9, (4,)), gym.spaces.Discrete(2)

    def __init__(self, says_success=True):
        self.pole, self.key = gym.make("CartPole-v1").unwrapped, "success" if says_success else "upright"

    def reset(self, *, seed=None, options=None):
        return self.pole.reset(seed=seed)

    def step(self, action):
        observation, *rest, _ = self.pole.step(action)
        return observation, *rest, {self.key: bool(observation[0] > 0.1), "cost": 0.5}


def run(env, policy="random", **options):
    import rollcast

    return rollcast.run(env, policy, **{"best": 0, "progress": False} | options)


def report(what, slower, faster, unit="s"):
    print(f"{what}: {spread(slower / faster)}; {spread(slower, 1)} {unit} against {spread(faster, 1)}", flush=True)


def default_command(repeats, arguments=("HalfCheetah-v5",), python=sys.executable):
    def seconds(tree):
        with tempfile.TemporaryDirectory() as home:
            Path(home, "rollcast").symlink_to(tree / "rollcast")
            return seconds_of("-m", "rollcast", "run", *arguments, home=home, python=python, PYTHONPATH=home)

    with tree_of(COMMIT) as old:
        figures = alternating(lambda: seconds(old), lambda: seconds(HERE.parent), repeats)
    report(f"The default command on {arguments[0]}, times sooner than {COMMIT}", *figures)


def metaworld(repeats):
    default_command(repeats, ("metaworld:Meta-World/MT1", "--env-arg=env_name=push-v3", "--env-arg=seed=0"), METAWORLD)


def seconds_after_playing(summary):
    import rollcast

    played = max(row["time"] for row in rollcast.open(summary.folder).rows())
    return max(Path(summary.folder, video["path"]).stat().st_mtime for video in summary.videos) - played


def two_workers(repeats):
    def seconds(workers):
        return seconds_after_playing(run("HalfCheetah-v5", episodes=32, best=1, workers=workers, no_audit=True))

    report("One video on two workers, times sooner", *alternating(lambda: seconds(1), lambda: seconds(2), repeats))


def states(repeats):
    figures = []
    for _ in range(repeats):
        plain, saved = (run(gusty_cheetah, episodes=1000, max_steps=200, best=best) for best in (0, 3))
        live = run(gusty_cheetah, episodes=LIVE_SAMPLE, max_steps=200, best=3, capture="live", envs_per_worker=1)
        whole = saved.seconds + seconds_after_playing(saved)
        figures.append((live.seconds * 1000 / LIVE_SAMPLE, whole, plain.seconds, saved.seconds))
    live, whole, plain, playing = np.transpose(figures)
    report("The best 3 of 1,000 from states, times sooner than live capture (extrapolated)", live, whole)
    report("Playing while states are saved, as a share of the speed with no videos", plain, playing)


def option(what, repeats, env, plain, changed):
    figures = alternating(lambda: run(env, Mlp, **plain).seconds, lambda: run(env, Mlp, **changed).seconds, repeats)
    report(f"{what}, as a share of the plain run's speed", *figures)


def steps(repeats):
    option("--steps on 1,000-step episodes", repeats, "HalfCheetah-v5", {"episodes": 100}, {"steps": 100_000})
    count = run("Acrobot-v1", Mlp, steps=50_000).episodes
    option("--steps on 500-step episodes", repeats, "Acrobot-v1", {"episodes": count}, {"steps": 50_000})


def options(repeats):
    plain = {"episodes": 15_000}
    option("--keep-observations", repeats, "CartPole-v1", plain, plain | {"keep_observations": True})
    silent = plain | {"env_args": {"says_success": False}}
    option("--success-when any", repeats, Corridor, silent, plain | {"success_when": "any"})
    option("--record sum:cost", repeats, Corridor, silent, silent | {"record": ["sum:cost"]})


def compare_once(tree, a, b):
    command = [sys.executable, "-m", "rollcast", "compare", a, b, "--videos=0"]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": tree}, check=True, stdout=subprocess.DEVNULL)
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    print("RESULT", used.ru_utime + used.ru_stime, used.ru_maxrss / 1024)


def compare(repeats):
    from workload import jax_mlp

    import rollcast

    name = "gymnax:CartPole-v1"
    policies = "random", rollcast.JaxPolicy(*jax_mlp(name))
    runs = [Path(run(name, policy, episodes=10**6, success=30).folder).resolve() for policy in policies]
    with tree_of(COMMIT) as old, tempfile.TemporaryDirectory() as folder:
        Path(folder, "rollcast").symlink_to(old / "rollcast")
        before, now = alternating(
            lambda: run_script("answers.py", "--compare", folder, *runs),
            lambda: run_script("answers.py", "--compare", HERE.parent / "src", *runs),
            repeats,
        )
    report(f"compare's CPU time, as a share of {COMMIT}'s", now[:, 0], before[:, 0])
    report(f"compare's memory, as a share of {COMMIT}'s", now[:, 1], before[:, 1], "MB")


PARTS = {each.__name__: each for each in (default_command, metaworld, two_workers, states, steps, options, compare)}

if __name__ == "__main__":
    if sys.argv[1:2] == ["--compare"]:
        sys.exit(compare_once(*sys.argv[2:]))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS))
    parser.add_argument("--repeats", type=int, default=REPEATS)
    chosen = parser.parse_args()
    os.environ["LP_NUM_THREADS"] = "1"  # for the runs of this process's workers. Whole commands get Mesa's default
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        for part in chosen.parts:
            PARTS[part](chosen.repeats)
