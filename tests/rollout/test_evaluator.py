import asyncio
import concurrent.futures
import threading
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import frames, ledger, rows
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from toys import Counter, Reaching

import rollcast
from rollcast.report.headline import headline


class Constant:
    def __init__(self, observation_space, action_space):
        self.action = 0

    def set_weights(self, weights):
        self.action = weights["action"]

    def act(self, observations, context):
        return np.full(len(observations), self.action)


def plain_return(seed, action):
    env, total, ended = Counter(), 0.0, False
    env.reset(seed=seed)
    while not ended:
        _, reward, ended, _, _ = env.step(action)
        total += reward
    return total


def train(out, evaluates, workers=0):
    stages = []
    with rollcast.Rollout(Counter, Constant, workers=workers, best=0, max_lag=0, out=out) as rollout:
        for step, _ in enumerate(rollout.fragments(16, 4, count=3)):
            rollout.set_weights({"action": (2, 0, 1)[step]})
            if evaluates:
                stages.append(rollout.evaluate(5, label=(step + 1) * 64))
    return stages, rollout.summary


@pytest.mark.parametrize("workers", [0, 2])
def test_stages_play_the_current_weights_on_fixed_seeds_and_leave_the_stream_alone(workers):
    stages, summary = train("a", True, workers)
    assert ledger(summary) == ledger(train("b", False)[1])
    seeds = [row["seed"] for row in rows("a/evaluation")]
    assert seeds == seeds[:5] * 3 and not set(seeds) & {row["seed"] for row in rows("a")}
    for stage, action in zip(stages, (2, 0, 1), strict=True):
        assert stage.returns == [plain_return(seed, action) for seed in seeds[:5]]
        assert stage.videos[0].startswith(f"evaluation/videos/stages/{stage.label}/best/") and len(
            frames(Path("a", stage.videos[0]))
        )
    expected = [(stage.steps, pytest.approx(np.mean(stage.returns))) for stage in stages]
    assert [(each["steps"], each["mean"]) for each in summary.evaluations] == expected
    points = EventAccumulator("a/tensorboard/evaluation").Reload().Scalars("eval/mean_reward")
    assert [(point.step, point.value) for point in points] == expected
    page = Path("a/index.html").read_text()
    assert f"<dt>Last evaluation</dt><dd>{stages[-1].mean:.2f}<" in page and "<dt>Mean return" not in page
    assert page.index("After 192 steps") < page.index("After 64 steps")


def test_under_asyncio_it_begins_at_once_and_is_finished_before_the_rollout_ends():
    async def main(resume):
        async with rollcast.Rollout(Counter, Constant, workers=0, best=0, out="a", resume=resume) as rollout:
            first = rollout.evaluate(3, label="warm-up", best=0)
            rollout.set_weights({"action": 2})
            rollout.evaluate(3, label="warm-up")  # never awaited
            with pytest.raises(rollcast.InputError, match="options of the first"):
                rollout.evaluate(3, best=2)
            with pytest.raises(rollcast.InputError, match="label must be"):
                rollout.evaluate(3, label=0.5)
            assert len([episode async for episode in rollout.episodes(4)]) == 4
            return await first, rollout

    first, rollout = asyncio.run(main(resume=False))
    assert first.mean == rollout.summary.evaluations[0]["mean"] < rollout.summary.evaluations[1]["mean"]
    assert [each["generation"] for each in asyncio.run(main(resume=True))[1].summary.evaluations] == [0, 1, 2, 3]
    assert len({row["group"] for row in rows("a/evaluation")}) == 4


def test_an_error_of_a_stage_that_nobody_awaited_is_raised_on_leaving():
    async def main():
        async with rollcast.Rollout(Counter, Constant, workers=0, best=0, out="a") as rollout:
            rollout.set_weights({"wrong": 1})
            rollout.evaluate(3)

    with pytest.raises(rollcast.RollcastError, match="could not take version 1"):
        asyncio.run(main())
    assert rollcast.open("a").summary.status == "failed"


def test_a_collapse_is_0_percent_and_errors_are_in_the_headline():
    with rollcast.Rollout(Reaching, Constant, env_args={"quiet": True}, workers=0, best=0, out="a") as rollout:
        rates = []
        for step, action in enumerate((0, 2, 0)):
            rollout.set_weights({"action": action})
            rates.append(rollout.evaluate(5, label=step).success_rate)
    assert rates[0] is None and rates[1] > 0 == rates[2]
    assert [stage["success_rate"] for stage in rollout.summary.evaluations] == [0, rates[1], 0]
    failed = {"steps": 9, "mean": None, "episodes": 0, "errors": 5}
    (figure,) = headline(rollout.summary | {"evaluations": [*rollout.summary.evaluations, failed]})
    assert (figure.value, figure.note) == (None, "after 9 steps; all 5 episodes were errors")


def test_a_signal_in_other_cases_gives_the_rollouts_own_task_no_rate():
    with rollcast.Rollout(Counter, workers=0, best=0) as rollout:
        rollout.evaluate(3, label=0, best=0)
        rollout.evaluate(3, label=1, cases=[{"name": "reach", "env": Reaching}])
        rollout.evaluate(3, label=2)
    assert [stage["success_rate"] is None for stage in rollout.summary.evaluations] == [True, False, True]


def test_arguments_are_added_to_the_rollouts_own_and_the_callers_network_is_never_changed():
    class Holder:
        def __init__(self, observation_space, action_space, network, offset=0):
            self.network, self.offset = network, offset

        def set_weights(self, weights):
            self.network.bias.data[:] = weights["bias"]

        def act(self, observations, context):
            return np.full(len(observations), int(self.network.bias.item()) + self.offset)

    network = torch.nn.Linear(1, 1)
    network.bias.data[:] = 0
    options = {"workers": 0, "best": 0, "policy_args": {"network": network}, "env_args": {"quiet": True}}
    with rollcast.Rollout(Reaching, Holder, **options) as rollout:
        rollout.set_weights({"bias": 1})
        result = rollout.evaluate(10, policy_args={"offset": 1}, env_args={"reach": 10})
    assert (result.success_rate, network.bias.item()) == (1, 0)
    assert rollcast.open(rollout.folder / "evaluation").description["settings"]["env_args"].keys() == {"quiet", "reach"}


def test_an_evaluation_that_could_not_repeat_in_this_process_is_refused():
    class Global(Counter):
        def reward(self, action):
            return np.random.random()

    refused = pytest.raises(rollcast.InputError, match=r"np\.random.*workers=1")
    with rollcast.Rollout(Global, Constant, workers=0, best=0) as rollout, refused:
        rollout.evaluate(5)


class Heavy:
    def __init__(self, *spaces):
        self.action = 0

    def set_weights(self, weights):
        self.action = int(weights[0])

    def act(self, observations, context):
        return np.full(len(observations), self.action)


def test_evaluations_that_wait_take_no_memory_and_each_has_its_own_weights():
    gate, futures = threading.Event(), []
    options = {"best": 0, "sinks": [lambda row: gate.wait()]}
    with rollcast.Rollout(Counter, Heavy, workers=0, best=0, env_args={"length": 1}) as rollout:
        tracemalloc.start()
        for step in range(30):
            rollout.set_weights(np.full(2**20, step % 3, float))
            futures.append(rollout.evaluate(1, label=step, wait=False, **options))
        held = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
        assert isinstance(futures[0], concurrent.futures.Future)
        assert futures[-1].cancel()
        gate.set()
    assert held < 8 * 2**23
    assert [each.result().mean - futures[0].result().mean for each in futures[:-1]] == pytest.approx(
        [step % 3 / 8 for step in range(29)]
    )


def test_the_default_label_counts_the_steps_of_the_fragments_that_were_given():
    with rollcast.Rollout("Pendulum-v1", workers=0, best=0) as rollout:
        stages = [rollout.evaluate(1, best=0) for _ in range(2) for _ in rollout.fragments(64, 4, count=2)]
    assert [stage.label for stage in stages] == [stage.steps for stage in stages] == [256, 512, 768, 1024]


def test_an_evaluation_is_varied_apart_from_the_training():
    with rollcast.Rollout(Counter, workers=0, best=0, vary={"length": [2, 3]}) as rollout:
        assert set(rollout.evaluate(20, vary={"length": [4, 5]}).lengths) == {4, 5}


def test_an_evaluation_has_each_episodes_success():
    with rollcast.Rollout("toys:Succeeding", workers=0, best=0, out="a") as rollout:
        assert rollout.evaluate(8).successes == [row["success"] for row in rows("a/evaluation")]


def test_the_steps_of_evaluations_never_fall():
    with rollcast.Rollout(Counter, workers=0, best=0, env_args={"length": 50}, envs_per_worker=4) as rollout:
        list(rollout.fragments(40, 4, 1))
        assert rollout.evaluate(1).steps == 160
        list(rollout.episodes(1))
        assert rollout.evaluate(1).steps == 210
