import base64
import functools
import io
import json
import math
import os
import pickle
import zipfile
from pathlib import Path

import ale_py  # noqa: F401
import gymnasium as gym
import numpy as np
import pytest
import sb3_contrib as contrib
import stable_baselines3 as sb3
import torch
from helpers import ROOT, collect, ledger, run
from sb3_contrib.common.wrappers import ActionMasker
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.envs import SimpleMultiObsEnv
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize

import rollcast

AGENTS = ROOT.parent / "shared/data/agents"
PUBLISHED = {  # environment, mean, standard deviation, episodes, and allowance
    "ppo/Acrobot-v1_1": ("Acrobot-v1", -73.5, 18.2, 2013, 0),
    "ppo/LunarLander-v2_1": ("LunarLander-v3", 242.1, 31.8, 369, 15),
    "ppo/MountainCarContinuous-v0_1": ("MountainCarContinuous-v0", 88.3, 2.6, 633, 0),
    "dqn/Acrobot-v1_1": ("Acrobot-v1", -76.6, 11.8, 1932, 0),
    "sac/MountainCarContinuous-v0_1": ("MountainCarContinuous-v0", 94.7, 1.1, 1443, 0),
}


def assert_agrees(model, episodes, prepare=lambda observation: observation, **keywords):
    for episode in episodes:
        state, seen = None, episode.observations
        for step, action in enumerate(episode.actions):
            observation = {key: part[step] for key, part in seen.items()} if isinstance(seen, dict) else seen[step]
            expected, state = model.predict(prepare(observation), state, np.array([step == 0]), True, **keywords)
            assert action == pytest.approx(expected, abs=1e-4)


@pytest.mark.skipif(not AGENTS.exists(), reason="needs the published agents in ../shared/data/agents")
@pytest.mark.parametrize("name", PUBLISHED)
@pytest.mark.slow
def test_published_agents_score_as_published_and_act_as_predict(name):
    env, mean, deviation, count, allowance = PUBLISHED[name]
    episodes, rollout = collect(env, AGENTS / name, count=100)
    found = rollout.summary["return"]
    assert abs(found["mean"] - mean) < 3 * math.sqrt(found["std"] ** 2 / 100 + deviation**2 / count) + allowance
    # The reference is built without Rollcast's reader. The files need `gym` to unpickle, so it is given the rest.
    (path,), plain = (AGENTS / name).glob("*.zip"), gym.make(env)
    algorithm, data = getattr(sb3, name[:3].upper()), json.loads(zipfile.ZipFile(path).read("data"))
    options = {"use_sde": True} if data["use_sde"] else {}
    model = algorithm("MlpPolicy", plain, policy_kwargs=data["policy_kwargs"], **options)
    model.policy.load_state_dict(
        torch.load(io.BytesIO(zipfile.ZipFile(path).read("policy.pth")), "cpu", weights_only=True)
    )
    assert rollout.summary.policy_details["algorithm"] == algorithm.__name__

    class Unpickler(pickle.Unpickler):
        def find_class(self, module, name):
            real = module.startswith(("numpy.core", "stable_baselines3", "_codecs")) or module == "numpy"
            inert = {"__init__": lambda *args: None, "__setstate__": lambda *args: None}
            return super().find_class(module, name) if real else type(name, (), inert)

    statistics = [Unpickler(io.BytesIO(each.read_bytes())).load() for each in path.parent.glob("*/vecnormalize.pkl")]
    assert_agrees(model, episodes[:2], *(each.normalize_obs for each in statistics))


def trained(algorithm, env, policy="MlpPolicy", **keywords):
    on_policy = algorithm in (sb3.PPO, contrib.RecurrentPPO, contrib.MaskablePPO, contrib.TRPO)
    keywords |= {"n_steps": 32, "batch_size": 32} if on_policy else {}
    keywords |= {"buffer_size": 200, "learning_starts": 28} if hasattr(algorithm, "load_replay_buffer") else {}
    model = algorithm(policy, env, seed=0, **keywords).learn(32)
    model.save("agent.zip")
    return model


@pytest.mark.parametrize(
    ("algorithm", "env", "policy"),
    [
        *((each, "CartPole-v1", "MlpPolicy") for each in (sb3.PPO, sb3.A2C, sb3.DQN, contrib.QRDQN, contrib.TRPO)),
        *(
            (each, "Pendulum-v1", "MlpPolicy")
            for each in (sb3.PPO, sb3.SAC, sb3.TD3, sb3.DDPG, contrib.TQC, contrib.CrossQ)
        ),
        (contrib.ARS, "CartPole-v1", "LinearPolicy"),
        (contrib.RecurrentPPO, "Pendulum-v1", "MlpLstmPolicy"),
        (sb3.PPO, "FrozenLake-v1", "MlpPolicy"),
    ],
)
@pytest.mark.slow
def test_each_algorithm_is_detected_and_acts_as_predict(algorithm, env, policy):
    model = trained(algorithm, env, policy)
    episodes, rollout = collect(env, "agent.zip", count=5, envs_per_worker=2, max_steps=12)
    assert rollout.summary.policy_details == {
        "algorithm": algorithm.__name__,
        "deterministic": True,
        "normalised": False,
    }
    assert len(episodes) == 5
    assert_agrees(model, episodes)
    assert run(env, "agent.zip", episodes=2, max_steps=5, deterministic=False).errors == 0


@pytest.mark.slow
def test_dict_observations_and_action_masks():
    env = SimpleMultiObsEnv(random_start=False)
    assert_agrees(trained(sb3.PPO, env, "MultiInputPolicy"), collect(env, "agent.zip", count=2, max_steps=9)[0])

    def masked():
        return ActionMasker(gym.make("Acrobot-v1"), lambda env: np.array([False, False, True]))

    trained(contrib.MaskablePPO, masked())
    assert set(collect(masked, "agent.zip", count=1, max_steps=30, deterministic=False)[0][0].actions) == {2}


@pytest.mark.slow
def test_a_zoo_atari_folder_brings_its_wrappers_and_frame_stack():
    model = trained(sb3.PPO, VecFrameStack(make_atari_env("BreakoutNoFrameskip-v4"), 4), "CnnPolicy", n_epochs=1)
    Path("zoo/Breakout").mkdir(parents=True)
    os.rename("agent.zip", "zoo/Breakout.zip")
    Path("zoo/Breakout/config.yml").write_text(
        "!!python/object/apply:collections.OrderedDict\n- - - env_wrapper\n"
        "    - - stable_baselines3.common.atari_wrappers.AtariWrapper\n  - - frame_stack\n    - 4\n"
    )
    options = {"count": 1, "max_steps": 40, "envs_per_worker": 1, "capture": "reuse"}
    (episode,), rollout = collect("BreakoutNoFrameskip-v4", "zoo", deterministic=True, best=1, **options)
    padded = np.concatenate([np.zeros((3, 84, 84, 1), np.uint8), episode.observations])
    stacks = np.array([np.concatenate(padded[step : step + 4], axis=2) for step in range(40)])
    assert episode.actions.tolist() == model.predict(stacks, deterministic=True)[0].tolist()
    assert len(rollout.summary.videos) == 1
    (episode,), rollout = collect("BreakoutNoFrameskip-v4", "zoo", **options)
    assert rollout.summary.policy_details["deterministic"] is False and len(set(episode.actions)) == 4


def test_statistics_and_a_vector_stack_are_applied_and_missing_statistics_are_refused():
    normaliser = VecNormalize(make_vec_env("Pendulum-v1"))
    model = trained(sb3.PPO, VecFrameStack(normaliser, 2))
    with pytest.raises(rollcast.InputError, match="statistics were not found"):
        run("Pendulum-v1", "agent.zip", episodes=1, max_steps=2)
    assert run("Pendulum-v1", "agent.zip", episodes=1, max_steps=2, policy_args={"statistics": "none"}).episodes == 1
    normaliser.save("vecnormalize.pkl")
    (episode,), _ = collect("Pendulum-v1", "agent.zip", count=1, max_steps=20)
    seen = np.concatenate([np.zeros((1, 3)), normaliser.normalize_obs(episode.observations[:-1])])
    assert episode.actions == pytest.approx(
        model.predict(np.hstack([seen[:-1], seen[1:]]), deterministic=True)[0], abs=1e-6
    )


@pytest.mark.slow
def test_stochastic_actions_follow_the_distribution_and_repeat():
    model = trained(sb3.PPO, "Pendulum-v1", policy_kwargs={"log_std_init": -1})
    episodes, rollout = collect("Pendulum-v1", "agent.zip", count=10, deterministic=False)
    noise = np.concatenate([e.actions - model.predict(e.observations[:-1], deterministic=True)[0] for e in episodes])
    assert (noise.mean(), noise.std()) == pytest.approx((0, math.exp(-1)), abs=0.03)
    assert ledger(run("Pendulum-v1", "agent.zip", episodes=10, deterministic=False, workers=2)) == ledger(
        rollout.folder
    )


def rewrite(**members):
    with zipfile.ZipFile("agent.zip") as archive:
        members = {name: archive.read(name) for name in archive.namelist()} | members
    with zipfile.ZipFile("agent.zip", "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)


def test_an_old_file_with_shared_layers_loads():
    model = trained(sb3.PPO, "Pendulum-v1", policy_kwargs={"net_arch": [8, 6]})
    weights, buffer = {}, io.BytesIO()
    for key, value in model.policy.state_dict().items():
        if "value_net.0" not in key:
            weights[key.replace("policy_net.0", "shared_net.0").replace("_net.2", "_net.0")] = value
    torch.save(weights, buffer)
    data = json.loads(zipfile.ZipFile("agent.zip").read("data"))
    data["policy_kwargs"] = {"net_arch": [8, {"pi": [6], "vf": [6]}], "sde_net_arch": None, "device": "cuda"}
    rewrite(data=json.dumps(data), **{"policy.pth": buffer.getvalue()})
    assert_agrees(model, collect("Pendulum-v1", "agent.zip", count=1, max_steps=9)[0])


def test_pickled_code_runs_only_when_trusted():
    class Custom(FlattenExtractor):
        pass

    class Trap:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    trained(sb3.PPO, "CartPole-v1", policy_kwargs={"features_extractor_class": Custom})
    with pytest.raises(rollcast.InputError, match="--trust-code"):
        run("CartPole-v1", "agent.zip")
    assert run("CartPole-v1", "agent.zip", episodes=2, trust_code=True).episodes == 2
    data = json.loads(zipfile.ZipFile("agent.zip").read("data"))
    data["policy_kwargs"][":serialized:"] = base64.b64encode(pickle.dumps({"net_arch": Trap()})).decode()
    rewrite(data=json.dumps(data))
    with pytest.raises(rollcast.InputError, match="--trust-code"):
        run("CartPole-v1", "agent.zip")
    assert not Path("ran").exists()


def test_the_wrong_environment_and_a_cut_off_file_are_named():
    trained(sb3.PPO, "CartPole-v1")
    with pytest.raises(rollcast.InputError, match="a policy for another environment"):
        run("Acrobot-v1", "agent.zip")
    Path("agent.zip").write_bytes(Path("agent.zip").read_bytes()[:5000])
    with pytest.raises(rollcast.InputError, match="is cut off"):
        run("CartPole-v1", "agent.zip")


@pytest.mark.parametrize(
    ("algorithm", "env", "policy"),
    [
        (sb3.PPO, "CartPole-v1", "MlpPolicy"),
        (sb3.SAC, "Pendulum-v1", "MlpPolicy"),
        (contrib.RecurrentPPO, "Pendulum-v1", "MlpLstmPolicy"),
    ],
)
@pytest.mark.slow
def test_a_model_in_memory_plays_as_its_zip_straight_after_training(algorithm, env, policy):
    model, options = trained(algorithm, env, policy), {"episodes": 5, "max_steps": 20}
    greedy, sampled = (ledger(run(env, "agent", deterministic=each, **options)) for each in (True, False))
    for form in (model, model.policy, functools.partial(model.predict, deterministic=True)):
        assert ledger(run(env, form, **options)) == greedy
    assert ledger(run(env, model.predict, workers=1, **options)) == sampled != greedy  # predict() samples by default
    if algorithm is not contrib.RecurrentPPO:
        assert_agrees(model, collect(env, lambda seen: model.predict(seen, deterministic=True), 2, max_steps=9)[0])


class Unsorted(gym.ObservationWrapper):
    def __init__(self):
        super().__init__(gym.make("Pendulum-v1"))
        parts = [("velocity", gym.spaces.Box(-8, 8, (1,))), ("angle", gym.spaces.Box(-1, 1, (2,)))]
        self.observation_space = gym.spaces.Dict(parts)

    def observation(self, observation):
        return {"velocity": observation[2:], "angle": observation[:2]}


def test_dict_keys_keep_their_order():
    model = trained(sb3.SAC, Unsorted(), "MultiInputPolicy")
    assert_agrees(model, collect(Unsorted, "agent.zip", count=1, max_steps=9)[0])


def test_statistics_of_a_whole_frame_stack():
    normaliser = VecNormalize(VecFrameStack(make_vec_env("Pendulum-v1"), 2))
    model = trained(sb3.PPO, normaliser)
    normaliser.save("vecnormalize.pkl")
    for policy in ("agent.zip", model):
        (episode,), _ = collect("Pendulum-v1", policy, count=1, max_steps=20)
        seen = np.concatenate([np.zeros((1, 3)), episode.observations[:-1]])
        stacks = normaliser.normalize_obs(np.hstack([seen[:-1], seen[1:]]))
        assert episode.actions == pytest.approx(model.predict(stacks, deterministic=True)[0], abs=1e-6)


ORDERED = "!!python/object/apply:collections.OrderedDict\n"
CONFIG, ARGS = ORDERED + "- - - policy\n    - MlpPolicy\n", ORDERED + "- - - env_kwargs\n    - g: 1.5\n"
UNRELATED = "env_kwargs: {g: 1.5}\nenv_wrapper: gymnasium.wrappers.FlattenObservation\n"
LAYOUTS = {
    "zoo": ({"agent/config.yml": CONFIG, "agent/args.yml": ARGS}, ["agent/config.yml", "agent/args.yml"]),
    "hub": (
        {"config.yml": CONFIG, "env_kwargs.yml": "g: 1.5", "train_eval_metrics.zip": ""},
        ["config.yml", "env_kwargs.yml"],
    ),
    "unrelated beside": ({"config.yml": UNRELATED}, None),
    "unrelated below": ({"dashboard/config.yml": UNRELATED}, None),
    "not even YAML": ({"config.yml": "{{ template }}: ["}, None),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_files_beside_an_agent_are_used_only_if_they_are_its_own(layout):
    trained(sb3.PPO, "Pendulum-v1")
    options, (files, used) = {"episodes": 2, "max_steps": 9}, LAYOUTS[layout]
    expected = ledger(run("Pendulum-v1", "agent.zip", env_args={"g": 1.5} if used else {}, **options))
    for name, text in files.items():
        Path("folder", name).parent.mkdir(parents=True, exist_ok=True)
        Path("folder", name).write_text(text)
    os.rename("agent.zip", "folder/agent.zip")
    summary = run("Pendulum-v1", "folder" if used else "folder/agent.zip", **options)
    assert ledger(summary) == expected and summary.policy_details.get("files") == used


@pytest.mark.skipif(not AGENTS.exists(), reason="needs the published agents in ../shared/data/agents")
def test_an_old_ars_file_acts_as_predict():
    path, model = AGENTS / "ars/CartPole-v1_1/CartPole-v1.zip", contrib.ARS("LinearPolicy", "CartPole-v1")
    weights = torch.load(io.BytesIO(zipfile.ZipFile(path).read("policy.pth")), "cpu", weights_only=True)
    model.set_parameters({"policy": weights}, exact_match=False)
    episodes, rollout = collect("CartPole-v1", path.parent, count=3)
    assert_agrees(model, episodes)
    assert rollout.summary["return"]["mean"] == 500


def test_a_device_in_the_policys_arguments_needs_no_trust_code():
    model = trained(sb3.PPO, "Pendulum-v1")
    data = json.loads(zipfile.ZipFile("agent.zip").read("data"))
    data["policy_kwargs"] = {":serialized:": base64.b64encode(pickle.dumps({"device": torch.device("cuda")})).decode()}
    rewrite(data=json.dumps(data))
    assert_agrees(model, collect("Pendulum-v1", "agent.zip", count=1, max_steps=9)[0])


def test_maskable_ppo_takes_masks_from_info_and_is_refused_without_any():
    taxi = max(name for name in gym.registry if name.startswith("Taxi-"))
    trained(contrib.MaskablePPO, ActionMasker(gym.make(taxi), lambda env: env.unwrapped.action_mask(env.unwrapped.s)))
    assert min(collect(taxi, "agent.zip", count=1, deterministic=False)[0][0].rewards) == -1  # an illegal move costs 10
    trained(contrib.MaskablePPO, ActionMasker(gym.make("Acrobot-v1"), lambda env: np.ones(3, bool)))
    with pytest.raises(rollcast.InputError, match=r"needs action masks.*ActionMasker"):
        run("Acrobot-v1", "agent.zip")


def test_a_subclasss_own_predict_is_played():
    class AlwaysRight(sb3.PPO):
        def predict(self, observation, **keywords):
            return np.array(1), None

    episodes, _ = collect("CartPole-v1", AlwaysRight("MlpPolicy", "CartPole-v1", n_steps=64), count=4)
    assert {action for episode in episodes for action in episode.actions.tolist()} == {1}


class FromMinusOne(gym.ActionWrapper):
    def __init__(self):
        super().__init__(gym.make("Acrobot-v1"))
        self.action_space = gym.spaces.Discrete(4, start=-1)

    def action(self, action):
        return action % 3


def test_a_discrete_space_with_a_start_gets_predicts_actions():
    model = sb3.PPO("MlpPolicy", FromMinusOne(), seed=0)
    model.policy.action_net.bias.data[3] = -99  # the library would give 3, which the space lacks
    model.save("agent.zip")
    assert_agrees(model, collect(FromMinusOne, "agent.zip", count=2, max_steps=20)[0])


def test_an_agent_is_refused_on_a_space_with_other_bounds():
    sb3.PPO("MlpPolicy", "Pendulum-v1").save("agent.zip")
    with pytest.raises(rollcast.InputError, match="a policy for another environment"):
        run(lambda: gym.wrappers.RescaleAction(gym.make("Pendulum-v1"), -1, 1), "agent.zip")


def test_a_live_model_is_evaluated_with_its_current_statistics():
    normaliser = VecNormalize(make_vec_env("Pendulum-v1"))
    model, options = sb3.PPO("MlpPolicy", normaliser, seed=0), {"workers": 0, "best": 0, "max_steps": 20}
    with rollcast.Rollout("Pendulum-v1", model, **options) as rollout:
        normaliser.obs_rms.mean += 3
        rollout.set_weights(model.policy.state_dict())
        assert_agrees(model, list(rollout.episodes(2)), normaliser.normalize_obs)


def test_statistics_under_a_name_of_their_own_are_used_or_asked_for():
    normaliser = VecNormalize(make_vec_env("Pendulum-v1"))
    model = trained(sb3.PPO, normaliser)
    normaliser.save("stats.pickle")
    with pytest.raises(rollcast.InputError, match=r"stats\.pickle.*statistics=FILE"):
        run("Pendulum-v1", "agent.zip")
    VecNormalize(make_vec_env("Acrobot-v1")).save("other.pkl")
    with pytest.raises(rollcast.InputError, match=r"statistics are for observations of shape \(6,\)"):
        run("Pendulum-v1", "agent.zip", policy_args={"statistics": "other.pkl"})
    Path("stats.pickle").rename("agent_vecnormalize.pkl")
    assert_agrees(model, collect("Pendulum-v1", "agent.zip", count=1, max_steps=20)[0], normaliser.normalize_obs)


def test_a_subclass_of_a_maskable_policy_gets_its_masks():
    class Mine(contrib.ppo_mask.MlpPolicy):
        pass

    def masked():
        return ActionMasker(gym.make("Acrobot-v1"), lambda env: np.arange(3) == 1)

    episodes, _ = collect(masked, contrib.MaskablePPO(Mine, masked(), seed=0).policy, count=2, max_steps=50)
    assert {action for episode in episodes for action in episode.actions.tolist()} == {1}


def test_a_policy_classs_own_distribution_is_played():
    class Contrary(sb3.ppo.MlpPolicy):
        def get_distribution(self, obs):
            return self.action_dist.proba_distribution(-super().get_distribution(obs).distribution.logits)

    model = sb3.PPO(Contrary, "CartPole-v1", seed=0)
    assert_agrees(model, collect("CartPole-v1", model, count=2)[0])


def test_a_stack_that_latency_would_thin_out_is_refused_with_a_way_forward():
    trained(sb3.PPO, VecFrameStack(make_vec_env("Pendulum-v1"), 2))
    play = functools.partial(run, "Pendulum-v1", "agent.zip", episodes=2, max_steps=10)
    stacking = ["StackFrames(size=2, axis=-1, join=True, padding='zero')"]
    with pytest.raises(rollcast.InputError, match="StackFrames"):
        play(latency=2)
    assert ledger(play(latency=1, wrappers=stacking)) == ledger(play(latency=1))
    assert play(latency=2, wrappers=stacking).episodes == 2
