"""The random policy."""

import copy
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rollcast.core.actions import ActionLayout
from rollcast.core.records import Array
from rollcast.policies.interface import Context, HoldsRandomness


class RandomPolicy(HoldsRandomness):
    """Uniform actions from each episode's own generator, drawn a block at a time."""

    respects_active = True

    def __init__(self, observation_space: Space[Any], action_space: Space[Any]) -> None:
        self._space = copy.deepcopy(action_space)
        self._layout = ActionLayout(action_space)
        bounded = isinstance(action_space, spaces.Box) and action_space.is_bounded()
        self._uniform = bounded and np.issubdtype(self._layout.dtype, np.floating)
        self._block = 64 if self._uniform or isinstance(action_space, spaces.Discrete) else 1
        self._drawn = self._used = self._rows = np.empty(0, int)

    def act(self, observations: Any, context: Context) -> Any:
        if len(self._rows) != (rows := len(context.active)):
            self._rows, self._used = np.arange(rows), np.zeros(rows, int)
            self._drawn = np.stack([self._layout.blank(self._block)] * rows)
        self._used += context.active
        self._used %= self._block
        self._used[context.first] = 0
        for row in ((self._used == 0) & context.active).nonzero()[0].tolist():
            self._drawn[row] = self._draw(context.rngs[row])
        return self._layout.tree(self._drawn[self._rows, self._used])

    def reseed(self, row: int, seed: int) -> None:
        self._used[row : row + 1] = self._block - 1  # so that the next step draws a new block

    def _draw(self, rng: np.random.Generator) -> Array:
        space: Any = self._space
        if isinstance(space, spaces.Discrete):
            return (rng.random(self._block) * int(space.n)).astype(np.int64) + int(space.start)
        if self._uniform:
            return np.asarray(rng.uniform(space.low, space.high, (self._block, *space.shape)))
        space.seed(int(rng.integers(2**31)))
        block = self._layout.blank(1)
        self._layout.put(block, 0, space.sample())
        return block
