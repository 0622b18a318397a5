"""RLlib trains and acts in a process of its own, since it may start a stock Ray."""

import os
import subprocess
import sys

import numpy as np
import pytest
from helpers import collect, ledger, run

import rollcast

pytestmark = pytest.mark.slow
TRAINING = """import sys, numpy as np
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.connectors.env_to_module import MeanStdFilter
for name, env, has_filter in (("filtered", "Pendulum-v1", True), ("recurrent", "CartPole-v1", False)):
    config = PPOConfig().environment(env).debugging(seed=0).training(train_batch_size_per_learner=256, num_epochs=1)
    connector = (lambda *given, **named: MeanStdFilter()) if has_filter else None
    config.env_runners(num_env_runners=0, env_to_module_connector=connector)
    config.rl_module(model_config={"fcnet_hiddens": [16], "use_lstm": not has_filter, "max_seq_len": 8})
    algorithm = config.build_algo()
    algorithm.train()
    algorithm.save_to_path(f"{sys.argv[1]}/{name}")
    runner, played = algorithm.env_runner, {}
    for connector in runner._env_to_module.connectors:
        connector._update_stats = False
    while sum(map(len, played.values())) < 1000:  # its own runner's episodes, from seeds that Rollcast can repeat
        runner._seed, runner._needs_initial_reset = len(played), True
        (episode,) = runner.sample(num_episodes=1, explore=False)
        played[str(len(played))] = np.array(episode.get_rewards())
    np.savez(f"{sys.argv[1]}/{name}.npz", **played)
"""


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rllib")
    (folder / "ray_bootstrap_config.yaml").write_text("{}")  # so that no cloud metadata address is asked
    variables = {"HOME": str(folder), "RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    subprocess.run([sys.executable, "-c", TRAINING, folder], env=os.environ | variables, check=True)
    return folder


@pytest.mark.parametrize(("name", "env"), [("filtered", "Pendulum-v1"), ("recurrent", "CartPole-v1")])
def test_a_checkpoint_plays_the_episodes_of_rllibs_own_runner(trained, name, env):
    theirs = np.load(trained / f"{name}.npz")
    options = {"trust_code": True, "cases": [{"name": "a", "seed": 0}]}
    episodes, _ = collect(env, trained / name, len(theirs), **options)
    for episode in episodes:
        assert episode.rewards == pytest.approx(theirs[str(episode.seed)], rel=1e-5)


def test_a_module_plays_with_its_checkpoints_filter_or_is_refused(trained):
    from ray.rllib.core.rl_module.rl_module import RLModule

    inner, options = "learner_group/learner/rl_module/default_policy", {"episodes": 2, "trust_code": True}
    whole = ledger(run("Pendulum-v1", trained / "filtered", **options))
    assert ledger(run("Pendulum-v1", trained / "filtered" / inner, **options)) == whole
    with pytest.raises(rollcast.InputError, match="whole checkpoint"):
        run("Pendulum-v1", RLModule.from_checkpoint(trained / "filtered" / inner), episodes=2)
    module = RLModule.from_checkpoint(trained / "recurrent" / inner)
    assert ledger(run("CartPole-v1", module, episodes=2)) == ledger(
        run("CartPole-v1", trained / "recurrent", **options)
    )
    with pytest.raises(rollcast.InputError, match="--trust-code"):
        run("Pendulum-v1", trained / "filtered")


def test_a_checkpoint_plays_alike_when_it_is_served(trained):
    words = [sys.executable, "-m", "rollcast", "serve", trained / "recurrent", "--trust-code", "--port=0"]
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as server:
        try:
            address = next(line.split()[-1] for line in server.stderr if "ws://" in line)
            served = run("CartPole-v1", address, episodes=6)
        finally:
            server.terminate()
    assert ledger(served) == ledger(run("CartPole-v1", trained / "recurrent", episodes=6, trust_code=True))
