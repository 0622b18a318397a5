"""PettingZoo environments and policies, and a plain loop that needs no Rollcast."""

from collections import defaultdict

import numpy as np
from gymnasium import spaces
from pettingzoo import ParallelEnv


class Relay(ParallelEnv):
    """`runner_0` leaves after step 3. `runner_1` and `judge`, which has other spaces, join at steps 2 and 1."""

    metadata = {"render_modes": ["rgb_array"]}
    possible_agents = ["runner_0", "judge", "runner_1"]
    JOINS = {"runner_0": 0, "judge": 1, "runner_1": 2}

    def __init__(self, render_mode=None):
        self.render_mode = render_mode

    def observation_space(self, agent):
        if agent == "judge":
            return spaces.Dict(time=spaces.Box(0, 99, (1,)))
        return spaces.Box(0, 9999, (3,))

    def action_space(self, agent):
        return spaces.Box(-1, 1, (2,)) if agent == "judge" else spaces.Discrete(5, start=1)

    def observe(self, agent):
        if agent == "judge":
            return {"time": np.array([self.time], np.float32)}
        return np.array([self.key, self.time, int(agent[-1])], np.float32)

    def reset(self, seed=None, options=None):
        self.key, self.time, self.agents = seed % 9973, 0, ["runner_0"]
        return {"runner_0": self.observe("runner_0")}, {"runner_0": {"time": 0}}

    def step(self, actions):
        assert actions.keys() == set(self.agents)
        self.time += 1
        present = self.agents + [agent for agent, time in self.JOINS.items() if time == self.time]
        rewards = {agent: float(np.sum(action)) + self.key / 10_000 for agent, action in actions.items()}
        terminations = {agent: self.time == (3 if agent == "runner_0" else 5 + self.key % 4) for agent in present}
        self.agents = [agent for agent in present if not terminations[agent]]
        infos = {agent: {"time": self.time, "is_success": agent != "judge" or self.key % 2 == 0} for agent in present}
        return (
            {agent: self.observe(agent) for agent in present},
            rewards,
            terminations,
            dict.fromkeys(present, False),
            infos,
        )

    def render(self):
        return np.full((32, 32, 3), 20 * self.time + 20, np.uint8)


def plain_episode(env, seed, act):
    """Each agent's steps, and the episode's length. `act` takes an agent and what it sees."""
    observations, _ = env.reset(seed=seed)
    steps, length = defaultdict(list), 0
    while env.agents:
        actions = {agent: act(agent, observations[agent]) for agent in env.agents}
        before, (observations, rewards, *_) = observations, env.step(actions)
        length += 1
        for agent, action in actions.items():
            steps[agent].append((before[agent], action, rewards[agent], observations[agent]))
    return steps, length


def head_for_the_first(observation):
    """For MPE: along the larger part of the way to the first landmark."""
    x, y = observation[4:6]
    return (2 if x > 0 else 1) if abs(x) > abs(y) else (4 if y > 0 else 3)
