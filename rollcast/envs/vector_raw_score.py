"""Records the raw score where a vector environment clips or normalises its rewards."""

from typing import Any

import numpy as np
from gymnasium.vector import SyncVectorEnv, VectorEnv, VectorWrapper

from rollcast.envs.raw_score import with_raw_score
from rollcast.standalone.raw_score import RAW_RETURN, SCORE_MARKERS


class _RawScores(VectorWrapper):
    """Adds up each row's rewards, and puts the totals so far in `info`."""

    def __init__(self, env: VectorEnv[Any, Any, Any]) -> None:
        super().__init__(env)
        self._totals = np.zeros(env.num_envs)

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        self._totals[(options or {}).get("reset_mask", slice(None))] = 0
        return self.env.reset(seed=seed, options=options)

    def step(self, actions: Any) -> Any:
        observations, rewards, terminated, truncated, info = self.env.step(actions)
        self._totals += np.reshape(rewards, (len(self._totals), -1)).sum(axis=1)
        info = info | {RAW_RETURN: self._totals.copy()}
        self._totals[np.logical_or(terminated, truncated)] = 0
        return observations, rewards, terminated, truncated, info


def with_raw_scores(env: VectorEnv[Any, Any, Any]) -> VectorEnv[Any, Any, Any]:
    """The vector environment, reporting each episode's raw score in `info`."""
    layer, innermost_marker = env, None
    while isinstance(layer, VectorWrapper):
        if type(layer).__name__.startswith(SCORE_MARKERS):
            innermost_marker = layer
        layer = layer.env
    if isinstance(layer, SyncVectorEnv):
        singles, layer.envs = layer.envs, [with_raw_score(each) for each in layer.envs]
        if layer.envs != singles:  # they report their own scores, from further inside
            return env
    if innermost_marker:
        innermost_marker.env = _RawScores(innermost_marker.env)
    return env
