"""Records whole games and their raw scores, under wrappers and engines that clip rewards or end at a lost life."""

import copy
import re
from collections.abc import Mapping
from typing import Any, NamedTuple, SupportsFloat

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv, VectorWrapper

from rollcast.data.groups import Group
from rollcast.errors import InputError
from rollcast.standalone.any_api import LIFE_WRAPPER, RAW_RETURN, SCORE_MARKERS, AddsUpRewards, RewardSum
from rollcast.standalone.objects import layers
from rollcast.standalone.private import TIME_LIMIT_ATTRIBUTE, id_time_limits, lift_time_limits, own_step_limit

ENDED_AT_LIVES = "rollcast_ended_at_lives"
Env = gym.Env[Any, Any]
Step = tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]


class _RewardSum(AddsUpRewards, gym.Wrapper[Any, Any, Any, Any]):
    """For Gymnasium's own wrappers, which also set attributes through their chain."""


class LostLife(NamedTuple):
    """What the wrappers gave between two lives, and a whole game leaves out."""

    final_observation: Any
    reset_info: dict[str, Any]


class _WholeGame(gym.Wrapper[Any, Any, Any, Any]):
    """Plays on to the game's end where a wrapper would stop at a lost life, and reports the raw score."""

    def __init__(self, env: Env, reward_sum: AddsUpRewards, lives: list[Any]) -> None:
        super().__init__(env)
        self._reward_sum, self.lives = reward_sum, lives
        self.lost_life: LostLife | None = None  # for `make_vec` to take

    def reset(self, **keywords: Any) -> tuple[Any, dict[str, Any]]:
        for wrapper in self.lives:
            wrapper.was_real_done = True  # or a game cut short would carry on into this episode
        return self.env.reset(**keywords)

    def step(self, action: object) -> Step:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if terminated and self.lives and not (truncated or self._reward_sum.over):
            final_observation, terminated = copy.deepcopy(observation), False
            observation, reset_info = self.env.reset()  # such wrappers go on to the next life
            self.lost_life = LostLife(final_observation, reset_info)
        info = {RAW_RETURN: self._reward_sum.total, **info}  # a score from further inside takes precedence
        return observation, reward, terminated, truncated, info


SCORE_WRAPPERS = (_RewardSum, _WholeGame)


def with_raw_score(env: Env) -> Env:
    """The environment, playing whole games and reporting their raw score in `info`."""
    chain = layers(env)[:-1]
    for wrapper in chain:
        if isinstance(wrapper, gym.wrappers.AtariPreprocessing):
            vars(wrapper).setdefault(ENDED_AT_LIVES, wrapper.terminal_on_life_loss)
            wrapper.terminal_on_life_loss = False
    marked = [wrapper for wrapper in chain if type(wrapper).__name__.startswith((*SCORE_MARKERS, LIFE_WRAPPER))]
    if not marked:
        return env
    inner = marked[-1].env
    reward_sum = marked[-1].env = _RewardSum(inner) if isinstance(inner, gym.Env) else RewardSum(inner)
    lives = [wrapper for wrapper in marked if type(wrapper).__name__.startswith(LIFE_WRAPPER)]
    return _WholeGame(env, reward_sum, lives)


def game_with_lives(env: object) -> _WholeGame | None:
    """The layer that has each `lost_life`, for a caller who must be told of them."""
    if any(getattr(each, "__dict__", {}).get(ENDED_AT_LIVES) for each in layers(env)):
        raise InputError(
            "With terminal_on_life_loss, no game would be played to its end and get its score. Leave that out, and use "
            "Stable-Baselines3's EpisodicLifeEnv, which ends an episode at each lost life but goes on with the game."
        )
    return next((each for each in layers(env) if isinstance(each, _WholeGame) and each.lives), None)


class RawScores(VectorWrapper):
    """Adds up each row's rewards, and puts the totals so far in `info`."""

    def __init__(self, env: Any, reward_key: str = "") -> None:
        """`reward_key` is where `info` has the raw rewards, as in EnvPool's Atari games, which clip the others."""
        super().__init__(env)
        self._totals, self._reward_key = np.zeros(env.num_envs), reward_key

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        self._totals[(options or {}).get("reset_mask", slice(None))] = 0
        return self.env.reset(seed=seed, options=options)

    def step(self, actions: object) -> Any:
        observations, rewards, terminated, truncated, info = self.env.step(actions)
        raw = info[self._reward_key] if self._reward_key else rewards
        self._totals += np.reshape(raw, (len(self._totals), -1)).sum(axis=1)
        info = info | {RAW_RETURN: self._totals.copy()}
        self._totals[np.logical_or(terminated, truncated)] = 0
        return observations, rewards, terminated, truncated, info


def envpool_config(env: Any) -> Mapping[str, Any]:
    """Empty for any other engine."""
    return env.config if hasattr(env, "all_env_ids") else {}


def check_engine(env: Any, name: str, group: Group) -> None:
    """Raises InputError for an engine that would end episodes before the game or --max-steps does."""
    engine = getattr(env, "unwrapped", env)
    if getattr(env, "auto_reset", True) is False:  # ManiSkill's wrapper
        raise InputError(f"With auto_reset=False, {name} never begins another episode in a slot. Drop that argument.")
    ale_args = engine.spec.kwargs if hasattr(engine, "ale") and engine.spec else {"reward_clipping": False}
    if ale_args.get("reward_clipping", True):
        raise InputError(
            f"{name} clips its rewards inside ALE's engine, which hides the game's score. Build it with "
            "reward_clipping=False, and clip them with gymnasium.wrappers.vector.ClipReward if you need to."
        )
    if envpool_config(engine).get("episodic_life") or ale_args.get("episodic_life"):
        raise InputError(f"With episodic_life, {name} would record every life as a whole game. Drop that argument.")
    if isinstance(engine, AsyncVectorEnv):
        _check_other_processes(engine, name, group.max_steps)
    if not group.max_steps:
        return
    if isinstance(engine, SyncVectorEnv):
        lift_time_limits([each for single in engine.envs for each in id_time_limits(single, 0)])
        return
    limit = envpool_config(engine).get("max_episode_steps") or getattr(engine, "max_episode_steps", None)
    singles = [getattr(env, name, None) for name in ("env", "_env")]  # where ManiSkill's wrapper holds its limit
    limit = limit or next((found for each in singles for found in map(own_step_limit, layers(each)) if found), None)
    limit = limit or getattr(getattr(engine, "spec", None), "max_episode_steps", None)
    check_max_steps_holds(name, limit, group.max_steps)


def _check_other_processes(engine: AsyncVectorEnv, name: str, max_steps: int | None) -> None:
    """The environments in those processes cannot be wrapped, so this goes by their wrappers' names."""
    chains = set(engine.call("__str__"))
    for chain in chains:
        wrappers = re.findall(r"<(\w+)(?=.*<)", chain)  # from the outside in
        marked = [place for place, each in enumerate(wrappers) if each.startswith((*SCORE_MARKERS, LIFE_WRAPPER))]
        for wrapper in wrappers[: max(marked, default=-1) + 1]:
            if "Reward" in wrapper or wrapper.startswith(LIFE_WRAPPER):
                raise InputError(
                    f"In {name}, {wrapper} hides the raw score inside the processes of an AsyncVectorEnv. Build a "
                    "SyncVectorEnv, or give the function that builds one environment: the workers are processes too."
                )
    if all("<TimeLimit" in chain for chain in chains):
        check_max_steps_holds(name, min(engine.get_attr(TIME_LIMIT_ATTRIBUTE)), max_steps)


def check_max_steps_holds(name: str, own_limit: object, max_steps: int | None) -> None:
    if isinstance(own_limit, int) and own_limit < (max_steps or 0):
        raise InputError(
            f"{name} ends each episode after {own_limit:,} steps, and --max-steps cannot raise the limit of an engine "
            f"that is built already. Build it with a limit of {max_steps}, or leave --max-steps out."
        )


def with_raw_scores(env: VectorEnv[Any, Any, Any]) -> VectorEnv[Any, Any, Any]:
    """The vector environment, reporting each episode's raw score in `info`."""
    layer, innermost_marker = env, None
    while isinstance(layer, VectorWrapper):
        if type(layer).__name__.startswith(SCORE_MARKERS):
            innermost_marker = layer
        layer = layer.env
    if isinstance(layer, SyncVectorEnv):
        singles = layer.envs
        layer.envs = [with_raw_score(each) for each in layer.envs]
        if layer.envs != singles:  # they report their own scores, from further inside
            return env
    if innermost_marker:
        innermost_marker.env = RawScores(innermost_marker.env)
    return env
