import os
from pathlib import Path

import gymnasium as gym
import pytest
import torch
from gymnasium.vector import VectorEnv
from gymnasium.vector.utils import batch_space
from helpers import collect, rows, run

import rollcast


class Simulator:
    """Counts to a length that each episode draws. It writes each step into the same tensors, as GPU simulators do."""

    single_observation_space = gym.spaces.Dict(state=gym.spaces.Box(0, 9999, (2,)))
    single_action_space = gym.spaces.Box(-99, 99, (1,))
    gives_finals = resets_itself = True
    final_key = "final_observation"

    def __init__(self, num_envs):
        self.num_envs, self.action_space = num_envs, batch_space(self.single_action_space, num_envs)
        self.state = torch.zeros(num_envs, 2)

    def restart(self, mask):
        self.state[mask, 0] = torch.randint(9999, (int(mask.sum()),), generator=self.generator).float()
        self.state[mask, 1] = 0

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.generator = torch.Generator().manual_seed(seed)
        self.restart(torch.ones(self.num_envs, dtype=torch.bool))
        return {"state": self.state}, {}

    def step(self, actions):
        assert isinstance(actions, torch.Tensor)
        self.state[:, 1] += 1
        done, info = self.state[:, 1] == self.state[:, 0] % 7 + 2, {"success": self.state[:, 0] % 2 == 0}
        if done.any() and self.resets_itself:
            finals = {self.final_key: {"state": self.state.clone()}, "final_info": info}
            self.restart(done)
            info = {"success": torch.zeros_like(done)}
            info |= finals | {f"_{key}": done for key in finals} if self.gives_finals else {}
        return {"state": self.state}, actions[:, 0].clone(), done, torch.zeros_like(done), info

    def close(self, **keywords):
        pass


class LikeManiSkill(Simulator, VectorEnv):
    pass


class LikeIsaacLab(Simulator, gym.Env):
    is_vector_env, gives_finals = True, False


class Batched:
    def act(self, observations, context):
        return observations["state"].unbind(1)[1].unsqueeze(1)


class BatchedInNumpy:
    def act(self, observations, context):
        return observations["state"][:, 1:].astype(float)


def function(observation):
    return observation["state"].narrow(0, 1, 1)


class Module(torch.nn.Module):
    def forward(self, observations):
        return observations["state"][:, 1:]


@pytest.mark.parametrize("policy", [Batched, BatchedInNumpy, function, Module()])
@pytest.mark.parametrize("env", [LikeManiSkill, Simulator])
def test_episodes_are_whole_and_a_torch_policy_gets_tensors(env, policy):
    episodes, _ = collect(env, policy, count=40, envs_per_worker=4)
    for episode in episodes:
        key = int(episode.observations["state"][0, 0])
        assert episode.observations["state"].tolist() == [[key, time] for time in range(key % 7 + 3)]
        assert (episode.rewards.tolist(), episode.success) == (list(range(key % 7 + 2)), key % 2 == 0)
    assert len({episode.observations["state"][0, 0] for episode in episodes}) > 35


class WithTerminalObservation(LikeManiSkill):
    final_key = "terminal_observation"


@pytest.mark.parametrize("env", [LikeManiSkill, WithTerminalObservation])
def test_fragments_have_the_true_final_observations(env):
    with rollcast.Rollout(env, Batched, workers=0, best=0, envs_per_worker=4) as rollout:
        (fragment,) = rollout.fragments(30, 4, count=1)
    assert (fragment.next_observations["state"] - fragment.observations["state"] == [0, 1]).all()
    assert fragment.active.all() and fragment.terminated.sum() > 10


def test_without_final_observations_the_one_before_stands_in_and_the_user_is_told(caplog):
    episodes, _ = collect(LikeIsaacLab, Batched, count=20, envs_per_worker=4)
    for episode in episodes:
        key = int(episode.observations["state"][0, 0])
        assert episode.observations["state"].tolist() == [[key, min(time, key % 7 + 1)] for time in range(key % 7 + 3)]
    assert "no final_observation" in caplog.text


def test_a_simulator_that_never_resets_gives_no_rows_but_advice():
    class Bare(Simulator):
        resets_itself = False

    with pytest.raises(rollcast.RollcastError, match="vector wrapper"):
        run(Bare, Batched, envs_per_worker=4)


@pytest.mark.slow
def test_it_plays_on_ray():
    episodes, _ = collect(LikeManiSkill, Batched, count=40, envs_per_worker=4, workers=2)
    keys = [int(episode.observations["state"][0, 0]) for episode in episodes]
    assert [episode.return_ for episode in episodes] == [sum(range(key % 7 + 2)) for key in keys] and len(
        set(keys)
    ) > 35


def test_flags_in_a_column_and_infos_for_the_whole_batch_are_read():
    class Untidy(LikeManiSkill):
        def step(self, actions):
            observations, rewards, terminated, truncated, info = super().step(actions)
            info |= {"log": {"weights": torch.ones(2), "names": ["a", ["b"]]}}
            return observations, rewards[:, None], terminated[:, None], truncated[:, None], info

    episodes, _ = collect(Untidy, Batched, count=20, envs_per_worker=4)
    assert [episode.success for episode in episodes] == [each.observations["state"][0, 0] % 2 == 0 for each in episodes]


def test_an_engine_that_was_told_never_to_reset_is_refused():
    def make():
        engine = gym.make_vec("CartPole-v1", 2)
        engine.auto_reset = False
        return engine

    with pytest.raises(rollcast.InputError, match="auto_reset=False"):
        run(make)


@pytest.mark.parametrize("best", [0, 1])
def test_a_simulator_like_isaac_lab_is_built_and_closed_once(best):
    events = []

    class Once(LikeIsaacLab):
        def __init__(self, num_envs):
            super().__init__(num_envs)
            events.append("built")

        def close(self):
            events.append("closed")

    summary = run(Once, Batched, episodes=20, envs_per_worker=4, best=best)
    assert (summary.episodes, events) == (20, ["built", "closed"])


class OnAGpu(LikeManiSkill):
    """Its tensors only say that they lie on a GPU. Each process that builds it leaves a file."""

    def __init__(self, num_envs, folder):
        super().__init__(num_envs)
        Path(folder, str(os.getpid())).touch()
        torch.Tensor.device = property(lambda tensor: "cuda:0")
        torch.as_tensor = lambda array, device=None: torch.tensor(array)


@pytest.mark.slow
@pytest.mark.parametrize("workers", [None, 2])
def test_one_worker_builds_a_gpu_simulator_unless_more_are_asked_for(workers, tmp_path):
    (folder := tmp_path / "builders").mkdir()
    summary = run(OnAGpu, BatchedInNumpy, env_args={"folder": str(folder)}, episodes=2000, workers=workers)
    players = {row["worker"] for row in rows(summary)}
    assert (summary.episodes, summary.errors, len(players)) == (2000, 0, workers or 1)
    assert len(list(folder.iterdir())) <= 2  # the probe may have been another worker's, which has ended
