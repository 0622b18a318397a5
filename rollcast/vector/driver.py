"""`rollcast.Driver`: Dreamer's calling convention."""

from collections import deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv

from rollcast.data.layout import Layout, nest
from rollcast.data.records import Array
from rollcast.envs.other_apis import is_dreamer_env, resolved
from rollcast.errors import InputError

Record = dict[str, Any]
Callback = Callable[..., Any]


class _EnvList:
    """A list of environments. All are called before any is waited for, so those in other processes run in parallel."""

    def __init__(self, envs: object) -> None:
        if not isinstance(envs, Sequence) or isinstance(envs, str) or not envs:
            raise InputError(f"Driver takes a list of environments, or one from make_vec; not {envs!r}.")
        for env in envs:
            if not (is_dreamer_env(env) or isinstance(env, gym.Env)):
                raise InputError(
                    f"{env!r} has no act_space dict, and is not a gymnasium.Env. Give a Dreamer or a Gymnasium "
                    "environment."
                )
        self._envs = [env if is_dreamer_env(env) else _SingleEnv(env) for env in envs]
        self.act_spaces: list[Mapping[str, Any]] = [env.act_space for env in self._envs]

    def reset(self, rows: list[int]) -> list[Record]:
        return list(map(resolved, [self._envs[row].reset() for row in rows]))

    def step(self, actions: list[Record]) -> list[Record]:
        copies = ({key: value.copy() for key, value in action.items()} for action in actions)
        return list(map(resolved, [env.step(action) for env, action in zip(self._envs, copies, strict=True)]))


class _DictConverter:
    """Converts between Gymnasium's spaces and Dreamer's flat dicts."""

    def __init__(self, observation_space: spaces.Space[Any], action_space: spaces.Space[Any]) -> None:
        self.observed = Layout(observation_space)
        self.acted = Layout(action_space)
        is_image = self.observed.dtype == np.uint8 and len(self.observed.shape) == 3
        self._keys = [path[1:] or ("image" if is_image else "observation") for path in self.observed.leaves]
        self.act_space: Mapping[str, Any] = {
            path[1:] or "action": leaf for path, (_, leaf) in self.acted.leaves.items()
        }

    def observation(
        self, value: object, reward: object = None, terminated: object = False, truncated: object = False
    ) -> Record:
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
        self._env = env
        self._converter = _DictConverter(env.observation_space, env.action_space)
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
        self._envs = envs
        self._converter = _DictConverter(envs.single_observation_space, envs.single_action_space)
        self.act_spaces = [self._converter.act_space] * envs.num_envs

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


class Driver:
    """Steps environments with a policy, and tells callbacks of each transition and episode.

    `envs` is a list of Dreamer's or Gymnasium's environments, or a vector environment: one from
    `make_vec` runs them on actors and records them. Other keywords go to the policy and the callbacks.
    """

    def __init__(self, envs: object, modes: Sequence[object] | None = None, **kwargs: object) -> None:
        self._batch = _VectorBatch(envs) if isinstance(envs, VectorEnv) else _EnvList(envs)
        self._size = len(self._batch.act_spaces)
        if modes is not None and (isinstance(modes, str) or len(modes) != self._size):
            raise InputError(f"modes must be a list with one for each of the {self._size} environments, not {modes!r}.")
        self._modes = None if modes is None else list(modes)
        self._kwargs = kwargs
        self._on_reset: list[Callback] = []
        self._on_step: list[Callback] = []
        self._on_episode: list[Callback] = []
        self.reset()

    def on_reset(self, callback: Callback) -> Callback:
        """It gets `(transition, worker=i, **kwargs)`: the first observation, with zeros for the action."""
        self._on_reset.append(callback)
        return callback

    def on_step(self, callback: Callback) -> Callback:
        """It gets `(transition, worker=i, **kwargs)`: an observation, with the action that led to it."""
        self._on_step.append(callback)
        return callback

    def on_episode(self, callback: Callback) -> Callback:
        """It gets `(episode, **kwargs)`, or `(episode, mode, **kwargs)`: arrays of T + 1 transitions."""
        self._on_episode.append(callback)
        return callback

    def reset(self) -> None:
        """Drop the episodes in play and the policy's state."""
        self._latest: list[Record] = [{"is_last": True}] * self._size
        self._episodes: list[list[Record]] = [[] for _ in range(self._size)]
        self._state: Any = None
        # If a callback raises, the others stay here until the driver is called again.
        self._pending_calls: deque[Callable[[], Any]] = deque()

    def __call__(self, policy: Callable[..., tuple[Mapping[str, Any], Any]], steps: int = 0, episodes: int = 0) -> None:
        """Go on until at least `steps` steps and `episodes` episodes have been added, over all the environments."""
        self._run_callbacks()
        while steps > 0 or episodes > 0:
            self._begin_episodes()
            actions = self._choose_actions(policy)
            self._latest = list(map(_observed, self._batch.step(actions)))
            for row, (seen, action) in enumerate(zip(self._latest, actions, strict=True)):
                self._add_transition(row, _converted(seen | action), self._on_step)
                if seen["is_last"]:
                    episodes -= 1
                    self._end_episode(row)
            steps -= self._size
            self._run_callbacks()

    def _add_transition(self, row: int, transition: Record, callbacks: list[Callback]) -> None:
        self._episodes[row].append(transition)
        self._pending_calls += (partial(callback, transition, worker=row, **self._kwargs) for callback in callbacks)

    def _run_callbacks(self) -> None:
        while self._pending_calls:
            self._pending_calls.popleft()()

    def _begin_episodes(self) -> None:
        rows = [row for row, seen in enumerate(self._latest) if seen["is_last"]]
        for row, seen in zip(rows, self._batch.reset(rows) if rows else (), strict=True):
            self._latest[row] = _observed(seen)
            act_space = self._batch.act_spaces[row].items()
            zeros = {key: np.zeros(space.shape, getattr(space, "dtype", None)) for key, space in act_space}
            self._episodes[row] = []
            self._add_transition(row, _converted(self._latest[row] | zeros), self._on_reset)
        self._run_callbacks()

    def _choose_actions(self, policy: Callable[..., object]) -> list[Record]:
        decision = policy(_stacked(self._latest), self._state, **self._kwargs)
        if not (isinstance(decision, tuple | list) and len(decision) == 2 and isinstance(decision[0], Mapping)):
            raise InputError("The policy must return (actions, state), with the actions as a dict of arrays.")
        batches = {key: np.asarray(values) for key, values in decision[0].items()}
        self._state = decision[1]
        for key, values in batches.items():
            if values.shape[:1] != (self._size,):
                raise InputError(f"The action {key!r} has shape {values.shape}. It needs {self._size} rows.")
        return [{key: np.array(values[row]) for key, values in batches.items()} for row in range(self._size)]

    def _end_episode(self, row: int) -> None:
        episode = _stacked(self._episodes[row]) if self._on_episode else {}
        mode = [self._modes[row]] if self._modes else []
        self._pending_calls += (partial(callback, episode, *mode, **self._kwargs) for callback in self._on_episode)


def _observed(observation: object) -> Record:
    if not (isinstance(observation, Mapping) and "is_last" in observation):
        raise InputError(f"An environment with an act_space must observe dicts with is_last, not {observation!r:.200}.")
    return _converted(observation)


def _converted(record: Mapping[str, object]) -> Record:
    """Copies, as float32 and int32 where they are floats or signed integers."""
    arrays = {key: np.asarray(value) for key, value in record.items()}
    types = {"f": np.float32, "i": np.int32}
    return {key: array.astype(types.get(array.dtype.kind, array.dtype)) for key, array in arrays.items()}


def _stacked(records: list[Record]) -> dict[str, Array]:
    """A key that some lack, such as a policy's extra output at a reset, is zero there."""
    samples = {key: value for record in records for key, value in record.items()}
    blanks = {key: np.zeros_like(value) for key, value in samples.items()}
    return _converted({key: np.stack([record.get(key, blank) for record in records]) for key, blank in blanks.items()})
