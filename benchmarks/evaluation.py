"""A Stable-Baselines3 PPO agent's `.zip` in Rollcast, beside `evaluate_policy` on 1 and on 16 environments."""

import sys
import time

from contestants import steady_rate
from measure import ratios, run_script, spread

EPISODES = {"CartPole-v1": 40_000, "LunarLander-v3": 3000}  # about five seconds of Rollcast


def measure(name, contestant):
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy

    import rollcast

    model = PPO("MlpPolicy", name, seed=0)
    if contestant == "rollcast":
        model.save("agent.zip")
        rollcast.run(name, "agent.zip", episodes=EPISODES[name], best=0, out="run")
        return steady_rate(rollcast.open("run").rows())
    envs = make_vec_env(name, int(contestant))
    for episodes in (16, EPISODES[name] // (20 if contestant == "1" else 4)):
        began = time.perf_counter()
        lengths = evaluate_policy(model, envs, episodes, return_episode_rewards=True)[1]
    return sum(lengths) / (time.perf_counter() - began)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        print("RESULT", measure(*sys.argv[1:]))
    else:
        for env in EPISODES:
            rounds = [[run_script("evaluation.py", env, who) for who in ("rollcast", "1", "16")] for _ in range(3)]
            ours, one, sixteen = zip(*rounds, strict=True)
            print(f"{env}: {spread(ratios(ours, one), 1)} times one environment,", end=" ")
            print(f"{spread(ratios(ours, sixteen), 1)} times 16")
