"""Runs whose results are pinned in tests/stored/golden.json. Each gives a dict of plain lists."""

import dataclasses

import gymnasium as gym
import numpy as np
from constant_policy import Constant
from helpers import rows, run
from toys import Counter, Recurrent, Succeeding, by_step

import rollcast

COLUMNS = ("episode", "group", "index", "seed", "slot", "return", "length", "terminated", "truncated", "success")
COLUMNS += ("score", "first_version", "last_version", "info")


class Breaking(Counter):
    """Every fifth seed raises at its third step."""

    def step(self, action):
        if self.key % 5 == 0 and self.t == 2:
            raise ValueError("broken")
        return super().step(action)


def recorded(where, below=np.inf):
    return [
        [*(row[name] for name in COLUMNS), row["error"] is not None] for row in rows(where) if row["episode"] < below
    ]


def whole_run(env, policy, **settings):
    def scenario(workers):
        summary = run(env, policy, workers=workers, envs_per_worker=4, **settings)
        return {"ledger": recorded(summary), "videos": [video["path"] for video in summary.videos]}

    return scenario


def listed(record):
    values = {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}
    values |= {f"extras/{name}": column for name, column in values.pop("extras").items()}
    return {name: np.asarray(value).tolist() for name, value in sorted(values.items())}


def fed_episodes(workers):
    with rollcast.Rollout(Counter, Recurrent, workers=workers, envs_per_worker=3, best=0, max_steps=4) as rollout:
        episodes = sorted([*rollout.episodes(4), *rollout.episodes(steps=10)], key=lambda episode: episode.number)
    return {"ledger": recorded(rollout.folder), "episodes": list(map(listed, episodes))}


def generations(workers):
    individuals = [rollcast.Individual({"action": 2}), rollcast.Individual({"action": 1}, {"length": 3})]
    with rollcast.Rollout(Counter, Constant, workers=workers, envs_per_worker=2, best=1) as rollout:
        list(rollout.episodes(3))
        list(rollout.generation(individuals, 3))
        list(rollout.episodes(2))
        list(rollout.generation(individuals, 2, case="other"))
    return {"ledger": recorded(rollout.folder), "videos": [video["path"] for video in rollout.summary.videos]}


def fragments(env, policy, learns=False):
    def scenario(workers):
        found = []
        with rollcast.Rollout(
            env, policy, workers=workers, envs_per_worker=2, best=0, max_lag=0, max_steps=6
        ) as rollout:
            if learns:
                rollout.normalize(rewards=True)
            for fragment in rollout.fragments(5, 4, count=3):
                found.append(listed(fragment))
                if learns:
                    rollout.set_weights({"action": len(found) % 3})
        return {"ledger": recorded(rollout.folder), "fragments": found}

    return scenario


def vector(mode):
    def scenario(workers):
        steps = []
        with rollcast.make_vec(Counter, 3, autoreset_mode=mode, workers=workers, best=1, max_steps=4) as envs:
            steps.append(envs.reset(seed=7)[0].tolist())
            for step in range(12):
                *arrays, _ = envs.step((np.arange(3) + step) % 3)
                steps.append([array.tolist() for array in arrays])
                if mode == "disabled" and (ended := arrays[2] | arrays[3]).any():
                    steps.append(envs.reset(options={"reset_mask": ended})[0].tolist())
        return {
            "ledger": recorded(envs.folder),
            "steps": steps,
            "videos": [each["path"] for each in envs.summary.videos],
        }

    return scenario


def hosted_vector_env(num_envs):
    return gym.vector.SyncVectorEnv([Counter] * num_envs)


CASES = [{"name": "short", "env_args": {"length": 2}, "episodes": 3}, {"name": "fixed", "seed": 40, "max_steps": 5}]
SCENARIOS = {
    "episodes": whole_run(Counter, "random", episodes=14, seed=3, best=2, worst=1),
    "steps": whole_run("CartPole-v1", "random", steps=200),
    "errors": whole_run(Breaking, by_step, episodes=14),
    "success": whole_run(Succeeding, by_step, episodes=8, success_when="any", record="/height", failed=1),
    "cases and policies": whole_run(Counter, [by_step, "random"], episodes=4, cases=CASES, best=1),
    "fed episodes": fed_episodes,
    "generations": generations,
    "fragments": fragments(Counter, Recurrent),
    "fragments with errors": fragments(Breaking, by_step),
    "fragments with weights": fragments(Counter, Constant, learns=True),
    **{f"make_vec {mode}": vector(mode) for mode in ("next_step", "same_step", "disabled")},
}
# A hosted engine is seeded once for each actor, so its episodes depend on their number.
ONE_WORKER_SCENARIOS = {
    "engine": whole_run(hosted_vector_env, by_step, episodes=10),
    "worker seeding": whole_run(Counter, by_step, episodes=10, seeding="worker"),
}
