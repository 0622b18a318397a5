"""The random policy, and the adapter for a plain function."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from rollcast.core.layout import ActionLayout, Layout, MisfitError
from rollcast.core.records import Array
from rollcast.policies.interface import Context, RowError


class RandomPolicy:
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


class FunctionPolicy:
    """Calls `function(observation)` for each active row."""

    def __init__(self, function: Callable[[Any], Any], observation_space: Space[Any], action_space: Space[Any]) -> None:
        self._function = function
        self._observations = Layout(observation_space)
        self._actions = ActionLayout(action_space)
        self._padding = self._actions.split(self._actions.blank(1))[0]

    def act(self, observations: Any, context: Context) -> Any:
        actions = [self._padding] * len(context.active)
        for row in context.active.nonzero()[0].tolist():
            observation = self._observations.row(observations, row)
            try:
                actions[row] = self._snapshot(self._function(observation))
            except Exception as error:
                raise RowError(row) from error
        return actions

    def _snapshot(self, action: Any) -> Any:
        """A copy in the space's shape: the function may fill the same array for the next row."""
        layout = self._actions
        if type(action) is int and type(self._padding) is int:
            return action
        if layout.nested:
            return layout.split(layout.pack([copy.deepcopy(action)], np.ones(1, bool)))[0]
        array = np.array(action)
        if array.shape != layout.shape and not array.size == np.size(self._padding) == 1:
            raise MisfitError(
                f"The policy's action has shape {array.shape}, but {layout.space} needs {layout.shape}. "
                "Is it a policy for another environment?"
            )
        return array.reshape(layout.shape)
