"""Whatever environments the Driver is given, as one batch that takes and gives Dreamer's dicts."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv

from rollcast.core.errors import InputError
from rollcast.core.layout import Layout, nest
from rollcast.envs.dreamer import is_dreamer_env, resolved

Record = dict[str, Any]


class Batch(Protocol):
    """Environments that the driver steps together."""

    act_spaces: list[Mapping[str, Any]]

    def reset(self, rows: list[int]) -> list[Record]: ...
    def step(self, actions: list[Record]) -> list[Record]: ...


def as_batch(envs: Any) -> Batch:
    return _VectorBatch(envs) if isinstance(envs, VectorEnv) else _EnvList(envs)


class _EnvList:
    """A list of environments. All are called before any is waited for, so those in other processes run in parallel."""

    def __init__(self, envs: Any) -> None:
        if not isinstance(envs, Sequence) or isinstance(envs, str) or not envs:
            raise InputError(f"Driver takes a list of environments, or one from make_vec; not {envs!r}.")
        for env in envs:
            if not (is_dreamer_env(env) or isinstance(env, gym.Env)):
                raise InputError(
                    f"{env!r} has no act_space dict, and is not a gymnasium.Env. Give a Dreamer or a Gymnasium "
                    "environment."
                )
        self._envs = [env if is_dreamer_env(env) else _SingleEnv(env) for env in envs]
        self.act_spaces = [env.act_space for env in self._envs]

    def reset(self, rows: list[int]) -> list[Record]:
        return list(map(resolved, [self._envs[row].reset() for row in rows]))

    def step(self, actions: list[Record]) -> list[Record]:
        copies = ({key: value.copy() for key, value in action.items()} for action in actions)
        return list(map(resolved, [env.step(action) for env, action in zip(self._envs, copies, strict=True)]))


class _DictConverter:
    """Converts between Gymnasium's spaces and Dreamer's flat dicts."""

    def __init__(self, observation_space: spaces.Space[Any], action_space: spaces.Space[Any]) -> None:
        self.observed, self.acted = Layout(observation_space), Layout(action_space)
        is_image = self.observed.dtype == np.uint8 and len(self.observed.shape) == 3
        self._keys = [path[1:] or ("image" if is_image else "observation") for path in self.observed.leaves]
        self.act_space = {path[1:] or "action": leaf for path, (_, leaf) in self.acted.leaves.items()}

    def observation(self, value: Any, reward: Any = None, terminated: Any = False, truncated: Any = False) -> Record:
        """An observation that has no reward is the first of its episode."""
        flags = {"is_first": reward is None, "is_last": terminated or truncated, "is_terminal": terminated}
        own = dict(zip(self._keys, self.observed.parts(value), strict=True))
        return {"reward": 0.0 if reward is None else np.asarray(reward, float).item()} | flags | own

    def action(self, action: Record) -> Any:
        if missing := self.act_space.keys() - action.keys():
            raise InputError(f"The policy's actions lack {missing}. The environment takes {self.act_space}.")
        return nest(self.acted.space, (action[key][()] for key in self.act_space))


class _SingleEnv:
    """One Gymnasium environment, behind Dreamer's interface."""

    def __init__(self, env: gym.Env[Any, Any]) -> None:
        self._env, self._converter = env, _DictConverter(env.observation_space, env.action_space)
        self.act_space = self._converter.act_space

    def reset(self) -> Record:
        return self._converter.observation(self._env.reset()[0])

    def step(self, action: Record) -> Record:
        return self._converter.observation(*self._env.step(self._converter.action(action))[:4])


class _VectorBatch:
    """A vector environment, behind Dreamer's interface."""

    def __init__(self, envs: VectorEnv[Any, Any, Any]) -> None:
        if envs.metadata.get("autoreset_mode") is AutoresetMode.SAME_STEP:
            raise InputError("The Driver resets environments itself. Use another autoreset_mode than same_step.")
        self._envs, self._converter = envs, _DictConverter(envs.single_observation_space, envs.single_action_space)
        self.act_spaces: list[Mapping[str, Any]] = [self._converter.act_space] * envs.num_envs

    def reset(self, rows: list[int]) -> list[Record]:
        mask = np.isin(np.arange(self._envs.num_envs), rows)
        batch, _ = self._envs.reset(options=None if mask.all() else {"reset_mask": mask})
        return [self._converter.observation(self._converter.observed.row(batch, row)) for row in rows]

    def step(self, actions: list[Record]) -> list[Record]:
        converter = self._converter
        batch, *ends, _ = self._envs.step(
            converter.action({key: np.stack([each[key] for each in actions]) for key in actions[0]})
        )
        return [
            converter.observation(converter.observed.row(batch, row), *end)
            for row, end in enumerate(zip(*ends, strict=True))
        ]
