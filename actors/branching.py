"""Plays a recorded episode's own actions up to a step, and lets a policy carry on from there."""

import hashlib
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from rollcast.actors.batches.interface import EnvBatch, EpisodeEnd
from rollcast.actors.collectors.interface import PolicyOutput
from rollcast.actors.messages import ActorConfig, Budget, SampleReport
from rollcast.actors.sampler import Sampler
from rollcast.core.errors import InputError, RunError
from rollcast.core.jobs import Job, Jobs
from rollcast.core.layout import same_reward
from rollcast.core.records import UNKNOWN, ReplayJob, Reseeding
from rollcast.policies.interface import Policy, ServedPolicy
from rollcast.standalone.generators import derived_seed

ATTEMPTS = 3  # a try is repeated if its policy loses its state, as when its server goes away


@dataclass(frozen=True)
class BranchRequest:
    """Asks for some tries from one step of an episode."""

    job: ReplayJob
    step: int  # the actions before this step are the recorded episode's
    tries: Sequence[int]  # their numbers, which decide their randomness
    reseeds_env: bool


@dataclass(frozen=True)
class Try:
    """The whole episode that one try made, or its error."""

    success: bool | None = None
    return_: float = 0.0
    digest: bytes = b""  # equal for tries that played alike
    replay_job: ReplayJob | None = None  # for a video of the first success of a request
    error: str = ""


class BranchSampler(Sampler):
    """Plays the tries of `rollcast branch`.

    Before the branch, the policy is called as it was in the episode, so that it builds up the same state.

    Only its actions are replaced. The episode has its own slot in a batch of the run's width, since a network's last
    bits depend on both.
    """

    def __init__(self, batch: EnvBatch, config: ActorConfig, policy: Policy) -> None:
        super().__init__(batch, config, policy)
        generators = batch.global_generators
        names = [name for name, _ in generators.all()]  # no probe has seen which of them this policy draws on
        generators.isolate("env", names)
        generators.isolate("policy", names)
        if isinstance(policy, ServedPolicy) and batch.group.traits.server_metadata is None:
            policy.check_ready()

    def play(self, request: BranchRequest, stopping: threading.Event) -> list[Try]:
        self._request, self._stored_fingerprints = request, request.job.trace.fingerprints_by_step()
        self._slot, tries = request.job.index % self.batch.group.width, list[Try]()
        for number in request.tries:
            self._seed = derived_seed(request.job.seed or 0, f"try {number}")
            for _ in range(ATTEMPTS):
                report = self._play_once(stopping)
                if not any(fault.transient for fault in report.faults):
                    break
            tries.append(self._as_try(report, wants_replay=not any(each.success for each in tries)))
        return tries

    def _play_once(self, stopping: threading.Event) -> SampleReport:
        job = self._request.job
        self.submit(Jobs(job.group, np.array([job.episode]), np.array([job.index])))
        while self.busy:
            if stopping.is_set():
                raise RunError("The run was stopped.")
            self.sample(Budget(seconds=0.5))
        return self.flush()[0]

    def begin(self, jobs: Mapping[int, Job], version: int = 0) -> None:
        super().begin(jobs, version)
        if isinstance(self.runner.policy, ServedPolicy):  # a server takes a seed only at an episode's start
            self.runner.reseed(self._slot, self._seed)

    def _act(self) -> PolicyOutput | None:
        request, step = self._request, self.episodes.buffer.length(self._slot)
        if step == request.step:
            self.runner.reseed(self._slot, self._seed)
        output = super()._act()
        if output and step < request.step:
            actions = output.actions.copy()
            actions[self._slot] = request.job.trace.actions[step]
            return replace(output, actions=actions)
        if output and step == request.step and request.reseeds_env:
            self.batch.reseed(self._slot, self._env_seed)
        return output

    @property
    def _env_seed(self) -> int:
        return derived_seed(self._seed, "environment")

    def advance(self, output: PolicyOutput) -> tuple[list[float], list[EpisodeEnd]]:
        job, slot, layout = self._request.job, self._slot, self.batch.observation_layout
        step = self.episodes.buffer.length(slot)
        rewards, ends = super().advance(output)
        if step < self._request.step:
            is_same = not ends and same_reward(rewards[slot], float(job.trace.rewards[step]))
            if is_same and (stored := self._stored_fingerprints.get(step)) is not None:
                (found,) = layout.fingerprints(self.batch.observations[slot : slot + 1], stored.is_weighted)
                is_same = layout.alike(found, stored.values)
            if not is_same:
                raise InputError(
                    f"Replaying the recorded actions of episode {job.episode} gave a different result at step {step}. "
                    "If state survives reset(), run with --capture fresh, and branch that run."
                )
        return rewards, ends

    def _as_try(self, report: SampleReport, wants_replay: bool) -> Try:
        for fault in report.faults:
            if fault.bad_input:
                raise InputError(fault.text)
            return Try(error=fault.text)
        assert report.rows and report.rows.traces
        request, trace, row = self._request, report.rows.traces, report.rows.table[0]
        digest = hashlib.sha256(trace.actions.tobytes() + trace.rewards.tobytes() + row["success"].tobytes()).digest()
        success, job = None if row["success"] == UNKNOWN else bool(row["success"]), None
        if success and wants_replay:
            reseeding = Reseeding(request.step, self._env_seed) if request.reseeds_env else None
            job = replace(request.job, trace=trace, maps=None, success=True, terminated=None, reseeding=reseeding)
        return Try(success, float(row["return"]), digest, job)
