"""Runs whose results are pinned in the JSON files of tests/stored. Each gives a dict of plain lists."""

import dataclasses
import threading
import zlib
from pathlib import Path

import gymnasium as gym
import numpy as np
from constant_policy import Constant
from helpers import rows, run
from servers import openpi_server
from toys import Counter, Recurrent, Succeeding, by_step

import rollcast
from rollcast.recording.ledger import reading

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
    if isinstance(record, rollcast.Fragment):  # the golden results are older than these
        del values["cases"], values["number"], values["stream"]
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


class ByStep:
    def act(self, observations, context):
        return observations[:, 2].astype(int) % 3


def engine(mode):
    return lambda num_envs: gym.vector.SyncVectorEnv([Counter] * num_envs, autoreset_mode=mode)


def engine_fragments(mode):
    def scenario(workers):
        with rollcast.Rollout(engine(mode), ByStep, workers=workers, envs_per_worker=2, best=0) as rollout:
            found = [listed(fragment) for fragment in rollout.fragments(20, 4, count=2)]
        for columns in found:  # the other values of a step that is not active mean nothing
            active = np.array(columns["active"])
            columns |= {name: np.array(column)[active].tolist() for name, column in columns.items() if name != "active"}
        return {"ledger": recorded(rollout.folder), "fragments": found}

    return scenario


def stored_traces(folder):
    """A checksum of what a replay gets of each episode: its actions, rewards and fingerprints."""
    with reading(Path(folder)) as ledger:
        traces = [ledger.replay_job(row["episode"]).trace for row in rows(folder)]
    arrays = [(each.actions, each.rewards, each.interim_steps, each.interim_fingerprints) for each in traces]
    return [[zlib.crc32(np.round(array.astype(float), 2).tobytes()) for array in each] for each in arrays]


def in_chunks(observation):
    return rollcast.Chunk([(by_step(observation) + ahead) % 3 for ahead in range(4)])


def with_latency(workers):
    summary = run(Counter, in_chunks, workers=workers, envs_per_worker=4, episodes=14, latency=2)
    return {"ledger": recorded(summary), "requests": [row["requests"] for row in rows(summary)]}


def waiting_slots(workers):
    """Every third request is held until two more have been answered, so the other slots step meanwhile."""
    answered = threading.Semaphore(0)

    def infer(request):
        observation = next(value for value in request.values() if np.shape(value) == (3,))
        if (observation[1] + observation[2]) % 3 == 0:
            all(answered.acquire(timeout=0.01) for _ in range(2))
        answered.release()
        return {"actions": np.array(in_chunks(observation).actions)}

    with openpi_server(infer) as address:
        summary = run(Counter, address, workers=workers, envs_per_worker=4, episodes=14, env_args={"length": 70})
    return {"ledger": recorded(summary), "traces": stored_traces(summary.folder)}


class Pictured(Counter):
    observation_space = gym.spaces.Dict(
        image=gym.spaces.Box(0, 255, (32, 48, 3), np.uint8), state=Counter.observation_space
    )

    def observe(self):
        return {"image": self.render(), "state": super().observe()}


def large_observations(workers):
    def digests(tree):
        return [zlib.crc32(part.tobytes()) for part in tree.values()]

    with rollcast.Rollout(Pictured, "random", workers=workers, envs_per_worker=3, best=0, max_lag=0) as rollout:
        episodes = sorted(rollout.episodes(30), key=lambda episode: episode.number)
        fragments = list(rollout.fragments(9, 6, count=3))
    return {
        "ledger": recorded(rollout.folder),
        "traces": stored_traces(rollout.folder),
        "episodes": [digests(episode.observations) for episode in episodes],
        "fragments": [digests(each.observations) + digests(each.next_observations) for each in fragments],
    }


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
    "latency": with_latency,
    "waiting slots": waiting_slots,
    "large observations": large_observations,
}
# A hosted engine is seeded once for each actor, so its episodes depend on their number.
ONE_WORKER_SCENARIOS = {
    # Releases gave these to a batched policy, and to a function the episodes of "engine" in golden.json.
    "engine with a function": whole_run(hosted_vector_env, by_step, episodes=10),
    "worker seeding": whole_run(Counter, by_step, episodes=10, seeding="worker"),
    **{f"engine {mode.name}": whole_run(engine(mode), ByStep, episodes=40) for mode in gym.vector.AutoresetMode},
    **{f"engine fragments {mode.name}": engine_fragments(mode) for mode in gym.vector.AutoresetMode},
}
