"""Evaluations in the middle of training. They have a run of their own, in the folder `evaluation`."""

import asyncio
from collections.abc import Generator, Mapping
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

from rollcast.analysis.results import Evaluation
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

POLICY_OPTIONS = ("policy_args", "policy_for", "deterministic", "trust_code")
NOT_INHERITED = {"seed", "cases", "case", "vary", "seeding", "follow", "shared_inference", "inference_gpus"}
INHERITED = (
    *(each.name for kind in (EnvConfig, PolicyConfig, ScoringOptions) for each in kind.options),
    *("address", "send_env", "allow_changes", "gpus_per_worker", "resources", "hang_timeout"),
)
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


class PendingEvaluation:
    """One stage, which is under way or done. A wait that is cancelled does not end it."""

    def __init__(self, future: Future[Evaluation]) -> None:
        self._future, self.is_read = future, False

    def result(self) -> Evaluation:
        try:
            return self._future.result()
        finally:
            self.is_read = self._future.done()

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"Under `async with`, await evaluate() before you read its {name}.")

    def __await__(self) -> Generator[Any, None, Evaluation]:
        done = asyncio.wrap_future(self._future)
        done.add_done_callback(lambda _: done.cancelled() or done.exception())  # `result` raises it
        yield from asyncio.wait([done]).__await__()
        return self.result()


class Evaluator:
    """Plays stages one after another. Its tasks run on the training session's loop, and end with that session."""

    def __init__(
        self,
        training: Runner,
        thread: LoopThread,
        folder: Path,
        env: object,
        policy: object,
        options: Mapping[str, object],
    ) -> None:
        self._training, self._thread, self.options = training, thread, options
        if options.keys().isdisjoint(POLICY_OPTIONS):
            policy = training.spec.policies[""]  # as it was at the start, which is how the training's actors have it
        preflight = Preflight(env, policy, evaluation_options(training.preflight.settings, folder, options))
        self._session = Session(preflight, _check_repeats)
        self._is_open, self._turn = False, asyncio.Lock()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._unread: list[PendingEvaluation] = []

    def submit(self, weights: Weights, episodes: int, label: int | str) -> PendingEvaluation:
        """The weights' values are a reference to them, as the training's actors get it."""
        steps = self._training.stats.steps if isinstance(label, str) else label
        evaluation = PendingEvaluation(self._thread.submit(self._evaluate(weights, episodes, label, steps)))
        self._unread = [*(each for each in self._unread if not each.is_read), evaluation]
        return evaluation

    async def _evaluate(self, weights: Weights, episodes: int, label: int | str, steps: int) -> Evaluation:
        task = asyncio.current_task()
        assert task
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        async with self._turn:
            values = None if weights.values is None else await self._training.pool.backend.get(weights.values)
            weights = Weights(weights.version, values, weights.normaliser and replace(weights.normaliser, frozen=True))
            if not self._is_open:
                await self._session.__aenter__()
                self._is_open = True
            playing = self._session.runner.play_stage(weights, episodes, label, steps)
            stage, returns = await self._session.thread.wait(playing)
            stage = await self._training.recorder.call(Recorder.add_evaluation, stage)
        return Evaluation(stage, returns=returns)

    async def wait(self) -> None:
        """For the stages that are under way. Raises an error that the caller has not seen."""
        for evaluation in self._unread:
            if not evaluation.is_read:
                await evaluation

    async def close(self, error: BaseException | None) -> None:
        await cancel(self._tasks)
        if self._is_open:
            self._is_open = False
            await self._session.__aexit__(None, error, None)
