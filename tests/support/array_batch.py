"""A kind of EnvBatch that is no Gymnasium environment: `toys.Counter`'s episodes, kept in arrays."""

import numpy as np
from toys import Counter, colour_for, length_for

from rollcast import EnvBatch, EpisodeEnd


class ArrayCounter:
    def __init__(self, fails_at=None):
        self.fails_at = fails_at


class ArrayBatch(EnvBatch):
    def __init__(self, spec, render=False):
        super().__init__(spec, render)
        self.tasks = [ArrayCounter(**self.env_args_for(0))] * self.group.width
        self.bonuses = np.zeros(self.group.width)
        self.set_spaces((Counter.observation_space, Counter.action_space))
        self.keys, self.times = np.zeros((2, self.group.width), np.int64)

    def reset(self, slot, seed, index):
        self.keys[slot], self.times[slot] = seed, 0
        self.tasks[slot] = ArrayCounter(**self.env_args_for(index))
        self.bonuses[slot] = (self.options_for(index) or {}).get("bonus", 0)
        self.observation_layout.put(self.observations, slot, (seed >> 16, seed & 0xFFFF, 0))
        self.infos[slot] = {"t": 0}

    def step(self, active, actions):
        slots, rewards, ends = np.flatnonzero(active).tolist(), np.zeros(self.group.width), []
        self.times[slots] += 1
        self.observations[slots, 2] = self.times[slots]
        rewards[slots] = self.keys[slots] % 1009 / 1009 + actions[slots] / 8 + self.bonuses[slots]
        for slot in slots:
            time = int(self.times[slot])
            self.infos[slot] = {"t": time}
            terminated, truncated = time == length_for(int(self.keys[slot])), time == self.group.max_steps
            if time == self.tasks[slot].fails_at:
                ends.append(EpisodeEnd(slot, False, False, ValueError("broken")))
            elif terminated or truncated:
                ends.append(EpisodeEnd(slot, terminated, truncated))
        return rewards, ends

    def render(self, slot, final, args):
        return np.full((32, 48, 3), colour_for(int(self.keys[slot]), int(self.times[slot])), np.uint8)
