"""A Stable-Baselines3 PPO agent's `.zip` in Rollcast, beside `evaluate_policy` on 1 and on 16 environments."""

import sys
import time

from contestants import steady_rate
from measure import ratios, run_script, spread

STEPS = {"CartPole-v1": 600_000, "LunarLander-v3": 200_000}  # a few seconds of Rollcast


def measure(name, contestant):
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy

    import rollcast

    model = PPO("MlpPolicy", name, seed=0)
    if contestant == "rollcast":
        model.save("agent.zip")
        rollcast.run(name, "agent.zip", steps=STEPS[name], best=0, out="run")
        return steady_rate(rollcast.open("run").rows())
    envs = make_vec_env(name, int(contestant))
    typical = sum(evaluate_policy(model, envs, 16, return_episode_rewards=True)[1]) / 16
    episodes, began = int(STEPS[name] / (40 if contestant == "1" else 4) / typical), time.perf_counter()
    lengths = evaluate_policy(model, envs, episodes, return_episode_rewards=True)[1]
    return sum(lengths) / (time.perf_counter() - began)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        print("RESULT", measure(*sys.argv[1:]))
    else:
        for env in STEPS:
            rounds = [[run_script("evaluation.py", env, who) for who in ("rollcast", "1", "16")] for _ in range(3)]
            ours, one, sixteen = zip(*rounds, strict=True)
            print(f"{env}: {spread(ratios(ours, one), 1)} times one environment,", end=" ")
            print(f"{spread(ratios(ours, sixteen), 1)} times 16")
