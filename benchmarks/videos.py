"""The best 3 of 1,000 LunarLander episodes, beside Gymnasium's RecordVideo on all of them (timed on a sample)."""

import subprocess
import sys
import time

from measure import HERE, run_script, spread
from peer_envs import python_for

EPISODES, SAMPLE = 1000, 12
EXAMPLES = HERE.parent / "examples"


def record_video():
    import gymnasium as gym

    sys.path.append(str(EXAMPLES))
    from lander import Pilot

    env = gym.wrappers.RecordVideo(gym.make("LunarLander-v3", render_mode="rgb_array"), "videos", lambda episode: True)
    pilot, began = Pilot(None, None), time.perf_counter()
    for seed in range(SAMPLE):
        observation, over = env.reset(seed=seed)[0], False
        while not over:
            observation, _, *ends, _ = env.step(pilot.act(observation[None], None)[0])
            over = any(ends)
    env.close()
    return (time.perf_counter() - began) * EPISODES / SAMPLE


def rollcast_whole_command():
    began = time.perf_counter()
    arguments = ["run", "LunarLander-v3", "--policy", f"{EXAMPLES}/lander.py:Pilot", "--episodes", str(EPISODES)]
    subprocess.run([sys.executable, "-m", "rollcast", *arguments], check=True)
    return time.perf_counter() - began


if __name__ == "__main__":
    if len(sys.argv) > 1:
        print("RESULT", globals()[sys.argv[1]]())
    else:
        python = python_for("record_video")
        rounds = [
            (run_script("videos.py", "record_video", python=python), run_script("videos.py", "rollcast_whole_command"))
            for _ in range(3)
        ]
        theirs, ours = zip(*rounds, strict=True)
        print(f"RecordVideo {spread(theirs, 0)} s; Rollcast, with Ray's start and end, {spread(ours, 1)} s")
        print(f"{spread([a / b for a, b in rounds], 0)} times faster")
