"""For Stable-Baselines3: a callback that evaluates in the background."""

import atexit
import contextlib
import io
import os
import re
import shutil
import tempfile
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Unpack

import cloudpickle
import gymnasium
import numpy as np
from stable_baselines3.common.callbacks import BaseCallback, EventCallback
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecMonitor, VecNormalize, VecTransposeImage

from rollcast.analysis.results import Evaluation
from rollcast.data.arrays import as_array, is_tensor
from rollcast.errors import InputError
from rollcast.options.keywords import EvaluationOptions
from rollcast.recording.evaluations import scalars_of
from rollcast.recording.run_folder import replacing
from rollcast.rollout.rollout import Rollout
from rollcast.standalone.generators import is_generator
from rollcast.standalone.objects import layers

__all__ = ["EvalCallback"]
MODEL, STATISTICS = "best_model.zip", "vecnormalize.pkl"
NO_SETTINGS = ("_np_random_seed", "_cached_spec", "obs_buffer")  # the last is AtariPreprocessing's, and begins as noise


def _single_env(env: object) -> object:
    """The model brings its own statistics, and its own order of an image's axes."""
    while isinstance(env, VecNormalize | VecMonitor | VecTransposeImage):
        env = env.venv
    if isinstance(env, VecEnv) and type(env) is not DummyVecEnv:
        raise InputError(
            f"A {type(env).__name__} cannot be sent to a worker. Give the environment's id, or a function that builds "
            "one, and for stacked frames wrappers=['StackFrames']."
        )
    if not isinstance(env, DummyVecEnv):
        return env
    first, *others = map(_settings_of, env.envs)
    if differing := [key[1] for other in others for key in first | other if first.get(key) != other.get(key)]:
        raise InputError(
            f"The {env.num_envs} environments of the DummyVecEnv differ in {differing[0]}, and only one is copied. "
            "Give one of them, and for several levels cases=[{'name': ..., 'env_args': ...}, ...]."
        )
    return env.envs[0]


def _settings_of(env: gymnasium.Env[Any, Any]) -> dict[tuple[int, str], object]:
    """Each layer's class and attributes, by depth and name. A Monitor's are only times and totals."""
    env_layers = layers(env)
    return {
        (depth, f"{type(layer).__name__}.{name}"): _comparable(value, env_layers)
        for depth, layer in enumerate(env_layers)
        for name, value in (vars(layer) | {"__class__": _class_of(layer)}).items()
        if name not in NO_SETTINGS and not isinstance(layer, Monitor)
    }


def _is_local_class(value: object) -> bool:
    return isinstance(value, type) and "<locals>" in value.__qualname__


def _class_of(layer: object) -> object:
    """A function that builds environments defines its classes anew at each call, so those go by their members."""
    if not _is_local_class(type(layer)):
        return type(layer)
    return {name: member for name, member in vars(type(layer)).items() if name != "_abc_impl"}


def _comparable(value: object, env_layers: Sequence[object]) -> bytes | str:
    """Its pickle, without the layers and the random generators that it holds."""

    def stand_in(part: object) -> object:
        if part is None or is_generator(part) or any(part is layer for layer in env_layers):
            return "left out"  # a space's generator is None until it is used
        if _is_local_class(part):
            return repr(part)
        return as_array(part) if is_tensor(part) else None  # a tensor's pickle holds its address

    pickler = cloudpickle.Pickler(pickled := io.BytesIO())
    pickler.persistent_id = stand_in
    try:
        pickler.dump(value)
    except Exception:  # it holds a lock, or a simulator's handle
        return re.sub(r" at 0x\w+", "", repr(getattr(value, "__dict__", value)))
    return pickled.getvalue()


def _copy_files(source: Path, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for path in source.iterdir():
        with replacing(folder / path.name) as file:
            file.write(path.read_bytes())


class EvalCallback(EventCallback):
    """Stands in for Stable-Baselines3's, and has its arguments. The training goes on while an evaluation plays.

    A result counts for the step at which its weights were taken, and the best model is the one of that step, with its
    `VecNormalize` statistics beside it. A callback that stops the training acts when its result is in, and
    `learn` returns after the last one. `eval_env` is any environment, or a `DummyVecEnv` of equal ones. `out` is the
    run folder, which `resume=True` continues. Other keywords are those of `Rollout.evaluate`.

    Attributes:
        best_mean_reward (float): The highest mean return so far.
        last_mean_reward (float): That of the latest result.
        evaluations (list): Every `Evaluation` so far.
    """

    def __init__(  # type: ignore[misc]  # `deterministic` is an option too
        self,
        eval_env: object,
        callback_on_new_best: BaseCallback | None = None,
        callback_after_eval: BaseCallback | None = None,
        n_eval_episodes: int = 5,
        eval_freq: int = 10_000,
        log_path: str | os.PathLike[str] | None = None,
        best_model_save_path: str | os.PathLike[str] | None = None,
        deterministic: bool = True,
        render: bool = False,
        verbose: int = 1,
        warn: bool = True,
        *,
        out: str | os.PathLike[str] | None = None,
        cases: object = None,
        **options: Unpack[EvaluationOptions],
    ) -> None:
        super().__init__(callback_after_eval, verbose)
        if render:
            raise InputError("Evaluations play in the background, with no window. Leave out render: each has a video.")
        self.callback_on_new_best = callback_on_new_best
        self.n_eval_episodes = n_eval_episodes
        self.eval_freq = eval_freq
        self.log_path, self.best_model_save_path = log_path, best_model_save_path
        self.best_mean_reward = self.last_mean_reward = -np.inf
        self.evaluations: list[Evaluation] = []
        self._env = _single_env(eval_env)
        self._cases = cases
        self._options = {"workers": 1, **options}
        self._options |= {} if deterministic else {"deterministic": False}
        self.evaluations_timesteps = list[int]()
        self.evaluations_results = list[list[float]]()
        self.evaluations_length: list[list[int]] = []
        self.evaluations_successes: list[list[bool]] = []
        self._place: dict[str, Any] = {"out": out}
        self._pending: deque[tuple[Future[Evaluation], Path]] = deque()  # each with the folder of its model
        self._closing = contextlib.ExitStack()

    def _init_callback(self) -> None:
        if self.callback_on_new_best:
            self.callback_on_new_best.parent = self
            self.callback_on_new_best.init_callback(self.model)

    def _on_training_start(self) -> None:
        names = ("env_args", "wrappers", "max_steps", "python", "seed", "resume")
        options: dict[str, Any] = {name: self._options.pop(name) for name in names if name in self._options}
        self._place |= options
        self._abandon()  # an earlier `learn` may have been interrupted
        self._scratch = Path(self._closing.enter_context(tempfile.TemporaryDirectory()))
        self._rollout = self._closing.enter_context(Rollout(self._env, self.model, workers=0, best=0, **self._place))
        self._place |= {"out": self._place["out"] or self._rollout.folder, "resume": True}  # for another `learn`
        atexit.register(self._abandon)  # no callback is told when `learn` raises

    def _abandon(self) -> None:
        self._pending.clear()
        self._closing.__exit__(KeyboardInterrupt, KeyboardInterrupt(), None)

    def _on_step(self) -> bool:
        if self.eval_freq > 0 and self.n_calls % self.eval_freq == 0:
            self._begin_evaluation()
        goes_on = True
        while self._pending and self._pending[0][0].done():
            goes_on &= self._take_result()
        return goes_on

    def _begin_evaluation(self) -> None:
        saved = Path(tempfile.mkdtemp(dir=self._scratch))
        if self.best_model_save_path is not None:
            self.model.save(saved / MODEL)
            if normaliser := self.model.get_vec_normalize_env():
                normaliser.save(str(saved / STATISTICS))
        self._rollout.set_weights(self.model.policy)
        options: dict[str, Any] = {"label": self.num_timesteps, "cases": self._cases, **self._options}
        self._pending.append((self._rollout.evaluate(self.n_eval_episodes, wait=False, **options), saved))

    def _take_result(self) -> bool:
        """Says whether the training is to go on."""
        future, saved = self._pending.popleft()
        self.evaluations.append(result := future.result())
        self._report(result)
        # A mean that leaves out episodes which crashed would flatter the model.
        self.last_mean_reward = -np.inf if result.mean is None or result.errors else result.mean
        goes_on = True
        if self.last_mean_reward > self.best_mean_reward:
            self.best_mean_reward = self.last_mean_reward
            if self.best_model_save_path is not None:
                _copy_files(saved, Path(self.best_model_save_path))
            goes_on = not self.callback_on_new_best or self.callback_on_new_best.on_step()
        shutil.rmtree(saved)
        return goes_on and self._on_event()

    def _report(self, result: Evaluation) -> None:
        logger = Logger(self.logger.dir, self.logger.output_formats)  # the model's own holds values of a later step
        stage: Any = {**result, "has_own_cases": False}
        for name, value in scalars_of(stage).items():
            logger.record(name, value)
        if result.lengths:
            logger.record("eval/mean_ep_length", float(np.mean(result.lengths)))
        logger.record("time/total_timesteps", result.steps, exclude="tensorboard")
        logger.dump(result.steps)
        if self.verbose and result.mean is not None:
            print(
                f"Eval num_timesteps={result.steps}, episode_reward={result.mean:.2f} +/- {np.std(result.returns):.2f}"
            )
        if result.errors:  # its rows would be shorter than the others
            return
        self.evaluations_timesteps.append(result.steps)
        self.evaluations_results.append(result.returns)
        self.evaluations_length.append(result.lengths)
        if len(result.successes) == len(result.returns):
            self.evaluations_successes.append(result.successes)
        if self.log_path is not None:
            successes: Any = {"successes": self.evaluations_successes} if self.evaluations_successes else {}
            Path(self.log_path).mkdir(parents=True, exist_ok=True)
            np.savez(
                Path(self.log_path, "evaluations"),
                timesteps=self.evaluations_timesteps,
                results=self.evaluations_results,
                ep_lengths=self.evaluations_length,
                **successes,
            )

    def _on_training_end(self) -> None:
        atexit.unregister(self._abandon)
        with self._closing:
            while self._pending:
                self._take_result()
