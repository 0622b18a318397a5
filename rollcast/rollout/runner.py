"""Turns what the user asks of an open run into work for the dispatch loop."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from rollcast.actors.camera import side_by_side
from rollcast.analysis.decision import NEEDS_RANGE
from rollcast.analysis.results import Evaluation
from rollcast.data.groups import STAGES, Case
from rollcast.data.records import Span, first_episodes
from rollcast.envs.group_spec import GroupSpec
from rollcast.errors import InputError, RunError
from rollcast.learner.feed import EpisodeFeed
from rollcast.options.settings import MOST_EPISODES
from rollcast.plan.preflight import Preflight
from rollcast.policies.source import PolicySource
from rollcast.policies.weights import Weights
from rollcast.recording.ledger import Ledger
from rollcast.recording.recorder import Recorder
from rollcast.recording.run_folder import numbered
from rollcast.rollout.audit import Auditor
from rollcast.rollout.dispatch import dispatch
from rollcast.rollout.episode_work import EpisodeWork, Goal, StepGoal
from rollcast.rollout.fragment_work import FragmentWork, shard_width
from rollcast.rollout.ingest import Ingest
from rollcast.rollout.node_check import NodeCheck
from rollcast.rollout.pool import ActorPool, WeightStore
from rollcast.rollout.probing import ProbeScheduler
from rollcast.rollout.recorder_client import RecorderClient
from rollcast.rollout.registry import PLAIN_GROUP, GroupRegistry
from rollcast.rollout.videos import VideoScheduler
from rollcast.runtime.tasks import TaskOwner
from rollcast.stats.stopping import block_ends

log = logging.getLogger("rollcast")
MIXED_IN_ORDER = (
    "These episodes depend on earlier ones, so a stream that mixes their cases would not score as a plain loop does. "
    "Give in_order=True, which plays one case after another."
)


@dataclass(eq=False)
class Runner:
    """Plays episodes, fragments and generations, with the parts that a session has started, and on its loop."""

    preflight: Preflight
    tasks: TaskOwner
    pool: ActorPool
    recorder: RecorderClient
    registry: GroupRegistry
    probes: ProbeScheduler
    weights: WeightStore
    ingest: Ingest
    videos: VideoScheduler
    auditor: Auditor
    nodes: NodeCheck

    def __post_init__(self) -> None:
        self.spec, self.stats = self.preflight.spec, self.ingest.stats
        self._count_steps: Callable[[], int] = lambda: self.stats.steps  # as the latest stream needs

    @property
    def training_steps(self) -> int:
        """Those that the learner has had. Fragments also hold steps of episodes that have not ended."""
        return self._count_steps()

    async def play_episodes(
        self, episodes: int | None, steps: int | None, feed: EpisodeFeed | None = None, more: bool = False
    ) -> None:
        """Brings the run to so many episodes or steps, or, with `more`, plays so many more. With neither, plays all."""
        with self.tasks.foreground():
            is_mixed = self.ingest.curriculum.is_set
            has_no_end = self.spec.is_plain or is_mixed
            if feed and self._is_training(is_endless=has_no_end and not (episodes or steps)):
                await self._train_side_by_side()
            if is_mixed and any(spec.group.in_order for spec in self.pool.specs.values()):
                raise InputError(MIXED_IN_ORDER)
            stats, numbers = self.stats, self.registry.numbers
            planned = numbers.of_whole_run()
            stats.set_totals(await self.recorder.call(Recorder.totals))
            if episodes and not more:
                planned = first_episodes(planned, episodes)
            spans = await self.recorder.read(Ledger.missing, numbers.possibly_missing(planned))
            goal = Goal()
            numbers.note_missing(spans)
            if episodes or not has_no_end:
                spans = first_episodes(spans, episodes or MOST_EPISODES)
                stats.wanted_episodes = stats.episodes + stats.errors + sum(span.count for span in spans)
            elif steps:
                stats.wanted_steps = stats.steps + steps if more else steps
                step_limit = self.pool.specs[PLAIN_GROUP].group.traits.step_limit
                next_number = await self.recorder.read(Ledger.next_number)
                goal = StepGoal(spans, stats.wanted_steps - stats.steps, step_limit, next_number)
            await self._play(spans, goal, feed)

    def _is_training(self, is_endless: bool) -> bool:
        """Whether the policy has had new weights since it began to play, or may get them in a stream with no end."""
        return self.weights.have_changed or (is_endless and self._takes_weights())

    def _takes_weights(self) -> bool:
        return any(source.takes_weights() for source in self.spec.policies.values())

    async def _train_side_by_side(self) -> None:
        self.auditor.note_training()
        if self._takes_weights():  # a resume may then bring others, even if none have been sent yet
            await self.recorder.call(Recorder.note, {"trains": True})
        for group in [spec.group for spec in self.pool.specs.values() if spec.group.individual is None]:
            if group.in_order and not self.preflight.settings.env.in_order:
                await self.registry.replace_group(side_by_side(group, self.preflight.settings.videos))

    async def play_rounds(self, groups: list[int], rounds: int) -> None:
        """Plays those of these groups' first episodes that the run lacks."""
        if self.spec.is_plain:
            planned = first_episodes(self.registry.numbers.of_whole_run(), rounds)
        else:
            planned = await self.registry.extend(groups, rounds)
        spans = await self.recorder.read(Ledger.missing, planned)
        stats = self.stats
        stats.wanted_episodes = stats.episodes + stats.errors + sum(span.count for span in spans)
        await self._play(spans, Goal(), None)

    async def _play(self, spans: list[Span], goal: Goal, feed: EpisodeFeed | None) -> None:
        unrecorded = self.training_steps - self.stats.steps
        self._count_steps = lambda: unrecorded + self.stats.steps
        work = EpisodeWork(self.pool, self.ingest, self.weights, feed, spans, goal)
        await self.recorder.call(Recorder.begin_stream, spans)
        await dispatch(work, self.videos, self.auditor, self.nodes)
        await self.recorder.call(Recorder.end_stream)
        self.stats.seems_endless = False

    async def play_fragments(self, length: int, batch: int, count: int | None, feed: EpisodeFeed) -> None:
        with self.tasks.foreground():
            await self._train_side_by_side()
            earlier_steps = self.training_steps
            self._count_steps = lambda: earlier_steps + feed.given * length * batch
            self.stats.wanted_steps = count and self.stats.steps + count * length * batch
            series = await self.registry.series(batch, shard_width(self.pool.specs[PLAIN_GROUP].group, batch))
            work = FragmentWork(self.pool, self.ingest, self.weights, feed, series, length, count)
            await self.recorder.call(Recorder.begin_stream, [])
            try:
                await dispatch(work, self.videos, self.auditor, self.nodes)
            finally:
                self.registry.numbers.series_stop = work.stop

    async def play_generation(self, specs: list[GroupSpec], feed: EpisodeFeed | None) -> list[Span]:
        """Adds the individuals' groups, plays all their episodes, and renders their videos. Gives those episodes."""
        with self.tasks.foreground():
            spans = await self.registry.register(await self.preflight.check_groups(specs, self.probes))
            await self._play(spans, Goal(), feed)
            if self.stats.has_success:
                await self.ingest.findings.check_success_rule()
            for span in spans:  # replays need no weights, so their memory is freed
                self.pool.put_spec(replace(self.pool.specs[span.group], weights=None))
            await self.videos.render_remaining(grids_within=specs[0].group.subfolders[-1].partition("/cases/")[0])
            return spans

    async def add_policies(self, policies: dict[str, PolicySource]) -> None:
        """Adds a group for each of these checkpoints in each case."""
        with self.tasks.foreground():
            specs = self.preflight.group_specs(policies)
            await self.registry.register(await self.preflight.check_groups(specs, self.probes))

    async def play_until_decided(self) -> None:
        """A resumed run goes through the same blocks from the first, and plays only what they lack."""
        with self.tasks.foreground():
            remaining = list(self.spec.policies)
            for end in block_ends(len(self.spec.cases), self.preflight.description["goal"]["rounds"]):
                groups = [number for number, spec in self.pool.specs.items() if spec.group.policy_label in remaining]
                await self.play_rounds(groups, end)
                decision = await self.recorder.call(Recorder.decision, end)
                if decision["problem"] == NEEDS_RANGE:
                    raise InputError(" ".join([*decision["notes"][:1], NEEDS_RANGE, "Then continue with --resume."]))
                if decision["problem"]:
                    raise RunError(f"No decision can be made. {decision['problem']}")
                if decision["outcome"]:
                    return
                unbeaten = [each["name"] for each in decision["policies"] if each["beaten_by"] is None]
                if len(unbeaten) < len(remaining):
                    log.info(f"After {decision['episodes']:,} episodes of each, {len(unbeaten):,} policies remain.")
                remaining = unbeaten

    async def play_stage(
        self, weights: Weights, episodes: int, label: int | str, steps: int, cases: Sequence[Case]
    ) -> Evaluation:
        """An evaluation in the middle of training. A label that comes again gets a stage of its own."""
        name = next(each for each in numbered(str(label)) if STAGES + each not in self.registry.stages)
        number = self.registry.generations
        spans = await self.play_generation(self.spec.stage(number, name, weights, episodes, cases), None)
        facts = {"label": label, "steps": steps, "generation": number}
        return await self.recorder.call(Recorder.describe_stage, spans, facts)
