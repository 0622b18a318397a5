"""Plays a PettingZoo environment's agents together, as one Gymnasium environment with joint observations."""

import importlib.util
import math
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from rollcast import usercode
from rollcast.data.agents import KEPT_INFOS, RETURNS, agents_matching
from rollcast.data.layout import Layout
from rollcast.envs.other_apis import converted_space
from rollcast.errors import InputError

FLAG: Any = np.bool_
TURN_BASED = (
    "{name} is turn-based: each agent sees the move of the one before, so PettingZoo cannot make its agents act at "
    "once. Rollcast plays a ParallelEnv. If the state changes only after all have acted, set "
    'metadata["is_parallelizable"] = True. '
    "Otherwise wrap it as a gymnasium.Env in which the other players move inside step()."
)


def has_several_agents(env: object) -> bool:
    is_pettingzoos = any(kind.__name__ in ("ParallelEnv", "AECEnv") for kind in type(env).__mro__)
    return is_pettingzoos or (not isinstance(env, gym.Env) and hasattr(env, "possible_agents"))


def pettingzoo_factory(package: ModuleType, name: str) -> str:
    """For `package:name_v1`, where that is a module with PettingZoo's factories: a reference to the one to call."""
    module = f"{package.__name__}.{name}"
    if not (hasattr(package, "__path__") and name.isidentifier() and name.rpartition("_v")[2].isdigit()):
        return ""
    found = usercode.load_module(module) if importlib.util.find_spec(module) else None
    return next((f"{module}:{factory}" for factory in ("parallel_env", "env") if hasattr(found, factory)), "")


def as_parallel_env(env: Any, name: str) -> Any:
    if not getattr(env, "possible_agents", None):
        raise InputError(f"{name} lists no possible_agents. Set that to all the agents that an episode may have.")
    if not hasattr(type(env), "agent_iter"):
        return env
    if not env.metadata.get("is_parallelizable"):
        raise InputError(TURN_BASED.format(name=name))
    return usercode.require("pettingzoo.utils.conversions", name).aec_to_parallel(env)


class JointEnv(gym.Env[Any, Any]):
    """Adapts a ParallelEnv. The reward is the sum of the team's, and the episode ends when no agent is left.

    `info[agent]` is that agent's latest info. For each key of those, `info[key][agent]` has the team's values too.
    """

    def __init__(self, env: Any, team: Sequence[str]) -> None:
        self.env = env
        self._agents = {str(agent): agent for agent in env.possible_agents}
        self._places = {agent: place for place, agent in enumerate(self._agents.values())}
        self._team = agents_matching(team, list(self._agents), "--team") if team else list(self._agents)
        observed, acted = (self._joint_space(kind) for kind in ("observation_space", "action_space"))
        flags = spaces.Box(0, 1, (len(self._agents),), FLAG)
        rewards = spaces.Box(-np.inf, np.inf, flags.shape, np.float64)
        self.observation_space = spaces.Dict(
            observations=observed, active=flags, rewards=rewards, terminated=flags, truncated=flags
        )
        self.action_space = acted
        self._blanks = {name: Layout(space).split(Layout(space).blank(1))[0] for name, space in observed.items()}
        self.metadata = {"render_modes": [], **getattr(env, "metadata", {})}
        self.render_mode = getattr(env, "render_mode", None)
        self.step_limit: int | None = getattr(getattr(env, "unwrapped", env), "max_cycles", None)

    def _joint_space(self, kind: str) -> spaces.Dict:
        space_of = getattr(self.env, kind, None) or getattr(self.env, f"{kind}s").get
        return spaces.Dict([(name, converted_space(space_of(agent))) for name, agent in self._agents.items()])

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "env":
            raise AttributeError(name)
        return getattr(self.env, name)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        result = self.env.reset(seed=seed, options=options) if options else self.env.reset(seed=seed)
        if not (isinstance(result, tuple) and len(result) == 2):
            raise InputError("reset() must return (observations, infos), as it does since PettingZoo 1.24.")
        self._returns, self._infos = dict.fromkeys(self._agents, 0.0), dict[str, Any]()
        observation = self._observation(result[0], {}, {}, {})
        if not self._acting:
            raise InputError("After reset(), `agents` is empty. Set it to the agents that act first.")
        return observation, self._info(result[1], observation, self._acting)

    def step(self, action: Mapping[str, object]) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        have_acted = self._acting
        result = self.env.step({agent: action[str(agent)] for agent in have_acted})
        if len(result) != 5:
            raise InputError("step() must return (observations, rewards, terminations, truncations, infos).")
        observation = self._observation(*result[:4])
        rewards = dict(zip(self._agents, observation["rewards"], strict=True))
        for name, reward in rewards.items():
            self._returns[name] += reward
        if not math.isfinite(sum(rewards.values())):  # outside the team, nothing else would notice it
            raise ValueError(f"The rewards are {rewards}. Each must be finite.")
        terminated = truncated = False
        if not self._acting:
            ends = zip(observation["terminated"], observation["truncated"], strict=True)
            terminated = all(has_terminated for has_terminated, was_cut_off in ends if was_cut_off)
            truncated = any(observation["truncated"])
        info = self._info(result[4], observation, have_acted)
        return observation, sum(map(rewards.__getitem__, self._team)), terminated, truncated, info

    def _observation(self, observations: Any, rewards: Any, terminations: Any, truncations: Any) -> dict[str, Any]:
        """Also notes which agents act next. Some environments leave those that are done in `agents` for a while."""
        self._acting = [each for each in self.env.agents if not (terminations.get(each) or truncations.get(each))]
        for agent in (*self._acting, *rewards):
            if agent not in self._places:
                raise InputError(f"The agent {agent!r} is not in possible_agents. List all that may join there.")
        for agent in self._acting:
            if agent not in observations:
                raise InputError(f"The agent {agent!r} acts next, but has no observation. Return one when it joins.")
        acting = set(self._acting)
        seen, active, earned, terminated, truncated = {}, [], [], [], []
        for name, agent in self._agents.items():
            own = observations.get(agent)
            seen[name] = self._blanks[name] if own is None and agent not in acting else own
            active.append(agent in acting)
            earned.append(_as_number(rewards.get(agent, 0.0)))
            terminated.append(bool(terminations.get(agent)))
            truncated.append(bool(truncations.get(agent)))
        return {
            "observations": seen,
            "active": active,
            "rewards": earned,
            "terminated": terminated,
            "truncated": truncated,
        }

    def _info(
        self, infos: Mapping[Any, Any] | None, observation: Mapping[str, Any], living: list[Any]
    ) -> dict[str, Any]:
        """An agent that has left keeps its last info, for the success at the end. Those in `living` get this step's."""
        kept = set[str]()
        self._infos = {str(agent): {} for agent in self._acting} | self._infos
        for key, info in (dict.fromkeys(living) | dict(infos or {})).items():
            # SuperSuit's black_death keeps an agent that has left, with a blank observation and an empty info.
            seen = observation["observations"].get(str(key))
            has_left = self._infos.get(str(key)) and not info and isinstance(seen, np.ndarray) and not seen.any()
            if has_left:
                kept.add(str(key))
            else:
                self._infos[str(key)] = {} if info is None else info
        by_key: dict[str, dict[str, Any]] = {}
        for name in self._team:
            for key, value in self._infos.get(name, {}).items():
                by_key.setdefault(key, {})[name] = value
        return by_key | self._infos | {RETURNS: dict(self._returns)} | ({KEPT_INFOS: kept} if kept else {})

    def render(self, **args: object) -> Any:
        return self.env.render(**args)

    def close(self) -> None:
        if hasattr(self.env, "close"):
            self.env.close()


def _as_number(reward: object) -> float:
    try:
        return float(reward) if isinstance(reward, float) else float(np.asarray(reward).item())
    except (TypeError, ValueError):
        raise InputError(f"step() gave an agent the reward {reward!r}. It must be one number.") from None
