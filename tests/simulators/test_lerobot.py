"""LeRobot's policies, in LeRobot's own environment."""

import os
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from lerobot.configs.types import FeatureType, PolicyFeature
from lerobot.envs.utils import preprocess_observation
from lerobot.policies.act.configuration_act import ACTConfig
from lerobot.policies.act.modeling_act import ACTPolicy
from lerobot.policies.factory import make_pre_post_processors

import rollcast

os.environ["HF_HUB_OFFLINE"] = "1"
SPACE = gym.spaces.Box(-np.inf, np.inf, (2,), np.float32)
OPTIONS = {"episodes": 20, "max_steps": 50, "best": 0, "workers": 0, "progress": False, "keep_observations": True}


class Plane(gym.Env):
    observation_space, action_space = gym.spaces.Dict(agent_pos=SPACE, environment_state=SPACE), SPACE

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        return self.step(np.zeros(2))[0], {}

    def step(self, action):
        drawn = {key: self.np_random.normal(100, 30, 2).astype(np.float32) for key in self.observation_space}
        return drawn, float(action[0]), False, False, {}


@pytest.fixture
def saved():
    """A small ACT with its processors, which is also saved as `model`."""
    torch.manual_seed(0)
    kinds = {"observation.state": FeatureType.STATE, "observation.environment_state": FeatureType.ENV}
    config = ACTConfig(
        input_features={name: PolicyFeature(kind, (2,)) for name, kind in kinds.items()},
        output_features={"action": PolicyFeature(FeatureType.ACTION, (2,))},
        chunk_size=4,
        n_action_steps=3,
        dim_model=16,
        n_heads=2,
        dim_feedforward=16,
        device="cpu",
    )
    statistics = {name: {"mean": torch.full((2,), 100.0), "std": torch.full((2,), 30.0)} for name in (*kinds, "action")}
    parts = ACTPolicy(config).eval(), *make_pre_post_processors(config, dataset_stats=statistics)
    for part in parts:
        part.save_pretrained("model")
    return parts


def assert_acts_as_lerobot(summary, policy, before, after):
    for number in range(summary.episodes):
        episode = rollcast.open(summary.folder).episode(number)
        policy.reset()
        for step, action in enumerate(episode.actions):
            batch = preprocess_observation({key: values[step] for key, values in episode.observations.items()})
            assert action == pytest.approx(after(policy.select_action(before(batch)))[0].numpy(), rel=1e-6)


def test_a_folder_and_an_object_give_lerobots_actions_on_a_thousand_observations(saved):
    assert_acts_as_lerobot(rollcast.run(Plane, "model", **OPTIONS), *saved)
    processors = {"preprocessor": saved[1], "postprocessor": saved[2]}
    assert_acts_as_lerobot(rollcast.run(Plane, saved[0], policy_args=processors, **OPTIONS), *saved)


def test_a_served_folder_does_too(saved):
    with subprocess.Popen(
        [sys.executable, "-m", "rollcast", "serve", "model", "--port=0"], stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            address = next(line.split()[-1] for line in server.stderr if "ws://" in line)
            assert_acts_as_lerobot(rollcast.run(Plane, address, **OPTIONS | {"episodes": 3}), *saved)
        finally:
            server.terminate()


def test_a_policy_without_its_normalisation_is_refused(saved):
    with pytest.raises(rollcast.InputError, match="normalisation is in its processors"):
        rollcast.run(Plane, saved[0], **OPTIONS)
    blank = dict(zip(("preprocessor", "postprocessor"), make_pre_post_processors(saved[0].config), strict=True))
    with pytest.raises(rollcast.InputError, match="has no statistics for"):
        rollcast.run(Plane, saved[0], policy_args=blank, **OPTIONS)
    next(Path("model").glob("policy_preprocessor*normalizer*.safetensors")).unlink()
    with pytest.raises(rollcast.InputError):
        rollcast.run(Plane, "model", **OPTIONS)
    Path("model/policy_preprocessor.json").unlink()
    with pytest.raises(rollcast.InputError, match="migrate_policy_normalization"):
        rollcast.run(Plane, "model", **OPTIONS)
