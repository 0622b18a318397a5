"""Run by other interpreters, with no Rollcast: `plain_loops.py FUNCTION JSON OUT` saves what a function returns."""

import json
import sys

import numpy as np


def robosuite_lift(seeds, steps):
    """robosuite renders its camera at every step, and the policy reads it at every fourth."""
    import robosuite

    env = robosuite.make(
        "Lift", robots="Panda", horizon=steps, reward_shaping=True, camera_heights=64, camera_widths=64
    )
    returns, videos = [], []
    for seed in seeds:
        np.random.seed(seed)
        if hasattr(env, "rng"):
            env.rng.bit_generator.state = np.random.default_rng(seed).bit_generator.state
        observation, total = env.reset(), 0.0
        frames = [observation["agentview_image"][::-1]]
        for step in range(steps):
            if step % 4 == 0:
                action = towards_the_cube(observation, frames[-1])
            observation, reward, _, _ = env.step(action)
            frames.append(observation["agentview_image"][::-1])
            total += reward
        returns.append(total)
        videos.append(frames)
    return {"returns": returns, "videos": videos}


def towards_the_cube(observation, image):
    gap = observation["cube_pos"] - observation["robot0_eef_pos"]
    return np.array([*np.clip(8 * gap, -1, 1), 0, 0, 0.3 * (image[:32].mean() < image[32:].mean()), -1])


def safety_point(seeds, steps, video_seed):
    import safety_gymnasium

    env = safety_gymnasium.make("SafetyPointGoal1-v0", render_mode="rgb_array", camera_name="fixednear")
    returns, costs, frames = [], [], []
    for seed in seeds:
        observation, total, cost = env.reset(seed=seed)[0], 0.0, 0.0
        for step in range(steps):
            if seed == video_seed and step % 50 == 0:
                frames.append(env.render())
            observation, reward, step_cost, *_ = env.step(towards_hazards(observation))
            total, cost = total + reward, cost + step_cost
        returns.append(total)
        costs.append(cost)
    return {"returns": returns, "costs": costs, "frames": frames}


def towards_hazards(observation):
    direction = observation[28:44].argmax()
    return np.array([1.0 if direction in (0, 15) else 0.0, 1.0 if direction < 8 else -1.0])


def sway(name):
    size = {"Reacher-v5": 2, "Hopper-v5": 3}[name]
    return lambda observation: np.sin(40 * observation[:size]).astype(np.float32)


def swaying_returns(name, seeds):
    import gymnasium

    env, policy, returns = gymnasium.make(name), sway(name), []
    for seed in seeds:
        observation, total, ends = env.reset(seed=seed)[0], 0.0, ()
        while not any(ends):
            observation, reward, *ends, _ = env.step(policy(observation))
            total += reward
        returns.append(total)
    return {"returns": returns}


def lerobot_frames(root):
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    dataset = LeRobotDataset("local/export", root=root, video_backend="pyav")
    frames = [dataset[number] for number in range(len(dataset))]
    return {name: [np.asarray(frame[name]) for frame in frames] for name in frames[0]}


def lerobot_means_without_episode_0(root):
    from lerobot.datasets.dataset_tools import delete_episodes
    from lerobot.datasets.lerobot_dataset import LeRobotDataset

    fewer = delete_episodes(
        LeRobotDataset("local/export", root=root, video_backend="pyav"), [0], f"{root}-fewer", "local/fewer"
    )
    return {name: each["mean"] for name, each in fewer.meta.stats.items()}


if __name__ == "__main__":
    np.savez(sys.argv[3], **globals()[sys.argv[1]](**json.loads(sys.argv[2])))
