"""vla-eval's real server, which Rollcast must tell from openpi's by itself."""

import gymnasium as gym
import numpy as np
import pytest
import vla_eval.api
from helpers import ledger, rows, run
from toys import Counter, by_step
from vla_benchmark import Reach, ReachServer
from vla_eval.model_servers.predict import PredictModelServer
from vla_eval.specs import IMAGE_RGB, LANGUAGE, RAW

import rollcast


def serving(server):
    return vla_eval.api.serve_background(server, host="127.0.0.1")


def test_its_own_runner_and_rollcast_get_the_same_successes_from_one_server():
    config = {"benchmarks": [{"benchmark": "vla_benchmark:ReachBenchmark", "episodes_per_task": 30, "max_steps": 12}]}
    options = {"cases": [{"name": "reach", "seed": 0, "episodes": 30, "prompt": "reach"}], "observe": "top=render"}
    with serving(ReachServer(chunk_size=4)) as server:
        (theirs,) = vla_eval.api.run(config, server_url=server.url, docker=False, no_save=True)
        asked_at_each_step = run(Reach, server.url, **options)
        asked_once_a_chunk = run(Reach, server.url, policy_args={"server_chunk": 4}, **options)
    expected = [(each["metrics"]["success"], each["steps"]) for each in theirs["tasks"][0]["episodes"]]
    assert [(row["success"], row["length"]) for row in rows(asked_at_each_step)] == expected
    assert 0 < asked_at_each_step.success_rate < 1 and ledger(asked_once_a_chunk) == ledger(asked_at_each_step)
    assert all(row["requests"] == -(-row["length"] // 4) for row in rows(asked_once_a_chunk))


def test_the_server_is_told_where_episodes_begin_and_end():
    events = []

    class Server(PredictModelServer):
        async def on_episode_start(self, config, ctx):
            events.append(config["task"])
            await super().on_episode_start(config, ctx)

        def predict(self, obs, ctx):
            assert obs["state"][2] == ctx.step
            return {"actions": np.array([by_step(obs["state"])])}

    options = {"cases": [{"name": "a", "seed": 7, "episodes": 9, "suite": "b"}], "envs_per_worker": 2}
    with serving(Server()) as server:
        assert ledger(run(Counter, server.url, **options)) == ledger(run(Counter, by_step, **options))
    assert {"name": "a", "suite": "b", "index": 8, "episode_idx": 8, "seed": 15} in events


def test_its_errors_and_a_server_chunk_that_is_too_long_are_reported():
    with serving(ReachServer(chunk_size=4)) as server:
        with pytest.raises(rollcast.InputError, match="KeyError: 'images'"):
            run(Reach, server.url)
        with pytest.raises(rollcast.RollcastError, match="the server's chunk_size"):
            run(Reach, server.url, observe="top=render", cases=[{"prompt": "reach"}], policy_args={"server_chunk": 5})


@pytest.mark.parametrize("options", [{"latency": 2}, {"policy_args": {"chunk": 2}}])
def test_options_that_act_on_chunks_need_the_servers_chunk_size(options):
    options = options | {"observe": "top=render", "cases": [{"prompt": "reach", "episodes": 2}]}
    with serving(ReachServer(chunk_size=4)) as server:
        with pytest.raises(rollcast.InputError, match="server_chunk=N"):
            run(Reach, server.url, **options)
        options["policy_args"] = options.get("policy_args", {}) | {"server_chunk": 4}
        assert run(Reach, server.url, **options).episodes == 2


class Robot(Counter):
    observation_space = gym.spaces.Dict(
        agent_pos=gym.spaces.Box(0, 9, (8,)), pixels=gym.spaces.Dict(top=gym.spaces.Box(0, 255, (16, 16, 3), np.uint8))
    )

    def observe(self):
        return {"agent_pos": np.full(8, 5, np.float32), "pixels": {"top": np.full((16, 16, 3), 7, np.uint8)}}


def test_the_server_gets_what_its_hello_asks_for_or_the_run_is_refused():
    seen = []

    class Server(PredictModelServer):
        def get_action_spec(self):
            return {}

        def get_observation_spec(self):
            return {"image": IMAGE_RGB, "wrist": IMAGE_RGB, "state": RAW, "language": LANGUAGE}

        def predict(self, obs, ctx):
            seen.append((list(obs["images"]), obs["state"].tolist(), obs["task_description"]))
            return {"actions": np.array([0])}

    prompt, camera = {"cases": [{"prompt": "lift", "episodes": 1}]}, {"observe": "wrist=render"}
    with serving(Server()) as server:
        for options, lacking in ((prompt, "2 image"), (camera, "a prompt")):
            with pytest.raises(rollcast.InputError, match=f"The server asks for {lacking}"):
                run(Robot, server.url, **options)
        assert not seen
        run(Robot, server.url, **prompt, **camera)
    assert seen[-1] == (["wrist", "top"], [5] * 8, "lift")
