"""--observe beside rendering at every step, and beside vla-eval's runner. Needs Meta-World and vla-eval.

All ask one vla-eval server, which answers with chunks of 10. Each has a process for each core. Start-up is not timed.
"""

import itertools
import multiprocessing
import sys
import time

import anyio
import numpy as np
import vla_eval.api
from contestants import steady_rate
from measure import CORES, HERE, ratios, run_script, spread
from vla_eval.benchmarks.base import StepBenchmark, StepResult
from vla_eval.model_servers.predict import PredictModelServer
from vla_eval.orchestrator import Orchestrator

import rollcast
from rollcast.envs.installed import prepare_rendering

prepare_rendering()
import metaworld.policies  # noqa: E402 - MuJoCo chooses its renderer when it is imported
import metaworld_envs  # noqa: E402

CHUNK, STEPS, INFERENCE_SECONDS = 10, 50, 0.02
CONTESTANTS = {"on demand": 14, "every step": 3, "vla-eval": 3}  # with their episodes for each core


class Server(PredictModelServer):
    def predict(self, obs, ctx):
        assert [image.shape for image in obs["images"].values()] == [(224, 224, 3)] * 2
        time.sleep(INFERENCE_SECONDS)
        action = metaworld.policies.SawyerPushV3Policy().get_action(np.array(obs["state"]))
        return {"actions": np.tile(0.3 * action.clip(-1, 1), (CHUNK, 1))}


class Push(StepBenchmark):
    ends = []

    def __init__(self):
        super().__init__()
        self.env = metaworld_envs.two_cameras(STEPS)

    def get_tasks(self):
        return [{"name": "push"}]

    def reset(self, task):
        return self.env.reset()[0]

    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action["actions"])
        return StepResult(observation, reward, terminated or truncated, info)

    def make_obs(self, raw_obs, task):
        return {"images": {name: raw_obs[name] for name in metaworld_envs.CAMERAS}, "state": raw_obs["observation"]}

    def get_step_result(self, step_result):
        self.ends.append(time.time())
        return {"success": bool(step_result.info["success"])}


def play_shard(url, shard):
    benchmark = {"benchmark": f"{__name__}:Push", "episodes_per_task": CONTESTANTS["vla-eval"] * CORES}
    config = {"server": {"url": url}, "benchmarks": [benchmark | {"max_steps": STEPS}]}
    anyio.run(Orchestrator(config, shard_id=shard, num_shards=CORES, no_save=True).run)
    return [{"worker": shard, "slot": 0, "time": end, "length": STEPS} for end in Push.ends]


def measure(contestant):
    with vla_eval.api.serve_background(Server(chunk_size=CHUNK), host="127.0.0.1") as server:
        if contestant == "vla-eval":
            with multiprocessing.get_context("spawn").Pool(CORES) as pool:
                shards = pool.starmap(play_shard, [(server.url, shard) for shard in range(CORES)], chunksize=1)
            return steady_rate(itertools.chain(*shards)) / STEPS
        options = {"episodes": CONTESTANTS[contestant] * CORES, "envs_per_worker": 1, "best": 0}
        options |= {"env_args": {"steps": STEPS}, "policy_args": {"server_chunk": CHUNK}}
        if contestant == "on demand":
            options["observe"] = {name: f"camera:{name}" for name in metaworld_envs.CAMERAS}
        env = f"{HERE}/metaworld_envs.py:{'states' if contestant == 'on demand' else 'two_cameras'}"
        summary = rollcast.run(env, server.url, **options)
        return steady_rate(rollcast.open(summary.folder).rows()) / STEPS


if __name__ == "__main__":
    if len(sys.argv) > 1:
        print("RESULT", measure(sys.argv[1]))
    else:
        ours, every_step, theirs = zip(
            *([run_script("cameras.py", who) for who in CONTESTANTS] for _ in range(3)), strict=True
        )
        print(
            f"{spread(ours)} episodes/s: {spread(ratios(ours, every_step), 1)} times rendering at every step,", end=" "
        )
        print(f"{spread(ratios(ours, theirs), 1)} times vla-eval's runner")
