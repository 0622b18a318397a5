"""Slots on a natively batched environment: a Gymnasium VectorEnv in any autoreset mode, or EnvPool.

Such an environment steps all its rows, and starts their episodes, by itself. A row joins the run
only at an episode's start, so neither a reset step nor half an episode is ever recorded.
"""

import copy
import warnings
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from rollcast.actors.batches.single_envs import EpisodeEnd, SingleEnvBatch, checked
from rollcast.actors.group_spec import GroupSpec
from rollcast.actors.watchdog import watchdog
from rollcast.core.generators import derived_seed, find_generators, set_seed
from rollcast.core.records import Array
from rollcast.envs.raw_score import RAW_RETURN


def open_batch(spec: GroupSpec, render: bool = False, first: Any = None) -> SingleEnvBatch:
    return (VectorEnvBatch if spec.group.native else SingleEnvBatch)(spec, render, first)


class _Infos:
    """A batched `info`, read by row. With `final`, a row that was reset within the step gives its last episode's."""

    def __init__(self, info: Mapping[str, Any], rows: int, final: bool) -> None:
        self._info, self._rows, self._final = info, rows, final

    def __len__(self) -> int:
        return self._rows

    def __getitem__(self, row: int) -> dict[str, Any]:
        values = _row_of(self._info, range(self._rows)[row])
        if not (self._final and "final_info" in values):
            return values
        return ({RAW_RETURN: values[RAW_RETURN]} if RAW_RETURN in values else {}) | dict(values["final_info"])


def _row_of(info: Mapping[str, Any], row: int) -> dict[str, Any]:
    return {
        key: _row_of(value, row) if isinstance(value, Mapping) else value[row] if np.ndim(value) else value
        for key, value in info.items()
        if not key.startswith("_") and (f"_{key}" not in info or info[f"_{key}"][row])
    }


class VectorEnvBatch(SingleEnvBatch):
    def __init__(self, spec: GroupSpec, render: bool = False, first: Any = None) -> None:
        super().__init__(spec, render, first)
        group = self.group
        self._mode = AutoresetMode(self.env(0).metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))
        self._rows = frozenset(range(group.width))
        self._padding = self.action_layout.blank(1)[0]
        self._latest, self._no_infos = self.observations.copy(), self.infos
        self._at_start, self._ended = set[int](), set[int]()
        self._in_play = self._batch_steps = 0
        self._deadlines = np.zeros(group.width, int)
        self._frames: Any = None
        self._frames_are_stale = True

    def env(self, row: int, index: int = 0) -> Any:
        return super().env(0)

    def _take(self, observations: Any, info: Mapping[str, Any]) -> None:
        layout = self.observation_layout
        if layout.nested:
            for column, values in zip(layout.columns(self._latest), layout.parts(observations), strict=True):
                column[:] = values
        else:
            self._latest = observations
        keys, width = self.info_keys, len(self._rows)
        needed = keys is None or "final_info" in info or RAW_RETURN in info or not keys.isdisjoint(info)
        self.infos = _Infos(info, width, final=True) if needed else self._no_infos
        self.current_infos, self._frames_are_stale = _Infos(info, width, final=False), True

    def reset(self, row: int, seed: int, index: int) -> bool:
        self._reset_ended()
        if row not in self._at_start:
            if self._in_play:
                return False
            self.restart(seed)
        self.observations[row] = self._latest[row]
        self._in_play += 1
        if self.group.max_steps:
            self._deadlines[row] = self._batch_steps + self.group.max_steps
        return True

    def restart(self, seed: int) -> Array:
        """Resets every row, and gives their observations. Only the first time after a build is it seeded."""
        watchdog.beats += 1
        first = not self._used[0]
        if first and hasattr(self.env(0), "all_env_ids"):  # EnvPool takes its seed only when built
            self.discard(0)
            self.envs[0] = self._build(0, seed)
        if first:
            seed %= 2**31 - len(self._rows) if self.group.seed_bits == 31 else 2**32  # rows add their number to it
            for path, generator in find_generators(self.env(0), with_unused=False):  # in case it ignores the seed
                if generator not in self.global_generators:
                    set_seed(generator, derived_seed(seed, path))
        self._start_stream(0, seed if first else None)
        with warnings.catch_warnings(action="ignore"):
            self._take(*self.env(0).reset(seed=seed if first else None, options=copy.deepcopy(self.group.options)))
        self._used[0], self._at_start, self._ended = True, set(self._rows), set()
        return np.asarray(self._latest)

    def _reset_ended(self) -> None:
        if self._ended and self._mode is AutoresetMode.DISABLED:
            self.global_generators.switch("env", 0)
            mask = np.isin(np.arange(len(self._rows)), list(self._ended))
            before = self.current_infos
            self._take(*self.env(0).reset(options={**(self.group.options or {}), "reset_mask": mask}))
            self.current_infos = [(self.current_infos if reset else before)[row] for row, reset in enumerate(mask)]
            self._at_start, self._ended = self._ended, set()

    def step(self, rows: Collection[int], actions: Array) -> tuple[list[float], list[EpisodeEnd]]:
        watchdog.beats += 1
        self._in_play = len(rows)
        if not rows:
            return [], []
        idle, actions = self._rows.difference(rows), actions.copy()
        for row in idle:
            actions[row] = self._padding
        try:
            if self.global_generators.any_isolated:
                self.global_generators.switch("env", 0)
            self._reset_ended()
            observations, rewards, terminated, truncated, info = self.env(0).step(self.action_layout.tree(actions))
            self._take(observations, info)
        except Exception as error:
            self.discard(0)
            self._in_play, self._at_start, self._ended = 0, set(), set()
            return [0.0] * len(self._rows), [EpisodeEnd(row, False, False, error) for row in rows]
        self._batch_steps += 1
        self.observations[:] = self._latest
        ended = set(np.logical_or(terminated, truncated).nonzero()[0].tolist())
        ends = [EpisodeEnd(row, bool(terminated[row]), bool(truncated[row])) for row in ended - idle]
        if self._mode is AutoresetMode.SAME_STEP:
            for end in ends:
                self.observation_layout.put(self.observations, end.row, info["final_obs"][end.row])
            self._at_start = ended
        else:
            self._at_start = self._ended  # this step was their reset
        self._ended = ended
        if self.group.max_steps:
            late = set((self._deadlines == self._batch_steps).nonzero()[0].tolist())
            ends += [EpisodeEnd(row, False, True) for row in late - ended - idle]
        values = np.asarray(rewards, np.float64).tolist()
        for row in idle:
            values[row] = 0.0
        values, ends = checked(values, ends)
        self._in_play -= len(ends)
        return values, ends

    def draw(self, row: int, final: bool, args: Mapping[str, Any]) -> Any:
        env = self.env(0)
        if hasattr(env, "all_env_ids"):
            return env.render(env_ids=[row], **args)[0]
        if self._frames_are_stale:
            self._before, self._frames, self._frames_are_stale = self._frames, env.render(**args), False
        if self._frames is None:
            return None
        if final and self._mode is AutoresetMode.SAME_STEP and row in self._ended and self._before is not None:
            return self._before[row]  # the final state was reset away unseen
        return self._frames[row]
