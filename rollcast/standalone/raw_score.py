"""Finds an episode's true score beneath wrappers that change its rewards."""

from __future__ import annotations

from typing import Any

import numpy as np

from .errors import UsageError
from .objects import layers

RAW_RETURN = "rollcast_raw_return"
# By name, since Stable-Baselines3, CleanRL and others each have their own copy. A monitor marks
# the place where its author wants the score measured.
SCORE_MARKERS = ("ClipReward", "NormalizeReward", "Monitor", "RecordEpisodeStatistics")
LIFE_WRAPPER = "EpisodicLife"


class RewardSum:
    """Stands in for the layer beneath such a wrapper, in any version of Gym, and adds up its rewards."""

    def __init__(self, env: Any) -> None:
        self.env, self.total = env, 0.0

    def __getattr__(self, name: str) -> Any:
        return getattr(self.env, name)

    def reset(self, **keywords: Any) -> Any:
        self.total = 0.0
        return self.env.reset(**keywords)

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        self.total += float(np.sum(result[1], dtype=np.float64))
        return result


def insert_reward_sum(env: Any) -> RewardSum | None:
    """None where no wrapper changes the score."""
    wrappers = layers(env)[:-1]
    for wrapper in wrappers:
        if type(wrapper).__name__.startswith(LIFE_WRAPPER) or vars(wrapper).get("terminal_on_life_loss"):
            raise UsageError(
                "The environment ends an episode at each lost life, so returns would not be whole-game scores. "
                "Remove its EpisodicLife wrapper, or switch off terminal_on_life_loss."
            )
    marked = [wrapper for wrapper in wrappers if type(wrapper).__name__.startswith(SCORE_MARKERS)]
    if not marked:
        return None
    reward_sum = marked[-1].env = RewardSum(marked[-1].env)
    return reward_sum
