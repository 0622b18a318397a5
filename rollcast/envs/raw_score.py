"""Records the raw score under training wrappers that clip rewards or end an episode at a lost life."""

from collections.abc import Iterator
from typing import Any, SupportsFloat

import gymnasium as gym
import numpy as np

from rollcast.core.arrays import as_array
from rollcast.standalone.raw_score import LIFE_WRAPPER, RAW_RETURN, SCORE_MARKERS

Env = gym.Env[Any, Any]
Step = tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]


class _RewardSum(gym.Wrapper[Any, Any, Any, Any]):
    """Adds up the rewards beneath the wrappers that change them."""

    total = 0.0
    over = False

    def reset(self, **keywords: Any) -> tuple[Any, dict[str, Any]]:
        self.total, self.over = 0.0, False
        return self.env.reset(**keywords)

    def step(self, action: Any) -> Step:
        result = self.env.step(action)
        self.total += float(as_array(result[1]).sum(dtype=np.float64))
        self.over = result[2] or result[3]
        return result


class _WholeGame(gym.Wrapper[Any, Any, Any, Any]):
    """Plays on to the game's end where a wrapper would stop at a lost life, and reports the raw score."""

    def __init__(self, env: Env, reward_sum: _RewardSum, lives: list[Any]) -> None:
        super().__init__(env)
        self._reward_sum, self._lives = reward_sum, lives

    def reset(self, **keywords: Any) -> tuple[Any, dict[str, Any]]:
        for wrapper in self._lives:
            wrapper.was_real_done = True  # or a game cut short would carry on into this episode
        return self.env.reset(**keywords)

    def step(self, action: Any) -> Step:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if terminated and self._lives and not (truncated or self._reward_sum.over):
            observation, _ = self.env.reset()  # such wrappers go on to the next life
            terminated = False
        info = {RAW_RETURN: self._reward_sum.total, **info}  # a score from further inside takes precedence
        return observation, reward, terminated, truncated, info


SCORE_WRAPPERS = (_RewardSum, _WholeGame)


def _wrappers(env: Env) -> Iterator[gym.Wrapper[Any, Any, Any, Any]]:
    while isinstance(env, gym.Wrapper):
        yield env
        env = env.env


def with_raw_score(env: Env) -> Env:
    """The environment, playing whole games and reporting their raw score in `info`."""
    chain = list(_wrappers(env))
    for wrapper in chain:
        if isinstance(wrapper, gym.wrappers.AtariPreprocessing):
            wrapper.terminal_on_life_loss = False
    marked = [wrapper for wrapper in chain if type(wrapper).__name__.startswith((*SCORE_MARKERS, LIFE_WRAPPER))]
    if not marked:
        return env
    reward_sum = marked[-1].env = _RewardSum(marked[-1].env)
    lives = [wrapper for wrapper in marked if type(wrapper).__name__.startswith(LIFE_WRAPPER)]
    return _WholeGame(env, reward_sum, lives)
