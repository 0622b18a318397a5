"""The sampler: it has a player play jobs block after block, and makes episodes and fragments of the blocks."""

import contextlib
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from time import perf_counter

import numpy as np

from rollcast.actors.actions import ActionSource, PolicyRunner
from rollcast.actors.camera import CapturePlan
from rollcast.actors.episodes import EpisodeCollector
from rollcast.actors.fragments import FragmentCollector
from rollcast.actors.hooks import FrameSink, Hook, VideoHook
from rollcast.actors.messages import ActorConfig, Budget, Output, SampleReport
from rollcast.actors.mixing import Mixer, Shares
from rollcast.actors.observations import ObservationKeeper
from rollcast.actors.players import ACTIVITIES, Failure, Player, Readers, StepBlock, StepPlayer
from rollcast.actors.slot_jobs import SlotJobs
from rollcast.data.records import Jobs
from rollcast.data.transitions import FragmentPart, Transitions
from rollcast.envs.batch import EnvBatch
from rollcast.envs.functional.batch import JaxEnvBatch
from rollcast.envs.group_spec import GroupSpec
from rollcast.errors import RunError, explain
from rollcast.options.settings import Settings
from rollcast.policies.interface import Policy, ServedPolicy
from rollcast.policies.jax_policy import JaxPolicy
from rollcast.policies.kinds import is_users_batched_code
from rollcast.policies.weights import Weights
from rollcast.runtime.watchdog import watchdog

FAULTS_WITHOUT_A_STEP = 10  # for each slot, before an endless series is given up
LATE_DRAWS_IN_FRAGMENTS = (
    "The environment or the policy draws on {names} later in an episode than the probe looked. "
    "The episodes that are in play now will not repeat; later ones will."
)
LATE_DRAWS_IN_A_BATCH = (
    "The environment or the policy draws on {names}, which all slots share. If it is the policy, the run "
    "will not repeat: draw from context.rngs instead."
)


def can_compile(batch: EnvBatch, policy: object, settings: Settings) -> bool:
    """Whether environment and policy can run as one JAX program. Nothing can be drawn or delayed inside one."""
    if not (isinstance(batch, JaxEnvBatch) and isinstance(policy, JaxPolicy)):
        return False
    needs_each_step = batch.renders or settings.policy.latency or settings.frames.overlay
    return not (needs_each_step or batch.has_params_by_episode or batch.action_layout.nested)


class Sampler:
    """Plays one group's jobs: `submit` them, `sample` for a while, and `flush` what has been collected."""

    def __init__(
        self,
        batch: EnvBatch,
        config: ActorConfig,
        policy: Policy | ActionSource,
        output: Output = "nothing",
        frame_sink: FrameSink | None = None,
        full_width: int = 0,
    ) -> None:
        """`full_width` is the group's width, where the batch is only a shard of that."""
        self.batch, self.output, self._policy, self._settings = batch, output, policy, config.settings
        self.jobs = SlotJobs(batch.group, config.settings.env.seed)
        self.episodes = EpisodeCollector(batch, config, for_consumer=output == "episodes")
        self._fragments = FragmentCollector(batch) if output == "fragments" else None
        self._videos = VideoHook(batch, config, frame_sink, full_width or batch.group.width, self.episodes.scorer)
        self.hooks: list[Hook] = [self._videos] if self._videos.is_needed else []
        self._keeper = ObservationKeeper(batch) if config.settings.output.keep_observations else None
        if self._keeper and self._keeper.is_needed:
            self.hooks.append(self._keeper)
        self.on_failure: Callable[[Failure], None] = lambda failure: None  # for those who need the exception itself
        self._weights, self._faults_without_a_step = Weights(), 0
        self.player = self._new_player()
        self._clear_report()

    def _new_player(self) -> Player:
        batch, policy, episodes = self.batch, self._policy, self.episodes
        keeps_observations = episodes.keeps_observations or bool(self._fragments)
        keeps_extras = episodes.keeps_extras or bool(self._fragments)
        keeps = keeps_observations, keeps_extras, bool(self._keeper and episodes.scorer.success_keys)
        readers = Readers(episodes.scorer, episodes.fingerprints, self.hooks, *keeps)
        if can_compile(batch, policy, self._settings):
            from rollcast.actors.jax_player import JaxPlayer

            assert isinstance(batch, JaxEnvBatch) and isinstance(policy, JaxPolicy)
            return JaxPlayer(batch, policy, self.jobs, readers, is_for_fragments=bool(self._fragments))
        if not isinstance(policy, ActionSource):
            in_lockstep = bool(self._fragments or self._videos.sink) or not batch.can_pause_slots
            policy = PolicyRunner(policy, batch, self._settings, keeps_extras, in_lockstep)
        return StepPlayer(batch, policy, self.jobs, readers)

    def capture_as(self, plan: CapturePlan) -> None:
        """Keeps the frames or the states of the episodes that begin from now on, if the plan says so."""
        if not (plan.records_live or plan.saves_states):
            return
        self._videos.capture_as(plan)
        if self._videos not in self.hooks:
            self.hooks.append(self._videos)
        if not isinstance(self.player, StepPlayer):
            self._restart_unreported_episodes()
            self.player = self._new_player()
            self.player.set_weights(self._weights)

    def _clear_report(self) -> None:
        self._warnings, self._steps = list[str](), 0
        self._seconds, self._began = Counter(dict.fromkeys(ACTIVITIES, 0)), perf_counter()

    @property
    def busy(self) -> bool:
        return bool(self.jobs.counts.any())

    def submit(self, jobs: Jobs) -> None:
        self.jobs.add(jobs)

    def set_cases(self, specs: Sequence[GroupSpec], shares: Shares) -> None:
        """The episodes that begin from now on are drawn from these."""
        mixer = self.jobs.mixer = self.episodes.mixer = self.jobs.mixer or Mixer(self.batch, specs, shares)
        mixer.specs, mixer.shares = specs, shares

    def set_weights(self, weights: Weights) -> None:
        self._weights = weights
        self.player.set_weights(weights)

    def sample(self, budget: Budget, watch_generators: bool = True) -> None:
        episodes, self._began = self.episodes, perf_counter()
        deadline = self._began + budget.seconds
        last_step = episodes.batch_steps + budget.batch_steps
        sends_observations = self.output == "episodes" or (self._keeper and not self._fragments)
        step_bytes = 8 + (self.batch.observation_layout.row_bytes if sends_observations else 0)
        most_steps = budget.most_bytes // step_bytes + 1
        with self._watching_generators() if watch_generators else contextlib.nullcontext():
            while self.busy and episodes.finished_steps < most_steps and episodes.batch_steps < last_step:
                rows = min(most_steps // self.batch.group.width + 1, last_step - episodes.batch_steps)
                self.collect(self.player.play(rows, deadline))
                if perf_counter() >= deadline:
                    break

    def finish_episodes(self, stopping: threading.Event) -> None:
        """Plays the episodes in play to their ends and begins no other, so that the environments can be closed."""
        if isinstance(player := self.player, StepPlayer):
            player.begins_episodes = False
            while self.jobs.in_play.any() and not stopping.is_set():
                with self._watching_generators():
                    self.collect(player.play(2**62, perf_counter() + 0.1))
            player.begins_episodes = True

    def collect(self, block: StepBlock) -> None:
        watchdog.beats += 1
        if self._fragments and len(block.active):
            self._fragments.add(block, self.jobs, self.episodes.steps_in_play > 0, self._weights.version)
        self.episodes.add(block, self.jobs, self._weights.version)
        self._steps += int(block.active.sum())
        self._seconds.update(block.seconds)
        for failure in block.failures:
            self.on_failure(failure)
        self._faults_without_a_step = 0 if len(block.active) else self._faults_without_a_step + len(block.failures)
        if self._fragments and self._faults_without_a_step > FAULTS_WITHOUT_A_STEP * self.batch.group.width:
            raise RunError(f"The run was stopped, because every episode fails:\n{explain(block.failures[-1].error)}")

    @contextlib.contextmanager
    def _watching_generators(self) -> Iterator[None]:
        """Isolates any global generator that is drawn on inside. The probe cannot see draws late in an episode."""
        with self.batch.global_generators.isolating() as drawn:
            yield
        if not drawn:
            return
        if self._fragments:  # the caller has had some of their steps, so the episodes cannot start again
            self._warnings.append(LATE_DRAWS_IN_FRAGMENTS.format(names=", ".join(drawn)))
            return
        if self.batch.group.seeded:  # with the generators isolated, they will repeat
            self._restart_unreported_episodes()
        if self.batch.group.width > 1 and is_users_batched_code(self._policy):
            self._warnings.append(LATE_DRAWS_IN_A_BATCH.format(names=", ".join(drawn)))

    def _restart_unreported_episodes(self) -> None:
        self.player.drop_all()
        unreported = self.episodes.drop_unreported(self.jobs)
        self.jobs.clear()
        self.jobs.add(unreported)

    def flush(self) -> tuple[SampleReport, Transitions | FragmentPart | None]:
        """What happened since the last call, and the arrays that the consumer wants."""
        rows, transitions, faults = self.episodes.flush()
        arrays: Transitions | FragmentPart | None = None
        batch, videos, normaliser, moments = self.batch, self._videos, self._weights.normaliser, {}
        if self._fragments:
            arrays = part = replace(self._fragments.flush(self.jobs.mixer), normaliser=normaliser)
            moments = self._fragments.measure(part, normaliser) if normaliser else {}
        elif self.output == "episodes" and transitions:
            arrays = transitions
            moments = transitions.measure(normaliser) if normaliser else {}
        rows = rows and videos.attach_to(rows)
        if rows and transitions and self._keeper:
            rows = replace(rows, observations=list(self._keeper.files(transitions)))
        if isinstance(self._policy, ServedPolicy):
            self._warnings += self._policy.server_warnings()
        if mixer := self.jobs.mixer:
            faults = [replace(fault, drawn=mixer.group_of(fault.episode).number) for fault in faults]
            mixer.keep_only(self.jobs.at(np.flatnonzero(self.jobs.in_play), 0)["episode"].tolist())
        seconds: dict[str, float] = dict(self._seconds)
        report = SampleReport(
            rows=rows,
            faults=faults,
            clips=videos.sink.take_clips() if videos.sink else [],
            warnings=self._warnings + batch.warnings,
            steps=self._steps,
            elapsed=perf_counter() - self._began,
            seconds=seconds | {"environment": seconds["environment"] - videos.seconds, "rendering": videos.seconds},
            builds=batch.builds,
            build_seconds=batch.build_seconds,
            longest=int(self.episodes.steps_in_play.max()),
            next_indices=self.jobs.next_indices(),
            moments=moments,
        )
        self._clear_report()
        batch.builds, batch.build_seconds, videos.seconds = 0, 0.0, 0.0
        return report, arrays

    def close(self) -> None:
        """Drops the episodes in play, and closes the environments."""
        self.player.drop_all()
        self.batch.close()
