"""Whole programs, from start to answer: each feature's speed as a ratio to what a user would write instead."""

import argparse
import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
import threading
from collections import defaultdict
from pathlib import Path

from measure import HERE, REPEATS, ratios, seconds_of, spread

TASKS = HERE / "feature_tasks.py"


def run(env, policy="random", **options):
    policy = policy if policy == "random" or "." in policy else f"{TASKS}:{policy}"
    return lambda size: ("run", [env], {"policy": policy, "episodes": size, "best": 0} | options)


# A small and a large size, and Rollcast's command for a size, if it has one. feature_tasks.py has the programs.
FEATURES = {
    "function": (10, 2000, run("Acrobot-v1", "swing")),
    "dicts": (10, 1000, run(f"{TASKS}:pendulum_with_dicts", "push_on_dict")),
    "pytorch": (10, 500, run("Walker2d-v5", "../network.pt", trust_code=True)),
    "stable_baselines3": (10, 150, run("MountainCar-v0", "../agent.zip")),
    "atari": (5, 60, run("ALE/SpaceInvaders-v5")),
    "vary": (10, 1000, run("Pendulum-v1", "push", vary="g=5:15")),
    "cases": (1, 50, run("Pendulum-v1", "push", cases="../cases.json")),
    "keep_observations": (10, 2000, run("Acrobot-v1", "swing", keep_observations=True)),
    "videos": (10, 600, run("Pendulum-v1", "push", best=3)),
    "in_order": (10, 1000, run(f"{TASKS}:normalised_pendulum", "push")),
    "interpreter": (2, 50, run("Ant-v5", env_args={"terminate_when_unhealthy": False}, python=sys.executable)),
    "server": (2, 100, lambda size: run("Pendulum-v1", Path("address").read_text())(size)),
    "agents": (10, 2000, run("mpe2:simple_adversary_v3")),
    "jax": (10, 200_000, run("gymnax:Pendulum-v1")),
    "make_vec": (10, 3000, None),
    "fragments": (2, 100, None),
    "verify": (10, 1200, lambda size: ("verify", [f"../a-{size}"], {})),
    "export": (10, 1200, lambda size: ("export", [f"../a-{size}"], {"to": "npz", "out": "npz"})),
    "branch": (2, 80, lambda size: ("branch", ["../a-10", 0], {"tries": size, "policy": "random"})),
    "compare": (10, 1200, lambda size: ("compare", [f"../a-{size}", f"../b-{size}"], {"videos": 0})),
}


def prepare():
    import feature_tasks
    import gymnasium as gym
    import numpy as np
    import torch
    from stable_baselines3 import PPO

    import rollcast

    torch.jit.script(feature_tasks.network()).save("network.pt")
    PPO("MlpPolicy", "MountainCar-v0", seed=0).save("agent.zip")
    Path("cases.json").write_text(json.dumps([{"name": f"g{g}", "env_args": {"g": g}} for g in range(1, 21)]))
    env = gym.make("Pendulum-v1")
    for size in FEATURES["verify"][:2]:
        for name, policy in (("a", f"{TASKS}:push"), ("b", "random")):
            rollcast.run("Pendulum-v1", policy, episodes=size, best=0, out=f"{name}-{size}", progress=False)
        _, actions, rewards = zip(*(feature_tasks.play(env, feature_tasks.push, n) for n in range(size)), strict=True)
        np.savez(f"played-{size}.npz", actions=actions, rewards=rewards)


def flag(key, value):
    if key == "env_args":
        return "--env-arg={}={}".format(*next(iter(value.items())))
    return f"--{key.replace('_', '-')}{'' if value is True else f'={value}'}"


def programs(name, size):
    """The arguments for Python of the plain program, of the command, and of the same call from Python."""
    if not FEATURES[name][2]:
        return {"plain": [TASKS, name, size], "python": [TASKS, f"{name}_in_rollcast", size]}
    command, arguments, options = FEATURES[name][2](size)
    flags = [flag(key, value) for key, value in options.items()]
    call = f"open(*{arguments}).export(**{options})" if command == "export" else f"{command}(*{arguments}, **{options})"
    return {
        "plain": [TASKS, name, size],
        "command": ["-m", "rollcast", command, *arguments, *flags],
        "python": ["-c", f"import rollcast; rollcast.{call}"],
    }


@contextlib.contextmanager
def serving():
    command = [sys.executable, "-m", "rollcast", "serve", f"{TASKS}:push", "--port=0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            Path("address").write_text(server.stderr.readline().split()[-1])
            threading.Thread(target=server.stderr.read, daemon=True).start()
            yield
        finally:
            server.kill()


def measure(name, repeats, home):
    seconds = defaultdict(list)
    for repeat in range(repeats):
        for size in FEATURES[name][:2]:
            for who, arguments in list(programs(name, size).items())[:: -1 if repeat % 2 else 1]:
                with tempfile.TemporaryDirectory(dir=home) as folder:
                    seconds[who, size].append(seconds_of(*arguments, home=home, folder=folder))
    return seconds


def row(name, seconds):
    (small, large), cells = FEATURES[name][:2], []
    ways = [who for who in ("command", "python") if (who, small) in seconds]
    for size in (small, large):
        cells.append(f"{size:,}: {statistics.median(seconds['plain', size]):.1f} s")
        both = (statistics.median(ratios(seconds["plain", size], seconds[who, size])) for who in ways)
        cells.append(", ".join(f"{each:.2f}" for each in both))
    added = {
        who: [more - less for less, more in zip(seconds[who, small], seconds[who, large], strict=True)]
        for who in ("plain", ways[0])
    }
    start = statistics.median(seconds[ways[0], small]) - statistics.median(seconds["plain", small])
    # A difference of under a second is mostly noise, and so is a ratio to it.
    is_measurable = min(added["plain"] + added[ways[0]]) > 1
    further = spread(ratios(added["plain"], added[ways[0]])) if is_measurable else ""
    return f"| {name} | {' | '.join(cells)} | {start:.1f} s | {further} |"


if __name__ == "__main__":
    if sys.argv[1:] == ["--prepare"]:
        sys.exit(prepare())
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("features", nargs="*", default=list(FEATURES))
    parser.add_argument("--repeats", type=int, default=REPEATS)
    chosen = parser.parse_args()
    print("| Feature | Small, plain | Command, Python | Large, plain | Command, Python | Start-up | Further work |")
    print("|---" * 7 + "|")
    with tempfile.TemporaryDirectory() as shared, contextlib.chdir(shared), serving():
        seconds_of(HERE / "features.py", "--prepare", home=shared, folder=shared)
        for feature in chosen.features:
            print(row(feature, measure(feature, chosen.repeats, shared)), flush=True)
