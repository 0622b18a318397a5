"""The sampling loop for a BlockPlayer."""

import time
from dataclasses import replace

from rollcast.actors.batches.interface import EnvBatch
from rollcast.actors.blocks.collector import BlockCollector
from rollcast.actors.blocks.fragments import fragment_of
from rollcast.actors.blocks.interface import BlockPlayer
from rollcast.actors.blocks.slot_jobs import SlotJobs
from rollcast.actors.messages import Budget, Output, SampleReport
from rollcast.actors.sampler import ACTIVITIES, LATE_DRAWS_IN_A_BATCH
from rollcast.actors.watchdog import watchdog
from rollcast.core.fragments import FragmentPart
from rollcast.core.jobs import Jobs
from rollcast.core.transitions import Transitions
from rollcast.policies.interface import Policy
from rollcast.policies.kinds import is_users_batched_code
from rollcast.policies.weights import Weights


class BlockSampler:
    """A Sampler that plays whole blocks: `submit` jobs, `sample` for a while, and `flush` what was collected."""

    def __init__(
        self,
        batch: EnvBatch,
        policy: Policy,
        player: BlockPlayer,
        episodes: BlockCollector,
        run_seed: int,
        output: Output,
    ) -> None:
        self.batch, self.policy, self.output, self._player = batch, policy, output, player
        self.jobs, self._episodes = SlotJobs(batch.group, run_seed), episodes
        self._fragment: FragmentPart | None = None
        self._version = 0
        self._clear_report()

    def _clear_report(self) -> None:
        self._warnings, self._steps = list[str](), 0
        self._seconds, self._began = dict.fromkeys(ACTIVITIES, 0.0), time.perf_counter()

    def submit(self, jobs: Jobs) -> None:
        self.jobs.add(jobs)

    def set_weights(self, weights: Weights) -> None:
        self._version = weights.version
        self._player.set_weights(weights)

    def sample(self, budget: Budget) -> None:
        self._began = time.perf_counter()
        deadline = self._began + budget.seconds
        with self.batch.global_generators.isolating() as drawn:
            if self.output == "fragments":  # a fragment is one block
                self._play(budget.batch_steps, deadline)
            else:
                self._play_episodes(budget, deadline)
        if drawn and self.batch.group.seeded and self.output != "fragments":
            self._restart_unreported_episodes()
        if drawn and is_users_batched_code(self.policy):
            self._warnings.append(LATE_DRAWS_IN_A_BATCH.format(names=", ".join(drawn)))

    def _play_episodes(self, budget: Budget, deadline: float) -> None:
        episodes, last_step = self._episodes, self._episodes.batch_steps + budget.batch_steps
        step_bytes = 8 + (self.batch.observation_layout.row_bytes if self.output == "episodes" else 0)
        most_steps = budget.most_bytes // step_bytes + 1
        while self.jobs.counts.any() and episodes.finished_steps < most_steps and episodes.batch_steps < last_step:
            self._play(min(most_steps // self.batch.group.width + 1, last_step - episodes.batch_steps), deadline)
            if time.perf_counter() >= deadline:
                break

    def _restart_unreported_episodes(self) -> None:
        """The generators that they drew on are isolated now, so this time they can be repeated."""
        self._player.drop_all()
        unreported = self._episodes.drop_unreported(self.jobs)
        self.jobs.clear()
        self.jobs.add(unreported)

    def _play(self, most_steps: int, deadline: float) -> None:
        block = self._player.play(self.jobs, most_steps, deadline)
        watchdog.beats += 1
        if self.output == "fragments":
            self._fragment = fragment_of(block, self.jobs, self._version, self.batch)
            if not self._episodes.keeps_observations:
                block = replace(block, columns={name: block.columns[name] for name in ("actions", "rewards")})
        self._episodes.add(block, self.jobs, self._version)
        self._steps += int(block.active.sum())
        for activity, seconds in block.seconds.items():
            self._seconds[activity] += seconds

    def flush(self) -> tuple[SampleReport, Transitions | FragmentPart | None]:
        """What happened since the last call, and the arrays that the consumer wants."""
        rows, transitions, faults = self._episodes.flush()
        report = SampleReport(
            rows=rows,
            faults=faults,
            clips=[],
            warnings=self._warnings + self.batch.warnings,
            steps=self._steps,
            elapsed=time.perf_counter() - self._began,
            seconds=self._seconds,
            builds=self.batch.builds,
            build_seconds=self.batch.build_seconds,
            longest=self._episodes.longest,
            next_indices=self.jobs.next_indices(),
        )
        self._clear_report()
        self.batch.builds, self.batch.build_seconds = 0, 0.0
        return report, transitions if self.output == "episodes" else self._fragment

    def drop_all(self) -> None:
        """There is nothing to do, since nothing outside this sampler holds its episodes in play."""

    def close(self) -> None:
        self.batch.close()
