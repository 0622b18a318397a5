"""Evaluations in the middle of training. They have a run of their own, in the folder `evaluation`."""

import asyncio
import pickle
import tempfile
from collections.abc import Awaitable, Callable, Generator, Mapping
from concurrent import futures
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

import cloudpickle

from rollcast.analysis.results import BY_EPISODE, Evaluation
from rollcast.data.groups import Case
from rollcast.envs.group_spec import GroupSpec
from rollcast.errors import InputError
from rollcast.options.settings import (
    ARGUMENTS,
    NOT_FOR_EVALUATIONS,
    EnvConfig,
    PolicyConfig,
    ScoringOptions,
    Settings,
    options_tagged,
)
from rollcast.plan.preflight import Preflight
from rollcast.policies.weights import Weights
from rollcast.recording import run_folder as files
from rollcast.recording.recorder import Recorder
from rollcast.rollout.runner import Runner
from rollcast.rollout.session import Session
from rollcast.runtime.tasks import LoopThread, cancel

POLICY_OPTIONS = ("policy_args", "policy_for", "deterministic", "trust_code", "loader")
NOT_INHERITED = {"seed", "cases", "case", "vary", "seeding", "follow", "shared_inference", "inference_gpus"}
INHERITED = (
    *(each.name for kind in (EnvConfig, PolicyConfig, ScoringOptions) for each in kind.options),
    *("address", "send_env", "allow_changes", "gpus_per_worker", "resources", "hang_timeout"),
)
MOST_WAITING = 200
UNSEEN = 2**32  # added to the run's seed


def evaluation_options(settings: Settings, folder: Path, own: Mapping[str, Any]) -> dict[str, Any]:
    """The options of the evaluations' run. Its one actor asks for no CPU, since the training may hold them all."""
    if unfit := own.keys() & {*NOT_FOR_EVALUATIONS, *options_tagged("run only"), *options_tagged("rollout only")}:
        raise InputError(f"evaluate() takes no {min(unfit)}: it plays the rollout's environment, into its folder.")
    keywords = settings.keywords()
    options = {name: keywords[name] for name in INHERITED if name not in NOT_INHERITED} | vars(settings.frames)
    options |= {"seed": (settings.env.seed + UNSEEN) % 2**63, "best": 1, "cpus_per_worker": 0}
    options |= {"workers": 0 if settings.actors.workers == 0 else 1, "envs_per_worker": settings.actors.envs_per_worker}
    added = {name: {**options[name], **own[name]} for name in ARGUMENTS if isinstance(own.get(name), Mapping)}
    return options | {"out": folder / files.EVALUATION, "resume": settings.output.resume} | dict(own) | added


async def _check_repeats(spec: GroupSpec) -> None:
    if (names := spec.group.traits.global_generators) and spec.group.traits.caveat and not spec.may_reseed:
        raise InputError(
            f"{spec.group.env} draws on {', '.join(names)}, which your own code shares when workers=0, so no two "
            "evaluations would play the same episodes. Give evaluate() workers=1, or draw from self.np_random."
        )


class PendingEvaluation(Future[Evaluation]):
    """One stage, which is waiting, under way or done. A wait that is cancelled does not end it."""

    is_read = False

    def result(self, timeout: float | None = None) -> Evaluation:
        try:
            return super().result(timeout)
        finally:
            self.is_read = self.done()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error, self.is_read = super().exception(timeout), True
        return error

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"Before you read an evaluation's {name}, await it, or call its result().")

    def __await__(self) -> Generator[Any, None, Evaluation]:
        loop, done = asyncio.get_running_loop(), asyncio.Event()
        self.add_done_callback(lambda _: loop.is_closed() or loop.call_soon_threadsafe(done.set))
        yield from done.wait().__await__()
        return self.result()


class Evaluator:
    """Plays stages one after another. Its tasks run on the training session's loop, and end with that session.

    The weights of those that wait lie in files, so memory does not grow. Beyond MOST_WAITING, `submit` waits too.
    """

    def __init__(
        self,
        training: Runner,
        thread: LoopThread,
        folder: Path,
        env: object,
        policy: object,
        options: Mapping[str, object],
    ) -> None:
        self._training, self._thread, self._folder, self.options = training, thread, folder, options
        if options.keys().isdisjoint(POLICY_OPTIONS):
            policy = training.spec.policies[""]  # as it was at the start, which is how the training's actors have it
        self._cases = [] if training.spec.is_plain else training.spec.cases
        env = training.spec.env.name if training.preflight.suite or isinstance(env, list | tuple) else env
        preflight = Preflight(env, policy, evaluation_options(training.preflight.settings, folder, options))
        if self._cases:
            preflight.spec.play_plain_as(self._cases[0])
        self._session = Session(preflight, _check_repeats)
        self._is_open, self._turn = False, asyncio.Lock()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._unread: list[PendingEvaluation] = []

    def submit(self, weights: Weights, episodes: int, label: int | str, cases: list[Case]) -> PendingEvaluation:
        """The weights' values are a reference to them, as the training's actors get it."""
        self._unread = [each for each in self._unread if not (each.is_read or each.cancelled())]
        if len(waiting := [each for each in self._unread if not each.done()]) >= MOST_WAITING:
            futures.wait(waiting[:1])
        steps = self._training.training_steps if isinstance(label, str) else label
        values = None if weights.values is None else self._thread.block(self._training.pool.backend.get(weights.values))
        saved = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115 - its task closes it. /tmp may be memory
        normaliser = weights.normaliser and replace(weights.normaliser, frozen=True)
        cloudpickle.dump(Weights(weights.version, values, normaliser), saved)

        async def play() -> Evaluation:
            saved.seek(0)
            return await self._play(await asyncio.to_thread(pickle.load, saved), episodes, label, steps, cases)

        self._unread.append(evaluation := PendingEvaluation())
        self._thread.submit(self._in_turn(evaluation, play)).add_done_callback(lambda _: saved.close())
        return evaluation

    async def _in_turn(self, evaluation: PendingEvaluation, play: Callable[[], Awaitable[Evaluation]]) -> None:
        task = asyncio.current_task()
        assert task
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        try:
            async with self._turn:
                if evaluation.set_running_or_notify_cancel():
                    evaluation.set_result(await play())
        except Exception as error:
            evaluation.set_exception(error)
        finally:
            if not (evaluation.done() or evaluation.cancel()):
                evaluation.set_exception(futures.CancelledError("The rollout was left before this evaluation ended."))

    async def _play(
        self, weights: Weights, episodes: int, label: int | str, steps: int, cases: list[Case]
    ) -> Evaluation:
        if not self._is_open:
            await self._session.__aenter__()
            self._is_open = True
        playing = self._session.runner.play_stage(weights, episodes, label, steps, cases or self._cases)
        result = await self._session.thread.wait(playing)
        stage: Any = {name: value for name, value in result.items() if name not in BY_EPISODE}
        stage |= {"has_own_cases": True} if cases else {}
        return Evaluation(result | await self._training.recorder.call(Recorder.add_evaluation, stage))

    async def wait(self) -> None:
        """For the stages that are under way. Raises an error that the caller has not seen."""
        for evaluation in self._unread:
            if not (evaluation.is_read or evaluation.cancelled()):
                await evaluation

    async def close(self, error: BaseException | None) -> None:
        await cancel(self._tasks)
        if self._is_open:
            self._is_open = False
            await self._session.__aexit__(None, error, None)
