"""`Rollout`: the asyncio interface."""

import asyncio
import contextlib
import functools
import numbers
import os
from collections.abc import Awaitable, Callable, Coroutine, Generator, Iterable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from types import TracebackType
from typing import Any, Literal, Self, Unpack, cast, overload

from gymnasium import Space

from rollcast.analysis.results import Evaluation, Summary
from rollcast.data.agents import agents_in
from rollcast.data.layout import Layout
from rollcast.data.normaliser import Normaliser, vector_paths
from rollcast.data.records import Array, Episode
from rollcast.data.transitions import Fragment
from rollcast.errors import InputError
from rollcast.learner.feed import EpisodeFeed
from rollcast.options.checks import real_number, whole_number
from rollcast.options.keywords import EvaluationOptions, RolloutOptions
from rollcast.options.settings import MOST_EPISODES, check_amount, lists_keywords
from rollcast.plan.preflight import Preflight
from rollcast.policies.finding import NO_POLICY
from rollcast.policies.formats.sb3_agent import with_current_statistics
from rollcast.policies.source import PolicySource
from rollcast.policies.weights import Weights, check_weights_by_pattern, snapshot
from rollcast.rollout.evaluator import Evaluator
from rollcast.rollout.fragment_work import check_fragments_fit
from rollcast.rollout.registry import PLAIN_GROUP
from rollcast.rollout.session import Session
from rollcast.rollout.stream import ONE_AT_A_TIME, Stream, feed_learner
from rollcast.runtime.backend import Needs
from rollcast.runtime.tasks import sigterm_as_ctrl_c
from rollcast.usercode import Portable


@dataclass(frozen=True)
class Individual:
    """One member of a generation. With no weights of its own, it gets a copy of the rollout's."""

    weights: Any = None
    env_args: Mapping[str, Any] = field(default_factory=dict)


class Version(int):
    """A version number that may be awaited, or not: so one method serves `async with` and plain `with`."""

    def __await__(self) -> Generator[None, None, int]:
        yield from ()
        return int(self)


def _steps_label(label: object) -> int:
    if isinstance(label, bool) or not isinstance(label, numbers.Real) or not 0 <= float(label) < 2**62 or label % 1:
        raise InputError(f"label must be a whole number of training steps, or a text; not {label!r}.")
    return int(float(label))


class Rollout:
    """Plays a policy on a pool of workers, records every episode, and feeds the episodes to your code.

    Use it with `async with` or a plain `with`. The arguments are those of `rollcast.run`. Leaving the block, by any
    path, ends the workers and writes the summary. Leaving it without an error also renders the videos.

    `episodes`, `fragments` and `generation` give streams, for `async for` or `for`. A rollout plays one stream at a
    time. A new one replaces the old, unless the old one is being awaited, which raises `InputError`. A time-out, as in
    `asyncio.wait_for(anext(episodes), 1)`, loses nothing, and the stream goes on.
    """

    @lists_keywords(RolloutOptions)
    def __init__(self, env: object, policy: object = NO_POLICY, **options: Unpack[RolloutOptions]) -> None:
        self._session = Session(Preflight(env, policy, options))
        self._is_open = self._was_entered = False
        self._weights: Any = None
        self._subject = env, policy
        self._evaluator: Evaluator | None = None
        self._latest_stream: Stream[Any] | None = None
        self._is_async = False

    @property
    def folder(self) -> Path:
        """The run folder. If Rollcast chooses its name, this is None until the block is entered."""
        return cast(Path, self._session.folder)

    @property
    def summary(self) -> Summary:
        """What `rollcast.run` returns. It is None until the block is left."""
        return cast(Summary, self._session.summary)

    def _check_first_entry(self) -> None:
        if self._was_entered:
            raise InputError("A Rollout can be entered once. Make a new one, with resume=True to continue its run.")
        self._was_entered = True

    def __enter__(self) -> Self:
        self._check_first_entry()
        with contextlib.ExitStack() as stack:
            stack.enter_context(sigterm_as_ctrl_c())
            stack.enter_context(self._session)
            self._exit_stack, self._is_open = stack.pop_all(), True
        return self

    def __exit__(self, kind: Any, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._is_open = False
        self._exit_stack.__exit__(kind, error, traceback)

    async def __aenter__(self) -> Self:
        self._check_first_entry()
        with contextlib.ExitStack() as stack:
            stack.enter_context(sigterm_as_ctrl_c())
            await self._session.__aenter__()
            self._exit_stack = stack.pop_all()
        self._is_open = self._is_async = True
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._is_open = False
        with self._exit_stack:
            await self._session.__aexit__(kind, error, traceback)

    @property
    def observation_space(self) -> Space[Any]:
        """The observation space of one environment."""
        return self._open_session.spaces[0]

    @property
    def action_space(self) -> Space[Any]:
        """The action space of one environment."""
        return self._open_session.spaces[1]

    @property
    def dropped(self) -> int:
        """How many episodes or fragments were lost to `drop_oldest`, or to the death of a learner."""
        return self._session.stats.dropped

    @property
    def _open_session(self) -> Session:
        if not self._is_open:
            raise InputError("Use a Rollout inside `async with rollcast.Rollout(...) as rollout:`, or a plain `with`.")
        return self._session

    def _stream(self, play: Callable[[EpisodeFeed], Coroutine[Any, Any, None]]) -> Stream[Any]:
        assert self._open_session
        return Stream(lambda: self._open_session.thread, play, self._start_stream)

    def _start_stream(self, stream: Stream[Any], by_reference: bool) -> tuple[EpisodeFeed, asyncio.Task[None]]:
        """Runs on the session's loop. It never waits, so no other stream can start in the middle of it."""
        session = self._open_session
        if self._latest_stream and self._latest_stream.is_in_use:
            raise InputError(f"Another loop is waiting for its episodes: {ONE_AT_A_TIME}")
        self._latest_stream = stream
        feed = EpisodeFeed(max(2, session.pool.size), session.settings.output, session.stats.add_dropped, by_reference)
        return feed, session.tasks.replace_foreground(lambda: stream.play(feed))

    def episodes(self, count: int | None = None, *, steps: int | None = None) -> Stream[Episode]:
        """Give the next `count` episodes as they finish, or enough to make up `steps` steps.

        With neither, the stream never ends. With cases, each episode's is drawn. A later call goes on with
        the lowest numbers that are not yet played.
        """
        count, steps = check_amount(count, steps)
        if steps and not (self._session.spec.is_plain or self._open_session.curriculum.is_set):
            raise InputError("steps= is for one policy, in cases that one batch can mix. Give a count of episodes.")
        return self._stream(lambda feed: self._session.runner.play_episodes(count, steps, feed, more=True))

    def fragments(self, length: int = 128, batch: int = 32, count: int | None = None) -> Stream[Fragment]:
        """Give `count` fragments, each of `length` steps in `batch` slots. With no count, the stream never ends."""
        whole = functools.partial(whole_number, has_flag=False)
        sizes = whole("length", length, 1, 2**20), whole("batch", batch, 1, 2**20)
        if count is not None:
            count = whole("count", count, 1, 2**62)
        if not (self._session.spec.is_plain or self._open_session.curriculum.is_set):
            raise InputError("Fragments come from one policy, in cases that one batch can mix. Use episodes().")
        if self._session.settings.env.in_order:
            raise InputError("Fragments come from several copies side by side. Leave out in_order, or use episodes().")
        check_fragments_fit(self._open_session.spaces, self._session.pool.specs[PLAIN_GROUP].group, *sizes)
        return self._stream(lambda feed: self._session.runner.play_fragments(*sizes, count, feed))

    def set_cases(
        self,
        cases: "str | os.PathLike[str] | Sequence[Mapping[str, Any] | str]",
        weights: Sequence[float] | Mapping[str, float] | Array | None = None,
    ) -> Awaitable[object]:
        """Draw the episodes that begin from now on from these cases, also in a stream that is running.

        `cases` is as the option of that name, or a list of names that the rollout has had. `weights` are their shares,
        in their order or by name, and equal by default. An environment that is new is built and checked first, while
        the workers play on. Awaiting the result is optional.
        """
        session = self._open_session
        if not (session.may_mix and (session.spec.is_plain or session.curriculum.is_set)):
            raise InputError(
                "set_cases() is for one policy, in cases that one batch can mix, with no suite or in_order."
            )
        session.thread.block(session.curriculum.set(cases, weights))
        return Version(session.weights.latest.version)

    def generation(self, individuals: Iterable[Individual], episodes: int, *, case: str = "") -> Stream[Episode]:
        """Have each individual play the same `episodes` seeds, and give the episodes as they finish.

        Another text as `case` chooses other seeds. Each generation has its own rankings and its own folder of videos.
        """
        session, latest = self._open_session, self._session.weights.latest
        episodes = whole_number("episodes", episodes, 1, MOST_EPISODES)
        individuals = list(individuals) if isinstance(individuals, Iterable) else []
        if not (session.spec.is_plain and individuals and all(isinstance(each, Individual) for each in individuals)):
            raise InputError("A generation is a list of rollcast.Individual, in a rollout of one policy with no cases.")
        own = [None if each.weights is None else self._snapshot(each.weights) for each in individuals]
        weights = [Weights(latest.version, self._weights if each is None else each, latest.normaliser) for each in own]
        members = [(dict(individual.env_args), each) for individual, each in zip(individuals, weights, strict=True)]

        async def play(feed: EpisodeFeed) -> None:
            specs = session.spec.generation(session.registry.generations, members, episodes, case)
            await session.runner.play_generation(specs, feed)

        return self._stream(play)

    @overload
    def evaluate(
        self,
        episodes: int,
        *,
        label: int | str | None = None,
        cases: object = None,
        wait: Literal[True] = True,
        **options: Unpack[EvaluationOptions],
    ) -> Evaluation: ...

    @overload
    def evaluate(
        self,
        episodes: int,
        *,
        label: int | str | None = None,
        cases: object = None,
        wait: Literal[False],
        **options: Unpack[EvaluationOptions],
    ) -> Future[Evaluation]: ...

    @lists_keywords(EvaluationOptions)
    def evaluate(
        self,
        episodes: int,
        *,
        label: int | str | None = None,
        cases: object = None,
        wait: bool = True,
        **options: Unpack[EvaluationOptions],
    ) -> Evaluation | Future[Evaluation]:
        """Play the current weights on fixed, unseen episodes, beside any running stream, and give the results.

        `label` names the stage: the training steps so far, or a text. `cases` are as for `set_cases`, and by default
        those that the rollout was made with. Each plays its own count, or else `episodes`. With `wait=False` the call
        gives a `concurrent.futures.Future`. Under `async with`, it begins at once, and the results are awaited. The
        first call's other keywords are the options of the evaluations' own run.
        """
        session = self._open_session
        episodes = whole_number("episodes", episodes, 1, MOST_EPISODES)
        if not (isinstance(label, str) and label.strip()):
            label = session.runner.training_steps if label is None else _steps_label(label)
        if "" not in session.spec.policies:
            raise InputError("evaluate() is for a rollout of one policy. For several, use rollcast.run.")
        own = [] if cases is None else session.curriculum.read(cases)
        if self._evaluator is None:
            self._evaluator = session.side_work = Evaluator(
                session.runner, session.thread, self.folder, *self._subject, options
            )
        elif options and options != self._evaluator.options:
            raise InputError("All evaluations of a rollout have the options of the first. Leave them out here.")
        evaluation = self._evaluator.submit(session.weights.latest, episodes, label, own)
        return evaluation if self._is_async or not wait else evaluation.result()

    def _snapshot(self, weights: object) -> Any:
        """With `policy_for`, a policy that the weights leave out keeps the rollout's last."""
        spec = self._session.spec
        sources = [*spec.policies.values(), *spec.agent_policies.values()]
        takes_weights = (any if spec.agent_policies else all)(map(PolicySource.takes_weights, sources))
        if self._session.settings.policy.shared_inference or not takes_weights:
            raise InputError(
                "This policy cannot take weights. Give a class with set_weights(weights), or a PyTorch module."
            )
        if weights is None or not spec.agent_policies:
            return with_current_statistics(
                snapshot(weights), self._subject[1], self._session.settings.policy.policy_args
            )
        check_weights_by_pattern(weights, spec.weight_patterns())
        return (self._weights or {}) | snapshot(weights)

    def set_weights(self, weights: object) -> Version:
        """Send the workers a snapshot of the weights, and give its version. Awaiting the result is optional.

        `weights` is a PyTorch module or nested arrays. The policy's own `set_weights` gets them as NumPy arrays. The
        latest statistics of `normalize` take effect with them.
        """
        store = self._open_session.weights
        self._weights = self._snapshot(weights)
        store.publish(self._session.pool.backend.put(self._weights), store.latest.version + 1)
        return Version(store.latest.version)

    def normalize(
        self,
        observations: bool | str | Sequence[str] = True,
        *,
        rewards: bool = False,
        gamma: float = 0.99,
        statistics: Mapping[str, object] | None = None,
        frozen: bool = False,
    ) -> None:
        """Normalise observations and scale rewards, both for the policy and for your code.

        Args:
            observations: True for every vector in the observation, or the paths of some.
            rewards: Divide rewards by the standard deviation of the discounted return.
            gamma: The discount for that return.
            statistics: Saved `Rollout.statistics` to start from.
            frozen: Do not update the statistics. Without `statistics`, the current ones stay.
        """
        if real_number("gamma", gamma, 0, has_flag=False) > 1:
            raise InputError(f"gamma must be from 0 to 1, not {gamma}.")
        if agents_in(self.observation_space):
            raise InputError("normalize() is for environments with one agent. Normalise in each policy, or a wrapper.")
        layout, store = Layout(self.observation_space), self._session.weights
        normaliser = Normaliser.blank(layout, vector_paths(layout, observations), rewards, gamma, frozen)
        if frozen and statistics is None:
            statistics = {key: self.statistics.get(key, blank) for key, blank in normaliser.arrays().items()}
        store.normaliser = normaliser if statistics is None else normaliser.restored(statistics)
        store.publish(store.latest.values, store.latest.version)

    @property
    def statistics(self) -> dict[str, Array]:
        """The statistics that go with the current weights, as arrays to save with them."""
        normaliser = self._session.weights.latest.normaliser
        return normaliser.arrays() if normaliser else {}

    async def feed_learner(
        self, stream: Stream[Any], learner: Callable[..., object], *args: object, gpus: float = 0, **keywords: object
    ) -> Any:
        """Build `learner(*args, **keywords)` in an actor of its own, and call its `learn(item)` for the whole stream.

        Weights that `learn` returns go to the workers. Gives the learner's `result()`, if it has one.
        """
        self._snapshot(None)
        session = self._open_session
        needs = Needs(gpus=real_number("gpus", gpus, 0, has_flag=False), threads=session.pool.backend.cores)
        if gpus and not session.pool.backend.has_gpu():
            raise InputError("The learner asks for a GPU, and Ray has none here. Leave out gpus.")
        actor_args = Portable(functools.partial(learner, *args, **keywords)), session.spec.weight_patterns()
        with stream.awaited():
            result, weights = await session.thread.wait(
                feed_learner(session.pool.backend, actor_args, needs, stream, session.weights, session.stats)
            )
        self._weights = self._weights if weights is None else weights  # for a generation's individuals
        return result
