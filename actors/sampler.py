"""The sampling loop: it begins jobs in slots, asks the policy for actions, steps, and tells the collectors."""

import contextlib
import math
import threading
from collections.abc import Callable, Iterator, Mapping
from time import perf_counter

import numpy as np

from rollcast.actors.batches.interface import LARGEST_REWARD, EnvBatch, EpisodeEnd, with_bad_rewards_failed
from rollcast.actors.collectors.episodes import EpisodeCollector
from rollcast.actors.collectors.fragments import FragmentCollector
from rollcast.actors.collectors.interface import Collector, PolicyOutput
from rollcast.actors.collectors.observations import ObservationCollector
from rollcast.actors.collectors.videos import FrameSink, VideoCollector
from rollcast.actors.faults import blame_for, fault_of, is_own_fault
from rollcast.actors.job_queues import JobQueues
from rollcast.actors.messages import ActorConfig, Budget, Output, SampleReport
from rollcast.actors.policy_runner import PolicyRunner
from rollcast.actors.watchdog import watchdog
from rollcast.core.errors import RunError
from rollcast.core.fragments import FragmentPart
from rollcast.core.jobs import Job, Jobs
from rollcast.core.records import Fault, Requests
from rollcast.core.transitions import Transitions
from rollcast.policies.interface import Policy, PolicyGoneError, RowError, ServedPolicy
from rollcast.policies.kinds import is_users_batched_code
from rollcast.policies.weights import Weights

ACTIVITIES = ("environment", "reset", "policy", "cameras")
FAULTS_WITHOUT_A_STEP = 10  # for each slot, before an endless series is given up
LATE_DRAWS_IN_FRAGMENTS = (
    "The environment or the policy draws on {names} later in an episode than the probe looked. "
    "The episodes that are in play now will not repeat; later ones will."
)
LATE_DRAWS_IN_A_BATCH = (
    "The environment or the policy draws on {names} late in some episodes. If it is the policy, the run "
    "will not repeat: draw from context.rngs instead."
)


class Sampler:
    """Plays one group's jobs: `submit` them, `sample` for a while, and `flush` what has been collected.

    Where the caller chooses the actions there is no policy, and `begin` and `advance` take the place of `sample`.
    """

    def __init__(
        self,
        batch: EnvBatch,
        config: ActorConfig,
        policy: Policy | None,
        output: Output = "nothing",
        frame_sink: FrameSink | None = None,
        full_width: int = 0,
    ) -> None:
        """`full_width` is the group's width, where the batch is only a shard of that."""
        self.batch, self.output = batch, output
        self.queues = JobQueues(batch.group, config.settings.env.seed)
        self.episodes = EpisodeCollector(batch, config, for_consumer=output == "episodes")
        self.videos = VideoCollector(
            batch, config, frame_sink, full_width or batch.group.width, self.episodes.success_of
        )
        self._fragments = FragmentCollector(batch) if output == "fragments" else None
        self._observations = ObservationCollector(batch) if config.settings.output.keep_observations else None
        self._choose_collectors()
        if policy is not None:
            stores_extras = self.episodes.keeps_observations or output == "fragments"
            in_lockstep = output == "fragments" or bool(frame_sink) or not batch.can_pause_slots
            self.runner = PolicyRunner(policy, batch, config.settings, stores_extras, in_lockstep)
        self.playing: dict[int, Job] = {}  # by slot
        self.policy_failed, self._served = False, policy if isinstance(policy, ServedPolicy) else None
        self.on_error: Callable[[BaseException], None] = lambda error: None  # for a debugger, which needs its frames
        self._due: list[int] = []  # the idle slots that have a job
        self._deadline = math.inf  # after which no more environments are built in this call
        self._faults_without_a_step = 0
        self._clear_report()

    def _choose_collectors(self) -> None:
        videos = self.videos if self.videos.is_needed else None
        collectors: list[Collector | None] = [self.episodes, videos, self._fragments, self._observations]
        self._collectors = [collector for collector in collectors if collector]

    def record_live(self) -> None:
        """Records the frames of the episodes that begin from now on."""
        self.videos.record_live()
        self._choose_collectors()

    def _clear_report(self) -> None:
        self._faults, self._warnings, self._requests = list[Fault](), list[str](), dict[int, Requests]()
        self._steps, self._seconds, self._began = 0, dict.fromkeys(ACTIVITIES, 0.0), perf_counter()

    @property
    def busy(self) -> bool:
        return bool(self.playing or self._due)

    def submit(self, jobs: Jobs) -> None:
        self.queues.add(jobs)
        self._due = [slot for slot, queue in enumerate(self.queues.by_slot) if queue and slot not in self.playing]

    def set_weights(self, weights: Weights) -> None:
        self.runner.set_weights(weights)

    def sample(self, budget: Budget, watch_generators: bool = True) -> None:
        buffer, self._began = self.episodes.buffer, perf_counter()
        self._deadline, last_step = self._began + budget.seconds, buffer.batch_steps + budget.batch_steps
        step_bytes = 8 + (self.batch.observation_layout.row_bytes if self.output == "episodes" else 0)
        most_finished_steps = budget.most_bytes // step_bytes + 1
        with self._watching_generators() if watch_generators else contextlib.nullcontext():
            while (self.playing or self._due) and buffer.batch_steps < last_step:
                if buffer.finished_steps >= most_finished_steps or self._step() >= self._deadline:
                    break

    def finish_episodes(self, stopping: threading.Event) -> None:
        """Plays the episodes in play to their ends, and begins no other."""
        with self._watching_generators():
            while self.playing and not stopping.is_set():
                due, self._due = self._due, []
                self._step()
                self._due += due

    def _step(self) -> float:
        """Begins the episodes that are due, takes one batch step, and gives the time."""
        began = perf_counter()
        if self._due:
            self._begin_due()
        reset = perf_counter()
        self._seconds["reset"] += reset - began
        if not self.playing:  # a vector environment learns from this that it may reset all its slots
            self.batch.step((), self.batch.action_layout.blank(self.batch.group.width))
            return reset
        output, observer = self._act(), self.runner.observer
        self._seconds["policy"] += perf_counter() - reset - observer.seconds
        if observer.seconds:
            self._seconds["cameras"] += observer.seconds
            observer.seconds = 0.0
        if output and (ends := self.advance(output)[1]):
            self._requests |= self.runner.requests(end.slot for end in ends)
            for slot, _, _, _ in ends:
                self._free(slot)
        return perf_counter()

    def _begin_due(self) -> None:
        due, self._due, batch, queues = self._due, [], self.batch, self.queues
        begun: dict[int, Job] = {}
        for slot in due:
            _, index, seed = queues.by_slot[slot][0]
            # A slow build waits for the next call, so that progress can be shown.
            build_waits = perf_counter() > self._deadline and not batch.is_built(slot) and (self.playing or begun)
            try:
                has_begun = not build_waits and batch.reset(slot, seed, index)
            except Exception as error:
                self.add_fault(queues.pop(slot), error)
                self.runner.pad(slot)
                self._free(slot)
                continue
            if has_begun:
                begun[slot] = queues.pop(slot)
            else:
                self._due.append(slot)
                self.runner.pad(slot)
        if begun:
            self.runner.begin(begun)
            self.begin(begun, self.runner.weights.version)
        if queues.stride and self._faults_without_a_step > FAULTS_WITHOUT_A_STEP * batch.group.width:
            raise RunError(f"The run was stopped, because every episode fails:\n{self._faults[-1].text}")

    def begin(self, jobs: Mapping[int, Job], version: int = 0) -> None:
        """These slots have been reset for their jobs."""
        self.playing |= jobs
        watchdog.beats += 1
        for collector in self._collectors:
            collector.begin(jobs, version)

    def _act(self) -> PolicyOutput | None:
        """None if the policy failed. Its state is then in doubt for every slot, unless it names the one to blame."""
        try:
            return self.runner.act()
        except PolicyGoneError:
            raise
        except Exception as error:
            slots = [error.row] if isinstance(error, RowError) else list(self.playing)
            cause, to_blame = blame_for(error, slots)
        self.policy_failed = True
        for slot in slots:
            self._fail(slot, cause, certain=slot in to_blame)
            self._free(slot)
        return None

    def advance(self, output: PolicyOutput) -> tuple[list[float], list[EpisodeEnd]]:
        """Steps the slots that have an episode. Gives every slot's reward, and the episodes that ended or failed."""
        playing, waiting = self.playing, output.waiting
        stepping = [slot for slot in playing if slot not in waiting] if waiting else playing
        for collector in self._collectors:
            collector.before_step(stepping, output)
        began = perf_counter()
        rewards, ends = self.batch.step(stepping, output.actions)
        if not abs(sum(rewards)) < LARGEST_REWARD:
            ends = with_bad_rewards_failed(rewards, ends)
        self._seconds["environment"] += perf_counter() - began
        self._steps += len(stepping)
        watchdog.beats += 1
        finished = []
        for end in ends:
            if error := end.error:
                self._fail(end.slot, error, certain=is_own_fault(error, len(ends)))
            else:
                finished.append(end)
        if len(finished) < len(ends):
            stepping = [slot for slot in stepping if slot in playing]
        for collector in self._collectors:
            collector.after_step(stepping, rewards, finished)
        for end in finished:
            del playing[end.slot]
        self._faults_without_a_step = 0
        return rewards, ends

    def _free(self, slot: int) -> None:
        if self.queues.by_slot[slot]:
            self._due.append(slot)  # it begins before the policy's next call, or is padded then
        else:
            self.runner.pad(slot)

    def _fail(self, slot: int, error: BaseException, certain: bool = True) -> None:
        step = self.episodes.buffer.length(slot)
        self.add_fault(self.drop(slot), error, step, certain)

    def add_fault(self, job: Job, error: BaseException, step: int = 0, certain: bool = True) -> None:
        self.on_error(error)
        self._faults.append(fault_of(job.episode, job.index_in_group, error, step, certain))
        self._faults_without_a_step += 1

    def drop(self, slot: int) -> Job:
        """Gives up the slot's episode in play."""
        for collector in self._collectors:
            collector.drop(slot)
        return self.playing.pop(slot)

    def drop_all(self) -> list[Job]:
        return [self.drop(slot) for slot in list(self.playing)]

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
        if self.batch.group.seeded:
            self._restart_unreported_episodes()
        if self.batch.group.width > 1 and is_users_batched_code(self.runner.policy):
            self._warnings.append(LATE_DRAWS_IN_A_BATCH.format(names=", ".join(drawn)))

    def _restart_unreported_episodes(self) -> None:
        for slot in self.playing:
            self.runner.pad(slot)
        jobs = [job[:2] for job in self.drop_all()] + self.episodes.drop_finished()
        episodes, indices = np.array(sorted(jobs), np.int64).reshape(-1, 2).T
        self.submit(Jobs(self.batch.group.number, episodes, indices))

    def flush(self) -> tuple[SampleReport, Transitions | FragmentPart | None]:
        """What happened since the last call, and the arrays that the consumer wants."""
        rows, transitions, faults = self.episodes.flush()
        arrays, moments = transitions if self.output == "episodes" else None, {}
        normaliser = self.runner.weights.normaliser if self.output != "nothing" else None
        if part := self._fragments and self._fragments.flush():
            moments = self._fragments.statistics.measure(part, normaliser) if normaliser else {}
        elif arrays and normaliser:
            moments = arrays.measure(normaliser)
        if rows and self._observations:
            rows = self._observations.attach_to(rows)
        if self._served:
            self._warnings += self._served.server_warnings()
        report = SampleReport(
            rows=rows and self.videos.attach_to(rows.with_requests(self._requests)),
            faults=self._faults + faults,
            clips=self.videos.sink.take_clips() if self.videos.sink else [],
            warnings=self._warnings + self.batch.warnings,
            steps=self._steps,
            elapsed=perf_counter() - self._began,
            seconds=self._seconds | {"rendering": self.videos.seconds},
            builds=self.batch.builds,
            build_seconds=self.batch.build_seconds,
            longest=max(map(self.episodes.buffer.length, self.playing), default=0),
            next_indices=self.queues.next_indices(),
            moments=moments,
        )
        self._clear_report()
        self.batch.builds, self.batch.build_seconds, self.videos.seconds = 0, 0.0, 0.0
        return report, part or arrays

    def close(self) -> None:
        """Drops the episodes in play, and closes the environments."""
        self.drop_all()
        self.batch.close()
