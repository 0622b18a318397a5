"""Q-learning opens a combination lock of 20 digits with a curriculum, and never without one.

A wrong digit ends the episode, and only the last right one is rewarded. So chance finds a reward once in 3**20 tries.
The curriculum starts episodes near the end, and moves their start back as they succeed.

python examples/curriculum.py
"""

import gymnasium as gym
import numpy as np

import rollcast

DIGITS, CHOICES = 20, 3


class Lock(gym.Env):
    """The observation is how many digits are right so far. `options` may say how many begin so."""

    observation_space, action_space = gym.spaces.Discrete(DIGITS + 1), gym.spaces.Discrete(CHOICES)

    def __init__(self, secret=0):
        self.combination = np.random.default_rng(secret).integers(CHOICES, size=DIGITS)

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.place = (options or {}).get("start", 0)
        return self.place, {}

    def step(self, action):
        is_right = action == self.combination[self.place]
        self.place += int(is_right)
        is_open = self.place == DIGITS
        return self.place, float(is_open), is_open or not is_right, False, {"is_success": is_open}


class Greedy:
    """Takes the action with the highest value, and any of them where several tie."""

    def __init__(self, observation_space, action_space):
        self.values = np.zeros((DIGITS + 1, CHOICES))

    def set_weights(self, values):
        self.values = values

    def act(self, observations, context):
        noise = [
            context.rngs[row].random(CHOICES) if active else [0] * CHOICES for row, active in enumerate(context.active)
        ]
        return (self.values[observations] + 1e-9 * np.array(noise)).argmax(axis=1)


def train(seed, with_curriculum, fragments=80):
    """Gives the success rate from the true start."""
    values, start = np.zeros((DIGITS + 1, CHOICES)), DIGITS - 1 if with_curriculum else 0
    with rollcast.Rollout(Lock, Greedy, env_args={"secret": seed}, seed=seed, max_lag=0, workers=0, best=0) as rollout:
        rollout.set_cases([{"name": f"start {start}", "options": {"start": start}}])
        for fragment in rollout.fragments(length=20, batch=16, count=fragments):
            following = np.where(fragment.terminated, 0, values[fragment.next_observations].max(axis=-1))
            values[fragment.observations, fragment.actions] = fragment.rewards + 0.99 * following
            rollout.set_weights(values)
            ended = fragment.terminated & (fragment.cases == f"start {start}")
            if start and ended.any() and fragment.rewards[ended].mean() > 0.8:
                start -= 1
                rollout.set_cases([{"name": f"start {start}", "options": {"start": start}}])
        return rollout.evaluate(20, best=0).success_rate


def main(seeds=(0, 1, 2)):
    rates = {name: [train(seed, name == "with") for seed in seeds] for name in ("with", "without")}
    for name, own in rates.items():
        print(f"Success {name} the curriculum, for each seed: {', '.join(f'{rate:.0%}' for rate in own)}")
    return rates


if __name__ == "__main__":
    main()
